"""Lists, text and nulls come back as they were written, wherever the cache keeps them."""

import datetime
import decimal
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from batchwire import Loader
from tests.safety.neighbours import watched
from tests.support.internals import varying
from tests.support.tables import write

compiled = pytest.mark.skipif(not varying.native, reason="the kernel was not compiled")

CELLS = {
    "text": (pa.string(), ["", "é" * 70, None, "a\0b", "x" * 300]),
    "blob": (pa.large_binary(), [b"\xff" * 128, b"", None]),
    "count": (pa.int16(), [1, None, -3, 4]),
    "flag": (pa.bool_(), [True, None, False, True, True]),
    "nothing": (pa.null(), [None]),
    "day": (pa.date32(), [datetime.date(2020, 1, 2), datetime.date(1960, 3, 4)]),
    "money": (pa.decimal128(20, 2), [decimal.Decimal("1.25"), None]),
    "id": (pa.uuid(), [b"a" * 16, None, b"b" * 16]),
    "numbers": (pa.list_(pa.int64()), [[], list(range(200)), None, [None, 2], [7]]),
    "flags": (pa.large_list(pa.bool_()), [[True, False, None] * 7, [], [True]]),
    "words": (pa.list_(pa.list_(pa.string())), [[["a", None], None, []], [], [["bc"]], None]),
    "pairs": (pa.list_(pa.string(), 2), [["a", "b"], [None, ""], ["c", "d"]]),
    "map": (pa.map_(pa.string(), pa.float32()), [[("a", 1.0), ("b", None)], None, []]),
    "struct": (
        pa.struct({"bytes": pa.binary(), "at": pa.list_(pa.struct({"x": pa.int8()}))}),
        [{"bytes": b"1", "at": [{"x": 1}, None]}, None, {"bytes": None, "at": None}],
    ),
}


def table_of(rows):
    random = np.random.default_rng(0)
    columns = {"row": pa.array(np.arange(rows)), "name": pa.array(np.arange(rows)).cast(pa.string())}
    for name, (kind, cells) in CELLS.items():
        columns[name] = pa.array(cells, kind).take(random.integers(len(cells), size=rows))
    return pa.table(columns)


def assert_rows(batch, table):
    found = batch.to_arrow()
    found.validate(full=True)
    assert pa.Table.from_batches([found]).equals(table.take(batch.index))


def drop_spilled_pages(pid):
    """As the kernel would when short of memory. It leaves those that the server has touched in its map."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        if "(deleted)" in (name := os.path.realpath(link)) and "memfd" not in name and link.is_file():
            with link.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("memory", ["1G", "8M"])
@pytest.mark.parametrize("kernel", ["compiled", "arrow"])
def test_shuffled_rows_of_every_type_are_right(tmp_path, serve, memory, kernel):
    table = table_of(16_000)
    path = write(tmp_path / "a.parquet", table, row_group_size=2000)
    server, seen = (
        watched(serve, "--memory", memory, env={"BATCHWIRE_NO_KERNEL": str(int(kernel == "arrow"))}),
        [],
    )
    with Loader(path, 1000, shuffle=True, server=server.address) as loader:
        for batch in loader:
            assert_rows(batch, table)
            seen += batch.index.tolist()
    assert sorted(seen) == list(range(len(table)))
    assert (server.metric("spilled_bytes_total") > 0) == (memory == "8M")


def test_spilled_rows_that_left_the_page_cache_are_read_from_disk(tmp_path, serve):
    table = table_of(30_000)
    path = write(tmp_path / "a.parquet", table, row_group_size=2000)
    server = watched(serve, "--memory", "8M")
    with Loader(path, 50, shuffle=True, server=server.address, prefetch=1) as loader:
        for step, batch in zip(range(40), loader, strict=False):
            assert_rows(batch, table)
            if step < 4:
                drop_spilled_pages(server.pid)
    assert server.metric("spilled_bytes_total") > 0


def packed(batch):
    codec = varying.RowCodec(batch.schema)
    data, places = codec.pack(batch)
    return codec, data, data.ctypes.data + places["start"].astype(np.int64), places["length"].astype(np.int64)


@compiled
@pytest.mark.parametrize("start, count", [(0, 300), (13, 101), (299, 1), (5, 0)])
def test_slices_are_packed_and_rows_may_repeat(start, count):
    batch = table_of(300).to_batches()[0].slice(start, count)
    codec, _data, addresses, lengths = packed(batch)
    rows = np.random.default_rng(1).integers(max(count, 1), size=3 * count)
    found = pa.RecordBatch.from_arrays(codec.unpack(addresses[rows], lengths[rows]), schema=batch.schema)
    found.validate(full=True)
    assert found.equals(batch.take(rows))


@compiled
def test_a_row_of_the_wrong_length_is_refused():
    codec, _data, addresses, lengths = packed(table_of(9).to_batches()[0])
    for length in *range(lengths[0]), lengths[0] + 1:
        with pytest.raises(ValueError, match="damaged"):
            codec.unpack(addresses[:1], np.array([length]))


@compiled
@pytest.mark.parametrize("offsets", [[0, 9, 3], [0, -1, 3], [2, 1, 3]])
def test_offsets_outside_the_values_are_refused(offsets):
    buffers = [None, pa.py_buffer(np.array(offsets, np.int32)), pa.py_buffer(b"abc")]
    with pytest.raises(ValueError, match="offsets"):
        packed(pa.record_batch({"text": pa.Array.from_buffers(pa.string(), 2, buffers)}))


def test_types_that_cannot_be_packed_stay_in_arrow():
    for kind in pa.string_view(), pa.list_(pa.dictionary(pa.int8(), pa.string())), pa.list_view(pa.int8()):
        assert varying.codec_for(pa.schema({"x": kind})) is None
