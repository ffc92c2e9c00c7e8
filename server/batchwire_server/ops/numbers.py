"""Cast and Normalize: arithmetic on each value."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._columns import Column, Kind, Rows, dtype_named, object_array
from batchwire_server.ops import arrow, views
from batchwire_server.ops.binding import (
    BadCell,
    BuiltIn,
    ChannelsFirst,
    Convert,
    Input,
    RecordLabel,
    allocate,
    each,
    reject,
    retyped,
)
from batchwire_server.ops.stage import Context
from batchwire_server.rows import Destinations

EXACT_FLOAT32 = 1 << 24
"""From here on, one float32 stands for several integers."""


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype.name.startswith(("bfloat", "float"))


def exactly(given: Input, column: Column, value: Any, dtype: np.dtype) -> np.ndarray:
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


def _elementwise(
    given: Input, column: Column, dtype: np.dtype, write: Callable[[np.ndarray, np.ndarray], None]
) -> Convert:
    """A stage in which `write(values, result)` converts arrays with a first axis of rows."""
    name, shape = column.name, views.form(given, column)[1]

    def convert(values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        result = allocate(name, values.shape, dtype, out)
        with np.errstate(over="ignore"):
            write(values, result)
        return result

    def convert_cells(values: Any, out: np.ndarray | None) -> np.ndarray:
        cells = arrow.cells(name, values, dtype) if column.kind is Kind.ARROW else values
        return object_array(
            each(name, cells, lambda cell: None if cell is None else convert(cell[np.newaxis])[0, ...])
        )

    def convert_nullable(values: pa.Array, out: np.ndarray | None) -> Any:
        present, nulls = arrow.tensor(values)
        result = convert(present, out)
        if keeps_nulls:
            return arrow.from_tensor(result, nulls)
        if nulls is not None:
            result[nulls] = arrow.missing_value(dtype)
        return result

    if views.is_ragged(given, column):
        return Convert(given, retyped(column, Kind.RAGGED, dtype, shape), convert_cells)
    if column.kind is Kind.DENSE:
        return Convert(given, retyped(column, Kind.DENSE, dtype, shape, padding=column.padding), convert)
    keeps_nulls = arrow.missing_value(dtype) is None or (column.masked and dtype.kind == "f")
    if keeps_nulls:
        if dtype.kind not in "biuf":
            raise given.refuse(column, f"{dtype} has nothing to stand for a null. Put FillNull first.")
        kind = arrow.from_tensor(np.empty((0, *shape), dtype)).type
        return Convert(given, dataclasses.replace(column, arrow_type=kind), convert_nullable)
    return Convert(given, retyped(column, Kind.DENSE, dtype, shape), convert_nullable)


class _LabelCast(BuiltIn):
    """A cast of RecordIO labels to integers, which warns on meeting one that float32 may have rounded."""

    def __init__(self, inner: Convert) -> None:
        self._inner, self.columns, self.writes = inner, inner.columns, inner.writes

    def apply(self, rows: Rows, context: Context, out: Destinations) -> Rows:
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


def cast(op: ops.Cast, given: Input) -> BuiltIn | None:
    stage, column, dtype = _cast(op, given), given.column(op.column), dtype_named(op.dtype)
    from_floats = isinstance(column, RecordLabel) and views.form(given, column)[0].kind == "f"
    return _LabelCast(stage) if stage and from_floats and dtype.kind in "iu" else stage


def _cast(op: ops.Cast, given: Input) -> Convert | None:
    column, dtype = given.column(op.column), dtype_named(op.dtype)
    kind = column.arrow_type if column.kind is Kind.ARROW else None
    if kind is not None and (pa.types.is_decimal(kind) or arrow.is_text(kind)) and is_number(dtype):
        return _parse(op, given, column, dtype)
    source = views.form(given, column)[0]
    if column.kind is Kind.DENSE and source == dtype:
        return None
    times = (source.kind in "Mm" and dtype.kind in source.kind + "iu") or (
        source.kind in "iu" and dtype.kind in "Mm"
    )
    if not (times or (is_number(source) and is_number(dtype))):
        advice = " For raw bytes, use Reinterpret." if source.kind == "V" else ""
        raise given.refuse(column, f"it has no conversion to {dtype}.{advice}")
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
    return _elementwise(given, column, dtype, write)


def _parse(op: ops.Cast, given: Input, column: Column, dtype: np.dtype) -> Convert | None:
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


def normalize(op: ops.Normalize, given: Input) -> Convert:
    column = given.column(op.column)
    source, shape = views.form(given, column)
    if not is_number(source) or source.kind == "c":
        raise given.refuse(column, "it takes real numbers.")
    views.require_unpadded(given, column)
    dtype = source if source.kind == "f" and source.itemsize > 4 else np.dtype(np.float32)
    mean, std = np.broadcast_arrays(np.array(op.mean, dtype), np.array(op.std, dtype))
    if mean.size == 1:
        mean, std = mean.reshape(()), std.reshape(())
    elif mean.ndim == 1 and len(shape) > 1 and _channels_come_first(column, shape, len(mean)):
        mean, std = (array.reshape(-1, *[1] * (len(shape) - 1)) for array in (mean, std))
    if not _spreads_over(mean.shape, shape):
        raise given.refuse(column, f"a mean and std of shape {mean.shape} do not match its channels.")
    if mean.ndim == 1 and len(shape) > 2 and -1 not in shape[-2:]:
        # numpy is several times quicker over whole lines of pixels than over three channels at a time.
        mean, std = (np.tile(array, (shape[-2], 1)) for array in (mean, std))

    def write(values: np.ndarray, result: np.ndarray) -> None:
        if not is_number(values.dtype) or not _spreads_over(mean.shape, values.shape[1:]):  # a ragged cell
            raise BadCell(f"is {values.dtype} of shape {values.shape[1:]}, which mean and std do not match.")
        if values.dtype.kind in "iu" and values.itemsize > 2:  # float32 would round them before subtracting
            np.divide(values - mean.astype(np.float64), std, out=result, casting="same_kind")
        else:
            np.copyto(result, values, casting="unsafe")
            np.divide(np.subtract(result, mean, out=result), std, out=result)

    stage = _elementwise(given, column, dtype, write)
    if source == np.uint8 and _suits_unit_range(np.array(op.mean), np.array(op.std)):
        stage.warnings = (
            f"Normalize has a mean and std for values from 0 to 1, but column {column.name!r} is uint8, and "
            "is not divided by 255 first. If these are torchvision's constants, multiply them by 255: "
            f"mean={_times_255(op.mean)}, std={_times_255(op.std)}.",
        )
    return stage


def _suits_unit_range(mean: np.ndarray, std: np.ndarray) -> bool:
    """A mean of 0 only scales, and a std of 1 only shifts, which may suit any range."""
    return bool(((mean >= 0) & (mean <= 1)).all() and mean.any() and ((std > 0) & (std < 1)).all())


def _times_255(values: Any) -> Any:
    return np.round(np.array(values, float) * 255, 4).tolist()


def _channels_come_first(column: Column, shape: tuple[int, ...], channels: int) -> bool:
    return isinstance(column, ChannelsFirst) or shape[0] == channels != shape[-1]


def _spreads_over(small: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(small), reversed(shape), strict=False)
    return len(small) <= len(shape) and all(size == 1 or whole in (size, -1) for size, whole in pairs)
