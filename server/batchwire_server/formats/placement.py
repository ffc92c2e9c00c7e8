"""Rows that lie in files just as they are delivered, so that reading them is only copying."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from batchwire._shared.columns import Column, Rows
from batchwire_server.base.kernel import as_bytes
from batchwire_server.base.rows import Destinations, destination
from batchwire_server.storage import File, Storage

FIRST, STOP, FILE, OFFSET, STRIDE = range(5)


@dataclass(frozen=True)
class Placement:
    """Where each column's rows lie. A section's last few rows may have no place, and be made in another
    way."""

    storage: Storage
    files: Sequence[File]
    columns: Sequence[Column]
    rows: int
    tables: Mapping[str, np.ndarray]
    """By column, five int64 for each section: its first row, the row after the last that has a place, its
    file's number, the first row's offset, and the bytes from one row to the next."""
    confirm: Callable[[Sequence[int]], None]
    """Must be called before these sections are read. It raises if a manifest has misdescribed one."""

    @property
    def first_file(self) -> int:
        """The number of the file that has row 0."""
        return int(self._any_table[self.sections_of(np.array(0)), FILE])

    def sections_of(self, rows: np.ndarray) -> np.ndarray:
        return self._any_table[:, FIRST].searchsorted(rows, "right") - 1

    def take(
        self,
        rows: np.ndarray,
        out: Destinations,
        unplaced: Callable[[np.ndarray], Rows],
        copy: Callable[[np.ndarray, np.ndarray, np.ndarray], bool] | None = None,
    ) -> Rows:
        """`unplaced` makes the rows that have no place. `copy` is tried before reading, as
        `FileMaps.copy_rows`."""
        taken = {column.name: destination(out, column, len(rows)) for column in self.columns}
        placed, gaps = rows, rows[:0]
        if self._has_gaps:
            has_place = rows < self._any_table[self.sections_of(rows), STOP]
            placed, gaps = np.where(has_place, rows, rows[has_place.argmax()]), np.flatnonzero(~has_place)
        for name, values in taken.items() if len(gaps) < len(rows) else ():
            if not (copy and copy(self.tables[name], placed, as_bytes(values))):
                self._read(self.tables[name], placed, values)
        for name, values in unplaced(rows[gaps]).items() if len(gaps) else ():
            taken[name][gaps] = values
        return taken

    def extents(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Where these ranges of rows lie, as (ranges, columns, 3): file, offset, length. Each is in one
        section."""
        sections, extents = self.sections_of(starts), np.empty((len(starts), len(self.columns), 3), np.int64)
        for place, column in enumerate(self.columns):
            firsts, ends, files, offsets, strides = self.tables[column.name][sections].T
            counts = np.minimum(stops, ends) - starts
            extents[:, place, 0] = files
            extents[:, place, 1] = np.where(counts > 0, offsets + (starts - firsts) * strides, 0)
            extents[:, place, 2] = np.where(counts > 0, (counts - 1) * strides + column.row_bytes, 1)
        return extents

    @cached_property
    def _any_table(self) -> np.ndarray:
        return np.asfortranarray(self.tables[self.columns[0].name])

    @cached_property
    def _has_gaps(self) -> bool:
        return self.rows != (self._any_table[:, STOP] - self._any_table[:, FIRST]).sum()

    def _read(self, table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        sections = self.sections_of(rows)
        self.confirm(np.unique(sections).tolist())
        firsts, _, files, offsets, strides = table[sections].T
        used, numbers = np.unique(files, return_inverse=True)
        offsets = offsets + (rows - firsts) * strides
        read_rows(self.storage, [self.files[number] for number in used.tolist()], numbers, offsets, out)


def read_rows(
    storage: Storage,
    files: Sequence[File],
    numbers: np.ndarray | int,
    offsets: np.ndarray | int,
    out: np.ndarray,
) -> np.ndarray:
    """Fill each row of the C-contiguous `out` from its offset in the file of its number."""
    if size := out.nbytes:
        width = size // len(out)
        ranges = np.empty((len(out), 4), np.int64)
        ranges[:, 0] = numbers
        ranges[:, 1] = offsets
        ranges[:, 2] = width
        ranges[:, 3] = np.arange(0, size, width)
        storage.read_ranges(files, ranges, as_bytes(out).reshape(-1))
    return out
