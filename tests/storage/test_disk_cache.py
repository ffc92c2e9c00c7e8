"""The disk cache saves fetches, and can cost nothing worse than one."""

import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from batchwire import Shuffle
from tests.support.internals import Access, DiskCache, Storage, disk_cache
from tests.support.proxy import Proxy
from tests.support.reading import read_all

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

BLOCK = 4096


def bytes_kept(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.range"))


def value(key):
    """Fills one block of the disk, with its checksum."""
    return memoryview(key.encode().ljust(BLOCK - 8, b"."))


def holds(cache, key):
    out = memoryview(bytearray(BLOCK - 8))
    found = cache.get(key, out)
    assert not found or out == value(key)
    return found


@pytest.fixture
def epoch(tmp_path, s3, bucket, serve):
    """Reads 2 MB of rows through a new server, checks them, and returns how many bytes it fetched."""
    rows = np.random.default_rng(0).integers(0, 256, (2000, 1000), np.uint8)
    np.save(tmp_path / "a.npy", rows[:1000])
    np.save(tmp_path / "b.npy", rows[1000:])
    uris = [bucket.put(tmp_path / name) for name in ("a.npy", "b.npy")]
    with Proxy(s3.endpoint) as proxy:

        def run(size, seed=0):
            proxy.reset()
            options = "--cache-dir", tmp_path / "cache", "--cache-size", size
            with serve(*options, env={"AWS_ENDPOINT_URL": proxy.endpoint}) as process:
                shuffle = Shuffle(block_rows=100, window_rows=400)
                found = read_all(uris, 100, shuffle=shuffle, seed=seed, server=process.address)
            assert (found["data"] == rows).all()
            return proxy.stats()["bytes"]

        yield run


def test_a_restarted_server_fetches_only_what_was_damaged(tmp_path, epoch):
    assert epoch("100M") >= 2_000_000
    assert epoch("100M", seed=1) == 0
    flipped, cut = sorted((tmp_path / "cache").rglob("*.range"), key=os.path.getsize)[-2:]
    lost = flipped.stat().st_size + cut.stat().st_size - 16
    content = bytearray(flipped.read_bytes())
    content[5000] ^= 1
    flipped.write_bytes(content)
    os.truncate(cut, 100)
    assert epoch("100M") == lost


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 2000, 500_000])
def test_a_cache_smaller_than_the_data_stays_within_its_size(tmp_path, epoch, size):
    epoch(size)
    assert bytes_kept(tmp_path / "cache") <= size


def test_a_new_version_of_an_object_is_not_served_from_the_old_ones_ranges(tmp_path, bucket):
    storage = Storage(cache_dir=tmp_path, cache_bytes=1 << 20)
    for body in b"old", b"new":
        assert storage.read(storage.stat(bucket.write("a", body), Access()), 0, 3).tobytes() == body


def test_the_least_recently_used_range_goes_first_even_after_a_restart(tmp_path):
    cache = DiskCache(tmp_path, 3 * BLOCK)
    for key in "abc":
        cache.put(key, value(key))
    assert holds(cache, "a")
    cache.put("d", value("d"))
    assert holds(cache, "c")
    cache.put("e", value("e"))
    assert [key for key in "abcde" if holds(cache, key)] == ["c", "d", "e"]
    smaller = DiskCache(tmp_path, BLOCK)
    assert [key for key in "abcde" if holds(smaller, key)] == ["e"]


def test_one_ranges_file_is_never_taken_for_anothers(tmp_path):
    cache = DiskCache(tmp_path, 9 * BLOCK)
    cache.put("a", value("a"))
    cache.put("b", value("b"))
    shutil.copy(*tmp_path.rglob("*.range"))
    assert holds(cache, "a") != holds(cache, "b")


def test_a_killed_writers_leftovers_go_and_other_peoples_files_stay(tmp_path):
    DiskCache(tmp_path, BLOCK).put("a", value("a"))
    folder = next(tmp_path.iterdir())
    others = [tmp_path / "thesis.txt", tmp_path / f"{'0' * 32}.range", folder / "notes.range"]
    for path in *others, folder / "incoming":
        path.write_bytes(bytes(BLOCK))
    DiskCache(tmp_path, 0)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {*others, folder / "ledger"}


def test_two_servers_on_one_folder_share_its_ranges_and_its_size(tmp_path):
    caches = [DiskCache(tmp_path, 20 * BLOCK) for _ in range(2)]

    def use(number):
        if not holds(caches[number % 2], key := str(number * 7 % 45)):
            caches[number % 2].put(key, value(key))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(use, range(400)))
    assert 18 * BLOCK <= bytes_kept(tmp_path) <= 20 * BLOCK
    caches[0].put("shared", value("shared"))
    assert holds(caches[1], "shared")


def test_the_folder_may_be_emptied_while_it_is_in_use(tmp_path):
    cache = DiskCache(tmp_path / "cache", 2 * BLOCK)
    for key in "abcde":
        shutil.rmtree(tmp_path / "cache")
        cache.put(key, value(key))
        assert holds(cache, key)


@pytest.mark.parametrize("trouble", ["unwritable", "full", "locked"])
def test_a_disk_that_cannot_be_written_fails_no_read(tmp_path, bucket, monkeypatch, caplog, trouble):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(disk_cache, "_TURN_S", 0.01)
    (tmp_path / "ranges-v1").mkdir()
    with open(tmp_path / "ranges-v1/ledger", "w") as ledger:
        if trouble == "locked":
            fcntl.flock(ledger, fcntl.LOCK_EX)
        if trouble == "full":
            monkeypatch.setattr(os, "replace", no_space)
        storage = Storage(cache_dir=ledger.name if trouble == "unwritable" else tmp_path, cache_bytes=1 << 20)
        file = storage.stat(bucket.write("a", b"bytes"), Access())
        assert [storage.read(file, 0, 5).tobytes() for _ in range(2)] == [b"bytes"] * 2
    assert caplog.text.count("cannot be written") == 1
    assert os.listdir(tmp_path / "ranges-v1") == ["ledger"]
