"""The workers of one name, and the tasks that wait for them.

Each worker has a thread in the server, which spawns it, gives it one task at a time and replaces it.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchwire import DataError, Error, Unavailable
from batchwire._shared.data.dataset import DEFAULT_WORKERS
from batchwire_server.base import counters, machine
from batchwire_server.base.progress import Progress
from batchwire_server.base.tracebacks import detached
from batchwire_server.python.channel import POLL_S, new_shared_file
from batchwire_server.python.process import Code, Request, WorkerDied, WorkerProcess

log = logging.getLogger(__name__)

GRACE_S = 5.0
"""How long a worker may spend on a cancelled request before it is replaced."""
LONG_GRACE_S = 60.0
"""The same, while it is starting, or where replacing it would break other streams' epochs."""


class Requester:
    """The owner of some tasks. Once `abandon` returns, or a `with` block ends, no result is delivered."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.lock = threading.Lock()
        self.abandoned = False

    def __enter__(self) -> "Requester":
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()

    def abandon(self) -> None:
        with self.lock:
            self.abandoned = True

    @property
    def gone(self) -> bool:
        return self.abandoned or self.progress.cancelled


class Task:
    """One request for a worker. A `WorkerThread` carries it out, and sets `done`."""

    def __init__(
        self,
        owner: Requester,
        request: Request,
        deliver: Callable[[Any, np.ndarray], Any] = lambda result, data: result,
        parts: Sequence[Any] = (),
    ) -> None:
        """`deliver` gets the answer and its bulk, which it must copy. What it returns becomes `result`."""
        self.owner, self.request, self.deliver, self.parts = owner, request, deliver, parts
        self.method = request[0]
        self.started = False
        self.ticks = 0
        self.done = threading.Event()
        self.result: Any = None
        self.error: BaseException | None = None


class Abandoned(Exception):
    """A worker is stuck on a task whose owner has gone."""


class WorkerPool:
    """The worker processes of one name. The `CodeRegistry` owns it, and any thread may submit tasks."""

    def __init__(self, name: str, code: Code) -> None:
        self.code = code
        self.title = f"Python {code.kind}" if code.target is None else f"Python {code.kind} {name!r}"
        self.size = code.workers or min(machine.cpus(), DEFAULT_WORKERS)
        self.length: int | None = None
        self.source_hash: str | None = None
        self.ticks = 0
        self.closed = False
        # If many workers started at once on a few cores, none would show progress until the very end.
        self.starting = threading.Semaphore(max(4, machine.cpus()))
        self.pickle_fd: int | None = None
        self._loaded = False
        self._lock = threading.Lock()
        self._shared: deque[Task] = deque()
        self._idle: list[WorkerThread] = []
        self._worker_threads: list[WorkerThread] = []

    def open(self, progress: Progress) -> None:
        """Return once every worker has loaded the code."""
        if self._loaded:
            return
        progress.begin("starting workers", self.size)
        with self._lock:
            if not self._worker_threads and not self.closed:
                if self.code.pickled:
                    self.pickle_fd = new_shared_file()
                    with open(self.pickle_fd, "wb", closefd=False) as file:
                        file.write(self.code.pickled)
                self._worker_threads = [WorkerThread(self, number) for number in range(self.size)]
        with Requester(progress) as owner:
            lengths = []
            for task in self.submit_to_all(owner, ("loaded", ())):
                length, source_hash = self.wait(task)
                lengths.append(length)
                progress.advance()
        if self.code.kind == "indexable" and len(set(lengths)) > 1:
            raise DataError(f"The {self.title} has different lengths in different workers: {lengths}.")
        self.length, self.source_hash, self._loaded = lengths[0], source_hash, True

    def submit(self, task: Task, worker: int | None = None) -> Task:
        """Queue it for one worker, or for whichever is free first."""
        with self._lock:
            if self.closed:
                return task
            if worker is None:
                self._shared.append(task)
                worker_thread = self._idle[-1] if self._idle else None
            else:
                worker_thread = self._worker_threads[worker]
                worker_thread.tasks.append(task)
            if worker_thread in self._idle:
                self._idle.remove(worker_thread)
                worker_thread.wake.release()
        return task

    def submit_to_all(self, owner: Requester, request: Request) -> list[Task]:
        return [self.submit(Task(owner, request), worker) for worker in range(self.size)]

    def wait(self, task: Task) -> Any:
        """Returns a task's result. Its rows count as progress, and while it is queued so do other tasks'."""
        progress, seen = task.owner.progress, (self.ticks, task.ticks)
        while not task.done.wait(POLL_S):
            progress.check()
            if self.closed or task.owner.abandoned:
                break
            now = self.ticks, task.ticks
            if now[task.started] != seen[task.started]:
                progress.advance(0)
            seen = now
        progress.check()
        if self.closed or task.owner.abandoned:
            raise Unavailable(f"The workers of the {self.title} were stopped.")
        if task.error:
            raise task.error
        return task.result

    def next_task(self, worker_thread: "WorkerThread") -> Task | None:
        """Blocks until there is a task for this thread. None means that the pool has closed."""
        while True:
            with self._lock:
                if self.closed:
                    return None
                if queue := worker_thread.tasks or self._shared:
                    return queue.popleft()
                self._idle.append(worker_thread)
            worker_thread.wake.acquire()

    def stop(self) -> None:
        with self._lock:
            self.closed = True
            while self._idle:
                self._idle.pop().wake.release()

    def join(self, deadline: float) -> None:
        for worker_thread in self._worker_threads:
            worker_thread.thread.join(max(0, deadline - time.monotonic()))
        fd, self.pickle_fd = self.pickle_fd, None
        if fd is not None:
            os.close(fd)


class WorkerThread:
    """The server's thread for one worker. It starts the process, feeds it, and replaces it if it dies."""

    def __init__(self, pool: WorkerPool, number: int) -> None:
        self.tasks: deque[Task] = deque()
        self.wake = threading.Semaphore(0)
        self._pool, self._number = pool, number
        self._process: WorkerProcess | None = None
        self._loading = False
        self._epochs: set[Requester] = set()  # those whose iterators live in this process
        self._end_reason = ""
        self._cancelled_at: float | None = None
        self.thread = threading.Thread(target=self._run, name=f"worker-{number}", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while task := self._pool.next_task(self):
            self._task, self._cancelled_at = task, None
            try:
                self._run_task(task)
            except Exception as error:
                task.error = detached(error)
            self._pool.ticks += 1
            task.done.set()
            del task, self._task  # it refers to a stream's buffers
        self._end("was stopped", gently=True)

    def _run_task(self, task: Task) -> None:
        if task.method == "end":
            if task.owner not in self._epochs:
                return
            self._epochs.remove(task.owner)
        elif task.owner.gone:
            return
        # A "loaded" task counts as queued throughout, since it may be waiting for other workers to start.
        task.started = task.method != "loaded"
        result, data = self._ask(task)
        with task.owner.lock:
            if not task.owner.gone:
                task.result = task.deliver(result, data)

    def _ask(self, task: Task) -> tuple[Any, np.ndarray]:
        who = f"Worker {self._number} of the {self._pool.title}"
        if self._process and self._pool.code.kind == "iterable":
            try:
                self._process.check()
            except WorkerDied as death:
                self._record_death(who, death)
        if task.method == "pull" and task.owner not in self._epochs:
            raise DataError(f"{who} {self._end_reason}, and a stream cannot be taken up where it stopped.")
        tries = 1 if self._pool.code.kind == "iterable" else 2
        while True:
            try:
                process = self._process or self._start()
                if task.method == "begin":
                    self._epochs.add(task.owner)
                return process.ask(task.request, task.parts)
            except WorkerDied as death:
                self._record_death(who, death)
                if not (tries := tries - 1) or task.owner.gone:
                    raise DataError(f"{who} {death}. Run the code on its own to find the cause.") from None
            except Abandoned:
                self._end("was stuck on the rows of a stream that had ended, and was replaced")
                raise
            except Exception as error:
                self._end("failed")
                if isinstance(error, Error):
                    raise type(error)(f"{who} could not start. {error}") from None
                raise DataError(f"{who} could not be run: {error!r}.") from error

    def _start(self) -> WorkerProcess:
        pool = self._pool
        while not pool.starting.acquire(timeout=POLL_S):
            if pool.closed or self._task.owner.gone:
                raise Abandoned
        self._loading = True
        try:
            if pool.closed:
                raise Abandoned
            self._process = WorkerProcess(self._number, pool.size, pool.pickle_fd, watch=self._watch)
            length, source_hash = self._process.load(pool.code, pool.pickle_fd)
        finally:
            self._loading = False
            pool.starting.release()
        if pool.code.kind == "indexable" and pool.length not in (None, length):
            raise DataError(f"It has {length} rows, where there were {pool.length}: the data has changed.")
        if pool.source_hash not in (None, source_hash):
            raise DataError(
                f"The module of {pool.code.target!r} has been edited. Restore it, or restart the server."
            )
        return self._process

    def _watch(self, alive: bool) -> None:
        task, now = self._task, time.monotonic()
        if self._pool.closed:
            raise Abandoned
        if alive:
            task.ticks += 1
            self._pool.ticks += 1
        if task.owner.gone and self._process:
            if self._cancelled_at is None:
                self._cancelled_at = now
            self._process.interrupt()
            needed = self._loading or any(not owner.gone for owner in self._epochs)
            if now - self._cancelled_at > (LONG_GRACE_S if needed else GRACE_S):
                log.warning("Replacing worker %d of the %s, which is stuck.", self._number, self._pool.title)
                raise Abandoned

    def _record_death(self, who: str, death: WorkerDied) -> None:
        log.warning("%s %s.", who, death)
        counters.add("worker_deaths")
        self._end(str(death))

    def _end(self, reason: str, *, gently: bool = False) -> None:
        process, self._process = self._process, None
        if process:
            self._end_reason = reason
            self._epochs.clear()
            process.end(gently=gently)
