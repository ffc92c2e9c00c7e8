"""Counting a run in steps, and looking rows up: steps, skip, take, locate, schema and repr."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import Dataset, Loader, Mix, Pack, Server, ops
from tests.support.numbered import numbered


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("steps"), [10, 7], width=40)


def places(batches):
    return [(batch.epoch, batch.step, batch.index.tolist()) for batch in batches]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(["steps", "skip"]), st.integers(0, 9)), max_size=5),
    st.sampled_from(["plain", "drop_last", "mix", "named", "sampler"]),
)
def test_steps_and_skips_follow_one_endless_run(server, folder, moves, kind):
    data = {"mix": Mix([(folder, 1), (folder, 2)], rows=17), "named": Mix({"a": (folder, 1)})}.get(
        kind, folder
    )
    options = {"batch_size": 2, "shuffle": True, "drop_last": kind == "drop_last", "rank": 1, "world_size": 2}
    options = {"batch_sampler": [[3], [1, 2], [5]]} if kind == "sampler" else options
    with Loader(data, server=server, **options) as whole, Loader(data, server=server, **options) as loader:
        expected, at = places(itertools.islice(whole.repeat(), 50)), 0
        for move, count in moves:
            if move == "skip":
                loader.skip(count)
            else:
                assert places(loader.steps(count)) == expected[at : at + count]
            at += count
        if moves and moves[-1][0] == "skip":
            assert places(itertools.islice(loader, 1)) == [expected[at]]


def test_steps_keep_their_stream_and_a_plain_loop_then_begins_the_next_epoch(server, folder):
    with Loader(folder, 2, server=server) as loader:
        assert len(loader.steps(3)) == 3
        assert [batch.step for _ in range(3) for batch in loader.steps(1)] == [0, 1, 2]
        assert places(loader)[0] == (1, 0, [0, 1])
    with Loader(Dataset.from_iterable(range(5)), 2) as loader:
        assert [batch["data"].tolist() for count in (1, 3) for batch in loader.steps(count)] == [
            [0, 1],
            [2, 3],
            [4],
            [0, 1],
        ]
        with pytest.raises(TypeError, match="iterable"):
            loader.skip(1)


def test_skip_reads_nothing(serve, tmp_path):
    with Loader(numbered(tmp_path / "data", [10]), 2, server=serve().address) as loader:
        assert loader.num_rows == 10
        (tmp_path / "data" / "0.npy").unlink()
        loader.skip(10**9 + 2)
        assert (loader.epoch, loader.state_dict()["position"]) == (2 * 10**8, 4)


def test_take_gives_the_rows_as_the_epoch_does_and_moves_nothing(either_server, folder):
    data = Dataset(folder, ops=[ops.Crop("data", (2,))])
    with Loader(data, 4, shuffle=True, pad_last=True, server=either_server) as loader:
        batches = iter(loader)
        first, state = next(batches), loader.state_dict()
        assert loader.take([16, 0, 16])["data"].tolist() == [[16, 16], [0, 0], [16, 16]]
        assert loader.take(first.index).to_arrow() == first.to_arrow().select(["data"])
        assert loader.schema == first.to_arrow().schema
        assert loader.state_dict() == state and next(batches).step == 1
        for rows, error in ([17], ValueError), ([-1], ValueError), ([], ValueError), ([0.5], TypeError):
            with pytest.raises(error):
                loader.take(rows)


def test_locate_names_the_shard_and_the_stored_row(server, folder, tmp_path):
    table = pa.table({"n": range(4), "t": [[1, 2, 3], [4], [], [5, 6, 7, 8]]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=2)
    with Loader(
        Dataset(path, filter=[("n", "!=", 1)], pack=Pack("t", 2, stride=2)).select([0, 2]), server=server
    ) as loader:
        assert loader.locate(1) == [
            {"shard": str(path), "row": 0, "start": 2, "stop": 3},
            {"shard": str(path), "row": 3, "start": 0, "stop": 1},
        ]
    with Loader(Mix({"a": (folder / "1.npy", 1), "b": (folder, 1)}), server=server) as loader:
        assert (
            loader.locate(12, "b")
            == loader.locate(np.int64(2), np.int32(0))
            == [{"shard": str(folder / "1.npy"), "row": 2}]
        )
        for arguments, words in (
            ((0,), "within its source"),
            ((7, 0), "has 7"),
            ((-1, 0), "filler"),
            ((0, "c"), "one of"),
        ):
            with pytest.raises(ValueError, match=words):
                loader.locate(*arguments)


def test_the_repr_says_what_and_where_without_opening_or_a_token(server, folder):
    data = Dataset("nowhere/*.parquet", filter=[("a", "==", 1)], ops=[ops.Cast("a", "f4")]).split([1, 1])[0]
    assert repr(Loader(data, 8, shuffle=True, server=Server("127.0.0.1:1", token="secret"))) == (
        "Loader('nowhere/*.parquet' | filter | split | Cast, batch_size=8, shuffle=True, seed=0, epoch=0, "
        "step=0, server='127.0.0.1:1')"
    )
    with Loader(folder, 2, server=server) as loader:
        list(loader.steps(3))
        assert "rows=17, rank=0, world_size=1, epoch=0, step=3" in repr(loader)
