"""A batch_sampler chooses the rows."""

import contextlib
import copy
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Dataset, Loader, StateMismatch, ops
from tests.support.numbered import checked, flat, numbered
from tests.support.states import as_version_1

BATCHES = [[5, 5, 0], [22], [7, 1], [13, 12, 11, 10], [2], [3, 4], [9]]


class Unsized:
    def __iter__(self):
        return iter(BATCHES)


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(20).reshape(5, 4))


@pytest.mark.parametrize("sampler", [BATCHES, Unsized()])
def test_uneven_batches_come_as_chosen_in_every_epoch(either_server, tmp_path, sampler):
    with Loader(
        numbered(tmp_path, [13, 10]), batch_sampler=sampler, prefetch=2, server=either_server
    ) as loader:
        assert checked(loader) == checked(loader) == BATCHES
        assert loader.epoch == 2
        if sampler is BATCHES:
            assert len(loader) == 7
        else:
            with pytest.raises(TypeError, match="batch_sampler has none"):
                len(loader)


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 3), (True, 2)])
def test_a_step_joins_several_and_a_short_last_one_is_kept_unless_dropped(server, tmp_path, drop_last, steps):
    options = {"batch_sampler": BATCHES, "batches_per_step": 3, "drop_last": drop_last, "server": server}
    with Loader(numbered(tmp_path, [23]), **options) as loader:
        assert len(loader) == steps
        assert [checked(step.parts()) for step in loader] == [
            BATCHES[3 * n : 3 * n + 3] for n in range(steps)
        ]


def test_each_batch_can_be_padded_before_a_step_joins_them(server, tmp_path):
    def pad_each(step):
        return np.stack(
            [np.pad(part["data"][:, 0], (0, 4 - part.num_rows), constant_values=-1) for part in step.parts()]
        )

    options = {"batch_sampler": BATCHES, "batches_per_step": 2, "collate_fn": pad_each, "server": server}
    with Loader(numbered(tmp_path, [23]), **options) as loader:
        assert flat(step.tolist() for step in loader) == [(batch + [-1] * 4)[:4] for batch in BATCHES]


@pytest.mark.parametrize("steps", [0, 1, 6, 7])
def test_it_resumes_by_skipping(server, tmp_path, steps):
    options = {"batch_sampler": Unsized(), "server": server}
    with Loader(numbered(tmp_path, [23]), **options) as first, Loader(tmp_path, **options) as second:
        list(itertools.islice(first, steps))
        second.load_state_dict(first.state_dict())
        assert second.epoch == (steps == 7)
        assert checked(second.repeat(2)) == BATCHES[steps:] + BATCHES


def test_set_epoch_and_repeat_tell_the_sampler(server, tmp_path):
    expected = [np.random.default_rng(epoch).permutation(20).tolist() for epoch in range(4)]
    with Loader(numbered(tmp_path, [23]), batch_sampler=ByEpoch(), server=server) as loader:
        assert flat(checked(loader.repeat(2))) == expected[0] + expected[1]
        loader.set_epoch(3)
        assert flat(checked(loader)) == expected[3]


def test_it_reads_across_row_groups_on_s3(server, tmp_path, bucket):
    pq.write_table(pa.table({"s": [f"row {n}" for n in range(23)]}), tmp_path / "a.parquet", row_group_size=4)
    with Loader(bucket.put(tmp_path / "a.parquet"), batch_sampler=BATCHES, server=server) as loader:
        assert [batch["s"].tolist() for batch in loader] == [[f"row {n}" for n in batch] for batch in BATCHES]


def test_a_repeated_row_is_augmented_differently_each_time(server, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(2000).reshape(2, 1000))
    data = Dataset(tmp_path, ops=[ops.Crop("data", (1,))])
    with Loader(data, batch_sampler=[[0] * 5] * 4, server=server) as loader:
        assert len({int(value) for batch in loader for value in batch["data"][:, 0]}) > 15


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ([23], ValueError, "row 23"),
        ([-1], ValueError, "row -1"),
        ([], ValueError, "empty"),
        ([1.0], TypeError, "integer"),
        ([True], TypeError, "integer"),
        (3, TypeError, "lists"),
    ],
)
def test_a_bad_choice_is_an_error_and_never_a_skipped_batch(server, tmp_path, batch, error, message):
    with Loader(numbered(tmp_path, [23]), batch_sampler=[*BATCHES, batch, [1]], server=server) as loader:
        batches = iter(loader)
        for _ in range(2):
            with pytest.raises(error, match=message):
                list(batches)


