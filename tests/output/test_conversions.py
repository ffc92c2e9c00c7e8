"""The conversions by themselves, on types and slices that no file format can hold all of."""

import datetime
import gc
import json
import subprocess
import sys
import uuid
import weakref

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from batchwire import DataError
from tests.support.internals import Column, Kind, arrow_field, object_array, to_arrow, to_numpy


def from_arrow(array, **options):
    return to_numpy(Column("x", Kind.ARROW, arrow_type=array.type, **options), array)


def from_dense(values, **options):
    column = Column("x", Kind.DENSE, values.dtype, **{"shape": values.shape[1:], **options})
    array = to_arrow(column, values)
    array.validate(full=True)
    assert array.type == arrow_field(column).type
    return array


def plain(value):
    """As pyarrow's `to_pylist` would have it."""
    if isinstance(value, np.ndarray):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return None if value != value else value


def rows_of(kind):
    if pa.types.is_struct(kind):
        rows = st.fixed_dictionaries({field.name: rows_of(field.type) for field in kind})
    elif pa.types.is_map(kind):
        rows = st.lists(st.tuples(st.text(max_size=2), rows_of(kind.item_type)), max_size=3)
    elif pa.types.is_nested(kind):
        rows = st.lists(rows_of(kind.value_type), max_size=3)
    else:
        rows = LEAVES[kind]
    return st.none() | rows


LEAVES = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint8(): st.integers(0, 255),
    pa.bool_(): st.booleans(),
    pa.float64(): st.floats(allow_nan=False),
    pa.date32(): st.dates(),
    pa.string(): st.text(max_size=3),
    pa.binary(): st.binary(max_size=3),
    pa.decimal128(30, 2): st.decimals(-(10**20), 10**20, places=2),
    pa.null(): st.none(),
}


def nested(inner):
    return st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        inner.map(pa.list_view),
        inner.map(lambda kind: pa.map_(pa.string(), kind)),
        st.tuples(inner, inner).map(lambda kinds: pa.struct(list(zip("ab", kinds, strict=True)))),
    )


@settings(max_examples=200)
@given(st.data(), nested(st.recursive(st.sampled_from(list(LEAVES)), nested, max_leaves=3)))
def test_any_slice_of_any_nested_type_holds_what_pyarrow_says(data, kind):
    whole = pa.array(data.draw(st.lists(rows_of(kind), min_size=3, max_size=12)), kind)
    array = whole.slice(data.draw(st.integers(0, len(whole))), data.draw(st.integers(0, 12)))
    found = from_arrow(array)
    assert (found.dtype, found.shape) == (object, (len(array),))
    assert plain(found) == array.to_pylist()


@given(st.data(), st.sampled_from([pa.int64(), pa.bool_(), pa.float64(), pa.date32()]), st.integers(0, 12))
def test_any_slice_of_fixed_lists_is_masked_exactly_at_its_nulls(data, leaf, start):
    pairs = st.none() | st.lists(rows_of(leaf), min_size=2, max_size=2)
    rows = data.draw(st.lists(st.none() | st.lists(pairs, min_size=3, max_size=3), min_size=12, max_size=14))
    found = from_arrow(pa.array(rows, pa.list_(pa.list_(leaf, 2), 3))[start:], masked=True)
    assert found.shape == (len(rows) - start, 3, 2)
    assert found.tolist() == [[pair or [None] * 2 for pair in row or [None] * 3] for row in rows[start:]]


def test_nulls_outside_a_slice_or_under_a_null_row_do_not_count():
    assert from_arrow(pa.array([[None, 1], [2, 3]], pa.list_(pa.int8(), 2))[1:]).tolist() == [[2, 3]]
    hidden = pa.ListArray.from_arrays([0, 1, 2], pa.array([None, 5]), mask=pa.array([True, False]))
    first, second = from_arrow(hidden)
    assert first is None
    assert (second.dtype, second.tolist()) == (np.int64, [5])


def test_a_null_among_a_dictionarys_values_is_a_null():
    array = pa.DictionaryArray.from_arrays([1, 0, None], pa.array([None, 2.5]))
    np.testing.assert_array_equal(from_arrow(array), [2.5, np.nan, np.nan], strict=True)


def test_extension_types_are_objects():
    one = uuid.UUID(int=1)
    assert from_arrow(pa.array([one.bytes, None], pa.uuid())).tolist() == [one, None]
    assert from_arrow(pa.array(["{}", None], pa.json_())).tolist() == [{}, None]


@pytest.mark.parametrize("permutation", [[0, 1, 2], [2, 0, 1], [1, 2, 0], [1, 0, 2]])
def test_a_permuted_tensor_is_given_in_its_logical_order_and_stored_back(permutation):
    stored = np.arange(72).reshape(3, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=permutation)
    array = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))[1:]
    logical = np.array([row.transpose(permutation) for row in stored[1:]])
    np.testing.assert_array_equal(from_arrow(array), logical, strict=True)
    assert from_arrow(array).flags.c_contiguous
    assert from_dense(logical, arrow_type=kind).equals(array)


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        ([1, 2], pa.timestamp("us", "Asia/Tokyo")),
        ([1, -2], pa.date32()),
        ([0, 86_400_000], pa.date64()),
        ([1, 2], pa.time32("ms")),
        ([1, 2], pa.time64("ns")),
        ([[[1], [2]], [[3], [4]]], pa.list_(pa.field("element", pa.list_(pa.int8(), 1), False), 2)),
        ([[True, False, True]], pa.list_(pa.bool_(), 3)),
        ([[], []], pa.list_(pa.int8(), 0)),
        ([7, 9, 7], pa.dictionary(pa.int8(), pa.int64())),
    ],
    ids=str,
)
def test_a_dense_column_goes_back_to_its_stored_type(rows, kind):
    array = pa.array(rows, kind)
    assert from_dense(from_arrow(array), arrow_type=kind).equals(array)


