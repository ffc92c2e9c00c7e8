"""Each row once, level ranks, and an order that depends only on the data and the options."""

import itertools
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from batchwire import Dataset, Loader, Shuffle
from tests.support.numbered import checked, flat, global_batches, numbered, ranks
from tests.support.reading import row_numbers

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

shuffles = st.booleans() | st.builds(
    Shuffle, block_rows=st.none() | st.integers(1, 9), window_rows=st.none() | st.integers(1, 40)
)


@settings(max_examples=120)
@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=5),
    batch_size=st.integers(1, 7),
    world_size=st.integers(1, 5),
    lanes=st.none() | st.integers(1, 7),
    joined=st.integers(1, 3),
    shuffle=shuffles,
    last=st.sampled_from([None, "drop_last", "pad_last"]),
)
@example(sizes=[2], batch_size=3, world_size=5, lanes=None, joined=1, shuffle=True, last=None)
@example(sizes=[0, 0], batch_size=3, world_size=2, lanes=None, joined=1, shuffle=True, last=None)
@example(sizes=[1], batch_size=2, world_size=3, lanes=7, joined=2, shuffle=False, last="pad_last")
def test_each_row_comes_once_and_ranks_stay_level(
    server, tmp_path_factory, sizes, batch_size, world_size, lanes, joined, shuffle, last
):
    data, total = numbered(tmp_path_factory.mktemp("rows"), sizes), sum(sizes)
    options = {
        "shuffle": shuffle,
        "lanes": lanes,
        "batches_per_step": joined,
        **({last: True} if last else {}),
    }
    data = Dataset(data, format="npy", accept=["empty"])
    with ranks(data, batch_size, world_size, server=server, **options) as loaders:
        per_rank = [checked(loader) for loader in loaders]
        lengths = {len(loader) for loader in loaders}

    step = batch_size * joined * world_size
    assert lengths == set(map(len, per_rank)) == {total // step if last == "drop_last" else -(-total // step)}
    rows = flat(global_batches(per_rank))
    assert len(set(rows)) == len(rows) == (total - total % step if last == "drop_last" else total)
    assert set(rows) <= set(range(total))
    starved = 0 < total % (batch_size * world_size) < world_size
    shared = starved and not last and batch_size > 1 and total > world_size
    for batches in per_rank:
        whole = batches if last else batches[: -1 - shared]
        assert all(len(batch) == batch_size * joined for batch in whole)
        assert all(0 < len(batch) <= batch_size * joined for batch in batches)
        assert -1 not in flat(batches if shared else batches[:-1])
    if per_rank[0] and last != "drop_last":
        shares = [sum(row >= 0 for row in batches[-1]) for batches in per_rank]
        assert max(shares) - min(shares) <= 1 + (shared and joined > 1)
    if not last:
        assert all(flat(batches).count(-1) <= 1 for batches in per_rank)


def test_unshuffled_ranks_each_read_one_run_and_then_share_the_final_rows(server, tmp_path):
    with ranks(numbered(tmp_path, [10, 0, 13]), 3, 3, server=server) as loaders:
        assert [checked(loader) for loader in loaders] == [
            [[0, 1, 2], [3, 4, 5], [18, 19]],
            [[6, 7, 8], [9, 10, 11], [20, 21]],
            [[12, 13, 14], [15, 16, 17], [22]],
        ]


@pytest.mark.parametrize("joined", [1, 2, 3])
def test_the_last_two_batches_share_their_rows_where_a_rank_would_have_none(server, tmp_path, joined):
    with ranks(numbered(tmp_path, [33]), 4, 4, batches_per_step=joined, server=server) as loaders:
        per_rank = [[part for step in loader for part in checked(step.parts())] for loader in loaders]
    assert [list(map(len, batches)) for batches in per_rank] == [[4, 3, 2], [4, 2, 2], [4, 2, 2], [4, 2, 2]]
    assert sorted(flat(flat(per_rank))) == list(range(33))


@pytest.mark.parametrize(("batch_size", "world_size"), [(4, 4), (2, 3), (1, 2), (3, 9), (5, 1)])
def test_a_state_between_the_two_resumes_on_any_ranks(server, tmp_path, batch_size, world_size):
    data = numbered(tmp_path, [33])
    with ranks(data, 4, 4, shuffle=True, server=server) as loaders:
        before = [checked(loader.steps(2)) for loader in loaders]
        state = loaders[0].state_dict()
    with ranks(data, batch_size, world_size, shuffle=True, server=server) as loaders:
        for loader in loaders:
            loader.load_state_dict(state)
        after = [checked(loader) for loader in loaders]
    assert sorted(flat(global_batches(before) + global_batches(after))) == list(range(33))


@pytest.mark.parametrize("shuffle", [True, Shuffle(block_rows=5, window_rows=50), Shuffle(block_rows=1)])
def test_every_seed_and_epoch_has_an_order_of_its_own(server, tmp_path, shuffle):
    data, orders = numbered(tmp_path, [70, 33, 100]), []
    for seed in 0, 1, 2**64 - 1:
        with Loader(data, 16, shuffle=shuffle, seed=seed, server=server) as loader:
            orders += [tuple(flat(checked(loader))) for _ in range(3)]
    assert len(set(orders)) == 9
    assert all(sorted(order) == list(range(203)) for order in orders)


def test_drop_last_drops_different_rows_and_ranks_get_different_rows_each_epoch(server, tmp_path):
    shuffle = Shuffle(block_rows=8, window_rows=64)
    with ranks(
        numbered(tmp_path, [150, 165]), 10, 2, shuffle=shuffle, drop_last=True, server=server
    ) as loaders:
        epochs = [[frozenset(flat(checked(loader))) for loader in loaders] for _ in range(4)]
    assert len({a | b for a, b in epochs}) == len({a for a, _ in epochs}) == 4


def test_clients_that_share_a_rank_get_the_same_batches_on_either_transport(server, either_server, tmp_path):
    options = {"shuffle": Shuffle(block_rows=4, window_rows=40), "rank": 1, "world_size": 3}
    data = numbered(tmp_path, [100, 211])
    with (
        Loader(data, 7, server=server, **options) as a,
        Loader(data, 7, server=either_server, prefetch=1, **options) as b,
    ):
        assert checked(a.repeat(2)) == checked(b.repeat(2))


def test_with_lanes_set_global_batches_do_not_depend_on_the_world_size(server, tmp_path):
    data, found = numbered(tmp_path, [100, 211]), []
    for world_size in 1, 2, 3, 4, 6:
        shuffle = Shuffle(block_rows=4, window_rows=40)
        with ranks(data, 12 // world_size, world_size, shuffle=shuffle, lanes=4, server=server) as loaders:
            found.append(global_batches([checked(loader) for loader in loaders]))
    assert all(batches == found[0] for batches in found)


def test_with_both_sizes_set_the_order_is_the_same_on_disk_and_on_s3(server, tmp_path, bucket):
    data = numbered(tmp_path / "rows", [100, 211], width=5000)
    options = {"shuffle": Shuffle(block_rows=4, window_rows=40), "server": server}
    with Loader(data, 8, **options) as local, Loader(bucket.put(data), 8, **options) as remote:
        assert checked(local) == checked(remote)


def test_the_order_does_not_depend_on_the_columns_chosen(server, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((300, 20_000), np.uint8), y=np.arange(300))
    options = {"shuffle": Shuffle(window_rows=200), "server": server}
    with (
        Loader(tmp_path, 32, **options) as both,
        Loader(Dataset(tmp_path, columns=["y"]), 32, **options) as one,
    ):
        assert row_numbers(both) == row_numbers(one)


def test_joined_steps_are_the_same_batches(server, tmp_path):
    data, options = numbered(tmp_path, [103]), {"shuffle": True, "rank": 1, "world_size": 2, "server": server}
    with Loader(data, 4, **options) as single, Loader(data, 4, batches_per_step=3, **options) as joined:
        assert (len(joined), joined.rows_per_step) == (5, 12)
        assert checked(part for step in joined for part in step.parts()) == checked(single)


def test_a_window_mixes_only_its_own_blocks_and_mixes_them_well(server, tmp_path):
    with Loader(
        numbered(tmp_path, [4000]), 400, shuffle=Shuffle(block_rows=20, window_rows=400), server=server
    ) as loader:
        for window in checked(loader):
            blocks = np.array(window) // 20
            assert len(set(blocks)) == 20
            assert np.mean(blocks[1:] == blocks[:-1]) < 0.15


def test_a_shuffle_too_large_for_a_table_is_still_a_permutation(server, tmp_path):
    rows = (1 << 22) + 12_345
    np.save(tmp_path / "a.npy", np.arange(rows, dtype=np.int32))
    with Loader(tmp_path, 1 << 18, shuffle=True, server=server) as loader:
        order = np.concatenate([batch["data"] for batch in loader])
    assert (np.sort(order) == np.arange(rows)).all()
    assert abs(np.corrcoef(order, np.arange(rows))[0, 1]) < 0.005
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.005


def test_small_shuffles_are_uniform(server, tmp_path):
    with Loader(numbered(tmp_path, [3]), 3, shuffle=True, server=server) as loader:
        orders = list(map(tuple, checked(loader.repeat(600))))
    assert all(65 < orders.count(order) < 135 for order in itertools.permutations(range(3)))


def test_a_window_of_few_blocks_gives_a_warning(server, tmp_path):
    pq.write_table(pa.table({"x": np.arange(4000)}), tmp_path / "a.parquet", row_group_size=1000)
    with (
        Loader(tmp_path, 8, shuffle=Shuffle(window_rows=1500), server=server) as loader,
        pytest.warns(match="weak"),
    ):
        len(loader)
    with Loader(tmp_path, 8, shuffle=True, server=server) as loader, warnings.catch_warnings(action="error"):
        assert len(loader) == 500
