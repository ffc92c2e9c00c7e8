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
from batchwire_server.base import limits
from batchwire_server.base.hashing import scramble
from batchwire_server.base.layout import Layout
from batchwire_server.base.rows import Destinations, RowContext, take_rows
from batchwire_server.base.source import Hold, RowSource
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.engine.datasets.snapshot import IterableSnapshot, Snapshot
from batchwire_server.engine.streaming.body import body_bytes
from batchwire_server.engine.streaming.chunk_build import COPIES, RowTask
from batchwire_server.engine.streaming.joins import Joins
from batchwire_server.engine.streaming.spans import batching_of, steps_of
from batchwire_server.engine.streaming.stream import Cost, Stream
from batchwire_server.engine.streaming.unfinished import is_unfinished
from batchwire_server.engine.streaming.window_keeper import WindowKeeper
from batchwire_server.order import ORDERS, Draw, DrawnRows, MixedRows, SpanSteps, Window

SLACK = 1.5
"""How far a chunk may overshoot its aim before it is cut. Cutting means drawing its rows again."""


def produce(stream: Stream, start: pb.Start, grant: Grant) -> None:
    """Runs on the stream's own thread, until the stream ends."""
    batching_of(start)
    snapshot = stream.engine.snapshots.open(start.data, grant, stream.progress, start.digest, start.file_keys)
    if isinstance(snapshot, IterableSnapshot):
        IterableProducer(stream, start, snapshot).run()
    else:
        with stream.engine.ranks.reading(start, grant, snapshot):
            (MixProducer if snapshot.mix else RowProducer)(stream, start, snapshot).run()


class Producer:
    """Runs on a stream's own thread. For each credit it chooses the next steps, and submits a chunk."""

    def __init__(self, stream: Stream, start: pb.Start) -> None:
        self._stream, self._seed, self._batching = stream, start.seed, batching_of(start)
        self._keys = ORDERS[start.order_version].keys

    def _context(self, epoch: int, source: int | np.ndarray, occurrences: np.ndarray) -> RowContext:
        keys = self._keys(self._seed, epoch, source, occurrences)
        stream, batching = self._stream, self._batching
        return RowContext(
            keys, stream.progress, epoch, batching.rank, batching.world_size, stream.engine.cache.op_scratch
        )

    def _step_cost(self, taken_bytes: int) -> Cost:
        large = taken_bytes > SLACK * self._stream.chunk_bytes
        return Cost(1, taken_bytes, COPIES * taken_bytes if large else 0)


@dataclass(frozen=True)
class Prepared:
    steps: SpanSteps
    windows: Sequence[Window]
    """Those of its first step."""


