"""A resumed run sees exactly the rows that it would have seen."""

import copy
import itertools
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import Dataset, Loader, Mix, Pack, Shuffle, StateMismatch
from tests.support.numbered import checked, flat, global_batches, numbered, ranks

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

WINDOWS = Shuffle(block_rows=3, window_rows=24)

RESUME = """
import json, sys
from batchwire import Loader, Shuffle
shuffle = Shuffle(block_rows=3, window_rows=24)
for line in sys.stdin:
    with Loader(sys.argv[1], 8, shuffle=shuffle, seed=5, server=sys.argv[2]) as loader:
        loader.load_state_dict(json.loads(line))
        print(json.dumps([b["data"][:, 0].tolist() for _ in range(loader.epoch, 3) for b in loader]))
"""


def test_a_new_process_resumes_from_every_step_through_two_further_epochs(serve, server, tmp_path):
    data = numbered(tmp_path, [40, 0, 35])
    with Loader(data, 8, shuffle=WINDOWS, seed=5, server=server) as loader:
        states, batches = [json.dumps(loader.state_dict())], []
        for batch in loader.repeat(3):
            batches.append(batch.index.tolist())
            states.append(json.dumps(loader.state_dict()))
    states = states[:12]
    assert max(map(len, states)) < 1000
    command = [sys.executable, "-c", RESUME, data, serve().address]
    lines = subprocess.run(
        command, input="\n".join(states), capture_output=True, text=True, check=True
    ).stdout
    assert list(map(json.loads, lines.splitlines())) == [batches[step:] for step in range(12)]


def saved_on_four_ranks(data, steps, **options):
    with ranks(data, 3, 4, **options) as loaders:
        before = global_batches([checked(itertools.islice(loader, steps)) for loader in loaders])
        states = [loader.state_dict() for loader in loaders]
    assert all(state == states[0] for state in states)
    return before, states[0]


def resumed(data, state, batch_size, world_size, **options):
    with ranks(data, batch_size, world_size, **options) as loaders:
        for loader in loaders:
            loader.load_state_dict(state)
        return global_batches([checked(loader.repeat(state["epoch"] + 1)) for loader in loaders])


@pytest.mark.parametrize("shuffle", [False, True, WINDOWS])
@pytest.mark.parametrize("steps", [0, 5, 17])
def test_the_same_global_batch_gives_the_same_global_batches_on_any_world_size(
    server, tmp_path, shuffle, steps
):
    data, options = numbered(tmp_path, [100, 111]), {"shuffle": shuffle, "server": server}
    whole, _ = saved_on_four_ranks(data, None, **options)
    _, state = saved_on_four_ranks(data, steps, **options)
    for world_size in 2, 3, 6:
        assert resumed(data, state, 12 // world_size, world_size, **options) == whole[steps:]


@settings(max_examples=30)
@given(
    shuffle=st.sampled_from([False, True, WINDOWS]),
    legs=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(0, 6)), min_size=2, max_size=4),
)
def test_each_row_comes_once_through_any_series_of_resizes(server, tmp_path_factory, shuffle, legs):
    data, rows, state = numbered(tmp_path_factory.mktemp("rows"), [50, 61]), [], None
    for number, (batch_size, world_size, steps) in enumerate(legs, 1):
        with ranks(data, batch_size, world_size, shuffle=shuffle, server=server) as loaders:
            for loader in loaders if state else ():
                loader.load_state_dict(state)
            parts = [
                itertools.islice(loader.repeat(1), steps if number < len(legs) else None)
                for loader in loaders
            ]
            rows += flat(global_batches(list(map(checked, parts))))
            state = loaders[0].state_dict()
    assert sorted(rows) == list(range(111))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_state_from_the_last_batch_resumes_at_the_next_epoch_unless_that_epoch_is_pinned(
    server, tmp_path, drop_last
):
    options = {"shuffle": True, "drop_last": drop_last, "server": server}
    with Loader(numbered(tmp_path, [23]), 5, **options) as first, Loader(tmp_path, 5, **options) as second:
        list(itertools.islice(first, len(first)))
        state, following = first.state_dict(), checked(first)
        second.load_state_dict(state)
        assert second.epoch == 1
        assert checked(second) == following
        second.load_state_dict(state)
        second.set_epoch(0)
        assert checked(second) == []
        assert checked(second) == following


def test_set_epoch_keeps_a_loaded_position_only_in_its_own_epoch(server, tmp_path):
    with Loader(numbered(tmp_path, [23]), 5, shuffle=True, server=server) as loader:
        epochs = [checked(loader), checked(itertools.islice(loader, 2))]
        state = loader.state_dict()
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        loader.set_epoch(1)
        rest = checked(loader)
        assert sorted(flat(epochs[1] + rest)) == list(range(23))
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert checked(loader) == epochs[0]


