"""Cast, Normalize, Reinterpret, FillNull, Nullable, Rename and Stack."""

import datetime as dt
from decimal import Decimal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

from batchwire import DataError, Dataset, Loader, NotFound, ops
from tests.ops.data import corpus_entry, lists, npz, parquet, run, same, samples
from tests.support import corpus


def test_a_chain_of_ops_reaches_the_output(either_server, tmp_path):
    x, y = np.arange(120, dtype=np.int16).reshape(20, 2, 3), np.arange(20)
    found = run(
        either_server,
        npz(tmp_path, x=x, y=y, z=-y),
        ops.Cast("x", "float64"),
        ops.Rename("x", "t"),
        ops.Normalize("t", 1, 2),
        ops.Rename("y", "x"),
        ops.Rename("t", "y"),
        shuffle=True,
    )
    assert list(found) == ["y", "x", "z"]
    same(found["y"], (x - 1) / 2)
    same(found["x"], y)
    same(found["z"], -y)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([0, 255]), "uint8"),
        (np.array([-(2.0**63), 2.0**62]), "int64"),
        (np.array([3, -4], np.float16), "int32"),
        (np.array([1.5, -2.25]), "bfloat16"),
        (np.array([True, False]), "float32"),
        (np.array([0, 2**63 - 1], np.uint64), "int64"),
        (np.array(["2020-01-01", "1960-01-01"], "M8[s]"), "int64"),
    ],
)
def test_cast_converts_as_numpy_does(server, tmp_path, values, dtype):
    same(run(server, npz(tmp_path, x=values), ops.Cast("x", dtype))["x"], values.astype(dtype))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([1, 256]), "uint8"),
        (np.array([1, -1], np.int8), "uint64"),
        (np.array([1, 2**63], np.uint64), "int64"),
        (np.array([1, 2.5]), "int64"),
        (np.array([1, np.nan]), "int64"),
        (np.array([1, np.inf], np.float16), "int64"),
        (np.array([1, 2.0**63]), "int64"),
        (np.array([1, 2.0**31], np.float32), "int32"),
        (np.array([1, "NaT"], "m8[s]"), "int64"),
        (np.array(["NaT", "9999-01-01"], "M8[D]"), "datetime64[ns]"),
    ],
)
def test_cast_never_wraps_or_truncates(server, tmp_path, values, dtype):
    with pytest.raises(DataError, match=r"(?s)(?=.*[Rr]ow 1 )(?=.*'x'.*cannot hold)"):
        run(server, npz(tmp_path, x=values), ops.Cast("x", dtype))


def test_cast_of_nulls_gives_nan_in_floats_and_keeps_them_in_integers(server, tmp_path):
    path = parquet(tmp_path, x=[1, None, 3], v=[[1, None], None, []])
    found = run(server, path, ops.Cast("x", "float32"), ops.Cast("v", "float32"))
    same(found["x"], np.array([1, np.nan, 3], np.float32))
    same(found["v"][0], np.array([1, np.nan], np.float32))
    assert lists(found["v"][1:]) == [None, []]
    same(run(server, path, ops.Cast("x", "int8"), ops.FillNull("x", -1))["x"], np.array([1, -1, 3], np.int8))


def test_fill_null_finds_the_nulls_that_earlier_ops_turned_into_nan(server, tmp_path):
    path = parquet(tmp_path, x=[1, None, 3], y=[None, 2.0, 4.0], stored=[np.nan, 1, 2])
    cast = ops.Cast(["x", "y", "stored"], "float32")
    found = run(server, path, cast, ops.FillNull(["x", "y", "stored"], 0))
    same(
        np.stack([found["x"], found["y"], found["stored"]]),
        np.float32([[1, 0, 3], [0, 2, 4], [np.nan, 1, 2]]),
    )
    scaled = cast, ops.Stack(["x", "y"], "z"), ops.Normalize("z", 1, 2), ops.FillNull("z", -1)
    same(run(server, path, *scaled)["z"], np.float32([[0, -1], [-1, 0.5], [1, 1.5]]))


def test_cast_reads_decimals_and_digits(server, tmp_path):
    path = parquet(tmp_path, d=[Decimal("1.50"), None], s=["007", "12"], bad=["1", "one"])
    found = run(server, path, ops.Cast("d", "float64"), ops.Cast("s", "int16"))
    same(found["d"], [1.5, np.nan])
    same(found["s"], np.array([7, 12], np.int16))
    with pytest.raises(DataError, match="'one'"):
        run(server, path, ops.Cast("bad", "int16"))


