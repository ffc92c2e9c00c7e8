import os
import pickle
import sys
import threading
import time

import numpy as np
import pytest
from PIL import Image

from batchwire import DataError, Dataset, Denied, Loader, NotFound, ops, worker_info
from tests.python.sources import RecordImages, Rows, column, draws, with_pid
from tests.support import recordio
from tests.support.reading import read_all
from tests.support.servers import eventually


def indexable(length, make, workers=1, **options):
    return Dataset.from_indexable(Rows(length, make), workers=workers, **options)


def test_each_epoch_has_every_row_once_in_a_new_order_from_the_same_workers():
    def make(i):
        time.sleep(0.003)
        info = worker_info()
        return {**with_pid(i), "epoch": info.epoch, "workers": info.num_workers, "own": len(info.dataset)}

    with Loader(indexable(50, make, workers=2), 8, shuffle=True) as loader:
        assert len(loader) == 7
        epochs = [list(loader) for _ in range(2)]
    for number, batches in enumerate(epochs):
        assert column(batches, "i") == [i for batch in batches for i in batch.index]
        assert sorted(column(batches, "i")) == list(range(50))
        assert {*column(batches, "epoch")} == {number}
        assert {*column(batches, "workers")} == {2} and {*column(batches, "own")} == {50}
    assert column(epochs[0], "i") != column(epochs[1], "i")
    pids = [set(column(batches, "pid")) for batches in epochs]
    assert pids[0] == pids[1] and len(pids[0] - {os.getpid()}) == 2
    assert worker_info() is None


@pytest.mark.slow
def test_ranks_share_the_rows_and_stay_level():
    seen = []
    for rank in range(2):
        data = indexable(21, lambda i: (i, worker_info().rank, worker_info().world_size))
        with Loader(data, 4, shuffle=True, rank=rank, world_size=2) as loader:
            batches = list(loader)
            assert len(batches) == len(loader) == 3
        assert {*column(batches, "1")} == {rank} and {*column(batches, "2")} == {2}
        seen += column(batches, "0")
    assert sorted(seen) == list(range(21))


def test_random_draws_differ_by_row_and_epoch_but_not_by_workers_or_a_resume():
    def run(workers, state=None):
        noise = ops.Map(lambda row, rng: {**row, "rng": rng.random(), "in_map": np.random.random()})
        with Loader(indexable(24, draws, workers, ops=[noise]), 4, shuffle=True, seed=3) as loader:
            if state:
                loader.load_state_dict(state)
            steps, states = [], []
            for batch in loader.repeat(until=2):
                steps.append({name: batch[name].tolist() for name in batch})
                states.append(loader.state_dict())
        return steps, states

    steps, states = run(workers=1)
    values = [
        value for step in steps for name in ("python", "numpy", "rng", "in_map") for value in step[name]
    ]
    assert len(set(values)) == 2 * 24 * 4
    assert run(workers=3, state=states[1])[0] == steps[2:]


def test_held_batches_never_change_though_the_source_reuses_its_buffer():
    buffer = np.zeros(20_000, np.float32)

    def make(i):
        buffer[:] = i
        return {"dense": buffer, "ragged": buffer[: i + 1]}

    with Loader(indexable(60, make, workers=2, ops=[ops.Ragged("ragged")]), 4) as loader:
        held = [*loader, *loader]
    for batch in held:
        assert (batch["dense"] == batch.index[:, None]).all() and batch["dense"].flags.writeable
        assert [cell.tolist() for cell in batch["ragged"]] == [[i] * (i + 1) for i in batch.index]


def test_start_fills_the_prefetch_queue_and_nothing_is_read_without_it(tmp_path):
    def read():
        return {int(path.name) for path in tmp_path.iterdir()}

    with Loader(
        indexable(1000, lambda i: (tmp_path / str(i)).touch() or i, workers=2), 4, prefetch=3
    ) as loader:
        assert len(loader) == 250
        batches = iter(loader)
        time.sleep(0.2)
        assert read() <= {0}  # the first row shows the columns
        loader.start()
        eventually(lambda: read() >= set(range(12)))
        time.sleep(0.2)
        assert len(read()) <= 40
        assert next(batches)["data"].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_an_image_record_dataset_works_pickled_and_under_a_low_recursion_limit(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (20, 6, 8, 3), np.uint8)
    records = []
    for i, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / "image.png")
        records.append(recordio.pack(i, i, (tmp_path / "image.png").read_bytes()))
    path = recordio.write_records(tmp_path / "train.rec", records)

    def transform(image):
        assert sys.getrecursionlimit() == 500
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(500)
    try:
        loader = Loader(Dataset.from_indexable(RecordImages(path, transform), workers=3), 6)
        with pickle.loads(pickle.dumps(loader)) as copy:
            batches = list(copy)
    finally:
        sys.setrecursionlimit(limit)
    np.testing.assert_array_equal(np.concatenate([batch["0"] for batch in batches]), images[:, :, ::-1])
    assert column(batches, "1") == list(range(20))


