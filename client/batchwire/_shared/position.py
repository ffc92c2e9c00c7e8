"""Where a job stands in an epoch: all that a server needs, besides the data, to give the next rows."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import NamedTuple

from batchwire._shared.data.rules import Rules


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


class SourcePosition(NamedTuple):
    """One source of a named mix, at a remix."""

    name: str
    fingerprint: str
    size: int
    """The rows in a pass."""
    weight: int
    rows: int
    """Drawn from it in the whole run, by all ranks."""
    block_rows: int
    window_rows: int
    kept_lanes: int = 0
    """The `kept_` fields describe the pass that was under way at the remix, if one was."""
    kept_block_rows: int = 0
    kept_window_rows: int = 0
    rules: int = Rules.V1
    """The defaults of `rules` and `contents` suit states that did not record them."""
    contents: str = ""


@dataclass(frozen=True)
class Remix:
    """Where a named mix's present weights took effect, and where its sources then stood."""

    sources: tuple[SourcePosition, ...]
    epoch: int = 0
    consumed: int = 0
    takes_any_lanes: bool = False
    """Whether it was made in this process, and so should have the lanes of whatever ranks it then finds."""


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
    remix: Remix | None = None
    """For a named mix, once its lanes are fixed."""
    first_draw: int | None = None
    """For a mix whose lanes are fixed, the number of the draw at position 0.

    It is counted from the start or from the remix. It is None under the rules of version 1, where every epoch
    has exactly the mix's rows.
    """


def short_hash(value: object) -> str:
    """States hold these, so the spelling of what is hashed can never change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
