"""Gives rows together with what ops made of them in earlier epochs, such as an image's resized pixels."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from batchwire._shared.columns import Rows
from batchwire_server.base.rows import Destinations, Kept, RowContext, RowsWithKept
from batchwire_server.base.source import Source, Wrapper
from batchwire_server.engine.cache.op_cache import ResultTable
from batchwire_server.engine.sources.cached import Verifier

BESIDE_BYTES = 4096
"""The most that a row's other columns may take, and be kept too."""


class KeptRun(Kept):
    """One stage's table, as it stood for one run of rows. Only the thread that makes those rows uses it."""

    def __init__(self, table: ResultTable, rows: list[int]) -> None:
        self._table, self._rows = table, rows
        self.cached = table.find(rows)
        self.found = [each and each.value for each in self.cached]
        self.beside: Callable[[int], bytes] = lambda place: b""

    def has_room(self, nbytes: int) -> bool:
        return self._table.has_room(nbytes)

    def keep(self, place: int, value: np.ndarray) -> None:
        self._table.put(self._rows[place], value, self.beside(place))


class Memoized(Wrapper):
    """Where the first op keeps what it makes of one column, and the others are small, as labels are, those
    are kept beside it. Rows that are all on that table are then not read, and that column's values are None.
    """

    def __init__(
        self, inner: Source, tables: Mapping[int, ResultTable], first: str | None, verifier: Verifier
    ) -> None:
        """`tables` are by the op's place. `first` is the column that the first op keeps something of."""
        super().__init__(inner)
        self._tables, self._first, self._verifier = tables, first, verifier
        self._others = [column for column in self.columns if column.name != first]
        self._saves_reading = (
            first is not None
            and all(column.fixed for column in self._others)
            and sum(column.row_bytes for column in self._others) <= BESIDE_BYTES
        )

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        numbers, taken = rows.tolist(), RowsWithKept()
        taken.kept = runs = {place: KeptRun(table, numbers) for place, table in self._tables.items()}
        beside = [each.beside for each in runs[0].cached if each] if self._saves_reading else []
        if len(beside) == len(numbers):
            self._verifier.verify()  # in place of the reads that would have noticed a changed file
            taken |= {str(self._first): None, **self._unpack(beside)}
        else:
            taken |= (read := self.inner.take(rows, out, context))
            if self._saves_reading:
                runs[0].beside = functools.partial(self._pack, read)
        return taken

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
