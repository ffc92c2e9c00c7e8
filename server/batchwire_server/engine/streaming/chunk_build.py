"""The making of one chunk, on one thread or several."""

import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchwire._shared.columns import Kind
from batchwire._shared.stages import Seconds
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.limits import MIB
from batchwire_server.base.rows import RowContext, WholeBatch
from batchwire_server.base.threads import FairPool
from batchwire_server.base.tracebacks import detached
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.engine.streaming.bad_rows import BadRow, describe_bad_rows
from batchwire_server.engine.streaming.body import Body, PlacedRows, Places

COPIES = 3
"""Rows of no fixed size are gathered, laid out for sending, and sent."""
SCATTERED_BYTES = 2 * MIB
"""Rows that must be copied again to reach their places are made this many at a time, so that the copy finds
them in the CPU's cache, and the allocator reuses their pages."""


@dataclass(frozen=True)
class RowTask:
    """Some rows of one dataset."""

    dataset: OpenDataset
    rows: np.ndarray
    context: RowContext
    places: Places
    buckets: frozenset[object] = frozenset()
    """Those that its rows have yet to be fetched from."""

    @property
    def waits_for(self) -> frozenset[object]:
        return self.dataset.waits_for | self.dataset.pipeline.buckets | self.buckets

    def split(self, ways: int) -> list["RowTask"]:
        if (ways := min(ways, len(self.rows))) <= 1:
            return [self]
        # Long tasks start on whole lines of the CPU's cache, which the kernel can write more quickly.
        unit = 64 if len(self.rows) >= 1024 * ways else 1
        edges = [*(len(self.rows) * way // ways // unit * unit for way in range(ways)), len(self.rows)]
        return [self._cut(*pair) for pair in itertools.pairwise(edges)]

    def by_batch(self, batch_rows: Sequence[int]) -> list["RowTask"]:
        """A task for each batch of the chunk in which it has rows."""
        edges = np.cumsum([0, *batch_rows])
        if not isinstance(self.places, slice):
            edges = np.unique(self.places.searchsorted(edges))
        tasks = []
        for task in itertools.starmap(self._cut, itertools.pairwise(edges.tolist())):
            batch = WholeBatch(int(task.context.keys[0]), len(task.rows), np.arange(len(task.rows)))
            tasks.append(replace(task, context=replace(task.context, batch=batch)))
        return tasks

    def _cut(self, start: int, stop: int) -> "RowTask":
        cut = slice(start, stop)
        return replace(
            self,
            rows=self.rows[cut],
            context=replace(self.context, keys=self.context.keys[cut]),
            places=cut if isinstance(self.places, slice) else self.places[cut],
        )


class ChunkBuild:
    """One chunk in the making. The stream's thread starts it, and pool threads run its tasks.

    The thread that ends last finishes the body and calls `done`. By then the chunk is whole, or has `error`.
    """

    def __init__(self, chunk: pb.Chunk, body: Body, index: np.ndarray, source: np.ndarray | None) -> None:
        self.chunk, self.body, self._index, self._source = chunk, body, index, source
        self.error: Exception | None = None
        self.finished = False
        self.taken_bytes = 0
        """What its rows take before they reach the body, which ops may make far smaller."""
        self.task_count = 0
        self.seconds = Seconds()
        self._shares: list[PlacedRows] = []
        self._bad: list[BadRow] = []
        self._lock = threading.Lock()

    @property
    def fillers(self) -> int:
        return int(np.count_nonzero(self._index < 0))

    def start(
        self,
        tasks: Sequence[RowTask],
        done: Callable[[], None],
        *,
        ways: int,
        owner: object,
        gathering_pool: FairPool,
        waiting_pool: FairPool,
    ) -> None:
        """Tasks that need a core share `ways` threads. Those that wait get one each."""
        self.task_count, rows = len(tasks), len(self._index)
        slow = [
            share
            for task in tasks
            if task.waits_for
            for share in (
                task.by_batch(self.chunk.batch_rows) if task.dataset.pipeline.batched else task.split(ways)
            )
        ]
        quick = deque(
            share
            for task in sorted(tasks, key=lambda task: -len(task.rows))
            if not task.waits_for
            for share in task.split(self._ways(task, -(-ways * len(task.rows) // rows)))
        )
        threads = min(max(ways, 1), len(quick))
        self._left, self._done, context = len(slow) + threads, done, tasks[0].context
        for task in slow:
            waiting_pool.submit(
                owner, functools.partial(self._run, deque([task]), context), waits_for=task.waits_for
            )
        for _ in range(threads):
            gathering_pool.submit(owner, functools.partial(self._run, quick, context))

    def _ways(self, task: RowTask, ways: int) -> int:
        if isinstance(task.places, slice):
            return ways
        return max(ways, -(-len(task.rows) * self.body.stride // SCATTERED_BYTES))

    def _run(self, tasks: deque[RowTask], context: RowContext) -> None:
        while True:
            try:
                task = tasks.popleft()
            except IndexError:
                break
            self._attempt(functools.partial(self._make, task))
        with self._lock:
            self._left -= 1
            if self._left:
                return
        self._attempt(lambda: self._finish(context))
        self._shares, self.finished = [], True
        self._done()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            if self.error is None:
                work()
        except Exception as error:
            detached(error)  # even one that is not kept here, since its block may keep it
            self.error = self.error or error

    def _make(self, task: RowTask) -> None:
        progress, dataset = task.context.progress, task.dataset
        progress.check()
        out = self.body.destinations(task.places)
        made = dataset.take_and_transform(task.rows, task.context, out)
        shares: list[PlacedRows] = [(task.places, dataset.columns, made.rows or {})]
        if made.bad:
            places = np.arange(len(self._index))[task.places]
            bad = list(made.bad)
            shares = [(np.delete(places, bad), dataset.columns, made.rows)] if made.rows else []
            shares += [
                (np.array([place]), dataset.columns, dataset.filler(progress)) for place in places[bad]
            ]
        began = time.perf_counter()
        shares = [(at, columns, self.body.place(at, rows, out)) for at, columns, rows in shares]
        made.seconds.add({"decode": time.perf_counter() - began})
        with self._lock:
            self._shares += shares
            self.seconds.add(made.seconds)
            for among, fault in made.bad.items():
                if (row := int(self._index[places[among]])) >= 0:  # and not a filler already
                    self._bad.append(BadRow(int(places[among]), row, fault, dataset.spec.max_bad))
                    self._index[places[among]] = -1
        progress.advance()

    def _finish(self, context: RowContext) -> None:
        if self._bad:
            describe_bad_rows(self.chunk, self._bad, self._source)
        ragged = (
            rows[c.name]
            for _, columns, rows in self._shares
            for c in columns
            if rows and c.kind is Kind.RAGGED
        )
        nbytes = sum(cell.nbytes for cells in ragged for cell in cells if cell is not None)
        with context.scratch(COPIES * nbytes):
            began = time.perf_counter()
            self.body.finish(self._shares, self._index, self._source, self.chunk)
            self._shares = []
        self.seconds.add({"decode": time.perf_counter() - began})