def test_rows_that_start_chose_are_not_used_for_another_epoch(server, tmp_path):
    expected = [np.random.default_rng(epoch).permutation(20).tolist() for epoch in range(3)]
    with Loader(numbered(tmp_path, [23]), batch_sampler=ByEpoch(), server=server) as loader:
        for epoch in range(2):
            loader.start().set_epoch(epoch)
            assert flat(checked(loader)) == expected[epoch]
        assert flat(checked(loader.start().repeat(3))) == expected[2]


def test_a_generator_is_never_silently_taken_up_again(server, tmp_path):
    with Loader(numbered(tmp_path, [23]), batch_sampler=(b for b in BATCHES), server=server) as loader:
        batches = iter(loader.start())
        assert checked([next(batches)]) == BATCHES[:1]
        state = loader.state_dict()
        assert checked(batches) == BATCHES[1:]
        with pytest.raises(RuntimeError, match="used up"):
            list(loader)
        loader.load_state_dict(state)
        with pytest.raises(RuntimeError, match="cannot start again"):
            list(loader)
    with Loader(tmp_path, batch_sampler=(b for b in BATCHES), server=server) as loader:
        loader.load_state_dict(state)
        assert checked(loader) == BATCHES[1:]


class Once:
    """An iterator of the user's own, of which nothing shows that it cannot start again."""

    def __init__(self):
        self.batches = iter(BATCHES)

    def __iter__(self):
        return self.batches


def test_any_sampler_that_is_used_up_is_an_error(server, tmp_path):
    with Loader(numbered(tmp_path, [23]), batch_sampler=Once(), server=server) as loader:
        assert checked(loader) == BATCHES
        with pytest.raises(RuntimeError, match="used up"):
            list(loader)


@pytest.mark.parametrize("joined", [1, 2])
def test_a_generator_loses_nothing_to_a_peek(server, tmp_path, joined):
    batches = [[n] for n in range(23)]
    options = {"batch_sampler": iter(batches), "batches_per_step": joined, "prefetch": 2, "server": server}
    with Loader(numbered(tmp_path, [23]), **options) as loader:
        next(iter(loader)), next(iter(loader))
        assert flat(checked(loader)) == list(range(23))


def order(epoch):
    return np.random.default_rng(epoch).permutation(20).tolist()


@pytest.fixture
def make(server, tmp_path):
    data = numbered(tmp_path, [23])
    with contextlib.ExitStack() as stack:
        yield lambda sampler, **options: stack.enter_context(
            Loader(data, batch_sampler=sampler, server=server, **options)
        )


def test_plain_loops_tell_the_sampler_its_epoch_however_they_begin_and_end(make):
    loader = make(ByEpoch())
    assert flat(checked(loader)) == order(0)
    assert flat(checked(loader.start())) == order(1)
    assert checked(itertools.islice(loader, 1)) == [order(2)[:4]]
    assert flat(checked(itertools.islice(loader, 2))) == order(2)[:8]
    assert flat(checked(itertools.islice(loader, 5))) == order(3)
    assert flat(checked(loader.start().repeat(5))) == order(4)
    loader.set_epoch(9)
    assert flat(checked(loader) + checked(loader)) == order(9) + order(10)


@pytest.mark.parametrize("steps", [0, 2, 5])
def test_a_resumed_or_pickled_loader_goes_on_in_the_samplers_epoch(make, steps):
    first, second = make(ByEpoch()), make(ByEpoch()).start()
    list(first), list(first), list(itertools.islice(first, steps))
    second.load_state_dict(first.state_dict())
    assert second.batch_sampler.epoch == second.epoch == 2 + (steps == 5)
    with copy.deepcopy(first) as of_first, copy.deepcopy(second) as of_second:
        for loader in second, of_first, of_second:
            rows = [row for _ in range(loader.epoch, 4) for row in flat(checked(loader))]
            assert rows == order(2)[4 * steps :] + order(3)