class RowProducer(Producer):
    """For a dataset that has row numbers."""

    def __init__(self, stream: Stream, start: pb.Start, snapshot: Snapshot) -> None:
        super().__init__(stream, start)
        self._snapshot, self._groups = snapshot, ColumnGroups(snapshot.columns)
        self._order = snapshot.order(start.order_version)
        self._keepers = [
            WindowKeeper(dataset.source, stream.engine.gathering_pool, stream)
            for dataset in snapshot.datasets
        ]
        # Users' code runs no further ahead than `prefetch` steps, and its rows' sizes are not known ahead.
        self._one_step_at_a_time = any(
            dataset.waits_for or dataset.pipeline.per_step for dataset in snapshot.datasets
        )
        self._padded = len(self._groups.dense) > len(self._groups.fixed)
        self._unfinished = any(map(is_unfinished, snapshot.datasets))
        if self._unfinished and not all(map(is_unfinished, snapshot.datasets)):
            raise InvalidRequest("FinishOnTrainer must be the last op of every dataset, or of none.")
        self._next: Future[Prepared] | None = None

    def run(self) -> None:
        try:
            while True:
                span = self._stream.next_span(self._release)
                if self._unfinished and not span.WhichOneof("rows"):
                    self._serve_first_row(span)
                    continue
                prepared = self._next.result() if self._next else None
                self._next = None
                steps = (
                    prepared.steps if prepared else steps_of(span, self._order, self._batching, self._seed)
                )
                self._stream.engine.budget.reserve(self, self._order.table_bytes)
                self._serve(span, steps)
        finally:
            self._stream.engine.budget.release(self)
            self._release()

    def _release(self) -> None:
        for keeper in self._keepers:
            keeper.release()

    def _serve(self, span: pb.Span, steps: SpanSteps) -> None:
        stream, step_rows = self._stream, self._batching.step_rows
        at, step_bytes = span.skip, body_bytes(self._groups, step_rows)
        retry: Cost | None = None  # set where the steps last drawn were too large, or must wait for room
        while at < steps.count:
            awaited = retry.working_bytes if retry else 0
            stream.wait_for_credit(step_bytes + awaited, self._release)
            if retry:
                count = retry.steps
            elif self._one_step_at_a_time:
                count = 1
            else:
                count = min(stream.steps_that_fit(step_rows), steps.count - at)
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
            del tasks  # or their blocks could not give way during the next wait
            if span.HasField("walk") and not self._snapshot.mix:  # whose passes run on into the next epoch
                self._prepare_next()

    def _serve_first_row(self, span: pb.Span) -> None:
        """See `first_row_span`. The row has the key that it has on opening. A bad one is no error."""
        datasets, stream = self._snapshot.datasets, self._stream
        if span.epoch >= len(datasets) or span.step >= datasets[span.epoch].source.layout.rows:
            raise InvalidRequest(f"Dataset {span.epoch} has no row {span.step}.")
        dataset, row = copy.copy(datasets[span.epoch]), np.array([span.step])
        dataset.fill = True
        stream.wait_for_credit(0, self._release)
        hold = self._keepers[span.epoch].hold((), lambda: row)
        self._wait([(dataset, hold, row)])
        task = RowTask(dataset, hold, row, RowContext(scramble(0, row), stream.progress), slice(0, 1))
        chunk = pb.Chunk(epoch=span.epoch, step=span.step, batch_rows=[1], last=True)
        stream.submit(chunk, self._groups, [task], row.copy(), None, Cost())

    def _load(self, epoch: int, draw: Draw) -> list[RowTask]:
        """The tasks that make these rows. Returns once those are within reach."""
        drawn, dataset = _only(draw), self._snapshot.datasets[0]
        next_epoch: Sequence[Window] = ()
        if self._next and self._next.done() and not self._next.exception():
            next_epoch = self._next.result().windows
        hold = self._keepers[0].hold(drawn.windows, lambda: drawn.rows, next_epoch)
        context = self._context(epoch, 0, drawn.occurrences)
        self._wait([(dataset, hold, drawn.rows)])
        return [RowTask(dataset, hold, drawn.rows, context, slice(0, len(drawn.rows)))]

    def _wait(self, wanted: Sequence[tuple[OpenDataset, Hold, np.ndarray]]) -> None:
        storage_s = decode_s = 0.0
        for dataset, hold, rows in wanted:
            began = time.perf_counter()
            hold.wait(rows, self._stream.progress)
            waited, share = time.perf_counter() - began, dataset.source.storage_share
            storage_s, decode_s = storage_s + waited * share, decode_s + waited * (1 - share)
        self._stream.count_seconds(storage=storage_s, decode=decode_s)

    def _cost(self, draw: Draw, tasks: Sequence[RowTask], steps: int) -> Cost:
        """How many of these steps make a chunk, going by their rows' real sizes, and what that takes."""
        sizes = [task.hold.sizes(task.rows) + task.dataset.staged_bytes for task in tasks]
        total = sum(
            size * len(task.rows) if isinstance(size, int) else int(size.sum())
            for size, task in zip(sizes, tasks, strict=True)
        )
        if self._one_step_at_a_time:
            # Rows may all be padded to the largest. Of what users' code or an op makes, only past steps tell.
            rows = sum(draw.batch_rows)
            padded = rows * max(int(np.max(size)) for size in sizes) if self._padded else 0
            total = max(total, padded, self._stream.segments.recent_bytes - body_bytes(self._groups, rows))
        most_bytes = SLACK * self._stream.chunk_bytes
        if steps == 1:
            return self._step_cost(total)
        if total <= most_bytes:
            return Cost(steps, total)
        by_place, each = np.empty(sum(draw.batch_rows), np.int64), self._batching.batches_per_step
        for size, task in zip(sizes, tasks, strict=True):
            by_place[task.places] = size
        step_ends = by_place.cumsum()[np.cumsum(draw.batch_rows)[each - 1 :: each] - 1]
        return Cost(max(1, int(step_ends.searchsorted(most_bytes, "right"))))

    def _submit(self, chunk: pb.Chunk, draw: Draw, tasks: Sequence[RowTask], cost: Cost) -> None:
        chunk.batch_rows.extend(draw.batch_rows)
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
            steps = steps_of(span, self._order, self._batching, self._seed)
            return Prepared(steps, _only(steps.draw(span.skip, 1)).windows)

        self._next = self._stream.engine.gathering_pool.call(self._stream, prepare)


def _only(draw: Draw) -> DrawnRows:
    assert not isinstance(draw.by_dataset, MixedRows)
    (drawn,) = draw.by_dataset
    return drawn


