"""Hash, Lookup and Jagged, and ops on a list of columns."""

import pickle
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, Loader, Mix, ops
from tests.ops.data import lists, npz, parquet, run, same, samples

BUCKETS = 1_000_003
WORDS = ["", "a", "12345678", "123456789", "naïve ☃", "a\0", "x" * 100]


@pytest.fixture(scope="module")
def bucket_of():
    """The hash as the manual defines it."""
    page, names = (Path(__file__).parents[2] / "docs/ops.md").read_text(), {}
    exec(next(code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "def bucket" in code), names)
    return names["bucket"]


def test_the_hash_is_frozen(tmp_path, server):
    path = parquet(tmp_path, text=["", "user 1", "a longer name than a word"], n=[0, -1, 2**40])
    found = run(server, path, ops.Hash(["text", "n"], BUCKETS))
    assert (found["text"].tolist(), found["n"].tolist()) == ([939046, 752057, 153809], [4995, 55612, 661465])


@settings(max_examples=15)
@given(st.lists(st.tuples(st.text(max_size=30), st.integers(-(2**63), 2**63 - 1)), min_size=1, max_size=12))
def test_the_hash_is_the_documented_one(tmp_path_factory, shared_server, bucket_of, rows):
    texts, numbers = zip(*rows, strict=True)
    path = parquet(tmp_path_factory.mktemp("hash"), text=texts, n=numbers)
    found = run(shared_server.address, path, ops.Hash(["text", "n"], 2**63 - 1))
    same(found["text"], [bucket_of(text, 2**63 - 1) for text in texts])
    same(found["n"], [bucket_of(number, 2**63 - 1) for number in numbers])


def test_a_value_has_one_id_however_it_is_stored(tmp_path, server, bucket_of):
    ids = [bucket_of(word, BUCKETS) for word in WORDS]
    columns = {
        "large": pa.array(WORDS, pa.large_string()),
        "bytes": [word.encode() for word in WORDS],
        "coded": pa.array(WORDS).dictionary_encode(),
        "lists": [None, *(WORDS[:n] for n in range(6))],
        "pairs": pa.array([[word, "a"] for word in WORDS], pa.list_(pa.string(), 2)),
        "deep": [[[word], []] for word in WORDS],
        "small": pa.array(range(-3, 4), pa.int8()),
    }
    found = run(
        server, parquet(tmp_path, **columns), ops.Hash(list(columns), BUCKETS), shuffle=True, batch_size=3
    )
    for name in "large", "bytes", "coded":
        same(found[name], ids)
    assert lists(found["lists"]) == [None, *(ids[:n] for n in range(6))]
    same(found["pairs"], [[each, ids[1]] for each in ids])
    assert [lists(row) for row in found["deep"]] == [[[each], []] for each in ids]
    same(found["small"], [bucket_of(n, BUCKETS) for n in range(-3, 4)])

    arrays = npz(tmp_path, text=np.array(WORDS[:4]).reshape(2, 2))
    same(run(server, arrays, ops.Hash("text", BUCKETS))["text"], np.reshape(ids[:4], (2, 2)))
    ragged = samples(tmp_path, [np.arange(n, dtype="u2") for n in range(1, 4)])
    found = run(server, ragged, ops.Hash("data", BUCKETS), ops.Ragged("data"), format="npy-files")
    assert lists(found["data"]) == [[bucket_of(n, BUCKETS) for n in range(stop)] for stop in range(1, 4)]


@pytest.mark.parametrize("size", [3, 500])
def test_lookup_gives_places_in_the_vocabulary(tmp_path, server, size):
    words, numbers = [f"word {n}" for n in range(size)][::-1], [2**64 - 1, *range(size)]
    path = parquet(
        tmp_path,
        word=["word 0", "word 2", "other", None],
        words=[["word 1", "?"], [], None, [None]],
        n=[0, -1, 2, None],
        unsigned=pa.array([2**64 - 1, 1, 2**63, 0], pa.uint64()),
    )
    both = (
        ops.Lookup(["word", "words"], words, default=-7),
        ops.Lookup(["n", "unsigned"], numbers, default=999),
    )
    found = run(server, path, *both)
    same(found["word"], [words.index("word 0"), words.index("word 2"), -7, -7])
    assert lists(found["words"]) == [[words.index("word 1"), -7], [], None, [-7]]
    same(found["n"], [1, 999, 3, 999])
    same(found["unsigned"], [0, 2, 999, 1])


@pytest.mark.parametrize(
    ("values", "op", "message"),
    [
        (["a", "b", "c"], ops.Lookup("x", ["a", "c"]), "'b', which is not in the vocabulary"),
        ([[1], [1, 5], []], ops.Lookup("x", [1]), "5, which is not in the vocabulary"),
        (["a", None, "c"], ops.Hash("x", 5), "null.*FillNull"),
        ([[1], [2, None], None], ops.Hash("x", 5), "null.*FillNull"),
        ([[1], [2, None], None], ops.Jagged("x"), "null.*FillNull"),
    ],
)
def test_a_value_with_no_id_makes_its_row_bad(tmp_path, server, values, op, message):
    path = parquet(tmp_path, x=values)
    with pytest.raises(DataError, match=f"row 1.*{message}"):
        run(server, path, op)
    with Loader(Dataset(path, ops=[op], on_error="fill"), 3, server=server) as loader:
        assert [batch.index.tolist() for batch in loader] == [[0, -1, 2]]


