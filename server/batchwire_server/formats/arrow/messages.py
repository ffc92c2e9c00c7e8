"""Where the batches of an IPC file or stream lie, and how many rows and nulls each has.

pyarrow can tell that only by reading every body, which is the whole dataset. So the few numbers are taken
from the flatbuffers here. Field numbers are those of Arrow's Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import types as t

from batchwire import DataError
from batchwire._shared.columns.arrow_types import is_extension
from batchwire_server.base import limits
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups import types
from batchwire_server.formats.row_groups.class_labels import class_header
from batchwire_server.formats.row_groups.header import group_header, wrap_errors
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import StoredFile

GROUP_BYTES = limits.MIB
"""Smaller batches are joined into groups of this size. Saved states rest on it."""
FILE_MAGIC = b"ARROW1"
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_HEAD_BYTES = 4 * limits.KIB  # holds most messages' metadata, so that one read is enough
_MOST_METADATA_BYTES = limits.PARQUET_FOOTER_BYTES
_UNCHECKED_BYTES = 16 * limits.KIB  # no codec of Arrow's can make `ROW_BYTES` of so few


class _FlatTable:
    """One table of a flatbuffer. Damage raises `struct.error` or `ValueError`."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._number("<I", pointer)
        self._fields = self._at - self._number("<i", self._at)

    def number(self, field: int, form: str) -> int:
        return self._number(form, at) if (at := self._place(field)) else 0

    def table(self, field: int) -> "_FlatTable | None":
        return _FlatTable(self._data, at) if (at := self._place(field)) else None

    def structs(self, field: int, words: int) -> np.ndarray:
        """A vector of structs, as an array with `words` int64 in each row."""
        if not (at := self._place(field)):
            return np.empty((0, words), np.int64)
        at += self._number("<I", at)
        return np.frombuffer(self._data, "<i8", self._number("<I", at) * words, at + 4).reshape(-1, words)

    def _place(self, field: int) -> int:
        slot = 4 + 2 * field
        offset = slot < self._number("<H", self._fields) and self._number("<H", self._fields + slot)
        return self._at + offset if offset else 0

    def _number(self, form: str, at: int) -> int:
        if at < 0:
            raise ValueError("its metadata is damaged")
        return struct.unpack_from(form, self._data, at)[0]


class _Message(NamedTuple):
    kind: int
    header: _FlatTable
    start: int
    body: int
    stop: int


