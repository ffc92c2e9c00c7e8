"""What to ask the server for in an epoch, and how many steps that will give."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from batchwire._loader.options import Options
from batchwire._loader.sampler import UserSampler, length_of
from batchwire._loader.saving.remixing import remixed
from batchwire._shared import checks as check
from batchwire._shared.errors import StateMismatch
from batchwire._shared.position import Lanes, Position, Remix
from batchwire._shared.stepping import Stepping, steps_in
from batchwire._shared.wire import ends_unevenly, epoch_size, first_remix, grain_of, walk_span
from batchwire.v1 import batchwire_pb2 as pb


class Schedule(ABC):
    """A session has one, of the kind that suits its data. Only the trainer's thread calls it."""

    def __init__(self, plan: pb.Plan) -> None:
        self.order_version, self._known_versions = plan.order_version, list(plan.order_versions)

    def fix(self, position: Position) -> Position:
        """The position with all that governs its epoch filled in."""
        return replace(position, order_version=position.order_version or self.order_version)

    def adopt(self, position: Position) -> Position:
        """A saved position, made fit for this loader's ranks and batch size. Later epochs keep its order."""
        if position.order_version not in (0, *self._known_versions):
            raise StateMismatch(
                f"The state has order_version {position.order_version}, and the server knows only "
                f"{', '.join(map(str, self._known_versions))}. Upgrade Batchwire there."
            )
        self.order_version = position.order_version or self.order_version
        return position

    @abstractmethod
    def spans(self, position: Position) -> Iterator[pb.Span]:
        """The rest of the epoch."""

    def consumed_by(self, position: Position, steps: int) -> int:
        """What so many steps would add to the position, for moving on without reading them."""
        return 0

    def needs_filler(self, position: Position) -> bool:
        """Whether some rank will have no row for a last batch, in this epoch or a later one."""
        return False

    def beginning(self) -> Position:
        """Where a run of this loader would begin if no state had ever been loaded."""
        return Position()

    def steps_left(self, position: Position) -> int:
        """In the position's epoch."""
        raise TypeError(
            "An iterable source has no row numbers, so it cannot skip steps without reading them."
        )

    def skipping(self, position: Position, steps: int) -> Position:
        """The position so many steps on, across epochs."""
        left, each = 0 if position.finished else self.steps_left(position), self.steps_left(Position())
        if steps > left:
            if not each:
                raise ValueError("An epoch has no steps, so none can be skipped. Is drop_last set?")
            epochs, before = divmod(steps - left - 1, each)
            position, steps, left = Position(position.epoch + 1 + epochs), before + 1, each
        finished = position.finished or 0 < steps == left
        consumed = position.consumed + self.consumed_by(position, steps)
        return replace(self.fix(position), consumed=consumed, step=position.step + steps, finished=finished)


class WalkSchedule(Schedule):
    """The order that the server computes."""

    def __init__(self, options: Options, plan: pb.Plan, ranks: tuple[int, int]) -> None:
        super().__init__(plan)
        self._options, self._rows, self._mix = options, epoch_size(plan), plan.kind == pb.PLAN_KIND_MIX
        self._stepping = options.stepping(ranks)
        self._lanes, self._grain = options.lanes or self._stepping.world_size, grain_of(plan)
        self._own_lanes, self._own_grain = self._lanes, self._grain
        self._first_remix = self._remix = first_remix(options.data, plan)
        self._adopted: Position | None = None
        """The latest saved position in a mix, from whose draws those of later epochs go on."""

    def fix(self, position: Position) -> Position:
        if position.lanes is None:
            lanes = Lanes.cut(self._rows, count=self._lanes, global_batch=self._stepping.global_batch)
            remix = self._remix
            if remix and (position.epoch, 0) < (remix.epoch, remix.consumed):  # of which no history is known
                remix = self._first_remix
            first_draw = self._first_draw(position.epoch, remix) if self._options.endless else None
            position = replace(position, lanes=lanes, grain=self._grain, remix=remix, first_draw=first_draw)
        return super().fix(position)

    def beginning(self) -> Position:
        lanes = Lanes.cut(self._rows, count=self._own_lanes, global_batch=self._stepping.global_batch)
        return Position(lanes=lanes, grain=self._own_grain, remix=self._first_remix)

    def adopt(self, position: Position) -> Position:
        super().adopt(position)
        if position.lanes is None:
            return position
        if position.remix and self._first_remix:
            by_name = {source.name: source for source in position.remix.sources}
            sources = tuple(by_name[source.name] for source in self._first_remix.sources)
            self._remix = replace(position.remix, sources=sources)
            lanes = self.beginning().lanes if self._remix.takes_any_lanes else position.lanes
            position = replace(position, lanes=lanes, remix=self._remix)
        assert position.lanes
        if self._mix:  # whose passes run on into later epochs, and must keep their order there
            self._lanes, self._grain, self._adopted = position.lanes.count, position.grain, position
        elif position.grain and (given := self._options.shuffle):
            self._grain = replace(
                position.grain,
                block_rows=given.block_rows or position.grain.block_rows,
                window_rows=given.window_rows or position.grain.window_rows,
            )
        recut = position.lanes.global_batch != self._stepping.global_batch
        if recut and not (position.consumed or position.finished):
            return Position(position.epoch)
        return replace(
            position, finished=position.finished or bool(position.consumed and not self.steps_left(position))
        )

    def spans(self, position: Position) -> Iterator[pb.Span]:
        if self.steps_left(position) and not position.finished:
            yield walk_span(position)

    def consumed_by(self, position: Position, steps: int) -> int:
        return self._stepping.rows_in(steps, self._rows_left(position))

    def steps_left(self, position: Position) -> int:
        return self._stepping.steps(self._rows_left(position))

    def needs_filler(self, position: Position) -> bool:
        return any(self._stepping.needs_filler(self._rows_left(each)) for each in (position, Position()))

    def _rows_left(self, position: Position) -> int:
        if self._options.endless:
            return self._stepping.end_of_mix(self._rows, position.consumed) - position.consumed
        return self._rows - position.consumed

    def _first_draw(self, epoch: int, remix: Remix | None) -> int:
        """Epochs differ in length with the global batch, so count on from the latest place that is known."""
        known = Position(remix.epoch, remix.consumed, first_draw=-remix.consumed) if remix else Position()
        adopted = self._adopted
        if adopted and remix is self._remix and known.epoch <= adopted.epoch <= epoch:
            known = adopted
        first_draw = known.first_draw or 0
        if epoch > known.epoch:
            first_draw += known.consumed + self._rows_left(known)
            first_draw += (epoch - known.epoch - 1) * self._rows_left(Position())
        return check.integer("The rows drawn from the mix by that epoch", first_draw)


