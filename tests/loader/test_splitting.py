"""A plain split: a row's side depends only on the seed, its shard's name and its stored number."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwire import DataError, Dataset, Loader, Mix, Pack
from tests.support.internals import Layout, NamedShards, Side, choices_of
from tests.support.reading import read_all


def sides(shares, sizes, seed=0):
    layout = Layout(np.array(sizes), 1)
    shards = NamedShards.of([f"{n}.npy" for n in range(len(sizes))], layout.section_starts)
    return [Side(*choices_of(part), 0, layout, shards) for part in Dataset("x").split(shares, seed=seed)]


def rows_of(side):
    return side.rows(np.arange(side.layout.rows))


def write(folder, name, ids, kind="parquet"):
    ids = np.asarray(ids)
    if kind == "parquet":
        pq.write_table(pa.table({"id": ids, "third": ids % 3}), folder / f"{name}.parquet", row_group_size=16)
    elif kind == "jsonl":
        lines = (json.dumps({"id": n, "third": n % 3}) + "\n" for n in ids.tolist())
        (folder / f"{name}.jsonl").write_text("".join(lines))
    else:
        np.save(folder / f"{name}.npy", np.rec.fromarrays([ids, ids % 3], names="id,third"))


def ids(data, server):
    return read_all(data, 64, shuffle=True, server=server)["id"].tolist()


@given(
    st.lists(st.sampled_from([0, 0.001, 0.3, 1, 7, np.pi]), min_size=1, max_size=6).filter(any),
    st.lists(st.integers(0, 200), min_size=1, max_size=4),
    st.integers(0, 3),
)
def test_the_parts_cover_the_rows_in_order_and_each_has_its_share_of_each_shard(shares, sizes, seed):
    found = []
    for share, side in zip(shares, sides(shares, sizes, seed), strict=True):
        rows, masks = rows_of(side), [side.mask(section, 0, size) for section, size in enumerate(sizes)]
        assert np.flatnonzero(np.concatenate(masks)).tolist() == rows.tolist()
        assert [mask.sum() for mask in masks] == side.layout.section_rows.tolist()
        assert (
            side.mask(0, sizes[0] // 3, sizes[0] // 2).tolist()
            == masks[0][sizes[0] // 3 : sizes[0] // 2].tolist()
        )
        errors = np.abs(side.layout.section_rows - np.array(sizes) * share / sum(shares))
        assert errors.max() <= (1 if len(shares) <= 2 else 2)
        found += rows.tolist()
    assert sorted(found) == list(range(sum(sizes)))


@pytest.mark.parametrize("shares", [[0.8, 0.2], [0.37, 0.63], [0.8, 0.1, 0.1], [0.7, 0.15, 0.15], [1] * 5])
def test_usual_shares_are_within_a_row_for_any_size_of_shard(shares):
    sizes = np.arange(2000)
    for share, side in zip(shares, sides(shares, sizes), strict=True):
        assert np.abs(side.layout.section_rows - sizes * share / sum(shares)).max() < 1


@pytest.mark.parametrize("share", [0.1, 0.3, 0.45])
def test_every_place_in_a_shard_is_as_likely_and_no_period_lines_up(share):
    held_out = rows_of(sides([1 - share, share], [10] * 20_000)[1])
    assert np.abs(np.bincount(held_out % 10) / 20_000 - share).max() < 0.015
    held_out = rows_of(sides([1 - share, share], [200_000])[1])
    assert np.abs(np.bincount(held_out % 10) / 20_000 - share).max() < 0.015


@pytest.mark.parametrize("total", [10**10 + 7, 2**48])
def test_it_is_exact_where_products_overflow(total):
    large, small = sides([1 - 1 / np.pi, 1 / np.pi], [total])
    for side in large, small:
        last = side.rows(side.layout.rows + np.arange(-200, 0))
        assert (
            np.flatnonzero(side.mask(0, total - 1000, total))[-200:] + total - 1000
        ).tolist() == last.tolist()
    assert (large.mask(0, total - 1000, total) != small.mask(0, total - 1000, total)).all()


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "npy"])
def test_no_row_changes_sides_when_shards_or_rows_are_added_or_the_filter_changes(server, tmp_path, kind):
    def parts(**options):
        return [ids(part, server) for part in Dataset(tmp_path, **options).split([0.8, 0.2], seed=3)]

    write(tmp_path, "m", range(200), kind), write(tmp_path, "n", range(200, 300), kind)
    train, test = parts()
    assert (len(train), len(test), sorted(train + test)) == (240, 60, list(range(300)))
    (
        write(tmp_path, "a", range(1000, 1137), kind),
        write(tmp_path, "m", [*range(200), *range(2000, 2033)], kind),
    )
    grown = parts()
    assert [[n for n in part if n < 300] for part in grown] == [train, test]
    assert parts(filter=[("third", "!=", 1)]) == [[n for n in part if n % 3 != 1] for part in grown]


def test_a_copy_on_s3_and_other_columns_have_the_same_sides_and_another_seed_has_not(
    server, tmp_path, bucket
):
    write(tmp_path, "a", range(100))
    held_out = ids(Dataset(tmp_path).split([4, 1])[1], server)
    for same in Dataset(bucket.put(tmp_path)), Dataset(tmp_path / "a.parquet", columns=["id"]):
        assert ids(same.split([4, 1])[1], server) == held_out
    assert ids(Dataset(tmp_path).split([4, 1], seed=1)[1], server) != held_out


def test_a_second_split_shares_out_the_firsts_side_and_selections_move_no_row(server, tmp_path):
    write(tmp_path, "a", range(400))

    def parts(data):
        return [ids(part, server) for part in data.split([0.8, 0.2])[1].split([1, 1])]

    whole = parts(Dataset(tmp_path))
    assert list(map(len, whole)) == [40, 40]
    assert sorted(whole[0] + whole[1]) == ids(Dataset(tmp_path).split([0.8, 0.2])[1], server)
    narrowed = Dataset(tmp_path, filter=[("id", ">=", 50)]).select(slice(None, None, 2))
    assert parts(narrowed) == [[n for n in part if n >= 50 and n % 2 == 0] for part in whole]


def test_files_that_are_rows_keep_their_sides(server, tmp_path):
    def held_out(numbers):
        for number in numbers:
            np.save(tmp_path / f"{number}.npy", np.array([number]))
        parts = Dataset(tmp_path, format="npy-files").split([0.7, 0.3])
        train, test = (set(read_all(part, 64, server=server)["data"][:, 0].tolist()) for part in parts)
        assert not train & test and len(train | test) == len(list(tmp_path.iterdir()))
        return test

    first = held_out(range(0, 400, 2))
    assert 40 < len(first) < 80
    assert {number for number in held_out(range(1, 100, 2)) if number % 2 == 0} == first


def test_a_python_source_keeps_its_sides_as_it_grows():
    def held_out(rows):
        return ids(Dataset.from_indexable([{"id": n} for n in range(rows)], workers=1).split([4, 1])[1], None)

    first = held_out(50)
    assert len(first) == 10 and [n for n in held_out(77) if n < 50] == first


def test_flat_tokens_are_split_by_packed_rows_unless_those_overlap(server, tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(81))
    parts = Dataset(path, pack=Pack("data", 5, stride=4)).split([3, 1])
    firsts = [read_all(part, server=server)["data"][:, 0].tolist() for part in parts]
    assert (len(firsts[1]), sorted(firsts[0] + firsts[1])) == (5, list(range(0, 80, 4)))
    for exact in False, True:
        with pytest.raises(ValueError, match=r"share 2 of them.*select"):
            len(
                Loader(
                    Dataset(path, pack=Pack("data", 5, stride=3, remainder="drop")).split(
                        [3, 1], exact=exact
                    )[0],
                    server=server,
                )
            )


def test_flat_tokens_whose_rows_span_shards_need_an_exact_split(server, tmp_path):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", np.arange(10))
    data = Dataset(tmp_path, pack=Pack("data", 4, remainder="carry"))
    assert Loader(data.split([4, 1], exact=True)[0], server=server).num_rows == 4
    with pytest.raises(ValueError, match="exact=True"):
        len(Loader(data.split([4, 1])[0], server=server))


def test_a_dataset_with_no_rows_is_refused_until_that_is_accepted(server, tmp_path):
    pq.write_table(pa.table({"id": [1, 2], "t": [[1], [2]]}), path := tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": pa.array([], pa.int64())}), nothing := tmp_path / "b.parquet")
    for words, make in {
        "filter": lambda **more: Dataset(path, filter=[("id", ">", 2)], **more),
        "split": lambda **more: Dataset(path, **more).split([1, 0])[1],
        "pack": lambda **more: Dataset(path, pack=Pack("t", 3), **more),
        "written": lambda **more: Dataset(nothing, **more),
    }.items():
        with pytest.raises(DataError, match=rf'no rows.*{words}.*accept=\["empty"\]'):
            len(Loader(make(), server=server))
        assert list(Loader(make(accept=["empty"]), server=server)) == []
    idle = Mix({"a": (Dataset(path), 1), "b": (Dataset(path, filter=[("id", ">", 2)]), 0)})
    assert len(Loader(idle, server=server)) == 2
