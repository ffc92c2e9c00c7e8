"""Named mixes: their shares, and every source's passes through remixes."""

import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import Dataset, Loader, Mix, Shuffle, StateMismatch
from tests.support.internals import Rounds
from tests.support.numbered import numbered, ranks
from tests.support.proxy import Proxy

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

SIZES = {"web": [23, 0, 18], "code": [13], "math": [1], "books": [30]}
SHUFFLES = [False, True, Shuffle(block_rows=3, window_rows=20), Shuffle(block_rows=1, window_rows=8)]
WEIGHTS = st.dictionaries(st.sampled_from(list(SIZES)), st.sampled_from([0, 0.05, 1, 3]), min_size=1).filter(
    lambda w: any(w.values())
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    return {
        name: numbered(root / name, sizes, first=1000 * n) for n, (name, sizes) in enumerate(SIZES.items())
    }


def mix(folders, weights, **options):
    return Mix({name: (folders[name], weight) for name, weight in weights.items()}, **options)


def rows_of(batches, names):
    """Each row's source and number, once its values have been checked."""
    for batch in batches:
        for source, index, values in zip(batch.source, batch.index, batch["data"], strict=True):
            if index >= 0:
                assert values[0] == 1000 * list(SIZES).index(names[source]) + index
                yield names[source], int(index)


@given(
    st.lists(st.integers(0, 2**31), min_size=1, max_size=6).filter(any),
    st.integers(1, 5),
    st.integers(1, 40),
    st.data(),
)
def test_counts_follow_from_the_position_and_stay_near_their_shares(weights, lanes, rows, data):
    start = data.draw(st.integers(0, rows))
    rounds, counts = (
        Rounds(weights, lanes=lanes, rows=rows, epoch=2, position=start),
        np.zeros(len(weights), int),
    )
    for epoch in range(2, 6):
        position = start if epoch == 2 else 0
        while position < rows:
            assert rounds.drawn_before(epoch, position).tolist() == counts.tolist()
            assert np.abs(counts - counts.sum() * np.array(weights) / sum(weights)).max() <= 2 * lanes
            count, covered = data.draw(st.integers(1, rows - position)), []
            for source, places, before in rounds.assign(epoch, position, count):
                assert before == counts[source]
                counts[source] += len(places)
                covered += places.tolist()
            assert sorted(covered) == list(range(count))
            position += count


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            WEIGHTS, st.integers(1, 3), st.integers(1, 5), st.integers(0, 9), st.sampled_from([None, 17, 50])
        ),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from(SHUFFLES),
)
def test_every_pass_is_whole_through_any_remixes(server, folders, phases, shuffle):
    state, seen = None, {}
    for weights, world_size, batch_size, steps, rows in phases:
        seen = {
            name: seen.get(name, np.zeros(sum(SIZES[name]), int)) for name in weights
        }  # the rest are forgotten
        with ranks(
            mix(folders, weights, rows=rows), batch_size, world_size, shuffle=shuffle, server=server
        ) as loaders:
            for loader in loaders if state else ():
                loader.load_state_dict(state, remix=True)
            for step in zip(*(loader.steps(steps) for loader in loaders), strict=True):
                for name, index in rows_of(step, list(weights)):
                    assert weights[name]
                    seen[name][index] += 1
                assert all(np.ptp(counts) <= 1 for counts in seen.values())
            state = json.loads(json.dumps(loaders[0].state_dict()))
            expected = {
                name: {"rows": counts.sum(), "passes": counts.sum() / len(counts)}
                for name, counts in seen.items()
            }
            assert all(
                (loader.state_dict(), loader.stats()["sources"]) == (state, expected) for loader in loaders
            )


@pytest.mark.parametrize("shuffle", SHUFFLES, ids=str)
def test_a_remixed_run_resumes_exactly_on_any_world_size_and_in_any_order_of_names(server, folders, shuffle):
    options, later = {"shuffle": shuffle, "server": server}, {"books": 2, "web": 1}
    with Loader(mix(folders, {"web": 1, "code": 1}), 5, **options) as first:
        list(first.steps(3))
    with Loader(mix(folders, later), 6, lanes=2, **options) as second:
        second.load_state_dict(first.state_dict(), remix=True)
        assert (next(second.steps(1)).epoch, second.state_dict()["position"]) == (0, 21)
        state, copy = second.state_dict(), pickle.loads(pickle.dumps(second))
        expected = [sorted(rows_of([batch], list(later))) for batch in second.steps(30)]
    with copy:
        assert [sorted(rows_of([batch], list(later))) for batch in copy.steps(30)] == expected
    with ranks(mix(folders, {"web": 1, "books": 2}), 2, 3, **options) as loaders:
        for loader in loaders:
            loader.load_state_dict(state)
        steps = zip(*(loader.steps(30) for loader in loaders), strict=True)
        assert [sorted(rows_of(step, ["web", "books"])) for step in steps] == expected


def test_what_cannot_be_resumed_says_what_to_do(server, folders):
    def state_of(data, **options):
        return Loader(data, server=server, **options).state_dict()

    named, listed = mix(folders, {"web": 1, "code": 1}), Mix([(folders["web"], 1), (folders["code"], 1)])
    swapped = Mix({"web": (folders["books"], 1)})
    for state, data, remix, words in [
        (state_of(named), mix(folders, {"web": 2, "code": 1}), False, "remix=True"),
        (state_of(named), swapped, True, "other data.*source 'web'"),
        (state_of(named, seed=1), named, True, "seed=1"),
        (state_of(named, shuffle=True), named, True, "shuffle=True"),
        (state_of(listed), named, True, "each source's own position.*name its sources"),
        (state_of(listed), Mix([(folders["web"], 2), (folders["code"], 1)]), False, "name its sources"),
    ]:
        with pytest.raises(StateMismatch, match=words):
            Loader(data, server=server).load_state_dict(state, remix=remix)
    many = Mix({f"source {number}": (folders["web"], 1 + number) for number in range(50)})
    assert len(json.dumps(state_of(many, shuffle=True))) < 600 + 50 * 100


def fetched_by(serve, s3, data, **options):
    with Proxy(s3.endpoint) as proxy:
        address = serve(env={"AWS_ENDPOINT_URL": proxy.endpoint}).address
        with Loader(data, 50, shuffle=True, server=address, **options) as loader:
            list(itertools.islice(loader, len(loader) - 1))
        return proxy.stats()["bytes"]


def write_table(path):
    noise = np.random.default_rng(0).integers(0, 256, (8000, 500), np.uint8)
    table = pa.table(
        {"kind": np.arange(8000) % 20, "x": pa.FixedSizeListArray.from_arrays(noise.ravel(), 500)}
    )
    pq.write_table(table, path, row_group_size=200)
    return path


def test_a_rank_fetches_about_its_own_share(serve, s3, bucket, tmp_path):
    path = write_table(tmp_path / "a.parquet")
    data = Mix({name: (bucket.put(path, f"{name}.parquet"), 1) for name in "abc"})
    assert fetched_by(serve, s3, data, rank=1, world_size=8) < 0.22 * 3 * path.stat().st_size


def test_sources_that_filter_one_file_share_one_read_of_it(serve, s3, bucket, tmp_path):
    uri = bucket.put(path := write_table(tmp_path / "a.parquet"))
    data = Mix({str(kind): (Dataset(uri, filter=[("kind", "==", kind)]), 1) for kind in range(20)})
    assert fetched_by(serve, s3, data) < 1.2 * path.stat().st_size