@pytest.mark.slow
def test_arrays_inside_the_object_arrive_whole_and_writable():
    big = np.arange(3_000_000).reshape(30, -1)
    arrays = {
        "c": big,
        "fortran": np.asfortranarray(big[:, :5]),
        "strided": big[:, ::50_000],
        "none": big[:, :0],
    }

    def make(i):
        arrays["c"][i, 0] = -i
        return {name: array[i] for name, array in arrays.items()}

    found = read_all(indexable(30, make, workers=2))
    assert big[1, 0] == 100_000
    assert found["c"][:, 0].tolist() == [-i for i in range(30)]
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name][:, 1:], array[:, 1:])


@pytest.mark.slow
def test_columns_selects_and_ignores_the_rest():
    def make(i):
        return {"a": i, "unstorable": object(), "b": -i}

    found = read_all(indexable(5, make, columns=["b", "a"]))
    assert [(name, values.tolist()) for name, values in found.items()] == [
        ("b", [0, -1, -2, -3, -4]),
        ("a", [0, 1, 2, 3, 4]),
    ]
    with pytest.raises(NotFound, match=r"'c'.*'unstorable'"):
        read_all(indexable(5, make, columns=["c"]))


@pytest.mark.slow
def test_an_empty_object_gives_no_batches_if_that_is_accepted():
    with (
        Loader(Dataset.from_indexable([], workers=1), 4) as loader,
        pytest.raises(DataError, match="no rows"),
    ):
        list(loader)
    with Loader(Dataset.from_indexable([], workers=1, accept="empty"), 4) as loader:
        assert len(loader) == 0 and list(loader) == []


def test_an_exception_arrives_with_its_row_and_traceback():
    def broken_row(i):
        return 1 // (i - 9)

    with pytest.raises(DataError, match=r"(?s)row 9 .*Traceback.*in broken_row.*ZeroDivisionError"):
        read_all(indexable(20, broken_row))


def test_fill_replaces_rows_that_raise_exit_or_do_not_fit_even_the_first():
    def make(i):
        return {0: lambda: 1 / 0, 5: sys.exit, 6: lambda: 0.5}.get(i, lambda: i)()

    with Loader(indexable(10, make, workers=2, on_error="fill"), 4) as loader:
        batches = list(loader)
    assert [i for batch in batches for i in batch["data"][batch.valid]] == [1, 2, 3, 4, 7, 8, 9]
    assert sum(batch.num_rows for batch in batches) == 10


@pytest.mark.slow
def test_a_failure_to_load_the_object_arrives_with_its_traceback():
    trainer = os.getpid()

    class Unloadable(Rows):
        def __setstate__(self, state):
            import no_such_module  # noqa: F401

    class Lengthless(Rows):
        def __len__(self):
            return 3 if os.getpid() == trainer else sys.exit("no length")

    with pytest.raises(DataError, match=r"(?s)__setstate__.*no_such_module"):
        read_all(Dataset.from_indexable(Unloadable(3, str), workers=1))
    with pytest.raises(DataError, match=r"(?s)__len__.*SystemExit: no length"):
        read_all(Dataset.from_indexable(Lengthless(3, str), workers=1))


def test_an_object_that_cannot_be_pickled_is_a_type_error():
    with pytest.raises(TypeError, match=r"Rows cannot be pickled.*lock"):
        read_all(indexable(3, threading.Lock()))


def test_a_shared_server_takes_no_python_objects(server):
    for data in indexable(3, str), Dataset.from_iterable([1]):
        with pytest.raises((ValueError, TypeError, Denied), match="embedded"):
            read_all(data, server=server)


@pytest.mark.slow
def test_32_workers_on_100_rows():
    assert read_all(indexable(100, with_pid, workers=32), 4)["i"].tolist() == list(range(100))