@pytest.mark.parametrize(("stored", "result"), [("u1", "f4"), ("f2", "f4"), ("i8", "f4"), ("f8", "f8")])
def test_normalize_gives_float32_unless_wider(server, tmp_path, stored, result):
    x = np.arange(48).reshape(2, 2, 4, 3).astype(stored)
    found = run(server, npz(tmp_path, x=x), ops.Normalize("x", [1, 2, 3], [2, 4, 8]))["x"]
    same(found, ((x - np.array([1, 2, 3])) / [2, 4, 8]).astype(result))


def test_normalize_finds_channels_that_come_first(server, tmp_path):
    x = np.arange(48, dtype=np.float32).reshape(2, 3, 2, 4)
    found = run(server, npz(tmp_path, x=x), ops.Normalize("x", [1, 2, 3], 2))["x"]
    same(found, (x - np.float32([1, 2, 3])[:, None, None]) / 2)


def test_normalize_keeps_the_differences_of_large_integers(server, tmp_path):
    x = np.arange(3) + 1_700_000_000
    same(run(server, npz(tmp_path, x=x), ops.Normalize("x", x[0], 1))["x"], np.float32([0, 1, 2]))


def test_reinterpret_reads_bfloat16_in_every_form(either_server, tmp_path):
    x = np.linspace(-3, 3, 40).astype(ml_dtypes.bfloat16).reshape(10, 4)
    fixed = pa.array([row.tobytes() for row in x], pa.binary(8))
    for path in (
        npz(tmp_path, x=x.view("V2")),
        npz(tmp_path, x=x.view(np.uint16)),
        npz(tmp_path, x=x.view(np.uint8)),
        parquet(tmp_path, x=fixed),
    ):
        same(run(either_server, path, ops.Reinterpret("x", "bfloat16"))["x"], x)


def test_reinterpret_reads_bytes_of_any_length_and_order(server, tmp_path):
    path = parquet(tmp_path, x=[b"\0\1\0\2", b"", None], odd=[b"ab", b"abc", b""])
    assert lists(run(server, path, ops.Reinterpret("x", ">u2"))["x"]) == [[1, 2], [], None]
    with pytest.raises(DataError, match="does not divide"):
        run(server, path, ops.Reinterpret("odd", "uint16"))


def test_reinterpret_reads_the_corpus_bfloat16(server):
    path, expected = corpus_entry("numpy", "bfloat16.npy")
    found = run(server, path, ops.Reinterpret("data", "bfloat16"))["data"]
    assert corpus.digest(found.astype(np.float32)) == expected["as_bfloat16"]["array"]["sha256"]


def test_fill_null_fills_every_kind_of_column(either_server, tmp_path):
    day = dt.datetime(2020, 1, 2)
    path = parquet(
        tmp_path,
        n=[2**62 + 1, None, 3],
        f=[np.nan, None, 1.0],
        b=[None, False, True],
        t=[None, day, day],
        s=["a", None, ""],
        d=pa.array(["a", None, "a"]).dictionary_encode(),
        v=[[1, None], None, [3]],
        w=[[1], None, []],
        m=pa.array([[1, None], [None, None], [5, 6]], pa.list_(pa.int8(), 2)),
        whole=[1, 2, 3],
    )
    fills = {
        "n": -1,
        "f": 0,
        "b": True,
        "t": day,
        "s": "?",
        "d": "?",
        "v": 0,
        "w": [7, 8],
        "m": 9,
        "whole": 0,
    }
    found = run(either_server, path, *(ops.FillNull(*fill) for fill in fills.items()), ops.Ragged("v"))
    same(found["n"], [2**62 + 1, -1, 3])
    same(found["f"], [np.nan, 0, 1])
    same(found["b"], [True, False, True])
    same(found["t"], np.array([day] * 3, "M8[us]"))
    same(found["m"], np.int8([[1, 9], [9, 9], [5, 6]]))
    same(found["whole"], [1, 2, 3])
    assert (found["s"].tolist(), found["d"].tolist()) == (["a", "?", ""], ["a", "?", "a"])
    assert lists(found["v"]) == [[1, 0], [], [3]]
    assert [list(row) for row in found["w"]] == [[1], [7, 8], []]


def test_nullable_masks_nulls_and_rounds_nothing(either_server, tmp_path):
    pairs = pa.array([[1, None], [3, 4], [None, 6]], pa.list_(pa.int8(), 2))
    path = parquet(tmp_path, n=[2**62 + 1, None, 3], whole=[1, 2, 3], pairs=pairs)
    data = Dataset(path, ops=[ops.Nullable(name) for name in ("n", "whole", "pairs")])
    with Loader(data, 3, server=either_server) as loader:
        (batch,) = loader
    assert all(isinstance(batch[name], np.ma.MaskedArray) for name in batch)
    assert batch["n"].tolist() == [2**62 + 1, None, 3]
    assert batch["whole"].tolist() == [1, 2, 3]
    assert batch["pairs"].tolist() == pairs.to_pylist()


