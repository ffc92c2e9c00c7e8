"""Rows copied from mapped files are right or an error, whatever happens to the files."""

import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from batchwire import DataError, Dataset, Loader, Mix, Shuffle
from tests.safety.processes import descriptors, status
from tests.safety.shards import check, read, upload, values, write
from tests.support.opening import hold_all, source_of
from tests.support.servers import eventually
from tests.support.tools import needs_kernel

pytestmark = needs_kernel


def mapped(pid, folder):
    """The names of the files under a folder that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return sorted(line.partition(f"{folder}/")[2] for line in lines if f"{folder}/" in line)


def with_limits(**limits):
    """The `command` of a server with other limits on its maps."""
    code = f"from tests.support.internals import cli, maps; vars(maps).update({limits}); cli.main()"
    return sys.executable, "-c", code


def evict(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("width", [1, 3, 131, 1024, 5003])
@pytest.mark.parametrize("cold", [False, True])
def test_rows_of_any_size_come_from_maps(shared_server, server, tmp_path, width, cold):
    paths = write(tmp_path, shards=3, rows=301, width=width)
    evict(paths * cold)
    with Loader(paths, 257, shuffle=True, server=server) as loader:
        for _ in range(2):
            assert sorted(read(loader)) == list(range(903))
    assert mapped(shared_server.pid, tmp_path) == ["0.npy", "1.npy", "2.npy"]
    assert not [name for name in descriptors(shared_server.pid) if str(tmp_path) in name]


def test_parallel_arrays_fields_and_archives_come_from_maps(shared_server, server, tmp_path):
    data, label = values(range(300), 2000), np.arange(300)
    records = np.empty(300, [("label", "i8"), ("data", "i8", 2000)])
    records["data"], records["label"] = data, label
    for name, array in {"data": data, "label": label, "fields": records, "empty": data[:0]}.items():
        np.save(tmp_path / name, array)
    np.savez(tmp_path / "both", data=data, label=label)
    for source in (
        {name: str(tmp_path / f"{name}.npy") for name in ("data", "label")},
        [tmp_path / "empty.npy", tmp_path / "data.npy", tmp_path / "empty.npy"],
        tmp_path / "fields.npy",
        tmp_path / "both.npz",
    ):
        with Loader(Dataset(source), 64, shuffle=True, server=server) as loader:
            assert sorted(read(loader)) == list(range(300))
    assert set(mapped(shared_server.pid, tmp_path)) == {"both.npz", "data.npy", "fields.npy", "label.npy"}


def cut(path, size, chance):
    """Anywhere; or within the last page, which then reads as zeros; or and back to its size, with zeros."""
    os.truncate(path, chance.choice([0, chance.randrange(size), size - chance.randrange(8, 100)]))
    if chance.random() < 0.3:
        os.truncate(path, size)


def restore(path, content):
    path.write_bytes(content)
    os.utime(path, ns=(10**18, 10**18))  # long ago, so that a coarse clock hides no change


@pytest.mark.parametrize("rounds", [500, pytest.param(5000, marks=pytest.mark.slow)])
def test_truncation_in_mid_copy(tmp_path, rounds):
    [path] = write(tmp_path, shards=1, rows=16, width=1024)
    content, chance = path.read_bytes(), random.Random(0)
    restore(path, content)
    source, rows = hold_all(source_of(path)), np.random.default_rng(0).integers(0, 16, 160)
    expected = values(rows, 1024)

    def copy_until_it_fails(began):
        out = {"data": np.empty_like(expected)}
        with pytest.raises(DataError, match=r"changed|fewer bytes"):
            while True:
                began.set()
                assert np.array_equal(source.take(rows, out)["data"], expected)

    with ThreadPoolExecutor(1) as pool:
        for _ in range(rounds):
            assert source._maps.admit([0], {}, 0)
            copying = pool.submit(copy_until_it_fails, began := threading.Event())
            began.wait()
            time.sleep(chance.random() * 1e-4)
            cut(path, len(content), chance)
            copying.result()
            restore(path, content)
    assert np.array_equal(source.take(rows, {})["data"], expected)


@pytest.mark.parametrize("rounds", [20, pytest.param(400, marks=pytest.mark.slow)])
def test_a_server_outlives_truncation_under_its_streams(serve, tmp_path, rounds):
    server, chance = serve(env={"PYTHONFAULTHANDLER": "1"}), random.Random(0)
    [path] = write(tmp_path, shards=1, rows=64, width=1024)
    content = path.read_bytes()
    for _ in range(rounds):
        restore(path, content)
        with Loader(path, 64, shuffle=True, server=server.address) as loader:
            batches = loader.repeat()
            check(next(batches))
            cut(path, len(content), chance)
            with pytest.raises(DataError, match="changed"):
                read(batches)
            assert loader.stats()["reconnects"] == 0
    assert server.process.poll() is None
    assert "Bus error" not in server.log()


@pytest.mark.parametrize("change", ["deleted", "overwritten", "replaced", "linked"])
@pytest.mark.parametrize("still_mapped", [True, False])
def test_a_file_that_is_no_longer_the_pinned_one_gives_no_rows(tmp_path, change, still_mapped):
    [path] = write(tmp_path, shards=1)
    restore(path, path.read_bytes())
    restore(other := tmp_path / "secret", path.read_bytes()[:-8] + b"a secret")  # of the same size and mtime
    source, rows = hold_all(source_of(path)), np.arange(50)
    assert np.array_equal(source.take(rows, {})["data"], values(rows, 8))
    assert mapped("self", tmp_path) == ["0.npy"]
    if not still_mapped:
        source._maps.drop()
    if change == "overwritten":
        path.write_bytes(other.read_bytes())
    elif change == "replaced":
        other.replace(path)
    else:
        path.unlink()
        if change == "linked":
            path.symlink_to(other)
    with pytest.raises(DataError, match="since its dataset was opened"):
        source.take(rows, {})
    eventually(lambda: not mapped("self", tmp_path))


@pytest.mark.parametrize("row", [-1, 100, 1 << 62])
def test_a_row_outside_the_dataset_is_refused(tmp_path, row):
    source = hold_all(source_of(write(tmp_path)))
    with pytest.raises(IndexError):
        source.take(np.array([0, row]), {})


@pytest.mark.filterwarnings("ignore:The shuffle is weak")
@pytest.mark.parametrize("window_rows", [100, 1200])
def test_maps_running_out(serve, tmp_path, window_rows):
    server = serve(command=with_limits(MOST_MAPS=5, IN_USE_S=0))
    shuffle = Shuffle(window_rows=window_rows, block_rows=50)
    folders = [write(tmp_path / name, shards=24) for name in "ab"]
    with (
        Loader(folders[0], 30, shuffle=shuffle, server=server.address) as first,
        Loader(folders[1], 30, shuffle=shuffle, server=server.address) as second,
    ):
        for own in zip(*zip(first, second, strict=True), strict=True):
            assert sorted(read(own)) == list(range(1200))
    assert eventually(lambda: len(mapped(server.pid, tmp_path)) <= 5)


def test_a_file_that_the_system_will_not_map_is_read(serve, tmp_path):
    server = serve()
    huge = np.lib.format.open_memmap(path := tmp_path / "huge.npy", "w+", np.int64, (1 << 23, 1024))
    huge[:256] = values(range(256), 1024)
    room = (int(status(server.pid)["VmSize"].split()[0]) << 10) + (16 << 30)
    resource.prlimit(server.pid, resource.RLIMIT_AS, (room, room))
    with Loader(path, 32, server=server.address) as loader:
        assert read(islice(loader, 8)) == list(range(256))
    assert mapped(server.pid, tmp_path) == []


def test_batches_that_mix_mapped_unmapped_and_s3_rows(serve, tmp_path, bucket):
    server = serve(command=with_limits(MOST_MAPS=4))
    few, many = write(tmp_path / "few", shards=2, rows=150), write(tmp_path / "many", shards=6)
    both = write(tmp_path / "both", shards=2, rows=150)
    both[1] = upload(bucket, both[1])
    mix = Mix([(Dataset(paths), 1) for paths in (few, many, both)])
    with Loader(mix, 90, shuffle=True, server=server.address) as loader:
        batches = loader.repeat()
        for batch in islice(batches, 30):
            check(batch)
            assert set(batch.source.tolist()) == {0, 1, 2}
        assert {"few/0.npy", "few/1.npy"} <= set(mapped(server.pid, tmp_path))
        assert len(mapped(server.pid, tmp_path)) <= 4
        os.truncate(few[1], 1000)
        with pytest.raises(DataError, match="truncated"):
            read(batches)
    with Loader(many, 90, server=server.address) as loader:
        assert read(loader) == list(range(300))


def test_unused_maps_are_let_go_even_under_a_paused_trainer(serve, tmp_path):
    server = serve(command=with_limits(UNUSED_S=0.5))
    with Loader(write(tmp_path, rows=5000), 10, shuffle=True, server=server.address) as loader:
        batches = iter(loader)
        rows = check(next(batches))
        eventually(lambda: not mapped(server.pid, tmp_path))
        assert sorted(rows + read(batches)) == list(range(10_000))


def test_maps_go_with_their_reader(tmp_path):
    source = hold_all(source_of(write(tmp_path)))
    source.take(np.arange(100), {})
    assert mapped("self", tmp_path) == ["0.npy", "1.npy"]
    del source
    eventually(lambda: not mapped("self", tmp_path))


def test_mapped_pages_do_not_pile_up(serve, tmp_path):
    server = serve("--memory", "8M")
    paths = write(tmp_path, shards=64, rows=128, width=1024)  # of 1 MiB each
    with Loader(paths, 32, shuffle=Shuffle(window_rows=256, block_rows=32), server=server.address) as loader:
        counts = [len(mapped(server.pid, tmp_path)) for batch in loader if check(batch)]
    assert 0 < max(counts) <= 32


FAULTS = """
import faulthandler, mmap, os, signal, sys
import numpy as np
from batchwire import DataError
from tests.support.opening import hold_all, source_of

