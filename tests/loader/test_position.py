"""How iterators, set_epoch and repeat move a loader."""

import copy
import itertools
import random

import pytest

from batchwire import Loader
from tests.support.numbered import checked, flat, numbered


@pytest.fixture
def make(server, tmp_path):
    data, made = numbered(tmp_path, [13, 10]), []

    def make(**options):
        made.append(Loader(data, 5, shuffle=True, server=server, **options))
        return made[-1]

    yield make
    for loader in made:
        loader.close()


@pytest.fixture
def epochs(make):
    loader = make()
    return [checked(loader) for _ in range(4)]


def test_iter_len_and_start_move_nothing(make, epochs):
    loader = make()
    unused = iter(loader)
    assert (len(loader), loader.start().epoch) == (5, 0)
    iter(loader)
    assert checked(loader) == epochs[0]
    assert checked(unused) == epochs[1]


def test_batches_know_their_epoch_and_step(make):
    loader = make()
    seen = [(batch.epoch, batch.step, loader.epoch, batch.num_rows) for batch in loader.repeat(2)]
    assert seen == [(e, step, e, 5 if step < 4 else 3) for e in range(2) for step in range(5)]
    assert loader.epoch == 2


@pytest.mark.parametrize("steps", [2, 3, 5])
def test_after_a_break_the_next_loop_is_the_whole_next_epoch(make, epochs, steps):
    loader = make()
    assert checked(itertools.islice(loader, steps)) == epochs[0][:steps]
    assert loader.epoch == 0
    assert checked(loader) == epochs[1]
    assert checked(loader) == epochs[2]


def test_start_in_the_middle_of_an_epoch_disturbs_nothing(make, epochs):
    loader = make()
    batches = iter(loader)
    first = next(batches)
    loader.start()
    assert checked([first, *batches]) == epochs[0]


@pytest.mark.parametrize("how", ["iterator", "set_epoch", "load_state_dict"])
def test_a_superseded_iterator_raises(make, how):
    loader = make()
    old = iter(loader)
    next(old), next(old)
    if how == "iterator":
        assert next(iter(loader)).epoch == 1
    else:
        getattr(loader, how)(1 if how == "set_epoch" else loader.state_dict())
    with pytest.raises(RuntimeError, match="superseded"):
        next(old)


def test_an_exhausted_iterator_stays_exhausted(make):
    loader = make()
    batches = iter(loader)
    assert len(list(batches)) == 5
    assert (list(batches), loader.epoch) == ([], 1)


def test_set_epoch_picks_any_epoch_any_number_of_times(make, epochs):
    loader = make()
    for epoch in 2, 2, 0, 3, 1:
        loader.sampler.set_epoch(epoch)
        assert loader.epoch == epoch
        assert checked(itertools.islice(loader, 2)) == epochs[epoch][:2]
        loader.set_epoch(epoch)
        assert checked(loader) == epochs[epoch]


def test_repeat_runs_to_the_start_of_an_epoch_or_for_ever(make, epochs):
    loader = make()
    assert checked(loader.repeat(until=0)) == []
    assert checked(loader.repeat(until=2)) == flat(epochs[:2])
    assert (loader.epoch, len(loader)) == (2, 5)
    assert checked(itertools.islice(loader.repeat(), 10)) == flat(epochs[2:])


def test_repeating_an_epoch_of_no_steps_for_ever_is_an_error_and_not_a_hang(make):
    loader = make(drop_last=True, rank=0, world_size=9)
    assert list(loader) == list(loader.repeat(3)) == []
    with pytest.raises(ValueError, match="no steps"):
        next(loader.repeat())


def test_a_closed_loader_keeps_its_state_and_stats_but_gives_no_more(make):
    loader = make()
    batches = iter(loader)
    next(batches)
    loader.close()
    assert (loader.state_dict()["position"], loader.stats()["rows"]) == (5, 5)
    for iterator in batches, iter(loader):
        with pytest.raises(RuntimeError, match="closed"):
            next(iterator)


