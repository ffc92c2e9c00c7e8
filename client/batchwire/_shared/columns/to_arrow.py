"""A column's values as an Arrow array. The type is chosen first, from the column alone, and then filled."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind, Values, dtype_to_text
from batchwire._shared.columns.arrow_types import fixed_form, is_extension, is_list
from batchwire._shared.columns.json_text import JSON, is_json, json_array
from batchwire._shared.errors import DataError

NUMPY_DTYPE = b"batchwire.numpy_dtype"
"""The field metadata that names the numpy dtype, as JSON, where the Arrow type does not tell it."""

_ARROW_UNITS = ("s", "ms", "us", "ns")


def arrow_field(column: Column) -> pa.Field:
    kind = _column_type(column)
    if column.kind is Kind.ARROW or column.arrow_type is not None or _is_native(column.dtype):
        return pa.field(column.name, kind)
    return pa.field(column.name, kind, metadata={NUMPY_DTYPE: dtype_to_text(column.dtype)})


def to_arrow(column: Column, values: Values) -> pa.Array:
    """Where the layouts agree, the result shares the memory of `values` and keeps it alive."""
    if column.kind is Kind.ARROW:
        return values
    try:
        if column.kind is Kind.RAGGED:
            return _ragged(column, values)
        return _array(values, _column_type(column))
    except ValueError as error:
        raise DataError(
            f"Column {column.name!r} has no exact Arrow form: {error}. "
            "Read it as numpy, or leave it out of `columns`."
        ) from error


def as_json(array: pa.Array) -> pa.Array:
    """The same values as JSON, from any type that `json_holds`."""

    def loaded(value: Any, kind: pa.DataType) -> Any:
        if value is None or not (kind.num_fields or is_json(kind)):
            return value
        if is_json(kind):
            return json.loads(value)
        if is_list(kind):
            return [loaded(item, kind.value_type) for item in value]
        return {field.name: loaded(value[field.name], field.type) for field in kind}

    return array if array.type == JSON else json_array(loaded(cell, array.type) for cell in array.to_pylist())


def rebased(array: pa.Array) -> pa.Array:
    """The same rows, with lists whose `.values` are theirs alone. A slice's are those of its whole chunk."""
    kind = array.type
    if is_extension(kind):
        return pa.ExtensionArray.from_storage(kind, rebased(array.storage))
    if not pa.types.is_nested(kind) or (pa.types.is_fixed_size_list(kind) and _is_whole(array)):
        return array
    if not is_list(kind) or array.null_count or not len(array):
        return pa.concat_arrays([array])
    offsets = array.offsets.to_numpy()
    elements = rebased(array.values[int(offsets[0]) : int(offsets[-1])])
    return pa.Array.from_buffers(
        kind, len(array), [None, pa.py_buffer(offsets - offsets[0])], children=[elements]
    )


def _is_whole(array: pa.Array) -> bool:
    """Whether fixed-size lists hold just their own values, at every depth."""
    while pa.types.is_fixed_size_list(array.type):
        if array.offset or len(array.values) != len(array) * array.type.list_size:
            return False
        array = array.values
    return not pa.types.is_nested(array.type)