def test_a_state_pins_the_defaults_for_a_copy_on_s3(server, tmp_path, bucket):
    data = numbered(tmp_path / "rows", [30, 31], width=5000)
    with Loader(data, 8, shuffle=True, server=server) as local:
        batches = local.repeat(2)
        next(batches)
        state, rest = local.state_dict(), checked(batches)
    assert state["block_rows"] == 1
    with Loader(bucket.put(data), 8, shuffle=True, server=server) as remote:
        assert remote.state_dict()["block_rows"] > 1
        remote.load_state_dict(state)
        assert checked(remote.repeat(2)) == rest


def test_a_changed_run_is_refused_and_the_change_is_named(server, tmp_path):
    a, b = tmp_path / "a.npy", tmp_path / "b.npy"
    np.save(a, np.arange(100))
    np.save(b, np.arange(100) + 1)
    shutil.copy(b, (tmp_path / "other").mkdir() or tmp_path / "other" / "a.npy")
    cases = {
        "other data": (a, tmp_path / "other", {}),
        "100 rows, not 200": (a, [a, b], {}),
        "filter": (Dataset(a, filter=[("data", "<", 50)]), Dataset(a, filter=[("data", ">=", 50)]), {}),
        "pack": (
            Dataset(a, pack=Pack("data", 40, remainder="drop")),
            Dataset(a, pack=Pack("data", 41, remainder="drop")),
            {},
        ),
        "weights": (Mix([(a, 1), (b, 2)]), Mix([(a, 2), (b, 1)]), {}),
        "seed=0, not 1": (a, a, {"seed": 1}),
        "shuffle=False, not True": (a, a, {"shuffle": True}),
    }
    for named, (before, after, options) in cases.items():
        with Loader(before, server=server) as old, Loader(after, server=server, **options) as new:
            with pytest.raises(StateMismatch, match=named):
                new.load_state_dict(old.state_dict())
            assert next(iter(new)).step == 0


def test_every_loaders_state_has_the_same_keys_and_only_scalars(server, tmp_path):
    data = numbered(tmp_path, [23])
    loaders = [
        Loader(data, server=server),
        Loader(data, batch_sampler=[[0]], server=server),
        Loader(Mix([(data, 1)]), shuffle=True, server=server),
        Loader(Mix({"a": (data, 1), "b.c": (data, 2)}), server=server),
        Loader(Dataset.from_indexable(range(3), workers=1, fingerprint="v1")),
    ]
    kinds = [{key: type(value) for key, value in loader.state_dict().items()} for loader in loaders]
    assert all(each == kinds[0] for each in kinds)
    assert set(kinds[0].values()) == {int, bool, str}


def test_a_damaged_or_newer_state_is_refused(server, tmp_path):
    with Loader(numbered(tmp_path, [23]), 5, shuffle=True, server=server) as loader:
        state = loader.state_dict()
        for key in state:
            wrong = [1, None] if isinstance(state[key], str) else ["x", None, -(2**63)]
            for damaged in {k: v for k, v in state.items() if k != key}, *({**state, key: v} for v in wrong):
                with pytest.raises(ValueError, match="not a whole state"):
                    loader.load_state_dict(damaged)
        for key in "position", "lane_rows":
            with pytest.raises(ValueError, match=key):
                loader.load_state_dict({**state, key: 24})
        for key, newer in ("version", 99), ("rules", 99), ("order_version", 99):
            with pytest.raises(StateMismatch, match="Upgrade"):
                loader.load_state_dict({**state, key: newer})
        with pytest.raises(TypeError, match="state_dict"):
            loader.load_state_dict(json.dumps(state))


@pytest.mark.parametrize("clone", [lambda loader: pickle.loads(pickle.dumps(loader)), copy.deepcopy])
def test_a_pickled_loader_goes_on_from_where_it_stood(server, tmp_path, clone):
    with Loader(numbered(tmp_path, [23]), 5, shuffle=True, server=server) as loader:
        clones, batches = [clone(loader)], []
        for _ in range(2):
            for batch in loader:
                batches.append(batch.index.tolist())
                clones.append(clone(clone(loader)))
        after = clone(loader)
        batches += checked(loader)
    for step, other in [*enumerate(clones), (10, after)]:
        with other:
            assert checked(other.repeat(3)) == batches[step:]


def test_an_unused_loader_pickles_without_opening_anything():
    loader = pickle.loads(pickle.dumps(Loader("missing", collate_fn=lambda batch: 1, server="127.0.0.1:1")))
    assert loader.epoch == 0
