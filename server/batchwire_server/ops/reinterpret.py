"""Reinterpret: the same bytes under another type."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.columns import Column, Kind, dtype_named
from batchwire._shared.columns.arrow_types import is_bytes
from batchwire_server.ops import column_values
from batchwire_server.ops.numbers import is_number
from batchwire_server.ops.stage import BadCell, Binder, ColumnStage, OpInput, each_cell, retyped


def reinterpret(op: ops.Reinterpret, given: OpInput) -> ColumnStage:
    column, wanted = given.column(op.column), dtype_named(op.dtype)
    dtype = wanted if wanted.isnative else wanted.newbyteorder("=")
    column_values.require_unpadded(given, column)
    stored, read = _stored(given, column)
    shape = _viewed(stored.dtype, stored.shape, dtype)
    if shape is None:
        raise given.refuse(column, f"its bytes do not divide into {dtype} values of {dtype.itemsize} bytes.")

    def view(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if dtype.kind == "b":  # numpy misbehaves on a bool whose byte is neither 0 nor 1
            return (raw != 0).reshape(shape)
        return raw.view(wanted).astype(dtype, copy=False).reshape(shape)

    def view_cell(cell: np.ndarray) -> np.ndarray:
        if (found := _viewed(cell.dtype, cell.shape, dtype)) is None:
            raise BadCell(f"is {cell.dtype} of shape {cell.shape}, which does not divide into {dtype}.")
        return view(cell, found)

    if stored.kind is Kind.RAGGED:
        result = retyped(column, Kind.RAGGED, dtype, shape)
        return ColumnStage(given, result, lambda values, _: each_cell(column.name, read(values), view_cell))
    result = retyped(column, Kind.DENSE, dtype, shape)
    return ColumnStage(given, result, lambda values, _: view(read(values), (len(values), *shape)))


def _stored(given: OpInput, column: Column) -> tuple[Column, Callable[[Any], np.ndarray]]:
    """The column as numpy holds it, and a function that gives its rows in that form."""
    kind: Any = column.arrow_type
    if not (column.kind is Kind.ARROW and is_bytes(kind)):
        if column_values.is_ragged(given, column):
            stored = retyped(column, Kind.RAGGED, *column_values.form(given, column))
            return stored, lambda values: column_values.cells(column, values)
        dtype, shape, read = column_values.dense(given, column)
        return retyped(column, Kind.DENSE, dtype, shape), read

    def as_cells(values: pa.Array) -> np.ndarray:
        return each_cell(column.name, column_values.byte_views(values), lambda v: np.frombuffer(v, np.uint8))

    width = kind.byte_width if pa.types.is_fixed_size_binary(kind) else -1
    stored = retyped(column, Kind.RAGGED, np.dtype(np.uint8), (width,))
    if width < 0:
        return stored, as_cells
    join, dtype = column_values.dense(given, stored)[2], np.dtype(f"V{width}")
    return retyped(column, Kind.DENSE, dtype, ()), lambda values: join(as_cells(values)).view(dtype)[:, 0]


def _viewed(source: np.dtype, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...] | None:
    """The shape of a row's bytes as `dtype`. None where they do not divide."""
    if source.kind == "U" or not source.itemsize:
        return None
    if source.itemsize == dtype.itemsize:
        return shape
    if not shape or (source.kind in "SV" and not is_number(source) and source.itemsize > dtype.itemsize):
        shape = (*shape, 1)  # each value is a run of bytes, which becomes a new last axis
    if shape[-1] < 0:
        return shape
    count, spare = divmod(shape[-1] * source.itemsize, dtype.itemsize)
    return None if spare else (*shape[:-1], count)


BINDER = Binder(reinterpret)
