"""Image: decode, resize, crop and flip. This binds the op, and `rendering` does its work."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from batchwire import DataError, ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops import column_values
from batchwire_server.ops.history import Cut
from batchwire_server.ops.image.boxes import Boxes, FieldBoxes, bind_boxes
from batchwire_server.ops.image.decoding import CHANNELS, ImageDecoder
from batchwire_server.ops.image.geometry import draws_box
from batchwire_server.ops.image.masks import Masks
from batchwire_server.ops.image.rendering import ImageRun, View, shape
from batchwire_server.ops.image.resizing import Resizer
from batchwire_server.ops.stage import Binder, ChannelsFirst, DecodingStage, OpInput, check_row_bytes, each


class ImageStage(DecodingStage):
    """Decodes a column of images, one row after another, on the thread that calls it."""

    random = lossy = True

    def __init__(self, op: ops.Image, given: OpInput) -> None:
        self._op, self._files = op, column_values.files(given, given.column(op.column))
        self._size = size = cast("tuple[int, int] | None", op.size)
        orient, lossy = op.orient is not False, "lossy_images" in given.accept
        self._decoder = decoder = ImageDecoder(op.mode, op.column, orient=orient, lossy=lossy)
        later_images = _later_images(op, given)
        self.decodes, self.reads = (op.column, op.mode, orient), frozenset([op.column, *later_images])
        resizer = Resizer(op)
        if size:
            decoder.check_pixels(size[0], size[1])
        dtype, channels = self._form(given)
        self._result = result = (ChannelsFirst if op.layout == "CHW" else Column)(
            op.into or op.column,
            Kind.DENSE if op.size else Kind.RAGGED,
            dtype,
            shape(op, *(size or (-1, -1)), channels),
        )
        check_row_bytes(given, result)
        self.per_step = not op.size
        label_names = [*op.masks, *([op.boxes] if op.boxes else [])]
        labels = self._bind_labels(given, label_names)
        self._view = View(op, size, result, self._files, later_images, labels, decoder, resizer)
        self.columns = given.replacing(result, *(label.column for label in labels))
        if op.into:
            given.require_unused(op.into)
            self.columns += (result,)
        self.writes = (result.name, *(label.column.name for label in labels))
        random = op.flip or draws_box(op)
        self.cut = Cut("Image", [op.column, *label_names], [result.name, *label_names], random)
        needs_file = op.into or labels or later_images or op.mode == "stored"
        # Images at their stored size are too large to keep.
        if not needs_file and (op.resize or (op.size and not draws_box(op))):
            self.keeps = op.column

    def _form(self, given: OpInput) -> tuple[np.dtype, int]:
        """The dtype and the channels. Stored ones are the first row's; with no size they may vary."""
        if self._op.mode != "stored":
            return np.dtype(np.uint8), CHANNELS[self._op.mode]

        def corner(data: memoryview | None) -> np.ndarray:
            header = self._decoder.header(data)
            assert data is not None
            return self._decoder.decode(data, header, (0, 0, 1, 1))

        first = given.first(
            self._op.column, lambda values: each(self._op.column, self._files(values), corner)
        )
        first = np.empty((1, 1, 1), np.uint8) if first is None else first
        return first.dtype, first.shape[2] if self._size else -1

    def _bind_labels(self, given: OpInput, names: list[str]) -> list[Masks | Boxes | FieldBoxes]:
        op = self._op
        if moved := next(filter(given.history.has_decoded, names), None):
            raise DataError(
                f"Image cannot take column {moved!r}: an earlier Image has changed it, so it no longer fits "
                "the stored image."
            )
        labels = [bind_boxes(op, given, n) if n == op.boxes else Masks(op, given, n) for n in names]
        if labels and labels[-1].column.name == self._result.name:
            raise given.refuse(labels[-1].column, "its pixels would replace its boxes. Give Image an `into`.")
        return labels

    def begin(self, rows: Rows, context: RowContext, out: Destinations) -> ImageRun:
        return ImageRun(self._view, rows, context, out)


def _later_images(op: ops.Image, given: OpInput) -> dict[str, Callable[[Any], Any]]:
    """How to read the other columns that later Images decode, where no op has said how they are turned."""
    later = [other for other in given.later if isinstance(other, ops.Image) and other.column != op.column]
    names = {other.column for other in later if op.orient is None and other.orient is None}
    later_images = {}
    for column in (column for column in given.columns if column.name in names):
        with contextlib.suppress(DataError):  # it may become an image only later
            later_images[column.name] = column_values.files(given, column)
    return later_images


def _varying(op: ops.Image, after: frozenset[str]) -> frozenset[str]:
    return after - {op.into or op.column} | {*op.masks, *([op.boxes] if op.boxes else [])}


BINDER = Binder(ImageStage, varying=_varying)
