"""An image's masks, given the same crop, resize and flip as its pixels."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from batchwire import DataError, ops
from batchwire._shared.columns import Column, Kind
from batchwire_server.base.rows import RowContext
from batchwire_server.ops import column_values
from batchwire_server.ops.image import orientation
from batchwire_server.ops.image.decoding import ImageDecoder
from batchwire_server.ops.image.geometry import ImagePlacement
from batchwire_server.ops.image.resizing import nearest
from batchwire_server.ops.stage import BadCell, OpInput, allocate_rows, check_row_bytes, each

_PIXEL_BYTES = 12  # while a mask is decoded, at worst


class Masks:
    """One column of masks: encoded images, or arrays of height and width. Its dtype is the first row's."""

    def __init__(self, op: ops.Image, given: OpInput, name: str) -> None:
        self._name, self._stored, self._orient = name, given.column(name), op.orient
        self._decoder = ImageDecoder("stored", name, orient=op.orient is not False)
        try:
            self._cells: Any = column_values.files(given, self._stored)
        except DataError:
            column_values.require_unpadded(given, self._stored)
            dtype, shape = column_values.form(given, self._stored)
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
        self, values: Any, placements: Sequence[ImagePlacement], context: RowContext, out: Any
    ) -> np.ndarray:
        cells = self._cells(values)
        result = allocate_rows(self.column, len(cells), out)

        def place(row: int) -> None:
            height, width = placements[row].stored
            with context.scratch(_PIXEL_BYTES * height * width):
                result[row] = self._cast(_moved(self._ids(cells[row], placements[row]), placements[row]))
                self._decoder.drop_buffer()

        each(self._name, range(len(cells)), place)
        return result

    def _ids(self, cell: Any, image: ImagePlacement | None = None) -> np.ndarray:
        if cell is None:
            raise BadCell("has no mask: it is null, or holds only a path, which is never opened.")
        if isinstance(cell, np.ndarray):
            turn = self._turn(cell.shape[:2] if cell.ndim in (2, 3) else cell.shape, 1, image)
        else:
            header = self._decoder.header(cell)
            turn = self._turn(header[:2], header.turn, image)
            cell = self._decoder.decode(cell, header, (0, 0, header.height, header.width))
        cell = orientation.turned(cell, turn)
        if cell.ndim == 2:
            return cell
        if cell.shape[2] != 1 and not (cell.shape[2] == 3 and (cell == cell[:, :, :1]).all()):
            raise BadCell(
                f"holds a mask of {cell.shape[2]} channels, so a pixel has no one id. Store it as a palette "
                "or gray image, or turn its colours into ids with a Map."
            )
        return cell[:, :, 0]

    def _turn(self, size: tuple[int, ...], own_turn: int, image: ImagePlacement | None) -> int:
        """What a mask of this size needs, after its own orientation, to line up with its image.

        Where only the image says which way is up, the mask's shape may tell which way it was drawn.
        """
        if image is None:
            return 1
        if self._orient is None and own_turn == 1 != image.turn and sorted(size) == sorted(image.stored):
            if not orientation.swaps_axes(image.turn) or size[0] == size[1]:
                raise BadCell(
                    "holds the mask of an image that its EXIF orientation turns. Pass orient=True if it was "
                    "drawn on the upright image, or orient=False if on the image as it is stored."
                )
            return 1 if size == image.stored else image.turn
        if size != image.stored:
            advice = "" if image.turn == own_turn else " If it was drawn as stored, pass orient=False."
            raise BadCell(
                f"holds a mask of height and width {size}, but its image has {image.stored}.{advice}"
            )
        return 1

    def _cast(self, ids: np.ndarray) -> np.ndarray:
        converted = ids.astype(self.column.dtype, copy=False)
        if converted is not ids and (converted != ids).any():
            raise BadCell(
                f"holds ids that need {ids.dtype}, but the first row's mask is {converted.dtype}. "
                "Store all the masks at one depth."
            )
        return converted


def _moved(ids: np.ndarray, placement: ImagePlacement) -> np.ndarray:
    """Resizes, crops and flips a mask. Each of those picks rows or columns, so one `take` does an axis."""
    for axis in 0, 1:
        scaled = placement.scaled[axis]
        picks = placement.box[axis] + nearest(placement.box[axis + 2], placement.size[axis])
        picks = picks[::-1] if axis and placement.flip else picks
        ids = ids.take(nearest(placement.stored[axis], scaled).take(picks, mode="clip"), axis)
        ids.swapaxes(0, axis)[(picks < 0) | (picks >= scaled)] = 0  # the margin of a centre crop
    return ids