class _Scan:
    """Reads and checks one file's messages without their bodies, and hashes what it reads."""

    def __init__(self, entry: Entry, context: OpenContext) -> None:
        self._file, self._context, self.hash = entry.file, context, xxhash.xxh3_64()
        self._entry, self._measured = entry, False

    def read(self, offset: int, length: int) -> bytes:
        if not 0 <= offset <= offset + length <= self._file.size:
            raise ValueError("it is truncated, or was never closed")
        return self._context.storage.read(self._file, offset, length).tobytes()

    def message(self, start: int) -> _Message | None:
        """The message at this offset, or None for the marker that ends a stream."""
        head = self.read(start, max(4, min(_HEAD_BYTES, self._file.size - start)))
        prefix = 8 if head.startswith(b"\xff" * 4) else 4  # before Arrow 0.15 there was only the length
        if not (length := struct.unpack_from("<I", head, prefix - 4)[0]):
            return None
        if length > _MOST_METADATA_BYTES:
            raise ValueError("it is damaged, or is not in the IPC format")
        metadata = (
            head[prefix:][:length] if prefix + length <= len(head) else self.read(start + prefix, length)
        )
        self.hash.update(head)
        self._context.progress.advance(0)
        message, body = _FlatTable(metadata), start + prefix + length
        header, stop = message.table(2), body + message.number(3, "<q")
        if header is None or not body <= stop <= self._file.size:
            raise ValueError("it is truncated or damaged")
        found = _Message(message.number(1, "<B"), header, start, body, stop)
        if found.kind in (_BATCH, _DICTIONARY) and stop - body > _UNCHECKED_BYTES:
            self._check_inflated_size(found)
        return found

    def _check_inflated_size(self, message: _Message) -> None:
        """Refuse a batch that is too large once decompressed, since pyarrow inflates it whole.

        Each buffer starts with its real size. Reading those costs round trips in a remote file, so there only
        the first large batch is checked.
        """
        batch = message.header.table(1) if message.kind == _DICTIONARY else message.header
        if batch is None or batch.table(3) is None or (self._file.remote and self._measured):
            return
        self._measured = True
        offsets, lengths = batch.structs(2, 2).T
        offsets = offsets[lengths >= 8]
        if ((offsets < 0) | (offsets > message.stop - message.body - 8)).any():
            raise ValueError("it is truncated or damaged")
        stated, targets = np.zeros(len(offsets), "<i8"), np.arange(len(offsets)) * 8
        ranges = np.stack([0 * targets, message.body + offsets, 0 * targets + 8, targets], 1)
        self._context.storage.read_ranges([self._file], ranges, stated.view(np.uint8))
        size, rows = sum(np.maximum(stated, 0).tolist()), max(batch.number(0, "<q"), 1)
        where = f"the batch at byte {message.start:,} of {self._entry.path!r}"
        limits.enforce(size, limits.ARROW_BATCH_BYTES, f"Bytes in {where}", "Write smaller record batches.")
        limits.enforce(
            size // rows, limits.ROW_BYTES, f"Bytes in a mean row of {where}", "Store smaller rows."
        )

    def stream(self) -> Iterator[_Message]:
        at = 0
        while message := self.message(at):
            if (message.kind == _SCHEMA) != (at == 0) or message.kind > _BATCH:
                raise ValueError(f"it has an unexpected message at byte {at:,}")
            yield message
            at = message.stop
        if self._file.size - at > 8:
            raise ValueError(
                "it goes on after its end marker, so it is damaged, or is several streams joined"
            )

    def file(self) -> Iterator[_Message]:
        size = self._file.size
        if (tail := self.read(size - 10, 10))[4:] != FILE_MAGIC:
            raise ValueError("it has no footer, so it is truncated, or was never closed")
        if (length := int.from_bytes(tail[:4], "little")) > _MOST_METADATA_BYTES:
            raise ValueError("its footer is damaged")
        footer = _FlatTable(self.read(size - 10 - length, length))
        for start, _, _ in footer.structs(2, 3).tolist():
            _Scan(self._entry, self._context).message(start)  # A dictionary is checked, but not hashed.
        for start, _, _ in footer.structs(3, 3).tolist():
            if (message := self.message(start)) is None or message.kind != _BATCH:
                raise ValueError("its footer is damaged")
            yield message

    def expansion(self, batch: _Message) -> float:
        """How much larger a compressed batch becomes. Each of its buffers starts with its real size."""
        if batch.header.table(3) is None:
            return 1.0
        buffers = [(at, length) for at, length in batch.header.structs(2, 2).tolist() if length >= 8][:64]
        real = (
            max(length, int.from_bytes(self.read(batch.body + at, 8), "little", signed=True))
            for at, length in buffers
        )
        return min(sum(real) / max(1, sum(length for _, length in buffers)), 10_000) or 1.0


def describe(entry: Entry, context: OpenContext) -> Shard:
    scan = _Scan(entry, context)
    with wrap_errors("Arrow", entry.path):
        try:
            magic = scan.read(0, min(len(FILE_MAGIC), entry.file.size))
            if magic.startswith(b"FEA1"):
                raise DataError(
                    f"{entry.path!r} is in Feather's version 1, which is not read. Read it with "
                    f"pyarrow.feather, and write it again."
                )
            header = _header(scan, entry, context, is_file=magic == FILE_MAGIC)
        except struct.error:
            raise ValueError("it is truncated or damaged") from None
    return Shard(entry, header, scan.hash.hexdigest())


