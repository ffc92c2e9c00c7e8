"""Between a dataset's stages and their shelves: what is kept of a run of rows, and when none need be read."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from batchwire._shared.columns import Column, Rows
from batchwire_server.base.rows import Kept
from batchwire_server.engine.cache.shelves import Shelf

BESIDE_BYTES = 4096
"""The most that a row's other columns may take, and be kept too."""


class KeptRun(Kept):
    """One stage's shelf, as it stood for one run of rows. Only the thread that makes those rows uses it."""

    def __init__(self, shelf: Shelf, rows: list[int]) -> None:
        self._shelf, self._rows = shelf, rows
        self.shelved = shelf.find(rows)
        self.found = [each and each.value for each in self.shelved]
        self.beside: Callable[[int], bytes] = lambda place: b""

    def has_room(self, nbytes: int) -> bool:
        return self._shelf.has_room(nbytes)

    def keep(self, place: int, value: np.ndarray) -> None:
        self._shelf.put(self._rows[place], value, self.beside(place))


class Keeping:
    """One dataset's shelves. Its `OpenDataset` owns it, and any thread may call it.

    Where the first op keeps what it makes of one column, and the others are small, as labels are, those are
    kept beside it. Rows that are all on that shelf are then not read.
    """

    def __init__(
        self,
        shelves: Mapping[int, Shelf],
        columns: Sequence[Column],
        first: str | None,
        verify: Callable[[], None],
    ) -> None:
        """`shelves` are by the op's place. `first` is the column that the first op keeps something of.
        `verify` looks for changed files, in place of the reads that would have noticed them."""
        self._shelves, self._first, self._verify = shelves, first, verify
        self._others = [column for column in columns if column.name != first]
        self._saves_reading = (
            first is not None
            and all(column.fixed for column in self._others)
            and sum(column.row_bytes for column in self._others) <= BESIDE_BYTES
        )

    def take(self, rows: np.ndarray, read: Callable[[], Rows]) -> tuple[Rows, Mapping[int, Kept]]:
        """The rows, and what is kept of them for each op. A column that no op will look at is None."""
        numbers = rows.tolist()
        runs = {place: KeptRun(shelf, numbers) for place, shelf in self._shelves.items()}
        if not self._saves_reading:
            return read(), runs
        beside = [each.beside for each in runs[0].shelved if each]
        if len(beside) < len(numbers):
            taken = read()
            runs[0].beside = functools.partial(self._pack, taken)
            return taken, runs
        self._verify()
        return {str(self._first): None, **self._unpack(beside)}, runs

    def _pack(self, rows: Rows, place: int) -> bytes:
        return b"".join(
            np.asarray(rows[column.name][place : place + 1], column.dtype).tobytes()
            for column in self._others
        )

    def _unpack(self, beside: list[bytes]) -> Rows:
        packed = np.frombuffer(b"".join(beside), np.uint8).reshape(len(beside), -1)
        rows, at = {}, 0
        for column in self._others:
            own = packed[:, at : at + column.row_bytes].copy()
            rows[column.name] = np.ndarray((len(beside), *column.shape), column.dtype, own)
            at += column.row_bytes
        return rows
