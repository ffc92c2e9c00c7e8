"""One Read: takes the client's spans and credits, and delivers chunks in order."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchwire._shared.columns.chunks import ColumnGroups
from batchwire._shared.stages import Seconds
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import counters, limits
from batchwire_server.base.progress import Cancelled, Progress
from batchwire_server.base.tracebacks import detached
from batchwire_server.engine.engine import Engine
from batchwire_server.engine.streaming.body import Body, body_bytes
from batchwire_server.engine.streaming.chunk_build import ChunkBuild, RowTask
from batchwire_server.engine.streaming.segments import Segment, Segments
from batchwire_server.engine.streaming.unfinished import UnfinishedBody

MAX_SPANS = 4096
MAX_CHUNK_STEPS = 256
CHUNK_S = 0.02
"""Steps that take longer than this are split between threads, and quicker ones are joined."""
TASK_S = 0.002
"""A chunk may take this much longer for each further task, whose overhead more steps would spread."""
PATIENT_WAITS, GROWTH_BYTES, SOON_S = 16, 4 * limits.MIB, 0.004
"""After so many waits, each further one enlarges a client's chunks. Coming back soon counts as a little
of a wait: that client is keeping up, and would be stalled by the page faults of sudden growth."""


@dataclass(frozen=True)
class Outgoing:
    chunk: pb.Chunk
    segment: Segment | None
    """None for the empty chunk that ends an iterable's epoch."""


@dataclass(frozen=True)
class Cost:
    """The memory of a chunk, besides the fixed columns of its body."""

    steps: int = 1
    taken_bytes: int = 0
    working_bytes: int = 0
    """What the budget is charged while it is made. Only a step too large for a chunk is charged anything:
    the rest are small, and few are made at once."""


class ChunkFigures(NamedTuple):
    """What a chunk took, from which the next one's size is guessed."""

    rows: int
    nbytes: int
    seconds: float
    tasks: int


Delivery = Outgoing | Exception | None
"""None: the client asked for no more, and has had it all."""


