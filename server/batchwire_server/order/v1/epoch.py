"""One pass over one dataset: which row lies at each position."""

import functools
import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np

from batchwire_server.base.hashing import derive
from batchwire_server.base.layout import Blocks, Layout
from batchwire_server.base.limits import MIB
from batchwire_server.base.rows import groups
from batchwire_server.order import DrawnRows, MixedRows, Window
from batchwire_server.order.v1.block_sequence import BlockSequence, ShuffleBlocks, permuted
from batchwire_server.order.v1.grain import Grain
from batchwire_server.order.v1.permutation import TABLE_BITS, Permutation
from batchwire_server.order.v1.windows import RangeWindow, ScatterWindow, ShuffledWindow

# Where nothing is shuffled within windows they only pace the reading, and their size changes no order.
PACING_BYTES, REMOTE_PACING_BYTES, SCATTER_ROWS = 64 * MIB, 256 * MIB, 1 << 16


class Dealer(Protocol):
    """An epoch of one dataset, or of a mix. A *slot* is a place in its sequence of rows."""

    def deal(self, position: int, *, batches: int, width: int, share: range) -> np.ndarray:
        """The slots of one rank's `share` of each of `batches` runs of `width` positions, sorted by lane."""

    def select(self, slots: np.ndarray) -> list[DrawnRows] | MixedRows: ...


def deal_by_lane(slots: np.ndarray, lanes: np.ndarray, *, width: int, share: range) -> np.ndarray:
    by_lane = lanes.reshape(-1, width).argsort(axis=1, kind="stable")[:, share.start : share.stop]
    return np.take_along_axis(slots.reshape(-1, width), by_lane, axis=1).ravel()


