"""An iterable's items come once over all the ranks and workers, or it is refused."""

import itertools
import os
import random

import numpy as np
import pytest

from batchwire import DataError, Dataset, Loader, worker_info
from tests.python.sources import Generated, column
from tests.support.internals import load

ITEMS = 41
BOTH = r"sharded=True.*sharded=False"


def share(items):
    info = worker_info()
    return list(items)[info.id * info.world_size + info.rank :: info.num_workers * info.world_size]


class Jitter:
    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self):
        return self.rng.random()


class Holding:
    def __init__(self):
        self.rng, self.jitter, self.items = np.random.default_rng(0), Jitter(), list(range(ITEMS))


class Augments(Holding):
    def __iter__(self):
        for i in share(self.items):
            yield {"i": i, "draw": self.rng.random()}


class ShufflesFirst(Holding):
    def __iter__(self):
        for place, i in enumerate(share(self.rng.permutation(ITEMS))):
            yield {"i": i, "draw": self.rng.random() if place else self.jitter()}


class ShufflesInPlace(Holding):
    def __iter__(self):
        self.rng.shuffle(self.items)
        for i in share(self.items):
            yield {"i": i, "draw": self.jitter()}


class ShufflesEachShard(Holding):
    def __iter__(self):
        for start in range(0, ITEMS, 9):
            for i in share(self.rng.permutation(self.items[start : start + 9])):
                yield {"i": i, "draw": self.jitter()}


class ShufflesLazily(Holding):
    def __iter__(self):
        shards = map(self.rng.permutation, [self.items[:20], self.items[20:]])
        return ({"i": i, "draw": self.jitter()} for shard in shards for i in share(shard))


class Buffers(Holding):
    def mixed(self):
        buffer = []
        for i in self.items:
            buffer.append(i)
            if len(buffer) > 5:
                yield buffer.pop(int(self.rng.random() * 6))
        yield from buffer

    def __iter__(self):
        mine = share(range(ITEMS))
        return ({"i": i, "draw": self.jitter()} for place, i in enumerate(self.mixed()) if place in mine)


class Rotates(Holding):
    def __iter__(self):
        start = self.rng.integers(ITEMS)
        for i in share(range(ITEMS)):
            yield {"i": (start + i) % ITEMS, "draw": self.jitter()}


class ShufflesGlobally:
    def __init__(self):
        self.items = list(range(ITEMS))

    def __iter__(self):
        random.shuffle(self.items)
        for start in range(0, ITEMS, 9):
            for i in share(np.random.permutation(self.items[start : start + 9])):
                yield {"i": i, "draw": random.sample(range(1 << 50), 1)[0] + 0.0}


class SortsByDraws:
    def __iter__(self):
        for place, i in enumerate(share(sorted(range(ITEMS), key=lambda _: random.random()))):
            yield {"i": i, "draw": random.random() + (0 if place else i)}


class Whole(Holding):
    """It shuffles with every kind of generator, and does not split itself."""

    def __len__(self):
        return ITEMS

    def __iter__(self):
        for rng in self.rng, random, np.random, random.Random(), np.random.default_rng():
            rng.shuffle(self.items)
        for i in self.items:
            yield {"i": i, "draw": self.rng.random() + self.jitter()}


KINDS = [Augments, ShufflesFirst, ShufflesInPlace, ShufflesEachShard, ShufflesLazily, Buffers, Rotates]
KINDS += [ShufflesGlobally, SortsByDraws, Whole]


def check_epochs(loaders):
    """Two epochs. Rank 0 begins another first, and the ranks' steps interleave."""
    loaders[0].set_epoch(7)
    next(iter(loaders[0]))
    orders, drawn = [], []
    for epoch in range(2):
        for loader in loaders:
            loader.set_epoch(epoch)
        batches = [batch for step in itertools.zip_longest(*loaders) for batch in step if batch]
        orders.append(column(batches, "i"))
        drawn += column(batches, "draw")
        assert sorted(orders[-1]) == list(range(ITEMS))
    assert len(set(drawn)) == 2 * ITEMS
    return orders


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    from tests.support.servers import ServerProcess

    config = tmp_path_factory.mktemp("sharing") / "config.toml"
    tables = [f'[datasets.{k.__name__}]\niterable = "{__name__}:{k.__name__}"\nworkers = 2\n' for k in KINDS]
    config.write_text("".join(tables) + "sharded = false\n")
    path = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    with ServerProcess("--config", config, env={"PYTHONPATH": path}) as process:
        yield process.address


