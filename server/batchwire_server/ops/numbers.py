"""What the ops that do arithmetic on each value share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind, object_array
from batchwire._shared.columns.from_arrow import missing_value, to_tensor
from batchwire._shared.columns.to_arrow import from_tensor
from batchwire_server.ops import column_values
from batchwire_server.ops.stage import (
    ColumnStage,
    OpInput,
    allocate,
    each,
    retyped,
)


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype.name.startswith(("bfloat", "float"))


def exactly(given: OpInput, column: Column, value: Any, dtype: np.dtype) -> np.ndarray:
    """A user's `value` as `dtype`, refused where that would wrap, cut or parse it."""
    try:
        wanted = np.array(value, dtype if dtype.kind in "Mm" else None)
        if dtype.kind in "SU":
            fits = wanted.dtype.kind == dtype.kind and wanted.itemsize <= dtype.itemsize
        else:
            fits = dtype.kind in "Mm" or (is_number(wanted.dtype) and is_number(dtype))
        if fits:
            with np.errstate(all="ignore"):
                stored = wanted.astype(dtype)
            if dtype.kind not in "biu" or stored.tolist() == wanted.tolist():
                return stored
        elif value == 0:
            return np.zeros((), dtype)
    except (ValueError, TypeError, OverflowError):
        pass
    raise given.refuse(column, f"{dtype} cannot hold the value {value!r}.")


def elementwise(
    given: OpInput, column: Column, dtype: np.dtype, write: Callable[[np.ndarray, np.ndarray], None]
) -> ColumnStage:
    """A stage in which `write(values, result)` converts arrays with a first axis of rows."""
    name, shape = column.name, column_values.form(given, column)[1]

    def convert(values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        result = allocate(name, values.shape, dtype, out)
        with np.errstate(over="ignore"):
            write(values, result)
        return result

    def convert_cells(values: Any, out: np.ndarray | None) -> np.ndarray:
        cells = column_values.arrow_cells(name, values, dtype) if column.kind is Kind.ARROW else values
        return object_array(
            each(name, cells, lambda cell: None if cell is None else convert(cell[np.newaxis])[0, ...])
        )

    def convert_nullable(values: pa.Array, out: np.ndarray | None) -> Any:
        present, nulls = to_tensor(values)
        result = convert(present, out)
        if keeps_nulls:
            return from_tensor(result, nulls)
        if nulls is not None:
            result[nulls] = missing_value(dtype)
        return result

    if column_values.is_ragged(given, column):
        return ColumnStage(given, retyped(column, Kind.RAGGED, dtype, shape), convert_cells)
    if column.kind is Kind.DENSE:
        return ColumnStage(given, retyped(column, Kind.DENSE, dtype, shape, padding=column.padding), convert)
    keeps_nulls = missing_value(dtype) is None or (column.masked and dtype.kind == "f")
    if keeps_nulls:
        if dtype.kind not in "biuf":
            raise given.refuse(column, f"{dtype} has nothing to stand for a null. Put FillNull first.")
        kind = from_tensor(np.empty((0, *shape), dtype)).type
        return ColumnStage(given, dataclasses.replace(column, arrow_type=kind), convert_nullable)
    return ColumnStage(given, retyped(column, Kind.DENSE, dtype, shape), convert_nullable)
