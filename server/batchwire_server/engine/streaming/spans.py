"""What a Read asks for, checked and put in the order's terms."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from batchwire._shared.position import ORDER_VERSION
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.hashing import derive, scramble
from batchwire_server.engine.datasets.snapshot import Snapshot
from batchwire_server.order.v1.epoch import Dealer, DrawnRows, EpochOrder, table_rows
from batchwire_server.order.v1.mixing import MixOrder, Passes
from batchwire_server.order.v1.steps import Batching, Draw, WalkSteps

MAX_DRAWS = 1 << 62
ORDER_ROW_BYTES = 28  # the tables of three windows, and the hashes of the one being made


class SpanSteps(Protocol):
    count: int
    """Its steps."""

    def draw(self, first: int, count: int) -> Draw: ...


def batching_of(start: pb.Start) -> Batching:
    if start.order_version != ORDER_VERSION:
        raise ValueError(
            f"The client asks for order version {start.order_version}, and this server has {ORDER_VERSION}. "
            "Run the same release of Batchwire on both."
        )
    if not start.batch_size or start.rank >= start.world_size:
        raise ValueError("A Read needs a batch_size of at least 1, and a rank below its world_size.")
    batching = Batching(
        batch_size=start.batch_size,
        batches_per_step=start.batches_per_step or 1,
        rank=start.rank,
        world_size=start.world_size,
        drop_last=start.last_step == pb.LAST_STEP_DROP,
        pad_last=start.last_step == pb.LAST_STEP_PAD,
    )
    limits.enforce(
        batching.step_rows * batching.world_size,
        limits.STEP_ROWS,
        "Rows in one step, on all ranks",
        "Lower batch_size.",
    )
    return batching


@dataclass
class PickedSteps:
    """The steps that a sampler chose."""

    rows: np.ndarray
    batch_rows: list[int]
    batching: Batching
    step: int

    def __post_init__(self) -> None:
        self.count = -(-len(self.batch_rows) // self.batching.batches_per_step)

    def draw(self, first: int, count: int) -> Draw:
        each = self.batching.batches_per_step
        steps = [self.batch_rows[step * each : (step + 1) * each] for step in range(first, first + count)]
        start, sizes = sum(self.batch_rows[: first * each]), list(map(sum, steps))
        # A sampler may repeat a row, so an occurrence is a place in a step of a rank.
        occurrences = [
            scramble(derive(self.batching.rank, self.step + first + number), np.arange(size))
            for number, size in enumerate(sizes)
        ]
        drawn = DrawnRows(self.rows[start : start + sum(sizes)], np.concatenate(occurrences))
        return Draw([drawn], [size for step in steps for size in step])


class Spans:
    """Turns one stream's spans into steps."""

    def __init__(self, snapshot: Snapshot, batching: Batching, seed: int) -> None:
        self._snapshot, self._batching, self._seed = snapshot, batching, seed
        self._passes: tuple[bytes, Passes] | None = None
        self.order_bytes = 0
        """About the most that the latest walk's permutations take."""

    def steps(self, span: pb.Span) -> SpanSteps:
        steps = self._picked(span) if span.HasField("picks") else self._walked(span)
        if span.skip >= steps.count:
            raise ValueError(f"A span must have a step to serve, but it skips {span.skip} of {steps.count}.")
        return steps

    def _picked(self, span: pb.Span) -> PickedSteps:
        rows, batch_rows, total = (
            np.array(span.picks.rows, np.uint64),
            list(span.picks.batch_rows),
            self._snapshot.rows,
        )
        limits.enforce(
            len(rows), limits.STEP_ROWS, "Rows that a sampler chose for one step", "Use smaller batches."
        )
        if self._snapshot.mix:
            raise ValueError("A mix has no row numbers of its own, so it cannot take a batch_sampler.")
        if sum(batch_rows) != len(rows) or 0 in batch_rows or rows.max(initial=0) >= total:
            raise ValueError(f"A sampler's batches must each have a row, with numbers below {total:,}.")
        return PickedSteps(rows.astype(np.int64), batch_rows, self._batching, span.step)

    def _walked(self, span: pb.Span) -> WalkSteps:
        snapshot, walk = self._snapshot, span.walk
        limits.enforce(walk.lanes, limits.LANES, "Lanes", "Set lanes to fewer.")
        if not walk.lanes or max(walk.lanes * walk.lane_rows, walk.position) > snapshot.rows:
            raise ValueError(
                f"A span needs a walk whose lanes and position lie within {snapshot.rows:,} rows."
            )
        grains = snapshot.grains(walk.shuffle) if walk.HasField("shuffle") else [None] * len(snapshot.layouts)
        self.order_bytes = ORDER_ROW_BYTES * sum(
            table_rows(layout, grain, lanes=walk.lanes, world_size=self._batching.world_size)
            for layout, grain in zip(snapshot.layouts, grains, strict=True)
            if grain
        )
        order: Dealer
        if snapshot.mix:
            limits.enforce(
                (span.epoch + 1) * snapshot.rows, MAX_DRAWS, "Rows drawn from a mix", "Lower the epoch."
            )
            key = repr((walk.lanes, grains)).encode()
            if (
                self._passes is None or self._passes[0] != key
            ):  # passes outlast epochs, and so do their windows
                self._passes = key, Passes(snapshot.layouts, grains, seed=self._seed, lanes=walk.lanes)
            order = MixOrder(snapshot.shares, self._passes[1], first_draw=span.epoch * snapshot.rows)
        else:
            tail = snapshot.rows - walk.lanes * walk.lane_rows
            limits.enforce(
                tail, limits.STEP_ROWS + limits.LANES, "Rows outside the lanes", "Raise lane_rows."
            )
            key_of_epoch = derive(self._seed, span.epoch)
            order = EpochOrder(
                snapshot.layouts[0], grains[0], key=key_of_epoch, lanes=walk.lanes, lane_rows=walk.lane_rows
            )
        return WalkSteps(order, self._batching, rows=snapshot.rows, position=walk.position)
