"""The workers of one name, and the jobs that wait for them.

Each worker has a thread in the server, which spawns it, gives it one job at a time and replaces it.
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
from batchwire._dataset import DEFAULT_WORKERS
from batchwire_server import counters, machine
from batchwire_server.progress import Progress
from batchwire_server.tracebacks import detached
from batchwire_server.workers.channel import NO_MEMFD, POLL_S, new_memfd
from batchwire_server.workers.process import Code, Died, Process

log = logging.getLogger(__name__)

PATIENCE_S = 5.0
"""How long a worker may stay on a row that nobody wants, before it is replaced."""
LONG_PATIENCE_S = 60.0
"""The same, while it is starting, or where replacing it would break other streams' epochs."""


class Owner:
    """Whoever some jobs are for. Once `abandon` returns, none of them is delivered."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.lock = threading.Lock()
        self.abandoned = False

    def abandon(self) -> None:
        with self.lock:
            self.abandoned = True

    @property
    def gone(self) -> bool:
        return self.abandoned or self.progress.cancelled


class Job:
    def __init__(
        self,
        owner: Owner,
        request: tuple[str, tuple[Any, ...]],
        deliver: Callable[[Any, np.ndarray], Any] = lambda result, data: result,
        parts: Sequence[Any] = (),
    ) -> None:
        """`deliver` gets the answer and its bulk, which it must copy. What it returns is the job's result."""
        self.owner, self.request, self.deliver, self.parts = owner, request, deliver, parts
        self.method = request[0]
        self.started = False
        self.ticks = 0
        self.done = threading.Event()
        self.result: Any = None
        self.error: BaseException | None = None


class Abandoned(Exception):
    """A worker is stuck on a job that nobody wants."""


class Pool:
    def __init__(self, name: str, code: Code) -> None:
        self.code = code
        self.title = f"Python {code.kind}" if code.target is None else f"Python {code.kind} {name!r}"
        self.size = code.workers or min(machine.cpus(), DEFAULT_WORKERS)
        self.length: int | None = None
        self.source_hash: str | None = None
        self.ticks = 0
        self.closed = False
        # Starting all at once on a few cores, none would show progress until the very end.
        self.starting = threading.Semaphore(max(4, machine.cpus()))
        self.pickle_fd = NO_MEMFD
        self._loaded = False
        self._lock = threading.Lock()
        self._shared: deque[Job] = deque()
        self._resting: list[Driver] = []
        self._drivers: list[Driver] = []

    def open(self, progress: Progress) -> None:
        """Return once every worker has loaded the code."""
        if self._loaded:
            return
        progress.begin("starting workers", self.size)
        with self._lock:
            if not self._drivers and not self.closed:
                if self.code.pickled and (fd := new_memfd()) != NO_MEMFD:
                    self.pickle_fd = fd
                    with open(fd, "wb", closefd=False) as file:
                        file.write(self.code.pickled)
                self._drivers = [Driver(self, number) for number in range(self.size)]
        owner = Owner(progress)
        try:
            jobs = [self.submit(Job(owner, ("loaded", ())), number) for number in range(self.size)]
            lengths = []
            for job in jobs:
                length, source_hash = self.wait(job)
                lengths.append(length)
                progress.advance()
        finally:
            owner.abandon()
        if self.code.kind == "indexable" and len(set(lengths)) > 1:
            raise DataError(f"The {self.title} has different lengths in different workers: {lengths}.")
        self.length, self.source_hash, self._loaded = lengths[0], source_hash, True

    def submit(self, job: Job, worker: int | None = None) -> Job:
        """Queue it for one worker, or for whichever is free first."""
        with self._lock:
            if self.closed:
                return job
            if worker is None:
                self._shared.append(job)
                driver = self._resting[-1] if self._resting else None
            else:
                driver = self._drivers[worker]
                driver.jobs.append(job)
            if driver in self._resting:
                self._resting.remove(driver)
                driver.wake.release()
        return job

    def wait(self, job: Job) -> Any:
        """A job shows progress while its rows finish or, in the queue, while those ahead of it do."""
        progress, seen = job.owner.progress, (self.ticks, job.ticks)
        while not job.done.wait(POLL_S):
            progress.check()
            if self.closed or job.owner.abandoned:
                break
            now = self.ticks, job.ticks
            if now[job.started] != seen[job.started]:
                progress.advance(0)
            seen = now
        progress.check()
        if self.closed or job.owner.abandoned:
            raise Unavailable(f"The workers of the {self.title} were stopped.")
        if job.error:
            raise job.error
        return job.result

    def next_job(self, driver: "Driver") -> Job | None:
        """Blocks until there is one. None means that the pool has closed."""
        while True:
            with self._lock:
                if self.closed:
                    return None
                if queue := driver.jobs or self._shared:
                    return queue.popleft()
                self._resting.append(driver)
            driver.wake.acquire()

    def stop(self) -> None:
        with self._lock:
            self.closed = True
            while self._resting:
                self._resting.pop().wake.release()

    def join(self, deadline: float) -> None:
        for driver in self._drivers:
            driver.thread.join(max(0, deadline - time.monotonic()))
        fd, self.pickle_fd = self.pickle_fd, NO_MEMFD
        if fd != NO_MEMFD:
            os.close(fd)


