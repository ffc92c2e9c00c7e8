"""Decides what goes into each chunk of a stream, and sets it going."""

import contextlib
import copy
import functools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from batchwire._shared.columns import Column, Rows
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire._shared.errors import InvalidRequest
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import counters, limits
from batchwire_server.base.hashing import scramble
from batchwire_server.base.rows import RowContext, groups
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.engine.datasets.snapshot import IterableSnapshot, Snapshot
from batchwire_server.engine.sources.in_memory import InMemory
from batchwire_server.engine.streaming.body import Places, body_bytes
from batchwire_server.engine.streaming.chunk_build import COPIES, RowTask
from batchwire_server.engine.streaming.stream import Cost, Stream
from batchwire_server.engine.streaming.window_keeper import WindowKeeper
from batchwire_server.ops import redacting
from batchwire_server.order import Draw, DrawnRows, MixedRows, SpanSteps, Window
from batchwire_server.order.spans import order_of, stepping_of, steps_of

SLACK = 1.5
"""How far a chunk may overshoot its aim before it is cut. Cutting means drawing its rows again."""
FETCHED_ROWS = 32
"""Where ops fetch a file for each row, chunks of so many keep enough requests in flight."""


def produce(stream: Stream, start: pb.Start, grant: Grant) -> None:
    """Runs on the stream's own thread, until the stream ends."""
    stepping_of(start)  # so that a malformed request opens nothing
    snapshot = stream.engine.snapshots.open(start.data, grant, stream.progress, start.digest, start.file_keys)
    if isinstance(snapshot, IterableSnapshot):
        IterableProducer(stream, start, snapshot).run()
    elif isinstance(snapshot, Snapshot):
        with stream.engine.ranks.reading(start, grant, snapshot):
            RowProducer(stream, start, snapshot).run()
    else:
        from batchwire_server.engine.streaming.finishing import finish  # which only a finisher need load

        finish(stream, start, snapshot)


class Producer:
    """Runs on a stream's own thread. For each credit it chooses the next steps, and submits a chunk."""

    def __init__(self, stream: Stream, start: pb.Start) -> None:
        self._stream, self._seed, self._stepping = stream, start.seed, stepping_of(start)
        self._keys, self._many_steps = order_of(start).keys, False

    def _context(self, epoch: int, source: int | np.ndarray, occurrences: np.ndarray) -> RowContext:
        keys = self._keys(self._seed, epoch, source, occurrences)
        stream, stepping = self._stream, self._stepping
        ranks, scratch = (stepping.rank, stepping.world_size), stream.engine.cache.op_scratch
        return RowContext(keys, stream.progress, epoch, *ranks, scratch, many_steps=self._many_steps)

    def _step_cost(self, taken_bytes: int) -> Cost:
        large = taken_bytes > SLACK * self._stream.chunk_bytes
        return Cost(1, taken_bytes, COPIES * taken_bytes if large else 0)


@dataclass(frozen=True)
class Prepared:
    steps: SpanSteps
    windows: Sequence[Window]
    """Those of its first step."""


