"""Buffers follow the rows' real sizes, and decoding a wide or lopsided table stays within the budget."""

import io

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Dataset, Loader, ops
from tests.safety.neighbours import MIB, watched
from tests.safety.processes import on
from tests.support.recordio import pack, write_records

LARGE = MIB
SIZES = [16] * 600 + [LARGE] * 40 + [16] * 600


def payload(row):
    return bytes([row % 251]) * SIZES[row]


def as_recordio(folder):
    return Dataset(
        write_records(folder / "a.rec", [pack(row, row, payload(row)) for row in range(len(SIZES))])
    )


def as_filtered_recordio(folder):
    return Dataset(as_recordio(folder).source, filter=[("id", "<", len(SIZES) - 1)])


def as_parquet(folder, kind=None, listed=()):
    cells = [
        payload(row) if kind is None else np.frombuffer(payload(row), np.uint8) for row in range(len(SIZES))
    ]
    pq.write_table(
        pa.table({"data": pa.array(cells, kind)}), path := folder / "a.parquet", row_group_size=620
    )
    return Dataset(path, ops=listed)


def as_parquet_lists(folder):
    return as_parquet(folder, pa.list_(pa.uint8()), [ops.Ragged("data")])


def as_npy_files(folder):
    (folder := folder / "samples").mkdir()
    for row in range(len(SIZES)):
        np.save(folder / f"{row}.npy", np.frombuffer(payload(row), np.uint8))
    return Dataset(folder, format="npy-files", ops=[ops.Ragged("data")])


def watch(server, batches):
    """Each batch, with the bytes that the server's buffers hold as it arrives, near any large row."""
    for batch in batches:
        near = 590 <= batch.index[0] < 650 or batch.index[0] == 1200
        yield batch, server.metric("buffer_bytes") if near else 0


@pytest.mark.parametrize(
    "make",
    [
        as_recordio,
        as_filtered_recordio,
        as_parquet,
        as_npy_files,
        pytest.param(as_parquet_lists, marks=pytest.mark.slow),
    ],
)
def test_a_run_of_large_rows_after_small_ones_comes_in_small_chunks(serve, tmp_path, make):
    server, held = watched(serve, "--memory", "32M"), []
    with Loader(make(tmp_path), 1, server=server.address) as loader:
        for row, (batch, buffer_bytes) in enumerate(watch(server, loader)):
            assert bytes(batch["data"][0]) == payload(row)
            held.append(buffer_bytes)
    assert len(held) >= len(SIZES) - 1
    assert LARGE < max(held) <= 26 * MIB


def test_images_that_decode_to_very_different_sizes_come_in_small_chunks(serve, tmp_path):
    def png(side):
        PIL.Image.new("L", (side, side), side % 251).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    sides = [int(size**0.5) for size in SIZES[:650]]
    encoded = {side: png(side) for side in set(sides)}
    pq.write_table(pa.table({"x": [encoded[side] for side in sides]}), path := tmp_path / "a.parquet")
    server = watched(serve, "--memory", "32M")
    with Loader(Dataset(path, ops=[ops.Image("x", mode="L")]), 1, server=server.address) as loader:
        for side, (batch, buffer_bytes) in zip(sides, watch(server, loader), strict=True):
            assert batch["x"][0].size == side * side
            assert (batch["x"][0] == side % 251).all()
            assert buffer_bytes <= 26 * MIB


def test_buffers_that_grew_for_one_huge_step_shrink_again(serve, tmp_path, transport):
    cells = [bytes([row]) * (16 * MIB if row == 1 else 1 << 18) for row in range(40)]
    records = [pack(row, row, cell) for row, cell in enumerate(cells)]
    server = watched(serve, "--memory", "32M")
    path = write_records(tmp_path / "a.rec", records)
    with Loader(path, 1, server=on(server.address, transport)) as loader:
        held = []
        for cell, batch in zip(cells, loader, strict=True):
            assert bytes(batch["data"][0]) == cell
            held.append(server.metric("buffer_bytes"))
    assert 0 < max(held[20:30]) < 6 * MIB


@pytest.mark.parametrize("filter", [None, [("c0", ">", 0.5)]], ids=["whole", "filtered"])
def test_a_table_too_wide_to_decode_at_once_is_decoded_in_bands(serve, tmp_path, filter):
    random, rows = np.random.default_rng(0), 8000
    columns = {f"c{number}": random.random(rows) for number in range(200)}
    columns["text"] = np.array([f"row {row}" * (row % 7) for row in range(rows)], object)
    (tmp_path / "table" / "part=7").mkdir(parents=True)
    pq.write_table(pa.table(columns), tmp_path / "table" / "part=7" / "a.parquet")
    kept = np.flatnonzero(columns["c0"] > 0.5) if filter else np.arange(rows)
    server = watched(serve, "--memory", "64M")
    with Loader(
        Dataset(tmp_path / "table", filter=filter), 1000, shuffle=True, server=server.address
    ) as loader:
        batches = list(loader)
    index = np.concatenate([batch.index for batch in batches])
    assert sorted(index) == list(range(len(kept)))
    for name, values in columns.items():
        assert np.array_equal(np.concatenate([batch[name] for batch in batches]), values[kept[index]])
    assert {str(part) for batch in batches for part in batch["part"]} == {"7"}
    assert server.metric("spilled_bytes_total") > 0  # the bands, though the cache holds the result
    assert server.metric("spill_bytes") == 0


@pytest.mark.slow
def test_a_large_row_group_with_its_bytes_in_a_few_rows_is_decoded_whole(serve, tmp_path):
    lengths = np.array([3] * 5000 + [500_000] * 40 + [0] * 77)
    edges = np.append(0, lengths.cumsum()).astype(np.int32)
    tokens = (np.arange(edges[-1]) % 1000).astype(np.int32)
    table = pa.table(
        {"t": pa.ListArray.from_arrays(edges, tokens), "kind": ["a", "b", "c"] * 1705 + ["a", "b"]}
    )
    pq.write_table(table, path := tmp_path / "a.parquet")
    with Loader(Dataset(path, ops=[ops.Ragged("t")]), 4, server=serve("--memory", "32M").address) as loader:
        rows = [
            (cell, kind) for batch in loader for cell, kind in zip(batch["t"], batch["kind"], strict=True)
        ]
    assert [len(cell) for cell, _ in rows] == lengths.tolist()
    assert np.array_equal(np.concatenate([cell for cell, _ in rows]), tokens)
    assert [kind for _, kind in rows] == table["kind"].to_pylist()