@pytest.mark.parametrize("started", [False, True])
def test_a_user_who_sets_the_samplers_epoch_is_in_charge_for_good(make, started):
    loader = make(sampler := ByEpoch())
    state = (loader.start() if started else loader).state_dict()
    sampler.set_epoch(7)
    assert flat(checked(loader)) == order(7)
    sampler.set_epoch(0)  # which is again what the loader would expect
    assert flat(checked(loader)) == order(0)
    loader.set_epoch(4)
    assert flat(checked(loader) + checked(loader)) == order(4) * 2
    loader.load_state_dict(state)
    with copy.deepcopy(loader) as other:
        assert flat(checked(loader)) == flat(checked(other)) == order(4)


@pytest.mark.parametrize("epoch", [None, "0", False])
def test_a_sampler_with_no_integer_epoch_is_told_only_when_the_user_asks(make, epoch):
    told = []
    sampler = Unsized()
    sampler.epoch, sampler.set_epoch = epoch, told.append
    loader = make(sampler)
    list(loader), loader.load_state_dict(loader.state_dict()), list(loader)
    loader.set_epoch(5)
    assert told == [5]


class Sharded:
    def __init__(self, num_replicas):
        self.num_replicas = num_replicas

    def __iter__(self):
        return iter(BATCHES[:: self.num_replicas])


def after_a_step(loader):
    next(iter(loader))
    return loader.state_dict()


def test_its_state_loads_only_on_the_same_world_size(make):
    state = after_a_step(make(BATCHES, rank=0, world_size=2))
    same = make(BATCHES, rank=1, world_size=2)
    same.load_state_dict(state)
    assert checked(same) == BATCHES[1:]
    for other in make(BATCHES), make(BATCHES, rank=1, world_size=4):
        with pytest.raises(StateMismatch, match=r"world size 2, and this is [14].*set_epoch"):
            other.load_state_dict(state)
        assert checked(other) == BATCHES
        other.load_state_dict(as_version_1(state))
        assert checked(other) == BATCHES[1:]


def test_a_sampler_that_shards_itself_is_checked_too(make):
    with pytest.raises(StateMismatch, match="num_replicas=2, and this one has 3"):
        make(Sharded(3)).load_state_dict(after_a_step(make(Sharded(2))))


@pytest.mark.parametrize(("world_size", "length", "loads"), [(1, 5, False), (2, 5, True), (2, 7, False)])
def test_a_sampler_whose_length_has_changed_is_refused_but_ranks_may_differ_by_one(
    make, world_size, length, loads
):
    state = after_a_step(make(BATCHES[:4], rank=0, world_size=world_size))
    loader = make(BATCHES[:length], rank=0, world_size=world_size)
    loader.load_state_dict(state)
    with (
        contextlib.nullcontext() if loads else pytest.raises(StateMismatch, match=f"4 batches.*has {length}")
    ):
        assert checked(loader) == BATCHES[1:length]


def test_so_is_one_that_begins_the_epoch_otherwise_on_the_rank_that_saved(make):
    state = after_a_step(make(BATCHES, rank=0, world_size=2))
    same, other = (make(BATCHES[::-1], rank=rank, world_size=2) for rank in (0, 1))
    for loader in same, other:
        loader.load_state_dict(state)
    with pytest.raises(StateMismatch, match="begins with another batch"):
        list(same)
    assert checked(other) == BATCHES[::-1][1:]
    same.set_epoch(1)
    assert checked(same) == BATCHES[::-1]


def test_so_is_one_with_no_length_that_ends_before_the_state(make):
    first, shorter = make(Sharded(1)), make(iter(BATCHES[:3]))
    list(first.steps(6))
    shorter.load_state_dict(first.state_dict())
    with pytest.raises(StateMismatch, match=r"after 6 batches.*only 3"):
        list(shorter)


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_state_loaded_before_the_ranks_join_is_checked_when_they_have(make, monkeypatch, world_size):
    state, loader = after_a_step(make(Sharded(2), rank=0, world_size=2)), make(Sharded(2))
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    if world_size == 2:
        assert checked(loader) == BATCHES[2::2]
    else:
        with pytest.raises(StateMismatch, match="world size 2, and this is 3"):
            next(iter(loader))


