"""How long work shows that it is alive, and learns that nobody wants it any more."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TICK_S = 0.2


class Cancelled(Exception):
    """The caller has gone."""


class Progress:
    """Shared between the threads that do some work and whoever reports on it.

    A client gives up when `ticks` stands still for its `timeout_s`, so long loops call `advance`.
    """

    def __init__(self) -> None:
        self.task = self.problem = ""
        self.done = self.total = self.ticks = 0
        self.cancelled = False
        self._lock = threading.Lock()

    def begin(self, task: str, total: int = 0) -> None:
        """Start a phase, such as "reading headers", of `total` units (0: unknown)."""
        with self._lock:
            self.task, self.done, self.total = task, 0, total
        self.advance(0)

    def advance(self, units: int = 1) -> None:
        with self._lock:
            self.done += units
            self.ticks += 1
        self.check()

    @contextmanager
    def computing(self, task: str) -> Iterator[None]:
        """For a long call that waits for nothing and so must end, such as a sort. It shows life meanwhile."""
        self.begin(task)
        ended = threading.Event()

        def tick() -> None:
            while not ended.wait(_TICK_S):
                with self._lock:
                    self.ticks += 1

        threading.Thread(target=tick, name="progress", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def unmeasured(self) -> "Progress":
        """For work within one unit of this: it shows life, and counts nothing."""
        return _Unmeasured(self)

    def follow(self, leader: "Progress") -> None:
        """Report another's work, for a caller who is waiting on it."""
        self.task, self.done, self.total, self.ticks = leader.task, leader.done, leader.total, leader.ticks
        self.check()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled


class _Unmeasured(Progress):
    def __init__(self, outer: Progress) -> None:
        super().__init__()
        self._outer = outer

    def advance(self, units: int = 1) -> None:
        self._outer.advance(0)

    def check(self) -> None:
        self._outer.check()
