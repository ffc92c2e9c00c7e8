"""Files that are not what their names say, and writers' habits."""

import datetime as dt
import json
import shutil

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Error, Loader, NotFound, Pack, Raw, StateMismatch, ops
from tests.support import corpus, writers
from tests.support.folders import fill
from tests.support.operating import batchwire
from tests.support.proxy import Proxy
from tests.support.reading import read_all, read_table, warnings_of
from tests.support.servers import free_port

FAULTS = corpus.ROOT.parent / "faults" / "files"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("a.orc", "does not read ORC.*read_table"),
        ("a.orc.gz meta.json", "does not read ORC"),
        ("a.h5", "does not read HDF5.*from_indexable"),
        ("a.zarr/zarr.json a.zarr/c/0", "does not read Zarr"),
        ("x/.zarray x/0.0", "does not read Zarr"),
        ("index.json shard.00000.mds", "MDS.*LocalDataset"),
        ("train.bin:text prepare.py", r'Raw\("uint16"\)'),
        ("a.npy:text", r'not in npy format.*Raw\("uint16"\)'),
    ],
)
def test_what_is_not_read_is_named_with_the_way_forward(server, tmp_path, names, words):
    fill(tmp_path, names)
    for source in tmp_path, *([tmp_path / names.partition(":")[0]] if " " not in names else []):
        with pytest.raises(Error, match=words):
            len(Loader(source, server=server))


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.npy", "a.npz", "a.tar", "a.jsonl.gz", "a.arrow", "a.bin", "a.jpg"]
)
def test_a_git_lfs_pointer_is_called_one(server, tmp_path, name):
    (tmp_path / name).write_text(LFS)
    with pytest.raises(Error, match="Git LFS pointer"):
        list(Loader(tmp_path, server=server))


def test_raw_refuses_a_file_that_is_not_whole_rows(server, tmp_path):
    np.arange(1000, 1100, dtype="u4").tofile(tmp_path / "b.bin")
    with pytest.raises(DataError, match="whole number of rows"):
        len(Loader(Dataset(tmp_path / "b.bin", format=Raw("u4", shape=3)), server=server))


def test_each_npz_may_be_one_row(server, tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (12, 3, 4, 4), np.uint8)
    for number, image in enumerate(images):
        np.savez_compressed(tmp_path / f"{number}.npz", image=image, label=number, box=np.ones(number))
    with pytest.raises(DataError, match="npz-files"):
        read_all(Dataset(tmp_path, columns=["image"]), server=server)
    found = read_all(
        Dataset(tmp_path, format="npz-files", ops=[ops.Ragged("box")]), shuffle=True, server=server
    )
    assert (found["image"] == images).all() and found["label"].tolist() == list(map(len, found["box"])) == [
        *range(12)
    ]
    assert found["path"].tolist() == [str(tmp_path / f"{number}.npz") for number in range(12)]
    with pytest.raises(DataError, match=r"1\.npz.*'box' has shape \(1,\)"):
        read_all(Dataset(tmp_path, format="npz-files"), server=server)


def test_files_pair_by_all_but_their_extensions(server, tmp_path):
    for folder, extension in ("img", "jpg"), ("masks", "png"):
        (tmp_path / folder).mkdir()
        for number in range(11):
            (tmp_path / folder / f"{number}.{extension}").write_text(f"{folder} {number}")
    expected = [{"image": b"img %d" % number, "mask": b"masks %d" % number} for number in range(11)]
    for image, mask in ("img/*.jpg", "masks/*.png"), ("img", "masks"):
        data = Dataset({"image": tmp_path / image, "mask": tmp_path / mask}, format="files")
        assert read_table(data, shuffle=True, server=server) == expected


def test_a_column_that_some_shards_lack_may_be_null(server, tmp_path):
    write(tmp_path / "0.parquet", x=[1, 2])
    write(tmp_path / "1.parquet", x=[3], y=[[7]])
    with pytest.raises(DataError, match='missing_columns="null"'):
        len(Loader(tmp_path, server=server))
    assert [row["y"] for row in read_table(Dataset(tmp_path, missing_columns="null"), server=server)] == [
        None,
        None,
        [7],
    ]
    assert read_table(Dataset(tmp_path, missing_columns="null", pack=Pack("y", 1)), server=server) == [
        {"y": [7]}
    ]


