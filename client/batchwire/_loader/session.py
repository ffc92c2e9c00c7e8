"""A loader's dealings with its server, within one process: the plan, the feed and the epochs on it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from batchwire._loader.code.finisher import Finisher, FirstRow
from batchwire._loader.code.finishing_feed import FinishingFeed, first_rows
from batchwire._loader.code.naming import cut_off_code, describe_data
from batchwire._loader.options import Options
from batchwire._loader.outputs import Output, output_for
from batchwire._loader.peers.comparing import Peers
from batchwire._loader.peers.store import group_store
from batchwire._loader.sampler import SamplerBatches, rank_of
from batchwire._loader.saving.state import NO_STATE, StateBasis, basis_of
from batchwire._loader.schedule import IterableSchedule, SamplerSchedule, Schedule, WalkSchedule
from batchwire._loader.stats import Stats
from batchwire._loader.unpack import Step, Unpacker
from batchwire._shared.data.dataset import DEFAULT_WORKERS, datasets_of, source_names
from batchwire._shared.position import Position, short_hash
from batchwire._shared.progress_bar import ProgressBar
from batchwire._shared.ranks import framework_ranks, launch_id
from batchwire._shared.stages import Seconds
from batchwire._shared.wire import open_request, start_message
from batchwire._transport.calls import OpenCall
from batchwire._transport.embedded import Embedded
from batchwire._transport.feed import Feed
from batchwire._transport.replicas import Endpoints, Replicas
from batchwire.ops import Map
from batchwire.v1 import batchwire_pb2 as pb


class Run:
    """The rest of one epoch, on a feed."""

    def __init__(self, session: Session, feed: Feed[Step], position: Position) -> None:
        self.origin, self._feed, self._stats = position, feed, session.stats
        self._schedule, self._depth = session.schedule, session.prefetch + 1
        self._spans = session.schedule.spans(position)
        self._ready: deque[Step] = deque()
        self._open_spans = self.taken = 0
        self._top_up()

    @property
    def finished(self) -> bool:
        return not (self._ready or self._open_spans)

    @property
    def position(self) -> Position:
        position = self._schedule.after(self.origin, self.taken)
        return dataclasses.replace(position, finished=True) if self.taken and self.finished else position

    def peek(self) -> Step | None:
        """The next step, or None at the epoch's end. It is not consumed until `advance`."""
        while not self._ready:
            if not self._open_spans:
                return None
            delivered, wait_s = self._feed.take()
            self._stats.wait_s += wait_s
            self._stats.bad_rows += delivered.bad_rows
            self._ready += delivered.steps
            if delivered.last:
                self._open_spans -= 1
                self._top_up()
        return self._ready[0]

    def advance(self) -> None:
        self._ready.popleft()
        self.taken += 1

    def _top_up(self) -> None:
        while self._open_spans < self._depth and (span := next(self._spans, None)) is not None:
            self._feed.submit(span)
            self._open_spans += 1


