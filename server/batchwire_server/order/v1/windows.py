"""Windows: the stretches of a lane whose rows are needed at the same time."""

import numpy as np

from batchwire_server.base.kernel import last_at_or_before
from batchwire_server.order import Window
from batchwire_server.order.v1.block_sequence import BlockSequence
from batchwire_server.order.v1.permutation import TABLE_BITS, Permutation


class RangeWindow(Window):
    """All the rows from `start` to `stop`, in order or through a permutation of the whole dataset."""

    def __init__(self, start: int, stop: int, permutation: Permutation | None = None) -> None:
        self._start, self._stop, self._permutation = start, stop, permutation
        self.size = stop - start

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([self._start]), np.array([self._stop])

    def rows(self, slots: np.ndarray) -> np.ndarray:
        return self._permutation(slots) if self._permutation else slots


class ScatterWindow(Window):
    """Some slots of a permutation of the whole dataset."""

    def __init__(self, start: int, stop: int, permutation: Permutation) -> None:
        self._start, self._rows = start, permutation(np.arange(start, stop))

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        return self._rows, self._rows + 1

    def rows(self, slots: np.ndarray) -> np.ndarray:
        return self._rows[slots - self._start]


class ShuffledWindow(Window):
    """Some slots of the sequence of blocks, permuted among themselves."""

    def __init__(self, start: int, stop: int, sequence: BlockSequence, key: int) -> None:
        self._start, self._stop, self._sequence, self._key = start, stop, sequence, key
        self._blocks, first_slot = sequence.covering(start, stop)
        self._starts, self._stops = sequence.blocks.bounds(self._blocks)
        # Where each block begins and ends, counted from the window's start.
        self._edges = np.concatenate([[0], np.cumsum(self._stops - self._starts)]) + (first_slot - start)
        self._shift = self._starts - self._edges[:-1]
        self._block_at: np.ndarray | None = None
        self._permutations: tuple[Permutation, dict[int, Permutation]] | None = None

    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        return self._starts, self._stops

    def prepare(self) -> None:
        self._prepared()

    def rows(self, slots: np.ndarray) -> np.ndarray:
        whole, cut = self._prepared()
        offsets = whole(slots - self._start)
        if self._block_at is None:
            block = last_at_or_before(self._edges, offsets)
        else:
            block = self._block_at.take(offsets)
        rows = offsets + self._shift.take(block)
        for number, within in cut.items():
            places = np.flatnonzero(block == number)
            rows[places] = self._starts[number] + within(rows[places] - self._starts[number])
        return rows

    def _prepared(self) -> tuple[Permutation, dict[int, Permutation]]:
        if self._permutations is None:
            # Only a block that the window's edge cuts needs its own rows shuffled, to share them out fairly.
            size = self._stop - self._start
            cut = {
                number: self._sequence.rows_within(
                    int(self._blocks[number]), int(self._stops[number] - self._starts[number])
                )
                for number in (0, len(self._blocks) - 1)
                if self._edges[number] < 0 or self._edges[number + 1] > size
            }
            if size <= 1 << TABLE_BITS:  # a lookup is several times quicker than a search
                numbers = np.arange(len(self._blocks), dtype=np.min_scalar_type(len(self._blocks)))
                self._block_at = numbers.repeat(np.diff(self._edges.clip(0, size)))
            self._permutations = Permutation(size, self._key), cut
        return self._permutations
