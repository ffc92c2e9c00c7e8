"""A loader's dealings with its server, within one process: the plan, the feed and the epochs on it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from batchwire._loader.options import Options
from batchwire._loader.outputs import Output, output_for
from batchwire._loader.peers.comparing import Peers
from batchwire._loader.peers.store import group_store
from batchwire._loader.sampler import UserSampler
from batchwire._loader.saving.state import NO_STATE, StateBasis, basis_of
from batchwire._loader.schedule import (
    BatchingSchedule,
    IterableSchedule,
    SamplerSchedule,
    Schedule,
    WalkSchedule,
)
from batchwire._loader.stats import Stats
from batchwire._loader.unpack import Step, Unpacker
from batchwire._loader.user_code import describe_data
from batchwire._shared.data.dataset import DEFAULT_WORKERS, datasets_of
from batchwire._shared.finishing import has_chat
from batchwire._shared.position import PlanGrain, Position, short_hash
from batchwire._shared.progress_bar import ProgressBar
from batchwire._shared.ranks import framework_ranks, launch_id
from batchwire._shared.wire import grain_of, open_request, start_message
from batchwire._transport.calls import OpenCall
from batchwire._transport.embedded import Embedded
from batchwire._transport.feed import Feed
from batchwire._transport.replicas import Endpoints, Replicas
from batchwire.ops import Map
from batchwire.v1 import batchwire_pb2 as pb


class Run:
    """The steps of the rest of one epoch, as they come from a feed."""

    def __init__(self, session: Session, feed: Feed[list[Step]], position: Position) -> None:
        self.origin, self._feed, self._stats = position, feed, session.stats
        self.sampler_version = session.sampler and session.sampler.version
        self._spans, self._depth = session.schedule.spans(position), session.prefetch + 1
        self._ready: deque[Step] = deque()
        self._open_spans = self.taken = 0
        self._consumed = position.consumed
        self._top_up()

    @property
    def finished(self) -> bool:
        return not (self._ready or self._open_spans)

    @property
    def next_consumes(self) -> int | None:
        """What the next step adds to the position, if that step has arrived."""
        return self._ready[0].position - self._consumed if self._ready else None

    def peek(self) -> Step | None:
        """The next step, or None at the epoch's end. It is not consumed until `advance`."""
        while not self._ready:
            if not self._open_spans:
                return None
            chunk, steps, wait_s = self._feed.take()
            self._stats.wait_s += wait_s
            self._stats.bad_rows += chunk.bad_rows
            self._ready += steps
            if chunk.last:
                self._open_spans -= 1
                self._top_up()
        return self._ready[0]

    def advance(self) -> None:
        self._consumed = self._ready.popleft().position
        self.taken += 1

    def _top_up(self) -> None:
        while self._open_spans < self._depth and (span := next(self._spans, None)) is not None:
            self._feed.submit(span)
            self._open_spans += 1


