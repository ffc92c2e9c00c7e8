"""Past a stated limit the answer is `LimitExceeded`, before any large allocation."""

import gzip
import io
import re
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwire import Dataset, LimitExceeded, Loader, Mix, Pack, Server, ops
from tests.support.internals import limits, parse_size
from tests.support.recordio import pack, write_records
from tests.support.servers import ServerProcess, eventually
from tests.support.writers import write_arrow, write_megatron, write_tar

ROOT, MIB, GIB = Path(__file__).parents[1], 1 << 20, 1 << 30
PAGE = (ROOT / "docs" / "limits.md").read_text()


def test_the_page_states_every_limit_with_its_value():
    def number(text):
        return 2 ** int(text[2:]) if text.startswith("2^") else parse_size(text.replace(",", ""))

    stated = {name: number(value) for name, value in re.findall(r"^\| `([A-Z_]+)` \| ([^|]+) \|", PAGE, re.M)}
    real = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert stated == {name: value for name, value in real.items() if name not in ("KIB", "MIB", "GIB")}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """A server that could not make a large allocation, and whose peak shows any that it tried."""
    allowed = tmp_path_factory.getbasetemp()
    with ServerProcess("--allow", allowed, prefix=["prlimit", f"--data={2 * GIB}"]) as process:
        yield process


def sparse(path, head, size, tail=b""):
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)
        file.seek(size - len(tail))
        file.write(tail)
    return path


def npy(folder, shape=(8,), descr="'|u1'", size=None):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    head = b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header
    return sparse(folder / "a.npy", head, len(head) + (size or int(np.prod(shape))))


