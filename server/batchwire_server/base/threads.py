"""A thread pool in which no stream can starve another."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TypeVar

from batchwire_server.base.tracebacks import detached

T = TypeVar("T")

IDLE_S = 5.0

log = logging.getLogger(__name__)


class FairPool:
    """Owners take turns, and each owner's tasks run in order. Threads start on demand and end when idle.

    A task may name what it waits for, such as one Map's workers. Tasks that wait for the same thing never
    have more threads than they leave free, so if that thing hangs, there are threads for everyone else.
    """

    def __init__(self, threads: int, name: str) -> None:
        self.threads, self._name = threads, name
        self._queues: dict[tuple[object, Hashable], deque[Callable[[], None]]] = {}
        self._changed = threading.Condition()
        self._running = self._idle = self._queued = 0
        self._busy: Counter[Hashable] = Counter()  # threads, by what their tasks wait for

    def submit(self, owner: object, task: Callable[[], None], *, waits_for: Hashable = None) -> None:
        """A task reports its own result, and its own failure."""
        with self._changed:
            self._queues.setdefault((owner, waits_for), deque()).append(task)
            self._queued += 1
            self._changed.notify()
            if self._queued > self._idle and self._running < self.threads and self._may_run(waits_for):
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._running += 1

    def call(self, owner: object, work: Callable[[], T], *, waits_for: Hashable = None) -> Future[T]:
        """`submit`, for work whose result is wanted. Work that is cancelled in time is never begun."""
        future = Future[T]()

        def task() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(detached(error))

        self.submit(owner, task, waits_for=waits_for)
        return future

    def withdraw(self, owner: object) -> None:
        """Drop the owner's tasks that have not begun. Behind hung ones they would keep their buffers."""
        with self._changed:
            for key in [key for key in self._queues if key[0] is owner]:
                self._queued -= len(self._queues.pop(key))

    def _work(self) -> None:
        while turn := self._next():
            task, waits_for = turn
            try:
                task()
            except Exception:
                log.exception("A task in the %s pool failed.", self._name)
            del task, turn  # or an idle thread would keep its buffers
            if waits_for is not None:
                with self._changed:
                    self._busy -= Counter([waits_for])

    def _next(self) -> tuple[Callable[[], None], Hashable] | None:
        with self._changed:
            self._idle += 1
            key = self._changed.wait_for(self._first_in_line, IDLE_S)
            self._idle -= 1
            if key is None:
                self._running -= 1
                return None
            queue, waits_for = self._queues.pop(key), key[1]
            task = queue.popleft()
            self._queued -= 1
            if queue:
                self._queues[key] = queue  # to the back of the line
            if waits_for is not None:
                self._busy[waits_for] += 1
            return task, waits_for

    def _first_in_line(self) -> tuple[object, Hashable] | None:
        for key in self._queues:
            if self._may_run(key[1]):
                return key
        return None

    def _may_run(self, waits_for: Hashable) -> bool:
        return waits_for is None or self._busy[waits_for] < self.threads - self._busy.total()