class RowProducer(Producer):
    """For a dataset that has row numbers, or a mix."""

    def __init__(self, stream: Stream, start: pb.Start, snapshot: Snapshot) -> None:
        super().__init__(stream, start)
        self._snapshot, self._groups = snapshot, ColumnGroups(snapshot.columns)
        self._order = snapshot.order(start.order_version, stream.progress)
        self._datasets, self._group_of, self._firsts = snapshot.groups
        self._keepers = [
            WindowKeeper(self._datasets[group].source, first, stream)
            for group, first in zip(self._group_of.tolist(), self._firsts.tolist(), strict=True)
        ]
        # Users' code runs no further ahead than `prefetch` steps, and its rows' sizes are not known ahead.
        self._one_step_at_a_time = any(
            dataset.waits_for
            or not dataset.pipeline.many_steps
            or (dataset.pipeline.per_step and self._stepping.batches_per_step > 1)
            for dataset in snapshot.datasets
        )
        self._least_rows = FETCHED_ROWS if any(d.pipeline.buckets for d in snapshot.datasets) else 0
        self._padded = len(self._groups.dense) > len(self._groups.fixed)
        self._many_steps = not self._one_step_at_a_time
        self._next: Future[Prepared] | None = None

    def run(self) -> None:
        try:
            while True:
                span = self._stream.next_span(self._release)
                if span.HasField("sample"):
                    self._serve_sample(span)
                    continue
                prepared = self._next.result() if self._next else None
                self._next = None
                steps = (
                    prepared.steps if prepared else steps_of(span, self._order, self._stepping, self._seed)
                )
                self._stream.engine.budget.reserve(self, self._order.table_bytes)
                self._serve(span, steps)
        finally:
            self._stream.engine.budget.release(self)
            self._stream.after_chunks(self._release)

    def _release(self) -> None:
        for keeper in self._keepers:
            keeper.release()

    def _serve(self, span: pb.Span, steps: SpanSteps) -> None:
        stream, step_rows = self._stream, self._order.step_rows(self._stepping)
        at, step_bytes = 0, body_bytes(self._groups, step_rows)
        retry: Cost | None = None  # set where the steps last drawn were too large, or must wait for room
        while at < steps.count:
            awaited = retry.working_bytes if retry else 0
            stream.wait_for_credit(step_bytes + awaited, self._release)
            if retry:
                count = retry.steps
            elif self._one_step_at_a_time:
                count = 1
            else:
                count = min(stream.steps_that_fit(step_rows, self._least_rows), steps.count - at)
            draw = steps.draw(at, count)
            limits.enforce_step_bytes(body_bytes(self._groups, sum(draw.batch_rows)))  # before loading
            tasks = self._load(span.epoch, draw)
            cost = self._cost(draw, tasks, count)
            lacks_room = cost.working_bytes > awaited and not stream.has_room(step_bytes + cost.working_bytes)
            retry = cost if lacks_room or cost.steps < count else None
            if not retry:
                last = at + count == steps.count
                self._submit(pb.Chunk(epoch=span.epoch, step=span.step + at, last=last), draw, tasks, cost)
                at += count
            if span.HasField("walk") and not self._snapshot.mix:  # whose passes run on into the next epoch
                self._prepare_next()

    def _serve_sample(self, span: pb.Span) -> None:
        """The row has the key that it has on opening. A bad one is no error."""
        snapshot, stream, number, row = self._snapshot, self._stream, span.sample.source, span.sample.row
        if not (
            snapshot.unfinished and number < len(snapshot.datasets) and row < snapshot.layouts[number].rows
        ):
            raise InvalidRequest(f"Dataset {number} has no unfinished row {row}.")
        dataset, rows = copy.copy(self._datasets[self._group_of[number]]), np.array([row])
        dataset.fill = True
        stream.wait_for_credit(0, self._release)
        self._keepers[number].hold((), lambda: rows)
        context = RowContext(scramble(0, rows), stream.progress)
        task = self._task(dataset, rows + self._firsts[number], context, slice(0, 1))
        chunk = pb.Chunk(epoch=span.epoch, step=span.step, batch_rows=[1], positions=[0], last=True)
        stream.submit(chunk, self._groups, [task], rows.copy(), None, Cost())

    def _load(self, epoch: int, draw: Draw) -> list[RowTask]:
        """The tasks that make these rows: one for each group of datasets. Returns once the rows are at
        hand."""
        if not isinstance(mixed := draw.by_dataset, MixedRows):
            [drawn], prepared = mixed, self._next
            ready = prepared and prepared.done() and not prepared.exception()
            self._keepers[0].hold(
                drawn.windows, lambda: drawn.rows, prepared.result().windows if prepared and ready else ()
            )
            context = self._context(epoch, 0, drawn.occurrences)
            return [self._task(self._datasets[0], drawn.rows, context, slice(0, len(drawn.rows)))]
        for source, windows in mixed.windows.items():
            self._keepers[source].hold(windows, functools.partial(mixed.rows_of, source))
        rows, tasks = mixed.rows + self._firsts.take(mixed.sources), []
        context = self._context(epoch, mixed.sources, mixed.occurrences)
        for group, places in groups(self._group_of.take(mixed.sources)):
            where = slice(0, len(rows)) if isinstance(places, slice) else places
            tasks.append(
                self._task(
                    self._datasets[group], rows[where], replace(context, keys=context.keys[where]), where
                )
            )
        return tasks

    def _task(self, dataset: OpenDataset, rows: np.ndarray, context: RowContext, places: Places) -> RowTask:
        began, storage_before = time.perf_counter(), counters.storage_seconds()
        buckets = dataset.source.wait(rows, self._stream.progress)
        storage_s = counters.storage_seconds() - storage_before
        self._stream.count_seconds(storage=storage_s, decode=time.perf_counter() - began - storage_s)
        return RowTask(dataset, rows, context, places, buckets)

    def _cost(self, draw: Draw, tasks: Sequence[RowTask], steps: int) -> Cost:
        """How many of these steps make a chunk, going by their rows' real sizes, and what that takes."""
        sizes = [task.dataset.taken_bytes(task.rows) for task in tasks]
        if self._padded:  # Each row may be padded to the largest of its step.
            largest = np.maximum.reduceat(_by_place(sizes, tasks), np.cumsum([0, *draw.batch_rows[:-1]]))
            by_place = (largest if steps > 1 else np.full_like(largest, largest.max())).repeat(
                draw.batch_rows
            )
            sizes = [by_place[task.places] for task in tasks]
        total = sum(
            size * len(task.rows) if isinstance(size, int) else int(size.sum())
            for size, task in zip(sizes, tasks, strict=True)
        )
        if self._one_step_at_a_time:  # Of what users' code or an op makes, only past steps tell.
            total = max(
                total, self._stream.segments.recent_bytes - body_bytes(self._groups, sum(draw.batch_rows))
            )
        most_bytes = SLACK * self._stream.chunk_bytes
        if steps == 1:
            return self._step_cost(total)
        if total <= most_bytes:
            return Cost(steps, total)
        by_place, each = _by_place(sizes, tasks), self._stepping.batches_per_step
        step_ends = by_place.cumsum()[np.cumsum(draw.batch_rows)[each - 1 :: each] - 1]
        return Cost(max(1, int(step_ends.searchsorted(most_bytes, "right"))))

    def _submit(self, chunk: pb.Chunk, draw: Draw, tasks: Sequence[RowTask], cost: Cost) -> None:
        chunk.batch_rows.extend(draw.batch_rows)
        chunk.positions.extend(draw.positions)
        if isinstance(mixed := draw.by_dataset, MixedRows):
            index, source = mixed.rows.copy(), mixed.sources
        else:
            index, source = _only(draw).rows.astype(np.int64), None
        index[draw.fillers] = -1
        self._stream.submit(chunk, self._groups, tasks, index, source, cost)

    def _prepare_next(self) -> None:
        """Work out the next epoch's order on another thread, so that no batch waits for it."""
        if self._next or (span := self._stream.queued_span()) is None:
            return

        def prepare() -> Prepared:
            steps = steps_of(span, self._order, self._stepping, self._seed)
            return Prepared(steps, _only(steps.draw(0, 1)).windows)

        self._next = self._stream.engine.gathering_pool.call(self._stream, prepare)