@pytest.mark.parametrize("kind", KINDS)
def test_each_item_comes_once_with_draws_of_its_own(kind, registered):
    loaders = [Loader(kind.__name__, 2, rank=rank, world_size=2, server=registered) for rank in range(2)]
    with loaders[0], loaders[1]:
        first, second = check_epochs(loaders)
    assert (first == second) == (kind is Augments)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ShufflesInPlace, ShufflesGlobally, Whole])
def test_the_same_holds_where_each_rank_has_its_own_workers(kind):
    data = Dataset.from_iterable(kind(), workers=2, sharded=False if kind is Whole else None)
    with Loader(data, 2, rank=0, world_size=2) as first, Loader(data, 2, rank=1, world_size=2) as second:
        check_epochs([first, second])


def test_a_global_generator_that_the_iterable_seeds_keeps_its_order():
    def rows():
        random.seed(5)
        yield from share(random.sample(range(ITEMS), ITEMS))

    with Loader(Dataset.from_iterable(Generated(rows), workers=2), 8) as loader:
        assert column(loader, "data") == random.Random(5).sample(range(ITEMS), ITEMS)


@pytest.mark.slow
def test_torchs_global_shuffle_is_alike_in_the_workers():
    def rows():
        import torch

        info = torch.utils.data.get_worker_info()
        yield from torch.randperm(ITEMS)[info.id :: info.num_workers].tolist()

    with Loader(Dataset.from_iterable(Generated(rows), workers=2, sharded=True), 8) as loader:
        assert sorted(column(loader, "data")) == list(range(ITEMS))


def test_taking_turns_keeps_the_order_and_the_length():
    with Loader(
        Dataset.from_iterable(range(14), workers=2, sharded=False), 2, rank=1, world_size=3
    ) as loader:
        batches = list(loader)
        assert len(loader) == len(batches) == 3
    assert column(batches, "data") == [1, 4, 7, 10, 13]


def by_epoch():
    yield worker_info().epoch


def by_worker():
    yield worker_info().id


@pytest.mark.parametrize(
    ("source", "workers", "world_size", "among"),
    [
        (range(12), 2, 1, "2 workers"),
        (range(12), 1, 2, "2 ranks"),
        pytest.param(Generated(by_epoch), 2, 1, "2 workers", marks=pytest.mark.slow),
        (Generated(by_worker), 1, 2, "2 ranks"),
    ],
)
def test_one_that_does_not_ask_who_it_is_is_refused(source, workers, world_size, among):
    loader = Loader(Dataset.from_iterable(source, workers=workers), 2, rank=0, world_size=world_size)
    with loader, pytest.raises(DataError, match=f"{among}.*{BOTH}"):
        next(iter(loader))


def test_one_that_is_said_to_split_itself_keeps_the_seeds_that_tell_its_workers_apart():
    class Samples:
        def __iter__(self):
            for _ in range(4):
                yield self.rng.permutation(1000)[:5]

    def init(worker_id):
        worker_info().dataset.rng = np.random.default_rng(worker_id)

    with Loader(Dataset.from_iterable(Samples(), workers=2, worker_init=init, sharded=True), 8) as loader:
        assert len(set(map(tuple, column(loader, "data")))) == 8


@pytest.mark.slow
def test_torchs_worker_info_splits_among_workers_but_not_among_ranks():
    def rows():
        from torch.utils.data import get_worker_info

        info = get_worker_info()
        yield from range(info.id, 12, info.num_workers)

    def read(sharded, **ranks):
        with Loader(Dataset.from_iterable(Generated(rows), workers=2, sharded=sharded), 4, **ranks) as loader:
            return column(loader, "data")

    assert read(None) == list(range(12))
    assert read(False, rank=1, world_size=2) == list(range(1, 12, 2))
    with pytest.raises(DataError, match=f"its 2 ranks, .*{BOTH}"):
        read(None, rank=1, world_size=2)


def test_only_an_iterable_has_the_config_key(tmp_path):
    (tmp_path / "config.toml").write_text('[datasets.a]\nindexable = "a:B"\nsharded = true')
    with pytest.raises(ValueError, match="sharded does not apply"):
        load(str(tmp_path / "config.toml"), {}, [])