@given(
    arrays.arrays(
        arrays.boolean_dtypes()
        | arrays.integer_dtypes(endianness="=")
        | arrays.unsigned_integer_dtypes(endianness="=")
        | arrays.floating_dtypes(endianness="=")
        | st.sampled_from(["M8[s]", "M8[ns]", "m8[us]"]),
        arrays.array_shapes(min_side=0, max_side=3),
    )
)
def test_numbers_survive_arrow_bit_for_bit(values):
    back = from_arrow(from_dense(values))
    assert (back.dtype, back.shape, back.tobytes()) == (values.dtype, values.shape, values.tobytes())


@pytest.mark.parametrize(
    ("values", "kind", "rows"),
    [
        (np.array([1 + 2j], "c8"), pa.list_(pa.float32(), 2), [[1, 2]]),
        (np.array(["a\0b", ""]), pa.string(), ["a\0b", ""]),
        (np.array([b"a\0b", b""]), pa.binary(), [b"a\0b", b""]),
        (np.array([b"a\0"], "V2"), pa.binary(2), [b"a\0"]),
        (np.array([1.5, 2.0**100], ml_dtypes.bfloat16), pa.float32(), [1.5, 2.0**100]),
        (np.array([-448], ml_dtypes.float8_e4m3fn), pa.float32(), [-448]),
        (np.array(["2024-03", "NaT"], "M8[M]"), pa.date32(), [datetime.date(2024, 3, 1), None]),
        (np.array(["1960-01-01T05"], "M8[h]"), pa.timestamp("s"), [datetime.datetime(1960, 1, 1, 5)]),
        (np.array([3], "m8[10ms]"), pa.duration("ms"), [datetime.timedelta(milliseconds=30)]),
        (np.array([-2, "NaT"], "m8[W]"), pa.duration("s"), [datetime.timedelta(weeks=-2), None]),
        (np.array([14, "NaT"], "m8[M]"), pa.int64(), [14, None]),
        (np.array([2**62 + 1], "M8[ps]"), pa.int64(), [2**62 + 1]),
        (
            np.array([(1, ("é",))], [("a", "i1"), ("b", [("c", "U1")])]),
            pa.struct([("a", pa.int8()), ("b", pa.struct([("c", pa.string())]))]),
            [{"a": 1, "b": {"c": "é"}}],
        ),
    ],
    ids=lambda value: str(value.dtype) if isinstance(value, np.ndarray) else "",
)
def test_a_type_that_arrow_lacks_has_an_exact_form_and_is_named(values, kind, rows):
    array = from_dense(values)
    assert (array.type, array.to_pylist()) == (kind, rows)
    named = json.loads(arrow_field(Column("x", Kind.DENSE, values.dtype)).metadata[b"batchwire.numpy_dtype"])
    assert named in (values.dtype.str, values.dtype.name, json.loads(json.dumps(values.dtype.descr)))


def test_long_doubles_keep_every_bit():
    values = np.array([1], np.longdouble) / 3
    assert np.frombuffer(from_dense(values)[0].as_py(), np.longdouble) == values


@pytest.mark.parametrize(
    "values",
    [np.array([2**40], "M8[D]"), np.array([2**62], "m8[h]"), np.array(["\ud800"])],
    ids=["D", "h", "U"],
)
def test_a_value_that_arrow_cannot_hold_raises(values):
    with pytest.raises(DataError, match="'x' has no exact Arrow form"):
        from_dense(values)


def test_a_padded_axis_has_one_type_at_every_width():
    narrow, wide = (from_dense(np.ones((2, width, 2), "i1"), shape=(-1, 2)) for width in (0, 3))
    assert narrow.type == wide.type
    assert (narrow.to_pylist(), wide.to_pylist()) == ([[], []], [[[1, 1]] * 3] * 2)


@given(st.data(), st.integers(0, 3))
def test_ragged_cells_are_nested_lists(data, rank):
    shapes = arrays.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3)
    cells = object_array(data.draw(st.lists(st.none() | arrays.arrays("i8", shapes), max_size=4)))
    column = Column("x", Kind.RAGGED, np.dtype("i8"), (-1,) * rank)
    array = to_arrow(column, cells)
    assert array.type == arrow_field(column).type
    assert array.to_pylist() == plain(cells)


@pytest.mark.parametrize("other", [np.zeros((1, 1), "i8"), np.array([0.5])], ids=["rank", "dtype"])
def test_a_ragged_cell_is_never_bent_to_fit_the_first(other):
    with pytest.raises(DataError, match="its first row is int64 with 1 axes"):
        to_arrow(Column("x", Kind.RAGGED, np.dtype("i8"), (-1,)), object_array([other]))


@pytest.mark.parametrize("dtype", ["f4", "c8", "M8[ns]", "V3"])
def test_arrow_shares_a_dense_array_and_keeps_it_alive(dtype):
    values = np.zeros((4, 3), dtype)
    array, alive = from_dense(values), weakref.ref(values)
    assert array.buffers()[-1].address == values.ctypes.data
    del values
    gc.collect()
    assert alive() is not None
    del array
    assert alive() is None


def test_dense_columns_need_neither_pyarrow_nor_torch():
    program = (
        "import sys, numpy as np, batchwire._loader.outputs.torch\n"
        "from batchwire._shared.columns import Column, Kind\n"
        "from batchwire._shared.columns.to_numpy import to_numpy\n"
        "to_numpy(Column('x', Kind.DENSE), np.zeros(2, 'U1,i4'))\n"
        "print({'pyarrow', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
