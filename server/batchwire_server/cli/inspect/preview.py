"""A contact sheet of images from all over a dataset, with their masks and boxes."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from batchwire import DataError, Error, ops
from batchwire._shared.columns import Column
from batchwire._shared.columns.to_numpy import to_numpy
from batchwire._shared.errors import require
from batchwire_server.base.hashing import scramble
from batchwire_server.cli.inspect.reading import Inspector, NumberedRows
from batchwire_server.cli.terminal import clipped
from batchwire_server.ops.image.boxes import corners_of

IMAGES, ACROSS = 32, 8
CELL, GAP, CAPTION = 160, 8, 16  # pixels
_CHANNELS = (1, 3, 4)
_TINT, _OUTLINE = 128, (0, 255, 0)

Decoding = TypeVar("Decoding", ops.Image, ops.Video)


def draw_preview(inspector: Inspector, path: str) -> dict[str, Any]:
    pillow: Any = require("PIL.Image", extra="image", purpose="--preview")
    pens: Any = require("PIL.ImageDraw", extra="image", purpose="--preview")
    inspector, column = _find_images(inspector)
    op = _maker(inspector, column.name, ops.Image)
    cells = [(run, _pixels(inspector, column, run)) for run in inspector.spread(IMAGES)]
    down, across = -(-len(cells) // ACROSS), min(len(cells), ACROSS)
    size = GAP + across * (CELL + GAP), GAP + down * (CELL + CAPTION + GAP)
    sheet = pillow.new("RGB", size, (235, 235, 235))
    pen = pens.Draw(sheet)
    for place, (run, pixels) in enumerate(cells):
        left, top = GAP + place % ACROSS * (CELL + GAP), GAP + place // ACROSS * (CELL + CAPTION + GAP)
        if pixels is not None:
            image = pillow.fromarray(pixels).convert("RGBA")
            scale = CELL / max(image.size)
            width, height = (max(1, round(side * scale)) for side in image.size)
            image = image.resize((width, height), pillow.NEAREST if scale > 1 else pillow.BILINEAR)
            if op:
                image = _labelled(image, scale, op, inspector, run)
            sheet.paste(image, (left + (CELL - width) // 2, top + (CELL - height) // 2), image)
        pen.text((left, top + CELL + 2), _caption(inspector, run), fill="black")
    try:
        sheet.save(os.path.expanduser(path), "PNG")
    except OSError as error:
        raise Error(f"Cannot write the preview to {path!r}: {error.strerror}.") from error
    return {"path": path, "column": column.name, "images": len(cells)}


def _maker(inspector: Inspector, name: str, kind: type[Decoding]) -> Decoding | None:
    """The op of this kind that made a column."""
    return next((op for op in inspector.ops if isinstance(op, kind) and (op.into or op.column) == name), None)


def _labelled(image: Any, scale: float, op: ops.Image, inspector: Inspector, run: NumberedRows) -> Any:
    """With each id of its masks but 0 tinted in a colour of its own, and its boxes outlined."""
    from PIL import Image, ImageDraw

    root, _, field = (op.boxes or "").partition(".")
    wanted = *op.masks, op.boxes, root
    cells = {c.name: to_numpy(c, run.rows[c.name])[0] for c in inspector.columns if c.name in wanted}
    if isinstance(objects := cells.get(root), dict | list):  # a struct, or a list of them
        found = objects.get(field) if isinstance(objects, dict) else [o and o.get(field) for o in objects]
        cells[op.boxes or ""] = [box for box in (() if found is None else found) if np.shape(box) == (4,)]
    for mask in (cells[name] for name in op.masks if np.ndim(cells.get(name, ())) == 2):
        ids = np.nan_to_num(mask).astype(np.int64)
        tint = scramble(1, ids).astype(np.uint32).view(np.uint8).reshape(*ids.shape, 4)
        tint[..., 3] = np.where(ids == 0, 0, _TINT)
        image = Image.alpha_composite(
            image, Image.fromarray(tint).resize(image.size, Image.Resampling.NEAREST)
        )
    if np.shape(boxes := cells.get(op.boxes or "", ()))[1:] == (4,):
        corners = corners_of(np.asarray(boxes), op.box_format) * (image.size if op.normalized else scale)
        for (x1, y1), (x2, y2) in corners.tolist():
            if x1 < x2 and y1 < y2:  # not cropped away, nor padding
                outline = x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)
                ImageDraw.Draw(image).rectangle(outline, outline=_OUTLINE, width=2)
    return image


def _find_images(inspector: Inspector) -> tuple[Inspector, Column]:
    for candidate, name in _candidates(inspector):
        column = next(column for column in candidate.columns if column.name == name)
        with contextlib.suppress(Error):
            if any(_pixels(candidate, column, run) is not None for run in candidate.first(1)):
                return candidate, column
    raise DataError(
        "There is nothing to preview: no column holds encoded images, or arrays of height, width and "
        "channels. If ops make some, give them with --op."
    )


def _candidates(inspector: Inspector) -> Iterator[tuple[Inspector, str]]:
    """The likeliest first: what Image or Video made, colour arrays, encoded files, and then any matrix."""
    decoded = {op.into or op.column for op in inspector.ops if isinstance(op, ops.Image | ops.Video)}
    columns = sorted(inspector.columns, key=lambda column: column.name not in decoded)
    yield from ((inspector, column.name) for column in columns if len(column.shape) in (3, 4))
    decoders: list[Callable[[str], ops.Op]] = [ops.Image, functools.partial(ops.Video, frames=1)]
    for decode, column in itertools.product(decoders, columns):
        with contextlib.suppress(Error, ValueError):  # of a type that it does not take, or with no PyAV
            yield inspector.with_op(decode(column.name)), column.name
    yield from ((inspector, column.name) for column in columns)


def _pixels(inspector: Inspector, column: Column, run: NumberedRows) -> np.ndarray | None:
    """One row as uint8, with any channels last. Of a video, the middle frame. None if it is no image."""
    op, video = _maker(inspector, column.name, ops.Image), _maker(inspector, column.name, ops.Video)
    cell = to_numpy(column, run.rows[column.name])[0]
    if not (isinstance(cell, np.ndarray) and cell.size and np.can_cast(cell.dtype, float, "same_kind")):
        return None
    if video and cell.ndim == 4:
        cell = cell.transpose([video.layout.index(axis) for axis in "THWC"])[video.frames // 2]
    if cell.ndim == 3 and (op.layout == "CHW" if op else cell.shape[2] not in _CHANNELS):
        cell = cell.transpose(1, 2, 0)
    if op and op.mode == "stored" and cell.ndim == 3:  # whose further channels need not be alpha
        cell = cell[..., : 3 if cell.shape[2] >= 3 else 1]
    if cell.ndim != 2 and not (cell.ndim == 3 and cell.shape[2] in _CHANNELS):
        return None
    if cell.dtype != np.uint8:  # normalised, or of a range that is not known
        cell = np.nan_to_num(cell.astype(float), posinf=0, neginf=0)
        cell = ((cell - cell.min()) / (np.ptp(cell) or 1) * 255).round().astype(np.uint8)
    if op and op.mode == "BGR":
        cell = cell[..., ::-1]
    return np.ascontiguousarray(cell[..., 0] if cell.shape[2:] == (1,) else cell)


def _caption(inspector: Inspector, run: NumberedRows) -> str:
    caption = f"row {run.numbers[0]}"
    for column in inspector.columns:
        if column.name in ("label", "labels", "y") and not column.shape:
            with contextlib.suppress(DataError):
                label = to_numpy(column, run.rows[column.name]).tolist()[0]
                caption += f", label {label:g}" if isinstance(label, float) else f", label {label!a}"
    return clipped(caption, 30)
