"""Reading a region of each row, such as a crop, without reading the rest of the row."""

import math
from collections.abc import Sequence

import numpy as np

from batchwire_server.base import limits
from batchwire_server.formats.numpy.dtypes import convert, native_dtype
from batchwire_server.formats.placement import read_rows
from batchwire_server.storage import File, Storage

_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 4 * limits.KIB, 512 * limits.KIB
"""How many bytes could be moved in the time that it takes to start another read."""
_LARGE_ROW_BYTES = 32 * limits.KIB


class RegionReader:
    """A box within C-ordered rows, and the cheapest set of equal spans that covers it."""

    def __init__(
        self, dtype: np.dtype, row_shape: tuple[int, ...], shape: Sequence[int], *, remote: bool
    ) -> None:
        if not row_shape or len(shape) != len(row_shape):
            raise ValueError(f"A region of shape {shape} does not fit rows of shape {row_shape}.")
        self._dtype, self._row_shape, self._shape = dtype, row_shape, tuple(shape)
        self._strides = [dtype.itemsize * math.prod(row_shape[axis + 1 :]) for axis in range(len(shape))]
        overhead = _REMOTE_READ_BYTES if remote else _LOCAL_READ_BYTES
        # A span is a slice along `_axis`, whole on the axes after it, for each index on those before it.
        cost, self._axis = min(
            (math.prod(shape[:axis]) * (shape[axis] * stride + overhead), axis)
            for axis, stride in enumerate(self._strides)
        )
        row_bytes = row_shape[0] * self._strides[0]
        self.saves = row_bytes >= _LARGE_ROW_BYTES and 2 * (cost - overhead) <= row_bytes
        """Whether to read regions: only where rows are large, and it at least halves the cost of a row."""

    def read(
        self,
        storage: Storage,
        files: Sequence[File],
        numbers: np.ndarray | int,
        offsets: np.ndarray,
        starts: np.ndarray,
    ) -> np.ndarray:
        """Read one region of each row. `offsets` say where the rows start, and `starts` are the corners."""
        rows, shape, inner = len(offsets), self._shape, self._axis + 1
        if (
            starts.shape != (rows, len(shape))
            or (starts < 0).any()
            or (starts + shape > self._row_shape).any()
        ):
            raise ValueError("A region lies outside its row.")
        spans = offsets + starts[:, :inner] @ np.array(self._strides[:inner])
        for axis in range(self._axis):
            spans = (spans[:, None] + np.arange(shape[axis]) * self._strides[axis]).reshape(-1)
        data = np.empty((len(spans), shape[self._axis] * self._strides[self._axis]), np.uint8)
        each = np.repeat(np.broadcast_to(numbers, rows), math.prod(shape[: self._axis]))
        read_rows(storage, files, each, spans, data)
        covered = np.ndarray((rows, *shape[:inner], *self._row_shape[inner:]), self._dtype, data)
        dtype = native_dtype(self._dtype)
        if covered.shape[1:] == shape and dtype == self._dtype:
            return covered
        out = np.empty((rows, *shape), dtype)
        for row, corner in enumerate(starts[:, inner:].tolist()):
            box = [slice(start, start + size) for start, size in zip(corner, shape[inner:], strict=True)]
            convert(covered[row][(*[slice(None)] * inner, *box)], out[row])
        return out
