"""Takes rows through one Image op, or through several that each make a view of the same images."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from batchwire import ops
from batchwire._shared.columns import Column, Rows
from batchwire_server.base import limits
from batchwire_server.base.rows import BadRows, Destinations, RowContext
from batchwire_server.ops.image import geometry, orientation
from batchwire_server.ops.image.boxes import Boxes, FieldBoxes
from batchwire_server.ops.image.decoding import CHANNELS, KEPT_BYTES, ImageDecoder, ImageHeader
from batchwire_server.ops.image.geometry import Box, draws_box
from batchwire_server.ops.image.masks import Masks
from batchwire_server.ops.image.resizing import Resizer
from batchwire_server.ops.stage import BadCell, Run, allocate_rows

Decode: TypeAlias = Callable[[Box], np.ndarray]
"""Gives a box of one image's pixels, which must not be altered."""

_UNREADABLE = ImageHeader(1, 1, None)
_PIXEL_BYTES = 12  # while it is decoded, converted and resized, at worst
_FILLS_BUFFER = KEPT_BYTES // 4 * _PIXEL_BYTES  # the scratch of an image that fills a decoder's kept buffer


class View(NamedTuple):
    """What one Image op has settled on opening."""

    op: ops.Image
    size: tuple[int, int] | None
    result: Column
    files: Callable[[Any], Sequence[memoryview | None]]
    later_images: Mapping[str, Callable[[Any], Any]]
    labels: Sequence[Masks | Boxes | FieldBoxes]
    decoder: ImageDecoder
    resizer: Resizer


def shape(op: ops.Image, height: int, width: int, channels: int) -> tuple[int, ...]:
    return (channels, height, width) if op.layout == "CHW" else (height, width, channels)


class _DecodedOnce:
    """A `Decode` for several views of an image. The first call decodes the box that holds all of theirs."""

    def __init__(self, decode: Decode, boxes: Sequence[Box]) -> None:
        self._top, self._left = min(box[0] for box in boxes), min(box[1] for box in boxes)
        bottom, right = max(box[0] + box[2] for box in boxes), max(box[1] + box[3] for box in boxes)
        self._box = self._top, self._left, bottom - self._top, right - self._left
        self._decode = decode
        self._pixels: np.ndarray | None = None

    def __call__(self, box: Box) -> np.ndarray:
        if self._pixels is None:
            self._pixels = self._decode(self._box)
        top, left = box[0] - self._top, box[1] - self._left
        return self._pixels[top : top + box[2], left : left + box[3]]


