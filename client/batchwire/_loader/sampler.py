"""What a loader can learn from a user's batch_sampler, and when it may tell it the epoch."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any


@dataclass
class SamplerEpoch:
    """Who picks a sampler's epoch. A loader's tracker owns one, and pickles it beside the sampler.

    The loader does, for as long as the sampler's integer `.epoch` is what the loader last set. Once it is
    anything else, the user has taken charge for good.
    """

    told: int | None = None
    user_in_charge: bool = False

    def follow(self, sampler: Any, epoch: int) -> None:
        """Pass on an epoch that the loader has come to by itself, unless that is the user's to do."""
        self._notice_user(sampler)
        if not self.user_in_charge and epoch_of(sampler) is not None and epoch != self.told:
            self.tell(sampler, epoch)

    def tell(self, sampler: Any, epoch: int) -> None:
        """Pass on an epoch that the user has asked the loader for."""
        self._notice_user(sampler)
        if (target := _with_set_epoch(sampler)) is not None:
            target.set_epoch(epoch)
            self.told = epoch

    def _notice_user(self, sampler: Any) -> None:
        if epoch_of(sampler) not in (None, self.told or 0):
            self.user_in_charge = True


def epoch_of(sampler: Any) -> int | None:
    """None unless it has both a `set_epoch` and an integer `.epoch`."""
    return _integer(getattr(_with_set_epoch(sampler), "epoch", None))


def replicas_of(sampler: Any) -> int | None:
    """Among how many ranks it shares the rows by itself, if it says so as DistributedSampler does."""
    counts = (_integer(getattr(layer, "num_replicas", None)) for layer in _layers(sampler))
    return next((count for count in counts if count and count > 0), None)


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
