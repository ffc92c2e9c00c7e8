"""The file that pyarrow reads: some column chunks, fetched ahead of it through `Storage`."""

import bisect
from collections.abc import Sequence

import numpy as np

from batchwire_server.base.allocator import to_fill
from batchwire_server.base.limits import KIB
from batchwire_server.storage import File, Storage

LEAST_WINDOW = 256 * KIB


class StandInFile:
    """What pyarrow asks of a file, apart from `read`, which a subclass adds."""

    closed = False

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = position + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        pass


class FetchedColumns(StandInFile):
    """Each chunk is read from start to end, through a window with its share of `budget_bytes`.

    Where the chunks fit the budget, one call fetches them all and pyarrow takes each as a view.
    """

    def __init__(
        self, storage: Storage, file: File, ranges: Sequence[tuple[int, int]], budget_bytes: int
    ) -> None:
        super().__init__(file.size)
        self._storage, self._file = storage, file
        self._starts, self._stops = (list(ends) for ends in zip(*sorted(ranges), strict=True))
        lengths = [stop - start for start, stop in zip(self._starts, self._stops, strict=True)]
        share = min(1.0, budget_bytes / max(sum(lengths), 1))
        self._sizes = [min(length, int(max(length * share, LEAST_WINDOW))) for length in lengths]
        self.whole = self._sizes == lengths
        fetched, place = to_fill(sum(self._sizes)), 0
        self._windows: list[tuple[int, np.ndarray]] = []
        reads: list[list[int]] = []  # for `read_ranges`, with neighbours made one
        for start, size in zip(self._starts, self._sizes, strict=True):
            self._windows.append((start, fetched[place : place + size]))
            if reads and reads[-1][1] + reads[-1][2] == start:
                reads[-1][2] += size
            else:
                reads.append([0, start, size, place])
            place += size
        storage.read_ranges([file], np.array(reads), fetched)

    def read(self, length: int) -> np.ndarray:
        start = self._position
        stop = self._position = min(start + length, self._file.size)
        chunk = max(bisect.bisect_right(self._starts, start) - 1, 0)
        first, window = self._windows[chunk]
        if start < first or stop > first + len(window):
            kept = window[start - first :] if start >= first else window[:0]
            end = max(stop, min(start + len(kept) + self._sizes[chunk], self._stops[chunk]))
            first, window = self._windows[chunk] = start, to_fill(end - start)
            window[: len(kept)] = kept
            rest = [0, start + len(kept), len(window) - len(kept), len(kept)]
            self._storage.read_ranges([self._file], np.array([rest]), window)
        return window[start - first : stop - first]

    read_buffer = read  # pyarrow makes no copy of what a method of this name returns