class Session:
    """One loader's plan, schedule and feed, for one rank in one process. The trainer's thread uses it.

    The loader's `Tracker` owns it. It holds no reference back, since the tracker's collection is what closes
    it.
    """

    def __init__(self, options: Options, stats: Stats, *, rank: int, world_size: int, cwd: str) -> None:
        self.options, self.stats, self.pid = options, stats, os.getpid()
        self._rank, self._world_size = rank, world_size
        self._data, self._code = describe_data(options.data)
        self._job = _job_id(self.description_bytes, rank) if world_size > 1 else ""
        self._endpoints: Endpoints
        self._finisher: Finisher | None = None
        if options.server.address:
            if self._code:
                rest, timeout_s = cut_off_code(self._data, self._code), options.server.timeout_s
                names = source_names(options.data)
                self._finisher = Finisher(
                    rest, names, self._code, self._first_rows, cwd=cwd, timeout_s=timeout_s
                )
            self._endpoints = Replicas(options.server, rank=rank, job=self.description_bytes)
        else:
            self._endpoints = Embedded(self._code, cwd=cwd)
        self._feed: Feed[Step] | None = None
        self._feed_version = 0  # of the order, which a stream cannot change
        self._current: Run | None = None
        self._upcoming: Run | None = None
        self._opening: OpenCall | None = None
        self.plan = pb.Plan()
        self.schedule: Schedule = IterableSchedule(self.plan)
        self.peers: Peers | None = None
        self._sampler_batches: SamplerBatches | None = None
        self._marks_fillers = False
        """Whether the present feed marks fillers for want of rows to level the ranks."""

    def open(self, previous: Session | None) -> None:
        """`previous` is the session that this one follows, after a fork, or a change of ranks or rules."""
        options = self.options
        same = previous if previous and previous.options is options else None
        self.plan = plan = same.plan if same else self._ask_for_plan()
        if self._finisher:
            self._finisher.resume(plan, same._finisher if same else None)
        if self.is_iterable:
            options.check_suits_iterable(sampled=options.batch_sampler is not None)
            self.schedule = IterableSchedule(plan)
        elif options.batch_sampler is None:
            self.schedule = WalkSchedule(options, plan, self.ranks)
        else:  # the previous one knows what has been drawn from a generator
            keep = (options.prefetch + 3) * options.batches_per_step
            drawn = previous._sampler_batches if previous else None
            self._sampler_batches = drawn or SamplerBatches(options.batch_sampler, keep=keep)
            self.schedule = SamplerSchedule(options, self._sampler_batches, plan)

    def meet_peers(self) -> Peers | None:
        """The other ranks' loaders, if this one shares its epochs with a process group."""
        wanted = not (self.peers or self.is_iterable or self._world_size == 1)
        if wanted and (store := group_store()) and (group := framework_ranks()):
            self.peers = Peers(store, self.options, self.basis, group=group, world_size=self._world_size)
            self.peers.first_step(self.description_bytes, self.schedule.beginning())
        return self.peers

    def marks_fillers(self, position: Position) -> bool:
        """Whether batches from here on have `_valid`, because some rank will need a filler to stay level."""
        return self._marks_fillers or self.schedule.needs_filler(position)

    @cached_property
    def output(self) -> Output:
        return output_for(self.options, self.ranks, self._short_rows)

    @property
    def ranks(self) -> tuple[int, int]:
        return self._rank, self._world_size

    @property
    def description_bytes(self) -> bytes:
        """The dataset as the user wrote it, whatever files that comes to."""
        return self._data.SerializeToString(deterministic=True)

    @property
    def is_iterable(self) -> bool:
        return self.plan.kind == pb.PLAN_KIND_ITERABLE

    @property
    def basis(self) -> StateBasis:
        if self.is_iterable:
            raise TypeError(NO_STATE)
        return basis_of(self.options, self.plan, self._world_size)

    @property
    def prefetch(self) -> int:
        """As given, unless steps are so small that some workers would have no row to work on."""
        options, default = self.options, min(os.cpu_count() or 1, DEFAULT_WORKERS)
        if self.is_iterable or options.batch_sampler is not None:
            return options.prefetch
        workers = max((code.workers or default for code in self._code), default=0)
        ops = (op for dataset in datasets_of(options.data) for op in dataset.ops)
        batched = any(isinstance(op, Map) and op.batched for op in ops)  # a batch then goes to one worker
        return max(
            options.prefetch, -(-workers // (options.batches_per_step if batched else options.step_rows))
        )

    def prepare(self, position: Position) -> Run:
        """Start prefetching from here, unless that is already under way."""
        position = self.schedule.fix(position)
        idle = self._current is None or self._current.finished
        if idle and self._upcoming and self._upcoming.origin == position:
            return self._upcoming
        marks = self.marks_fillers(position)
        suits = self._feed_version == position.order_version and marks == self._marks_fillers
        if self._upcoming or not idle or not suits:
            self.drop_feed()
        self._marks_fillers = marks
        feed = self._feed or self._new_feed(position.order_version)
        try:
            self._upcoming = Run(self, feed, position)
        except BaseException:
            self.drop_feed()
            raise
        return self._upcoming

    def begin(self, position: Position, *, read_ahead: bool) -> Run:
        run = self._current = self.prepare(position)
        self._upcoming = None
        # Users' code is not run for an epoch that may never come, nor can a sampler's choices be foreseen.
        if read_ahead and self._feed and isinstance(self.schedule, WalkSchedule) and not self._runs_python:
            self._upcoming = Run(self, self._feed, self.schedule.fix(Position(position.epoch + 1)))
        return run

    def serves(self, run: Run) -> bool:
        return run is self._current

    def sampler_start(self, epoch: int) -> str:
        """As `Sampling.start`. Empty if it is not known."""
        start = self._sampler_batches and self._sampler_batches.starts.get(epoch)
        return f"{self._rank}/{rank_of(self.options.batch_sampler)}:{start}" if start else ""

    def take(self, rows: Sequence[int], epoch: int) -> Any:
        """One batch of these rows, on a stream of its own."""
        unsampled: dict[str, Any] = {"batch_sampler": None, "batches_per_step": 1, "pad_last": False}
        options = dataclasses.replace(self.options, batch_size=len(rows), **unsampled)
        picks = pb.Picks(rows=rows, batch_rows=[len(rows)], as_walked=True)
        with contextlib.closing(
            self._started_feed(options, self.schedule.order_version, marks=False)
        ) as feed:
            feed.submit(pb.Span(epoch=epoch, picks=picks))
            delivered, _ = feed.take()
        payload, receive = delivered.steps[0].payload, self.output.receive
        return receive(payload) if receive else payload

    def origins(self, source: int, row: int) -> Sequence[pb.Origin]:
        request = pb.OpenRequest(data=self._data, digest=self.plan.digest, file_keys=self.plan.file_keys)
        request.locate.CopyFrom(pb.RowNumber(source=source, row=row))
        with contextlib.closing(OpenCall(self._endpoints, self.options.server.timeout_s, request)) as call:
            call.start()
            return call.result().origins

    def report(self) -> dict[str, Any]:
        feed = self._feed
        self.stats.transport = (feed and feed.transport) or self.stats.transport
        return self.stats.report(_stage_s(feed) if feed else {}, feed.failures if feed else 0)

    def drop_upcoming(self) -> None:
        if self._upcoming:
            self.drop_feed()

    def drop_feed(self) -> None:
        feed, self._feed, self._current, self._upcoming = self._feed, None, None, None
        if feed and self.pid == os.getpid():
            feed.close()
            self.stats.transport = feed.transport or self.stats.transport
            self.stats.stage_s.add(_stage_s(feed))
            self.stats.reconnects += feed.failures

    def close(self) -> None:
        if self.pid == os.getpid():  # a forked child leaves its parent's server and streams alone
            self.drop_feed()
            if self._opening:
                self._opening.close()
            if self._finisher:
                self._finisher.close()
            self._endpoints.close()

    @property
    def _runs_python(self) -> bool:
        return self.plan.kind == pb.PLAN_KIND_INDEXABLE or any(code.kind != "map" for code in self._code)

    def _ask_for_plan(self) -> pb.Plan:
        options = self.options
        self._opening = OpenCall(self._endpoints, options.server.timeout_s, open_request(options, self._data))
        with contextlib.closing(self._opening) as opening, contextlib.closing(ProgressBar()) as bar:
            opening.start()
            plan = opening.result(bar.show)
        if self._finisher:
            self.plan = plan  # whose digest the first rows are asked for by
            self._finisher.complete(plan)
        for warning in plan.warnings:
            warnings.warn(warning, stacklevel=2)
        return plan

    def _new_feed(self, order_version: int) -> Feed[Step]:
        self._feed = self._started_feed(self.options, order_version, marks=self._marks_fillers)
        self._feed_version = order_version
        return self._feed

    def _started_feed(self, options: Options, order_version: int, *, marks: bool) -> Feed[Step]:
        make = partial(FinishingFeed, self._finisher) if self._finisher else Feed
        feed = self._make_feed(
            make, options, order_version, Unpacker(options, self.plan, self.output.send, marks=marks).steps
        )
        feed.start()
        return feed

    def _make_feed(
        self, make: Callable[..., Feed[Any]], options: Options, order_version: int, unpack: Callable[..., Any]
    ) -> Feed[Any]:
        server = options.server
        start = start_message(options, self._data, self.plan.digest, order_version, ranks=self.ranks)
        start.job, start.file_keys = self._job, self.plan.file_keys
        return make(
            self._endpoints,
            start,
            unpack,
            prefetch=self.prefetch,
            timeout_s=server.timeout_s,
            shared_memory=server.shared_memory,
            direct=server.direct and bool(server.address),  # the embedded server has no port
            resumable=not self.is_iterable,
        )

    def _first_rows(self) -> contextlib.AbstractContextManager[FirstRow]:
        return first_rows(partial(self._make_feed, Feed, self.options, self.plan.order_version))

    def _short_rows(self) -> int | None:
        """The rows that all the ranks get in the next step, if it is not whole."""
        if not (isinstance(self.schedule, WalkSchedule) and self._current):
            return None
        position = self._current.position
        rows = self.schedule.after(position, 1).consumed - position.consumed
        return rows if rows < self.options.step_rows * self._world_size else None


_sessions: Counter[tuple[str, int]] = Counter()
"""How many sessions this process has made of each dataset, for each rank."""


def _job_id(description: bytes, rank: int) -> str:
    """A job that makes one loader after another, on a folder that grows, has an id for each."""
    key = short_hash(description.hex()), rank
    _sessions[key] += 1
    return short_hash([launch_id(), _sessions[key]])


def _stage_s(feed: Feed[Any]) -> Seconds:
    seconds = Seconds(feed.stage_s)
    if isinstance(feed, FinishingFeed):
        seconds.add(feed.finishing_s)
    return seconds