def parquet(folder, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet", store_schema=False)
    return folder / "a.parquet"


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def png(width=1, height=1):
    """One pixel, under a header that may claim more."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


def huge_index(folder):
    path = write_records(folder / "a.rec", [pack(0, 0, b"x")])
    sparse(folder / "a.idx", b"0\t0\n", 3 * GIB)
    return path


def huge_directory(folder):
    end = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, GIB, 0, 0)
    return sparse(folder / "a.npz", b"PK\x03\x04", GIB + len(end), end)


def huge_record(folder, before, after):
    """Three parts, each as long as the format allows, among empty records."""
    parts = [(0, 0)] * before + [(flag, (1 << 29) - 4) for flag in (1, 2, 3)] + [(0, 0)] * after
    with (folder / "a.rec").open("wb") as file:
        for flag, length in parts:
            file.write(struct.pack("<II", 0xCED7230A, flag << 29 | length))
            file.truncate(file.seek(length, 1))
    return Dataset(folder / "a.rec", format="recordio-raw")


def written(path, data):
    path.write_bytes(data)
    return path


def huge_member(folder):
    """It has only its header, so inflating it would fail in another way."""
    member = tarfile.TarInfo("0.bin")
    member.size = 3 * GIB
    return written(folder / "a.tar.gz", gzip.compress(member.tobuf()))


def huge_batch(folder, rows, stated, stream):
    """A compressed buffer starts with its real size."""
    cells = [np.random.default_rng(0).bytes(20_000) + bytes(20_000)] + [b""] * (rows - 1)
    path = write_arrow(folder / "a.arrow", pa.table({"x": cells}), stream=stream, compression="zstd")
    frame = b"\x28\xb5\x2f\xfd"
    real, claimed = (struct.pack("<q", size) + frame for size in (40_000, stated))
    return written(path, path.read_bytes().replace(real, claimed))


def repeated_string(views):
    """One row, which has a string of 1 MiB two thousand times, and stores it once."""
    strings = pa.DictionaryArray.from_arrays(np.zeros(2000, np.int32), ["x" * MIB])
    if views:
        _, view, data = pa.array(["x" * MIB], pa.string_view()).buffers()
        strings = pa.Array.from_buffers(
            pa.string_view(), 2000, [None, pa.py_buffer(bytes(view) * 2000), data]
        )
    return pa.table({"x": pa.ListArray.from_arrays([0, 2000], strings)})


def huge_sample(folder):
    """Two arrays that are each within the limit."""
    with zipfile.ZipFile(folder / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in "a.npy", "b.npy":
            archive.writestr(name, b"")
            archive.getinfo(name).file_size = 600 * MIB
    return Dataset(folder / "a.npz", format="npz-files")


def huge_cell(folder):
    head = npy(folder, (3 * GIB,), size=2 * MIB).read_bytes()
    return Dataset(parquet(folder, x=[gzip.compress(head)]), ops=[ops.Array("x")])


def huge_document(folder):
    path = write_megatron(folder / "a", [[0] * 77])
    index = path.with_suffix(".idx")
    written(index, index.read_bytes().replace(struct.pack("<i", 77), struct.pack("<i", GIB)))
    return sparse(path, b"", 2 * GIB)


CASES = {
    "line": (limits.LINE_BYTES, lambda f: sparse(f / "a.jsonl", b'{"x": "', GIB)),
    "values in a line": (
        limits.LINE_VALUES,
        lambda f: written(f / "a.jsonl.gz", gzip.compress(b'{"x": [' + b"[]," * 3 * MIB, 1)),
    ),
    "compressed member": (limits.ROW_BYTES, huge_member),
    "member's name": (
        limits.PATH_CHARACTERS,
        lambda f: write_tar(f / "a.tar", [{"__key__": "k" * 5000, "x": 1}]),
    ),
    "compressed batch": (limits.ARROW_BATCH_BYTES, lambda f: huge_batch(f, 100, 9 * GIB, stream=True)),
    "row of a compressed batch": (limits.ROW_BYTES, lambda f: huge_batch(f, 1, 3 * GIB, stream=False)),
    "dictionary": (limits.ROW_BYTES, lambda f: write_arrow(f / "a.arrow", repeated_string(views=False))),
    "views": (limits.ROW_BYTES, lambda f: write_arrow(f / "a.arrow", repeated_string(views=True))),
    "npz sample": (limits.ROW_BYTES, huge_sample),
    "gzipped cell": (limits.ROW_BYTES, huge_cell),
    "document": (limits.ROW_BYTES, huge_document),
    "rounded length": (
        limits.ROW_BYTES,
        lambda f: Dataset(parquet(f, x=[[1], [2, 3]]), ops=[ops.Pad("x", multiple=2**29)]),
    ),
    "filled nulls": (
        limits.STEP_BYTES,
        lambda f: Dataset(parquet(f, x=["a"] + [None] * 9999), ops=[ops.FillNull("x", "x" * MIB)]),
        {"batch_size": 10_000},
    ),
    "npy header": (
        limits.NPY_HEADER_BYTES,
        lambda f: sparse(f / "a.npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", 3 * GIB), 4 * GIB),
    ),
    "npz directory": (limits.NPZ_DIRECTORY_BYTES, huge_directory),
    "parquet footer": (
        limits.PARQUET_FOOTER_BYTES,
        lambda f: sparse(f / "a.parquet", b"PAR1", 2 * GIB, struct.pack("<I", GIB) + b"PAR1"),
    ),
    "idx": (limits.INDEX_BYTES, huge_index),
    "manifest": (limits.MANIFEST_BYTES, lambda f: sparse(f / "a.json", b'{"batchwire_manifest":1', 2 * GIB)),
    "nested dtype": (limits.NESTING_DEPTH, lambda f: npy(f, descr="[('a', " * 40 + "'|u1'" + ")]" * 40)),
    "nested lists": (limits.NESTING_DEPTH, lambda f: parquet(f, x=[nested(40)])),
    "columns": (limits.COLUMNS, lambda f: npy(f, (0,), repr([(f"f{n}", "|u1") for n in range(20_001)]))),
    "stored row": (limits.ROW_BYTES, lambda f: npy(f, (1, 3 * GIB))),
    "first record": (limits.RECORD_BYTES, lambda f: huge_record(f, 0, 1)),
    "last record": (limits.RECORD_BYTES, lambda f: huge_record(f, 1, 0), {"batch_size": 2}),
    "packed row": (limits.ROW_BYTES, lambda f: Dataset(npy(f), pack=Pack("data", 2**40))),
    "padded row": (
        limits.ROW_BYTES,
        lambda f: Dataset(parquet(f, x=[[1], [2, 3]]), ops=[ops.Pad("x", 2**31 - 1)]),
    ),
    "empty rows": (limits.EMPTY_ROWS, lambda f: npy(f, (2**40, 0))),
    "stored image": (
        limits.IMAGE_PIXELS,
        lambda f: Dataset(parquet(f, x=[png(60_000, 60_000)]), ops=[ops.Image("x", size=8)]),
    ),
    "resized image": (
        limits.IMAGE_PIXELS,
        lambda f: Dataset(parquet(f, x=[png()]), ops=[ops.Image("x", resize=40_000, size=8, crop="center")]),
    ),
    "step rows": (limits.STEP_ROWS, npy, {"batch_size": 2**24 + 1}),
    "step rows on all ranks": (limits.STEP_ROWS, npy, {"batch_size": 2**20, "rank": 0, "world_size": 32}),
    "step bytes": (limits.STEP_BYTES, lambda f: npy(f, (1 << 20, 1 << 14)), {"batch_size": 1 << 20}),
    "epoch rows": (limits.DATASET_ROWS, lambda f: Mix([(npy(f), 1)], rows=2**60)),
    "mix": (limits.MIX_SOURCES, lambda f: Mix([(npy(f), 1)] * 1025)),
    "ops": (limits.OPS, lambda f: Dataset(npy(f), ops=[ops.Cast("data", "int8")] * 1025)),
    "path": (limits.PATH_CHARACTERS, lambda f: f / ("a" * 5000)),
}


@pytest.mark.parametrize("name", CASES)
def test_past_a_limit_comes_an_error_and_no_large_allocation(capped, tmp_path, name):
    limit, make, *options = CASES[name]
    with (
        Loader(make(tmp_path), server=capped.address, **dict(*options)) as loader,
        pytest.raises(LimitExceeded, match=f"over the limit of {limit:,}"),
    ):
        next(iter(loader))
    status = Path(f"/proc/{capped.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 < 400 * MIB


def test_a_request_that_is_too_large_is_refused(capped, tmp_path, transport):
    dataset = Dataset(npy(tmp_path), filter=[("data", "==", "x" * limits.REQUEST_BYTES)])
    server = Server(capped.address, timeout_s=10, shared_memory=transport == "shared_memory")
    with (
        Loader(dataset, server=server) as loader,
        pytest.raises(LimitExceeded, match=str(limits.REQUEST_BYTES)),
    ):
        next(iter(loader))


def test_too_many_shards_are_refused(serve, tmp_path):
    """Ten million files take too long to make, so this server's limit is lowered."""
    (tmp_path / "sitecustomize.py").write_text(
        "from batchwire_server.base import limits\nlimits.SHARDS = 5\n"
    )
    address, folder = serve(env={"PYTHONPATH": str(tmp_path)}).address, tmp_path / "shards"
    folder.mkdir()
    for number in range(6):
        np.save(folder / f"{number}.npy", np.arange(3))
    files = sorted(folder.iterdir())
    with Loader(files[:5], server=address) as loader:
        assert len(loader) == 15
    for source in folder, files:
        with Loader(source, server=address) as loader, pytest.raises(LimitExceeded, match="limit of 5"):
            len(loader)


def test_a_full_server_refuses_a_stream_until_another_ends(serve, tmp_path):
    address, path = serve("--max-streams", "1").address, npy(tmp_path, (1000,))

    def admitted():
        with Loader(path, server=address) as loader:
            try:
                return next(iter(loader)).num_rows == 1
            except LimitExceeded as error:
                assert "--max-streams" in str(error)
                return False

    with Loader(path, server=address) as first:
        next(batches := iter(first))
        assert not admitted()
        assert len(list(batches)) == 999
    eventually(admitted)
