"""Image: decode, resize, crop and flip."""

from typing import Any, cast

import numpy as np

from batchwire import ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.errors import require
from batchwire_server.base import limits
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops import column_values
from batchwire_server.ops.image import geometry
from batchwire_server.ops.image.decoding import CHANNELS, ImageDecoder, ImageHeader
from batchwire_server.ops.stage import (
    BadCell,
    Binder,
    ChannelsFirst,
    OpInput,
    Stage,
    allocate,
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
        self._decoder = ImageDecoder(op.mode, op.column)
        self._pillow: Any = require("PIL.Image", extra="image", purpose="Image")
        self._cv2: Any = require("cv2", extra="image", purpose="Image")
        self._cv2.setNumThreads(0)  # The server's own threads already fill the cores.
        if self._size:
            self._decoder.check_pixels(self._size[0], self._size[1])
        kind = Kind.DENSE if op.size else Kind.RAGGED
        self._result = (ChannelsFirst if op.layout == "CHW" else Column)(
            op.column, kind, np.dtype(np.uint8), self._shape(*(self._size or (-1, -1)))
        )
        check_row_bytes(given, self._result)
        self.per_step = not op.size
        self.columns, self.writes = given.replacing(self._result), (op.column,)
        self._draws_box = op.crop in ("random", "random_resized")
        if op.resize or (op.size and not self._draws_box):  # Images at their stored size are too large.
            self.keeps = op.column

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        channels = CHANNELS[self._op.mode]
        return (channels, height, width) if self._op.layout == "CHW" else (height, width, channels)

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        op, name = self._op, self._op.column
        found = context.kept.found if context.kept else [None] * len(context.keys)
        files = self._files(rows[name]) if any(pixels is None for pixels in found) else [None] * len(found)
        headers = [
            self._header(data) if pixels is None else ImageHeader(pixels.shape[0], pixels.shape[1], None)
            for data, pixels in zip(files, found, strict=True)
        ]
        sizes = np.array([header[:2] for header in headers], np.int64).reshape(-1, 2)
        if op.resize:
            sizes = geometry.shorter_side_to(op.resize, sizes)
        boxes = geometry.boxes(op.crop, self._size, sizes, context.keys).tolist()
        flips = geometry.flips(context.keys).tolist() if op.flip else [False] * len(files)
        scaled = sizes.tolist()
        result = np.empty(len(files), object)
        if op.size:
            result = allocate(name, (len(files), *self._result.shape), self._result.dtype, out.get(name))
        else:
            size = int(sizes.prod(axis=1, dtype=float).sum()) * CHANNELS[op.mode]
            limits.enforce(size, limits.STEP_BYTES, f"Bytes of {name!r} in one step", "Give Image a size.")

        def cropped(row: int) -> np.ndarray:
            data, header, box, pixels = files[row], headers[row], boxes[row], found[row]
            if pixels is None:
                assert data is not None
                if not (context.kept and self._worth_keeping(header, scaled[row], box, context)):
                    return self._region(data, header, scaled[row], box)
                pixels = self._undrawn(data, header, scaled[row], box)
                context.kept.keep(row, pixels)
            top, left, height, width = box
            return pixels[top : top + height, left : left + width] if self._draws_box else pixels

        def render(row: int) -> None:
            context.progress.check()
            header = headers[row]
            if header is _UNREADABLE:
                self._decoder.header(files[row])  # raises again, in its turn among the bad rows
                return
            largest = max(header.height * header.width, scaled[row][0] * scaled[row][1])
            with context.scratch(_PIXEL_BYTES * largest) as counted:
                try:
                    pixels = cropped(row)
                    if not op.size:
                        result[row] = np.empty(self._shape(*pixels.shape[:2]), np.uint8)
                    self._write(pixels, flips[row], result[row])
                    del pixels
                finally:
                    if counted:
                        self._decoder.drop_buffer()

        each(name, range(len(files)), render)
        return {**rows, name: result}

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

    def _undrawn(
        self, data: memoryview, header: ImageHeader, scaled: list[int], box: list[int]
    ) -> np.ndarray:
        """The image as it is just before the first random choice, which is the crop or else the flip."""
        if self._draws_box:
            return self._region(data, header, scaled, [0, 0, *scaled])
        pixels = self._region(data, header, scaled, box)
        return self._resize(pixels, *self._size) if self._size and self._size != pixels.shape[:2] else pixels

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
            pixels = self._resize(whole, scaled[0], scaled[1])[inside[0] :, inside[1] :][
                : inside[2], : inside[3]
            ]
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
            pixels = self._resize(pixels, height, width, None if planar or flip else target)
        if flip:
            pixels = self._cv2.flip(pixels, 1, None if planar else target).reshape(pixels.shape)
        if planar:
            self._cv2.split(pixels, list(target))
        elif not np.may_share_memory(pixels, target):
            target[...] = pixels

    def _resize(
        self, pixels: np.ndarray, height: int, width: int, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Bilinear. The result may be `out`."""
        channels = pixels.shape[2]
        # Antialiasing changes nothing on the way up, except that Pillow weighs colours by their alpha.
        if self._op.antialias and (height < pixels.shape[0] or width < pixels.shape[1] or channels == 4):
            image = self._pillow.fromarray(np.ascontiguousarray(pixels[:, :, 0] if channels == 1 else pixels))
            resized = np.asarray(image.resize((width, height), self._pillow.Resampling.BILINEAR))
        else:
            resized = self._cv2.resize(pixels, (width, height), out, interpolation=self._cv2.INTER_LINEAR)
        return resized.reshape(height, width, channels)


BINDER = Binder(ImageStage, varying=lambda op, after: after - {op.column})
