"""FillNull: a value in place of each null."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.columns import Column, Kind, object_array
from batchwire._shared.columns.arrow_types import is_list
from batchwire._shared.columns.from_arrow import plain, to_tensor
from batchwire._shared.columns.json_text import dumped, is_json
from batchwire_server.base import limits
from batchwire_server.ops import column_values
from batchwire_server.ops.numbers import exactly, is_float
from batchwire_server.ops.stage import Binder, ColumnStage, OpInput, allocate, retyped, zoned_type


def fill_null(op: ops.FillNull, given: OpInput) -> ColumnStage | None:
    column = given.column(op.column)
    if column.kind is Kind.DENSE:
        was_null = is_float(column.dtype) and column.name in given.history.nulls_as_nan
        return _fill_nan(op.value, given, column) if was_null else None
    if column.kind is Kind.RAGGED:
        return _fill_cells(op.value, given, column)
    form = column_values.arrow_form(column.arrow_type)
    if form is None or -1 in form[1] or form[0].kind == "U":
        return _fill_arrow(op.value, given, column)
    dtype, shape = form
    value = _as_row(op.value, given, column, dtype, shape)

    def fill(array: pa.Array, out: np.ndarray | None) -> np.ndarray:
        values, nulls = to_tensor(array)
        result = allocate(column.name, values.shape, dtype, out)
        result[...] = values
        if nulls is not None:
            np.copyto(result, value, where=nulls)
        return result

    return ColumnStage(given, retyped(column, Kind.DENSE, dtype, shape, arrow_type=zoned_type(column)), fill)


def _as_row(
    value: Any, given: OpInput, column: Column, dtype: np.dtype, shape: tuple[int, ...]
) -> np.ndarray:
    try:
        return np.broadcast_to(exactly(given, column, value, dtype), shape)
    except ValueError:
        raise given.refuse(column, f"the value {value!r} has another shape.") from None


def _fill_nan(value: Any, given: OpInput, column: Column) -> ColumnStage:
    """An earlier op has turned the nulls into NaN, from which a stored NaN can no longer be told."""
    row = _as_row(value, given, column, column.dtype, column.shape)

    def fill(values: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        result = allocate(column.name, values.shape, column.dtype, out)
        result[...] = np.where(np.isnan(values), row, values)
        return result

    return ColumnStage(given, retyped(column, Kind.DENSE, column.dtype, column.shape), fill)


def _fill_cells(value: Any, given: OpInput, column: Column) -> ColumnStage:
    """A list takes a null row's place. One value fills its known axes, and leaves the others empty."""
    dtype = np.array(value).dtype if column.dtype.kind in "SU" or not column.dtype.itemsize else column.dtype
    filler = exactly(given, column, value, dtype)
    if not filler.ndim:
        filler = np.full([max(size, 0) for size in column.shape], filler)
    return ColumnStage(
        given, column, lambda cells, _: object_array(filler if c is None else c for c in cells)
    )


def _fill_arrow(value: Any, given: OpInput, column: Column) -> ColumnStage:
    """For all but tensors. In lists, one value fills null items and makes null lists empty."""
    empty = plain(pa.nulls(0, column.arrow_type))
    items = is_list(empty.type) and not isinstance(value, tuple)
    kind = empty.type
    while items and is_list(kind):
        kind = kind.value_type
    if (form := column_values.arrow_form(kind)) and form[0].kind in "biuf":
        exactly(given, column, _without_nulls(value), form[0])  # Arrow would cut 0.5 to 0, and overflow

    def fill(array: pa.Array, out: np.ndarray | None = None) -> pa.Array:
        array = plain(array)
        if items and is_list(array.type):
            lengths = array.value_lengths().fill_null(0).to_numpy()
            offsets = pa.array(np.concatenate([[0], lengths.cumsum()]), array.offsets.type)
            return type(array).from_arrays(offsets, fill(array.flatten()))
        limits.enforce_step_bytes(array.null_count * value_bytes)
        if is_json(array.type):
            return pa.ExtensionArray.from_storage(array.type, array.storage.fill_null(scalar))
        return array.fill_null(scalar)

    try:
        if is_json(kind):
            scalar = pa.scalar(dumped(value), kind.storage_type)
        else:
            scalar = pa.scalar(value, None if pa.types.is_null(kind) else kind)
        value_bytes = pa.repeat(scalar, 1).nbytes
        kind = fill(pa.nulls(1, column.arrow_type)).type
    except (pa.ArrowException, TypeError, OverflowError):
        raise given.refuse(column, f"it cannot hold the value {value!r}.") from None
    return ColumnStage(
        given, dataclasses.replace(column, arrow_type=kind, has_nulls=False, masked=False), fill
    )


def _without_nulls(value: Any) -> Any:
    """The items of a list at any depth, of which some may be None."""
    if not isinstance(value, tuple):
        return value
    nested = (_without_nulls(item) if isinstance(item, tuple) else [item] for item in value)
    return [item for items in nested for item in items if item is not None]


BINDER = Binder(fill_null)
