"""Random draws depend on the seed, the epoch and the row, and on nothing else."""

from itertools import islice

import numpy as np
import pytest

from batchwire import Dataset, Loader, ops
from tests.ops.data import encode, npz, parquet, photo, run

ROWS = 24


@pytest.fixture(params=["Image", "Crop"])
def data(request, tmp_path):
    """Rows that are all alike until they are augmented."""
    if request.param == "Crop":
        return Dataset(npz(tmp_path, x=np.tile(np.arange(20_000), (ROWS, 1))), ops=[ops.Crop("x", 4)])
    augment = ops.Image("x", size=16, crop="random_resized", flip=True)
    return Dataset(parquet(tmp_path, x=[encode(photo(60, 80))] * ROWS), ops=[augment])


def by_row(batches):
    pairs = (zip(batch.index.tolist(), batch["x"], strict=True) for batch in batches)
    return {index: row.tobytes() for batch in pairs for index, row in batch}


def test_draws_differ_by_row_epoch_and_seed(server, data):
    with Loader(data, 5, server=server) as loader, Loader(data, 5, seed=1, server=server) as other:
        epochs = [by_row(loader), by_row(loader), by_row(other)]
    assert len({row for epoch in epochs for row in epoch.values()}) >= 3 * ROWS - 1


def test_draws_are_the_same_for_any_batch_size_and_transport(server, either_server, data):
    with Loader(data, ROWS, shuffle=True, server=server) as loader:
        expected = by_row(loader)
    for batch_size in 1, 5:
        with Loader(data, batch_size, shuffle=True, server=either_server) as loader:
            assert by_row(loader) == expected


def test_draws_are_the_same_after_a_resume(server, data):
    with Loader(data, 4, shuffle=True, server=server) as loader:
        loader.set_epoch(3)
        batches = iter(loader)
        list(islice(batches, 2))
        state, rest = loader.state_dict(), by_row(batches)
    with Loader(data, 3, shuffle=True, server=server) as resumed:
        resumed.load_state_dict(state)
        assert by_row(resumed) == rest


def test_each_op_draws_for_itself(server, tmp_path):
    x = np.tile(np.arange(1000), (ROWS, 1))
    found = run(
        server, npz(tmp_path, a=x, b=x), ops.Crop("a", 1), ops.Crop("b", 1), accept="independent_crops"
    )
    assert (found["a"] != found["b"]).sum() >= ROWS - 2
