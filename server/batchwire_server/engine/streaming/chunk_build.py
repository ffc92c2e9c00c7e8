"""The making of one chunk, on one thread or several."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchwire._shared.columns import Kind
from batchwire._shared.stages import Seconds
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.rows import RowContext
from batchwire_server.base.source import Hold
from batchwire_server.base.threads import FairPool
from batchwire_server.base.tracebacks import detached
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.engine.streaming.body import Body, PlacedRows, Places

RAGGED_COPIES = 3  # as bytes, as Arrow, and serialized


@dataclass(frozen=True)
class RowTask:
    """Some rows of one dataset."""

    dataset: OpenDataset
    hold: Hold
    rows: np.ndarray
    context: RowContext
    places: Places

    def split(self, ways: int) -> list["RowTask"]:
        edges = np.unique(np.linspace(0, len(self.rows), ways + 1).astype(int)).tolist() if ways > 1 else []
        cuts = list(map(slice, edges, edges[1:]))
        return [
            replace(
                self,
                rows=self.rows[cut],
                context=replace(self.context, keys=self.context.keys[cut]),
                places=cut if isinstance(self.places, slice) else self.places[cut],
            )
            for cut in cuts
        ] or [self]


class ChunkBuild:
    """One chunk in the making. The stream's thread starts it, and each of its tasks runs on a pool thread.

    The thread that ends last finishes the body and calls `done`. By then the chunk is whole, or has `error`.
    """

    def __init__(self, chunk: pb.Chunk, body: Body, index: np.ndarray, source: np.ndarray | None) -> None:
        self.chunk, self.body, self._index, self._source = chunk, body, index, source
        self.error: Exception | None = None
        self.finished = False
        self.taken_bytes = 0
        """What its rows take before they reach the body, which ops may make far smaller."""
        self.seconds = Seconds()
        self._shares: list[PlacedRows] = []
        self._lock = threading.Lock()

    @property
    def fillers(self) -> int:
        return int(np.count_nonzero(self._index < 0))

    def start(
        self,
        tasks: Sequence[RowTask],
        done: Callable[[], None],
        *,
        owner: object,
        cores: FairPool,
        waiting: FairPool,
    ) -> None:
        self._left, self._done = len(tasks), done
        for task in tasks:
            run = functools.partial(self._run, task)
            if waits_for := task.dataset.waits | task.hold.waits:
                waiting.submit(owner, run, waits_for=waits_for)
            else:
                cores.submit(owner, run)

    def _run(self, task: RowTask) -> None:
        self._attempt(lambda: self._make(task))
        with self._lock:
            self._left -= 1
            if self._left:
                return
        self._attempt(lambda: self._finish(task.context))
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
        made = dataset.make(task.hold, task.rows, task.context, self.body.destinations(task.places))
        shares: list[PlacedRows] = [(task.places, dataset.columns, made.rows or {})]
        if made.bad:
            places = np.arange(len(self._index))[task.places]
            shares = [(np.delete(places, made.bad), dataset.columns, made.rows)] if made.rows else []
            filler = dataset.filler(progress)
            shares += [(np.array([place]), dataset.columns, filler) for place in places[made.bad]]
        with self._lock:
            self._shares += shares
            self.seconds.add(made.seconds)
            if made.bad:
                self.chunk.bad_rows += int((self._index[places[made.bad]] >= 0).sum())
                self._index[places[made.bad]] = -1
        progress.advance()

    def _finish(self, context: RowContext) -> None:
        ragged = (rows[c.name] for _, columns, rows in self._shares for c in columns if c.kind is Kind.RAGGED)
        nbytes = sum(cell.nbytes for cells in ragged for cell in cells if cell is not None)
        with context.scratch(RAGGED_COPIES * nbytes):
            began = time.perf_counter()
            self.body.finish(self._shares, self._index, self._source, self.chunk)
            self._shares = []
        self.seconds.add({"decode": time.perf_counter() - began})
