"""Keeps a stream's present windows within reach, and reads ahead into the next."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from batchwire_server.base.source import Release, Source
from batchwire_server.engine.streaming.stream import Stream
from batchwire_server.order import Window

LINGER_CHUNKS = 3
"""A window is kept this long after its last use, since a rank may draw on a lane only now and then."""


class WindowKeeper:
    """Holds a stream's present shuffle windows of one dataset, and reads the next ones ahead.

    Only the stream's own thread calls it, except that another may `release` it while that thread waits for
    the client.
    """

    def __init__(self, source: Source, first_row: int, stream: Stream) -> None:
        """`first_row` is the number that the dataset's row 0 has in `source`."""
        self._source, self._first_row, self._stream = source, first_row, stream
        self._chunks = 0
        self._last_used: dict[Window, int] = {}
        self._steady: tuple[Window, ...] | None = None  # the last chunk's windows, if no others linger
        self._present: Release | None = None
        self._ahead: Release | None = None
        self._ahead_windows: list[Window] = []
        self._next_epoch: Sequence[Window] = ()
        self._made_room = False
        """Whether an earlier window has been released since read-ahead was last tried."""

    def hold(
        self, windows: tuple[Window, ...], rows: Callable[[], np.ndarray], next_epoch: Sequence[Window] = ()
    ) -> None:
        """Hold the next chunk's rows, which lie in `windows`, if any are known.

        `next_epoch` has the windows that the next epoch starts in, once known.
        """
        moved = False
        if windows != self._steady:
            self._chunks += 1
            used = {
                window: at for window, at in self._last_used.items() if self._chunks - at <= LINGER_CHUNKS
            }
            used |= dict.fromkeys(windows, self._chunks)
            moved, self._last_used = not windows or used.keys() != self._last_used.keys(), used
            self._steady = windows if windows and len(used) == len(windows) else None
        if moved:
            first = rows() + self._first_row
            ranges = self._ranges(self._last_used) if windows else (first, first + 1)
            old, self._present = self._present, self._source.hold(*ranges, owner=self._stream, first=first)
            if old:  # only now, so that blocks which both need stay
                self._stream.after_chunks(lambda: self._let_go(old))
        if moved or next_epoch is not self._next_epoch or (self._made_room and not self._ahead):
            self._next_epoch, self._made_room = next_epoch, False
            self._read_ahead(windows)

    def release(self) -> None:
        """Let everything go, while no chunk is being made. The next `hold` loads again what has been
        evicted."""
        for release in filter(None, (self._present, self._ahead)):
            release()
        self._present = self._ahead = self._steady = None
        self._last_used = {}

    def _let_go(self, release: Release) -> None:
        release()
        self._made_room = True

    def _read_ahead(self, present: Sequence[Window]) -> None:
        wanted = [window.following() for window in present]
        if any(window.last for window in present):
            wanted += self._next_epoch
        windows = [window for window in dict.fromkeys(wanted) if window and window not in self._last_used]
        for window in windows:
            if window not in self._ahead_windows:
                self._stream.engine.gathering_pool.submit(self._stream, window.prepare)
        old, self._ahead_windows = self._ahead, windows
        self._ahead = self._source.hold(*self._ranges(windows), owner=self._stream) if windows else None
        if old:
            old()

    def _ranges(self, windows: Iterable[Window]) -> tuple[np.ndarray, np.ndarray]:
        starts, stops = zip(*(window.ranges() for window in windows), strict=True)
        return np.concatenate(starts) + self._first_row, np.concatenate(stops) + self._first_row