def test_stack_replaces_its_columns_with_one(either_server, tmp_path):
    a, b = np.arange(9, dtype=np.int16), np.linspace(0, 1, 9, dtype=np.float32)
    path = parquet(tmp_path, first=a, a=a, keep=a, b=b, c=pa.array([None, *b[1:]], pa.float32()))
    found = run(either_server, path, ops.Stack(["a", "c", "b"], "x"), shuffle=True)
    assert list(found) == ["first", "x", "keep"]
    same(found["x"], np.stack([a, np.float32([np.nan, *b[1:]]), b], axis=1))


def test_stack_of_tensors_adds_a_first_axis(server, tmp_path):
    a = np.arange(24).reshape(4, 2, 3)
    same(run(server, npz(tmp_path, a=a, b=-a), ops.Stack(["a", "b"], "a"))["a"], np.stack([a, -a], axis=1))


def test_stack_neither_rounds_integers_nor_invents_them(server, tmp_path):
    path = parquet(tmp_path, big=[1, 2**53 + 1], f=[0.5, 0.5], gap=[1, None])
    with pytest.raises(DataError, match=r"'big'.*round"):
        run(server, path, ops.Stack(["big", "f"], "x"))
    with pytest.raises(DataError, match=r"'gap'.*FillNull"):
        run(server, path, ops.Stack(["big", "gap"], "x"))


def test_ops_on_values_work_on_ragged_rows(server, tmp_path):
    arrays = [np.arange(2 * n, dtype=np.uint8).reshape(n, 2) for n in (2, 0, 3)]
    chain = ops.Cast("data", "int16"), ops.Normalize("data", [0, 1], 2), ops.Ragged("data")
    found = run(server, samples(tmp_path, arrays), *chain, format="npy-files")["data"]
    for cell, array in zip(found, arrays, strict=True):
        same(cell, (array - np.float32([0, 1])) / 2)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (ops.Image("n"), "Image.*'n'.*int64"),
        (ops.Array("text"), "Array.*'text'.*string"),
        (ops.Normalize("text", 0, 1), "Normalize.*'text'.*string"),
        (ops.Normalize("n", [0, 1], 1), "Normalize.*'n'.*channels"),
        (ops.Cast("record", "int8"), "Cast.*'record'.*struct"),
        (ops.Reinterpret("n", "complex128"), "Reinterpret.*'n'.*int64"),
        (ops.FillNull("gap", 0.5), "FillNull.*'gap'.*0.5"),
        (ops.FillNull("gap", "x"), "FillNull.*'gap'"),
        (ops.FillNull("text", 3), "FillNull.*'text'"),
        (ops.FillNull("tokens", 0.5), "FillNull.*'tokens'"),
        (ops.Pad("tokens", value=-1), "Pad.*'tokens'.*-1"),
        (ops.Pad("record"), "Pad.*'record'.*struct"),
        (ops.Crop("n", 1), "Crop.*'n'.*axes"),
        (ops.Stack(["n", "tokens"], "x"), "Stack.*'tokens'.*shapes"),
        (ops.Stack(["n", "gap"], "text"), "Stack.*'text'"),
        (ops.Rename("n", "gap"), "Rename.*'gap'"),
    ],
)
def test_an_op_that_does_not_suit_its_column_fails_on_opening(server, tmp_path, op, message):
    tokens = pa.array([[1], [2]], pa.list_(pa.uint8()))
    path = parquet(tmp_path, n=[1, 2], gap=[1, None], text=["a", None], record=[{"a": 1}] * 2, tokens=tokens)
    with pytest.raises(DataError, match=message), Loader(Dataset(path, ops=[op]), server=server) as loader:
        len(loader)


def test_a_misspelt_column_gets_a_suggestion(server, tmp_path):
    with pytest.raises(NotFound, match="Did you mean 'label'"):
        run(server, parquet(tmp_path, label=[1]), ops.Cast("lable", "int8"))


@pytest.mark.parametrize("dtype", ["datetime64", "M8[as]"])
def test_a_cast_to_a_unit_that_times_cannot_take_is_refused_on_opening(server, tmp_path, dtype):
    np.save(tmp_path / "t.npy", np.array(["2024-01-01"] * 8, "M8[D]"))
    with pytest.raises((DataError, ValueError), match="unit"):
        len(Loader(Dataset(tmp_path / "t.npy", ops=[ops.Cast("data", dtype)]), server=server))