class Stream:
    """The server's side of one Read: the spans and credits received, and the chunks under way.

    The call that opened it owns it, and passes on the client's requests from the event loop. A producer (see
    `producers`) draws on it from a thread of its own. Pool threads finish chunks in any order, and `deliver`
    gets them in the order submitted.
    """

    def __init__(self, engine: Engine, *, shared_memory: bool, deliver: Callable[[Delivery], None]) -> None:
        engine.admit()
        self.engine, self.progress, self._deliver = engine, Progress(), deliver
        self.segments = Segments(engine.cache, shared=shared_memory)
        self._spans: deque[pb.Span] = deque()
        self._credits = self.most_credits = 0
        self._waits = self._credited_at = 0.0
        self._patience_s = 0.0  # how long a wait for this client may be, and be nothing unusual
        self._input_ended = False
        self._queue: deque[ChunkBuild | Delivery | Callable[[], None]] = deque()
        self.client_wait_s = 0.0
        """All that the trainer has reported."""
        self._seconds = Seconds()
        self._last: ChunkFigures | None = None
        self._changed = threading.Condition()

    def start(self, produce: Callable[[], None]) -> None:
        threading.Thread(target=self._run, args=(produce,), name="stream", daemon=True).start()

    def update(self, request: pb.ReadRequest) -> None:
        for number in request.released:
            self.segments.release(number)
        for number in request.retired:
            self.segments.retire(number)
        if 0 < (wait_s := request.wait_s + request.finishing_wait_s) < float("inf"):
            counters.add("client_wait_seconds", wait_s)
            self.client_wait_s += wait_s
        if request.credits:
            before, self._credited_at = self._credited_at, time.monotonic()
            if request.wait_s > 0:
                self._waits += 1
            elif self._credited_at - before < SOON_S:
                self._waits += 1 / 8
        with self._changed:
            limits.enforce(
                len(self._spans) + len(request.spans), MAX_SPANS, "Queued spans", "Lower prefetch."
            )
            self._spans += request.spans
            self._credits += request.credits
            self.most_credits = max(self.most_credits, self._credits)
            self._changed.notify()

    def end_input(self) -> None:
        with self._changed:
            self._input_ended = True
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            if not self.progress.cancelled:
                self.engine.dismiss()
            self.progress.cancelled = True
            actions = [item for item in self._queue if callable(item)]
            self._queue.clear()
            for action in actions:
                action()
            self._changed.notify()
        self.segments.close()
        self.engine.waiting_pool.withdraw(self)

    @property
    def building(self) -> bool:
        """Whether a chunk is being made. If not, it is opening, or waiting for blocks or for the client."""
        return bool(self._queue)

    def count_seconds(self, **stages: float) -> None:
        with self._changed:
            self._seconds.add(stages)
        for stage, seconds in stages.items():
            counters.add(f"{stage}_seconds", seconds)

    # The rest is for the producer.

    def next_span(self, release: Callable[[], None] = lambda: None) -> pb.Span:
        """If the client stays idle and another stream needs the room, that one's thread calls `release`."""
        with self._changed:
            self._wait_for(lambda: bool(self._spans), release)
            return self._spans.popleft()

    def after_chunks(self, action: Callable[[], None]) -> None:
        """Have some thread call `action`, once the chunks that are under way have been made or dropped."""
        with self._changed:
            if self._queue:
                self._queue.append(action)
            else:
                action()

    def queued_span(self) -> pb.Span | None:
        with self._changed:
            return self._spans[0] if self._spans else None

    def wait_for_credit(self, nbytes: int, release: Callable[[], None] = lambda: None) -> None:
        """Wait until the client wants a chunk. Short of `nbytes`, wait until it has nothing else to read."""
        with self._changed:
            self._wait_for(lambda: self._credits > 0, release)
            self._idle_until(lambda: self.progress.cancelled or self.has_room(nbytes), release)
            self.progress.check()

    def has_room(self, nbytes: int) -> bool:
        """Whether a chunk that takes this much may be made now. One that the client waits for always may."""
        starved = (self._credits == self.most_credits or self._input_ended) and not self.segments.unsent
        return starved or self.segments.affordable(nbytes, self)

    @property
    def chunk_bytes(self) -> int:
        """The size that chunks of several steps aim for."""
        budget, growth = self.engine.budget, max(0, self._waits - PATIENT_WAITS) * GROWTH_BYTES
        return min(
            budget.chunk_bytes + int(growth), budget.largest_chunk(self.engine.streams, self.most_credits)
        )

    def steps_that_fit(self, step_rows: int, least_rows: int = 0) -> int:
        """A first guess at the steps for the next chunk, going by the last. It changes no batch.

        `least_rows` are worth making together however long they take, since they wait side by side.
        """
        if self._last is None:
            return 1
        rows, nbytes, seconds, tasks = self._last
        most_s = CHUNK_S + TASK_S * (tasks - 1)
        fit = rows * min(4, self.chunk_bytes / nbytes, max(most_s / max(seconds, 1e-6), least_rows / rows))
        return max(1, min(int(fit) // step_rows, MAX_CHUNK_STEPS))

    def submit(
        self,
        chunk: pb.Chunk,
        groups: ColumnGroups,
        tasks: Sequence[RowTask],
        index: np.ndarray,
        source: np.ndarray | None,
        cost: Cost,
    ) -> None:
        """Spends the credit that was waited for."""
        limits.enforce_step_bytes(body_bytes(groups, len(index)))
        # With nothing to go by, a mix's tasks are each taken to be worth a thread.
        ways = int(self._last.seconds * len(index) / self._last.rows / CHUNK_S) if self._last else len(tasks)
        ways = min(self.engine.gathering_pool.threads, ways)
        segment = self.segments.acquire(body_bytes(groups, len(index)), cost.working_bytes)
        if tasks[0].dataset.unfinished:
            body: Body = UnfinishedBody(tasks, len(index), self.segments, segment)
        else:
            body = Body(groups, len(index), self.segments, segment)
        build = ChunkBuild(chunk, body, index, source)
        build.taken_bytes = cost.taken_bytes
        self._enqueue(build)
        engine = self.engine
        build.start(
            tasks,
            self._flush,
            ways=ways,
            owner=self,
            gathering_pool=engine.gathering_pool,
            waiting_pool=engine.waiting_pool,
        )

    def submit_empty(self, chunk: pb.Chunk) -> None:
        self._enqueue(Outgoing(chunk, None))

    def _run(self, produce: Callable[[], None]) -> None:
        try:
            produce()
        except Cancelled:
            self._enqueue(None)
        except Exception as error:
            self._enqueue(detached(error))

    def _wait_for(self, ready: Callable[[], bool], release: Callable[[], None]) -> None:
        self._idle_until(lambda: self.progress.cancelled or self._input_ended or ready(), release)
        if self.progress.cancelled or not ready():
            raise Cancelled

    def _idle_until(self, ready: Callable[[], bool], release: Callable[[], None]) -> None:
        if ready():
            return

        def give_way() -> bool:
            if self._queue:  # chunks are still being made from its blocks
                return False
            release()
            self.segments.trim()
            return True

        began = time.monotonic()
        with self.engine.cache.idle_streams.waiting(self, give_way, patience_s=self._patience_s):
            self._changed.wait_for(ready)
        # A slow trainer is not an idle one, and would have to load its window again for every chunk.
        self._patience_s = max(self._patience_s, 2 * (time.monotonic() - began))

    def _enqueue(self, item: ChunkBuild | Delivery) -> None:
        with self._changed:
            if isinstance(item, ChunkBuild | Outgoing):
                self._credits -= 1
                self._patience_s /= 2
            if not self.progress.cancelled:
                self._queue.append(item)
        self._flush()

    def _flush(self) -> None:
        with self._changed:
            while self._queue and not (
                isinstance(self._queue[0], ChunkBuild) and not self._queue[0].finished
            ):
                item = self._queue.popleft()
                if callable(item):
                    item()
                else:
                    self._deliver(self._outcome(item) if isinstance(item, ChunkBuild) else item)

    def _outcome(self, build: ChunkBuild) -> Delivery:
        if build.error:
            return build.error
        rows = sum(build.chunk.batch_rows)
        nbytes = max(build.chunk.body_bytes, build.taken_bytes)
        self._last = ChunkFigures(rows, nbytes, sum(build.seconds.values()), build.task_count)
        self.count_seconds(**build.seconds)
        build.chunk.stage_s.update(self._seconds)
        counters.add("rows", rows)
        counters.add("bytes", build.chunk.body_bytes)
        counters.add("fillers", build.fillers)
        self.segments.lend(build.body.segment, build.chunk.body_bytes)
        return Outgoing(build.chunk, build.body.segment)
