"""Splits, selections and weighted shuffles."""

import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwire import DataError, Dataset, Denied, Loader, Mix, Pack, Shuffle, StateMismatch, ops
from tests.support.internals import Layout, arithmetic_subset, choices_of
from tests.support.numbered import flat, numbered, ranks
from tests.support.reading import read_all, read_table

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")


def subsets(shares, sizes, seed=0):
    layout, parts = Layout(np.array(sizes), 1), Dataset("unopened").split(shares, seed=seed, exact=True)
    return [arithmetic_subset(*choices_of(part), layout, 0) for part in parts]


def write(path, rows=60, **columns):
    pq.write_table(pa.table({"id": np.arange(rows), **columns}), path, row_group_size=7)
    return path


def ids(data, server, **options):
    return read_all(data, server=server, **options).get("id", np.empty(0)).tolist()


@given(
    st.lists(st.sampled_from([0, 0.001, 0.3, 1, 7]), min_size=1, max_size=6).filter(any),
    st.lists(st.integers(0, 200), min_size=1, max_size=4),
    st.integers(0, 3),
)
def test_the_parts_cover_the_rows_in_order_and_each_has_its_share(shares, sizes, seed):
    found = []
    for share, subset in zip(shares, subsets(shares, sizes, seed), strict=True):
        rows = subset.rows(np.arange(subset.layout.rows))
        assert abs(len(rows) - sum(sizes) * share / sum(shares)) <= 1 and (np.diff(rows) > 0).all()
        masks = [subset.mask(section, 0, size) for section, size in enumerate(sizes)]
        assert np.flatnonzero(np.concatenate(masks)).tolist() == rows.tolist()
        assert [mask.sum() for mask in masks] == subset.layout.section_rows.tolist()
        found += rows.tolist()
    assert sorted(found) == list(range(sum(sizes)))


@pytest.mark.parametrize("total", [10**10 + 7, 2**48])
def test_a_split_is_exact_where_products_overflow(total):
    large, small = subsets([0.7, 0.3], [total])
    for start in total // 3, total - 1000:
        assert (large.mask(0, start, start + 1000) != small.mask(0, start, start + 1000)).all()
        assert 295 <= small.mask(0, start, start + 1000).sum() <= 305


@pytest.mark.parametrize("format", ["npy", "parquet", "indexable"])
def test_choices_chain_and_renumber(server, tmp_path, format):
    np.save(tmp_path / "a.npy", np.arange(60))
    data, server = {
        "npy": (Dataset({"id": tmp_path / "a.npy"}), server),
        "parquet": (Dataset(write(tmp_path / "a.parquet")), server),
        "indexable": (Dataset.from_indexable([{"id": n} for n in range(60)], workers=1), None),
    }[format]
    train, test = data.select(slice(-50, None)).split([0.8, 0.2], seed=1, exact=True)
    held_out, kept = ids(test, server, shuffle=True), ids(train, server)
    assert len(held_out) == 10 and sorted(held_out + kept) == list(range(10, 60))
    assert ids(pickle.loads(pickle.dumps(train.select([0, 5, 39]))), server) == [kept[0], kept[5], kept[39]]
    with Loader(test, 4, server=server) as loader, Loader(data.split([5, 1])[1], 4, server=server) as other:
        assert len(loader) == 3 and loader.locate(3)[0]["row"] == held_out[3]
        with pytest.raises(StateMismatch, match="split or selection"):
            other.load_state_dict(loader.state_dict())


def test_a_split_by_a_column_keeps_each_values_side_whatever_its_width_or_the_rest(server, tmp_path):
    def held_out(name, users, kind):
        column = pa.array(users).cast(pa.string()).cast(kind)
        path = write(tmp_path / f"{name}.parquet", len(users), user=column)
        parts = Dataset(path, columns=["user"]).split([0.7, 0.3], by="user")
        train, test = (set(map(int, read_all(part, 500, server=server)["user"])) for part in parts)
        assert not train & test and train | test == set(users)
        return test

    first = held_out("a", [n % 100 for n in range(300)], pa.int8())
    assert 15 < len(first) < 45
    for name, kind in ("b", pa.uint64()), ("c", pa.float64()):
        assert {user for user in held_out(name, list(range(200))[::-1], kind) if user < 100} == first
    users = list(range(100))
    assert held_out("d", users, pa.string()) == held_out("e", users, pa.large_binary())


def test_choices_count_documents_but_the_packed_rows_of_flat_tokens(server, tmp_path):
    path = write(tmp_path / "a.parquet", 6, t=[[n, n] for n in range(6)])
    assert read_all(Dataset(path, pack=Pack("t", 4)).select([1, 4]), server=server)["t"].tolist() == [
        [1, 1, 4, 4]
    ]
    np.save(tokens := tmp_path / "a.npy", np.arange(20))
    assert read_all(Dataset(tokens, pack=Pack("data", 2)).select([1, 4]), server=server)["data"].tolist() == [
        [2, 3],
        [8, 9],
    ]


