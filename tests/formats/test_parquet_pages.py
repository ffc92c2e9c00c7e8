"""Lists of numbers that are decoded straight from their pages are what pyarrow makes of them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Loader, Pack
from tests.support.internals import Footer, pages
from tests.support.opening import opened, parts_of
from tests.support.tables import read_table, write

ROWS = 9000
WRITINGS = [
    {"data_page_version": version, "compression": compression, **more}
    for version in ("1.0", "2.0")
    for compression, more in [
        ("none", {"use_dictionary": False}),
        ("snappy", {"data_page_size": 80_000, "write_page_checksum": True}),
        ("zstd", {"dictionary_pagesize_limit": 5000}),  # which it outgrows, to go on with plain pages
    ]
]

compiled = pytest.mark.skipif(not pages.native, reason="the kernel was not compiled")


def usual_table():
    random = np.random.default_rng(0)
    lengths = random.poisson(4, ROWS) * (np.arange(ROWS) % 1000 > 20)
    lengths[77] = 5000
    offsets = np.append(0, lengths.cumsum())
    count, nulls = offsets[-1], pa.array(np.arange(ROWS) % 3 + lengths == 0)
    elements = {
        name: random.integers(np.iinfo(name).min, np.iinfo(name).max, count, name)
        for name in ("int8", "uint16", "int32", "uint64")
    }
    elements |= {"constant": np.full(count, 7), "sorted": np.arange(count) // 100}
    columns = {name: pa.ListArray.from_arrays(offsets, values) for name, values in elements.items()}
    columns["with_nulls"] = pa.LargeListArray.from_arrays(offsets, random.random(count).round(2), mask=nulls)
    columns["fixed"] = pa.FixedSizeListArray.from_arrays(random.random(4 * ROWS, np.float32), 4)
    kind = pa.list_(pa.field("element", pa.int64(), nullable=False))
    required = pa.ListArray.from_arrays(offsets, random.integers(3000, size=count), kind)
    return pa.table(columns).append_column(pa.field("required", kind, nullable=False), required)


def chunks_of(path):
    """For each column of a file of one row group, what `pages.decode` takes."""
    data = np.fromfile(path, np.uint8)
    entry = type("Entry", (), {"path": str(path), "file": type("File", (), {"size": len(data)})})
    encoded = data[-8 - int(data[-8:-4].view("<u4")[0]) :].tobytes()
    footer = Footer(pq.read_metadata(path), encoded, "", entry)
    for field, chunk in zip(footer.schema, footer.groups[0].chunks, strict=True):
        yield data[chunk.start : chunk.stop], field, footer.leaves[field.name][0], chunk, footer.rows[0]


@compiled
@pytest.mark.parametrize("options", WRITINGS, ids=str)
def test_usual_columns_are_decoded_without_pyarrow(tmp_path, server, options):
    table = usual_table()
    path = write(tmp_path / "a.parquet", table, **options)
    for data, field, leaf, chunk, rows in chunks_of(path):
        assert pages.suits(field, leaf, chunk), field
        assert pages.decode(data, field, leaf, chunk, rows).to_pylist() == table[field.name].to_pylist(), (
            field
        )
    found = read_table(path, 4000, shuffle=True, server=server)
    assert all(found[name].to_pylist() == table[name].to_pylist() for name in table.column_names)


@pytest.mark.parametrize("memory", ["1G", "32M"])
def test_usual_and_unusual_columns_stay_side_by_side(tmp_path, serve, memory):
    rows = np.arange(ROWS)
    table = pa.table(
        {
            "number": rows,
            "text": [f"row {row} " * 20 for row in rows],
            "list": [[row, -row] * 2 for row in rows],
            "null_element": [[1, None] if row == 8000 else [row] * 4 for row in rows],
            "lone_null_element": [[None] if row == 8000 else [row] * 4 for row in rows],
            "nested": [[[row] * 4, []] for row in rows],
        }
    )
    path = write(tmp_path / "a.parquet", table)
    found = read_table(path, 4000, shuffle=True, server=serve("--memory", memory).address)
    assert found.to_pydict() == table.to_pydict()


@compiled
@pytest.mark.parametrize("options", WRITINGS, ids=str)
def test_damage_is_left_to_pyarrow_or_read_as_pyarrow_reads_it(tmp_path, options):
    table = usual_table().select(["sorted", "required", "with_nulls"])
    path = write(tmp_path / "a.parquet", table, **options)
    whole, random, declined = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for _, field, leaf, chunk, rows in chunks_of(path):
        for trial in range(100):
            start = [chunk.start, chunk.data_start][trial % 2]
            at = start + random.integers(
                chunk.stop - start if trial % 3 == 0 else min(90, chunk.stop - start)
            )
            damaged = whole.copy()
            damaged[at] ^= 1 << random.integers(8)
            found = pages.decode(damaged[chunk.start : chunk.stop], field, leaf, chunk, rows)
            if found is None:
                declined += 1
                continue
            file = pq.ParquetFile(pa.BufferReader(damaged), page_checksum_verification=True)
            try:
                wanted = file.read([field.name], use_threads=False)[0].combine_chunks()
            except OSError:  # so the damage must lie where it changes no value
                wanted = pq.read_table(path, columns=[field.name])[0].combine_chunks()
            assert found.equals(wanted) or str(found.to_pylist()) == str(wanted.to_pylist()), (field, at)
    assert declined > 20


@compiled
@pytest.mark.parametrize("dictionary", [True, False])
@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_the_first_rows_come_from_the_start_of_a_large_page(tmp_path, version, compression, dictionary):
    random = np.random.default_rng(0)
    documents = [random.integers(9000, size=size, dtype=np.int32) for size in random.integers(900, size=600)]
    documents[2:4] = [], None
    documents = pa.array(documents, pa.list_(pa.int32()))
    options = {"data_page_version": version, "compression": compression, "use_dictionary": dictionary}
    path = write(tmp_path / "a.parquet", {"t": documents}, **options)
    [(data, field, leaf, chunk, rows)] = chunks_of(path)
    start = data[: chunk.data_start - chunk.start + pages.HEAD_BYTES]
    head = pages.decode_head(start, field, leaf, chunk, rows, values=4000)
    assert len(start) < len(data) and 3990 < len(head.values) < 5000
    assert head.to_pylist() == documents[: len(head)].to_pylist()
    parts = [part["t"] for part in parts_of(opened(path).reader, 32 << 10)]
    assert pa.concat_arrays(parts).to_pylist() == documents.to_pylist()


def test_a_page_that_fails_its_checksum_is_an_error(tmp_path, server):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    path = write(tmp_path / "a.parquet", {"x": usual_table()["sorted"]}, **options)
    data = np.fromfile(path, np.uint8)
    data[50_000] ^= 1
    data.tofile(path)
    with pytest.raises(DataError, match=r"Column 'x' .* checksum"):
        read_table(path, 4000, server=server)


@pytest.mark.parametrize("separator", [None, 9])
@pytest.mark.parametrize("length, stride", [(700, None), (90_000, None), (500, 130), (100, 900)])
def test_packed_rows_run_across_row_groups_in_any_order(tmp_path, server, length, stride, separator):
    random = np.random.default_rng(0)
    documents = [random.integers(10, 999, size) for size in random.integers(0, 3200, 200)]
    path = write(tmp_path / "a.parquet", {"t": documents}, row_group_size=25)
    tokens = np.concatenate([np.append(each, separator) if separator else each for each in documents])
    wanted = np.lib.stride_tricks.sliding_window_view(tokens, length)[:: stride or length]
    pack = Pack("t", length, stride=stride, separator=separator)
    with Loader(Dataset(path, pack=pack), 64, shuffle=True, server=server) as loader:
        batches = list(loader)
    index = np.concatenate([batch.index for batch in batches])
    assert sorted(index) == list(range(len(wanted)))
    assert np.array_equal(np.concatenate([batch["t"] for batch in batches]), wanted[index])