path = sys.argv[1]

def own_fault():
    np.save(path, np.ones((100, 1000)))
    source = hold_all(source_of(path))
    source.take(np.arange(100), {})
    os.truncate(path, 0)
    try:
        source.take(np.arange(100), {})
    except DataError:
        print("survived", flush=True)

def other_fault():
    np.save(path, np.ones((100, 1000)))
    array = np.load(path, mmap_mode="r")
    os.truncate(path, 0)
    array.sum()
"""


@pytest.mark.parametrize(
    ("steps", "returncode", "tracebacks"),
    [
        ("own_fault(); other_fault()", -signal.SIGBUS, 0),
        ("own_fault(); os.kill(os.getpid(), signal.SIGBUS)", -signal.SIGBUS, 0),
        ("faulthandler.enable(); own_fault(); other_fault()", -signal.SIGBUS, 1),
        ("own_fault(); faulthandler.enable(); own_fault(); other_fault()", -signal.SIGBUS, 1),
        ("faulthandler.enable(); own_fault(); faulthandler.disable(); own_fault()", 0, 0),
        (
            "own_fault(); faulthandler.enable(); own_fault(); faulthandler.disable(); other_fault()",
            -signal.SIGBUS,
            0,
        ),
        ("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS]); own_fault()", 0, 0),
        (
            "signal.signal(signal.SIGBUS, lambda *_: sys.exit(7)); own_fault(); "
            "signal.raise_signal(signal.SIGBUS)",
            7,
            0,
        ),
    ],
)
def test_the_guard_takes_its_own_faults_and_passes_on_the_rest(tmp_path, steps, returncode, tracebacks):
    code = f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{FAULTS}\n{steps}"
    command = [sys.executable, "-c", code, tmp_path / "a.npy"]
    child = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert child.stdout.split() == ["survived"] * steps.count("own_fault"), child.stderr
    assert (child.returncode, child.stderr.count("Fatal Python error")) == (returncode, tracebacks)


@pytest.mark.parametrize("width", [1, 4, 63, 1023, 1024, 1025, 1087, 1151, 1215, 4099])
def test_a_copy_fills_its_buffer_and_no_more_at_any_alignment(tmp_path, width):
    rng = np.random.default_rng(width)
    np.save(path := tmp_path / "a.npy", data := rng.integers(1, 256, (50, width), np.uint8))
    source = hold_all(source_of(path))
    for count, shift in (1, 0), (33, 5), (1101, 0), (1102, 1), (1103, 63):
        rows, buffer = rng.integers(0, 50, count), np.zeros(count * width + 128, np.uint8)
        source.take(rows, {"data": buffer[shift : shift + count * width].reshape(count, width)})
        assert np.array_equal(buffer, np.pad(data[rows].ravel(), (shift, 128 - shift)))
    assert mapped("self", tmp_path) == ["a.npy"]
