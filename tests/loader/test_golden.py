"""States saved by a release, and the orders that they imply, never change.

The JSON files in tests/golden were written once. If a test here fails, the code is
wrong, not the file: a new order needs a new order version and new files beside these.
"""

import hashlib
import json
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Dataset, Loader, Mix, Pack, Shuffle, StateMismatch, ops
from tests.support.internals import EpochOrder, Layout, Stepping, WalkSteps, choose_grain, derive
from tests.support.reading import read_all

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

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


def resumed_twice(loader, state):
    """What follows a state, and what follows the same state once this release has saved it again."""
    loader.load_state_dict(state)
    again, found = loader.state_dict(), [contents(loader.repeat(2))]
    loader.load_state_dict(again)
    return [*found, contents(loader.repeat(2))]


@pytest.mark.parametrize("name", loaders(GOLDEN))
def test_a_version_1_state_resumes_with_the_same_batches(server, tmp_path, name):
    golden = json.loads((GOLDEN / "states-v1.json").read_text())[name]
    data, options = loaders(shutil.copytree(GOLDEN / "shards", tmp_path / "shards"))[name]
    with Loader(data, 4, rank=1, world_size=2, server=server, **options) as loader:
        assert resumed_twice(loader, golden["state"]) == [golden["rest"]] * 2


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
        assert resumed_twice(loader, golden["state"]) == [golden["rest"]] * 2


def second_release_loaders(shards):
    npy, parquet = shards / "npy", shards / "parquet"
    whole = Pack(
        "tokens",
        6,
        separator=-1,
        split=False,
        overlong="truncate",
        positions="positions",
        segments="segments",
    )
    named = {"b": (npy, 0.6), "a": (npy / "1.npy", 0.3), "c": (npy / "0.npy", 0.1), "idle": (npy, 0)}
    return {
        "named mix": (Mix(named, rows=50), {"shuffle": WINDOWS}),
        "named mix, unshuffled": (Mix(named, rows=50), {"lanes": 3}),
        "named mix, default grain": (Mix(named, rows=200), {"shuffle": True}),
        "weights": (parquet, {"shuffle": Shuffle(block_rows=3, window_rows=24, weights="id")}),
        "balance": (parquet, {"shuffle": Shuffle(balance="id")}),
        "split": (
            Dataset(npy).split([5, 2, 1], seed=3, exact=True)[0].split([1, 2], exact=True)[1],
            {"shuffle": WINDOWS},
        ),
        "split by": (Dataset(parquet).split([2, 1], by="id")[0], {}),
        "select": (Dataset(npy).select(slice(3, None, 2)).select(range(30)), {"shuffle": True}),
        "whole documents": (Dataset(parquet, pack=whole), {"shuffle": True}),
    }


@pytest.mark.parametrize("name", second_release_loaders(GOLDEN))
def test_orders_2_and_3_and_the_rules_of_splits_and_whole_documents_hold(server, tmp_path, name):
    golden = json.loads((GOLDEN / "states-v3.json").read_text())[name]
    shards = shutil.copytree(GOLDEN / "shards", tmp_path / "shards")
    data, options = second_release_loaders(shards)[name]
    with Loader(data, 4, rank=1, world_size=2, server=server, **options) as loader:
        assert resumed_twice(loader, golden["state"]) == [golden["rest"]] * 2
    if isinstance(data, Mix):
        remixed = Mix({"a": (shards / "npy" / "1.npy", 0.3), "idle": (shards / "npy", 1)}, rows=70)
        with Loader(remixed, 3, rank=2, world_size=3, remix=True, server=server, **options) as loader:
            loader.load_state_dict(golden["state"])
            assert contents(loader.steps(20)) == golden["remixed"]
            following = contents(loader.steps(20))
            loader.load_state_dict(golden["remixed state"])
            assert contents(loader.steps(20)) == following


def test_an_earlier_state_of_a_plain_split_names_exact():
    state = json.loads((GOLDEN / "states-v3.json").read_text())["split"]["state"]
    data = Dataset(GOLDEN / "shards" / "npy").split([5, 2, 1], seed=3)[0].split([1, 2])[1]
    with Loader(data, 4, shuffle=WINDOWS) as loader:
        before = loader.state_dict()
        with pytest.raises(StateMismatch, match="exact=True"):
            loader.load_state_dict(state)
        assert loader.state_dict() == before


def version_4_loaders(shards):
    npy, parquet = shards / "npy", shards / "parquet"
    three = {"b": (npy, 0.6), "a": (npy / "1.npy", 0.3), "c": (npy / "0.npy", 0.1)}
    return {
        "shared last batches": (npy, {"batch_size": 2, "world_size": 19, "shuffle": WINDOWS}),
        "mix": (Mix(list(three.values()), rows=50), {"shuffle": WINDOWS}),
        "named mix": (Mix(three, rows=50), {"shuffle": WINDOWS}),
        "split": (Dataset(npy).split([5, 2, 1], seed=3)[0].split([1, 2])[1], {"shuffle": WINDOWS}),
        "split and filter": (Dataset(parquet, filter=[("id", ">", 9)]).split([0.37, 0.63])[1], {}),
        "carried pack": (Dataset(parquet, pack=Pack("tokens", 4, stride=3, separator=-1)), {"shuffle": True}),
    }


def saved_and_rest(server, shards, name):
    data, options = version_4_loaders(shards)[name]
    with Loader(data, server=server, **{"batch_size": 4, "rank": 1, "world_size": 2} | options) as loader:
        list(loader.steps(2))
        loader.load_state_dict(state := loader.state_dict())
        return {"state": state, "rest": contents(loader.repeat(2))}


@pytest.mark.parametrize("name", version_4_loaders(GOLDEN))
def test_version_4_states_and_the_rules_of_version_2_hold(server, tmp_path, name):
    golden = json.loads((GOLDEN / "states-v4.json").read_text())[name]
    assert saved_and_rest(server, shutil.copytree(GOLDEN / "shards", tmp_path / "shards"), name) == golden


def sides(server, folder):
    """For a column of each kind, the part that a split by it gives each row."""
    numbers = np.arange(24)
    columns = {"float": numbers / 4, "text": [f"n{n}" for n in numbers], "day": numbers.astype("M8[D]")}
    columns |= {"decimal": [Decimal(int(n)) / 4 for n in numbers], "null": [None, *numbers[1:]]}
    pq.write_table(pa.table({"n": numbers, **columns}), path := folder / "a.parquet")
    data = Dataset(path, columns=["n"])
    return {
        by: [read_all(part, server=server)["n"].tolist() for part in data.split([2, 1, 1], seed=5, by=by)]
        for by in columns
    }


def test_each_value_keeps_its_side_of_a_split(server, tmp_path):
    assert sides(server, tmp_path) == json.loads((GOLDEN / "sides-v1.json").read_text())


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
    grain, stepping = choose_grain(layout, coarse=layout.remote), Stepping(6, rank=2, world_size=4)
    order = EpochOrder(layout, grain, key=derive(1, 2), lanes=4, lane_rows=layout.rows // 24 * 6)
    steps = WalkSteps(order, stepping, rows=layout.rows, position=0)
    (selection,) = steps.draw(steps.count * 9 // 10, 1).by_dataset
    return {"block_rows": grain.block_rows, "window_rows": grain.window_rows, "rows": selection.rows.tolist()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_order_version_1_holds_for_datasets_too_large_to_write(name):
    assert far_into(LAYOUTS[name]) == json.loads((GOLDEN / "orders-v1.json").read_text())[name]
