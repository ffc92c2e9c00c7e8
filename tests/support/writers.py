"""Small files in the formats whose own writers are too heavy to install."""

import io
import json
import struct
import tarfile

import google_crc32c
import numpy as np
import pyarrow as pa

MEGATRON_CODES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def write_tar(path, samples, *, format=tarfile.PAX_FORMAT):
    """Each sample is a dict from `__key__` and extensions to text or bytes."""
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w", format=format) as archive:
        for sample in samples:
            for extension, value in sample.items():
                if extension != "__key__" and value is not None:
                    data = value if isinstance(value, bytes) else str(value).encode()
                    member = tarfile.TarInfo(f"{sample['__key__']}.{extension}")
                    member.size, member.mtime = (
                        len(data),
                        0.5,
                    )  # as webdataset's, which calls for a pax header
                    archive.addfile(member, io.BytesIO(data))
    return path


def write_jsonl(path, objects, **options):
    with pa.output_stream(str(path)) as file:  # which compresses by the name
        file.write("".join(json.dumps(each, **options) + "\n" for each in objects).encode())
    return path


def write_arrow(path, table, *, rows=None, stream=False, compression=None):
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, rows)
    return path


def write_megatron(stem, documents, dtype="uint16"):
    """One sequence for each document. Returns the .bin."""
    lengths = np.array(list(map(len, documents)), "<i4")
    starts = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, MEGATRON_CODES[dtype], len(lengths), len(lengths) + 1)
    bounds = np.arange(len(lengths) + 1, dtype="<i8")
    stem.with_suffix(".idx").write_bytes(head + lengths.tobytes() + starts.tobytes() + bounds.tobytes())
    stem.with_suffix(".bin").write_bytes(b"".join(np.asarray(each, dtype).tobytes() for each in documents))
    return stem.with_suffix(".bin")


def write_llmc(path, tokens):
    head = np.zeros(256, "<i4")
    head[:3] = 20240520, 1, len(tokens)
    path.write_bytes(head.tobytes() + np.asarray(tokens, "<u2").tobytes())
    return path


def _varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def example(features, lists=None):
    """A tf.train.Example, from lists of bytes, floats or integers. An empty list has no kind.

    With `lists`, which gives each name a list of such lists, it is a SequenceExample.
    """

    def feature(values):
        if not values:
            return b""
        if isinstance(values[0], bytes):
            return _field(1, b"".join(_field(1, value) for value in values))
        if isinstance(values[0], float):
            return _field(2, _field(1, np.array(values, "<f4").tobytes()))
        return _field(3, _field(1, b"".join(map(_varint, values))))

    def by_name(items, encode):
        return b"".join(
            _field(1, _field(1, name.encode()) + _field(2, encode(v))) for name, v in items.items()
        )

    def steps(each):
        return b"".join(_field(1, feature(values)) for values in each)

    return _field(1, by_name(features, feature)) + (_field(2, by_name(lists, steps)) if lists else b"")


def write_tfrecord(path, examples, *lists):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    records = map(example, examples, *lists)
    with pa.output_stream(str(path)) as file:
        file.write(b"".join(checked(struct.pack("<Q", len(data))) + checked(data) for data in records))
    return path
