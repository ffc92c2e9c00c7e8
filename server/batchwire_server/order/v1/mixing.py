"""Several datasets in one endless sequence of draws, of which each epoch takes the next so many."""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from batchwire._shared.data.shares import Shares
from batchwire_server.base.hashing import derive
from batchwire_server.base.layout import Layout
from batchwire_server.base.rows import groups
from batchwire_server.order import MixedRows, Window, sorted_by_source
from batchwire_server.order.v1.epoch import EpochOrder, deal_by_lane
from batchwire_server.order.v1.grain import Grain
from batchwire_server.order.v1.windows import RangeWindow

DEALT_DRAWS = 1 << 18
"""All ranks' draws are worked out this many at a time, or one global batch if that is more."""
RENEWAL_ROWS = 1 << 16
"""A small dataset's passes share a window for about this many rows. Then it is held afresh, since there
may be room for it by now, or its files may have left the page cache."""


class Passes:
    """Each dataset's own run of reshuffled passes, which goes on from epoch to epoch."""

    def __init__(
        self, layouts: Sequence[Layout], grains: Sequence[Grain | None], *, seed: int, lanes: int
    ) -> None:
        self.layouts, self.lanes, self._grains, self._seed = layouts, lanes, grains, seed
        # Their windows keep them alive.
        self._orders: weakref.WeakValueDictionary[tuple[int, int], EpochOrder] = weakref.WeakValueDictionary()
        self._shared: weakref.WeakValueDictionary[tuple[int, int], Window] = weakref.WeakValueDictionary()
        self._latest: dict[int, Window] = {}  # keeps the pass alive for which a shared window stands in

    def select(
        self, source: int, counts: np.ndarray, rows: np.ndarray, numbers: np.ndarray, windows: list[Window]
    ) -> None:
        """For one dataset's draws, fill in `rows`, and the `numbers` that their windows get in `windows`."""
        size = self.layouts[source].rows
        passes = counts // size
        positions = counts - passes * size
        for number, among in groups(passes):
            order = self._order(source, number)
            slots = positions[among] if self.lanes == 1 else order.slots_at(positions[among])[0]
            for window, within in order.by_window(slots):
                places = within if isinstance(among, slice) else among[within]
                rows[places] = window.rows(slots[within])
                held = self._to_hold(window, number)
                if not windows or windows[-1] is not held:
                    windows.append(held)
                numbers[places] = len(windows) - 1

    def _order(self, source: int, number: int) -> EpochOrder:
        if (order := self._orders.get((source, number))) is None:
            order = self._orders[source, number] = EpochOrder(
                self.layouts[source],
                self._grains[source],
                key=derive(self._seed, number, source),
                lanes=self.lanes,
                lane_rows=self.layouts[source].rows // self.lanes,
                source=source,
                mixed_with=len(self.layouts) - 1,
            )
        return order

    def _to_hold(self, window: Window, number: int) -> Window:
        """Where a window is its whole dataset, one stands for many passes, so that its hold lasts."""
        source, size = window.source, self.layouts[window.source].rows
        if not (isinstance(window, RangeWindow) and window.size == size):
            return window
        self._latest[source] = window
        key = source, number // max(1, RENEWAL_ROWS // size)
        if (shared := self._shared.get(key)) is None:
            shared = self._shared[key] = RangeWindow(0, size)
            shared.source, shared.following, shared.last = source, lambda: None, True
        return shared


class MixOrder:
    """One epoch of a mix. A slot packs a dataset's number with its draws since the epoch began."""

    def __init__(self, shares: Shares, passes: Passes, *, first_draw: int) -> None:
        self._shares, self._passes, self._first_draw = shares, passes, first_draw
        self._before = shares.drawn_before(first_draw)
        self._sizes = np.array([layout.rows for layout in passes.layouts], np.int64)

    def deal(self, position: int, *, batches: int, width: int, share: range) -> np.ndarray:
        most = max(1, DEALT_DRAWS // width)
        return np.concatenate(
            [
                self._deal(position + at * width, min(most, batches - at) * width, width, share)
                for at in range(0, batches, most)
            ]
        )

    def select(self, slots: np.ndarray) -> MixedRows:
        counts = slots // len(self._sizes)
        sources = (slots - counts * len(self._sizes)).astype(np.int32)
        counts += self._before.take(sources)
        by_source, edges = sorted_by_source(sources)
        sorted_counts, windows = counts.take(by_source), list[Window]()
        found = np.empty((2, len(slots)), np.int64)
        for source, (start, stop) in enumerate(itertools.pairwise(edges)):
            if start < stop:
                run = slice(start, stop)
                self._passes.select(source, sorted_counts[run], found[0, run], found[1, run], windows)
        rows, numbers = np.empty_like(found)
        rows[by_source], numbers[by_source] = found
        occurrences = counts - counts % self._sizes.take(sources) + rows
        return MixedRows(rows, occurrences, sources, numbers, windows)

    def _deal(self, position: int, count: int, width: int, share: range) -> np.ndarray:
        slots, lanes = np.empty(count, np.int64), np.empty(count, np.uint16)
        datasets, lane_count = self._shares.count, self._passes.lanes
        for source, places, before in self._shares.assign(self._first_draw + position, count):
            since = before - int(self._before[source])
            slots[places] = np.arange(since, since + len(places)) * datasets + source
            if lane_count > 1:
                # Datasets are dealt round the lanes in opposite directions, so that remainders even out.
                counts = before + np.arange(len(places))
                lanes[places] = (~counts if source % 2 else counts) % lane_count
        if lane_count == 1:
            return slots.reshape(-1, width)[:, share.start : share.stop].ravel()
        return deal_by_lane(slots, lanes, width=width, share=share)