class MixProducer(RowProducer):
    """For a mix. The datasets of a join share one task, and each of the others has its own."""

    def __init__(self, stream: Stream, start: pb.Start, snapshot: Snapshot) -> None:
        super().__init__(stream, start, snapshot)
        self._joins = Joins(snapshot.families)

    def _release(self) -> None:
        self._joins.clear()
        super()._release()

    def _load(self, epoch: int, draw: Draw) -> list[RowTask]:
        mixed, datasets = draw.by_dataset, self._snapshot.datasets
        assert isinstance(mixed, MixedRows)

        def rows_of(source: int) -> np.ndarray:
            return mixed.rows[mixed.places(source)]

        holds = {
            source: self._keepers[source].hold(windows, functools.partial(rows_of, source))
            for source, windows in mixed.windows.items()
        }
        if apart := self._joins.apart(holds):
            self._wait([(datasets[source], holds[source], rows_of(source)) for source in apart])
            bytes_each = len(mixed.rows) * self._groups.stride / len(holds)
            self._joins.offer({source: holds[source] for source in apart}, bytes_each)
            apart = self._joins.apart({source: holds[source] for source in apart})
        context = self._context(epoch, mixed.sources, mixed.occurrences)

        def task(dataset: OpenDataset, hold: Hold, rows: np.ndarray, places: np.ndarray) -> RowTask:
            if len(places) == len(rows):
                return RowTask(dataset, hold, rows, context, slice(0, len(rows)))
            return RowTask(dataset, hold, rows[places], replace(context, keys=context.keys[places]), places)

        tasks = [task(datasets[source], holds[source], mixed.rows, mixed.places(source)) for source in apart]
        if joins := self._joins.made():
            rows = mixed.rows + self._snapshot.families.firsts.take(mixed.sources)
            for join in joins:
                if join.hold and len(places := np.flatnonzero(join.covers.take(mixed.sources))):
                    tasks.append(task(join.family, join.hold, rows, places))
        return tasks


class IterableProducer(Producer):
    """Its row numbers only count what this rank has been given in the epoch."""

    def __init__(self, stream: Stream, start: pb.Start, snapshot: IterableSnapshot) -> None:
        super().__init__(stream, start)
        self._snapshot = snapshot
        self._dataset: OpenDataset | None = None

    def run(self) -> None:
        while True:
            span = self._stream.next_span()
            if span.skip or span.WhichOneof("rows"):
                raise InvalidRequest("An iterable source can only be read from its start, in its own order.")
            context = self._context(span.epoch, np.array([self._batching.rank, 0]), np.array([-1, -1]))
            with contextlib.closing(self._snapshot.source.epoch(context, self._batching.step_rows)) as epoch:
                step = 0
                while True:
                    cost = self._step_cost(self._stream.segments.recent_bytes)
                    self._stream.wait_for_credit(cost.working_bytes)
                    began = time.perf_counter()
                    taken = epoch.take()
                    self._stream.count_seconds(decode=time.perf_counter() - began)
                    if taken is None or not self._submit(pb.Chunk(epoch=span.epoch, step=step), *taken, cost):
                        break
                    step += 1
            self._stream.submit_empty(pb.Chunk(epoch=span.epoch, step=step, last=True))

    def _submit(self, chunk: pb.Chunk, columns: tuple[Column, ...], rows: Rows, cost: Cost) -> bool:
        batching, progress = self._batching, self._stream.progress
        step_source = IterableStep(columns, rows, first=chunk.step * batching.step_rows)
        count = step_source.layout.rows
        if count < batching.step_rows and batching.drop_last:
            return False
        if self._dataset is None:
            self._dataset = self._snapshot.bind(step_source, progress)
            if self._dataset.fill:
                self._dataset.filler(progress)
        dataset = self._dataset.over(step_source)
        numbers = np.minimum(np.arange(batching.step_rows if batching.pad_last else count), count - 1)
        index = step_source.first + numbers
        context = self._context(chunk.epoch, batching.rank, index)
        index[count:] = -1
        chunk.batch_rows.extend(batching.split(len(numbers)))
        chunk.plan.CopyFrom(self._snapshot.plan(None, dataset.columns))
        task = RowTask(dataset, step_source, numbers, context, slice(0, len(numbers)))
        self._stream.submit(chunk, ColumnGroups(dataset.columns), [task], index, None, cost)
        return True


class IterableStep(RowSource, Hold):
    """One step's rows from an iterable, as a source for its ops."""

    def __init__(self, columns: tuple[Column, ...], rows: Rows, *, first: int) -> None:
        self.columns, self._rows, self.first = columns, rows, first
        self.layout = Layout(np.array([len(rows[columns[0].name])]), row_bytes=1)

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Hold:
        return self

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        if np.array_equal(rows, np.arange(self.layout.rows)):
            return dict(self._rows)
        return take_rows(self._rows, rows)

    def locate(self, row: int) -> str:
        return f"row {self.first + row} of the iterable"
