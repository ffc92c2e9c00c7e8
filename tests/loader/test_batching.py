"""`Batching`: batches by budget and by group, checked against the columns as they were written."""

import hashlib
import itertools
import json
import pickle
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import flight

from batchwire import (
    Batching,
    DataError,
    Dataset,
    Denied,
    Loader,
    Mix,
    NotFound,
    Pack,
    Shuffle,
    StateMismatch,
    ops,
)
from tests.support import writers
from tests.support.numbered import ranks
from tests.support.reading import row_numbers
from tests.support.user_code import Squares

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

GOLDEN = Path(__file__).parents[1] / "golden/orders-v6.json"
ROWS = 600
_NUMBERS = np.arange(ROWS)
LENGTHS = _NUMBERS * 7919 % 97 * (_NUMBERS % 5) // 9
TASKS = np.array(["a", "b", None, "c"], object)[_NUMBERS * _NUMBERS % 7 % 4]
BUDGET = Batching(budget=100, length="tokens")
POOLED = Shuffle(block_rows=10, window_rows=150)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    columns = {
        "id": _NUMBERS,
        "tokens": pa.array([[n] * length for n, length in enumerate(LENGTHS.tolist())], pa.list_(pa.int32())),
        "seconds": (LENGTHS / 10).astype(np.float32),
        "task": pa.array(TASKS),
        "odd": _NUMBERS % 2 == 1,
    }
    pq.write_table(
        pa.table(columns), path := tmp_path_factory.mktemp("batching") / "a.parquet", row_group_size=10
    )
    return path


def steps_of(loaders, count=None):
    """Each step's batches, on ranks that must be level."""
    return list(zip(*(list(itertools.islice(loader, count)) for loader in loaders), strict=True))


def rows_in(steps):
    return [row for step in steps for batch in step for row in batch.index.tolist()]


def check(batching, batch):
    rows = batch.index[batch.valid]
    assert batch["id"][batch.valid].tolist() == rows.tolist()
    assert 0 < batch.num_rows <= (batching.rows or ROWS)
    if batching.budget:
        lengths = LENGTHS if batching.length == "tokens" else (LENGTHS / 10).astype(np.float32)
        assert len(rows) * float(lengths[rows].max(initial=0)) <= batching.budget
    for name, values in {"task": TASKS, "odd": _NUMBERS % 2}.items():
        assert name not in (batching.same or ()) or len(set(values[rows])) <= 1


BATCHINGS = [
    BUDGET,
    Batching(6, budget=7.5, length="seconds"),
    Batching(16, same="task"),
    Batching(budget=60, length="tokens", same=["task", "odd"]),
    Batching(7),
]


@pytest.mark.parametrize("seed", range(10))
def test_each_row_comes_once_whatever_ranks_resume_the_epoch(server, table, seed):
    dice, batching = random.Random(seed), BATCHINGS[seed % len(BATCHINGS)]
    options = {"shuffle": dice.choice([False, True, POOLED, POOLED]), "seed": seed, "server": server}
    state, seen = None, []
    while len(seen) < ROWS:
        with ranks(table, batching, dice.randint(1, 5), **options) as loaders:
            for loader in loaders if state else ():
                loader.load_state_dict(state)
            steps = steps_of(loaders, dice.choice([1, 5, 14, 20]))
            state, *others = (json.loads(json.dumps(loader.state_dict())) for loader in loaders)
        assert all(other == state for other in others)
        for batch in itertools.chain(*steps):
            check(batching, batch)
        seen += [row for row in rows_in(steps) if row >= 0]
    assert sorted(seen) == list(range(ROWS))


@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_every_epoch_has_len_steps_no_fillers_and_other_companions(server, table, world_size):
    with ranks(table, BUDGET, world_size, shuffle=POOLED, server=server) as loaders:
        epochs = [steps_of(loaders) for _ in range(3)]
        assert {*map(len, epochs)} == {*map(len, loaders)} != {0}
        assert (loaders[0].num_rows, loaders[0].batch_size) == (ROWS, None)
    assert [sorted(rows_in(steps)) for steps in epochs] == [list(range(ROWS))] * 3
    first, second, _ = ({frozenset(b.index.tolist()) for b in itertools.chain(*steps)} for steps in epochs)
    assert len(first & second) < len(first) / 2
    longest = [LENGTHS[step[0].index].max() for step in epochs[0]]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.6