def from_tensor(values: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    """Nested fixed-size lists of these values. Raises `pa.ArrowException` where Arrow lacks the type."""
    array = pa.array(values.reshape(-1), mask=None if nulls is None else nulls.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        kind = pa.list_(array.type, values.shape[axis])
        array = pa.Array.from_buffers(kind, math.prod(values.shape[:axis]), [None], children=[array])
    return array


def _column_type(column: Column) -> pa.DataType:
    if column.kind is Kind.RAGGED:
        return _row_type(column.dtype, (-1,) * len(column.shape))
    return _row_type(column.dtype, column.shape) if column.arrow_type is None else column.arrow_type


def _is_native(dtype: np.dtype) -> bool:
    form = fixed_form(_scalar_type(dtype))
    return form is not None and form == (dtype, ())


def _row_type(dtype: np.dtype, shape: tuple[int, ...]) -> pa.DataType:
    """A tensor, or else nested lists: where an axis is empty or varies, or the elements are not primitive."""
    kind = _scalar_type(dtype)
    if shape and min(shape) > 0 and pa.types.is_primitive(kind):
        return pa.fixed_shape_tensor(kind, shape)
    for size in reversed(shape):
        kind = pa.large_list(kind) if size < 0 else pa.list_(kind, size)
    return kind


def _scalar_type(dtype: np.dtype) -> pa.DataType:
    """The small floats become float32, which holds them exactly. Complex numbers become (real, imaginary)
    pairs. What Arrow has no type for, such as longdouble, becomes fixed-size binary of the same bytes."""
    if dtype.names is not None:
        return pa.struct([(name, _row_type(dtype[name].base, dtype[name].shape)) for name in dtype.names])
    if dtype.type.__module__.startswith("ml_dtypes") and np.can_cast(dtype, np.float32):
        return pa.float32()
    if dtype.kind in "Mm":
        return _time_type(dtype)
    if dtype.kind in "US":
        return pa.string() if dtype.kind == "U" else pa.binary()
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return pa.from_numpy_dtype(dtype)
    if dtype.kind == "c":
        return pa.list_(_scalar_type(np.finfo(dtype).dtype), 2)
    return pa.binary(dtype.itemsize)


def _time_type(dtype: np.dtype) -> pa.DataType:
    """A coarse unit takes the nearest finer one. Those that none of Arrow's can express are bare counts."""
    unit, _ = np.datetime_data(dtype)
    if dtype.kind == "M" and unit in ("Y", "M", "W", "D"):
        return pa.date32()
    unit = "s" if unit in ("W", "D", "h", "m") else unit
    if unit not in _ARROW_UNITS:
        return pa.int64()
    return pa.timestamp(unit) if dtype.kind == "M" else pa.duration(unit)


def _array(values: np.ndarray, kind: pa.DataType) -> pa.Array:
    rows = len(values)
    if isinstance(kind, pa.FixedShapeTensorType):
        order = [axis + 1 for axis in kind.permutation or ()]
        values = np.moveaxis(values, sorted(order), order).reshape(rows, math.prod(kind.shape))
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _array(values, kind.storage_type))
    if pa.types.is_dictionary(kind):
        return _array(values, kind.value_type).dictionary_encode().cast(kind)
    if pa.types.is_struct(kind):
        children = [_array(values[field.name], field.type) for field in kind]
        return pa.Array.from_buffers(kind, rows, [None], children=children)
    if pa.types.is_nested(kind):
        return _lists(values, kind)
    if values.dtype.kind in "US":
        return pa.array(values.tolist(), kind)  # pyarrow would cut numpy's strings at an inner NUL
    if values.dtype.kind in "Mm":
        return _times(values, kind)
    if pa.types.is_boolean(kind):
        return _from_buffer(kind, rows, np.packbits(values, bitorder="little"))
    form = fixed_form(kind)
    return _from_buffer(kind, rows, values if form is None else values.astype(form[0], copy=False))


def _from_buffer(kind: pa.DataType, rows: int, data: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    bitmap = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    raw = np.require(data, requirements=["C", "A"]).view(np.uint8) if data.nbytes else b""
    return pa.Array.from_buffers(kind, rows, [bitmap, pa.py_buffer(raw)])


def _lists(values: np.ndarray, kind: pa.DataType) -> pa.Array:
    if values.ndim == 1:  # complex numbers, as pairs
        values = np.ascontiguousarray(values).view(values.real.dtype).reshape(-1, 2)
    rows, size, *rest = values.shape
    elements = _array(values.reshape(rows * size, *rest), kind.value_type)
    if pa.types.is_fixed_size_list(kind):
        return pa.Array.from_buffers(kind, rows, [None], children=[elements])
    lists = pa.LargeListArray.from_arrays(np.arange(rows + 1) * size, elements)
    return lists if lists.type == kind else lists.cast(kind)


def _times(values: np.ndarray, kind: pa.DataType) -> pa.Array:
    valid = ~np.isnat(values)
    form = fixed_form(kind)
    assert form is not None
    counts = values.view(np.int64)
    if form[0].kind in "Mm" and (form[0] != values.dtype or kind.byte_width != 8):
        counts = values.astype(form[0]).view(np.int64).astype(f"i{kind.byte_width}", copy=False)
        lost = valid & (counts.astype(form[0]).astype(values.dtype) != values)  # numpy wraps silently
        if lost.any():
            raise ValueError(f"{values[lost][0]!r} is beyond the range of {kind}")
    return _from_buffer(kind, len(values), counts, valid)


def _ragged(column: Column, cells: np.ndarray) -> pa.Array:
    rank, kind = len(column.shape), _scalar_type(column.dtype)
    present = [cell for cell in cells if cell is not None]
    for cell in present:
        if cell.ndim != rank or (cell.dtype != column.dtype and not _same_text(cell.dtype, column.dtype)):
            raise ValueError(
                f"its first row is {column.dtype} with {rank} axes, "
                f"and another is {cell.dtype} with {cell.ndim}"
            )
    array = _array(np.concatenate([np.empty(0, column.dtype), *(cell.ravel() for cell in present)]), kind)
    shapes = np.array([cell.shape for cell in present], np.int64).reshape(len(present), rank)
    for axis in reversed(range(rank)):
        sizes = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        array = pa.LargeListArray.from_arrays(np.concatenate([[0], sizes.cumsum()]), array)
    if len(present) == len(cells):
        return array
    missing = np.array([cell is None for cell in cells])
    return array.take(pa.array((~missing).cumsum() - 1, mask=missing))


def _same_text(one: np.dtype, other: np.dtype) -> bool:
    """Strings of any width have one Arrow type."""
    return one.kind == other.kind and one.kind in "US"
