"""`batchwire index`."""

import itertools
import os

import numpy as np
import pytest

from batchwire import Loader
from tests.cli.commands import flowed, json_of, output_of
from tests.support.folders import fill, numbers_in
from tests.support.numbered import checked, flat, numbered
from tests.support.operating import batchwire
from tests.support.reading import read_all
from tests.support.recordio import pack, write_records


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_run_resumes_on_its_snapshot_while_files_arrive(tmp_path, request, server, where):
    folder = numbered(tmp_path / "data", [30, 20])
    bucket = request.getfixturevalue("bucket") if where == "s3" else None
    source, manifest = bucket.put(folder) if bucket else "data", folder / "train.json"
    before = contents(folder)
    assert "2 npy shards" in output_of("index", source, "-o", manifest, cwd=tmp_path)
    assert contents(folder) == {**before, manifest: manifest.read_bytes()}

    with Loader(manifest, 8, shuffle=True, server=server) as loader:
        seen, state = checked(itertools.islice(loader, 2)), loader.state_dict()
    np.save(folder / "0a.npy", np.full((7, 2), -1))
    if bucket:
        bucket.put(folder / "0a.npy", "data/0a.npy")
        manifest = bucket.put(manifest)
    with Loader(manifest, 8, shuffle=True, server=server) as loader:
        loader.load_state_dict(state)
        assert sorted(flat(seen + checked(loader))) == list(range(50))
    assert len(read_all(source if bucket else folder, server=server)["data"]) == 57


@pytest.mark.slow
def test_indexing_again_replaces_the_manifest_unless_the_scan_fails(tmp_path):
    folder, manifest = numbered(tmp_path / "data", [3]), tmp_path / "data" / "train.json"
    output_of("index", folder, "-o", manifest)
    numbered(folder, [3, 4])
    output_of("index", folder, "-o", manifest)
    assert json_of("inspect", manifest, "--verify")["verified_rows"] == 7
    os.truncate(folder / "1.npy", 130)
    before, done = contents(tmp_path), batchwire("index", folder, "-o", manifest)
    assert (done.returncode, contents(tmp_path)) == (1, before) and "1.npy" in done.stderr


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("a.rec", "is not a manifest"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("symbolic.json", "is not a manifest"),
                ("hard.json", "is not a manifest"),
                ("empty.rec", "is not a manifest"),
                ("a.IDX", "part of a dataset"),
                ("new.rec", "part of a dataset"),
                ("no/a.json", "there is no folder"),
                ("hf://datasets/a/b/a.json", "cannot be written to"),
            ]
        ),
    ],
)
def test_it_never_writes_over_a_shard_or_makes_one(tmp_path, output, message):
    shard = write_records(tmp_path / "a.rec", [pack(0, 0, b"payload")], index=False)
    (tmp_path / "symbolic.json").symlink_to(shard)
    (tmp_path / "hard.json").hardlink_to(shard)
    (tmp_path / "empty.rec").touch()
    before, done = contents(tmp_path), batchwire("index", ".", "-o", output, cwd=tmp_path)
    assert (done.returncode, done.stdout, contents(tmp_path)) == (1, "", before)
    assert message in done.stderr


@pytest.mark.slow
def test_a_manifest_keeps_the_format_and_says_that_it_keeps_no_filter(tmp_path, server):
    path, manifest = write_records(tmp_path / "a.rec", [b"one", b"two"]), tmp_path / "a.json"
    refused = batchwire("index", path, "-o", manifest)
    assert refused.returncode == 1 and "--format" in refused.stderr
    options = "--format", "recordio-raw", "--filter", '[("data", "==", b"one")]'
    assert "holds no filter, pack or ops" in batchwire("index", path, "-o", manifest, *options).stderr
    assert read_all(manifest, server=server)["data"].tolist() == [b"one", b"two"]


def test_it_refuses_what_opening_does_and_records_what_it_was_told_to_accept(tmp_path, server):
    folder, manifest = fill(tmp_path / "data", "s-000.npy s-001.npy s-003.npy"), tmp_path / "a.json"
    refused = batchwire("index", folder, "-o", manifest)
    assert refused.returncode == 1 and "missing_shards" in refused.stderr and not manifest.exists()
    assert batchwire("index", folder, "-o", manifest, "--accept", "missing_shards").returncode == 0
    assert numbers_in(manifest, server) == [0, 1, 2]
    assert "Accepted missing_shards" in flowed(output_of("inspect", manifest))