@pytest.mark.parametrize("world_size", [1, 8])
def test_lognormal_lengths_are_padded_little_and_fill_the_budget(server, tmp_path, world_size):
    lengths = np.random.default_rng(0).lognormal(6, 1, 60_000).clip(1, 16_384).astype(np.int32)
    pq.write_table(pa.table({"n": lengths}), tmp_path / "a.parquet", row_group_size=500)
    options = {"shuffle": Shuffle(window_rows=20_000), "server": server}
    with ranks(tmp_path, Batching(budget=16_384, length="n"), world_size, **options) as loaders:
        batches = [batch["n"] for loader in loaders for batch in loader]
    padded = [len(batch) * batch.max() for batch in batches]
    assert sum(map(sum, batches)) == lengths.sum() >= max(0.93 * sum(padded), 0.85 * 16_384 * len(batches))
    assert max(padded) <= 16_384


def test_the_last_steps_split_their_batches_and_skip_and_states_agree_with_them(server, tmp_path):
    """Most batches have one row, so the last step alone can seldom give each rank one."""
    np.save(tmp_path / "a.npy", np.array([9, 9, 4] * 20 + [9]))
    batching, spread = Batching(budget=9, length="data"), []
    for seed in range(4):
        with ranks(tmp_path, batching, 4, shuffle=True, seed=seed, server=server) as loaders:
            states, steps = [], []
            for step in zip(*loaders, strict=True):
                steps.append(step)
                states.append(loaders[0].state_dict())
            assert sorted(rows_in(steps)) == list(range(61))
        spread.append(sum(np.diff([0] + [state["position"] for state in states]) < 4))
        with ranks(tmp_path, batching, 4, shuffle=True, seed=seed, server=server) as loaders:
            for loader in loaders:
                loader.skip(len(steps) - 1)
            assert loaders[0].state_dict() == states[-2]
            assert rows_in(steps_of(loaders)) == rows_in(steps[-1:])
    assert min(spread) >= 1


def test_a_rank_that_starts_afresh_among_the_last_steps_gets_the_same_batches(server, tmp_path):
    """As one does that fails over. The lanes are those of other ranks, as after a resume."""
    np.save(tmp_path / "a.npy", np.array([9, 9, 9, 4] * 20 + [9]))
    for seed in range(3):
        options = {"lanes": 3, "shuffle": True, "seed": seed, "server": server}
        with ranks(tmp_path, Batching(budget=9, length="data"), 4, **options) as loaders:
            for loader in loaders:
                expected = row_numbers(loader)
                for left in 1, 2:
                    loader.set_epoch(0)
                    loader.skip(len(expected) - left)
                    assert row_numbers(loader) == expected[-left:]


def test_too_few_rows_for_the_ranks_give_marked_fillers_or_are_dropped(server, tmp_path):
    np.save(tmp_path / "a.npy", np.full(7, 9))
    batching = Batching(budget=9, length="data")
    with ranks(tmp_path, batching, 3, output="arrow", server=server) as loaders:
        assert (
            sorted(batch["_valid"][0].as_py() for loader in loaders for batch in loader)
            == [False] * 2 + [True] * 7
        )
    with ranks(tmp_path, batching, 3, drop_last=True, server=server) as loaders:
        assert len(set(rows_in(steps_of(loaders)))) == 6 == 3 * len(loaders[0])


def test_unshuffled_batches_follow_the_stored_order_as_far_as_they_can(server, table):
    with Loader(table, Batching(7), server=server) as loader:
        assert row_numbers(loader) == [list(range(n, min(n + 7, ROWS))) for n in range(0, ROWS, 7)]
    with Loader(table, BUDGET, server=server) as loader:
        batches = row_numbers(loader)
        assert batches == sorted(map(sorted, batches)) == row_numbers(loader)