class Driver:
    def __init__(self, pool: Pool, number: int) -> None:
        self.jobs: deque[Job] = deque()
        self.wake = threading.Semaphore(0)
        self._pool, self._number = pool, number
        self._process: Process | None = None
        self._loading = False
        self._epochs: set[Owner] = set()  # those whose iterators live in this process
        self._fate = ""
        self._unwanted_since: float | None = None
        self.thread = threading.Thread(target=self._run, name=f"worker-{number}", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while job := self._pool.next_job(self):
            self._job, self._unwanted_since = job, None
            try:
                self._do(job)
            except Exception as error:
                job.error = detached(error)
            self._pool.ticks += 1
            job.done.set()
            del job, self._job  # it refers to a stream's buffers
        self._end("was stopped", gently=True)

    def _do(self, job: Job) -> None:
        if job.method == "end":
            if job.owner not in self._epochs:
                return
            self._epochs.remove(job.owner)
        elif job.owner.gone:
            return
        # A "loaded" job counts as queued throughout, since it may be waiting for other workers to start.
        job.started = job.method != "loaded"
        result, data = self._ask(job)
        with job.owner.lock:
            if not job.owner.gone:
                job.result = job.deliver(result, data)

    def _ask(self, job: Job) -> tuple[Any, np.ndarray]:
        who = f"Worker {self._number} of the {self._pool.title}"
        if self._process and self._pool.code.kind == "iterable":
            try:
                self._process.check()
            except Died as death:
                self._bury(who, death)
        if job.method == "pull" and job.owner not in self._epochs:
            raise DataError(f"{who} {self._fate}, and a stream cannot be taken up where it stopped.")
        tries = 1 if self._pool.code.kind == "iterable" else 2
        while True:
            try:
                process = self._process or self._start()
                if job.method == "begin":
                    self._epochs.add(job.owner)
                return process.ask(job.request, job.parts)
            except Died as death:
                self._bury(who, death)
                if not (tries := tries - 1) or job.owner.gone:
                    raise DataError(f"{who} {death}. Run the code on its own to find the cause.") from None
            except Abandoned:
                self._end("was stuck on the rows of a stream that had ended, and was replaced")
                raise
            except Exception as error:
                self._end("failed")
                if isinstance(error, Error):
                    raise type(error)(f"{who} could not start. {error}") from None
                raise DataError(f"{who} could not be run: {error!r}.") from error

    def _start(self) -> Process:
        pool = self._pool
        while not pool.starting.acquire(timeout=POLL_S):
            if pool.closed or self._job.owner.gone:
                raise Abandoned
        self._loading = True
        try:
            if pool.closed:
                raise Abandoned
            self._process = Process(self._number, pool.size, watch=self._watch)
            length, source_hash = self._process.start(pool.code, pool.pickle_fd)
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
        job, now = self._job, time.monotonic()
        if self._pool.closed:
            raise Abandoned
        if alive:
            job.ticks += 1
            self._pool.ticks += 1
        if job.owner.gone and self._process:
            if self._unwanted_since is None:
                self._unwanted_since = now
            self._process.interrupt()
            needed = self._loading or any(not owner.gone for owner in self._epochs)
            if now - self._unwanted_since > (LONG_PATIENCE_S if needed else PATIENCE_S):
                log.warning("Replacing worker %d of the %s, which is stuck.", self._number, self._pool.title)
                raise Abandoned

    def _bury(self, who: str, death: Died) -> None:
        log.warning("%s %s.", who, death)
        counters.add("worker_deaths")
        self._end(str(death))

    def _end(self, fate: str, *, gently: bool = False) -> None:
        process, self._process = self._process, None
        if process:
            self._fate = fate
            self._epochs.clear()
            process.end(gently=gently)
