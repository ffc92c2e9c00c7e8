"""Network mounts are read as stores are. A made-up mount table says that the tests' own disk is one."""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from batchwire import DataError, Denied, Loader
from tests.support.internals import Access, Progress, Storage, cli, kernel, mounts
from tests.support.reading import read_all, row_numbers
from tests.support.recordio import pack, write_records
from tests.support.servers import ServerProcess

ROWS = np.random.default_rng(0).integers(0, 256, (256, 40_000), np.uint8)


def table(folder, file_system):
    device = os.stat(folder).st_dev
    line = (
        f"36 35 {os.major(device)}:{os.minor(device)} / {folder} rw shared:1 - {file_system} host:/data rw\n"
    )
    (folder / "mountinfo").write_text(line)
    return str(folder / "mountinfo")


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Makes this process take its disk for a file system of some type."""

    def pretend(file_system):
        monkeypatch.setattr(mounts, "TABLE", table(tmp_path, file_system))
        mounts._network_mount.cache_clear()

    yield pretend
    mounts._network_mount.cache_clear()


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    """A server that takes the disk for a bucket mounted by FUSE."""
    path = table(tmp_path_factory.mktemp("table"), "fuse.gcsfuse")
    script = f"from tests.support.internals import cli, mounts; mounts.TABLE = {path!r}; cli.main()"
    allowed = "--allow", tmp_path_factory.mktemp("mounted")
    with ServerProcess(
        *allowed, command=(sys.executable, "-c", script), env={"PYTHONPATH": str(Path(__file__).parents[2])}
    ) as process:
        yield allowed[1], process.address


@pytest.mark.parametrize(
    ("file_system", "remote"),
    [
        *((name, True) for name in ("nfs4", "lustre", "fuse", "fuse.s3fs")),
        ("ext4", False),
        ("fuse.squashfuse", False),
    ],
)
def test_ranges_on_a_network_mount_are_joined(tmp_path, mount, monkeypatch, file_system, remote):
    (tmp_path / "a").write_bytes(ROWS.tobytes())
    mount(file_system)
    storage, read, out, calls = Storage(), kernel.read_ranges, np.empty((100, 8), np.uint8), []
    [entry] = storage.find(str(tmp_path / "a"), Access(), Progress())
    monkeypatch.setattr(kernel, "read_ranges", lambda *given: (calls.append(len(given[2])), read(*given)))
    storage.read_ranges([entry.file], np.array([[0, n * 40_000, 8, n * 8] for n in range(100)]), out.ravel())
    assert (out == ROWS[:100, :8]).all()
    assert (entry.file.remote, calls) == (remote, [1 if remote else 100])


def test_a_new_job_has_the_grain_of_s3_and_an_earlier_state_keeps_its_own(mounted, bucket, server):
    folder, address = mounted
    np.save(folder / "rows.npy", ROWS)
    with Loader(folder / "rows.npy", 8, shuffle=True, server=address) as ours:
        with Loader(bucket.put(folder / "rows.npy"), 8, shuffle=True, server=server) as on_s3:
            assert ours.state_dict() == on_s3.state_dict()
            assert row_numbers(ours) == row_numbers(on_s3)
        with Loader(folder / "rows.npy", 8, shuffle=True, server=server) as on_disk:
            rest = on_disk.repeat(2)
            list(itertools.islice(rest, 5))
            assert on_disk.state_dict()["block_rows"] == 1
            ours.load_state_dict(on_disk.state_dict())
            batches = list(ours.repeat(2))
            assert row_numbers(batches) == row_numbers(rest)
    assert all((batch["data"] == ROWS[batch.index]).all() for batch in batches)


def test_links_on_a_mount_are_still_links(tmp_path, mounted):
    folder, address = mounted
    write_records(folder / "linked/a.rec", [pack(0, 0, b"row")], index=False)
    (folder / "linked/b.rec").hardlink_to(folder / "linked/a.rec")
    assert read_all(folder / "linked", server=address)["data"].tolist() == [b"row"]
    (folder / "linked/a.idx").symlink_to(tmp_path / "outside")
    with pytest.raises(Denied):
        read_all(folder / "linked/a.rec", server=address)


def test_a_file_that_changes_on_a_mount_is_an_error_and_is_not_cached_over(tmp_path, mount):
    mount("nfs")
    storage, path = Storage(cache_dir=tmp_path / "cache", cache_bytes=1 << 20), tmp_path / "a"
    for number, body in enumerate([b"old", b"new"], 1):
        path.write_bytes(body)
        os.utime(path, (number, number))
        file = storage.stat(str(path), Access())
        assert storage.read_head(file, 3) == body
    path.write_bytes(b"odd")
    assert storage.read_head(file, 3) == b"new"  # from the disk cache
    with pytest.raises(DataError, match="has changed"):
        storage.read_head(file, 2)


def test_nothing_is_remembered_of_a_file_whose_mount_keeps_no_dates(tmp_path, mount, monkeypatch):
    mount("fuse.rclone")
    path, real = tmp_path / "a.jsonl", os.lstat

    def undated(*arguments, **options):
        times = dict.fromkeys(["st_atime_ns", "st_mtime_ns", "st_ctime_ns"], 0)
        return os.stat_result(tuple(real(*arguments, **options)), times)

    storage, seen = Storage(cache_dir=tmp_path / "cache", cache_bytes=1 << 20), []
    for body in b'{"a": 1}\n', b'{"a": 2}\n':
        path.write_bytes(body)
        os.utime(path, (0, 0))
        with monkeypatch.context() as patch:
            patch.setattr(os, "lstat", undated)
            seen.append(file := storage.stat(str(path), Access()))
        assert storage.read_head(file, 99) == body
    assert storage.pin_text(seen[0]) != storage.pin_text(seen[1])
    assert seen[0].version == seen[1].version  # which replicas and manifests compare


def test_a_manifest_from_the_disk_opens_on_a_mount(mounted):
    folder, address = mounted
    np.save(folder / "dated.npy", [1])
    np.save(folder / "undated.npy", [2])
    os.utime(folder / "undated.npy", (0, 0))
    cli.main(["index", f"{folder}/*dated.npy", "-o", str(folder / "manifest.json")])
    assert read_all(folder / "manifest.json", server=address)["data"].tolist() == [1, 2]
