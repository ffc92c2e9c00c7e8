"""Where a loader stands, and the rules by which it moves from epoch to epoch."""

from __future__ import annotations

from dataclasses import dataclass

ORDER_VERSION = 1


@dataclass(frozen=True)
class Lanes:
    """How an epoch was cut when it began. Cutting it again for another global batch would lose rows."""

    count: int
    rows: int
    global_batch: int


@dataclass(frozen=True)
class ShuffleSizes:
    """The shuffle's sizes, with defaults resolved. In a mix, a default stays 0 and follows from `coarse`."""

    block_rows: int
    window_rows: int
    coarse: bool


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    consumed: int = 0
    """Rows, by all ranks together. Under a batch_sampler, batches."""
    step: int = 0
    finished: bool = False
    lanes: Lanes | None = None
    """None until a state or a first step fixes them."""
    grain: ShuffleSizes | None = None


def steps_in(total: int, each: int, *, drop_last: bool) -> int:
    return total // each if drop_last else -(-total // each)
