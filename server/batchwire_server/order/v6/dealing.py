"""From batches to their rows, and from windows of batches to windows of rows."""

import weakref
from collections.abc import Sequence

import numpy as np

from batchwire_server.base.hashing import derive
from batchwire_server.base.lru import LRU
from batchwire_server.order import Window
from batchwire_server.order.v6.pools import Pools


class PoolDealer:
    """Deals one dataset's pools as a stream comes to need them, and keeps the latest."""

    def __init__(self, pools: Pools, key: int, *, source: int, kept_rows: int) -> None:
        """`source` is the dataset's number in its mix."""
        self.pools, self._key, self._source = pools, key, source
        self._dealt = LRU[tuple[np.ndarray, np.ndarray]](kept_rows, least=3)
        self._windows: weakref.WeakValueDictionary[int, Window] = weakref.WeakValueDictionary()

    def rows(self, number: int, batches: np.ndarray) -> list[np.ndarray]:
        """The rows of these batches, in the epoch or the pass of this number."""
        layout, found = self.pools.layout, []
        pools = layout.section_of(batches)
        for pool, batch in zip(
            pools.tolist(), (batches - layout.section_starts[pools]).tolist(), strict=True
        ):
            rows, edges = self.dealt(number, pool)
            found.append(rows[edges[batch] : edges[batch + 1]])
        return found

    def dealt(self, number: int, pool: int) -> tuple[np.ndarray, np.ndarray]:
        if (dealt := self._dealt.get((number, pool))) is None:
            dealt = self.pools.deal(pool, derive(self._key, number, pool))
            self._dealt.put((number, pool), dealt, len(dealt[0]))
        return dealt

    def windows(self, number: int, inner: Sequence[Window], rows: np.ndarray) -> list[Window]:
        """What to hold for these rows, whose batches lie in the windows `inner`."""
        if self.pools.scattered:
            return [LooseRows(rows, self._source)]
        return [self.window_for(number, window) for window in inner]

    def window_for(self, number: int, inner: Window) -> Window:
        """The same object for as long as anyone keeps it, and so keeps `inner`."""
        if (window := self._windows.get(id(inner))) is None:
            window = self._windows[id(inner)] = _PoolWindow(self, number, inner)
        return window


class _PoolWindow(Window):
    """All the rows of the pools that some batches lie in."""

    def __init__(self, dealer: PoolDealer, number: int, inner: Window) -> None:
        self._dealer, self._number, self._inner = dealer, number, inner
        self.source, self.last = inner.source, inner.last
        self.following = lambda: (after := inner.following()) and dealer.window_for(number, after)

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        starts, stops = np.concatenate(list(map(self._dealer.pools.ranges, self._pools())), axis=1)
        return starts, stops

    def prepare(self) -> None:
        for pool in self._pools():
            self._dealer.dealt(self._number, pool)

    def _pools(self) -> list[int]:
        layout, (starts, stops) = self._dealer.pools.layout, self._inner.ranges()
        ends = zip(layout.section_of(starts).tolist(), layout.section_of(stops - 1).tolist(), strict=True)
        return sorted({pool for first, last in ends for pool in range(first, last + 1)})


class LooseRows(Window):
    """Just the rows of one draw."""

    def __init__(self, rows: np.ndarray, source: int = 0) -> None:
        self._rows, self.source, self.last, self.following = rows, source, True, lambda: None

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        return self._rows, self._rows + 1