def test_a_resume_in_another_epoch_of_the_sampler_is_refused(server, tmp_path):
    """A short loop uses up epoch 0, and a set_epoch(0) after it cannot be told from the loader's own."""
    folder, sampler = numbered(tmp_path, [20]), ByEpoch()
    with Loader(folder, batch_sampler=sampler, server=server) as loader:
        list(itertools.islice(loader, 2))
        sampler.set_epoch(0)
        seen = checked(itertools.islice(loader, 2))
        state = loader.state_dict()
    sampler = ByEpoch()
    with Loader(folder, batch_sampler=sampler, server=server) as loader:
        loader.load_state_dict(state)
        sampler.set_epoch(0)
        with pytest.raises(StateMismatch, match=r"set_epoch\(1\)"):
            next(iter(loader))
        sampler.set_epoch(1)
        assert sorted(flat(seen + checked(loader))) == list(range(20))


@pytest.mark.parametrize("through", ["state", "copy"])
def test_a_sampler_in_an_epoch_of_its_own_resumes_in_that_one(server, tmp_path, through):
    folder, sampler = numbered(tmp_path, [20]), ByEpoch()
    sampler.set_epoch(7)
    with Loader(folder, batch_sampler=sampler, server=server) as loader:
        seen = checked(itertools.islice(loader, 2))
        state, resumed = loader.state_dict(), copy.deepcopy(loader)
    if through == "state":
        resumed = Loader(folder, batch_sampler=(sampler := ByEpoch()), server=server)
        resumed.load_state_dict(state)
        with pytest.raises(StateMismatch, match="epoch 7"):
            next(iter(resumed))
        sampler.set_epoch(7)
    with resumed:
        assert resumed.state_dict()["sampler_epoch"] == 7
        assert sorted(flat(seen + checked(resumed))) == list(range(20))


class Afresh:
    """As RandomSampler is: each iteration has another order. With `fails_at`, the first one raises there."""

    def __init__(self, fails_at=None):
        self.rng, self.fails_at = np.random.default_rng(0), fails_at

    def __iter__(self):
        for number, batch in enumerate(self.rng.permutation(60).reshape(30, 2)):
            if number == self.fails_at:
                self.fails_at = None
                raise OSError("once")
            yield batch


def test_steps_after_a_break_go_on_with_the_same_iteration(server, tmp_path):
    with Loader(numbered(tmp_path, [60]), batch_sampler=Afresh(), server=server) as loader:
        before = checked(itertools.islice(loader, 10))
        next(iter(loader))
        assert sorted(flat(before + checked(loader.steps(20)))) == list(range(60))


def test_a_loop_goes_on_with_the_same_iteration_after_an_error(server, tmp_path):
    calls = itertools.count()

    def collate(batch):
        if next(calls) == 10:
            raise OSError("once")
        return batch

    with Loader(
        numbered(tmp_path, [60]), batch_sampler=Afresh(), collate_fn=collate, server=server
    ) as loader:
        batches = iter(loader)
        before = checked(itertools.islice(batches, 10))
        with pytest.raises(OSError, match="once"):
            next(batches)
        assert sorted(flat(before + checked(batches))) == list(range(60))


def test_a_sampler_that_raised_and_would_start_in_another_order_is_refused(server, tmp_path):
    with Loader(numbered(tmp_path, [60]), batch_sampler=Afresh(fails_at=20), server=server) as loader:
        batches = iter(loader)
        with pytest.raises(OSError, match="once"):
            list(batches)
        with pytest.raises(StateMismatch, match="another order"):
            next(batches)
        assert sorted(flat(checked(loader))) == list(range(60))


def test_steps_within_an_epoch_keep_the_users_sampler_epoch(server, tmp_path):
    with Loader(numbered(tmp_path, [20]), batch_sampler=(sampler := ByEpoch()), server=server) as loader:
        sampler.set_epoch(7)
        found = checked(itertools.islice(loader, 2)) + checked(loader.steps(3))
        assert sampler.epoch == 7 and found == np.array(list(sampler)).tolist()


def test_a_peek_into_the_next_epoch_leaves_this_ones_sampler_epoch(server, tmp_path):
    class Sized(ByEpoch):
        def __len__(self):
            return 5

    with Loader(numbered(tmp_path, [20]), batch_sampler=Sized(), server=server) as loader:
        before = checked(itertools.islice(loader, 2))
        next(iter(loader))
        loader.skip(1)
        expected = np.array(list(ByEpoch())).tolist()
        assert before + checked(loader) == expected[:2] + expected[3:]