def table_rows(layout: Layout, grain: Grain, *, lanes: int, world_size: int) -> int:
    """About how many rows' places one rank keeps in tables for its present windows."""
    size, count = layout.rows, 1
    if not _is_global(layout, grain):
        lane_rows = -(-layout.rows // lanes)
        size, count = lane_rows // -(-lane_rows // grain.window_rows), -(-lanes // world_size)
    return size * count if size <= 1 << TABLE_BITS else 0


def _is_global(layout: Layout, grain: Grain) -> bool:
    return grain.block_rows == 1 or layout.rows <= grain.window_rows


class EqualWindows:
    """Cuts a lane into windows. They differ by one row at most, and the first have the extra ones."""

    def __init__(self, lane_rows: int, most_rows: int) -> None:
        self.count = max(1, -(-lane_rows // most_rows))
        self._rows, self._longer = divmod(lane_rows, self.count)

    def of(self, offsets: np.ndarray) -> np.ndarray:
        """The window that each of these places in a lane lies in."""
        return np.maximum(offsets // (self._rows + 1), (offsets - self._longer) // max(1, self._rows))

    def start(self, number: int) -> int:
        """Where a window starts in its lane. The one after the last starts at the lane's end."""
        return number * self._rows + min(number, self._longer)


class EpochOrder:
    """Lane `l` is slots `l * lane_rows` onwards, and the tail is whatever follows the last lane."""

    def __init__(
        self,
        layout: Layout,
        grain: Grain | None,
        *,
        key: int,
        lanes: int,
        lane_rows: int,
        source: int = 0,
        mixed_with: int = 0,
        shuffle_blocks: ShuffleBlocks = permuted,
        cut_lane: Callable[[int, int], EqualWindows] = EqualWindows,
    ) -> None:
        """`source` is the dataset's number in its mix. The `mixed_with` others share its read-ahead."""
        self._source = source
        self._rows, self._key, self._lanes, self._lane_rows = layout.rows, key, lanes, lane_rows
        self._tail = lanes * lane_rows
        self._windows: weakref.WeakValueDictionary[int, Window] = weakref.WeakValueDictionary()
        self._shuffle: Permutation | BlockSequence | None = None
        self._one_window = False
        pacing_bytes = (REMOTE_PACING_BYTES if layout.remote else PACING_BYTES) // (1 + mixed_with)
        window_rows = max(1, pacing_bytes // layout.row_bytes)
        if grain and _is_global(layout, grain):
            self._shuffle = Permutation(layout.rows, derive(key, 2))
            self._one_window = layout.rows <= grain.window_rows
            window_rows = min(window_rows, SCATTER_ROWS)
        elif grain:
            self._shuffle = BlockSequence(Blocks(layout, grain.block_rows), key, shuffle_blocks)
            window_rows = grain.window_rows
        self._cuts = cut_lane(lane_rows, window_rows)
        self._per_lane = self._cuts.count

    def slots_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's slot and lane. The tail counts as one more lane."""
        offsets, lanes = np.divmod(positions, self._lanes)
        in_lane = positions < self._tail
        return np.where(in_lane, lanes * self._lane_rows + offsets, positions), np.where(
            in_lane, lanes, self._lanes
        )

    def deal(self, position: int, *, batches: int, width: int, share: range) -> np.ndarray:
        stop = position + batches * width
        if stop <= self._tail and width % self._lanes == 0:
            # Every lane gives the same number of rows, so no other rank's share need be computed.
            each = width // self._lanes
            lanes, offsets = np.divmod(np.arange(share.start, share.stop), each)
            firsts = lanes * self._lane_rows + offsets - (lanes - position) // self._lanes
            return (firsts + each * np.arange(batches)[:, None]).ravel()
        return deal_by_lane(*self.slots_at(np.arange(position, stop)), width=width, share=share)

    def select(self, slots: np.ndarray) -> list[DrawnRows]:
        rows, windows = np.empty(len(slots), np.int64), []
        for window, places in self.by_window(slots):
            windows.append(window)
            rows[places] = window.rows(slots[places])
        return [DrawnRows(rows, rows, tuple(windows))]

    def by_window(self, slots: np.ndarray) -> list[tuple[Window, np.ndarray | slice]]:
        """Each window that holds some of these slots, with their places."""
        if self._one_window:
            return [(self._window(0), slice(None))]
        first, last = self._window_numbers(np.array([slots.min(), slots.max()])).tolist()
        if first == last:
            return [(self._window(first), slice(None))]
        return [(self._window(number), places) for number, places in groups(self._window_numbers(slots))]

    def _window_numbers(self, slots: np.ndarray) -> np.ndarray:
        lanes, offsets = np.divmod(slots, max(1, self._lane_rows))
        within = self._cuts.of(offsets)
        return np.where(slots < self._tail, lanes * self._per_lane + within, self._lanes * self._per_lane)

    def _window(self, number: int) -> Window:
        """The same object for as long as anyone keeps it."""
        if window := self._windows.get(number):
            return window
        lane, within = divmod(number, self._per_lane)
        start, stop = (lane * self._lane_rows + self._cuts.start(each) for each in (within, within + 1))
        stop = self._rows if lane == self._lanes else stop
        if isinstance(self._shuffle, BlockSequence):
            window = ShuffledWindow(start, stop, self._shuffle, derive(self._key, 3, number))
        elif self._one_window:
            window = RangeWindow(0, self._rows, self._shuffle)
        else:
            window = ScatterWindow(start, stop, self._shuffle) if self._shuffle else RangeWindow(start, stop)
        window.following = functools.partial(self._following, lane, within)
        window.last = self._one_window or lane == self._lanes or within + 1 == self._per_lane
        window.source = self._source
        self._windows[number] = window
        return window

    def _following(self, lane: int, within: int) -> Window | None:
        if self._one_window or lane == self._lanes:
            return None
        if within + 1 < self._per_lane:
            return self._window(lane * self._per_lane + within + 1)
        return self._window(self._lanes * self._per_lane) if self._tail < self._rows else None