@pytest.mark.parametrize("named", [False, True])
def test_a_mix_gives_each_step_from_one_source_and_resumes_on_other_ranks(server, table, named):
    pairs = [(Dataset(table, filter=[("odd", "==", odd)]), weight) for odd, weight in ((False, 3), (True, 1))]
    mix = Mix(dict(zip("xy", pairs, strict=True)) if named else pairs)
    batching, state, steps = Batching(budget=100, length="tokens", same="_source"), None, []
    for world_size, count in (2, 9), (3, 40), (1, 60), (4, 31):
        with ranks(mix, batching, world_size, shuffle=POOLED, server=server) as loaders:
            for loader in loaders if state else ():
                loader.load_state_dict(state)
            own = list(zip(*(loader.steps(count) for loader in loaders), strict=True))
            state = loaders[0].state_dict()
        sources = [{source for batch in step for source in batch.source.tolist()} for step in own]
        assert {*map(len, sources)} == {1}
        assert abs(sources.count({1}) - count / 4) <= 2
        steps += own
    for source in 0, 1:
        drawn = Counter(
            id for step in steps for batch in step if batch.source[0] == source for id in batch["id"]
        )
        assert set(drawn) == set(range(source, ROWS, 2))
        assert max(drawn.values()) - min(drawn.values()) <= 1, "each pass must end before the next begins"


def test_a_resumed_mix_can_be_pickled_for_yet_other_ranks(server, table, monkeypatch):
    def each_rank(world_size):
        for rank in range(world_size):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(world_size))
            yield

    state, seen = None, []
    for world_size in 2, 3:
        for _ in each_rank(world_size):
            with Loader(Mix([(table, 1)]), Batching(5, same="_source"), shuffle=POOLED, server=server) as own:
                if state:
                    own.load_state_dict(state)
                seen += row_numbers(own.steps(7))
                saved, pickled = own.state_dict(), pickle.dumps(own)
        state = saved
    for _ in each_rank(5):
        with pickle.loads(pickled) as own:
            seen += row_numbers(own.steps(17))
    assert sorted(itertools.chain(*seen)) == list(range(ROWS))


def test_a_mix_of_python_sources_and_its_rows(table):
    mix = Mix([(Dataset.from_indexable(Squares(n), workers=1), 1) for n in (20, 12)], rows=40)
    with Loader(mix, Batching(4, same="_source"), shuffle=True) as loader:
        assert [len(set(batch.source)) * batch.num_rows for batch in loader] == [4] * 10 == [4] * len(loader)


def test_a_state_keeps_its_batches_on_s3_and_under_other_sizes_but_not_another_budget(server, table, bucket):
    bucket.put(table)
    with Loader(table, BUDGET, shuffle=POOLED, server=server) as first:
        batches = first.repeat(2)
        list(itertools.islice(batches, 9))
        state, copy = first.state_dict(), pickle.loads(pickle.dumps(first))
        expected = row_numbers(batches)
    with copy:
        assert row_numbers(copy.repeat(2)) == expected
    for shuffle in True, Shuffle(block_rows=10, window_rows=40):
        with Loader(f"{bucket.uri}/a.parquet", BUDGET, shuffle=shuffle, server=server) as second:
            second.load_state_dict(state)
            assert row_numbers(second.repeat(2)) == expected
    for other in Batching(budget=101, length="tokens"), 4:
        with Loader(table, other, shuffle=POOLED, server=server) as loader, pytest.raises(StateMismatch):
            loader.load_state_dict(state)


def test_lengths_come_from_any_format_and_suit_pad(server, tmp_path):
    documents = [[n] * (1 + n % 9) for n in range(50)]
    writers.write_megatron(tmp_path / "m", documents)
    writers.write_jsonl(tmp_path / "a.jsonl", [{"meta": {"tokens": own}, "tokens": own} for own in documents])
    (tmp_path / "samples").mkdir()
    for number, own in enumerate(documents):
        np.save(tmp_path / f"samples/{number:02}.npy", np.array(own))
    for source, options, length in (
        ("m.bin", {}, "tokens"),
        ("a.jsonl", {"columns": ["tokens"]}, "meta.tokens"),
        ("samples", {"format": "npy-files"}, "data"),
    ):
        column = length.rpartition(".")[2]
        data = Dataset(tmp_path / source, ops=[ops.Pad(column, value=0)], **options)
        with Loader(data, Batching(budget=20, length=length), shuffle=True, server=server) as loader:
            batches = list(loader)
            assert loader.take([8])[column].tolist() == [documents[8]]
        assert max(batch[column].size for batch in batches) <= 20
        assert sorted(first for batch in batches for first in batch[column][:, 0]) == list(range(50))