class ImageRun(Run):
    """One view of some rows. They are rendered one after another, so a thread holds one decoded image."""

    def __init__(self, view: View, rows: Rows, context: RowContext, out: Destinations) -> None:
        self._view, self._rows, self._context, self._out = view, rows, context, out
        self._found = context.kept.found if context.kept else [None] * len(context.keys)
        self._causes: dict[int, str] = {}

    def render(self, others: Sequence[Self] = ()) -> None:
        view, context, runs = self._view, self._context, [self, *others]
        all_kept = all(pixels is not None for run in runs for pixels in run._found)
        files = [None] * len(self._found) if all_kept else view.files(self._rows[view.op.column])
        headers = [
            self._header(data) if others or pixels is None else _UNREADABLE
            for data, pixels in zip(files, self._found, strict=True)
        ]
        for run in runs:
            run._draw(headers)
        for row, (data, header) in enumerate(zip(files, headers, strict=True)):
            context.progress.check()
            nbytes = max(run._scratch_bytes(row) for run in runs)
            may_keep = nbytes > _FILLS_BUFFER and self._may_keep_full_buffer()
            with context.scratch(nbytes) as counted:
                try:
                    runs = runs[: self._render_views(runs, row, data, header)]
                finally:
                    if counted and not may_keep:
                        view.decoder.drop_buffer()

    def finish(self, rows: Rows) -> Rows:
        if self._causes:
            raise BadRows(self._causes)
        view, drawn = self._view, (self._headers, self._scaled, self._boxes, self._flips)
        made = {view.result.name: self._result}
        for labels in view.labels:
            placements = [
                geometry.ImagePlacement(
                    header.turn, header[:2], size, box, view.size or (box[2], box[3]), flip
                )
                for header, size, box, flip in zip(*drawn, strict=True)
            ]
            own = labels.column.name
            made[own] = labels.apply(rows[own], placements, self._context, self._out.get(own))
        return {**rows, **made}

    def _header(self, data: memoryview | None) -> ImageHeader:
        try:
            return self._view.decoder.header(data)
        except BadCell:
            return _UNREADABLE

    def _draw(self, headers: Sequence[ImageHeader]) -> None:
        """Chooses each row's crop and flip, and makes room for the result."""
        view, op, keys = self._view, self._view.op, self._context.keys
        self._headers = [
            header if pixels is None else ImageHeader(pixels.shape[0], pixels.shape[1], None)
            for header, pixels in zip(headers, self._found, strict=True)
        ]
        sizes = np.array([header[:2] for header in self._headers], np.int64).reshape(-1, 2)
        if op.resize:
            sizes = geometry.shorter_side_to(op.resize, sizes)
        self._scaled: list[list[int]] = sizes.tolist()
        self._boxes: list[list[int]] = geometry.boxes(op, sizes, keys).tolist()
        self._flips: list[bool] = geometry.flips(keys).tolist() if op.flip else [False] * len(keys)
        self._result = allocate_rows(view.result, len(keys), self._out.get(name := view.result.name))
        if not op.size:
            channels = [CHANNELS.get(op.mode, header.channels) for header in self._headers]
            size = int((sizes.prod(axis=1, dtype=float) * channels).sum()) * view.result.dtype.itemsize
            limits.enforce(size, limits.STEP_BYTES, f"Bytes of {name!r} in one step", "Give Image a size.")
        self._later_images = {other: read(self._rows[other]) for other, read in view.later_images.items()}

    def _scratch_bytes(self, row: int) -> int:
        header, scaled = self._headers[row], self._scaled[row]
        largest = max(header.height * header.width, scaled[0] * scaled[1])
        return _PIXEL_BYTES * largest * -(-header.channels // 4)

    def _may_keep_full_buffer(self) -> bool:
        """A larger image leaves no more behind than one that just fills the buffer, so that one decides."""
        with self._context.scratch(_FILLS_BUFFER) as counted:
            return not counted

    def _needed(self, row: int, header: ImageHeader) -> Box:
        """All that this view may ask of a row's stored image."""
        if self._context.kept or self._scaled[row] != [header.height, header.width]:
            return 0, 0, header.height, header.width
        return geometry.inside(self._boxes[row], self._scaled[row])

    def _render_views(self, runs: Sequence[Self], row: int, data: Any, header: ImageHeader) -> int:
        """Returns how many runs are to go on. Those after one with a bad row will never be finished."""
        decode: Decode = functools.partial(self._view.decoder.decode, data, header)
        if len(runs) > 1:
            decode = _DecodedOnce(decode, [run._needed(row, header) for run in runs])
        for count, run in enumerate(runs, 1):
            try:
                if run._headers[row] is _UNREADABLE:
                    self._view.decoder.header(data)  # raises again, with the cause
                run._render_row(row, decode)
            except BadCell as problem:
                run._causes[row] = f"column {self._view.op.column!r} {problem}"
                return count
        return len(runs)

    def _render_row(self, row: int, decode: Decode) -> None:
        op, header = self._view.op, self._headers[row]
        for other, cells in self._later_images.items():
            self._refuse_different_orientations(header, other, cells[row])
        pixels = self._cropped(row, decode)
        if not op.size:
            self._result[row] = np.empty(shape(op, *pixels.shape), pixels.dtype)
        if op.mode == "stored":
            self._write_stored(pixels, self._flips[row], self._result[row], ids=header.ids)
        else:
            planar = op.layout == "CHW"
            self._view.resizer.write(pixels, self._result[row], flip=self._flips[row], planar=planar)

    def _refuse_different_orientations(self, own: ImageHeader, name: str, data: memoryview | None) -> None:
        """Refuses a row in which EXIF turns an image, but not another that seems to be its mask."""
        try:
            mask, turned = sorted([own, self._view.decoder.header(data)], key=lambda header: header.turn)
        except BadCell:  # which that column's own op will report
            return
        stored = (turned.width, turned.height) if orientation.swaps_axes(turned.turn) else turned[:2]
        if mask.turn == 1 < turned.turn and mask.colors is None and mask[:2] == stored:
            raise BadCell(
                f"and column {name!r} have one size, but EXIF turns only one of them, so they would not line "
                "up. Give a mask to its image's op, in `masks`. Or pass `orient`: False leaves them as "
                "stored, and True turns each by its own EXIF."
            )

    def _cropped(self, row: int, decode: Decode) -> np.ndarray:
        pixels, kept = self._found[row], self._context.kept
        if pixels is None:
            if not (kept and self._worth_keeping(row)):
                return self._region(row, self._boxes[row], decode)
            pixels = self._before_draws(row, decode)
            kept.keep(row, pixels)
        top, left, height, width = self._boxes[row]
        return pixels[top : top + height, left : left + width] if draws_box(self._view.op) else pixels

    def _worth_keeping(self, row: int) -> bool:
        header, scaled, box, context = self._headers[row], self._scaled[row], self._boxes[row], self._context
        if not draws_box(self._view.op):
            return True
        if box[2] > scaled[0] or box[3] > scaled[1]:  # a bad row
            return False
        if scaled != [header.height, header.width]:
            return True
        # It has that size already, so only its crop need be decoded. A job of one pass must not pay for more.
        nbytes = scaled[0] * scaled[1] * CHANNELS[self._view.op.mode]
        return context.epoch > 0 and context.kept is not None and context.kept.has_room(nbytes)

    def _before_draws(self, row: int, decode: Decode) -> np.ndarray:
        """The image as it is just before the first random choice, which is the crop or else the flip."""
        view = self._view
        if draws_box(view.op):
            return self._region(row, [0, 0, *self._scaled[row]], decode)
        pixels = self._region(row, self._boxes[row], decode)
        if view.size and view.size != pixels.shape[:2]:
            return view.resizer.resize(pixels, *view.size)
        return pixels

    def _region(self, row: int, box: list[int], decode: Decode) -> np.ndarray:
        """The pixels in `box` of the image once it has had any `resize`."""
        header, scaled = self._headers[row], self._scaled[row]
        height, width = box[2:]
        inside = geometry.inside(box, scaled)
        if inside[2:] != (height, width) and self._view.op.crop == "random":
            raise BadCell(
                f"holds an image of height {scaled[0]} and width {scaled[1]}, too small for a crop of "
                f"{(height, width)}. Set resize to at least {max(height, width)}."
            )
        if scaled == [header.height, header.width]:
            pixels = decode(inside)
        else:
            self._view.decoder.check_pixels(*scaled)
            whole = decode((0, 0, header.height, header.width))
            whole = self._view.resizer.resize(whole, scaled[0], scaled[1], ids=header.ids)
            pixels = whole[inside[0] : inside[0] + inside[2], inside[1] : inside[1] + inside[3]]
        return geometry.on_black(pixels, box)

    def _write_stored(self, pixels: np.ndarray, flip: bool, target: np.ndarray, *, ids: bool) -> None:
        """As `Resizer.write`, for any dtype and any number of channels."""
        target = target.transpose(1, 2, 0) if self._view.op.layout == "CHW" else target
        if (pixels.dtype, pixels.shape[2]) != (target.dtype, target.shape[2]):
            raise BadCell(
                f"holds an image with {pixels.shape[2]} channels of {pixels.dtype}, but the first row's has "
                f"{target.shape[2]} of {target.dtype}. Give Image no size, or a mode that converts them."
            )
        if pixels.shape != target.shape:
            pixels = self._view.resizer.resize(pixels, target.shape[0], target.shape[1], ids=ids)
        target[...] = pixels[:, ::-1] if flip else pixels
