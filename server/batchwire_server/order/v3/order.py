"""Version 3 as the engine sees it."""

import weakref
from dataclasses import replace

import numpy as np

from batchwire._shared.errors import InvalidRequest
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.hashing import derive
from batchwire_server.base.layout import Blocks
from batchwire_server.order import DrawnRows, SpanSteps, Stepping, Window
from batchwire_server.order.v1.epoch import EpochOrder, table_rows
from batchwire_server.order.v1.order import TABLE_ROW_BYTES, OrderV1
from batchwire_server.order.v1.steps import WalkSteps

_ROW_BYTES = 16  # where each row's repeats end, in this epoch and the next


class OrderV3(OrderV1):
    """A *repeat* is one coming of a row. Repeats are numbered in the rows' order."""

    def resolve(self, shuffle: pb.Shuffle) -> tuple[pb.Shuffle, list[str]]:
        resolved, warnings = super().resolve(shuffle)
        if self.inputs.row_shares and self.rows > resolved.window_rows and resolved.block_rows > 1:
            blocks = Blocks(self.layouts[0], resolved.block_rows)
            most = int(self.inputs.row_shares.totals(blocks.bounds(np.arange(blocks.count))[0]).max())
            if most >= max(resolved.window_rows, 2 * blocks.size):
                warnings.append(
                    f"The weights are so uneven that the rows of one block come {most:,} times in all, which "
                    f"could fill a window of {resolved.window_rows:,}. Some batches may then hold little "
                    f"else. Raise Shuffle(window_rows=...), or even the weights out."
                )
        return resolved, warnings

    def walk(self, span: pb.Span, stepping: Stepping, seed: int) -> SpanSteps:
        walk, [layout] = span.walk, self.layouts[:1]
        if self.inputs.row_shares is None or not walk.HasField("shuffle"):
            raise InvalidRequest("Order 3 needs a dataset with weights, and a shuffle.")
        tail = self.rows - walk.lanes * walk.lane_rows
        limits.enforce(tail, limits.STEP_ROWS + limits.LANES, "Rows outside the lanes", "Raise lane_rows.")
        ends = self.inputs.row_shares.ends(seed, span.epoch)
        starts = layout.section_starts
        repeats = replace(layout, section_rows=np.diff(np.where(starts > 0, ends[starts - 1], 0)))
        [grain] = self._grains(walk.shuffle)
        tables = table_rows(layout, grain, lanes=walk.lanes, world_size=stepping.world_size)
        self.table_bytes = TABLE_ROW_BYTES * tables + _ROW_BYTES * layout.rows
        epoch = EpochOrder(
            repeats, grain, key=derive(seed, span.epoch), lanes=walk.lanes, lane_rows=walk.lane_rows
        )
        return WalkSteps(_Repeats(epoch, ends), stepping, rows=self.rows, position=walk.position)


class _Repeats:
    """Turns an epoch of repeats into the rows that they repeat."""

    def __init__(self, epoch: EpochOrder, ends: np.ndarray) -> None:
        self.deal, self._epoch, self._ends = epoch.deal, epoch, ends
        self._windows: weakref.WeakValueDictionary[int, Window] = weakref.WeakValueDictionary()

    def select(self, slots: np.ndarray) -> list[DrawnRows]:
        [drawn] = self._epoch.select(slots)
        return [DrawnRows(self.rows_of(drawn.rows), drawn.rows, tuple(map(self.window_for, drawn.windows)))]

    def rows_of(self, repeats: np.ndarray) -> np.ndarray:
        return self._ends.searchsorted(repeats, "right")

    def window_for(self, inner: Window) -> Window:
        """The same object for as long as anyone keeps it, and so keeps `inner`."""
        if (window := self._windows.get(id(inner))) is None:
            window = self._windows[id(inner)] = _RepeatWindow(inner, self)
        return window


class _RepeatWindow(Window):
    def __init__(self, inner: Window, repeats: _Repeats) -> None:
        self._inner, self._repeats, self.last = inner, repeats, inner.last
        self.following = lambda: (after := inner.following()) and repeats.window_for(after)

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        starts, stops = self._inner.ranges()
        return self._repeats.rows_of(starts), self._repeats.rows_of(stops - 1) + 1

    def prepare(self) -> None:
        self._inner.prepare()
