"""The loader's options that shape what arrives."""

import gc
import io
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from batchwire import Dataset, Error, Loader, Mix, as_tuple, ops

X = np.arange(20, dtype="f4").reshape(10, 2)


@pytest.fixture
def data(tmp_path):
    columns = {
        "x": pa.FixedSizeListArray.from_arrays(X.ravel(), 2),
        "n": range(10),
        "name": [f"row {n}" for n in range(10)],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=4)
    return tmp_path / "a.parquet"


def steps(*arguments, **options):
    with Loader(*arguments, **options) as loader:
        return list(loader)


def names(step):
    return step.schema.names if isinstance(step, pa.RecordBatch) else list(step)


def joined(found, name):
    return [value for step in found for value in step[name].tolist()]


def test_a_batch_is_a_mapping_of_the_columns_alone(data, either_server):
    found = steps(data, 4, server=either_server)
    assert [(batch.num_rows, batch.epoch, batch.step) for batch in found] == [(4, 0, 0), (4, 0, 1), (2, 0, 2)]
    last = found[-1]
    assert list(dict(last)) == last.to_arrow().schema.names == ["x", "n", "name"]
    assert_array_equal(last.index, np.array([8, 9]), strict=True)
    assert_array_equal(last.valid, np.array([True, True]), strict=True)
    assert last.get("other") is None
    with pytest.raises(KeyError, match="other"):
        last["other"]


@pytest.mark.parametrize("output", ["numpy", "arrow"])
def test_meta_columns_say_which_rows_these_are(data, either_server, output):
    found = steps(
        data, 4, shuffle=True, pad_last=True, meta_columns=True, output=output, server=either_server
    )
    assert names(found[0]) == ["x", "n", "name", "_index", "_valid"]
    assert joined(found, "_index") == [*joined(found, "n")[:10], -1, -1]
    assert joined(found, "_valid") == [True] * 10 + [False] * 2


@pytest.mark.parametrize("output", ["numpy", "arrow"])
def test_a_mix_also_names_each_rows_source(tmp_path, either_server, output):
    for source in 0, 1:
        np.save(tmp_path / f"{source}.npy", 100 * source + np.arange(6))
    mix = Mix([(tmp_path / "0.npy", 1), (tmp_path / "1.npy", 1)])
    found = steps(mix, 4, shuffle=True, meta_columns=True, output=output, server=either_server)
    places = list(zip(joined(found, "_source"), joined(found, "_index"), strict=True))
    assert sorted(places) == [(source, row) for source in (0, 1) for row in range(6)]
    assert joined(found, "data") == [100 * source + row for source, row in places]


def test_arrow_output_marks_padding_in_every_batch_unasked(data, either_server):
    found = steps(data, 4, pad_last=True, output="arrow", server=either_server)
    assert all(names(step) == ["x", "n", "name", "_valid"] for step in found)
    assert joined(found, "_valid") == [True] * 10 + [False] * 2
    assert names(steps(data, 4, output="arrow", server=either_server)[0]) == ["x", "n", "name"]


def test_arrow_output_marks_undecodable_rows_unasked(tmp_path, either_server):
    good = io.BytesIO()
    np.save(good, np.arange(3))
    cells = [good.getvalue()] * 3 + [b"junk"]
    pq.write_table(pa.table({"cell": cells}), tmp_path / "a.parquet")
    data = Dataset(tmp_path, ops=[ops.Array("cell")], on_error="fill")
    found = steps(data, 2, output="arrow", server=either_server)
    assert joined(found, "_valid") == [True, True, True, False]
    assert joined(found, "cell") == [[0, 1, 2]] * 4


def test_single_rows_have_no_batch_axis(data, either_server):
    rows = steps(data, None, server=either_server)
    assert len(rows) == 10
    for number, row in enumerate(rows):
        assert_array_equal(row["x"], X[number], strict=True)
        assert (np.shape(row["n"]), row["n"], row["name"]) == ((), number, f"row {number}")
        assert row.to_arrow().to_pylist() == [{"x": X[number].tolist(), "n": number, "name": f"row {number}"}]


def test_as_tuple_follows_the_order_of_columns(data, either_server):
    [(name, x)] = steps(Dataset(data, columns=["name", "x"]), 10, collate_fn=as_tuple, server=either_server)
    assert name.tolist() == [f"row {n}" for n in range(10)]
    assert_array_equal(x, X, strict=True)


def test_as_tuple_takes_arrow_output_too(data, server):
    [(x, n, name)] = steps(data, 10, output="arrow", collate_fn=as_tuple, server=server)
    assert (x.to_pylist(), n.to_pylist(), name[0].as_py()) == (X.tolist(), list(range(10)), "row 0")


def test_the_parts_of_a_step_are_its_batches(data, either_server):
    found = steps(data, 3, batches_per_step=2, server=either_server)
    parts = [part for step in found for part in step.parts()]
    assert [part["n"].tolist() for part in parts] == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    assert pa.Table.from_batches([part.to_arrow() for part in parts]).equals(pq.read_table(data))


def test_a_kept_arrow_column_outlives_its_batch_and_its_loader(tmp_path, either_server):
    stored = np.random.default_rng(0).integers(256, size=(64, 2**16), dtype="u1")
    np.save(tmp_path / "a.npy", stored)
    with Loader(tmp_path, 2, output="arrow", server=either_server) as loader:
        kept = [step["data"] for step in loader]
    gc.collect()
    assert_array_equal(np.concatenate([array.to_numpy_ndarray() for array in kept]), stored)


def test_torch_output_without_torch_says_so(data, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(Error, match="needs PyTorch"):
        steps(data, 4, output="torch", server=server)
