"""Normalize: (value * scale - mean) / std."""

import itertools

import numpy as np

from batchwire import DataError, ops
from batchwire._shared.columns import Column
from batchwire_server.base.rows import BadRows
from batchwire_server.ops import column_values
from batchwire_server.ops.numbers import elementwise, is_number, too_large
from batchwire_server.ops.stage import (
    BadCell,
    Binder,
    ChannelsFirst,
    ChannelsSecond,
    ColumnStage,
    OpInput,
    reject,
)

_SAMPLED_ROWS = 8


def normalize(op: ops.Normalize, given: OpInput) -> ColumnStage:
    column = given.column(op.column)
    source, shape = column_values.form(given, column)
    if not is_number(source) or source.kind == "c":
        raise given.refuse(column, "it takes real numbers.")
    column_values.require_unpadded(given, column)
    dtype = source if source.kind == "f" and source.itemsize > 4 else np.dtype(np.float32)
    if op.scale is None and _suits_unit_range(op) and (max_value := _max_pixel(given, column)):
        raise DataError(
            f"Normalize has a mean and std for values from 0 to 1, but column {column.name!r} has those of "
            f"uint{max_value.bit_length()}, which run to {max_value}. Pass scale=1/{max_value} to divide "
            "them first, as torchvision's ToTensor does; or scale=1 if they are 0 and 1, as in a mask."
        )
    # The scale goes into the constants, which saves a pass over the values.
    with np.errstate(all="ignore"):
        mean, std = (np.divide(each, op.scale or 1).astype(dtype) for each in (op.mean, op.std))
    if not (np.isfinite(mean).all() and np.isfinite(std).all() and std.all()):
        raise given.refuse(column, f"{dtype} cannot hold this mean and std. Cast it to float64 first.")
    mean, std = np.broadcast_arrays(mean, std)
    if mean.size == 1:
        mean, std = mean.reshape(()), std.reshape(())
    elif mean.ndim == 1 and isinstance(column, ChannelsSecond):
        mean, std = (array.reshape(-1, 1, 1) for array in (mean, std))
    elif mean.ndim == 1 and len(shape) > 1 and _channels_come_first(column, shape, len(mean)):
        if len(shape) > 3 and shape[1] == len(mean):  # such as three frames, each of three channels
            raise given.refuse(column, "its channels may be on either axis. Nest the lists to say which.")
        mean, std = (array.reshape(-1, *[1] * (len(shape) - 1)) for array in (mean, std))
    if not _broadcasts_to(mean.shape, shape):
        raise given.refuse(column, f"a mean and std of shape {mean.shape} do not match its channels.")
    if mean.ndim == 1 and len(shape) > 2 and -1 not in shape[-2:]:
        # numpy is several times quicker over whole lines of pixels than over three channels at a time.
        mean, std = (np.tile(array, (shape[-2], 1)) for array in (mean, std))

    def compute(values: np.ndarray, result: np.ndarray) -> None:
        if values.dtype.kind in "iu" and values.itemsize > 2:  # float32 would round them before subtracting
            np.divide(values - mean.astype(np.float64), std, out=result, casting="same_kind")
        else:
            np.copyto(result, values, casting="unsafe")
            np.divide(np.subtract(result, mean, out=result), std, out=result)

    def write(values: np.ndarray, result: np.ndarray) -> None:
        if not is_number(values.dtype) or not _broadcasts_to(mean.shape, values.shape[1:]):  # a ragged cell
            raise BadCell(f"is {values.dtype} of shape {values.shape[1:]}, which mean and std do not match.")
        try:
            with np.errstate(over="ignore" if "overflow" in given.accept else "raise"):
                compute(values, result)
        except FloatingPointError:
            compute(values, result)
            reject(column.name, np.isfinite(values) & ~np.isfinite(result), lambda _: too_large(dtype))

    return elementwise(given, column, dtype, write)


def _suits_unit_range(op: ops.Normalize) -> bool:
    """Whether the mean and std are meant for values from 0 to 1. Zeros and ones alone suit any range."""
    constants = np.append(op.mean, op.std)
    return bool(((constants >= 0) & (constants <= 1)).all() and (constants % 1).any())


def _max_pixel(given: OpInput, column: Column) -> int | None:
    """The top of the column's range, if it holds pixels that nothing has scaled."""
    if not (pixels := given.history.pixels_in(column)):
        return None
    if pixels.certain:
        return pixels.max_value
    for rows, _ in itertools.islice(given.sample(), _SAMPLED_ROWS):  # Only its rows tell what a Map has done.
        try:
            cell = column_values.cells(column, rows[column.name])[0]
        except BadRows:
            continue
        if cell is not None and (cell > 2).any() and (cell >= 0).all():
            return pixels.max_value
    return None


def _channels_come_first(column: Column, shape: tuple[int, ...], channels: int) -> bool:
    return isinstance(column, ChannelsFirst) or shape[0] == channels != shape[-1]


def _broadcasts_to(small: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(small), reversed(shape), strict=False)
    return len(small) <= len(shape) and all(size == 1 or whole in (size, -1) for size, whole in pairs)


BINDER = Binder(normalize)
