"""Cast: values as another dtype, refusing any that would wrap, overflow or be cut."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.columns import Column, Kind, dtype_named
from batchwire._shared.columns.arrow_types import is_text
from batchwire._shared.columns.from_arrow import to_tensor
from batchwire._shared.data.accept import how_to_accept
from batchwire_server.base.rows import RoundedLabel
from batchwire_server.ops import column_values
from batchwire_server.ops.numbers import elementwise, exactly, is_float, is_number, overflows, too_large
from batchwire_server.ops.stage import BadCell, Binder, ColumnStage, OpInput, each, reject

EXACT_FLOAT32 = 1 << 24
"""From here on, one float32 stands for several integers."""
_ROUNDED = (
    "holds a label of 2^24 (16,777,216) or more. RecordIO stores labels as float32, so it may have lost its "
    "low bits when it was written. Store such numbers in the record's `id`, which is exact, or take them as "
    f"they are. {how_to_accept('rounded_labels')}"
)


def unrepresentable(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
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


def cast(op: ops.Cast, given: OpInput) -> ColumnStage | None:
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
    from_labels = isinstance(column, RoundedLabel) and source.kind == "f" and dtype.kind in "iu"
    refuses_rounded = from_labels and "rounded_labels" not in given.accept
    refuses_overflow = is_float(dtype) and "overflow" not in given.accept

    def write(values: np.ndarray, result: np.ndarray) -> None:
        if values.dtype != source and not (is_number(values.dtype) and values.dtype.kind != "c"):
            raise BadCell(f"is {values.dtype} here, which cannot be cast to {dtype}.")  # a ragged cell
        if (bad := unrepresentable(values, dtype)) is not None:
            first = lambda row: values[row, ...][bad[row, ...]][0]  # noqa: E731
            reject(column.name, bad, lambda row: f"holds {first(row)}, which {dtype} cannot hold exactly.")
        if refuses_rounded:
            reject(column.name, np.abs(values) >= EXACT_FLOAT32, lambda _: _ROUNDED)
        if not refuses_overflow:
            np.copyto(result, values, casting="unsafe")
        elif not _cast_in_range(values, result) and (bad := overflows(values, result)) is not None:
            reject(column.name, bad, lambda _: too_large(dtype))

    if column.padding is not None:
        column = dataclasses.replace(column, padding=exactly(given, column, column.padding, dtype)[()])
    stage = elementwise(given, column, dtype, write)
    stage.lossy = dtype.kind in "bMm"  # a bool, or a coarser time
    return stage


def _cast_in_range(values: np.ndarray, result: np.ndarray) -> bool:
    """Casts, and returns whether nothing can have overflowed. numpy says so at no cost, for its own types."""
    try:
        with np.errstate(over="raise"):
            np.copyto(result, values, casting="unsafe")
    except FloatingPointError:
        np.copyto(result, values, casting="unsafe")
        return False
    return values.dtype.type.__module__ == result.dtype.type.__module__ == "numpy"


def _units_convert(source: np.dtype, dtype: np.dtype) -> bool:
    try:
        return np.zeros(1, source).astype(dtype).dtype == dtype
    except (OverflowError, ValueError):
        return False


def _parse(op: ops.Cast, given: OpInput, column: Column, dtype: np.dtype) -> ColumnStage | None:
    """Decimals and text go by way of Arrow's widest number of the kind wanted."""
    wide = {"i": pa.int64(), "u": pa.uint64(), "b": pa.bool_()}.get(dtype.kind, pa.float64())
    widened = given.replacing(dataclasses.replace(column, arrow_type=wide))
    stage = cast(op, dataclasses.replace(given, columns=widened))
    assert stage
    narrow = stage.convert
    may_overflow = is_text(column.arrow_type) and is_float(dtype) and "overflow" not in given.accept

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
        if may_overflow and (infinite := np.isinf(to_tensor(numbers)[0])).any():  # such as "1e999"
            import pyarrow.compute as pc  # slow to import, and numbers never need it

            spelt_out = pc.match_substring(values.cast(pa.large_string()), "inf", ignore_case=True)
            reject(column.name, infinite & ~to_tensor(spelt_out)[0], lambda _: too_large(dtype))
        return narrow(numbers, out)

    stage.convert = convert
    return stage


BINDER = Binder(cast)
