"""A running job keeps the dataset that it opened, or hears that it cannot: it never gets another's rows."""

import os
import shutil
import warnings

import grpc
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Loader, Mix, Server, Shuffle, ops
from batchwire.v1 import batchwire_pb2 as pb
from tests.support.numbered import checked, flat, numbered
from tests.support.servers import free_port

LONG_AGO = (10**18, 10**18)
CODE = """
def shift(row, rng, by=1):
    return {**row, "x": row["x"] + by}

def rows(first=0):
    return [{"x": first + number} for number in range(600)]
"""
BEFORE = {
    "dtype": 'source = "t.parquet"\nops = [{op = "Cast", column = "x", dtype = "float32"}]',
    "filter": 'source = "t.parquet"\nfilter = [["q", "==", 0]]',
    "columns": 'source = "t.parquet"\ncolumns = ["x", "q"]',
    "pack": 'source = "t.parquet"\npack = {column = "t", length = 2, separator = 0}',
    "argument": 'source = "t.parquet"\nops = [{op = "Normalize", column = "x", mean = 0, std = 2}]',
    "on_error": 'source = "t.parquet"\non_error = "raise"',
    "map_arguments": 'source = "t.parquet"\nops = [{op = "Map", f = "configured"}]',
    "map_code": 'source = "t.parquet"\nops = [{op = "Map", f = "edited"}]',
    "imported_code": 'source = "t.parquet"\nops = [{op = "Map", f = "importing"}]',
    "factory": 'indexable = "kept:rows"\narguments = {first = 0}\nworkers = 1',
    "pairing": 'source = {x = "a.npy", q = "b.npy"}',
    "untouched": 'source = "./t.parquet"\nops = [{op = "Map", f = "same"}]',
}
EDITS = [
    ('"float32"', '"int32"'),
    ('"==", 0', '"==", 1'),
    ('["x", "q"]', '["q", "x"]'),
    ("separator = 0", "separator = 1"),
    ("std = 2", "std = 3"),
    ('"raise"', '"fill"'),
    ("by = 1", "by = 2"),
    ("first = 0", "first = 1"),
    ('x = "a.npy", q = "b.npy"', 'x = "b.npy", q = "a.npy"'),
    ("./t.parquet", "t.parquet"),
]
MAPS = """
[maps]
configured = {function = "kept:shift", arguments = {by = 1}, workers = 1}
edited = {function = "edited:shift", workers = 1}
importing = {function = "importing:shift", workers = 1}
same = {function = "kept:shift", workers = 1}
"""


def test_a_restart_with_edited_datasets_ends_their_jobs_and_no_others(serve, tmp_path):
    numbers = np.arange(600, dtype=np.int32)
    table = pa.table({"x": numbers, "q": numbers % 2, "t": [[n, n] for n in numbers]})
    pq.write_table(table, tmp_path / "t.parquet")
    for name, values in ("a", numbers), ("b", -numbers):
        np.save(tmp_path / f"{name}.npy", values)
        os.utime(tmp_path / f"{name}.npy", ns=LONG_AGO)
    for module in "kept", "edited":
        (tmp_path / f"{module}.py").write_text(CODE)
    (tmp_path / "importing.py").write_text("from settings import BY\n" + CODE.replace("+ by", "+ BY"))
    (tmp_path / "settings.py").write_text("BY = 1")
    config, address = tmp_path / "server.toml", f"127.0.0.1:{free_port()}"
    text = MAPS + "".join(f"[datasets.{name}]\n{keys}\n" for name, keys in BEFORE.items())
    config.write_text(text)
    first = serve("--config", config, listen=address)
    loaders = {name: Loader(name, 100, server=address) for name in BEFORE}
    assert all(len(loader) for loader in loaders.values())

    first.kill()
    for old, new in EDITS:
        text = text.replace(old, new)
    config.write_text(text)
    (tmp_path / "edited.py").write_text(CODE.replace("+ by", "- by - 0"))
    (tmp_path / "settings.py").write_text("BY = 20")
    serve("--config", config, listen=address)
    with loaders.pop("untouched") as untouched:
        assert flat(batch["x"] for batch in untouched) == list(range(1, 601))
    for name, loader in loaders.items():
        with loader, pytest.raises(DataError, match="files have" if name == "pairing" else "definition has"):
            next(iter(loader))


