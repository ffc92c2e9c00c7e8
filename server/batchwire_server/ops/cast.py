"""Cast: values as another dtype, refusing any that would wrap or be cut."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.columns import Column, Kind, Rows, dtype_named
from batchwire._shared.columns.arrow_types import (
    is_text,
)
from batchwire_server.base.rows import Destinations, RoundedLabel, RowContext
from batchwire_server.ops import column_values
from batchwire_server.ops.numbers import elementwise, exactly, is_number
from batchwire_server.ops.stage import (
    BadCell,
    Binder,
    ColumnStage,
    OpInput,
    Stage,
    each,
    reject,
)

EXACT_FLOAT32 = 1 << 24
"""From here on, one float32 stands for several integers."""


def misfits(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Marks the values that `dtype`, if of integers or times, would wrap or cut. None if there are none."""
    if values.dtype.kind in "Mm" and dtype.kind in "Mm" and np.can_cast(values.dtype, dtype):
        bad = values.astype(dtype).astype(values.dtype).view(np.int64) != values.view(np.int64)
        return bad if bad.any() else None  # A finer unit has a shorter range.
    if dtype.kind not in "iu" or np.can_cast(values.dtype, dtype) or not values.size:
        return None
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    if values.dtype.kind in "Mm":
        counts = values.view(np.int64)
        bad = np.isnat(values) | (counts < least) | (counts > most)
    elif values.dtype.kind in "iu":
        if least <= int(values.min()) and int(values.max()) <= most:
            return None
        bad = (values < least) | (values > most)
    else:  # Both bounds are powers of two, so they are exact as floats. NaN fails every comparison.
        wide = values if values.itemsize >= 4 else values.astype(np.float32)
        bad = ~((wide >= float(least)) & (wide < float(most + 1)) & (wide == np.floor(wide)))
    return bad if bad.any() else None


class _LabelCast(Stage):
    """A cast of RecordIO labels to integers, which warns on meeting one that float32 may have rounded."""

    def __init__(self, inner: ColumnStage) -> None:
        self._inner, self.columns, self.writes = inner, inner.columns, inner.writes

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        (name,) = self.writes
        rows = self._inner.apply(rows, context, out)
        labels = rows[name]
        cells = labels if labels.dtype == object else [labels]
        if any(cell.size and max(int(cell.max()), -int(cell.min())) >= EXACT_FLOAT32 for cell in cells):
            context.progress.warnings.add(
                f"Cast makes integers of column {name!r}, which has values of 2^24 (16,777,216) or more. "
                "RecordIO stores labels as float32, so these lost their low bits when they were written, and "
                "different labels may now be equal. Store such numbers in the record's `id`, which is exact."
            )
        return rows


def cast(op: ops.Cast, given: OpInput) -> Stage | None:
    stage, column, dtype = _cast(op, given), given.column(op.column), dtype_named(op.dtype)
    from_floats = isinstance(column, RoundedLabel) and column_values.form(given, column)[0].kind == "f"
    return _LabelCast(stage) if stage and from_floats and dtype.kind in "iu" else stage


def _cast(op: ops.Cast, given: OpInput) -> ColumnStage | None:
    column, dtype = given.column(op.column), dtype_named(op.dtype)
    kind = column.arrow_type if column.kind is Kind.ARROW else None
    if kind is not None and (pa.types.is_decimal(kind) or is_text(kind)) and is_number(dtype):
        return _parse(op, given, column, dtype)
    source = column_values.form(given, column)[0]
    if column.kind is Kind.DENSE and source == dtype:
        return None
    times = (source.kind in "Mm" and dtype.kind in source.kind + "iu") or (
        source.kind in "iu" and dtype.kind in "Mm"
    )
    if not (times or (is_number(source) and is_number(dtype))):
        advice = " For raw bytes, use Reinterpret." if source.kind == "V" else ""
        raise given.refuse(column, f"it has no conversion to {dtype}.{advice}")
    if source.kind in "Mm" and dtype.kind in "Mm" and not _units_convert(source, dtype):
        raise given.refuse(column, f"{dtype} needs a unit near that of {source}, such as [ms] or [ns].")
    if source.kind == "c" and dtype.kind != "c":
        raise given.refuse(column, f"{dtype} would lose the imaginary parts.")

    def write(values: np.ndarray, result: np.ndarray) -> None:
        if values.dtype != source and not (is_number(values.dtype) and values.dtype.kind != "c"):
            raise BadCell(f"is {values.dtype} here, which cannot be cast to {dtype}.")  # a ragged cell
        if (bad := misfits(values, dtype)) is not None:
            first = lambda row: values[row, ...][bad[row, ...]][0]  # noqa: E731
            reject(column.name, bad, lambda row: f"holds {first(row)}, which {dtype} cannot hold exactly.")
        np.copyto(result, values, casting="unsafe")

    if column.padding is not None:
        column = dataclasses.replace(column, padding=exactly(given, column, column.padding, dtype)[()])
    stage = elementwise(given, column, dtype, write)
    stage.lossy = dtype.kind in "bMm"  # a bool, or a coarser time
    return stage


def _units_convert(source: np.dtype, dtype: np.dtype) -> bool:
    try:
        return np.zeros(1, source).astype(dtype).dtype == dtype
    except (OverflowError, ValueError):
        return False


def _parse(op: ops.Cast, given: OpInput, column: Column, dtype: np.dtype) -> ColumnStage | None:
    """Decimals and text go by way of Arrow's widest number of the kind wanted."""
    wide = {"i": pa.int64(), "u": pa.uint64(), "b": pa.bool_()}.get(dtype.kind, pa.float64())
    widened = given.replacing(dataclasses.replace(column, arrow_type=wide))
    stage = _cast(op, dataclasses.replace(given, columns=widened))
    assert stage
    narrow = stage.convert

    def check(value: pa.Scalar) -> None:
        try:
            value.cast(wide)
        except pa.ArrowException:
            raise BadCell(f"holds {str(value)[:80]!r}, which is not a value of {dtype}.") from None

    def convert(values: pa.Array, out: np.ndarray | None) -> Any:
        try:
            numbers = values.cast(wide)
        except pa.ArrowException:
            each(column.name, values, check)
            raise
        return narrow(numbers, out)

    stage.convert = convert
    return stage


BINDER = Binder(cast)
