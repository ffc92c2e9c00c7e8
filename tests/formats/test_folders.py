"""Folders that are not what they seem, files that are not what their names say, and writers' habits."""

import datetime as dt
import json
import shutil

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Error, Loader, Pack, Raw, StateMismatch, ops
from tests.cli.commands import output_of
from tests.support import corpus, writers
from tests.support.operating import batchwire
from tests.support.proxy import Proxy
from tests.support.reading import read_all, read_table, warnings_of
from tests.support.servers import free_port

FAULTS = corpus.ROOT.parent / "faults" / "files"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


def fill(folder, names):
    """Each parquet, JSON Lines or tar file gets one row. The rest are not read."""
    for number, name in enumerate(names.split()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"x": [number]}), path)
        elif name.endswith(".jsonl"):
            writers.write_jsonl(path, [{"x": number}])
        elif name.endswith(".tar"):
            writers.write_tar(path, [{"__key__": "k", "cls": number}])
        else:
            path.write_text("{}" if name.endswith(".json") else "unread")
    return folder


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("data/train-0.parquet data/test-0.parquet", "several splits*/data/train*'"),
        ("train/a.jsonl validation/a.jsonl", "several splits*/train'"),
        ("train/cat/a.jpg train/dog/a.jpg val/cat/a.jpg", "several splits*/train'"),
        ("en/c4-train.0.jsonl de/c4-train.0.jsonl en/c4-validation.0.jsonl", "several splits*/**/*train*'"),
        ("p-00000-of-00003.parquet p-00002-of-00003.parquet", "there are 3*number 1 is missing"),
        ("p-1-of-3.jsonl p-3-of-3.jsonl", "number 2 is missing"),
        ("p-0-of-1.parquet p-0-of-2.parquet p-1-of-2.parquet", "sets of 1 and of 2"),
        ("s-000.tar s-001.tar s-003.tar", "number 2 is missing"),
        ("a.parquet _b.parquet", "_b.parquet' looks like data"),
        ("a.parquet _key=1/b.parquet", "_key=1' looks like data"),
        ("cat/a.jpg dog/_DSC1.jpg dog/b.jpg", "_DSC1.jpg' looks like data"),
        ("t/a.parquet t/_delta_log/0.json", "a Delta Lake table*Name that folder"),
        ("data/a.parquet metadata/v1.metadata.json", "an Iceberg table"),
        ("0.parquet 0.tar", 'format="webdataset"'),
        ("k=en/a.parquet k=NULL/a.parquet", "gives the text 'NULL'"),
    ],
)
def test_a_folder_that_is_not_what_it_seems_gets_one_warning(server, tmp_path, bucket, names, words):
    folder = fill(tmp_path / "d", names)
    for source in folder, bucket.put(folder):
        [warning] = warnings_of(source, server=server)
        first, _, rest = words.partition("*")
        assert first in warning and rest in warning


@pytest.mark.parametrize(
    "names",
    [
        "train-00000-of-00002.parquet train-00001-of-00002.parquet README.md _SUCCESS .a.parquet.crc "
        "._a.parquet",
        "part-00000-ab12.parquet part-00003-ab12.parquet part-00004-ab12.parquet part-00005-ab12.parquet",
        "a.parquet _temporary/0/b.parquet _metadata .cache/c.parquet logo.png stats.json",
        "20240101.jsonl 20240102.jsonl 20240103.jsonl 20240105.jsonl stats.json logo.png",
        "train/a.jpg plane/a.jpg test_tube/a.jpg car/a.jpg boat/a.jpg labels.json",
        "s-001.tar s-002.tar s-001_stats.json",
        "contest.parquet training_set.parquet",
    ],
)
def test_a_clean_folder_is_silent(server, tmp_path, names):
    assert not warnings_of(fill(tmp_path, names), server=server)


def test_files_that_were_chosen_on_purpose_are_silent(server, tmp_path):
    fill(tmp_path, "split=train/0-of-3.parquet split=train/1-of-3.parquet split=test/a.parquet")
    assert not warnings_of(tmp_path / "split=train/0-of-*", server=server)
    assert not warnings_of(sorted(tmp_path.glob("*/*")), server=server)


def test_inspect_lists_a_warning_in_place_of_no_problems(tmp_path):
    text = output_of("inspect", fill(tmp_path, "train.parquet test.parquet"))
    assert "several splits" in text and "No problems" not in text


def test_a_released_format_wins_whatever_lies_beside_it(server, tmp_path):
    fill(tmp_path, "a.parquet b.jsonl c.tar d.jpg e.arrow f.bin")
    with pytest.warns(UserWarning, match="is read as parquet"):
        assert read_table(tmp_path, server=server) == [{"x": 0}]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("a.csv", "does not read CSV.*read_csv"),
        ("a.csv.gz meta.json", "does not read CSV"),
        ("a.h5", "does not read HDF5.*from_indexable"),
        ("a.zarr/zarr.json a.zarr/c/0", "does not read Zarr"),
        ("x/.zarray x/0.0", "does not read Zarr"),
        ("index.json shard.00000.mds", "MDS.*LocalDataset"),
        ("train.bin prepare.py", r'Raw\("uint16"\)'),
        ("a.npy", r'not in npy format.*Raw\("uint16"\)'),
    ],
)
def test_what_is_not_read_is_named_with_the_way_forward(server, tmp_path, names, words):
    fill(tmp_path, names)
    for source in tmp_path, *([tmp_path / names] if " " not in names else []):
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
    assert "npz-files" in warnings_of(Dataset(tmp_path, columns=["image"]), server=server)[0]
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
    with pytest.raises(DataError, match="9007199254740993"):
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
