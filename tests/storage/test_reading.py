"""A read gives the pinned version's bytes, or says why it cannot."""

import errno
import os
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Denied, Loader, Shuffle, Unavailable
from tests.support.internals import Access, Cancelled, Progress, Storage, kernel, remote_ranges
from tests.support.reading import read_all

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

SIZE = 5000
CONTENTS = [np.random.default_rng(seed).bytes(SIZE) for seed in range(4)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory, s3):
    """Two files on disk, and two on S3."""
    folder, storage = tmp_path_factory.mktemp("reading"), Storage()
    paths = [folder / str(number) for number in range(4)]
    for path, content in zip(paths, CONTENTS, strict=True):
        path.write_bytes(content)
    uris = [
        s3.prefix(folder.name).put(path) if number % 2 else str(path) for number, path in enumerate(paths)
    ]
    return storage, [storage.stat(uri, Access()) for uri in uris]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, SIZE), st.integers(0, SIZE)), max_size=8))
def test_any_ranges_of_any_mix_of_files_land_where_they_were_asked_to(stored, wanted):
    storage, files = stored
    ranges, expected = [], b""
    for number, one, other in wanted:
        ranges.append((number, min(one, other), abs(one - other), len(expected)))
        expected += CONTENTS[number][min(one, other) : max(one, other)] + b"\xff"
    out = np.full(len(expected), 255, np.uint8)
    with pytest.MonkeyPatch.context() as patch:  # so that these small ranges are both split and joined
        patch.setattr(remote_ranges, "REQUEST_BYTES", 2000)
        patch.setattr(remote_ranges, "GAP_BYTES", 300)
        storage.read_ranges(files, np.array(ranges, np.int64).reshape(-1, 4), out)
    assert out.tobytes() == expected


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(("offset", "length"), [(SIZE, 1), (1, SIZE), (-1, 2), (0, -1), (0, 1 << 60)])
def test_a_range_outside_the_file_is_a_data_error(stored, number, offset, length):
    storage, files = stored
    with pytest.raises(DataError, match=f"{files[number].uri}.* truncated"):
        storage.read(files[number], offset, length)


@pytest.mark.parametrize(
    ("number", "error"),
    [
        (errno.EMFILE, Unavailable),
        (errno.ENOMEM, Unavailable),
        (errno.EIO, Unavailable),
        (errno.EACCES, Denied),
    ],
)
def test_the_machines_troubles_are_not_blamed_on_the_data(stored, monkeypatch, number, error):
    def fail(*arguments):
        raise kernel.ReadFailed(0, number)

    storage, files = stored
    monkeypatch.setattr(kernel, "read_ranges", fail)
    with pytest.raises(error, match=os.strerror(number)):
        storage.read(files[0], 0, 1)


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    "harm",
    [
        pytest.param(lambda path: os.truncate(path, 1000), id="truncated"),
        pytest.param(lambda path: np.save(path, np.ones((512, 1 << 16), np.uint8)), id="rewritten"),
        pytest.param(os.unlink, id="deleted"),
        pytest.param(replace_with_pipe, id="pipe"),
    ],
)
def test_a_file_harmed_mid_epoch_is_an_error_and_the_server_lives(tmp_path, either_server, harm):
    np.save(tmp_path / "a.npy", np.zeros((512, 1 << 16), np.uint8))
    np.save(tmp_path / "b.npy", np.arange(5))
    with Loader(tmp_path / "a.npy", 8, shuffle=True, server=either_server) as loader:
        batches = loader.repeat(until=20)
        next(batches)
        harm(tmp_path / "a.npy")
        with pytest.raises(DataError, match=r"a\.npy"):
            for batch in batches:
                assert not batch["data"].any()
    assert read_all(tmp_path / "b.npy", server=either_server)["data"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("harm", ["overwritten", pytest.param("deleted", marks=pytest.mark.slow)])
def test_an_object_harmed_mid_run_is_an_error_and_never_a_mix(tmp_path, bucket, serve, harm):
    for name, value in ("old", 0), ("new", 1):
        np.save(tmp_path / name, np.full((4096, 8192), value, np.uint8))
    uri = bucket.put(tmp_path / "old.npy", "a.npy")
    shuffle = Shuffle(window_rows=128, block_rows=64)
    with Loader(uri, 32, shuffle=shuffle, server=serve("--memory", "16M").address) as loader:
        batches = loader.repeat(until=3)
        next(batches)
        if harm == "overwritten":
            bucket.put(tmp_path / "new.npy", "a.npy")
        else:
            bucket.client.delete_object(Bucket="data", Key=f"{bucket.name}/a.npy")
        with pytest.raises(DataError, match=r"a\.npy' has (changed|been deleted)"):
            for batch in batches:
                assert not batch["data"].any()


@pytest.mark.parametrize("remote", [False, True])
def test_parallel_work_keeps_its_order_and_may_nest(remote):
    storage, progress = Storage(), Progress()

    def work(number):
        return sum(storage.parallel_map(abs, range(number), Progress(), remote=False))

    assert storage.parallel_map(work, range(60), progress, remote=remote) == [
        sum(range(n)) for n in range(60)
    ]
    assert progress.done == 60


def test_parallel_work_raises_the_first_items_failure_and_stops_when_cancelled():
    second_failed, progress = threading.Event(), Progress()

    def work(number):
        if number == 0:
            second_failed.wait(20)
        second_failed.set()
        raise DataError(str(number))

    with pytest.raises(DataError, match=r"^0$"):
        Storage().parallel_map(work, range(100), progress, remote=False)
    progress.cancelled = True
    with pytest.raises(Cancelled):
        Storage().parallel_map(abs, range(100), progress, remote=False)
    assert progress.done < 100