class Session:
    """One loader's plan, schedule and feed, for one rank in one process. The trainer's thread uses it.

    The loader's `Driver` owns it. It holds no reference back, since the driver's collection is what closes
    it.
    """

    def __init__(
        self,
        options: Options,
        stats: Stats,
        sampler: UserSampler | None,
        *,
        rank: int,
        world_size: int,
        cwd: str,
    ) -> None:
        self.options, self.stats, self.sampler, self.pid = options, stats, sampler, os.getpid()
        self._rank, self._world_size = rank, world_size
        self._data, self._code = describe_data(options.data)
        self._job = _job_id(self.description_bytes, rank) if world_size > 1 else ""
        self._endpoints: Endpoints
        if options.server.address and not (self._code or has_chat(self._data)):
            self._endpoints = Replicas(options.server, rank=rank, job=self.description_bytes)
        else:
            self._endpoints = Embedded(self._code, cwd=cwd, upstream=options.server, rank=rank)
        self._feed: Feed[list[Step]] | None = None
        self._feed_version = 0  # of the order, which a stream cannot change
        self.run: Run | None = None
        """The one that a loop is reading."""
        self._upcoming: Run | None = None
        self._opening: OpenCall | None = None
        self.plan = pb.Plan()
        self.schedule: Schedule = IterableSchedule(self.plan)
        self.peers: Peers | None = None
        self._marks_fillers = False
        """Whether the present feed marks fillers for want of rows to level the ranks."""

    def open(self, previous: Session | None) -> None:
        """`previous` is the session that this one follows, after a fork, or a change of ranks or rules."""
        options = self.options
        self.plan = plan = previous.plan if previous and previous.options is options else self._ask_for_plan()
        self.stats.slow_path = plan.slow_path
        if self.is_iterable:
            options.check_suits_iterable(sampled=options.batch_sampler is not None)
            self.schedule = IterableSchedule(plan)
        elif self.sampler:
            self.schedule = SamplerSchedule(options, self.sampler, plan)
        elif options.batching:
            self.schedule = BatchingSchedule(options, plan, self.ranks, self._ask_for_ending)
        else:
            self.schedule = WalkSchedule(options, plan, self.ranks)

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
    def grain(self) -> PlanGrain | None:
        return grain_of(self.plan)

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
        position, upcoming = self.schedule.fix(position), self._upcoming
        if upcoming and (upcoming.origin, upcoming.sampler_version) == (
            position,
            self.sampler and self.sampler.version,
        ):
            return upcoming
        marks = self.marks_fillers(position)
        if upcoming or self._feed_version != position.order_version or marks != self._marks_fillers:
            self.drop_feed()
        self._marks_fillers, self._feed_version = marks, position.order_version
        self._feed = self._feed or self._new_feed(self.options, position.order_version, marks=marks)
        try:
            self._upcoming = Run(self, self._feed, position)
        except BaseException:
            self.drop_feed()
            raise
        return self._upcoming

    def begin(self, position: Position, *, read_ahead: bool) -> Run:
        run = self.prepare(position)
        self.run, self._upcoming = run, None
        # Users' code is not run for an epoch that may never come, nor can a sampler's choices be foreseen.
        if read_ahead and self._feed and isinstance(self.schedule, WalkSchedule) and not self._runs_python:
            following = self.schedule.fix(Position(position.epoch + 1))
            if self.marks_fillers(following) == self._marks_fillers:  # or it needs a feed of its own
                self._upcoming = Run(self, self._feed, following)
        return run

    def leave_run(self) -> None:
        """Its stream ends too, if it has more to give."""
        if self.run and not self.run.finished:
            self.drop_feed()
        self.run = None

    def take(self, rows: Sequence[int], epoch: int) -> Any:
        """One batch of these rows, on a stream of its own."""
        unsampled: dict[str, Any] = {
            "batch_sampler": None,
            "batching": None,
            "batches_per_step": 1,
            "pad_last": False,
        }
        options = dataclasses.replace(self.options, batch_size=len(rows), **unsampled)
        picks = pb.Picks(rows=rows, batch_rows=[len(rows)], as_walked=True)
        with contextlib.closing(self._new_feed(options, self.schedule.order_version, marks=False)) as feed:
            feed.submit(pb.Span(epoch=epoch, picks=picks))
            _, [step], _ = feed.take()
        return self.output.finish(step.payload, options.collate_fn)

    def origins(self, source: int, row: int) -> Sequence[pb.Origin]:
        return self._ask(locate=pb.RowNumber(source=source, row=row)).origins

    def report(self) -> dict[str, Any]:
        feed = self._feed
        self.stats.transport = (feed and feed.transport) or self.stats.transport
        return self.stats.report(feed.stage_s if feed else {}, feed.reconnects if feed else 0)

    def drop_feed(self) -> None:
        feed, self._feed, self.run, self._upcoming = self._feed, None, None, None
        if feed and self.pid == os.getpid():
            feed.close()
            self.stats.transport = feed.transport or self.stats.transport
            self.stats.stage_s.add(feed.stage_s)
            self.stats.reconnects += feed.reconnects

    def close(self) -> None:
        if self.pid == os.getpid():  # a forked child leaves its parent's server and streams alone
            self.drop_feed()
            if self._opening:
                self._opening.close()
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
        for warning in plan.warnings:
            warnings.warn(warning, stacklevel=2)
        return plan

    def _ask_for_ending(self, span: pb.Span, order_version: int) -> pb.Ending:
        start = start_message(self.options, self._data, "", order_version, ranks=self.ranks)
        return self._ask(start=start, span=span).ending

    def _ask(self, **question: Any) -> pb.Plan:
        """A question about the snapshot that is open."""
        request = pb.OpenRequest(
            data=self._data, digest=self.plan.digest, file_keys=self.plan.file_keys, **question
        )
        with contextlib.closing(OpenCall(self._endpoints, self.options.server.timeout_s, request)) as call:
            call.start()
            return call.result()

    def _new_feed(self, options: Options, order_version: int, *, marks: bool) -> Feed[list[Step]]:
        start = start_message(options, self._data, self.plan.digest, order_version, ranks=self.ranks)
        start.job, start.file_keys = self._job, self.plan.file_keys
        unpack = Unpacker(options, self.plan, self.output.send, marks=marks).steps
        feed = Feed(
            self._endpoints,
            start,
            unpack,
            options.server,
            prefetch=self.prefetch,
            resumable=not self.is_iterable,
        )
        feed.start()
        return feed

    def _short_rows(self) -> int | None:
        """The rows that all the ranks get in the next step, if it is not whole."""
        rows = (
            self.run.next_consumes if self.run and not (self.options.sizes_vary or self.is_iterable) else None
        )
        return rows if rows and rows < self.options.step_rows * self._world_size else None


_sessions: Counter[tuple[str, int]] = Counter()
"""How many sessions this process has made of each dataset, for each rank."""


def _job_id(description: bytes, rank: int) -> str:
    """A job that makes one loader after another, on a folder that grows, has an id for each."""
    key = short_hash(description.hex()), rank
    _sessions[key] += 1
    return short_hash([launch_id(), _sessions[key]])
