"""One rank's steps: through an epoch, the short last one included, or as a sampler chose them."""

from dataclasses import dataclass

import numpy as np

from batchwire_server.base.hashing import derive, scramble
from batchwire_server.order import Draw, DrawnRows, Stepping
from batchwire_server.order.v1.epoch import Dealer


class WalkSteps:
    """The steps from `position` to the end of an epoch of `rows`."""

    def __init__(self, dealer: Dealer, stepping: Stepping, *, rows: int, position: int) -> None:
        self._dealer, self._stepping, self._rows, self._position = dealer, stepping, rows, position
        self.count = stepping.steps(rows - position)

    def draw(self, first: int, count: int) -> Draw:
        stepping, left = self._stepping, self._rows - self._position
        size, rank, ranks = stepping.batch_size, stepping.rank, stepping.world_size
        start, stop = (self._position + stepping.rows_in(steps, left) for steps in (first, first + count))
        short = stepping.short_batches(left)
        at = self._rows - sum(short)
        batches = max(min(stop, at) - start, 0) // stepping.global_batch
        slots, batch_rows, fillers = np.empty(0, np.int64), [size] * batches, 0
        if batches:
            share = range(rank * size, (rank + 1) * size)
            slots = self._dealer.deal(start, batches=batches, width=stepping.global_batch, share=share)
        for width in short:
            if start <= at < stop:
                each, extra = divmod(width, ranks)
                share = range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))
                fillers = int(not share)
                own = self._dealer.deal(at, batches=1, width=width, share=share or range(1))
                slots = np.concatenate([slots, own])
                batch_rows.append(len(own))
            at += width
        if self._stepping.pad_last and (lacking := count * self._stepping.step_rows - len(slots)):
            slots, fillers = np.concatenate([slots, np.full(lacking, slots[-1])]), fillers + lacking
            batch_rows = self._stepping.split(len(slots))
        positions = [self._position + rows for rows in stepping.rows_after(range(first, first + count), left)]
        places = list(range(len(slots) - fillers, len(slots)))
        return Draw(self._dealer.select(slots), batch_rows, positions, places)


@dataclass
class PickedSteps:
    """The steps that a sampler chose."""

    rows: np.ndarray
    batch_rows: list[int]
    stepping: Stepping
    step: int
    position: int
    as_walked: bool = False
    """Whether each row is to have the random draws that it has in the epoch's own order."""

    def __post_init__(self) -> None:
        self.count = -(-len(self.batch_rows) // self.stepping.batches_per_step)

    def draw(self, first: int, count: int) -> Draw:
        each = self.stepping.batches_per_step
        steps = [self.batch_rows[step * each : (step + 1) * each] for step in range(first, first + count)]
        start, sizes = sum(self.batch_rows[: first * each]), list(map(sum, steps))
        # A sampler may repeat a row, so an occurrence is a place in a step of a rank.
        occurrences = [
            scramble(derive(self.stepping.rank, self.step + first + number), np.arange(size))
            for number, size in enumerate(sizes)
        ]
        rows = self.rows[start : start + sum(sizes)]
        drawn = DrawnRows(rows, rows if self.as_walked else np.concatenate(occurrences))
        positions = [self.position + each * (step + 1) for step in range(first, first + count)]
        return Draw([drawn], [size for step in steps for size in step], positions)
