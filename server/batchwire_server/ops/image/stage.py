"""Image: decode, resize, crop and flip."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from batchwire import DataError, ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.errors import require
from batchwire_server.base import limits
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops import column_values
from batchwire_server.ops.history import Cut
from batchwire_server.ops.image import geometry, orientation
from batchwire_server.ops.image.boxes import Boxes, FieldBoxes, bind_boxes
from batchwire_server.ops.image.decoding import CHANNELS, ImageDecoder, ImageHeader
from batchwire_server.ops.image.masks import Masks
from batchwire_server.ops.image.resizing import Resizer
from batchwire_server.ops.stage import (
    BadCell,
    Binder,
    ChannelsFirst,
    OpInput,
    Stage,
    allocate_rows,
    check_row_bytes,
    each,
)

_UNREADABLE = ImageHeader(1, 1, None)
_PIXEL_BYTES = 12  # while it is decoded, converted and resized, at worst


class ImageStage(Stage):
    """Decodes a column of images, one row after another, on the thread that calls it."""

    random = lossy = True

    def __init__(self, op: ops.Image, given: OpInput) -> None:
        self._op, self._files = op, column_values.files(given, given.column(op.column))
        self._size = cast("tuple[int, int] | None", op.size)
        lossy = "lossy_images" in given.accept
        self._decoder = ImageDecoder(op.mode, op.column, orient=op.orient is not False, lossy=lossy)
        self._later_images = _later_images(op, given)
        self._resizer = Resizer(op)
        self._cv2: Any = require("cv2", extra="image", purpose="Image")
        self._cv2.setNumThreads(0)  # The server's own threads already fill the cores.
        if self._size:
            self._decoder.check_pixels(self._size[0], self._size[1])
        dtype, self._channels = self._form(given)
        self._result = (ChannelsFirst if op.layout == "CHW" else Column)(
            op.into or op.column,
            Kind.DENSE if op.size else Kind.RAGGED,
            dtype,
            self._shape(*(self._size or (-1, -1)), self._channels),
        )
        check_row_bytes(given, self._result)
        self.per_step = not op.size
        label_names = [*op.masks, *([op.boxes] if op.boxes else [])]
        self._labels = self._bind_labels(given, label_names)
        self.columns = given.replacing(self._result, *(labels.column for labels in self._labels))
        if op.into:
            given.require_unused(op.into)
            self.columns += (self._result,)
        self.writes = (self._result.name, *(labels.column.name for labels in self._labels))
        self._draws_box = op.crop in ("random", "random_resized")
        self.cut = Cut(
            "Image", [op.column, *label_names], [self._result.name, *label_names], op.flip or self._draws_box
        )
        needs_file = op.into or self._labels or self._later_images or op.mode == "stored"
        # Images at their stored size are too large to keep.
        if not needs_file and (op.resize or (op.size and not self._draws_box)):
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

    def _shape(self, height: int, width: int, channels: int) -> tuple[int, ...]:
        return (channels, height, width) if self._op.layout == "CHW" else (height, width, channels)

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        op, name = self._op, self._result.name
        found = context.kept.found if context.kept else [None] * len(context.keys)
        files = (
            self._files(rows[op.column]) if any(pixels is None for pixels in found) else [None] * len(found)
        )
        headers = [
            self._header(data) if pixels is None else ImageHeader(pixels.shape[0], pixels.shape[1], None)
            for data, pixels in zip(files, found, strict=True)
        ]
        sizes = np.array([header[:2] for header in headers], np.int64).reshape(-1, 2)
        if op.resize:
            sizes = geometry.shorter_side_to(op.resize, sizes)
        boxes = geometry.boxes(op, sizes, context.keys).tolist()
        flips = geometry.flips(context.keys).tolist() if op.flip else [False] * len(files)
        scaled = sizes.tolist()
        result = allocate_rows(self._result, len(files), out.get(name))
        if not op.size:
            channels = [CHANNELS.get(op.mode, header.channels) for header in headers]
            size = int((sizes.prod(axis=1, dtype=float) * channels).sum()) * self._result.dtype.itemsize
            limits.enforce(size, limits.STEP_BYTES, f"Bytes of {name!r} in one step", "Give Image a size.")

        later_images = {other: read(rows[other]) for other, read in self._later_images.items()}

        def cropped(row: int) -> np.ndarray:
            data, header, box, pixels = files[row], headers[row], boxes[row], found[row]
            if pixels is None:
                assert data is not None
                if not (context.kept and self._worth_keeping(header, scaled[row], box, context)):
                    return self._region(data, header, scaled[row], box)
                pixels = self._before_draws(data, header, scaled[row], box)
                context.kept.keep(row, pixels)
            top, left, height, width = box
            return pixels[top : top + height, left : left + width] if self._draws_box else pixels

        def render(row: int) -> None:
            context.progress.check()
            header = headers[row]
            if header is _UNREADABLE:
                self._decoder.header(files[row])  # raises again, in its turn among the bad rows
                return
            for other, cells in later_images.items():
                self._refuse_different_orientations(header, other, cells[row])
            largest = max(header.height * header.width, scaled[row][0] * scaled[row][1])
            with context.scratch(_PIXEL_BYTES * largest * -(-header.channels // 4)) as counted:
                try:
                    pixels = cropped(row)
                    if not op.size:
                        result[row] = np.empty(self._shape(*pixels.shape), pixels.dtype)
                    if op.mode == "stored":
                        self._write_stored(pixels, flips[row], result[row], ids=header.ids)
                    else:
                        self._write(pixels, flips[row], result[row])
                    del pixels
                finally:
                    if counted:
                        self._decoder.drop_buffer()

        each(op.column, range(len(files)), render)
        made = {name: result}
        for labels in self._labels:
            placements = [
                geometry.Placement(header.turn, header[:2], size, box, self._size or (box[2], box[3]), flip)
                for header, size, box, flip in zip(headers, scaled, boxes, flips, strict=True)
            ]
            own = labels.column.name
            made[own] = labels.apply(rows[own], placements, context, out.get(own))
        return {**rows, **made}

    def _refuse_different_orientations(self, own: ImageHeader, name: str, data: memoryview | None) -> None:
        """Refuses a row in which EXIF turns an image, but not another that seems to be its mask."""
        try:
            mask, turned = sorted([own, self._decoder.header(data)], key=lambda header: header.turn)
        except BadCell:  # which that column's own op will report
            return
        stored = (turned.width, turned.height) if orientation.swaps_axes(turned.turn) else turned[:2]
        if mask.turn == 1 < turned.turn and mask.colors is None and mask[:2] == stored:
            raise BadCell(
                f"and column {name!r} have one size, but EXIF turns only one of them, so they would not line "
                "up. Give a mask to its image's op, in `masks`. Or pass `orient`: False leaves them as "
                "stored, and True turns each by its own EXIF."
            )

    def _worth_keeping(
        self, header: ImageHeader, scaled: list[int], box: list[int], context: RowContext
    ) -> bool:
        if not self._draws_box:
            return True
        if box[2] > scaled[0] or box[3] > scaled[1]:  # a bad row
            return False
        if scaled != [header.height, header.width]:
            return True
        # It has that size already, so only its crop need be decoded. A job of one pass must not pay for more.
        nbytes = scaled[0] * scaled[1] * CHANNELS[self._op.mode]
        return context.epoch > 0 and context.kept is not None and context.kept.has_room(nbytes)

    def _before_draws(
        self, data: memoryview, header: ImageHeader, scaled: list[int], box: list[int]
    ) -> np.ndarray:
        """The image as it is just before the first random choice, which is the crop or else the flip."""
        if self._draws_box:
            return self._region(data, header, scaled, [0, 0, *scaled])
        pixels = self._region(data, header, scaled, box)
        if self._size and self._size != pixels.shape[:2]:
            return self._resizer.resize(pixels, *self._size)
        return pixels

    def _header(self, data: memoryview | None) -> ImageHeader:
        try:
            return self._decoder.header(data)
        except BadCell:
            return _UNREADABLE

    def _region(self, data: memoryview, header: ImageHeader, scaled: list[int], box: list[int]) -> np.ndarray:
        """The pixels in `box` of the image once it is resized to `scaled`."""
        top, left, height, width = box
        inside = max(top, 0), max(left, 0), min(height, scaled[0]), min(width, scaled[1])
        overruns = inside[2:] != (height, width)
        if overruns and self._op.crop == "random":
            raise BadCell(
                f"holds an image of height {scaled[0]} and width {scaled[1]}, too small for a crop of "
                f"{(height, width)}. Set resize to at least {max(height, width)}."
            )
        if scaled == [header.height, header.width]:
            pixels = self._decoder.decode(data, header, inside)
        else:
            self._decoder.check_pixels(*scaled)
            whole = self._decoder.decode(data, header, (0, 0, header.height, header.width))
            whole = self._resizer.resize(whole, scaled[0], scaled[1], ids=header.ids)
            pixels = whole[inside[0] : inside[0] + inside[2], inside[1] : inside[1] + inside[3]]
        if overruns:  # As torchvision does, a centre crop puts a small image on black.
            margins = [
                (max(-top, 0), height - inside[2] - max(-top, 0)),
                (max(-left, 0), width - inside[3] - max(-left, 0)),
            ]
            pixels = np.pad(pixels, [*margins, (0, 0)])
        return pixels

    def _write(self, pixels: np.ndarray, flip: bool, target: np.ndarray) -> None:
        planar = self._op.layout == "CHW"
        height, width = target.shape[1:] if planar else target.shape[:2]
        if pixels.shape[:2] != (height, width):
            pixels = self._resizer.resize(pixels, height, width, None if planar or flip else target)
        if flip:
            pixels = self._cv2.flip(pixels, 1, None if planar else target).reshape(pixels.shape)
        if planar:
            self._cv2.split(pixels, list(target))
        elif not np.may_share_memory(pixels, target):
            target[...] = pixels

    def _write_stored(self, pixels: np.ndarray, flip: bool, target: np.ndarray, *, ids: bool) -> None:
        """As `_write`, for any dtype and any number of channels."""
        target = target.transpose(1, 2, 0) if self._op.layout == "CHW" else target
        if (pixels.dtype, pixels.shape[2]) != (target.dtype, target.shape[2]):
            raise BadCell(
                f"holds an image with {pixels.shape[2]} channels of {pixels.dtype}, but the first row's has "
                f"{target.shape[2]} of {target.dtype}. Give Image no size, or a mode that converts them."
            )
        if pixels.shape != target.shape:
            pixels = self._resizer.resize(pixels, target.shape[0], target.shape[1], ids=ids)
        target[...] = pixels[:, ::-1] if flip else pixels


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
