"""Folders that read, but probably not as their owner means, get a warning. Ordinary ones get none."""

import gzip
import warnings

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, NotFound
from tests.ops.data import encode, photo
from tests.support import writers
from tests.support.reading import read_all, read_table
from tests.support.tables import write


def read_warned(data, server):
    """The first column, and the text of all the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        columns = read_all(data, 10_000, server=server)
    return next(iter(columns.values())), "".join(str(w.message) for w in caught if w.category is UserWarning)


@pytest.mark.parametrize(
    ("name", "count", "shape", "samples"),
    [
        ("{}", 12, (8, 8, 3), True),
        ("{}", 12, (3, 8, 10), True),
        ("scan{}", 12, (16, 16, 5), True),
        ("{}", 12, (28, 28), True),
        ("sample_{}", 12, (5, 4), True),
        ("{}", 100, (768,), True),
        ("{}", 9, (8, 8, 3), False),
        ("{}", 12, (100, 8), False),
        ("labels_{}", 64, (1000,), False),
        ("images_{}", 12, (50, 28, 28), False),
        ("poses_{}", 12, (500, 21, 3), False),
        ("part-{}", 100, (20, 20), False),
    ],
)
def test_npy_files_that_look_like_samples_get_a_warning_unless_the_format_is_given(
    name, count, shape, samples, tmp_path, server
):
    for number in range(count):
        np.save(tmp_path / f"{name.format(number)}.npy", np.zeros(shape, "u1"))
    data, text = read_warned(tmp_path, server)
    assert len(data) == count * shape[0]
    assert "npy-files" in text if samples else not text
    assert not read_warned(Dataset(tmp_path, format="npy"), server)[1]


def test_a_link_that_repeats_shards_gets_a_warning_and_a_list_that_does_gets_none(tmp_path, server):
    path = write(tmp_path / "v2/a.parquet", {"x": [1]})
    (tmp_path / "latest").symlink_to("v2")
    data, text = read_warned(tmp_path, server)
    assert data.tolist() == [1, 1] and "latest/a.parquet" in text and "come twice" in text
    assert not read_warned([path, tmp_path / "latest"], server)[1]


@pytest.mark.parametrize(
    ("log", "kind"),
    [("metadata/v1.metadata.json", "an Iceberg"), (".hoodie/hoodie.properties", "a Hudi")],
)
def test_a_table_whose_log_is_not_read_gets_a_warning_unless_its_files_are_listed(
    log, kind, tmp_path, bucket, server
):
    path = write(tmp_path / "day=1/a.parquet", {"x": [1]})
    assert not read_warned(tmp_path, server)[1]
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    for name in log, "day=1/a.parquet":
        bucket.put(tmp_path / name, name)
    for source in tmp_path, f"{tmp_path}/*/*.parquet", bucket.uri:
        assert f"is {kind} table" in read_warned(source, server)[1]
    assert not read_warned([path], server)[1]


def test_one_columns_unknown_sort_order_leaves_the_others_bounds_in_use(server, tmp_path):
    path, ours, unknown = tmp_path / "a.parquet", b"\x1c\x00\x00", b"\x7c\x00\x00"
    pq.write_table(pa.table({"a": range(20), "b": range(20)}), path, row_group_size=10)
    first, data = pq.ParquetFile(path).metadata.row_group(1).column(0), bytearray(path.read_bytes())
    assert data[:-8].endswith(ours * 2 + b"\0")  # the footer ends with each column's order
    data[-12:-9] = unknown
    start, stop = first.dictionary_page_offset, first.dictionary_page_offset + 2 * first.total_compressed_size
    data[start:stop] = bytes([255]) * (stop - start)  # so that a scan of the second group shows
    path.write_bytes(data)
    assert len(read_table(Dataset(path, filter=[("a", "<", 5)]), server=server)) == 5
    with pytest.raises(DataError):
        read_table(Dataset(path, filter=[("b", "<", 5)]), server=server)


def saved(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


LINES, PICTURE = b"".join(b'{"a": "%d"}\n' % n for n in range(100)), encode(photo(4, 4), "PNG")


@pytest.mark.parametrize(
    ("files", "rows", "words"),
    [
        ({"data/train.jsonl": LINES, "assets/a.png": PICTURE, "assets/b.png": PICTURE}, 100, ""),
        ({"data.jsonl": LINES[:11], "logo.png": PICTURE}, 1, 'format="jsonl"'),
        ({"train.json": LINES, "logo.png": PICTURE}, 1, 'format="jsonl"'),
        ({"labels.jsonl": LINES * 9, **{f"{n}.png": PICTURE for n in range(11)}}, 11, ""),
        ({"ant/1.png": PICTURE, "_BACKGROUND_/1.png": PICTURE}, 1, "_BACKGROUND_"),
        ({"a.json.gz": gzip.compress(LINES), "b.json": b'{"a": 1}'}, 100, "b.json' is skipped"),
    ],
)
def test_what_lies_beside_the_data_never_takes_its_place_unsaid(files, rows, words, tmp_path, server):
    data, text = read_warned(saved(tmp_path, files), server)
    assert len(data) == rows
    assert words in text if words else not text


def test_a_glob_through_a_delta_tables_name_warns_of_its_dead_files(tmp_path, server):
    for values in [1, 2], [3]:
        deltalake.write_deltalake(tmp_path / "table", pa.table({"x": values}), mode="overwrite")
    assert "is a Delta Lake table" in read_warned(f"{tmp_path}/t*/*.parquet", server)[1]


def test_a_list_of_both_halves_of_a_megatron_pair_gives_its_documents_once(tmp_path, server):
    writers.write_megatron(tmp_path / "a", [[1, 2], [3]])
    assert len(read_table(sorted(tmp_path.iterdir()), server=server)) == 2
    with pytest.raises(NotFound, match="give its extension too"):
        read_table(tmp_path / "a", server=server)


def test_a_filter_sees_a_tars_column_as_it_is_served(tmp_path, server):
    writers.write_tar(tmp_path / "a.tar", [{"__key__": "1", "jpg": b"j"}, {"__key__": "2", "png": b"p"}])
    for asked, expected in ("jpg", [b"j"]), ("jpg;png", [b"j", b"p"]):
        data = Dataset(tmp_path, columns=[asked], filter=[("jpg", "not in", [None])])
        assert [row["jpg"] for row in read_table(data, server=server)] == expected
