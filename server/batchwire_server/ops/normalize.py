"""Normalize: (value - mean) / std."""

from typing import Any

import numpy as np

from batchwire import ops
from batchwire._shared.columns import Column
from batchwire_server.ops import column_values
from batchwire_server.ops.numbers import elementwise, is_number
from batchwire_server.ops.stage import BadCell, Binder, ChannelsFirst, ColumnStage, OpInput


def normalize(op: ops.Normalize, given: OpInput) -> ColumnStage:
    column = given.column(op.column)
    source, shape = column_values.form(given, column)
    if not is_number(source) or source.kind == "c":
        raise given.refuse(column, "it takes real numbers.")
    column_values.require_unpadded(given, column)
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

    stage = elementwise(given, column, dtype, write)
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


BINDER = Binder(normalize)
