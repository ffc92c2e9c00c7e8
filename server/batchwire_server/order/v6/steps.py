"""One rank's steps under a `Batching`. A position counts batches, and a whole step has one for each rank."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.rows import groups
from batchwire_server.order import Draw, DrawnRows, MixedRows, SpanSteps, Stepping, Window
from batchwire_server.order.v1.epoch import deal_by_lane
from batchwire_server.order.v2.passes import Pass
from batchwire_server.order.v6.dealing import LooseRows, PoolDealer

MOST_SHORT_STEPS = 64


class BatchSteps:
    """The steps from `position` to the end of one dataset's epoch.

    The batches seldom come out even among the ranks. So the last step has fewer, and splits some of them. If
    its rows are too few for that it takes more, and leaves the step before it to split its own.
    """

    def __init__(
        self, dealer: PoolDealer, epoch: Pass, stepping: Stepping, *, number: int, lanes: int, position: int
    ) -> None:
        """`number` is the epoch's."""
        self._dealer, self._epoch, self._number, self._lanes = dealer, epoch, number, lanes
        self._position, self._left = position, dealer.pools.layout.rows - position
        self.count = stepping.steps(self._left)
        self.ending = self._ending(stepping.world_size) if not stepping.drop_last else pb.Ending()
        self._stepping = replace(stepping, ending=self.ending)

    def draw(self, first: int, count: int) -> Draw:
        stepping = self._stepping
        positions = [
            self._position + done for done in stepping.rows_after(range(first, first + count), self._left)
        ]
        start = self._position + stepping.rows_in(first, self._left)
        whole = min(max(self.count - len(self.ending.batches) - first, 0), count)
        batches, windows, fillers = list[np.ndarray](), list[Window](), list[int]()
        if whole:
            batches, inner = self._whole_steps(np.arange(start, start + whole * stepping.world_size))
            windows = self._dealer.windows(self._number, inner, np.concatenate(batches))
        for step in range(whole, count):
            rows, real = self._short_step(np.arange([start, *positions][step], positions[step]))
            fillers += [] if real else [sum(map(len, batches))]
            batches.append(rows)
            windows.append(LooseRows(rows))
        rows = np.concatenate(batches)
        return Draw([DrawnRows(rows, rows, tuple(windows))], list(map(len, batches)), positions, fillers)

    def _whole_steps(self, positions: np.ndarray) -> tuple[list[np.ndarray], list[Window]]:
        """The rows of this rank's batch in each of these steps, and the windows that those batches lie in."""
        rank, ranks = self._stepping.rank, self._stepping.world_size
        slots = deal_by_lane(*self._epoch.slots_at(positions), width=ranks, share=range(rank, rank + 1))
        numbers, windows = self._batches(slots)
        return self._dealer.rows(self._number, numbers), windows

    def _batches(self, slots: np.ndarray) -> tuple[np.ndarray, list[Window]]:
        """The numbers of the batches in these slots, and their windows."""
        numbers, found = np.empty(len(slots), np.int64), self._epoch.by_window(slots)
        for window, places in found:
            numbers[places] = window.rows(slots[places])
        return numbers, [window for window, _ in found]

    def _ending(self, ranks: int) -> pb.Ending:
        """Worked out from the epoch's end, so that it is the same from wherever these ranks begin."""
        lacking, stop, taken = -self._left % ranks, self._position + self._left, list[int]()
        while lacking and len(taken) < min(self.count, MOST_SHORT_STEPS):
            slots, _ = self._epoch.slots_at(np.arange(max(stop - ranks, self._position), stop))
            rows = self._dealer.pools.sizes[self._batches(slots)[0]][::-1].cumsum(dtype=np.int64)
            if rows[-1] < ranks:
                break
            taken.append(max(ranks - lacking, int(rows.searchsorted(ranks)) + 1))
            lacking, stop = lacking - (ranks - taken[-1]), stop - taken[-1]
        return (
            pb.Ending(batches=[self._left % ranks], fillers=True)
            if lacking
            else pb.Ending(batches=taken[::-1])
        )

    def _short_step(self, positions: np.ndarray) -> tuple[np.ndarray, bool]:
        """This rank's piece of these batches, and whether it has one or only a filler."""
        ranks, (slots, lanes) = self._stepping.world_size, self._epoch.slots_at(positions)
        if len(slots) == ranks:  # A stream that begins near here may take it for a whole step.
            return self._whole_steps(positions)[0][0], True
        numbers, _ = self._batches(slots)
        pieces = _pieces(self._dealer.pools.sizes[numbers].tolist(), ranks)
        # A batch's first piece goes to the rank that reads its lane, which has the rows at hand.
        shares: dict[int, tuple[int, int]] = {}
        spare = [(batch, piece) for batch, count in enumerate(pieces) for piece in range(1, count)]
        for batch, lane in enumerate(lanes.tolist()):
            if shares.setdefault(lane * ranks // self._lanes, (batch, 0)) != (batch, 0):
                spare.append((batch, 0))
        shares |= zip([rank for rank in range(ranks) if rank not in shares], spare, strict=False)
        batch, piece = shares.get(self._stepping.rank, (0, -1))
        [rows] = self._dealer.rows(self._number, numbers[batch : batch + 1])
        return (rows[piece :: pieces[batch]], True) if piece >= 0 else (rows[:1], False)


def _pieces(sizes: Sequence[int], wanted: int) -> list[int]:
    """Into how many pieces each batch is split, to make so many in all. The largest piece goes first."""
    pieces, largest = [1] * len(sizes), sorted((-size, batch) for batch, size in enumerate(sizes))
    for _ in range(min(wanted, sum(sizes)) - len(sizes)):
        batch = largest[0][1]
        pieces[batch] += 1
        heapq.heapreplace(largest, (-sizes[batch] // pieces[batch], batch))
    return pieces


class MixedBatchSteps:
    """A mix's steps, given those of a mix whose rows are its sources' batches. Every step is whole."""

    def __init__(self, inner: SpanSteps, dealers: Sequence[PoolDealer], source_rows: Sequence[int]) -> None:
        self.count, self._inner, self._dealers, self._source_rows = inner.count, inner, dealers, source_rows

    def draw(self, first: int, count: int) -> Draw:
        draw = self._inner.draw(first, count)
        mixed = draw.by_dataset
        assert isinstance(mixed, MixedRows)
        batches: list[np.ndarray] = [mixed.rows] * count
        before, window_numbers, windows = np.empty(count, np.int64), np.empty(count, np.int64), list[Window]()
        for place, among in groups(mixed.window_numbers):
            inner, steps = mixed.known_windows[place], np.arange(count)[among]
            dealer = self._dealers[inner.source]
            passes = mixed.occurrences[steps] // dealer.pools.layout.rows
            for number, within in groups(passes):  # A small source's passes share a window.
                for step, rows in zip(
                    steps[within].tolist(), dealer.rows(number, mixed.rows[steps[within]]), strict=True
                ):
                    batches[step] = rows
            before[steps], window_numbers[steps] = passes * self._source_rows[inner.source], len(windows)
            windows += dealer.windows(
                int(passes[0]), [inner], np.concatenate([batches[step] for step in steps])
            )
        sizes, rows = list(map(len, batches)), np.concatenate(batches)
        drawn = MixedRows(
            rows,
            rows + before.repeat(sizes),
            mixed.sources.repeat(sizes),
            window_numbers.repeat(sizes),
            windows,
        )
        return Draw(drawn, sizes, draw.positions)
