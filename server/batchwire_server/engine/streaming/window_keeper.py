"""Keeps a stream's present windows within reach, and reads ahead into the next."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from batchwire_server.base.source import Release, Source
from batchwire_server.engine.streaming.stream import Stream
from batchwire_server.order import Window

URGENT_ROWS = 1024  # of a chunk, whose blocks are loaded first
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
        self._present: dict[Window | None, Release | None] = {}
        """None stands for the rows of a chunk that has no windows."""
        self._ahead: dict[Window, Release | None] = {}
        self._next_epoch: Sequence[Window] = ()
        self._made_room = False
        """Whether an earlier window has been released since read-ahead was last tried."""

    def hold(
        self, windows: tuple[Window, ...], rows: Callable[[], np.ndarray], next_epoch: Sequence[Window] = ()
    ) -> None:
        """Hold the next chunk's rows, which lie in `windows`, if any are known.

        `next_epoch` has the windows that the next epoch starts in, once known.
        """
        moved = windows != self._steady and self._move(windows, rows)
        if moved or next_epoch is not self._next_epoch or self._made_room:
            self._next_epoch, self._made_room = next_epoch, False
            self._read_ahead(windows)

    def release(self) -> None:
        """Let everything go, while no chunk is being made. The next `hold` loads again what has been
        evicted."""
        for release in filter(None, (*self._present.values(), *self._ahead.values())):
            release()
        self._present, self._ahead, self._last_used, self._steady = {}, {}, {}, None

    def _move(self, windows: tuple[Window, ...], rows: Callable[[], np.ndarray]) -> bool:
        """Whether that has changed what is held."""
        self._chunks += 1
        used = {window: at for window, at in self._last_used.items() if self._chunks - at <= LINGER_CHUNKS}
        self._last_used = used = used | dict.fromkeys(windows, self._chunks)
        self._steady = windows if windows and len(used) == len(windows) else None
        new: Sequence[Window | None] = (
            [window for window in windows if window not in self._present] if windows else [None]
        )
        old = [self._present.pop(window) for window in list(self._present) if window not in used]
        try:
            for window in new:
                first = rows() + self._first_row
                ranges = self._ranges(window) if window else (first, first + 1)
                urgent = first[:: len(first) // URGENT_ROWS + 1]
                self._present[window] = self._source.hold(*ranges, owner=self._stream, first=urgent)
        finally:
            for release in filter(None, old):  # only now, so that blocks which both need stay
                self._stream.after_chunks(functools.partial(self._let_go, release))
        return bool(new or old)

    def _let_go(self, release: Release) -> None:
        release()
        self._made_room = True

    def _read_ahead(self, present: Sequence[Window]) -> None:
        following = [window.following() for window in present]
        if any(window.last for window in present):
            following += self._next_epoch
        wanted = dict.fromkeys(window for window in following if window and window not in self._last_used)
        for window in wanted:
            if window not in self._ahead:
                self._stream.engine.gathering_pool.submit(self._stream, window.prepare)
            if not self._ahead.get(window):
                self._ahead[window] = self._source.hold(*self._ranges(window), owner=self._stream)
        for release in filter(None, [self._ahead.pop(w) for w in list(self._ahead) if w not in wanted]):
            release()

    def _ranges(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        starts, stops = window.ranges()
        return starts + self._first_row, stops + self._first_row