def test_pruned_partitions_are_not_opened_and_may_come_and_go(server, tmp_path):
    write(tmp_path / "day=2024-01-02/a.parquet", x=[1, 2, 3])
    (write(tmp_path / "day=2024-01-01/a.parquet", x=[0])).write_text("damaged")
    for day in dt.date(2024, 1, 2), "2024-01-02":
        filter = [("day", ">=", day), ("x", "<", 3)]
        with pytest.raises(DataError, match="prune=True"):
            len(Loader(Dataset(tmp_path, filter=filter), server=server))
        data = Dataset(tmp_path, filter=filter, prune=True)
        assert read_table(data, server=server) == [{"x": x, "day": "2024-01-02"} for x in (1, 2)]
    with Loader(data, server=server) as before, Loader(data, server=server) as after:
        state = before.state_dict()
        write(tmp_path / "day=2023-12-31/a.parquet", other=["text"])
        after.load_state_dict(state)
        write(tmp_path / "day=2024-01-03/a.parquet", x=[1])
        with pytest.raises(StateMismatch):
            Loader(data, server=server).load_state_dict(state)


def test_a_filter_takes_dotted_fields_unless_a_column_has_that_name(server, tmp_path):
    meta = [
        {"lang": "en", "score": {"q": 1}},
        None,
        {"lang": "de", "score": {"q": 5}},
        {"lang": "en", "score": None},
    ]
    path = write(tmp_path / "a.parquet", x=range(4), meta=meta, **{"meta.x": [0, 1, 0, 0]})
    cases = {("meta.lang", "==", "en"): [0, 3], ("meta.score.q", ">", 1): [2], ("meta.x", "==", 1): [1]}
    for condition, expected in (cases | {("meta.lang", "in", (None,)): [1]}).items():
        assert (
            read_all(Dataset(path, columns=["x"], filter=[condition]), server=server)["x"].tolist()
            == expected
        )
    with pytest.raises(Error, match=r"no column 'lng'.*Did you mean 'lang'"):
        len(Loader(Dataset(path, filter=[("meta.lng", "==", "en")]), server=server))


@pytest.mark.parametrize("null", ["NULL", "null", "nan", "None", "__HIVE_DEFAULT_PARTITION__"])
def test_an_older_spelling_of_a_null_partition_is_one_among_numbers(server, tmp_path, null):
    fill(tmp_path, f"year=2024/a.parquet year={null}/a.parquet")
    assert {row["x"]: row["year"] for row in read_table(tmp_path, server=server)} == {0: 2024, 1: None}


def test_such_a_spelling_is_a_word_among_words(server, tmp_path):
    fill(tmp_path, "lang=en/a.parquet lang=nan/a.parquet")
    assert [row["lang"] for row in read_table(tmp_path, server=server)] == ["en", "nan"]


def test_nulls_that_a_filter_has_removed_do_no_harm(server, tmp_path):
    path = write(tmp_path / "a.parquet", ok=[True, False, True], width=[3, None, 5])
    assert read_all(Dataset(path, filter=[("ok", "==", True)]), server=server)["width"].tolist() == [3, 5]
    with pytest.raises(DataError, match="has nulls"):
        read_all(Dataset(path, filter=[("ok", "==", False)]), server=server)


def test_integers_that_became_floats_in_one_shard_can_be_cast(server, tmp_path):
    write(tmp_path / "0.parquet", n=[1, 2, 3])
    write(tmp_path / "1.parquet", n=[4.0, None, 6.0])
    with pytest.raises(DataError, match=r"Add ops.Cast\('n', 'float64'\)"):
        len(Loader(tmp_path, server=server))
    data = Dataset(tmp_path, ops=[ops.Cast("n", "float64")])
    np.testing.assert_array_equal(read_all(data, server=server)["n"], [1, 2, 3, 4, np.nan, 6])
    write(tmp_path / "0.parquet", n=[2**53 + 1])
    with pytest.raises(DataError, match=r"Column 'n' of .*0.parquet.* not in range"):
        read_all(data, server=server)


@pytest.mark.parametrize("shape", [b"[2, 3]", b"\x80\x05pickle"], ids=["json", "pickled"])
def test_rays_tensors_keep_their_shape_or_say_that_they_cannot(server, tmp_path, shape):
    metadata = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": shape}
    schema, values = (
        pa.schema([pa.field("x", pa.large_list(pa.int8()), metadata=metadata)]),
        np.arange(12).reshape(2, 6),
    )
    pq.write_table(pa.table([values.tolist()], schema), path := tmp_path / "a.parquet")
    if shape.startswith(b"["):
        for listed in [], [ops.Ragged("x")]:
            found = read_all(Dataset(path, ops=listed), server=server)["x"]
            assert [cell.tolist() for cell in found] == values.reshape(2, 2, 3).tolist()
    else:
        assert "pickled" in warnings_of(path, server=server)[0]