def test_a_caller_cannot_undo_or_probe_what_the_operator_chose(serve, tmp_path):
    path = write(
        tmp_path / "a.parquet", secret=np.arange(60), meta=[{"a": 1}] * 60, **{"meta.b": np.arange(60)}
    )
    keys = f'source = "{path}"\ncolumns = ["id", "meta"]\nchoose = [{{shares = [1, 1], part = 0}}]'
    (config := tmp_path / "server.toml").write_text(f"[datasets.train]\n{keys}")
    server = serve("--config", config).address
    train = ids(Dataset(path).split([1, 1])[0], server)
    assert ids("train", server) == train
    assert ids(Dataset("train", filter=[("id", ">", 10), ("meta.a", "==", 1)]), server) == [
        n for n in train if n > 10
    ]
    probes = Dataset("train").split([1, 1], by="secret")[0], Dataset("train", filter=[("meta.b", "==", 1)])
    for data, shuffle in (probes[0], False), (probes[1], False), ("train", Shuffle(weights="secret")):
        with pytest.raises(Denied):
            len(Loader(data, shuffle=shuffle, server=server))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda data: data.split([0.5, -0.1]), r"shares\[1\]"),
        (lambda data: data.split([float("nan")]), r"shares\[0\]"),
        (lambda data: data.split([0, 0]), "all zero"),
        (lambda data: data.select([1, 5, 5]), r"rows\[2\], 5, repeats"),
        (lambda data: data.select([3, 2]), r"rows\[1\], 2, is below"),
        (lambda data: data.select([-1]), r"rows\[0\] is -1"),
        (lambda data: data.select(slice(None, None, -1)), "step"),
        (lambda data: data.select([7, 60]), r"rows\[1\] is 60, but the dataset has only 60"),
        (lambda data: Mix({"a": (data, 1), "b": (data, -1)}), "source 'b'"),
        (lambda data: Mix({"a": (data, 0)}), "all zero"),
    ],
)
def test_what_makes_no_sense_names_its_place(server, tmp_path, make, words):
    with pytest.raises(ValueError, match=words):
        len(Loader(make(Dataset(write(tmp_path / "a.parquet"))), server=server))


@pytest.mark.parametrize("grain", [{}, {"window_rows": 21}, {"window_rows": 9, "block_rows": 1}], ids=str)
@pytest.mark.filterwarnings("ignore:The weights are so uneven")
def test_a_row_comes_as_often_as_its_share_rounded_one_way_or_the_other(server, tmp_path, grain):
    weights = np.tile([0, 2.3, 0.7, 1, 1], 12)
    path, seen = write(tmp_path / "a.parquet", w=weights), []
    with ranks(path, 4, 3, shuffle=Shuffle(weights="w", **grain), server=server) as loaders:
        for _ in range(12):
            batches = flat(list(loader) for loader in loaders)
            assert all((batch["id"] == batch.index).all() for batch in batches)
            seen.append(counts := np.bincount(flat(batch.index for batch in batches), minlength=60))
            assert (
                counts.sum() == 60
                and (np.floor(weights) <= counts).all()
                and (counts <= np.ceil(weights)).all()
            )
    assert np.abs(np.mean(seen, axis=0) - weights).max() < 0.45 and len({tuple(each) for each in seen}) > 1


def test_balance_draws_each_value_equally_and_each_repeat_has_its_own_draws(server, tmp_path):
    labels = [None if n == 1 else "rare" if n % 30 == 0 else "common" for n in range(60)]
    path = write(
        tmp_path / "a.parquet", label=labels, x=pa.array([list(range(500))] * 60, pa.list_(pa.int16(), 500))
    )
    with Loader(
        Dataset(path, ops=[ops.Crop("x", (1,))]), 60, shuffle=Shuffle(balance="label"), server=server
    ) as loader:
        [batch] = loader
    assert Counter(batch["label"]) == {None: 20, "rare": 20, "common": 20}
    assert len(set(batch["x"][batch.index == 1].ravel())) > 10


def test_weights_are_checked_and_are_part_of_the_state(server, tmp_path):
    def open_with(weights, **grain):
        np.save(tmp_path / "w.npy", np.concatenate([np.ones(2000), weights]))
        return Loader({"w": tmp_path / "w.npy"}, shuffle=Shuffle(weights="w", **grain), server=server)

    state = open_with([1, 2]).state_dict()
    with pytest.raises(StateMismatch, match="other weights"):
        open_with([2, 1]).load_state_dict(state)
    for bad in -1, np.nan, np.inf:
        with pytest.raises(DataError, match=r"'w' of row 2001 of .*w\.npy"):
            len(open_with([1, bad]))
    with pytest.warns(UserWarning, match="could fill a window"):
        len(open_with([1e4], window_rows=200, block_rows=10))
    folder = numbered(tmp_path / "data", [4])
    for data in Mix([(folder, 1)]), Dataset(folder, pack=Pack("data", 2)), Dataset.from_indexable([1]):
        with pytest.raises(ValueError, match="a Mix, a pack or a Python source"):
            Loader(data, shuffle=Shuffle(weights="w"))


@pytest.mark.parametrize("kind", ["int16", "uint64", "int64", "string"])
def test_a_long_list_of_ids_keeps_what_pyarrow_keeps(server, tmp_path, kind):
    rng, ends = np.random.default_rng(0), np.iinfo("int64" if kind == "string" else kind)
    ids = [ends.min, ends.max, 0, *rng.integers(ends.min, ends.max, 5000, ends.dtype).tolist()]
    column = pa.array([*ids, None], str(ends.dtype)).cast(kind)
    pq.write_table(pa.table({"id": column}), path := tmp_path / "a.parquet", row_group_size=2000)
    for asked in column[:2500].to_pylist(), column[2:].to_pylist()[::2]:
        for operator in "in", "not in":
            expected = pq.read_table(path, filters=[("id", operator, pa.array(asked, kind))])
            data = Dataset(path, filter=[("id", operator, asked)])
            assert read_table(data, 999, server=server) == expected.to_pylist()


def test_a_partitions_numbers_keep_their_sides_when_a_word_joins_them(server, tmp_path):
    def first_side(*users):
        for user in users:
            (tmp_path / f"user={user}").mkdir()
            pq.write_table(pa.table({"x": [str(user)]}), tmp_path / f"user={user}/a.parquet")
        return set(read_all(Dataset(tmp_path).split([1, 1], by="user")[0], server=server)["x"])

    assert first_side(*range(20)) == first_side("guest") - {"guest"}
