"""One rank's steps through an epoch, the last one included."""

from dataclasses import dataclass, field

import numpy as np

from batchwire_server.order.v1.epoch import Dealer, DrawnRows


@dataclass(frozen=True)
class Batching:
    batch_size: int
    batches_per_step: int = 1
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    pad_last: bool = False

    @property
    def step_rows(self) -> int:
        """On one rank."""
        return self.batch_size * self.batches_per_step

    def split(self, rows: int) -> list[int]:
        """The sizes of the batches that these rows make."""
        whole, rest = divmod(rows, self.batch_size)
        return [self.batch_size] * whole + [rest] * bool(rest)


@dataclass(frozen=True)
class Draw:
    """The rows of some whole, consecutive steps."""

    by_dataset: list[DrawnRows]
    batch_rows: list[int]
    fillers: list[int] = field(default_factory=list)
    """The places of rows that only stand in, so that ranks stay level."""


class WalkSteps:
    """The steps from `position` to the end of an epoch of `rows`."""

    def __init__(self, order: Dealer, batching: Batching, *, rows: int, position: int) -> None:
        self._order, self._batching, self._rows, self._position = order, batching, rows, position
        self._whole, rest = divmod(rows - position, batching.step_rows * batching.world_size)
        self.count = self._whole + bool(rest and not batching.drop_last)

    def draw(self, first: int, count: int) -> Draw:
        size, rank, ranks = self._batching.batch_size, self._batching.rank, self._batching.world_size
        step_positions = self._batching.step_rows * ranks
        start = self._position + first * step_positions
        batches, rest = divmod(min(count * step_positions, self._rows - start), size * ranks)
        slots, batch_rows, fillers = np.empty(0, np.int64), [size] * batches, 0
        if batches:
            share = range(rank * size, (rank + 1) * size)
            slots = self._order.deal(start, batches=batches, width=size * ranks, share=share)
        if rest:
            each, extra = divmod(rest, ranks)
            share = range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))
            fillers = int(not share)
            last = self._order.deal(self._rows - rest, batches=1, width=rest, share=share or range(1))
            slots = np.concatenate([slots, last])
            batch_rows.append(len(last))
        if self._batching.pad_last and (lacking := count * self._batching.step_rows - len(slots)):
            slots, fillers = np.concatenate([slots, np.full(lacking, slots[-1])]), fillers + lacking
            batch_rows = self._batching.split(len(slots))
        return Draw(self._order.select(slots), batch_rows, list(range(len(slots) - fillers, len(slots))))
