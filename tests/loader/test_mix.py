"""A mix meets its weights, and runs through each of its datasets in passes."""

import copy
import itertools
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, Loader, Mix, Shuffle, ops
from tests.support.numbered import flat, numbered, ranks

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")


def draws(batches):
    """Each batch's (source, row) pairs. Source s holds 1000 * s + row."""
    found = []
    for batch in batches:
        source, index = batch.source[batch.valid], batch.index[batch.valid]
        assert (batch["data"][batch.valid, 0] == 1000 * source + index).all()
        found.append(list(zip(source.tolist(), index.tolist(), strict=True)))
    return found


def mix(folder, sizes, weights, **options):
    sources = [numbered(folder / str(n), [size], first=1000 * n) for n, size in enumerate(sizes)]
    return Mix(list(zip(sources, weights, strict=True)), **options)


@settings(max_examples=25)
@given(
    sources=st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 10)), min_size=1, max_size=6),
    rows=st.none() | st.integers(1, 150),
    batch_size=st.integers(1, 9),
    world_size=st.integers(1, 3),
    shuffle=st.sampled_from([False, True, Shuffle(block_rows=2, window_rows=8)]),
)
def test_shares_are_met_and_passes_carry_over(
    server, tmp_path_factory, sources, rows, batch_size, world_size, shuffle
):
    sizes, weights = zip(*sources, strict=True)
    data, rows = mix(tmp_path_factory.mktemp("mix"), sizes, weights, rows=rows), rows or sum(sizes)
    with ranks(data, batch_size, world_size, shuffle=shuffle, server=server) as loaders:
        per_rank = [draws(loader.repeat(3)) for loader in loaders]
        assert {len(steps) for steps in per_rank} == {3 * len(loaders[0])}
    seen = [np.zeros(size, int) for size in sizes]
    for step in zip(*per_rank, strict=True):
        for source, row in flat(step):
            seen[source][row] += 1
        drawn = np.array([counts.sum() for counts in seen])
        assert np.abs(drawn - drawn.sum() * np.array(weights) / sum(weights)).max() < 2
        assert all(counts.max() - counts.min() <= 1 for counts in seen), "a pass ends before the next begins"
    whole_steps = -(-rows // (batch_size * world_size))
    assert drawn.sum() == 3 * whole_steps * batch_size * world_size
    assert {len(step) for steps in per_rank for step in steps} == {batch_size}


def test_each_pass_is_reshuffled(server, tmp_path):
    with Loader(mix(tmp_path, [20, 200], [1, 1]), 10, shuffle=True, server=server) as loader:
        small = [row for source, row in flat(draws(loader)) if source == 0]
    assert len({tuple(small[at : at + 20]) for at in range(0, 100, 20)}) == 5


def test_passes_keep_their_order_through_a_resize_and_into_later_epochs(server, tmp_path):
    data = mix(tmp_path, [90, 333, 17], [0.5, 0.2, 0.3], rows=120)
    options = {"shuffle": Shuffle(block_rows=4, window_rows=32), "server": server}
    with ranks(data, 3, 4, **options) as loaders:
        runs = [loader.repeat(4) for loader in loaders]
        for run in runs:
            list(itertools.islice(run, 10))
        state = json.loads(json.dumps(loaders[0].state_dict()))
        expected = [flat(step) for step in zip(*map(draws, runs), strict=True)]
    with ranks(data, 4, 3, **options) as loaders:
        for loader in loaders:
            loader.load_state_dict(state)
        assert [
            flat(step) for step in zip(*(draws(loader.repeat(4)) for loader in loaders), strict=True)
        ] == expected


def test_a_state_stays_small_however_many_datasets_there_are(server, tmp_path):
    with Loader(mix(tmp_path, [3] * 60, range(1, 61)), 8, shuffle=True, server=server) as loader:
        assert len(json.dumps(loader.state_dict())) < 1000


def test_schemas_must_agree_after_the_ops(server, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10, dtype=np.int32))
    pq.write_table(pa.table({"x": np.arange(10.0) + 10}), tmp_path / "b.parquet")
    a, b = tmp_path / "a.npy", tmp_path / "b.parquet"
    with (
        Loader(Mix([(a, 1), (b, 1)]), server=server) as loader,
        pytest.raises(DataError, match=r"'data'.*missing"),
    ):
        len(loader)
    renamed = Dataset(b, ops=[ops.Rename("x", "data")])
    with (
        Loader(Mix([(a, 1), (renamed, 1)]), server=server) as loader,
        pytest.raises(DataError, match=r"int32.*float64"),
    ):
        len(loader)
    with Loader(
        Mix([(Dataset(a, ops=[ops.Cast("data", "float64")]), 1), (renamed, 1)]), 20, server=server
    ) as loader:
        (batch,) = loader
    assert (batch["data"] == 10 * batch.source + batch.index).all()


