"""A manifest freezes a list of shards, and is not trusted."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Denied, Pack, Raw
from tests.support.folders import fill, numbers_in
from tests.support.internals import counters
from tests.support.opening import columns_of, manifest_of, opened, problems_of, signed
from tests.support.reading import read_all

GOLDEN = Path(__file__).parents[1] / "golden" / "manifest_v1.json"
DATA = np.arange(12).reshape(6, 2)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/0.npy", DATA[:3])
    np.save(tmp_path / "data/1.npy", DATA[3:])
    return tmp_path / "data"


def index(source, path, edit=None, **options):
    data = manifest_of(source, **options)
    if edit:
        manifest = json.loads(data)
        edit(manifest, manifest["groups"][0]["shards"][0])
        data = signed(manifest)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("where", ["disk", "s3"])
@pytest.mark.parametrize("kind", ["npy", "npy-files", "npz", "parquet", "parallel"])
def test_a_manifest_keeps_its_snapshot_while_files_arrive(tmp_path, request, server, where, kind):
    def write(number):
        path = tmp_path / f"data/k={number}/0.{'npy' if kind in ('npy-files', 'parallel') else kind}"
        path.parent.mkdir(parents=True)
        if kind == "parquet":
            pq.write_table(pa.table({"data": [number]}), path)
        elif kind == "npz":
            np.savez_compressed(path, data=[number])
        else:
            np.save(path, number if kind == "npy-files" else [number])
        return bucket.put(tmp_path / "data") if bucket else tmp_path / "data"

    bucket = request.getfixturevalue("bucket") if where == "s3" else None
    write(0)
    source = write(1)
    source = {"data": source, "again": source} if kind == "parallel" else source
    path = index(source, tmp_path / "any name.npy", format="npy-files" if kind == "npy-files" else None)
    expected = read_all(Dataset(source, format="npy-files" if kind == "npy-files" else None), server=server)
    write(2)
    found = read_all(bucket.put(path) if bucket else path, server=server)
    assert found["data"].tolist() == [0, 1]
    assert {k: v.tolist() for k, v in found.items()} == {k: v.tolist() for k, v in expected.items()}


def test_a_manifest_saved_again_on_windows_opens(folder, tmp_path, server):
    path = index(folder, tmp_path / "train.json")
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(read_all(path, server=server)["data"], DATA)


def test_opening_a_manifest_reads_nothing_else(folder, tmp_path, bucket):
    path = index([folder, uri := bucket.put(folder)], tmp_path / "m")
    for name in "0.npy", "1.npy":
        bucket.client.delete_object(Bucket="data", Key=f"{uri.removeprefix('s3://data/')}/{name}")
    before = counters.totals()["local_bytes"]
    assert opened(path).reader.layout.rows == 12
    assert counters.totals()["local_bytes"] - before <= 2 * path.stat().st_size


@pytest.mark.parametrize("format", [None, Raw([("label", "<i8")], header_bytes=128)], ids=["npy", "raw"])
def test_a_rewrite_that_kept_its_size_and_mtime_gets_no_stale_scan(tmp_path, server, format):
    path, keep = tmp_path / "a.npy", [("label", "==", 1)]

    def rewrite(labels):
        np.save(tmp_path / "new.npy", labels.astype([("label", "<i8")]))
        os.utime(tmp_path / "new.npy", (1, 1))
        (tmp_path / "new.npy").replace(path)

    rewrite(labels := np.arange(2000) % 2)
    data = Dataset(index(path, tmp_path / "m", filter=keep, format=format), filter=keep)
    labels[1000:] = 1
    rewrite(labels)
    assert read_all(data, 2000, server=server)["label"].tolist() == [1] * 1500
    rewrite(1 - labels)
    with pytest.raises(DataError, match="has changed since"):
        read_all(data, server=server)


def test_a_shard_that_changed_since_is_an_error(folder, tmp_path, bucket, server):
    local, remote = index(folder, tmp_path / "local"), index(bucket.put(folder), tmp_path / "remote")
    np.save(folder / "0.npy", DATA[:3] + 1)
    os.utime(folder / "0.npy", ns=(1, 1))
    bucket.put(folder)
    (folder / "1.npy").unlink()
    for path in local, remote:
        with pytest.raises(DataError, match=r"0\.npy' has changed"):
            read_all(path, server=server)
    assert ["has changed" in str(problem) for problem in problems_of(local)] == [True, False]


@pytest.mark.parametrize("way", ["file", "path", "companion", "dots", "link", "folder link", "s3", "missing"])
def test_a_manifest_opens_no_path_that_its_reader_may_not(folder, tmp_path, way):
    (tmp_path / "private").mkdir()
    secret = tmp_path / "private/0.npy"
    np.save(secret, DATA[:3])
    (folder / ".link").symlink_to(secret)
    (folder / ".folder").symlink_to(secret.parent)
    pinned = [secret.stat().st_size, str(secret.stat().st_mtime_ns)]
    changes = {
        "file": {"file": [str(secret), *pinned]},
        "path": {"path": f"{folder}/.link"},
        "companion": {"companions": [[str(secret), *pinned]]},
        "dots": {"file": [f"{folder}/../private/0.npy", *pinned]},
        "link": {"file": [f"{folder}/.link", *pinned]},
        "folder link": {"file": [f"{folder}/.folder/0.npy", *pinned]},
        "s3": {"file": ["s3://data/private/0.npy", *pinned]},
        "missing": {"file": [f"{secret}.absent", *pinned]},
    }
    path = index(folder, folder / "m", lambda manifest, shard: shard.update(changes[way]))
    with pytest.raises(Denied):
        opened(path, allow=[folder])


@pytest.mark.parametrize(("true", "lie"), [("<i8", "<f8"), ("<i8", ">i8"), ([3, 2], [2, 3]), (False, True)])
def test_a_manifest_that_misdescribes_a_shard_is_caught_before_any_row(folder, tmp_path, server, true, lie):
    def edit(manifest, shard):
        manifest["values"][manifest["values"].index(true)] = lie

    with pytest.raises(DataError, match="not what its manifest says"):
        read_all(index(folder, tmp_path / "m", edit), server=server)


def test_a_manifest_that_cannot_be_used_says_why(folder, tmp_path, server):
    path = index(folder, tmp_path / "m")
    text = path.read_text()
    with pytest.raises(DataError, match="only source"):
        read_all([path, folder], server=server)
    with pytest.raises(DataError, match="format npy, not npy-files"):
        read_all(Dataset(path, format="npy-files"), server=server)
    for changed, words in [
        (text.replace('"batchwire_manifest":2', '"batchwire_manifest":3'), "version 3.*Upgrade"),
        (text.replace("<i8", "<f8"), "checksum"),
        (text[:-20], "damaged"),
        ('{"batchwire_manifest":' + "[" * 100_000, "damaged"),
    ]:
        path.write_text(changed)
        with pytest.raises(DataError, match=words):
            read_all(path, server=server)


def test_a_manifest_of_version_1_is_read_for_good(s3, tmp_path):
    text = b"{'descr': '|u1', 'fortran_order': False, 'shape': (2, 3), }\n"
    prefix = s3.prefix("golden")
    for name in "x_1", "x_2", "y_1", "y_2":
        prefix.write(f"{name}.npy", b"\x93NUMPY\1\0" + bytes([len(text), 0]) + text + name.encode() * 2)
    source = {"x": f"{prefix.uri}/x_*.npy", "y": f"{prefix.uri}/y_*.npy"}
    frozen = opened(GOLDEN)
    assert frozen.fingerprint == opened(source).fingerprint
    assert {name: values.tobytes() for name, values in columns_of(frozen.reader).items()} == {
        "x": b"x_1x_1x_2x_2",
        "y": b"y_1y_1y_2y_2",
    }


@pytest.fixture(scope="module")
def released(s3):
    """Manifests that commit 1dadf57 wrote, with their files on S3. The first two hold scans."""
    s3.prefix("golden-manifests").put(GOLDEN.with_name("manifests-v1") / "files")
    return lambda name, **options: Dataset(
        s3.prefix("golden-manifests").put(GOLDEN.with_name("manifests-v1") / f"{name}.json"), **options
    )


def test_released_manifests_of_ordinary_folders_open_with_their_scans(released, server):
    assert numbers_in(released("parquet", filter=[("odd", "==", 1)]), server) == [1, 3, 5, 7, 9]
    packed = released("jsonl", filter=[("x", "not in", [2, 7])], pack=Pack("t", 4))
    assert (
        read_all(packed, server=server)["t"].ravel().tolist()
        == np.repeat([0, 1, 3, 4, 5, 6, 8, 9], 2).tolist()
    )
    for name, rows in {"parquet": 10, "jsonl": 10, "tar": 2, "tfrecord": 2, "megatron": 2}.items():
        assert numbers_in(released(name), server) == list(range(rows))


@pytest.mark.parametrize(
    ("name", "refusal", "rows"),
    [
        ("splits", "several_splits", [0, 1]),
        ("gap", "missing_shards", [0, 1, 2]),
        ("stray", "stray_shards", [0, 1]),
        ("overlap", "stray_shards", [0, 1, 1]),
    ],
)
def test_a_released_manifest_whose_names_show_a_fault_is_refused(released, server, name, refusal, rows):
    with pytest.raises(DataError, match=refusal):
        numbers_in(released(name), server)
    assert numbers_in(released(name, accept=[refusal]), server) == rows


def test_a_manifest_of_version_1_is_refused_for_two_versions_of_a_hudi_file(tmp_path, server):
    folder = fill(tmp_path / "d", "f1-0_0-1-2_20240101120000000.parquet f1-0_0-3-4_20240102120000000.parquet")
    path = index(folder, tmp_path / "m", lambda manifest, shard: manifest.update(batchwire_manifest=1))
    with pytest.raises(DataError, match=r"Hudi.*dead_rows"):
        numbers_in(path, server)


def test_a_manifest_keeps_what_was_accepted_or_listed_and_so_does_one_made_from_it(tmp_path, server):
    folder = fill(tmp_path / "d", "test.npy train-000.npy train-001.npy train-003.npy")
    with pytest.raises(DataError, match="missing_shards"):
        manifest_of(folder, accept=["several_splits"])
    accepted = index(folder, tmp_path / "a", accept=["several_splits", "missing_shards"])
    for path in accepted, index(accepted, tmp_path / "b"):
        assert json.loads(path.read_text())["accept"] == ["missing_shards", "several_splits"]
        assert numbers_in(path, server) == [0, 1, 2, 3]
    assert numbers_in(index(sorted(folder.iterdir()), tmp_path / "c"), server) == [0, 1, 2, 3]


def test_a_manifest_does_not_hide_splits_that_only_its_filter_chose_among(tmp_path, server):
    folder, train = (
        fill(tmp_path / "d", "split=test/a.parquet split=train/a.parquet"),
        [("split", "==", "train")],
    )
    path = index(folder, tmp_path / "m", filter=train)
    assert numbers_in(Dataset(path, filter=train), server) == [1]
    with pytest.raises(DataError, match="several_splits"):
        numbers_in(path, server)
