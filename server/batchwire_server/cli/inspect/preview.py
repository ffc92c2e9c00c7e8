"""A contact sheet of a dataset's first images."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwire import DataError, Error, ops
from batchwire._shared.columns import Column
from batchwire._shared.columns.to_numpy import to_numpy
from batchwire._shared.errors import require
from batchwire_server.cli.inspect.reading import Examination, NumberedRows
from batchwire_server.cli.terminal import clipped

IMAGES, ACROSS = 32, 8
CELL, GAP, CAPTION = 160, 8, 16  # pixels
_CHANNELS = (1, 3, 4)


def draw_preview(reading: Examination, path: str) -> dict[str, Any]:
    pillow: Any = require("PIL.Image", extra="image", purpose="--preview")
    pens: Any = require("PIL.ImageDraw", extra="image", purpose="--preview")
    reading, column = _find_images(reading)
    op = next((op for op in reading.ops if isinstance(op, ops.Image) and op.column == column.name), None)
    cells = [(run, _pixels(column, run, op)) for run in reading.first(IMAGES)]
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
            sheet.paste(image, (left + (CELL - width) // 2, top + (CELL - height) // 2), image)
        pen.text((left, top + CELL + 2), _caption(reading, run), fill="black")
    try:
        sheet.save(os.path.expanduser(path), "PNG")
    except OSError as error:
        raise Error(f"Cannot write the preview to {path!r}: {error.strerror}.") from error
    return {"path": path, "column": column.name, "images": len(cells)}


def _find_images(reading: Examination) -> tuple[Examination, Column]:
    for candidate, name in _candidates(reading):
        column = next(column for column in candidate.columns if column.name == name)
        with contextlib.suppress(Error):
            if any(_pixels(column, run, None) is not None for run in candidate.first(1)):
                return candidate, column
    raise DataError(
        "There is nothing to preview: no column holds encoded images, or arrays of height, width and "
        "channels. If ops make some, give them with --op."
    )


def _candidates(reading: Examination) -> Iterator[tuple[Examination, str]]:
    """The likeliest first: what an Image op made, colour arrays, encoded files, and then any matrix."""
    decoded = {op.column for op in reading.ops if isinstance(op, ops.Image)}
    columns = sorted(reading.columns, key=lambda column: column.name not in decoded)
    yield from ((reading, column.name) for column in columns if len(column.shape) == 3)
    for column in columns:
        with contextlib.suppress(DataError, ValueError):  # of a type that Image does not take
            yield reading.with_op(ops.Image(column.name)), column.name
    yield from ((reading, column.name) for column in columns)


def _pixels(column: Column, run: NumberedRows, op: ops.Image | None) -> np.ndarray | None:
    """One row as uint8, with any channels last. None if it is no image."""
    cell = to_numpy(column, run.rows[column.name])[0]
    if not (isinstance(cell, np.ndarray) and cell.size and np.can_cast(cell.dtype, float, "same_kind")):
        return None
    if cell.ndim == 3 and (op.layout == "CHW" if op else cell.shape[2] not in _CHANNELS):
        cell = cell.transpose(1, 2, 0)
    if cell.ndim != 2 and not (cell.ndim == 3 and cell.shape[2] in _CHANNELS):
        return None
    if cell.dtype != np.uint8:  # normalised, or of a range that is not known
        cell = np.nan_to_num(cell.astype(float), posinf=0, neginf=0)
        cell = ((cell - cell.min()) / (np.ptp(cell) or 1) * 255).round().astype(np.uint8)
    if op and op.mode == "BGR":
        cell = cell[..., ::-1]
    return np.ascontiguousarray(cell[..., 0] if cell.shape[2:] == (1,) else cell)


def _caption(reading: Examination, run: NumberedRows) -> str:
    caption = f"row {run.numbers[0]}"
    for column in reading.columns:
        if column.name in ("label", "labels", "y") and not column.shape:
            with contextlib.suppress(DataError):
                label = to_numpy(column, run.rows[column.name]).tolist()[0]
                caption += f", label {label:g}" if isinstance(label, float) else f", label {label!a}"
    return clipped(caption, 30)
