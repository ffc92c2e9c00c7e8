"""What a row may hold, and that no value is ever changed on the way."""

import datetime
import decimal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from batchwire import DataError, Dataset, Loader, ops, worker_info
from tests.python.sources import Generated, Rows, column
from tests.support.internals import BadValue, RowSchema, describe
from tests.support.reading import read_all


def test_every_kind_of_value_arrives_as_it_was():
    def make(i):
        return {
            "int": i,
            "float": i / 2,
            "bool": i % 2 == 0,
            "complex": i * 1j,
            "scalar": np.float16(i),
            "swapped": np.arange(3, dtype=">i4") + i,
            "transposed": (np.arange(6, dtype=np.uint8).reshape(2, 3) + i).T,
            "bfloat16": np.full(2, i, ml_dtypes.bfloat16),
            "time": np.datetime64(i, "s"),
            "list": [[i, 1], [2, 3]],
            "arrays": [np.float32([i]), np.float32([1])],
            "image": Image.new("RGB", (3, 2), (i, 0, 1)),
            "text": None if i == 3 else "é\0" * i,
            "bytes": bytes(i),
        }

    found = read_all(Dataset.from_indexable(Rows(5, make), workers=1), 2)
    assert list(found) == list(make(0))
    for name, values in found.items():
        expected = [make(i)[name] for i in range(5)]
        if name in ("text", "bytes"):
            assert values.tolist() == expected
        else:
            expected = np.stack([np.asarray(value) for value in expected])
            assert values.dtype.name == expected.dtype.name and values.dtype.isnative
            np.testing.assert_array_equal(values, expected)


def test_a_row_that_does_not_fit_the_first_is_an_error_that_names_the_column():
    first = {"n": 1, "x": np.zeros(2, np.float32), "s": "a"}
    cases = [
        ({"n": 0.5}, "'n' has the float64 value 0.5, which int64"),
        ({"n": 2**63}, "'n' has the uint64 value"),
        ({"n": 2**70}, "'n' has a value of type int"),
        ({"n": None}, "'n' has None where numbers belong"),
        ({"n": "1"}, "'n' has a value of type str"),
        ({"x": np.zeros(3, np.float32)}, r"'x' has the shape \(3,\).*Ragged, Pad or Crop"),
        ({"x": 0.0}, r"'x' has the shape \(\)"),
        ({"x": np.array([0.1, 0])}, "'x' has float64 values, which float32"),
        ({"x": [2**60 + 1, 0.5]}, "'x' has the int64 value"),
        ({"x": [1, [2]]}, "'x' is a list"),
        ({"x": np.ma.masked_all(2, np.float32)}, "'x' has masked values"),
        ({"s": b"a"}, "'s' is of type bytes"),
        ({"s": "\ud800"}, "'s' is not valid Unicode"),
        ({"extra": 1}, "'extra'.*same columns"),
    ]
    changes = [change for change, _ in cases]
    data = Dataset.from_iterable(Generated(lambda: iter([first, first | changes[worker_info().epoch]])))
    with Loader(data, 2) as loader:
        for epoch, (_, message) in enumerate(cases):
            loader.set_epoch(epoch)
            with pytest.raises(DataError, match=message):
                next(iter(loader))


