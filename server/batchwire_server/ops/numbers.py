"""What the ops that do arithmetic on each value share."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind
from batchwire._shared.columns.from_arrow import missing_value, to_tensor
from batchwire._shared.columns.to_arrow import from_tensor
from batchwire._shared.data.accept import how_to_accept
from batchwire._shared.data.pack import is_labels, padding_of
from batchwire_server.ops import column_values
from batchwire_server.ops.stage import ColumnStage, OpInput, allocate, each_cell, reject, retyped


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype.name.startswith(("bfloat", "float"))


def is_float(dtype: np.dtype) -> bool:
    """Whether it is a real or complex floating type."""
    return is_number(dtype) and dtype.kind not in "biu"


def _finfo(dtype: np.dtype) -> Any:
    if dtype.type.__module__ == "numpy":
        return np.finfo(dtype)
    import ml_dtypes  # slow to import, and numpy's own types never need it

    return ml_dtypes.finfo(dtype)


def overflows(values: np.ndarray, result: np.ndarray) -> np.ndarray | None:
    """Marks the values that `result`, a cast of them to floats, has lost by more than rounding.

    What is too large becomes infinite, or NaN or the largest value in a type that has no infinity. None if
    there are no such values.
    """
    if not is_float(result.dtype) or values.dtype.kind == "b" or not values.size:
        return None
    if values.dtype.kind == "c":
        parts = (np.stack([array.real, array.imag]) for array in (values, result))
        bad = overflows(*parts)
        return None if bad is None else bad[0] | bad[1]
    limits, result = _finfo(result.dtype), result.real
    least, most = float(limits.min), float(limits.max)
    if values.dtype.kind in "iu" or result.itemsize > 1:  # The smallest types may lack infinity or NaN.
        source = np.iinfo(values.dtype) if values.dtype.kind in "iu" else _finfo(values.dtype)
        if least <= float(source.min) and float(source.max) <= most:
            return None
    with np.errstate(all="ignore"):
        if least <= float(values.min()) and float(values.max()) <= most:  # which a NaN fails
            return None
        finite = np.isfinite(values)
        bad = (finite != np.isfinite(result)) | (np.isnan(values) != np.isnan(result))
        if result.itemsize == 1:
            bad |= finite & (np.abs(values.astype(float)) > most * (1 + float(limits.eps) / 2))
    return bad if bad.any() else None


def too_large(dtype: np.dtype) -> str:
    """The cause of a row that `overflows`."""
    return (
        f"holds a value that {dtype} cannot hold: its largest is {float(_finfo(dtype).max):g}. Use "
        f"a wider type, or scale the values first. They can be left to overflow. {how_to_accept('overflow')}"
    )


def exactly(given: OpInput, column: Column, value: Any, dtype: np.dtype) -> np.ndarray:
    """A user's `value` as `dtype`, refused where that would wrap, cut, overflow or parse it."""
    try:
        wanted = np.array(value, dtype if dtype.kind in "Mm" else None)
        if dtype.kind in "SU":
            fits = wanted.dtype.kind == dtype.kind and wanted.itemsize <= dtype.itemsize
        else:
            fits = dtype.kind in "Mm" or (is_number(wanted.dtype) and is_number(dtype))
        if fits:
            with np.errstate(all="ignore"):
                stored = wanted.astype(dtype)
            if dtype.kind in "biu":
                fits = stored.tolist() == wanted.tolist()
            elif "overflow" not in given.accept:
                fits = overflows(wanted, stored) is None
            if fits:
                return stored
        elif value == 0:
            return np.zeros((), dtype)
    except (ValueError, TypeError, OverflowError):
        pass
    raise given.refuse(column, f"{dtype} cannot hold the value {value!r}.")


def padding_value(given: OpInput, column: Column, value: Any, dtype: np.dtype, *, alone: bool) -> Any:
    """What the op's `value` means for this column. `alone` says that the op pads no other."""
    labels = is_number(dtype) and is_labels(column.name, given.later)
    return padding_of(column.name, value, alone=alone, labels=labels)


def reject_beyond_int64(op: str, name: str, cells: Iterable[np.ndarray]) -> None:
    """For a uint64 column that becomes int64, so that it can be padded with -100."""
    bad = np.array([cell.max(initial=0) >= 1 << 63 for cell in cells])
    reject(name, bad, lambda _: f"is too large for int64, which -100 needs. Give {op} a `value` for it.")


def elementwise(
    given: OpInput, column: Column, dtype: np.dtype, write: Callable[[np.ndarray, np.ndarray], None]
) -> ColumnStage:
    """A stage in which `write(values, result)` converts arrays with a first axis of rows."""
    name, shape = column.name, column_values.form(given, column)[1]

    def convert(values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        result = allocate(name, values.shape, dtype, out)
        with np.errstate(over="ignore", invalid="ignore"):
            write(values, result)
        return result

    def convert_cells(values: Any, out: np.ndarray | None) -> np.ndarray:
        cells = column_values.arrow_cells(name, values, dtype) if column.kind is Kind.ARROW else values
        return each_cell(name, cells, lambda cell: convert(cell[np.newaxis])[0, ...])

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