@pytest.mark.parametrize(
    ("values", "error", "words"),
    [
        ([1, None, 2], DataError, "row 1 of .* is null"),
        ([[1], None], DataError, "row 1 of .* is null"),
        ([1.0, 2.0, float("nan")], DataError, "row 2 of .* NaN"),
        ([3, -1], DataError, "row 1 of .* is -1"),
        ([[0] * 11], DataError, "is 11, which is over the whole budget of 10"),
        (["text"], ValueError, "lists or of numbers.*tokenize"),
    ],
)
def test_a_length_that_cannot_be_used_is_an_error_on_opening(server, tmp_path, values, error, words):
    pq.write_table(pa.table({"n": values}), tmp_path / "a.parquet")
    with (
        pytest.raises(error, match=words),
        Loader(tmp_path, Batching(budget=10, length="n"), server=server) as loader,
    ):
        len(loader)


def test_mistakes_name_their_cure(server, table):
    for batching in Batching(budget=9, length="token"), Batching(4, same="tasks"):
        with pytest.raises(NotFound, match="Did you mean"), Loader(table, batching, server=server) as loader:
            len(loader)
    for words, make in {
        "both budget and length": lambda: Batching(budget=9),
        "needs rows": lambda: Batching(same="task"),
        "positive": lambda: Batching(budget=0, length="n"),
        'same="_source"': lambda: Loader(Mix([(table, 1)]), BUDGET),
        "pad_last": lambda: Loader(table, BUDGET, pad_last=True),
        "batches_per_step": lambda: Loader(table, BUDGET, batches_per_step=2),
        "weights": lambda: Loader(table, BUDGET, shuffle=Shuffle(weights="id")),
        "give them a batch size": lambda: Loader(Dataset(table, pack=Pack("tokens", 8)), BUDGET),
        "excludes": lambda: Loader(table, BUDGET, batch_sampler=[[0]]),
    }.items():
        with pytest.raises(ValueError, match=words):
            make()


def test_a_named_dataset_shows_no_hidden_column_through_its_batches(serve, table, tmp_path):
    (config := tmp_path / "server.toml").write_text(
        f'datasets.ids = {{source = "{table}", columns = ["id"]}}'
    )
    address = serve("--config", config).address
    for batching in BUDGET, Batching(4, same="task"):
        with pytest.raises(Denied, match="offers only"), Loader("ids", batching, server=address) as loader:
            len(loader)


def test_a_flight_ticket_gives_the_same_batches(server, table):
    keys = {"source": str(table), "batch_size": {"budget": 100, "length": "tokens"}, "shuffle": True}
    with (
        flight.connect(f"grpc://{server.address[0]}") as client,
        ranks(table, BUDGET, 7, shuffle=True, server=server) as loaders,
    ):
        for rank in 0, 6:
            expected = row_numbers(loaders[rank])
            for step in 0, len(expected) - 1:
                ticket = json.dumps(keys | {"rank": rank, "world_size": 7, "step": step})
                assert [
                    chunk.data["id"].to_pylist() for chunk in client.do_get(flight.Ticket(ticket))
                ] == expected[step:]


def orders(server, table):
    mix = Mix([(Dataset(table), 2), (Dataset(table).select(slice(90)), 1)])
    cases = {
        **{f"pooled {n}": (table, batching, POOLED) for n, batching in enumerate(BATCHINGS)},
        "one pool": (table, BUDGET, True),
        "single rows": (table, BUDGET, Shuffle(block_rows=1, window_rows=150)),
        "unshuffled": (table, BUDGET, False),
        "mix": (mix, Batching(budget=100, length="tokens", same="_source"), POOLED),
    }
    found = {}
    for name, (data, batching, shuffle) in cases.items():
        with ranks(data, batching, 3, shuffle=shuffle, seed=5, server=server) as loaders:
            rows = [row_numbers(loader.repeat(2)) for loader in loaders]
            found[name] = [
                len(loaders[0]),
                rows[0][0],
                hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16],
            ]
    return found


def test_order_version_6_holds(server, table):
    assert orders(server, table) == json.loads(GOLDEN.read_text())
