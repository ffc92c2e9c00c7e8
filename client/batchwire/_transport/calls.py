"""A call that is made again, on any replica, until it ends or nothing has moved for too long."""

import queue
import random
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from batchwire._shared.errors import Error, LimitExceeded, ServerFull, Unavailable
from batchwire._shared.version import ProtocolMismatch, require_protocol
from batchwire._transport.channels import Endpoint, wait_for
from batchwire._transport.forks import Interrupted
from batchwire._transport.replicas import Endpoints
from batchwire._transport.watchdog import Watchdog
from batchwire.v1 import batchwire_pb2 as pb

T = TypeVar("T")

POLL_S = 0.1
JOIN_S = 0.2
ASLEEP_S = 1.0
"""A poll that takes this long shows that this process was suspended, which is not the server's fault."""
MAX_PAUSE_S = 1.0
MOST_FAILED_ATTEMPTS = 3
"""After this many failures in a row, progress reports are ignored: the server may be crashing at one row."""


class Call(ABC, Generic[T]):
    """Attempts run on a thread of their own, so the trainer's wait is bounded whatever gRPC does."""

    def __init__(self, endpoints: Endpoints, timeout_s: float) -> None:
        self._endpoints, self._timeout_s = endpoints, timeout_s
        self._results: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._cancel: Callable[[], Any] = lambda: None
        self._moved_at = 0.0
        self._ticks = self._failed_attempts = self.failures = 0
        self._cut_short = 0
        """Attempts since the last result that failed after data had begun to arrive."""
        self._under_way = False
        self._problem: str | None = None
        self._progress = pb.Progress()
        self._thread = threading.Thread(target=self._run, name="batchwire", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def result(self, show: Callable[[pb.Progress], None] | None = None) -> T:
        began = polled = time.monotonic()
        while True:
            try:
                result = self._results.get(timeout=POLL_S)
                break
            except queue.Empty:
                if self._closed.is_set():
                    raise RuntimeError("The loader was closed, or moved on, during this wait.") from None
                before, polled = polled, time.monotonic()
                if polled - before > ASLEEP_S:
                    began = max(began, min(self._moved_at, before)) + polled - before
                if polled - max(began, self._moved_at) > self._timeout_s:
                    raise self._timed_out() from None
                if show:
                    show(self._report(moved=self._moved_at > before))
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._closed.set()
        self._cancel()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(JOIN_S)
        self._results = queue.SimpleQueue()  # a traceback may keep this object, but need not keep its chunks

    @abstractmethod
    def _attempt(self, endpoint: Endpoint, watchdog: Watchdog) -> None:
        """Returns once the call is complete."""

    def _report(self, *, moved: bool) -> pb.Progress:
        """The server's last report of progress, with one tick if anything has moved since the one before."""
        task, done, total = self._progress.task, self._progress.done, self._progress.total
        return pb.Progress(task=task, done=done, total=total, ticks=int(moved), problem=self._problem)

    def _cancel_with(self, cancel: Callable[[], Any]) -> None:
        self._cancel = cancel
        if self._closed.is_set():
            cancel()

    def _heard(self, progress: pb.Progress) -> None:
        self._progress = progress
        if progress.ticks > self._ticks and self._failed_attempts <= MOST_FAILED_ATTEMPTS:
            self._moved_at, self._problem = time.monotonic(), None
        self._ticks, self._problem = progress.ticks, progress.problem or self._problem

    def _data_arrives(self) -> None:
        """Part of a result is progress, unless the connection keeps breaking before the whole has come."""
        self._under_way = True
        if self._cut_short <= MOST_FAILED_ATTEMPTS:
            self._moved_at = time.monotonic()

    def _give(self, result: T) -> None:
        self._moved_at, self._problem = time.monotonic(), None
        self._failed_attempts = self._cut_short = 0
        self._results.put(result)

    def _run(self) -> None:
        try:
            while not self._closed.is_set() and not self._try():
                pass
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which hold buffers
            if not self._closed.is_set():
                self._results.put(error)

    def _try(self) -> bool:
        endpoint, self._ticks, self._under_way = None, 0, False
        try:
            endpoint = self._endpoints.choose()
            self._attempt(endpoint, Watchdog(self._data_arrives))
            return True
        except Interrupted:
            return False
        except ChildProcessError as error:
            if self._failed_attempts >= MOST_FAILED_ATTEMPTS - 1:
                raise Unavailable(f"Cannot use {self._endpoints.name}: {error}.") from None
            self._failed(endpoint, error)
        except (Unavailable, ServerFull, ProtocolMismatch, OSError) as error:
            self._failed(endpoint, error)
        return False

    def _failed(self, endpoint: Endpoint | None, problem: Exception) -> None:
        """No frame in its traceback may keep `problem`: that cycle would hold the connection's buffers."""
        if self._closed.is_set():
            return
        self.failures += 1
        self._failed_attempts += 1
        self._cut_short += self._under_way
        self._problem = f"{endpoint.target}: {problem}" if endpoint else str(problem)
        if not (endpoint and self._endpoints.failed(endpoint, silent=isinstance(problem, TimeoutError))):
            if isinstance(problem, ProtocolMismatch):
                raise Error(str(problem))
            # A full server may not yet have seen the end of this loader's last stream.
            if isinstance(problem, ServerFull) and self._failed_attempts > MOST_FAILED_ATTEMPTS:
                raise LimitExceeded(str(problem))
            pause_s = min(MAX_PAUSE_S, 0.02 * 2 ** min(self._failed_attempts, 10))
            jitter = random.SystemRandom().uniform(0.5, 1)  # not the trainer's own generator
            self._closed.wait(pause_s * jitter)

    def _timed_out(self) -> Unavailable:
        cause = (
            f"The last attempt failed with: {self._problem}." if self._problem else "Nothing has failed yet."
        )
        return Unavailable(
            f"No progress from {self._endpoints.name} for {self._timeout_s:g} s. {cause} "
            "Check that the server and its storage are running and reachable, and that no Python source or "
            "Map is stuck, or raise Server(timeout_s=...)."
        )


class OpenCall(Call[pb.Plan]):
    """Asks for the plan of a dataset."""

    def __init__(self, endpoints: Endpoints, timeout_s: float, request: pb.OpenRequest) -> None:
        super().__init__(endpoints, timeout_s)
        self._request = request

    def _attempt(self, endpoint: Endpoint, watchdog: Watchdog) -> None:
        def heard(progress: pb.Progress) -> None:
            watchdog.heard_message()
            self._heard(progress)

        with endpoint.channel(watchdog) as channel:
            call = endpoint.start_streaming(channel, "Open", self._request)
            self._cancel_with(call.cancel)
            if (plan := wait_for("plan", call, heard)) is None:
                raise Unavailable("it sent no plan")
            require_protocol("server", plan.protocol, plan.release)
            self._give(plan)
