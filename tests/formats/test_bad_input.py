"""Bad and outsize rows: they spoil nothing but themselves, and no error quotes them."""

import io
import json
import struct

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwire import DataError, Dataset, Error, LimitExceeded, Loader, Mix, Server, ops
from tests.support.internals import OpInput, Pipeline, limits
from tests.support.opening import opened, parts_of, rows_of
from tests.support.reading import read_all, read_table
from tests.support.recordio import pack, write_records
from tests.support.servers import eventually
from tests.support.writers import write_arrow, write_jsonl, write_tar, write_tfrecord

SECRET = 9007199254740993


def numbered_tar(path, numbers):
    """Sample 3 has a bad member."""
    return write_tar(path, [{"__key__": n, "cls": "cat" if n == 3 else n, "txt": n % 2} for n in numbers])


def labels(data, server):
    """With None for a filler."""
    with Loader(data, 4, server=server) as loader:
        return [int(n) if valid else None for b in loader for n, valid in zip(b["cls"], b.valid, strict=True)]


@pytest.mark.parametrize("first", ["a.tar.gz", "a.tar"])
def test_a_bad_sample_beside_compressed_ones_spoils_only_its_row(tmp_path, server, first):
    paths = [numbered_tar(tmp_path / first, range(6)), numbered_tar(tmp_path / "b.tar.gz", [6, 7])]
    odd = {"filter": [("txt", "==", "1")]}
    assert labels(Dataset(paths, on_error="fill"), server) == [0, 1, 2, None, 4, 5, 6, 7]
    assert labels(Dataset(paths, on_error="fill", **odd), server) == [1, None, 5, 7]
    assert labels(Dataset(paths, filter=[("txt", "==", "0")]), server) == [0, 2, 4, 6]
    halves = [(Dataset(paths, on_error="fill", filter=[("txt", "==", text)]), 1) for text in "01"]
    assert sorted(labels(Mix(halves, rows=8), server), key=str) == [0, 1, 2, 4, 5, 6, 7, None]
    # The blocks are in the cache by now. And no filter may take a blank for the bad value.
    for data in (
        Dataset(paths),
        Dataset(paths, **odd),
        Dataset(paths, on_error="fill", filter=[("cls", "==", 0)]),
    ):
        with pytest.raises(DataError, match=rf"row 3 of .*{first}.*not an integer"):
            labels(data, server)


def test_bad_text_in_a_compressed_npz_becomes_a_filler(tmp_path, server):
    text = np.array([97, 0xFFFFFF, 99], "<u4").view("<U1")
    np.savez_compressed(tmp_path / "a.npz", cls=np.arange(3), text=text)
    assert labels(Dataset(tmp_path / "a.npz", on_error="fill"), server) == [0, None, 2]


def times_of_two_units(folder):
    for unit, count in ("s", SECRET), ("ns", 0):
        write_arrow(folder / f"{unit}.arrow", pa.table({"x": pa.array([count], pa.timestamp(unit))}))
    return folder


def table_with_a_bad_commit(folder):
    deltalake.write_deltalake(folder, pa.table({"x": [1]}))
    (folder / "_delta_log" / f"{1:020}.json").write_text(json.dumps({"add": f"max is {SECRET}"}))
    return folder


def not_npy(folder):
    (folder / "a.npy").write_text(str(SECRET))
    return Dataset(folder / "a.npy", format="npy")


