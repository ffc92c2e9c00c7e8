"""The streams whose clients have stopped asking, and whose memory others may therefore have."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

IDLE_S = 1.0
"""No stream gives way until it has waited this long."""


@dataclass(frozen=True)
class _IdleStream:
    since: float
    patience_s: float
    give_way: Callable[[], bool]


class IdleStreams:
    """The block cache has one. A stream's thread enters it while it waits, and any thread may reclaim.

    `give_way` runs on the reclaiming thread. The stream's own cannot leave its wait until that is over.
    """

    def __init__(self) -> None:
        self._waiting: dict[object, _IdleStream] = {}  # the longest waiting first
        self._changed = threading.Condition()

    @contextmanager
    def waiting(self, owner: object, give_way: Callable[[], bool], *, patience_s: float) -> Iterator[None]:
        """`give_way` returns False if it cannot just now. A wait of `patience_s` is usual for this owner."""
        with self._changed:
            self._waiting[owner] = _IdleStream(time.monotonic(), max(patience_s, IDLE_S), give_way)
        try:
            yield
        finally:
            with self._changed:
                self._waiting.pop(owner, None)
                self._changed.notify_all()

    def reclaim(self, asker: object) -> bool:
        """Have one stream give way that has waited for longer than it usually does. False if none has."""
        with self._changed:
            now = time.monotonic()
            for owner, idle in self._waiting.items():
                if owner is not asker and now - idle.since >= idle.patience_s and idle.give_way():
                    del self._waiting[owner]
                    return True
            return False

    def reclaim_all(self, asker: object) -> None:
        """For an asker that would otherwise fail. It waits to see which of those now waiting are idle."""
        with self._changed:
            for owner, idle in list(self._waiting.items()):
                while owner is not asker and self._waiting.get(owner) is idle:
                    if (left_s := idle.since + IDLE_S - time.monotonic()) <= 0:
                        idle.give_way()
                        break
                    self._changed.wait(left_s)