@pytest.mark.skipif(not FAULTS.exists(), reason="the files from other writers are absent")
def test_other_writers_files(server, tmp_path):
    folder = shutil.copytree(FAULTS, tmp_path / "files")
    path = folder / "fastparquet_stats.parquet"
    expected = [
        row["id"] for row in pq.read_table(path, columns=["id", "grade2"]).to_pylist() if row["grade2"] == 10
    ]
    found = read_all(Dataset(path, columns=["id"], filter=[("grade2", "==", 10)]), server=server)
    assert found["id"].tolist() == expected != []
    with pytest.raises(DataError, match="sparse matrix"):
        len(Loader(folder / "scipy/csr.npz", server=server))


def test_a_delta_table_gives_its_live_rows_and_a_running_job_keeps_its_version(serve, tmp_path):
    table, address = str(tmp_path / "table"), f"127.0.0.1:{free_port()}"
    rows = pa.table({"id": range(6), "day": [dt.date(2024, 1, 1 + n % 2) for n in range(6)]})
    deltalake.write_deltalake(table, rows, partition_by=["day"])
    deltalake.DeltaTable(table).delete("id = 3")
    first = serve(listen=address)

    def ids(source, **options):
        return sorted(row["id"] for row in read_table(Dataset(source, **options), server=address))

    assert ids(table) == ids(f"{table}/*/*.parquet") == [0, 1, 2, 4, 5]
    assert (
        ids(f"{table}/day=2024-01-02")
        == ids(table, filter=[("day", "==", "2024-01-02")], prune=True)
        == [1, 5]
    )
    with Loader(table, 10, server=address) as job:
        assert len(job) == 1
        first.kill()
        deltalake.write_deltalake(table, rows[:1], mode="overwrite")
        serve(listen=address)
        assert sorted(next(iter(job))["id"]) == [0, 1, 2, 4, 5]
    assert ids(table) == [0]


def test_a_table_that_was_only_appended_to_keeps_the_fingerprint_of_its_files(server, tmp_path):
    for _ in range(3):
        deltalake.write_deltalake(tmp_path / "table", pa.table({"id": [1, 2]}), mode="append")
    shutil.copytree(tmp_path / "table", tmp_path / "plain", ignore=shutil.ignore_patterns("_*"))
    table, plain = (Loader(tmp_path / name, server=server).state_dict() for name in ("table", "plain"))
    assert table == plain


@pytest.mark.parametrize("kept_in", ["cache", "manifest"])
def test_a_second_server_opens_without_scanning_again(serve, s3, bucket, tmp_path, kept_in):
    rng = np.random.default_rng(0)
    for number in range(3):
        lines = [{"n": n, "t": rng.integers(99, size=n % 40).tolist()} for n in range(1500)]
        bucket.put(writers.write_jsonl(tmp_path / f"{number}.jsonl", lines))
    source, cache = bucket.uri, ["--cache-dir", tmp_path / "cache"] * (kept_in == "cache")
    if kept_in == "manifest":
        source = tmp_path / "manifest.json"
        asked = "--filter", '[("n", ">", 9)]', "--pack", 'Pack("t", 64, split=False)'
        assert batchwire("index", bucket.uri, *asked, "-o", source).returncode == 0
        assert json.loads(source.read_text())["scans"]
    data = Dataset(source, filter=[("n", ">", 9)], pack=Pack("t", 64, split=False))
    with Proxy(s3.endpoint) as proxy:
        env = {"AWS_ENDPOINT_URL": proxy.endpoint}
        listed = Dataset(bucket.uri, filter=data.filter, pack=data.pack)
        expected = read_table(listed, 99, server=serve(*cache, env=env).address)
        for path in (tmp_path / "cache").glob("*/*.range"):  # the data must not be what spares the scan
            if path.stat().st_size > 50_000:
                path.unlink()
        second, before = serve(*cache, env=env).address, proxy.stats()["bytes"]
        assert Loader(data, server=second).num_rows == len(expected)
        assert proxy.stats()["bytes"] - before <= 3 * 1024
        assert read_table(data, 99, server=second) == expected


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
