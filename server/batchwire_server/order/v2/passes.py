"""One pass over one source of a named mix: which row lies at each position."""

import functools
import weakref

import numpy as np

from batchwire_server.base.hashing import derive
from batchwire_server.base.layout import Blocks, Layout
from batchwire_server.base.rows import groups
from batchwire_server.order import Window
from batchwire_server.order.v1.block_sequence import BlockSequence
from batchwire_server.order.v1.epoch import PACING_BYTES, SCATTER_ROWS
from batchwire_server.order.v1.grain import Grain
from batchwire_server.order.v1.permutation import Permutation
from batchwire_server.order.v1.windows import RangeWindow, ScatterWindow, ShuffledWindow

_FEW_BLOCKS = 2
"""With no more than this, every rank reads most of a source however it is shared out."""


class WholeBlocks(BlockSequence):
    """Adds the arithmetic between a slot and its block's place in the sequence."""

    def place_of(self, slots: np.ndarray) -> np.ndarray:
        return (
            slots + self._lacking_before[self._short_ends.searchsorted(slots, "right")]
        ) // self.blocks.size

    def first_slot(self, place: int) -> int:
        place = min(place, self.blocks.count)
        return place * self.blocks.size - int(self._lacking_before[self._short_places.searchsorted(place)])


class Pass:
    """Position p lies in lane p % lanes. The first lanes have a row more, so there is no tail.

    A window ends where a block does, so that no block is needed by two windows of one lane.
    """

    def __init__(
        self,
        layout: Layout,
        grain: Grain | None,
        *,
        key: int,
        block_key: int,
        lanes: int,
        source: int,
        sources: int,
    ) -> None:
        self._rows, self._key, self._lanes, self._source = layout.rows, key, lanes, source
        self._lane_rows, self._longer = divmod(layout.rows, lanes)
        self._windows: weakref.WeakValueDictionary[tuple[int, int], Window] = weakref.WeakValueDictionary()
        self._permutation: Permutation | None = None
        self._sequence: WholeBlocks | None = None
        self._whole = False
        # In slots, or with a sequence in blocks. Without one, windows only pace the reading.
        self._window_size = max(1, PACING_BYTES // sources // layout.row_bytes)
        if grain is None:
            self._whole = lanes == 1 and layout.rows <= self._window_size
            return
        blocks = Blocks(layout, grain.block_rows)
        self._whole = layout.rows <= grain.window_rows and (lanes == 1 or blocks.count <= _FEW_BLOCKS)
        if self._whole or grain.block_rows == 1:
            self._permutation = Permutation(layout.rows, derive(key, 2))
            self._window_size = min(self._window_size, SCATTER_ROWS)
        else:
            self._sequence = WholeBlocks(blocks, block_key)
            self._window_size = max(1, grain.window_rows * blocks.count // layout.rows)

    def slots_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's slot and lane."""
        offsets, lanes = np.divmod(positions, self._lanes)
        return lanes * self._lane_rows + np.minimum(lanes, self._longer) + offsets, lanes

    def by_window(self, slots: np.ndarray) -> list[tuple[Window, np.ndarray | slice]]:
        """Each window that holds some of these slots, with their places."""
        if self._whole:
            return [(self._window(0, 0), slice(None))]
        first, last = self._numbers(np.array([slots.min(), slots.max()])).tolist()
        found = [(first, slice(None))] if first == last else groups(self._numbers(slots))
        return [(self._window(*divmod(number, self._lanes)), places) for number, places in found]

    def _numbers(self, slots: np.ndarray) -> np.ndarray:
        """Each slot's stretch of the sequence and its lane, as one number. Those two make a window."""
        lanes = np.maximum(slots // (self._lane_rows + 1), (slots - self._longer) // max(1, self._lane_rows))
        lanes = lanes if self._lane_rows else slots
        units = self._sequence.place_of(slots) if self._sequence else slots
        return units // self._window_size * self._lanes + lanes

    def _window(self, stretch: int, lane: int) -> Window:
        """The same object for as long as anyone keeps it."""
        if window := self._windows.get((stretch, lane)):
            return window
        lane_start, lane_stop = (
            each * self._lane_rows + min(each, self._longer) for each in (lane, lane + 1)
        )
        edges = stretch * self._window_size, (stretch + 1) * self._window_size
        start, stop = map(self._sequence.first_slot, edges) if self._sequence else edges
        start, stop = max(start, lane_start), min(stop, lane_stop)
        if self._whole:
            window = RangeWindow(0, self._rows, self._permutation)
        elif self._sequence:
            window = ShuffledWindow(start, stop, self._sequence, derive(self._key, 3, stretch, lane))
        else:
            window = (
                ScatterWindow(start, stop, self._permutation)
                if self._permutation
                else RangeWindow(start, stop)
            )
        window.source, window.last = self._source, self._whole or stop == lane_stop
        window.following = functools.partial(self._following, None if window.last else (stretch + 1, lane))
        self._windows[stretch, lane] = window
        return window

    def _following(self, place: tuple[int, int] | None) -> Window | None:
        return place and self._window(*place)