LEAKS = {
    "cls": lambda f: write_tar(f / "a.tar", [{"__key__": 0, "cls": f"{SECRET}x"}]),
    "integer among floats": lambda f: write_jsonl(f / "a.jsonl", [{"x": SECRET}, {"x": 0.5}]),
    "label": lambda f: Dataset(write_records(f / "a.rec", [pack(90071.5, 0, b"x")]), format="insightface"),
    "cast": times_of_two_units,
    "log": table_with_a_bad_commit,
    "first bytes": not_npy,
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_readers_error_quotes_no_value(tmp_path, server, name):
    with pytest.raises(DataError) as caught:
        read_table(LEAKS[name](tmp_path), server=server)
    assert str(tmp_path) in str(caught.value) and "90071" not in str(caught.value)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst"])
def test_what_lies_in_the_strings_of_long_lines_is_not_counted_as_values(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "LINE_VALUES", 10)
    text = ('\\",[' + "," * 5) * 700_000  # Its escapes fall at every place relative to the reads.
    rows = [{"x": text, "y": 1}, {"x": "short", "y": 2}, {"x": text + "\\", "y": 3}]
    assert rows_of(opened(write_jsonl(tmp_path / name, rows)).reader) == rows
    with pytest.raises(LimitExceeded, match="Values in a line"):
        opened(write_jsonl(tmp_path / name, [{"x": text + "\\", "y": [0] * 10}]))


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"data_page_version": "2.0"}])
def test_one_huge_list_among_small_ones_is_refused_before_it_is_decoded(tmp_path, monkeypatch, options):
    monkeypatch.setattr(limits, "ROW_BYTES", 800_000)
    for longest in 100_000, 100_001:
        pq.write_table(
            pa.table({"x": [[1]] * 9 + [[0] * longest, []]}), path := tmp_path / "a.parquet", **options
        )
        if longest == 100_000:
            assert sum(len(part["x"]) for part in parts_of(opened(path).reader)) == 11
    with pytest.raises(LimitExceeded, match="Bytes in a row of row group 0"):
        parts_of(opened(path).reader)


@pytest.mark.parametrize("claimed", [0, 40])
def test_a_row_group_that_claims_too_few_rows_is_refused(tmp_path, server, claimed):
    pq.write_table(pa.table({"x": range(50)}), path := tmp_path / "a.parquet", store_schema=False)
    before, _, after = path.read_bytes().rpartition(struct.pack("BBB", 0x16, 2 * 50, 0x26))
    path.write_bytes(before + struct.pack("BBB", 0x16, 2 * claimed, 0x26) + after)
    assert pq.ParquetFile(path).metadata.row_group(0).num_rows == claimed
    with pytest.raises(DataError, match="claims fewer rows"):
        read_all(path, server=server)


def test_a_tiff_whose_pages_lead_in_a_circle_is_a_bad_row(tmp_path, server):
    Image.new("L", (4, 4)).save(file := io.BytesIO(), "TIFF")
    tiff = bytearray(file.getvalue())
    first, tags = struct.unpack_from("<IH", tiff, 4)
    struct.pack_into("<I", tiff, first + 2 + 12 * tags, first)
    path = write_tar(tmp_path / "a.tar", [{"__key__": 0, "tif": bytes(tiff)}])
    with pytest.raises(DataError, match="in a circle"):
        read_all(Dataset(path, ops=[ops.Image("tif", mode="stored")]), server=server)


def test_a_long_feature_keeps_its_values_beside_short_ones(tmp_path, server):
    rows = [{"x": [0.5, 1.5]}, {"x": [float(n) for n in range(70_000)]}, {"x": []}]
    assert read_table(write_tfrecord(tmp_path / "a.tfrecord", rows), server=server) == rows


@pytest.mark.parametrize(
    "op", [lambda names: ops.Cast(names, "float32"), lambda names: ops.Stack(names, "all")]
)
def test_an_op_on_many_columns_does_not_search_them_all_for_each(tmp_path, monkeypatch, op):
    names, searched, search = [f"c{n}" for n in range(200)], [], OpInput.column
    pq.write_table(pa.table({name: [1] for name in names}), tmp_path / "a.parquet")
    monkeypatch.setattr(
        OpInput, "column", lambda self, name: searched.extend(self.columns) or search(self, name)
    )
    Pipeline([op(names)], opened(tmp_path / "a.parquet").reader.columns, list)
    assert len(searched) <= 2 * len(names)


def test_a_server_that_ends_while_it_reads_a_tables_log_leaves_no_copy(tmp_path, serve):
    """The library is replaced by one that asks the server to end, and never returns."""
    deltalake.write_deltalake(table := tmp_path / "t", pa.table({"x": [1]}))
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "deltalake.py").write_text(
        "import os, signal, time\n"
        "def DeltaTable(folder):\n"
        f"    os.link(folder + '/_delta_log/{0:020}.json', {str(tmp_path / 'seen')!r})\n"
        "    os.kill(os.getpid(), signal.SIGTERM)\n"
        "    time.sleep(600)\n"
    )
    process = serve(env={"PYTHONPATH": str(tmp_path), "TMPDIR": str(scratch)})
    with Loader(table, server=Server(process.address, timeout_s=1)) as loader, pytest.raises(Error):
        len(loader)
    eventually(lambda: (tmp_path / "seen").exists() and not any(scratch.iterdir()))