def test_a_new_job_gets_a_file_that_was_rewritten_with_its_old_size_and_mtime(server, tmp_path):
    for version in 1, 2:
        values = np.repeat(np.array([0, version], np.int32), 2000)
        np.save(tmp_path / "a.npy", values)
        os.utime(tmp_path / "a.npy", ns=LONG_AGO)
        with Loader(tmp_path / "a.npy", 4000, server=server) as loader:
            np.testing.assert_array_equal(next(iter(loader))["data"], values)


def add_shards(folder, count, *, old):
    for number in range(count):
        np.save(path := folder / f"0-part-{number}.npy", np.full((10, 2), -1))
        if old:
            os.utime(path, ns=LONG_AGO)


def test_a_job_keeps_its_snapshot_whatever_its_neighbours_open(server, tmp_path):
    folder = numbered(tmp_path / "data", [50, 50])
    with Loader(folder, 10, server=server) as job:
        next(iter(job))
        add_shards(folder, 100, old=True)
        for number in range(40):
            with Loader(
                Dataset(folder, ops=[ops.Rename("data", f"n{number}")] * bool(number)), server=server
            ) as other:
                assert len(other) == 1100
        assert flat(checked(job)) == list(range(100))


@pytest.mark.parametrize(("count", "old"), [(100, False), (200, True)])
def test_a_fresh_replica_finds_a_jobs_files_among_further_ones(serve, tmp_path, bucket, count, old):
    one, two = numbered(tmp_path / "one", [30, 30]), numbered(tmp_path / "two", [20, 20])
    for path in one.iterdir():
        bucket.put(path)
    address = f"127.0.0.1:{free_port()}"
    first = serve(listen=address)
    datasets = one, bucket.uri, Mix([(one, 1), (two, 1)]), Dataset({"data": one, "same": one})
    jobs = [Loader(data, 10, shuffle=True, server=address) for data in datasets]
    expected = [checked(job) for job in jobs]
    first.kill()

    add_shards(one, count, old=old)
    add_shards(two, count, old=old)
    bucket.put(one / "0-part-0.npy")
    if not old:
        (one / "0-half-written.npy").write_bytes(b"\x93NUMPY")
        pq.write_table(pa.table({"x": [1]}), one / "0-another-format.parquet")
    serve(listen=address)
    for job, batches in zip(jobs, expected, strict=True):
        with job:
            job.set_epoch(0)
            assert checked(job) == batches


@pytest.mark.parametrize("change", ["removed", "rewritten"])
def test_a_fresh_replica_that_cannot_find_them_says_so(serve, tmp_path, change):
    folder, address = numbered(tmp_path / "data", [30, 30]), f"127.0.0.1:{free_port()}"
    first = serve(listen=address)
    with Loader(folder, 10, server=address) as job:
        assert len(job) == 6
        first.kill()
        (folder / "1.npy").unlink()
        np.save(folder / ("1.npy" if change == "rewritten" else "2.npy"), np.zeros((30, 2), np.int64))
        serve(listen=address)
        with pytest.raises(DataError, match="files have changed"):
            next(iter(job))


def test_a_digest_is_short_and_names_no_file(shared_server, tmp_path):
    folder = numbered(tmp_path / "private", [1] * 300)
    request = pb.OpenRequest(data=pb.Data(dataset=pb.Dataset(sources=[str(folder)])))
    with grpc.insecure_channel(shared_server.address) as channel:
        *_, last = channel.unary_stream("/batchwire.v1.LoaderService/Open")(request.SerializeToString())
    digest = pb.OpenResponse.FromString(last).plan.digest
    assert 0 < len(digest) <= 512 and "private" not in digest