def test_nulls_strings_and_padding_survive_the_interleaving(either_server, tmp_path):
    tables = [
        pa.table({"x": [1.0, 2.0, 3.0], "s": ["a", "b", "c"], "t": [[1], [2], [3]]}),
        pa.table({"t": [[4, 4], [], [6, 6, 6]], "x": [None, 5.0, 6.0], "s": ["d", None, "f"]}),
    ]
    for number, table in enumerate(tables):
        pq.write_table(table, tmp_path / f"{number}.parquet")
    data = Mix([(Dataset(tmp_path / f"{n}.parquet", ops=[ops.Pad("t", value=-7)]), 1) for n in range(2)])
    with Loader(data, 6, shuffle=True, meta_columns=True, server=either_server) as loader:
        (batch,) = loader
    rows = [
        tables[source].to_pylist()[row] for source, row in zip(batch["_source"], batch["_index"], strict=True)
    ]
    assert batch.to_arrow().select(["x", "s"]).to_pylist() == [{"x": row["x"], "s": row["s"]} for row in rows]
    assert batch["t"].tolist() == [(row["t"] + [-7] * 3)[:3] for row in rows]


def test_an_empty_dataset_in_a_mix_is_named(server, tmp_path):
    with (
        Loader(mix(tmp_path, [3, 0], [1, 1]), server=server) as loader,
        pytest.raises(DataError, match="Dataset 1"),
    ):
        len(loader)


def endless(folder, named):
    data = mix(folder, [23, 50, 30], [0.5, 0.2, 0.3])
    return Mix(dict(zip("abc", data.sources, strict=True))) if named else data


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"pad_last": True}, {"batches_per_step": 2}])
def test_epochs_cut_one_sequence_of_draws_between_whole_steps(server, tmp_path, named, options):
    data = endless(tmp_path, named)
    with Loader(Mix(data.sources, rows=1000), 1000, shuffle=True, server=server) as loader:
        [sequence] = draws(loader)
    with Loader(data, 8, shuffle=True, server=server, **options) as loader:
        step = loader.rows_per_step
        assert (len(loader), loader.num_rows) == {8: (13, 104), 16: (7, 112)}[step]
        steps = draws(loader.repeat(3))
        assert {len(rows) for rows in steps} == {step}
        assert flat(steps) == sequence[: 3 * loader.num_rows]
        loader.set_epoch(1)
        assert flat(draws(loader)) == sequence[loader.num_rows : 2 * loader.num_rows]


@pytest.mark.parametrize("named", [False, True])
@settings(max_examples=15)
@given(
    legs=st.lists(st.tuples(st.integers(1, 30), st.integers(0, 12), st.booleans()), min_size=2, max_size=4)
)
def test_no_draw_is_lost_or_repeated_when_the_batch_size_changes(server, tmp_path_factory, named, legs):
    data, state, found = endless(tmp_path_factory.mktemp("mix"), named), None, []
    with Loader(Mix(data.sources, rows=1500), 1500, shuffle=True, server=server) as loader:
        [sequence] = draws(loader)
    for batch_size, steps, pickled in legs:
        with Loader(data, batch_size, shuffle=True, server=server) as loader:
            if state:
                loader.load_state_dict(state)
            found += flat(draws(loader.steps(steps // 2)))
            with copy.deepcopy(loader) if pickled else loader as same:
                found += flat(draws(same.steps(steps - steps // 2)))
                state = same.state_dict()
                if named:
                    counts = Counter("abc"[source] for source, _ in found)
                    assert {name: each["rows"] for name, each in same.stats()["sources"].items()} == {
                        name: counts[name] for name in "abc"
                    }
    assert len(found) == sum(size * steps for size, steps, _ in legs)
    assert found == sequence[: len(found)]
