"""Video: choose each row's frames, and give them all one crop and flip, as Image would."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from batchwire import ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.errors import require
from batchwire_server.base import limits
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops import column_values, draws
from batchwire_server.ops.history import Cut
from batchwire_server.ops.image import geometry, orientation
from batchwire_server.ops.image.resizing import Resizer
from batchwire_server.ops.media.clips import Clip, MisleadingPackets, check_pixels, opened_clip, turn_of
from batchwire_server.ops.media.synchrony import refuse_unsynchronised
from batchwire_server.ops.stage import (
    BadCell,
    Binder,
    ChannelsFirst,
    ChannelsSecond,
    OpInput,
    Stage,
    allocate_rows,
    check_row_bytes,
    each,
)

_START = 100  # the number of a row's draw, past those that `geometry` uses
_PIXEL_BYTES = 64  # for the frames that a decoder keeps, and one as it is converted and resized
_COLUMNS = {"THWC": Column, "TCHW": ChannelsSecond, "CTHW": ChannelsFirst}
_UINT8 = np.dtype(np.uint8)


class VideoStage(Stage):
    """Decodes a column of videos, one row after another, on the thread that calls it."""

    random = lossy = True

    def __init__(self, op: ops.Video, given: OpInput) -> None:
        self._op, self._files = op, column_values.files(given, given.column(op.column))
        self._av: Any = require("av", extra="video", purpose="Video")
        self._image = ops.Image(op.column, size=op.size, crop=op.crop, flip=op.flip)
        self._size, self._resizer = cast("tuple[int, int] | None", op.size), Resizer(self._image)
        self._starts = self._bind_starts(given)
        if self._size:
            check_pixels(*self._size)
        name, kind = op.into or op.column, Kind.DENSE if op.size else Kind.RAGGED
        self._result = _COLUMNS[op.layout](name, kind, _UINT8, self._shape(*(self._size or (-1, -1))))
        check_row_bytes(given, self._result)
        self.columns, self.writes = given.writing(op.column, self._result), (name,)
        self.per_step = not op.size
        random = op.flip or geometry.draws_box(self._image) or bool(op.fps and op.start == "random")
        self.cut = Cut("Video", [op.column], [name], random)
        refuse_unsynchronised(op, given)

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        sizes = {"T": self._op.frames, "H": height, "W": width, "C": 3}
        return tuple(sizes[axis] for axis in self._op.layout)

    def _bind_starts(self, given: OpInput) -> Callable[[Rows], np.ndarray] | None:
        """How to read each row's start, if a column has it."""
        name = self._op.start
        if not isinstance(name, str) or name in ("random", "center"):
            return None
        dtype, shape, read = column_values.dense(given, column := given.column(name))
        if shape or dtype.kind not in "iuf":
            raise given.refuse(column, "`start` takes one number of seconds a row.")
        return lambda rows: read(rows[name])

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        op, name, keys = self._op, self._result.name, context.keys
        cells, result = self._files(rows[op.column]), allocate_rows(self._result, len(keys), out.get(name))
        starts = self._starts(rows).tolist() if self._starts else [op.start] * len(keys)
        places, step_bytes = draws.uniform(keys, _START).tolist(), 0

        def room_for(row: int, height: int, width: int) -> np.ndarray:
            nonlocal step_bytes
            if not op.size:
                step_bytes += (nbytes := op.frames * height * width * 3)
                limits.enforce(nbytes, limits.ROW_BYTES, f"Bytes in a row of {name!r}", "Give Video a size.")
                limits.enforce_step_bytes(step_bytes)
                result[row] = np.empty(self._shape(height, width), _UINT8)
            return result[row].swapaxes(0, 1) if op.layout == "CTHW" else result[row]

        def decode(row: int) -> None:
            def render() -> None:
                numbers = self._chosen(clip, starts[row], places[row])
                self._render(clip, numbers, keys[row : row + 1], lambda *size: room_for(row, *size))

            with (
                opened_clip(cell := cells[row], context.progress) as clip,
                context.scratch(len(cell or b"") + _PIXEL_BYTES * clip.pixels),
            ):
                try:
                    clip.list_packets()
                    render()
                except MisleadingPackets:
                    clip.survey()
                    render()

        each(op.column, range(len(keys)), decode)
        return {**rows, name: result}

    def _chosen(self, clip: Clip, start: str | float, place: float) -> np.ndarray:
        """The number of the frame that is on screen at each of the row's times. `place` is its draw."""
        op, last = self._op, clip.times[-1]
        span = (op.frames - 1) / op.fps if op.fps else 0.0
        if isinstance(start, str):
            room = max(0.0, clip.seconds - span - 4 * _slack(clip.seconds)) if op.fps else 0.0
            start = room * (place if start == "random" else 0.5)
        elif not start >= 0:
            raise BadCell(f"has a start in column {op.start!r} that is null or negative.")
        if op.fps:
            times = start + np.arange(op.frames) / op.fps
        else:
            times = np.linspace(start, last, op.frames) if op.frames > 1 else np.array([(start + last) / 2])
        numbers = clip.times.searchsorted(times + _slack(times), "right") - 1
        end = start + span
        if end + _slack(end) >= clip.seconds or (not op.fps and len(clip.times) - numbers[0] < op.frames):
            raise BadCell(
                f"holds a video of {clip.seconds:.3f} s and {len(clip.times):,} frames, too short for "
                f"{op.frames:,} frames{f' at {op.fps:g} a second' if op.fps else ''}"
                f"{' from its start' if op.start not in ('random', 'center') else ''}."
            )
        return numbers

    def _render(
        self, clip: Clip, numbers: np.ndarray, key: np.ndarray, room_for: Callable[[int, int], np.ndarray]
    ) -> None:
        converter, target = self._av.video.reformatter.VideoReformatter(), None
        flip = self._op.flip and bool(geometry.flips(key)[0])
        for number, frame in clip.frames(np.unique(numbers).tolist()):
            if target is None:  # Frames of other sizes, as in a recorded call, are scaled to this one's.
                turn, height, width = turn_of(frame), frame.height, frame.width
                upright = [width, height] if orientation.swaps_axes(turn) else [height, width]
                (box,) = geometry.boxes(self._image, np.array([upright]), key).tolist()
                if self._op.crop == "random" and (box[2] > upright[0] or box[3] > upright[1]):
                    raise BadCell(
                        f"holds a video of height {upright[0]} and width {upright[1]}, too small for a crop "
                        f"of {self._size}."
                    )
                target = room_for(*upright)
            pixels = converter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
            first, *repeats = np.flatnonzero(numbers == number).tolist()
            top, left, down, across = geometry.inside(box, upright)
            pixels = orientation.turned(pixels, turn)[top : top + down, left : left + across]
            planar = self._op.layout != "THWC"
            self._resizer.write(geometry.on_black(pixels, box), target[first], flip=flip, planar=planar)
            for repeat in repeats:
                target[repeat] = target[first]


def _slack(seconds: Any) -> Any:
    """A time that is meant to be a frame's may fall this far short of it, having been stored as float32."""
    return 1e-6 + seconds * 2.0**-24


BINDER = Binder(VideoStage, varying=lambda op, after: after - {op.into or op.column})
