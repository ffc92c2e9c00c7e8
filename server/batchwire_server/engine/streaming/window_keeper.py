"""Keeps a stream's present windows within reach, and reads ahead into the next."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from batchwire_server.base.source import Hold, RowSource
from batchwire_server.base.threads import FairPool
from batchwire_server.order import Window

LINGER_CHUNKS = 3
"""A window is kept this long after its last use, since a rank may draw on a lane only now and then."""


class WindowKeeper:
    """Keeps a stream's present windows pinned in the block cache, and reads the next ones ahead.

    There is one for each dataset of a stream. Only the stream's own thread calls it, except that another
    may `release` it while that thread waits for the client.
    """

    def __init__(self, source: RowSource, pool: FairPool, owner: object) -> None:
        self._source, self._pool, self._owner = source, pool, owner
        self._chunks = 0
        self._last_used: dict[Window, int] = {}
        self._steady: tuple[Window, ...] | None = None  # the last chunk's windows, if no others linger
        self._present: Hold | None = None
        self._ahead: Hold | None = None
        self._ahead_windows: list[Window] = []
        self._next_epoch: Sequence[Window] = ()

    def hold(
        self, windows: tuple[Window, ...], rows: Callable[[], np.ndarray], next_epoch: Sequence[Window] = ()
    ) -> Hold:
        """A hold on a chunk's rows, which lie in `windows`, if any are known.

        `next_epoch` has the windows that the next epoch starts in, once known.
        """
        if self._present and windows == self._steady and next_epoch is self._next_epoch:
            return self._present
        self._chunks += 1
        used = {window: at for window, at in self._last_used.items() if self._chunks - at <= LINGER_CHUNKS}
        used |= dict.fromkeys(windows, self._chunks)
        moved = not windows or used.keys() != self._last_used.keys()
        self._last_used = used
        self._steady = windows if windows and len(used) == len(windows) else None
        if moved or self._present is None:
            first = rows()
            ranges = _ranges(used) if windows else (first, first + 1)
            old, self._present = self._present, self._source.hold(*ranges, owner=self._owner, first=first)
            if old:
                old.release()  # only now, so that blocks which both need stay
        if moved or next_epoch is not self._next_epoch:
            self._next_epoch = next_epoch
            self._read_ahead(windows)
        return self._present

    def release(self) -> None:
        """Let everything go. The next `hold` loads again whatever has been evicted since."""
        for hold in filter(None, (self._present, self._ahead)):
            hold.release()
        self._present = self._ahead = None
        self._last_used, self._steady = {}, None

    def _read_ahead(self, present: Sequence[Window]) -> None:
        wanted = [window.following() for window in present]
        if any(window.last for window in present):
            wanted += self._next_epoch
        windows = [window for window in dict.fromkeys(wanted) if window and window not in self._last_used]
        for window in windows:
            if window not in self._ahead_windows:
                self._pool.submit(self._owner, window.prepare)
        old, self._ahead_windows = self._ahead, windows
        self._ahead = self._source.hold(*_ranges(windows), owner=self._owner) if windows else None
        if old:
            old.release()


def _ranges(windows: Iterable[Window]) -> tuple[np.ndarray, np.ndarray]:
    starts, stops = zip(*(window.ranges() for window in windows), strict=True)
    return np.concatenate(starts), np.concatenate(stops)