@pytest.mark.parametrize("kernel", ["", "1"], ids=["compiled", "numpy"])
def test_another_file_cannot_pass_for_a_pinned_one(serve, tmp_path, tmp_path_factory, kernel):
    server = serve(env={"BATCHWIRE_NO_KERNEL": kernel})
    for swap in "link", "link to its folder", "rename":
        ours, outside = tmp_path / swap, tmp_path_factory.mktemp("outside")
        for folder, first in (ours, 0), (outside, 1000):
            numbered(folder, [8], width=1 << 13, first=first)
            os.utime(folder / "0.npy", ns=LONG_AGO)
        with Loader(ours, 4, server=server.address) as loader:
            assert len(loader) == 2
            shutil.rmtree(ours) if swap == "link to its folder" else (ours / "0.npy").unlink()
            if swap == "rename":
                (outside / "0.npy").rename(ours / "0.npy")
            else:
                ours.symlink_to(outside) if swap != "link" else (ours / "0.npy").symlink_to(outside / "0.npy")
            with pytest.raises(DataError, match="another file has taken its place"):
                next(iter(loader))


def test_the_later_of_two_ranks_that_open_a_growing_folder_is_refused(either_server, tmp_path):
    folder = numbered(tmp_path / "data", [5000, 5000])
    options = {"world_size": 2, "prefetch": 1, "server": either_server}
    with Loader(folder, 2, rank=0, **options) as early, Loader(folder, 2, rank=1, **options) as late:
        steps = iter(early)
        next(steps)
        add_shards(folder, 1, old=False)
        with pytest.raises(ValueError, match="rank 1 has 10,010 rows in 3 shards, but rank 0 has 10,000"):
            next(iter(late))
        assert 1 + len(list(steps)) == 2500


@pytest.mark.parametrize("told_apart_by", ["launcher", "turn"])
def test_a_later_job_or_loader_on_the_same_folder_is_not(server, tmp_path, monkeypatch, told_apart_by):
    folder, options = numbered(tmp_path / "data", [5000]), {"world_size": 2, "prefetch": 1, "server": server}
    with Loader(folder, 2, rank=0, **options) as early:
        next(steps := iter(early))
        if told_apart_by == "launcher":
            monkeypatch.setenv("MASTER_PORT", "29501")
        else:
            len(Loader(folder, 2, rank=1, **options))
        add_shards(folder, 1, old=False)
        with Loader(folder, 2, rank=1, **options) as late:
            assert len(list(late)) > len(list(steps))


@pytest.mark.parametrize("other", [{"rank": 0}, {"seed": 1}, {"world_size": 3}])
def test_other_jobs_on_a_growing_folder_are_not(server, tmp_path, other):
    folder, options = numbered(tmp_path / "data", [50]), {"rank": 1, "world_size": 2, "server": server}
    with warnings.catch_warnings(action="error"), Loader(folder, 5, **options | {"rank": 0}) as first:
        steps = iter(first)
        next(steps)
        add_shards(folder, 1, old=False)
        with Loader(folder, 5, **options | other) as second:
            assert list(second) and list(steps)


def test_a_mix_whose_windows_add_up_to_many_is_warned_of(shared_server, tmp_path):
    np.lib.format.open_memmap(path := tmp_path / "a.npy", "w+", np.uint8, (1 << 16, 1 << 10))
    server = Server(shared_server.address)
    with pytest.warns(UserWarning, match=r"200 datasets take 1\.6 GiB together.*Raise --memory"):
        len(Loader(Mix([(path, 1)] * 200), shuffle=True, server=server))
    with warnings.catch_warnings(action="error"):
        len(Loader(Mix([(path, 1)] * 20), shuffle=True, server=server))
        len(Loader(Mix([(path, 1)] * 200), shuffle=Shuffle(block_rows=64, window_rows=1024), server=server))
