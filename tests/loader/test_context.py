"""`Context`: each row with its neighbours, checked against plain Python over the columns as written."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import (
    Batching,
    Context,
    DataError,
    Dataset,
    Denied,
    Loader,
    NotFound,
    Pack,
    Shuffle,
    StateMismatch,
    ops,
)
from tests.support import writers
from tests.support.numbered import ranks
from tests.support.reading import read_all, read_table, row_numbers

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")


def expected_rows(episodes, context, keep=lambda row: True):
    """For each row that stays: its stored number, and for each column the stored rows and which are real."""
    runs = np.cumsum([0, *(a != b for a, b in itertools.pairwise(episodes))]) * bool(context.by)
    for row, run in enumerate(runs):
        own = np.flatnonzero(runs == run)
        asked = {name: [row + offset for offset in offsets] for name, offsets in context.offsets.items()}
        real = {name: [each in own for each in rows] for name, rows in asked.items()}
        if keep(row) and (context.edges == "repeat" or all(map(all, real.values()))):
            yield row, {name: np.clip(rows, own[0], own[-1]).tolist() for name, rows in asked.items()}, real


def write(kind, folder, episodes, dice):
    """Shards of unequal sizes, some empty. Gives what to open."""
    numbers = np.arange(len(episodes))
    edges = [0, *sorted(dice.choices(range(len(episodes)), k=3)), len(episodes)]
    for shard, (start, stop) in enumerate(itertools.pairwise(edges)):
        own, stem = numbers[start:stop], folder / f"part{'abcd'[shard]}"
        columns = {"id": own, "episode": episodes[start:stop], "x": own * 2, "y": own * 3}
        rows = pa.table(columns).to_pylist()
        if kind == "parquet":
            pq.write_table(pa.table(columns), f"{stem}.parquet", row_group_size=dice.choice([3, 40, 70]))
        elif kind == "npz":
            np.savez(stem, **columns)
        elif rows:
            writers.write_jsonl(stem.with_name(f"{stem.name}.{kind}"), rows)
    return folder


@pytest.mark.parametrize("seed", range(16))
def test_contexts_hold_the_stored_neighbours_on_disk_and_on_s3(server, tmp_path, bucket, seed):
    dice = random.Random(seed)
    episodes = np.repeat(np.arange(14) % 3, [dice.choice([1, 2, 7, 40, 70]) for _ in range(14)])
    source = write(["parquet", "npz", "jsonl", "jsonl.gz"][seed % 4], tmp_path, episodes, dice)
    if seed // 4 % 2:
        source = bucket.uri
        for path in tmp_path.iterdir():
            bucket.put(path)
    offsets = {"x": dice.choice([[-1, 0], [0], [2, -3, 2]]), "y": dice.choice([range(4), [-2], [5, 1]])}
    context = Context(
        offsets, by=dice.choice(["episode", "episode", None]), edges=dice.choice(["drop", "repeat"])
    )
    filtered = dice.random() < 0.4
    data = Dataset(source, context=context, filter=[("episode", "!=", 1)] if filtered else None)
    expected = []
    for row, stored, real in expected_rows(episodes, context, lambda row: not filtered or episodes[row] != 1):
        values = {"x": [2 * n for n in stored["x"]], "y": [3 * n for n in stored["y"]]}
        marks = {f"{name}_real": own for name, own in real.items() if context.edges == "repeat"}
        expected.append({"id": row, "episode": episodes[row], **values, **marks})
    shuffle = dice.choice([False, True, Shuffle(window_rows=60), Shuffle(block_rows=5, window_rows=30)])
    assert read_table(data, shuffle=shuffle, server=server) == expected


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """Episodes of 50 rows, in row groups of 64."""
    numbers = np.arange(400)
    columns = {
        "episode": [f"episode {n // 50}" for n in numbers],
        "state": pa.FixedSizeListArray.from_arrays(np.repeat(numbers, 3).astype(np.float32), 3),
        "note": [None if n % 4 == 0 else f"note {n}" for n in numbers],
        "path": [[n] * (n % 3) for n in numbers.tolist()],
        "time": pa.array(numbers, pa.timestamp("ms", "UTC")),
    }
    pq.write_table(
        pa.table(columns), path := tmp_path_factory.mktemp("robot") / "a.parquet", row_group_size=64
    )
    return path


def test_columns_of_any_type_get_a_first_axis_and_go_through_ops(server, robot):
    context = Context({name: [-1, 0] for name in ("state", "note", "path", "time")}, by="episode")
    stored = pq.read_table(robot).to_pylist()
    expected = [
        {name: [before[name], value] if name in context.offsets else value for name, value in row.items()}
        for before, row in itertools.pairwise(stored)
        if before["episode"] == row["episode"]
    ]
    assert read_table(Dataset(robot, context=context), shuffle=True, server=server) == expected
    data = Dataset(
        robot, columns=["state"], context=Context({"state": range(4)}), ops=[ops.Normalize("state", 0, 2)]
    )
    found = read_all(data, server=server)["state"]
    np.testing.assert_array_equal(
        found, np.add.outer(np.arange(397), np.arange(4))[..., None].repeat(3, 2) / 2
    )


def test_a_split_keeps_whole_episodes_and_any_other_is_refused(server, robot):
    data = Dataset(robot, columns=["state"], context=Context({"state": range(8)}, by="episode"))
    parts = [read_all(part, server=server)["state"][..., 0] for part in data.split([1, 1], by="episode")]
    assert sorted(np.concatenate([np.unique(part) for part in parts])) == list(range(400))
    for make in (
        lambda: data.split([1, 1]),
        lambda: data.split([1, 1], exact=True),
        lambda: data.split([1, 1], by="time"),
        lambda: Dataset(robot, context=Context({"state": [0, 1]})).split([1, 1], by="episode"),
    ):
        with pytest.raises(ValueError, match='by="episode"'):
            make()


def test_it_resumes_on_other_ranks_and_on_s3_but_not_with_another_reach(server, robot, bucket):
    def data(source=robot, ahead=4):
        return Dataset(source, context=Context({"state": range(-1, ahead)}, by="episode"))

    bucket.put(robot)
    options = {"shuffle": Shuffle(window_rows=130), "server": server}
    with ranks(data(), 5, 2, **options) as loaders:
        seen = [row for loader in loaders for rows in row_numbers(loader.steps(11)) for row in rows]
        state = loaders[0].state_dict()
        assert loaders[0].locate(46) == [{"shard": str(robot), "row": 51}]
    with ranks(data(f"{bucket.uri}/a.parquet"), 4, 3, **options) as loaders:
        for loader in loaders:
            loader.load_state_dict(state)
            seen += itertools.chain(*row_numbers(loader))
    assert sorted(seen) == list(range(8 * 46))
    with Loader(data(ahead=5), 4, **options) as loader, pytest.raises(StateMismatch, match="Context"):
        loader.load_state_dict(state)


def test_it_goes_with_batching(server, robot):
    data = Dataset(robot, context=Context({"state": [0, 9]}, by="episode"))
    with Loader(data, Batching(16, same="episode"), shuffle=True, server=server) as loader:
        batches = [batch["state"][..., 0] for batch in loader]
    assert {len(np.unique(batch // 50)) for batch in batches} == {1}
    assert sorted(np.concatenate(batches)[:, 1]) == [n for n in range(400) if n % 50 >= 9]


def test_samples_of_other_shapes_and_bad_neighbours_are_bad_rows(server, tmp_path):
    for number in range(6):
        np.save(tmp_path / f"{number}.npy", np.full(2 + number // 4, number))
    (tmp_path / "1.npy").write_bytes((tmp_path / "1.npy").read_bytes()[:-1])
    options = {"format": "npy-files", "context": Context({"data": [0, 1]}), "ops": [ops.Ragged("data")]}
    with Loader(Dataset(tmp_path, on_error="fill", **options), 5, server=server) as loader:
        [batch] = loader
    assert batch.index.tolist() == [-1, -1, 2, -1, 4]
    assert batch["data"][4].tolist() == [[4, 4, 4], [5, 5, 5]]


def test_mistakes_name_their_cure(server, robot):
    for error, words, context in (
        (NotFound, "Did you mean 'state'", Context({"states": [0]})),
        (NotFound, "Did you mean 'episode'", Context({"state": [0]}, by="episodes")),
        (DataError, "offsets fit", Context({"state": [0, 50]}, by="episode")),
    ):
        with (
            pytest.raises(error, match=words),
            Loader(Dataset(robot, context=context), server=server) as loader,
        ):
            len(loader)
    for error, words, make in (
        (TypeError, "counts rows", lambda: Context({"state": [-0.1, 0.0]})),
        (TypeError, "list or range", lambda: Context({"state": 4})),
        (ValueError, "at least 1", lambda: Context({"state": []})),
        (
            ValueError,
            "Leave prune out",
            lambda: Dataset(robot, context=Context({"state": [0, 1]}), filter=[("day", "!=", 1)], prune=True),
        ),
        (ValueError, "pack", lambda: Dataset(robot, context=Context({"path": [0]}), pack=Pack("path", 2))),
    ):
        with pytest.raises(error, match=words):
            make()


def test_pruning_is_advised_only_where_it_is_allowed(server, tmp_path):
    for day in 1, 2:
        (tmp_path / f"day={day}").mkdir()
        pq.write_table(pa.table({"x": [1, 2]}), tmp_path / f"day={day}/a.parquet")
    (tmp_path / "day=1/a.parquet").write_text("damaged")
    for by in "day", None:
        data = Dataset(tmp_path, filter=[("day", "==", 2)], context=Context({"x": [0, 1]}, by=by))
        with pytest.raises(DataError) as caught:
            read_all(data, server=server)
        assert ("prune=True" in str(caught.value)) == bool(by)
    with pytest.raises(NotFound, match="'x'"):
        read_all(Dataset(tmp_path / "day=2", columns=["day"], context=data.context), server=server)


def test_a_config_gives_one_and_a_caller_gets_no_hidden_rows_by_one(serve, robot, tmp_path):
    (config := tmp_path / "server.toml").write_text(f"""
        datasets.pairs = {{source = "{robot}", context = {{offsets = {{state = [0, 1]}}, by = "episode"}}}}
        datasets.some = {{source = "{robot}", filter = [["note", "==", "note 5"]]}}
    """)
    address = serve("--config", config).address
    assert read_all("pairs", server=address)["state"].shape == (392, 2, 3)
    with Loader(Dataset("pairs", columns=["episode"]), 400, server=address) as loader:
        assert [(list(batch), len(batch.index)) for batch in loader] == [(["episode"], 392)]
    with pytest.raises(Denied, match="would show the others"):
        read_all(Dataset("some", context=Context({"state": [1]})), server=address)
    with pytest.raises(ValueError, match='by="episode"'):
        read_all(Dataset("pairs").split([1, 1])[0], server=address)