class BatchingSchedule(WalkSchedule):
    """The same under a `Batching`. Its positions count batches, of which a whole step has one for each
    rank."""

    def __init__(
        self,
        options: Options,
        plan: pb.Plan,
        ranks: tuple[int, int],
        ask: Callable[[pb.Span, int], pb.Ending],
    ) -> None:
        """`ask` gives the server's word on how a span ends, in an order of this version."""
        super().__init__(options, plan, ranks)
        self._ending = functools.lru_cache(4)(lambda at: ask(walk_span(at), at.order_version))

    def adopt(self, position: Position) -> Position:
        # A mix's steps are its rounds, which have a batch for each lane. So other ranks need other rounds.
        if position.remix and position.lanes and position.lanes.count != self._own_lanes:
            position = remixed(position, self._rows, self.beginning(), self._rows)
        adopted = super().adopt(position)
        self._grain = position.grain or self._grain  # Other sizes would make another number of batches.
        return adopted

    def consumed_by(self, position: Position, steps: int) -> int:
        return self._stepping_from(position).rows_in(steps, self._rows_left(position))

    def needs_filler(self, position: Position) -> bool:
        return not position.finished and self._stepping_from(position).needs_filler(self._rows_left(position))

    def _stepping_from(self, position: Position) -> Stepping:
        if not ends_unevenly(self._options, self._rows_left(position), self._stepping.world_size):
            return self._stepping
        return replace(self._stepping, ending=self._ending(self.fix(position)))


class SamplerSchedule(Schedule):
    """The rows that a batch_sampler chooses. It is only ever run on the trainer's own thread."""

    def __init__(self, options: Options, batches: UserSampler, plan: pb.Plan) -> None:
        super().__init__(plan)
        self._options, self._batches, self._rows = options, batches, plan.rows

    def spans(self, position: Position) -> Iterator[pb.Span]:
        if position.finished:
            return
        each, batches = self._options.batches_per_step, self._batches.resume(position)
        for step in itertools.count(position.step):
            chosen = [self._checked(batch) for batch in itertools.islice(batches, each)]
            if len(chosen) < (each if self._options.drop_last else 1):
                return
            picks = pb.Picks(rows=np.concatenate(chosen).tolist(), batch_rows=map(len, chosen))
            picks.position = position.consumed + (step - position.step) * each
            yield pb.Span(epoch=position.epoch, step=step, picks=picks)

    def consumed_by(self, position: Position, steps: int) -> int:
        return steps * self._options.batches_per_step

    def steps_left(self, position: Position) -> int:
        if (length := length_of(self._options.batch_sampler)) is None:
            raise TypeError("This loader cannot skip steps, because its batch_sampler has no len.")
        batches = max(length - position.consumed, 0)
        return steps_in(batches, self._options.batches_per_step, drop_last=self._options.drop_last)

    def _checked(self, batch: Any) -> np.ndarray:
        rows = np.asarray(list(batch) if isinstance(batch, Iterator | set) else batch)
        if isinstance(batch, Sized) and rows.shape == (0,):
            raise ValueError("batch_sampler yielded an empty batch. Each needs at least one row number.")
        if rows.ndim != 1 or rows.dtype.kind not in "iu":
            raise TypeError(f"batch_sampler must yield lists of integer row numbers, not {batch!r}.")
        if len(outside := rows[(rows < 0) | (rows >= self._rows)]):
            raise ValueError(
                f"batch_sampler chose row {outside[0]}, but rows run from 0 to {self._rows - 1}."
            )
        return rows.astype(np.int64)


class IterableSchedule(Schedule):
    """An iterable's own order."""

    def spans(self, position: Position) -> Iterator[pb.Span]:
        if position.step:
            raise RuntimeError(
                "An iterable source cannot go on from the middle of an epoch. Start a new loop."
            )
        yield pb.Span(epoch=position.epoch)