def _header(scan: _Scan, entry: Entry, context: OpenContext, *, is_file: bool) -> dict[str, Any]:
    """The shard's header. "groups" has where each group starts: a file's batch, or a stream's byte."""
    messages = scan.file() if is_file else scan.stream()
    if is_file:
        schema = pa.ipc.open_file(pa.PythonFile(StoredFile(context.storage, entry.file), "r")).schema
        schema_bytes = 0
    else:
        schema_bytes = first.stop if (first := next(messages, None)) else 0
        schema = pa.ipc.read_schema(pa.py_buffer(scan.read(0, schema_bytes)))
    limits.enforce(len(schema), limits.COLUMNS, f"Columns in {entry.path!r}", "Store them as lists.")
    types.all_names(schema)  # pyarrow decodes a name only when asked, and a damaged one must fail here
    first_nodes = np.cumsum([0, *(_node_count(field.type) for field in schema)])
    nulls, inner_nulls = np.zeros((2, len(schema)), np.int64)
    rows: list[int] = []
    edges, sizes, dictionaries, expansion, batches = [schema_bytes], list[int](), [], 0.0, 0
    for message in messages:
        if message.kind == _DICTIONARY:
            dictionaries.append(
                [message.start, message.stop, message.header.number(0, "<q"), message.header.number(2, "<B")]
            )
            continue
        count, nodes = message.header.number(0, "<q"), message.header.structs(1, 2)
        if (
            len(nodes) != first_nodes[-1]
            or not 0 <= count < limits.EMPTY_ROWS
            or (nodes[first_nodes[:-1], 0] != count).any()
        ):
            raise ValueError("a batch does not have the rows and columns that it claims")
        if len(schema):
            nulls += nodes[first_nodes[:-1], 1]
            inner_nulls += np.add.reduceat(nodes[:, 1] != 0, first_nodes[:-1])
        expansion = expansion or (scan.expansion(message) if count else 0.0)
        if not sizes or sizes[-1] >= GROUP_BYTES:
            for by_group in rows, sizes, edges:
                by_group.append(0)
        batches += 1
        rows[-1] += count
        sizes[-1] += int((message.stop - message.body) * expansion)
        edges[-1] = batches if is_file else message.stop
    letters = [
        _null_letter(f.type, own, inner, sum(rows))
        for f, own, inner in zip(schema, nulls, inner_nulls, strict=True)
    ]
    header = group_header(schema.remove_metadata(), rows, sum(sizes), "".join(letters))
    problems = {
        f.name: f"has the type {f.type}, which is not read" for f in schema if not _is_readable(f.type)
    }
    return header | {
        "file": is_file,
        "groups": edges,
        "sizes": sizes,
        "dictionaries": dictionaries,
        "problems": problems,
        **class_header(schema),
    }


def _node_count(kind: pa.DataType) -> int:
    """How many field nodes a column has in a batch: one for each array, at every depth."""
    count, pending = 0, [kind]
    while pending:
        kind = pending.pop()
        kind = kind.storage_type if is_extension(kind) else kind
        count, pending = count + 1, pending + [kind.field(number).type for number in range(kind.num_fields)]
    return count


def _null_letter(kind: pa.DataType, own: int, inner: int, rows: int) -> str:
    if own == rows > 0:
        return "a"
    if inner:
        return "s"
    return "u" if any(map(t.is_dictionary, _all_types(kind))) else "n"  # a dictionary may hold a null


def _is_readable(kind: pa.DataType) -> bool:
    return not any(t.is_union(each) or t.is_run_end_encoded(each) for each in _all_types(kind))


def _all_types(kind: pa.DataType) -> Iterator[pa.DataType]:
    pending = [kind]
    while pending:
        yield (kind := pending.pop())
        pending += (
            [kind.value_type] if t.is_dictionary(kind) else [field.type for field in types.children(kind)]
        )
