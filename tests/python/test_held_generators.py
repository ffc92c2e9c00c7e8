"""Generators that a source or a Map holds draw by seed, epoch and row, whichever worker has the row."""

import collections
import functools
import os
import random
import threading
import time

import numpy as np
import pytest

from batchwire import Dataset, Loader, ops, worker_info
from tests.python.sources import Rows, column, draws
from tests.support.internals import Search

MODULE_RNG = np.random.default_rng(0)
LATE = {}


def from_module():
    return MODULE_RNG.random()


def from_default(rng=random.Random(0)):  # noqa: B008
    return rng.random()


@functools.cache
def cached():
    return np.random.default_rng(0)


class Slotted:
    __slots__ = ("rng", "unset")


class Holder:
    """Holds a generator in every kind of place. All begin in the same state."""

    of_class = random.Random(0)

    def __init__(self, rows=48):
        new = functools.partial(np.random.default_rng, 0)
        self.rows, self.new, self.twin = rows, new(), new()
        self.legacy, self.python = np.random.RandomState(0), random.Random(0)
        self.others = [np.random.Generator(kind(0)) for kind in (np.random.Philox, np.random.MT19937)]
        self.wrapping = np.random.RandomState(np.random.PCG64(0))
        self.slotted = Slotted()
        self.slotted.rng = new()
        self.nested = {"a": [(collections.deque([new()]),)]}
        self.long = [*range(5000), new()]
        inner = new()
        self.closure, self.method = lambda: inner.random(), new().random
        self.partial = functools.partial(lambda rng: rng.random(), rng=new())
        self.lazy = self.rare = self.local = None

    def __len__(self):
        return self.rows

    def __getitem__(self, i):
        if self.lazy is None:
            self.lazy, self.local = np.random.default_rng(), threading.local()
            self.local.rng, LATE["rng"] = random.Random(0), np.random.default_rng(os.getpid())
            self.order = self.new.permutation(self.rows)
        if i % 24 == 23:
            self.rare = self.rare or random.Random(0)
        held = self.new, self.twin, self.python, self.slotted.rng, self.nested["a"][0][0][0], self.long[-1]
        held += self.of_class, self.lazy, self.local.rng, cached(), LATE["rng"], *self.others
        found = [rng.random() for rng in held]
        found += [self.legacy.normal(), self.wrapping.normal(), self.python.gauss()]
        found += [self.closure(), self.method(), self.partial(), from_module(), from_default()]
        found += [self.new.spawn(1)[0].random(), (self.rare if i % 24 == 23 else random).random()]
        return {"i": i, "item": self.order[i], "draws": np.array(found)}

    def __call__(self, row, rng):
        return self[int(row["data"])]


def by_row(loader, name="draws"):
    batches = list(loader)
    return np.array(column(batches, name))[np.argsort(column(batches, "i"))]


def test_an_indexables_draws_depend_only_on_the_seed_the_epoch_and_the_row():
    def read(workers, batch_size, **options):
        data = Dataset.from_indexable(Holder(), workers=workers)
        with Loader(data, batch_size, seed=3, **options) as loader:
            return np.stack([by_row(loader), by_row(loader)]), by_row(loader, "item")

    (alone, _), (several, items) = read(1, 48), read(3, 4, shuffle=True)
    assert np.array_equal(alone, several)
    assert len(np.unique(alone)) == alone.size
    assert items.tolist() == np.random.default_rng(0).permutation(48).tolist(), "its set-up is its own"


def test_a_maps_draws_are_the_same_embedded_and_in_a_finisher(server, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(48))

    def read(workers, **options):
        data = Dataset(tmp_path / "a.npy", ops=[ops.Map(Holder(), workers=workers)])
        with Loader(data, 6, **options) as loader:
            return by_row(loader)

    embedded = read(1)
    assert np.array_equal(embedded, read(2, server=server))
    assert len(np.unique(embedded)) == embedded.size


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, columns, rng):
        return {"i": columns["data"], "draws": self.rng.random(len(columns["data"]))}


def test_a_batched_map_draws_alike_registered_and_as_a_callable(serve, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40))
    (tmp_path / "config.toml").write_text(f'[maps.noise]\nfunction = "{__name__}:Noise"\nworkers = 2')
    path = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    address = serve("--config", tmp_path / "config.toml", env={"PYTHONPATH": path}).address
    found = []
    for op in ops.Map("noise", batched=True), ops.Map(Noise(), batched=True, workers=1):
        with Loader(Dataset(tmp_path / "a.npy", ops=[op]), 4, server=address) as loader:
            found.append(by_row(loader).tolist())
    assert found[0] == found[1] and len(set(found[0])) == 40


def test_holding_a_generator_changes_no_global_draw_and_code_that_seeds_its_own_is_obeyed():
    class Reseeding:
        def __len__(self):
            return 20

        def __getitem__(self, i):
            self.rng = np.random.default_rng(i)
            return {**draws(i), "own": self.rng.random()}

    with Loader(Dataset.from_indexable(Reseeding(), workers=1), 4) as loader:
        holding = list(loader)
    with Loader(Dataset.from_indexable(Rows(20, draws), workers=1), 4) as loader:
        plain = list(loader)
    assert all(column(holding, name) == column(plain, name) for name in ("python", "numpy"))
    assert column(holding, "own") == [np.random.default_rng(i).random() for i in range(20)]


def test_a_source_that_holds_none_is_asked_for_each_row_once():
    class Counting:
        def __init__(self):
            self.calls = []

        def __len__(self):
            return 12

        def __getitem__(self, i):
            self.calls.append([worker_info().epoch, i])
            return self.calls.count(self.calls[-1])

    with Loader(Dataset.from_indexable(Counting(), workers=1), 4) as loader:
        assert column(loader, "data") == [2] + [1] * 11  # row 0 is also read on opening


def test_the_search_goes_as_far_into_a_long_list_as_it_finds_generators_and_runs_no_code():
    class Touchy:
        def __getattr__(self, name):
            raise AssertionError(name)

        @property
        def costly(self):
            time.sleep(1000)

    barren = [{"path": str(n), "more": [n]} for n in range(100_000)]
    barren[-1]["more"].append(random.Random())
    fruitful = [{"rng": random.Random()} for _ in range(3000)]
    cycle = [Touchy(), random.SystemRandom(), random.random, np.random.rand, barren, fruitful]
    cycle.append(cycle)
    held = Search(cycle).held
    assert [each.generator for each in held] == [item["rng"] for item in fruitful]
    assert len({each.path for each in held}) == 3000


@pytest.mark.slow
def test_torchs_generators_are_seeded_too():
    import torch

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(0)

        def forward(self, i):
            own = torch.rand(1, generator=self.generator, dtype=torch.float64)
            return {"i": i, "draws": torch.cat([own, torch.rand(1, dtype=torch.float64)])}

    class Stream:
        module = Module()

        def __iter__(self):
            info = worker_info()
            return map(self.module, range(info.id, 32, info.num_workers))

    found = []
    indexables = [Dataset.from_indexable(Rows(32, Module()), workers=workers) for workers in (1, 2)]
    for data in *indexables, Dataset.from_iterable(Stream(), workers=2):
        with Loader(data, 4) as loader:
            found.append(by_row(loader))
    assert np.array_equal(found[0], found[1]) and all(len(np.unique(each)) == 64 for each in found)