def test_jagged_gives_values_and_offsets_for_each_batch_and_part(tmp_path, either_server):
    stored = [None if n % 7 == 3 else [n] * (n % 4) for n in range(50)]
    path = parquet(tmp_path, x=pa.array(stored, pa.list_(pa.int32())), n=range(50))
    options = {"batches_per_step": 2, "shuffle": True, "pad_last": True, "server": either_server}
    with Loader(Dataset(path, ops=[ops.Jagged("x")]), 3, **options) as loader:
        steps = list(loader)
    for batch in [*steps, *steps[3].parts(), pickle.loads(pickle.dumps(steps[4]))]:
        expected = [stored[n] or [] for n in batch["n"]]
        assert list(batch) == ["x_values", "x_offsets", "n"] and "x" not in batch
        same(batch["x_values"], np.array([n for row in expected for n in row], np.int32))
        same(batch["x_offsets"], np.cumsum([0, *map(len, expected)]))
        assert batch.to_arrow()["x"].to_pylist() == expected


def test_jagged_takes_arrays_and_single_rows(tmp_path, server):
    cells = [np.full((n, 2), n, np.float32) for n in (2, 0, 1)]
    data = Dataset(samples(tmp_path, cells), format="npy-files", ops=[ops.Jagged("data")])
    with Loader(data, 3, server=server) as loader, Loader(data, None, server=server) as singly:
        [batch], row = loader, next(iter(singly))
    same(batch["data_values"], np.concatenate(cells))
    same(batch["data_offsets"], [0, 2, 2, 3])
    same(row["data_values"], cells[0])
    same(row["data_offsets"], [0, 2])


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([ops.Jagged("x"), ops.Cast("x", "int8")], "Jagged has taken it"),
        ([ops.Jagged("x"), ops.Cast("x_values", "int8")], "Jagged has taken it"),
        ([ops.Jagged("x"), ops.Rename("real", "x_offsets")], "one already"),
        ([ops.Rename("real", "x_values"), ops.Jagged("x")], "one already"),
        ([ops.Jagged("real")], "takes lists"),
        ([ops.Hash("real", 4)], "takes strings, integers"),
        ([ops.Lookup("x", ["a"])], "vocabulary holds strings"),
    ],
)
def test_what_cannot_work_is_refused_on_opening(tmp_path, server, listed, message):
    with pytest.raises(DataError, match=message):
        len(Loader(Dataset(parquet(tmp_path, x=[[1]], real=[0.5]), ops=listed), server=server))


def test_a_mix_must_be_jagged_throughout(tmp_path, server):
    path = parquet(tmp_path, x=[[1]])
    with pytest.raises(DataError, match="Make them agree"):
        len(Loader(Mix([(path, 1), (Dataset(path, ops=[ops.Jagged("x")]), 1)]), server=server))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.Hash("x", 0),
        lambda: ops.Hash(["x", "x"], 2),
        lambda: ops.Lookup("x", []),
        lambda: ops.Lookup("x", ["a", "a"]),
        lambda: ops.Lookup("x", ["a", 1]),
        lambda: ops.Lookup("x", {"a": 1}),
        lambda: ops.Lookup("x", {"a", "b"}),
        lambda: ops.Cast([], "int8"),
    ],
)
def test_bad_arguments_raise_where_they_are_written(make):
    with pytest.raises((TypeError, ValueError), match=r"buckets|column|vocabulary"):
        make()


def test_a_list_of_columns_counts_as_one_op(tmp_path, server):
    grid = pa.FixedSizeListArray.from_arrays(np.arange(900), 100)
    path = parquet(
        tmp_path, a=[1, None, 3] * 3, b=[None, 5, 6] * 3, p=[[1], [], [2, 3]] * 3, q=[[4]] * 9, grid=grid
    )
    both = [ops.FillNull(["a", "b"], 0), ops.Cast(["a", "b"], "float32"), ops.Pad(["p", "q"], 2, value=9)]
    one = [ops.FillNull("a", 0), ops.Cast("a", "float32"), ops.Pad("p", 2)]
    found = run(server, path, *both, ops.Crop("grid", 3))
    same(found["a"], np.float32([1, 0, 3] * 3))
    same(found["b"], np.float32([0, 5, 6] * 3))
    same(found["p"], [[1, 9], [9, 9], [2, 3]] * 3)
    same(found["q_length"], [1] * 9)
    same(found["grid"], run(server, path, *one, ops.Crop("grid", 3), ops.Nullable("b"))["grid"])


def test_arrow_lists_hold_only_their_own_values(tmp_path, server):
    numbers = range(300)
    columns = {
        "flat": [[n] * (n % 3) for n in numbers],
        "holes": [None if n % 5 == 0 else [n] for n in numbers],
        "deep": [[[n], [n, n]] for n in numbers],
        "record": [{"inner": [n]} for n in numbers],
        "pairs": pa.array([[str(n), ""] for n in numbers], pa.list_(pa.string(), 2)),
    }
    with Loader(parquet(tmp_path, **columns), 4, output="arrow", server=server) as loader:
        batches = list(loader)
    assert pa.Table.from_batches(batches).to_pydict() == pa.table(columns).to_pydict()
    for batch in batches:
        batch.validate(full=True)
        nested = batch["deep"].values, batch["record"].field("inner")
        for column in batch["flat"], batch["holes"], batch["deep"], batch["pairs"], *nested:
            assert column.values == column.flatten()
