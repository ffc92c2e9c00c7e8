"""An image's masks and boxes, given the same crop, resize and flip as its pixels."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from batchwire import DataError, ops
from batchwire._shared.columns import Column, Kind, object_array
from batchwire_server.base.rows import RowContext
from batchwire_server.ops import column_values
from batchwire_server.ops.image.decoding import ImageDecoder
from batchwire_server.ops.image.geometry import Placement
from batchwire_server.ops.image.resizing import nearest
from batchwire_server.ops.stage import BadCell, OpInput, allocate, check_row_bytes, each

_PIXEL_BYTES = 12  # while a mask is decoded, at worst


class Masks:
    """One column of masks: encoded images, or arrays of height and width. Its dtype is the first row's."""

    def __init__(self, op: ops.Image, given: OpInput, name: str) -> None:
        self._name, self._stored = name, given.column(name)
        self._decoder = ImageDecoder("stored", name, orient=bool(op.orient))
        try:
            self._cells: Any = column_values.files(given, self._stored)
        except DataError:
            dtype, shape = _form(given, self._stored)
            if dtype.kind not in "biuf" or len(shape) not in (2, 3):
                raise given.refuse(self._stored, "a mask is an encoded image, or a 2-D array.") from None
            self._cells = lambda values: column_values.cells(self._stored, values)
        else:
            first = given.first(name, lambda values: each(name, self._cells(values), self._ids))
            dtype = np.dtype(np.uint8) if first is None else first.dtype
        size = cast("tuple[int, int] | None", op.size)
        self.column = Column(name, Kind.DENSE if size else Kind.RAGGED, dtype, size or (-1, -1))
        check_row_bytes(given, self.column)

    def apply(
        self, values: Any, placements: Sequence[Placement], context: RowContext, out: Any
    ) -> np.ndarray:
        cells, column = self._cells(values), self.column
        result = np.empty(len(cells), object)
        if column.fixed:
            result = allocate(self._name, (len(cells), *column.shape), column.dtype, out)

        def place(row: int) -> None:
            height, width = placements[row].stored
            with context.scratch(_PIXEL_BYTES * height * width):
                result[row] = self._fitted(_placed(self._ids(cells[row], (height, width)), placements[row]))
                self._decoder.drop_buffer()

        each(self._name, range(len(cells)), place)
        return result

    def _ids(self, cell: Any, size: tuple[int, int] | None = None) -> np.ndarray:
        """`size` is that of its image."""
        if cell is None:
            raise BadCell("has no mask: it is null, or holds only a path, which is never opened.")
        if isinstance(cell, np.ndarray):
            _check_size(cell.shape[:2] if cell.ndim in (2, 3) else cell.shape, size)
        else:
            header = self._decoder.header(cell)
            _check_size(header[:2], size)
            cell = self._decoder.decode(cell, header, (0, 0, header.height, header.width))
        if cell.ndim == 2:
            return cell
        if cell.shape[2] != 1 and not (cell.shape[2] == 3 and (cell == cell[:, :, :1]).all()):
            raise BadCell(
                f"holds a mask of {cell.shape[2]} channels, so a pixel has no one id. Store it as a palette "
                "or gray image, or turn its colours into ids with a Map."
            )
        return cell[:, :, 0]

    def _fitted(self, ids: np.ndarray) -> np.ndarray:
        fitted = ids.astype(self.column.dtype, copy=False)
        if fitted is not ids and (fitted != ids).any():
            raise BadCell(
                f"holds ids that need {ids.dtype}, but the first row's mask is {fitted.dtype}. "
                "Store all the masks at one depth."
            )
        return fitted


def _form(given: OpInput, column: Column) -> tuple[np.dtype, tuple[int, ...]]:
    column_values.require_unpadded(given, column)
    return column_values.form(given, column)


def _check_size(found: tuple[int, ...], size: tuple[int, int] | None) -> None:
    if size and tuple(found) != size:
        raise BadCell(f"holds a mask of height and width {tuple(found)}, but its image has {size}.")


def _placed(ids: np.ndarray, placement: Placement) -> np.ndarray:
    """Each step picks whole rows or columns, so they are joined into one pick for each axis."""
    for axis in 0, 1:
        scaled = placement.scaled[axis]
        picks = placement.box[axis] + nearest(placement.box[axis + 2], placement.size[axis])
        picks = picks[::-1] if axis and placement.flip else picks
        ids = ids.take(nearest(placement.stored[axis], scaled).take(picks, mode="clip"), axis)
        ids.swapaxes(0, axis)[(picks < 0) | (picks >= scaled)] = 0  # the margin of a centre crop
    return ids


class Boxes:
    """One column of boxes, each (x1, y1, x2, y2) in pixels. A row may have any number."""

    def __init__(self, given: OpInput, name: str) -> None:
        self._stored = given.column(name)
        dtype, shape = _form(given, self._stored)
        if dtype.kind not in "iuf" or len(shape) not in (1, 2) or shape[-1] not in (-1, 4):
            raise given.refuse(self._stored, "boxes are lists of (x1, y1, x2, y2).")
        self.column = Column(name, Kind.RAGGED, np.dtype(np.float32), (-1, 4))

    def apply(
        self, values: Any, placements: Sequence[Placement], context: RowContext, out: Any
    ) -> np.ndarray:
        pairs = zip(column_values.cells(self._stored, values), placements, strict=True)
        return object_array(each(self.column.name, pairs, lambda pair: _moved(*pair)))


def _moved(cell: np.ndarray | None, placement: Placement) -> np.ndarray:
    if cell is None or not cell.size:
        return np.empty((0, 4), np.float32)
    if cell.ndim not in (1, 2) or cell.shape[-1] != 4:
        raise BadCell(f"has the shape {cell.shape}, but a box is four numbers: (x1, y1, x2, y2).")
    corners = cell.astype(float).reshape(-1, 2, 2)[:, :, ::-1]  # as (y, x), like the sizes
    if (backwards := (corners[:, 1] < corners[:, 0]).any(axis=1)).any():
        raise BadCell(
            f"holds the box {cell.reshape(-1, 4)[backwards][0].tolist()}, which ends before it starts. "
            "Boxes are (x1, y1, x2, y2): convert any that give a width and height."
        )
    corners = corners * placement.scaled / placement.stored - placement.box[:2]
    corners = np.clip(corners * placement.size / placement.box[2:], 0, placement.size)
    if placement.flip:
        corners[:, :, 1] = placement.size[1] - corners[:, ::-1, 1]
    return corners[:, :, ::-1].reshape(-1, 4).astype(np.float32)
