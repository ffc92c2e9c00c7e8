"""Where a job stands in an epoch: all that a server needs, besides the data, to give the next rows."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Lanes:
    """How an epoch was cut when it began. Cutting it again for another global batch would lose rows."""

    count: int
    rows: int
    global_batch: int

    @classmethod
    def cut(cls, epoch_rows: int, *, count: int, global_batch: int) -> Lanes:
        """Share the whole global batches among the lanes. All order versions are asked in these terms."""
        return cls(count, epoch_rows // global_batch * global_batch // count, global_batch)


@dataclass(frozen=True)
class PlanGrain:
    """The shuffle's sizes, with defaults resolved. In a mix, a default stays 0 and follows from `coarse`."""

    block_rows: int
    window_rows: int
    coarse: bool


@dataclass(frozen=True)
class Position:
    """A place in an epoch, which holds for any world size."""

    epoch: int = 0
    consumed: int = 0
    """Rows, by all ranks together. Under a batch_sampler, batches."""
    step: int = 0
    finished: bool = False
    lanes: Lanes | None = None
    """None until a state or a first step fixes them."""
    grain: PlanGrain | None = None
    order_version: int = 0
    """0 until a state or a first step fixes it."""


def steps_in(total: int, each: int, *, drop_last: bool) -> int:
    return total // each if drop_last else -(-total // each)


def short_hash(value: object) -> str:
    """States hold these, so the spelling of what is hashed can never change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