NUMBERS = st.sampled_from(["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "c8"]).map(np.dtype)


@given(NUMBERS, arrays.arrays(NUMBERS, 1))
def test_a_value_of_another_type_is_kept_exactly_or_refused(dtype, value):
    schema = RowSchema([describe("x", np.zeros(1, dtype), ())], selected=False)
    try:
        [stored] = schema.fit({"x": value})
    except BadValue:
        assert value.dtype != dtype and value.item() not in (0, 1)
    else:
        assert stored.dtype == dtype
        assert stored.item() == value.item() or (np.isnan(stored) and np.isnan(value))  # Python's == is exact


def test_map_gets_natural_writable_values_and_hands_on_what_it_does_not_touch(tmp_path):
    table = pa.table(
        {
            "n": pa.array([1, 2, 3], pa.int16()),
            "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
            "tokens": [[1], [2, 3], []],
            "text": [None, "b", "c"],
            "blob": [b"a", None, b"c"],
            "struct": [{"k": 1}, None, {"k": 3}],
            "price": [decimal.Decimal("1.5"), None, decimal.Decimal("2.5")],
            "day": [datetime.date(2020, 1, day) for day in (1, 2, 3)],
            "time": pa.array([1, None, 3], pa.timestamp("ms", "Europe/Paris")),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")

    def change(row, rng):
        assert type(row["n"]) is np.int16 and isinstance(rng, np.random.Generator)
        row["vector"] *= 2
        row["tokens"] += 1
        row["text"] = row["text"] and row["text"].upper()
        return {**row, "k": (row["struct"] or {"k": 0})["k"]}

    with Loader(Dataset(tmp_path / "a.parquet", ops=[ops.Map(change)]), 3) as loader:
        for _ in range(2):  # the cached rows must not have been changed
            [batch] = loader
            assert batch["n"].dtype == np.int16
            assert batch["vector"].tolist() == [[2, 4], [6, 8], [10, 12]]
            assert [cell.tolist() for cell in batch["tokens"]] == [[2], [3, 4], []]
            assert batch["text"].tolist() == [None, "B", "C"]
            assert batch["k"].tolist() == [1, 0, 3]
            for name in "blob", "struct", "price", "day":
                assert batch[name].tolist() == table[name].to_pylist()
            assert batch.to_arrow()["time"].equals(table["time"].chunk(0))

    def rewrite(row, rng):
        if row["n"] == 3:
            row["struct"]["k"] = 9
        return row

    with pytest.raises(DataError, match=r"'struct'.*not change"):
        read_all(Dataset(tmp_path / "a.parquet", ops=[ops.Map(rewrite)]))


@pytest.mark.slow
def test_maps_output_may_vary_in_shape_where_a_later_op_pads_it(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1, 4))
    spread = ops.Map(lambda row, rng: {"x": np.arange(row["data"]) + 1})
    found = read_all(Dataset(tmp_path / "a.npy", ops=[spread, ops.Pad("x", 3)]))
    assert found["x"].tolist() == [[1, 0, 0], [1, 2, 0], [1, 2, 3]]
    assert found["x_length"].tolist() == [1, 2, 3]


@pytest.mark.slow
def test_an_exception_in_map_names_the_row_or_is_filled(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6))
    invert = [ops.Map(lambda row, rng: {"y": 12 // (int(row["data"]) % 4)})]
    with pytest.raises(DataError, match=r"(?s)row 0 of .*a\.npy.*Traceback.*ZeroDivisionError"):
        read_all(Dataset(tmp_path / "a.npy", ops=invert))
    with Loader(Dataset(tmp_path / "a.npy", ops=invert, on_error="fill"), 6) as loader:
        [batch] = loader
    assert batch["y"][batch.valid].tolist() == [12, 6, 4, 12]


@pytest.mark.slow
def test_torch_tensors_work_in_rows_and_in_the_object():
    torch = pytest.importorskip("torch")
    stored = torch.arange(24.0).reshape(4, 2, 3)
    halves = stored.bfloat16()

    def make(i):
        return {
            "half": stored[i].half(),
            "bfloat16": halves[i].T,
            "grad": stored[i].clone().requires_grad_() * 2,
            "list": [stored[i, 0, 0], stored[i, 1, 1]],
            "draw": torch.rand(()),
            "threads": torch.get_num_threads(),
        }

    with Loader(Dataset.from_indexable(Rows(4, make), workers=1), 4, output="torch") as loader:
        [batch], [again] = loader, loader
    torch.testing.assert_close(batch["half"], stored.half(), rtol=0, atol=0)
    torch.testing.assert_close(batch["bfloat16"], halves.transpose(1, 2), rtol=0, atol=0)
    torch.testing.assert_close(batch["grad"], stored * 2, rtol=0, atol=0)
    assert batch["list"].tolist() == [[6 * i, 6 * i + 4] for i in range(4)]
    assert batch["threads"].tolist() == [1] * 4
    assert len(set(column([batch, again], "draw"))) == 8


@pytest.mark.slow
def test_torchs_worker_info_and_seeding_work_when_torch_is_imported_late():
    pytest.importorskip("torch")

    def rows():
        import torch

        info = torch.utils.data.get_worker_info()
        assert info.dataset is worker_info().dataset
        yield info.id, info.num_workers, info.seed - info.id, torch.rand(()), np.random.random()

    with Loader(Dataset.from_iterable(Generated(rows), workers=2), 2) as loader:
        [first] = loader
        loader.set_epoch(0)
        [again] = loader
    assert first["0"].tolist() == [0, 1] and first["1"].tolist() == [2, 2]
    assert first["2"][0] == first["2"][1] and first["3"][0] != first["3"][1]
    assert all(first[name].tolist() == again[name].tolist() for name in first)


def test_a_ragged_map_is_told_its_cure_and_not_to_fill(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1, 9))
    ragged = ops.Map(lambda row, rng: {"x": np.zeros(row["data"])})
    with Loader(Dataset(tmp_path, ops=[ragged]), 4) as loader, pytest.raises(DataError) as caught:
        list(loader)
    assert "Ragged, Pad or Crop" in str(caught.value) and "fill" not in str(caught.value)