def test_stats_count_what_was_handed_over(either_server, transport, tmp_path):
    with Loader(numbered(tmp_path, [23]), 5, pad_last=True, server=either_server) as loader:
        assert loader.stats()["rows"] == 0
        list(loader)
        stats = loader.stats()
    assert (stats["transport"], stats["rows"], stats["steps"], stats["fillers"]) == (transport, 23, 5, 2)
    assert stats["wait_s"] > 0


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
@pytest.mark.parametrize("at", [0, 2, 4])
def test_a_batch_whose_collate_fn_fails_is_not_counted_and_comes_again(make, epochs, at, raised, seen):
    faults = [raised]

    def collate(batch):
        if batch.step == at and faults:
            raise faults.pop()
        return batch

    loader = make(collate_fn=collate)
    batches = iter(loader)
    before = list(itertools.islice(batches, at))
    with pytest.raises(seen):
        next(batches)
    assert (loader.state_dict()["position"], loader.stats()["rows"]) == (5 * at, 5 * at)
    assert checked([*before, *batches]) == epochs[0]


def peek(loader):
    return checked([next(iter(loader))])


def test_a_peek_moves_nothing_though_the_state_counts_it_until_the_next_loop(make, epochs):
    loader = make()
    assert peek(loader) == peek(loader) == epochs[0][:1]
    assert loader.state_dict()["position"] == 5
    with copy.deepcopy(loader.start()) as other:
        assert checked(loader) == checked(other) == epochs[0]


def test_a_peek_on_one_rank_loses_no_row(make):
    loaders = [make(rank=rank, world_size=2) for rank in range(2)]
    peek(loaders[0])
    assert sorted(flat(flat(map(checked, loaders)))) == list(range(23))


def test_a_hundred_peeks_in_a_row_are_an_error_that_names_repeat(make, epochs):
    loader = make()
    for _ in range(99):
        assert peek(loader) == epochs[0][:1]
    with pytest.raises(RuntimeError, match=r"repeat\(\)"):
        peek(loader)
    assert checked(loader) == epochs[0]
    for epoch in range(101):  # as Lightning does with limit_val_batches=1
        loader.set_epoch(epoch % 2)
        assert peek(loader) == epochs[epoch % 2][:1]


def test_an_epoch_of_one_step_that_is_read_to_its_end_is_no_peek(make):
    loader = make(batches_per_step=5)
    assert [next(iter(loader)).epoch for _ in range(2)] == [0, 0]
    assert [batch.epoch for _ in range(2) for batch in loader] == [0, 1]


class Rules:
    """The table in the manual's "Position", for epochs of five steps, as plainly as it can be put."""

    def __init__(self):
        self.epoch, self.step, self.begun, self.loaded = 0, 0, False, None

    def read(self, count, *, goes_on=False, repeats=False):
        """The places of the steps that a loop gives, if it is asked `count` times."""
        before, places = dict(vars(self)), []
        if self.begun and not goes_on:
            self.epoch, self.step = self.epoch + 1, 0
        self.begun, self.loaded = True, None
        while len(places) < count:
            if self.step == 5:
                self.epoch, self.step = self.epoch + 1, 0
                if not repeats:
                    self.begun = False
                    return places
            places.append((self.epoch, self.step))
            self.step += 1
        if count == 1 and not goes_on:
            vars(self).update(before)
        return places

    def set_epoch(self, epoch):
        self.epoch, self.step = self.loaded if self.loaded and self.loaded[0] == epoch else (epoch, 0)
        self.begun = False

    def load(self, epoch, step):
        self.loaded, self.begun = (epoch, step), False
        self.epoch, self.step = (epoch + 1, 0) if step == 5 else (epoch, step)


@pytest.mark.parametrize("seed", range(12))
def test_any_run_of_events_follows_the_rules(make, seed):
    chance, loader, rules, other = random.Random(seed), make(), Rules(), make()
    states = {(batch.epoch, batch.step + 1): other.state_dict() for batch in other.repeat(2)}
    for _ in range(25):
        event, count = (
            chance.choice(["loop", "loop", "repeat", "steps", "set_epoch", "load", "start"]),
            chance.choice([1, 1, 2, 6]),
        )
        if event == "set_epoch":
            loader.set_epoch(count % 2), rules.set_epoch(count % 2)
        elif event == "load":
            place = chance.choice(list(states))
            loader.load_state_dict(states[place]), rules.load(*place)
        elif event == "start":
            loader.start()
        else:
            batches = {"loop": loader, "repeat": loader.repeat(), "steps": loader.steps(count)}[event]
            found = [(batch.epoch, batch.step) for batch in itertools.islice(batches, count)]
            assert found == rules.read(count, goes_on=event == "steps", repeats=event != "loop")
