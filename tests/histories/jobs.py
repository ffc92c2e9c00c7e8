"""A training job of several ranks, each of whose steps is checked as it is taken."""

import itertools

import numpy as np

from batchwire import Loader, Mix, Server, Shuffle
from tests.histories.folders import Folder

GLOBAL_BATCH = 12
WORLD_SIZES = (1, 2, 3, 4)


class Job:
    """Keeps its own count of where it should be, and expects there what an undisturbed run gives.

    That run is one rank with the whole global batch, on a server and files that no event touches. It
    never resumes: it reads each epoch from the start.
    """

    def __init__(self, number, kind, dice, root, bucket, *, remote, named, mixed):
        self.name, self.remote, self.mixed, self._dice = f"job{number}", remote, mixed, dice
        self.grown = False
        self.folders = [
            Folder(
                f"{self.name}-{n}", kind, root, bucket if remote else None, first_id=n * 10_000, named=named
            )
            for n in range(2 if mixed else 1)
        ]
        shuffles = [False, Shuffle(block_rows=8, window_rows=64), Shuffle(block_rows=5, window_rows=40)]
        self._weighted, self._has_names = kind.balance and not mixed, mixed and dice.choice([False, True])
        if self._weighted:
            shuffles = [Shuffle(block_rows=8, window_rows=64, balance=kind.balance)]
        elif not remote:  # S3 has other defaults
            shuffles.append(True)
        self.options = {
            "seed": number,
            "shuffle": dice.choice(shuffles),
            "lanes": dice.choice([None, None, 4]),
            **dice.choice([{}, {}, {"drop_last": True}, {"pad_last": True}]),
        }
        self._repeats = dice.choice([False, True])
        self.epoch = self.step = 0
        """Of the next batch. `step` may be the length of the epoch."""
        self.loaders, self._iterators, self._held, self._epochs = [], [], [], {}
        self._lanes = self.options["lanes"]
        traits = ["on S3" if remote else "on disk", *["named"] * named, *["mixed"] * mixed]
        traits += ["by name"] * self._has_names
        self.description = f"{type(kind).__name__}, {', '.join(traits)}, {self.options}"

    def begin(self, addresses, calm_address):
        self._addresses, self._calm_address = addresses, calm_address
        for folder in self.folders:
            folder.create([self._dice.randrange(30, 70) for _ in range(3)])
        if not self.mixed and 0 < len(self.folders[0].rows) % GLOBAL_BATCH < max(WORLD_SIZES):
            # Several ranks would share out the last two steps, which the undisturbed run's one does not.
            self.options["pad_last"] = not self.options.get("drop_last")
        self.adopt(self.ranks(self._dice.choice(WORLD_SIZES[1:])))

    def ranks(self, world_size, *, global_batch=GLOBAL_BATCH, addresses=None, **changes):
        """New loaders of its data, each with a transport and a prefetch of its own."""
        return [
            Loader(
                self._joined([folder.dataset() for folder in self.folders]),
                self.folders[0].kind.batching or global_batch // world_size,
                rank=rank,
                world_size=world_size,
                prefetch=self._dice.choice([1, 2, 4]),
                server=self._on_any_transport(addresses or self._addresses),
                **(self.options | changes),
            )
            for rank in range(world_size)
        ]

    def adopt(self, loaders):
        """Goes on with these loaders in place of its own."""
        self.close()
        self.loaders = loaders
        self._iterators = [self._loop(loader) for loader in loaders]

    def leave_loop(self):
        """A `break`, after which the next loop is the next epoch."""
        if self.step == 1:  # which would be a peek
            self.take(1)
        self._iterators = [self._loop(loader) for loader in self.loaders]
        self.epoch, self.step = self.epoch + 1, 0

    def grow(self):
        self._dice.choice(self.folders).grow(self._dice)
        self.grown = True

    def take(self, steps):
        for _ in range(steps):
            if self.step and not self.rest_of_epoch():
                self.epoch, self.step = self.epoch + 1, 0
            if self.step == 0 and not self.options["lanes"] and not (self.mixed and self._lanes):
                self._lanes = len(self.loaders)  # a mix keeps its first lanes for good
            batches = [next(iterator) for iterator in self._iterators]
            for batch in batches:
                assert (batch.epoch, batch.step) == (self.epoch, self.step), f"{self.name} lost its place"
            self._compare(batches, self.rest_of_epoch()[0])
            if self.step % 5 == 0:
                self._held.append((batches, self.rest_of_epoch()[0]))
            self.step += 1

    def rest_of_epoch(self):
        """The undisturbed run's batches, from where this job stands."""
        key = self.epoch, self._lanes
        if key not in self._epochs:
            self._epochs[key] = self._undisturbed_epoch()
        return self._epochs[key][self.step :]

    def state(self):
        first, *others = (loader.state_dict() for loader in self.loaders)
        assert all(other == first for other in others), f"the ranks of {self.name} saved different states"
        return first

    def check_values(self, batch):
        """Against what was written."""
        valid = batch.valid
        places = zip(batch.source[valid], batch.index[valid], strict=True)
        if rows := [self.folders[source].rows[index] for source, index in places]:
            self.folders[0].kind.check({name: column[valid] for name, column in batch.items()}, rows)

    def close(self):
        """Batches that were kept must have outlived whatever happened since."""
        for loader in self.loaders:
            loader.close()
        for batches, expected in self._held:
            self._compare(batches, expected)

    def _on_any_transport(self, addresses):
        draw = self._dice.random()
        return Server(addresses, shared_memory=draw < 1 / 3, direct=draw < 2 / 3)

    def _joined(self, datasets):
        if not self.mixed:
            return datasets[0]
        pairs = list(zip(datasets, (0.7, 0.3), strict=True))
        return Mix(dict(zip("ba", pairs, strict=True)) if self._has_names else pairs, rows=130)

    def _loop(self, loader):
        if self._repeats:
            yield from loader.repeat()
        while True:
            yield from loader

    def _undisturbed_epoch(self):
        data = self._joined([folder.calm_dataset() for folder in self.folders])
        options = self.options | {"lanes": self._lanes, "rank": 0, "world_size": 1}
        with Loader(
            data, self.folders[0].kind.batching or GLOBAL_BATCH, server=self._calm_address, **options
        ) as loader:
            loader.set_epoch(self.epoch)
            batches = list(loader)
        if not (self.mixed or self._weighted):
            rows, total = _real_rows(batches)["index"].tolist(), len(self.folders[0].rows)
            dropped = total % GLOBAL_BATCH if self.options.get("drop_last") else 0
            assert len(set(rows)) == len(rows) == total - dropped, "each row must come once"
        return batches

    def _compare(self, batches, expected):
        where = f"{self.name}, epoch {expected.epoch}, step {expected.step}"
        found, wanted = _real_rows(batches), _real_rows([expected])
        assert list(found) == list(wanted), where
        for name in wanted:
            np.testing.assert_array_equal(found[name], wanted[name], f"{where}: {name}", strict=True)
        for batch in batches:
            self.check_values(batch)


