"""A user's batch_sampler: drawing its batches, what can be learnt of it, and when to tell it the epoch."""

from __future__ import annotations

import copy
import itertools
import numbers
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwire._shared.data.dataset import runs_once
from batchwire._shared.errors import StateMismatch
from batchwire._shared.position import Position, short_hash

if TYPE_CHECKING:
    from batchwire._loader.options import Options

_RESTART = "Pass a list, or an object whose __iter__ starts afresh."
_END = object()


@dataclass
class SamplerEpoch:
    """Who picks a sampler's epoch. It is pickled beside the sampler.

    The loader does, for as long as the sampler's integer `.epoch` is what the loader last set. Once it is
    anything else, the user has taken charge for good.
    """

    told: int | None = None
    user_in_charge: bool = False


@dataclass
class Iteration:
    """One run through a sampler, for one epoch."""

    batches: Iterator[Any] | None
    """None once it has raised."""
    sampler_epoch: int | None
    """The sampler's own `.epoch` when it began."""
    skipped: int
    """The batches that had been consumed before it began."""
    latest: deque[Any]
    drawn: int = 0
    start: str = ""
    """A hash of the first batch, which shows whether another iteration replays this one. A sampler that
    draws with replacement has none, as it promises no row."""

    def reaches(self, consumed: int) -> bool:
        """Whether it can give the batches after so many."""
        return self.batches is not None and consumed >= self.drawn - len(self.latest)


class UserSampler:
    """Draws a sampler's batches from a position on, and tells it the epoch, on the trainer's thread.

    A second iteration may give another order, or nothing, and prefetching draws ahead of the trainer. So the
    latest batches are kept, and after a `break`, a peek or an error a loop goes on with the same iteration.
    """

    def __init__(self, options: Options, epoch: SamplerEpoch | None) -> None:
        assert options.batch_sampler is not None
        self._sampler = sampler = options.batch_sampler
        self.epoch = epoch or SamplerEpoch()
        self._iterations: dict[int, Iteration] = {}
        """For the latest few epochs."""
        self._kept_batches = (options.prefetch + 3) * options.batches_per_step
        self._runs_once = any(map(runs_once, _layers(sampler)))
        self._replaces = any(getattr(layer, "replacement", None) is True for layer in _layers(sampler))

    @property
    def version(self) -> object:
        """Changes when the sampler may choose other rows, so that those drawn ahead are stale."""
        return self.epoch.told, epoch_of(self._sampler)

    def move_to(self, epoch: int, *, asked: bool) -> None:
        """Pass an epoch on. One that the user has not `asked` for is withheld once the user is in charge."""
        own, now = self.epoch, epoch_of(self._sampler)
        own.user_in_charge |= now not in (None, own.told or 0)
        follows = not own.user_in_charge and now is not None and epoch != own.told
        if (asked or follows) and (target := _with_set_epoch(self._sampler)) is not None:
            target.set_epoch(epoch)
            own.told = epoch

    def forget(self) -> None:
        """The position has been set, so a sampler that can start again is to do so."""
        if not self._runs_once:
            self._iterations.clear()

    def continues(self, position: Position) -> bool:
        """Whether the steps just before this position came from an iteration that is still known."""
        iteration = self._iterations.get(position.epoch)
        return iteration is not None and position.consumed > iteration.skipped

    def began_in(self, epoch: int) -> int | None:
        """As `Sampling.epoch`: the sampler's own, if that was not the loader's."""
        own = iteration.sampler_epoch if (iteration := self._iterations.get(epoch)) else None
        return None if own == epoch else own

    def start_of(self, epoch: int, rank: int) -> str:
        """As `Sampling.start`. Empty if it is not known."""
        start = iteration.start if (iteration := self._iterations.get(epoch)) else ""
        return start and f"{rank}/{rank_of(self._sampler)}:{start}"

    def resume(self, position: Position) -> Iterator[Any]:
        """The rest of the position's epoch."""
        epoch, consumed = position.epoch, position.consumed
        iteration = self._iterations.get(epoch) if self._runs_once or self.continues(position) else None
        if not (iteration and iteration.reaches(consumed)):
            iteration = self._restart(position, iteration)
        count = iteration.drawn - len(iteration.latest)
        for batch in itertools.chain(list(iteration.latest), self._draw(iteration)):
            count += 1
            if count > consumed:
                yield batch
        if not count and length_of(self._sampler) != 0:
            raise RuntimeError(f"batch_sampler gave no batch in epoch {epoch}, so it is used up. {_RESTART}")
        if count < consumed - 1:  # another rank's sampler may be one longer, and have saved the state
            raise StateMismatch(
                f"The state was saved after {consumed:,} batches, and the batch_sampler has only {count:,}. "
                "Resume with the same sampler, or leave the state out and call set_epoch."
            )

    def _restart(self, position: Position, broken: Iteration | None) -> Iteration:
        """One that replaces a `broken` iteration must begin as that did."""
        epoch, start = position.epoch, broken.start if broken else ""
        if self._runs_once and self._iterations:
            for iteration in self._iterations.values():
                iteration.latest.clear()
            raise RuntimeError(
                f"batch_sampler is an iterator that cannot start again, and it is used up. {_RESTART}"
            )
        skipped, latest = (
            broken.skipped if broken else position.consumed,
            deque[Any](maxlen=self._kept_batches),
        )
        iteration = Iteration(iter(self._sampler), epoch_of(self._sampler), skipped, latest)
        if start and (next(self._draw(iteration), None) is None or iteration.start != start):
            raise StateMismatch(
                f"The batch_sampler had to start again within epoch {epoch}, and gave another order. To go "
                "on would repeat some rows and lose others. Start a new loop, which reads the next epoch."
            )
        near = {e: own for e, own in self._iterations.items() if abs(e - epoch) <= 2}
        self._iterations = near | {epoch: iteration}
        return iteration

    def _draw(self, iteration: Iteration) -> Iterator[Any]:
        while iteration.batches is not None:
            batches, iteration.batches = iteration.batches, None
            if (batch := next(batches, _END)) is not _END:
                # A generator may fill the same list again.
                batch = list(batch) if isinstance(batch, Iterator) else copy.copy(batch)
                if not (iteration.drawn or self._replaces):
                    iteration.start = short_hash(repr(np.asarray(batch).tolist()))
                iteration.latest.append(batch)
                iteration.drawn += 1
            iteration.batches = batches
            if batch is _END:
                return
            yield batch


def epoch_of(sampler: Any) -> int | None:
    """None unless it has both a `set_epoch` and an integer `.epoch`."""
    return _integer(getattr(_with_set_epoch(sampler), "epoch", None))


def replicas_of(sampler: Any) -> int | None:
    """Among how many ranks it shares the rows by itself, if it says so as DistributedSampler does."""
    counts = (_integer(getattr(layer, "num_replicas", None)) for layer in _layers(sampler))
    return next((count for count in counts if count and count > 0), None)


def rank_of(sampler: Any) -> int:
    """Its own, since it may share the rows while each loader sees one rank."""
    return max(_integer(getattr(layer, "rank", None)) or 0 for layer in _layers(sampler))


def length_of(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):  # a BatchSampler has __len__, though what it wraps may not
        return None


def _layers(sampler: Any) -> tuple[Any, Any]:
    return sampler, getattr(sampler, "sampler", None)  # torch's BatchSampler wraps another


def _with_set_epoch(sampler: Any) -> Any:
    return next((layer for layer in _layers(sampler) if getattr(layer, "set_epoch", None)), None)


def _integer(value: Any) -> int | None:
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else None
