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
from batchwire._shared.position import short_hash

if TYPE_CHECKING:
    from batchwire._loader.options import Options

_RESTART = "Pass a list, or an object whose __iter__ starts afresh."


@dataclass
class SamplerEpoch:
    """Who picks a sampler's epoch. It is pickled beside the sampler.

    The loader does, for as long as the sampler's integer `.epoch` is what the loader last set. Once it is
    anything else, the user has taken charge for good.
    """

    told: int | None = None
    user_in_charge: bool = False


class UserSampler:
    """Draws a sampler's batches from a position on, and tells it the epoch. Only the trainer's thread calls
    it.

    A generator cannot start again, but prefetching draws from it ahead of the trainer. So its latest batches
    are kept, and a loop can still go on from the last one handed over, after a peek or an error.
    """

    def __init__(self, options: Options, epoch: SamplerEpoch | None) -> None:
        assert options.batch_sampler is not None
        self._sampler = sampler = options.batch_sampler
        self.epoch = epoch or SamplerEpoch()
        self.began_in: int | None = None
        """The sampler's `.epoch` when the latest run began."""
        self._runs_once = any(map(runs_once, _layers(sampler)))
        self._iterator: Iterator[Any] | None = None
        """Of a sampler that runs once, with the epoch that it serves and the batches drawn so far."""
        self._epoch = self._drawn = 0
        self._latest: deque[Any] = deque(maxlen=(options.prefetch + 3) * options.batches_per_step)
        self._starts: dict[int, str] = {}
        """For the latest epochs, a hash of the first batch, which shows whether a resume replays that epoch.
        A sampler that draws with replacement has none, as it promises no row."""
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

    def start_of(self, epoch: int, rank: int) -> str:
        """As `Sampling.start`. Empty if it is not known."""
        start = self._starts.get(epoch)
        return f"{rank}/{rank_of(self._sampler)}:{start}" if start else ""

    def resume(self, epoch: int, consumed: int) -> Iterator[Any]:
        """An epoch's batches after the first `consumed`."""
        batches, count = self._replay(epoch, consumed) if self._runs_once else (iter(self._sampler), 0)
        for batch in batches:
            count += 1
            if count == 1 and not self._replaces:
                batch = list(batch) if isinstance(batch, Iterator) else batch
                self._starts = {e: start for e, start in self._starts.items() if abs(e - epoch) == 1}
                self._starts[epoch] = short_hash(repr(np.asarray(batch).tolist()))
            if count > consumed:
                yield batch
        if not count and length_of(self._sampler) != 0:
            raise RuntimeError(f"batch_sampler gave no batch in epoch {epoch}, so it is used up. {_RESTART}")
        if count < consumed - 1:  # another rank's sampler may be one longer, and have saved the state
            raise StateMismatch(
                f"The state was saved after {consumed:,} batches, and the batch_sampler has only {count:,}. "
                "Resume with the same sampler, or leave the state out and call set_epoch."
            )

    def _replay(self, epoch: int, consumed: int) -> tuple[Iterator[Any], int]:
        """The batches that were kept and then the rest, with the number of those before them."""
        if self._iterator is None:
            self._iterator, self._epoch = iter(self._sampler), epoch
        forgotten = self._drawn - len(self._latest)
        if epoch != self._epoch or consumed < forgotten:
            self._latest.clear()
            raise RuntimeError(
                f"batch_sampler is an iterator that cannot start again, and it is used up. {_RESTART}"
            )
        return itertools.chain(list(self._latest), map(self._keep, self._iterator)), forgotten

    def _keep(self, batch: Any) -> Any:
        self._drawn += 1
        # A generator may fill the same list again.
        self._latest.append(batch := list(batch) if isinstance(batch, Iterator) else copy.copy(batch))
        return batch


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