def _by_place(sizes: Sequence[np.ndarray | int], tasks: Sequence[RowTask]) -> np.ndarray:
    by_place = np.empty(sum(len(task.rows) for task in tasks), np.int64)
    for size, task in zip(sizes, tasks, strict=True):
        by_place[task.places] = size
    return by_place


def _only(draw: Draw) -> DrawnRows:
    assert not isinstance(draw.by_dataset, MixedRows)
    (drawn,) = draw.by_dataset
    return drawn


class IterableProducer(Producer):
    """Its row numbers only count what this rank has been given in the epoch."""

    def __init__(self, stream: Stream, start: pb.Start, snapshot: IterableSnapshot) -> None:
        super().__init__(stream, start)
        self._snapshot = snapshot
        self._dataset: OpenDataset | None = None

    def run(self) -> None:
        while True:
            span = self._stream.next_span()
            if span.step or span.WhichOneof("rows"):
                raise InvalidRequest("An iterable source can only be read from its start, in its own order.")
            context = self._context(span.epoch, np.array([self._stepping.rank, 0]), np.array([-1, -1]))
            with contextlib.closing(self._snapshot.source.epoch(context, self._stepping.step_rows)) as epoch:
                step = 0
                while True:
                    cost = self._step_cost(self._stream.segments.recent_bytes)
                    self._stream.wait_for_credit(cost.working_bytes)
                    began = time.perf_counter()
                    with redacting(self._snapshot.private):
                        taken = epoch.take()
                    self._stream.count_seconds(decode=time.perf_counter() - began)
                    if taken is None or not self._submit(pb.Chunk(epoch=span.epoch, step=step), *taken, cost):
                        break
                    step += 1
            self._stream.submit_empty(pb.Chunk(epoch=span.epoch, step=step, last=True))

    def _submit(self, chunk: pb.Chunk, columns: tuple[Column, ...], rows: Rows, cost: Cost) -> bool:
        stepping, progress = self._stepping, self._stream.progress
        first, count = chunk.step * stepping.step_rows, len(rows[columns[0].name])
        step_source = InMemory(
            columns, rows, np.arange(count), lambda row: f"row {first + row} of the iterable"
        )
        if count < stepping.step_rows and stepping.drop_last:
            return False
        if self._dataset is None:
            self._dataset = self._snapshot.bind(step_source, progress)
            if self._dataset.fill:
                self._dataset.filler(progress)
        dataset = self._dataset.over(step_source)
        numbers = np.minimum(np.arange(stepping.step_rows if stepping.pad_last else count), count - 1)
        index = first + numbers
        context = self._context(chunk.epoch, stepping.rank, index)
        index[count:] = -1
        chunk.batch_rows.extend(stepping.split(len(numbers)))
        chunk.positions.append(0)  # An iterable has no position to go on from.
        chunk.plan.CopyFrom(self._snapshot.plan(dataset))
        task = RowTask(dataset, numbers, context, slice(0, len(numbers)))
        self._stream.submit(chunk, ColumnGroups(dataset.columns), [task], index, None, cost)
        return True