class BatchingJob(Job):
    """Its ranks take the undisturbed run's batches in turn, and may split those of an epoch's last steps."""

    def __init__(self, *arguments, **traits):
        super().__init__(*arguments, **traits | {"mixed": False})
        self.options = {"seed": self.options["seed"], "shuffle": self.options["shuffle"], "lanes": 4}
        self._lanes, self._taken = 4, 0

    def begin(self, addresses, calm_address):
        self._addresses, self._calm_address = addresses, calm_address
        self.folders[0].create([self._dice.randrange(30, 70) for _ in range(3)])
        self.adopt(self.ranks(self._dice.choice(WORLD_SIZES[1:])))

    def leave_loop(self):
        super().leave_loop()
        self._taken = 0

    def take(self, steps):
        for _ in range(steps):
            if not self.rest_of_epoch():
                self.epoch, self.step, self._taken = self.epoch + 1, 0, 0
            batches = [next(iterator) for iterator in self._iterators]
            assert {(b.epoch, b.step) for b in batches} == {(self.epoch, self.step)}, (
                f"{self.name} lost its place"
            )
            rows = set(_real_rows(batches)["index"].tolist())
            wanted = list(itertools.takewhile(lambda b, rows=rows: b.index[0] in rows, self.rest_of_epoch()))
            assert sorted(_real_rows(batches)["index"]) == sorted(_real_rows(wanted)["index"]), self.name
            for batch in batches:
                self.check_values(batch)
            self.step, self._taken = self.step + 1, self._taken + len(wanted)

    def rest_of_epoch(self):
        if self.epoch not in self._epochs:
            self._epochs[self.epoch] = self._undisturbed_epoch()
        return self._epochs[self.epoch][self._taken :]


def _real_rows(batches):
    """The batches' columns, row numbers and sources, joined and without fillers."""
    parts = [{"index": batch.index, "source": batch.source, **batch} for batch in batches]
    valid = np.concatenate([batch.valid for batch in batches])
    return {name: np.concatenate([part[name] for part in parts])[valid] for name in parts[0]}
