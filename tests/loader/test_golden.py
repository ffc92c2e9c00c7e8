"""States saved by a release, and the orders that they imply, never change.

tests/golden/states-v*.json and orders-v1.json were written once. If a test here fails, the code is
wrong, not the file: a new order needs a new order version and new files beside these.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from batchwire import Dataset, Loader, Mix, Pack, Shuffle, ops
from tests.support.internals import Batching, EpochOrder, Layout, WalkSteps, choose_grain, derive

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak", "ignore:The epoch.s last step")

GOLDEN = Path(__file__).parents[1] / "golden"
WINDOWS = Shuffle(block_rows=3, window_rows=24)


def loaders(shards):
    npy, parquet, records = shards / "npy", shards / "parquet", shards / "recordio"
    return {
        "unshuffled": (npy, {}),
        "one window": (npy, {"shuffle": True}),
        "windows": (npy, {"shuffle": WINDOWS, "seed": 7}),
        "lanes": (npy, {"shuffle": WINDOWS, "lanes": 5, "drop_last": True}),
        "single rows": (npy, {"shuffle": Shuffle(block_rows=1, window_rows=10), "pad_last": True}),
        "row groups": (parquet, {"shuffle": Shuffle(window_rows=30)}),
        "filter": (
            Dataset(parquet, filter=[("id", "not in", [3, 50]), ("id", "<", 70)]),
            {"shuffle": WINDOWS},
        ),
        "pack": (Dataset(parquet, pack=Pack("tokens", 4, stride=3, separator=-1)), {"shuffle": True}),
        "recordio": (records, {"shuffle": WINDOWS}),
        "crop": (Dataset(npy, ops=[ops.Crop("data", (2,))]), {"shuffle": True}),
        "mix": (Mix([(npy, 0.6), (npy / "1.npy", 0.3), (npy / "0.npy", 0.1)], rows=50), {"shuffle": WINDOWS}),
    }


def contents(batches):
    """Each batch's row numbers, and a hash of all their values."""
    batches = list(batches)
    values = [[batch[name][batch.valid].tolist() for name in batch] for batch in batches]
    return {
        "rows": [" ".join(map(str, batch.index)) for batch in batches],
        "values": hashlib.sha256(repr(values).encode()).hexdigest(),
    }


@pytest.mark.parametrize("name", loaders(GOLDEN))
def test_a_version_1_state_resumes_with_the_same_batches(server, tmp_path, name):
    golden = json.loads((GOLDEN / "states-v1.json").read_text())[name]
    data, options = loaders(shutil.copytree(GOLDEN / "shards", tmp_path / "shards"))[name]
    with Loader(data, 4, rank=1, world_size=2, server=server, **options) as loader:
        batches = loader.repeat(2)
        for _ in range(3):
            next(batches)
        assert loader.state_dict() == golden["state"]
        loader.load_state_dict(golden["state"])
        assert contents(loader.repeat(2)) == golden["rest"]


class Strided:
    """Rank 1's half of 20 rows, in an order that differs by epoch."""

    epoch, num_replicas = 0, 2

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 5

    def __iter__(self):
        return iter(((np.arange(1, 20, 2) * 7 + self.epoch) % 20).reshape(5, 2))


def version_2_loaders():
    rows = [{"x": np.full(2, n, np.int16), "name": str(n)} for n in range(40)]
    plain, named = (Dataset.from_indexable(rows, workers=1, fingerprint=name) for name in (None, "v1"))
    shuffled = {"batch_size": 4, "shuffle": True}
    return {
        "sampler": (GOLDEN / "shards" / "npy", {"batch_sampler": Strided()}),
        "indexable": (plain, shuffled),
        "fingerprint": (named, shuffled),
        "mix": (Mix([(named, 2), (plain, 1)], rows=50), shuffled),
    }


@pytest.mark.parametrize("name", version_2_loaders())
def test_a_version_2_state_resumes_with_the_same_batches(name):
    golden = json.loads((GOLDEN / "states-v2.json").read_text())[name]
    data, options = version_2_loaders()[name]
    with Loader(data, rank=1, world_size=2, **options) as loader:
        batches = loader.repeat(2)
        for _ in range(3):
            next(batches)
        assert loader.state_dict() == golden["state"]
        loader.load_state_dict(golden["state"])
        assert contents(loader.repeat(2)) == golden["rest"]


LAYOUTS = {
    "small rows": Layout(np.arange(1000) * 7 + 100_000, 8192),
    "small rows on S3": Layout(np.arange(1000) * 7 + 100_000, 8192, remote=True),
    "large rows": Layout(np.full(100, 123_457), 110_000),
    "large rows on S3": Layout(np.full(100, 123_457), 110_000, remote=True),
    "tiny rows": Layout(np.full(10, 10**9 + 7), 2),
    "ten billion": Layout(np.arange(100_000) % 13 + 99_994, 8192),
    "row groups": Layout(np.arange(500) % 3 * 30_000 + 5000, 264, sequential=True),
    "large row groups": Layout(np.full(40, 1 << 20), 400, sequential=True, remote=True),
}


def far_into(layout):
    """The default grain, and one rank's batch at 90% of an epoch."""
    grain, batching = choose_grain(layout, coarse=layout.remote), Batching(6, rank=2, world_size=4)
    order = EpochOrder(layout, grain, key=derive(1, 2), lanes=4, lane_rows=layout.rows // 24 * 6)
    steps = WalkSteps(order, batching, rows=layout.rows, position=0)
    (selection,) = steps.draw(steps.count * 9 // 10, 1).by_dataset
    return {"block_rows": grain.block_rows, "window_rows": grain.window_rows, "rows": selection.rows.tolist()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_order_version_1_holds_for_datasets_too_large_to_write(name):
    assert far_into(LAYOUTS[name]) == json.loads((GOLDEN / "orders-v1.json").read_text())[name]
