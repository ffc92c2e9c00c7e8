"""Some of a reader's rows, in their order, and a reader of only those."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Rows
from batchwire_server.base.layout import Layout
from batchwire_server.base.limits import KIB
from batchwire_server.base.rows import BadRows, Destinations
from batchwire_server.formats.marked_rows import causes_of, marked, read_marked, until_marked
from batchwire_server.formats.reader import ColumnCost, Origin, Reader, runs
from batchwire_server.storage import Storage

_SKIPPED_BYTES = 32 * KIB  # between one kept row and the next, past which reading single rows is quicker
_MAPPED_SHARE = 0.25  # of the rows, below which mapping the files would be mostly in vain


class Subset(ABC):
    """It never changes, and any thread may call it."""

    whole: Layout
    """Of the rows that it is a subset of."""
    layout: Layout
    """The same sections, each with fewer rows."""

    @abstractmethod
    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """The row numbers in `whole` of these rows of `layout`."""

    @abstractmethod
    def mask(self, section: int, start: int, stop: int) -> np.ndarray:
        """Which of these rows of one section of `whole` are kept."""

    @abstractmethod
    def key(self, section: int) -> str:
        """Equal, in any process, only where the same rows of a section are kept."""


class SubsetReader(Reader):
    def __init__(self, inner: Reader, subset: Subset) -> None:
        self._inner, self._subset = inner, subset
        self.layout = replace(inner.layout, section_rows=subset.layout.section_rows)
        self.format, self.columns, self.shards = inner.format, inner.columns, inner.shards
        self.random_access, self.file_per_row, self.flat = inner.random_access, inner.file_per_row, inner.flat
        self.warnings, self.first_sections = inner.warnings, inner.first_sections
        self.date_partitions, self.classes = inner.date_partitions, inner.classes
        if self.layout.rows < inner.layout.rows:  # the nulls that statistics show may be among those dropped
            self.columns = tuple(replace(column, has_nulls=False) for column in inner.columns)
        if self.layout.rows >= _MAPPED_SHARE * inner.layout.rows:
            self.maps = inner.maps

    def read(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        return until_marked(self, section, start, self._parts(section, start, stop, part_bytes))

    def _parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if start == stop:
            return
        if self._keeps_all(section):
            yield from read_marked(self._inner, section, start, stop, part_bytes)
            return
        if self.layout.sequential:
            first, last = 0, int(self._inner.layout.section_rows[section]) - 1
        else:
            ends = self._subset.rows(self.layout.section_starts[section] + np.array([start, stop - 1]))
            first, last = (ends - self._inner.layout.section_starts[section]).tolist()
        skipped = (last + 1 - first - (stop - start)) * self.layout.row_bytes
        if self.random_access and not self.layout.sequential and skipped > (stop - start) * _SKIPPED_BYTES:
            yield from self._read_singly(section, start, stop, part_bytes)
            return
        try:
            for part in read_marked(self._inner, section, first, last + 1, part_bytes):
                mask = self._subset.mask(
                    section, first, min(first + len(part[self.columns[0].name]), last + 1)
                )
                first += len(mask)
                if mask.any():
                    kept = {name: _where(values, mask) for name, values in part.items()}
                    yield marked(kept, causes_of(part, mask))
                    start += int(mask.sum())
        except BadRows:
            if not self.random_access:
                raise
            # The bad row may be one that is not kept.
            yield from self._read_singly(section, start, stop, part_bytes)

    def _read_singly(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        rows = self.layout.section_starts[section] + np.arange(start, stop)
        sizes = self.sizes(rows, rows + 1)
        dense_bytes = sum(column.row_bytes for column in self.columns if column.fixed)
        sizes = np.full(len(rows), self.layout.row_bytes) if sizes is None else sizes + dense_bytes
        for run in runs(np.maximum(sizes, KIB), part_bytes):
            yield self.take(rows[run], {})

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
        """Exact for single rows. A longer range gets its share of the stretch that it lies in."""
        if not self.random_access or all(column.fixed for column in self.columns):
            return None
        firsts, ends = self._subset.rows(starts), self._subset.rows(stops - 1) + 1
        sizes = self._inner.sizes(firsts, ends)
        return None if sizes is None else sizes // (ends - firsts) * (stops - starts)

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        return self._inner.column_costs(section)

    def narrowed(self, names: Sequence[str]) -> Reader:
        narrow = copy.copy(self)
        narrow._inner = self._inner.narrowed(names)
        narrow.columns = narrow._inner.columns
        return narrow

    def take(self, rows: np.ndarray, out: Destinations) -> Rows:
        return self._inner.take(self._subset.rows(rows), out)

    def take_mapped(self, rows: np.ndarray, out: Destinations) -> Rows:
        return self._inner.take_mapped(self._subset.rows(rows), out)

    def extents(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._inner.extents(self._subset.rows(starts), self._subset.rows(stops - 1) + 1)

    def region_saves(self, column: str, shape: Sequence[int]) -> bool:
        return self._inner.region_saves(column, shape)

    def take_region(
        self, column: str, rows: np.ndarray, starts: np.ndarray, shape: Sequence[int]
    ) -> np.ndarray:
        return self._inner.take_region(column, self._subset.rows(rows), starts, shape)

    def element_count(self, section: int, column: str) -> int | None:
        return self._inner.element_count(section, column) if self._keeps_all(section) else None

    def lengths(self, section: int, column: str) -> np.ndarray | None:
        lengths = self._inner.lengths(section, column)
        return None if lengths is None else lengths[self._subset.mask(section, 0, len(lengths))]

    def section_key(self, section: int, storage: Storage | None) -> str:
        return f"{self._inner.section_key(section, storage)}/{self._subset.key(section)}"

    def origins(self, row: int) -> list[Origin]:
        return self._inner.origins(int(self._subset.rows(np.array([row]))[0]))

    def locate(self, row: int) -> str:
        return self._inner.locate(int(self._subset.rows(np.array([row]))[0]))

    def _keeps_all(self, section: int) -> bool:
        return bool(self.layout.section_rows[section] == self._inner.layout.section_rows[section])


def _where(values: np.ndarray | pa.Array, mask: np.ndarray) -> np.ndarray | pa.Array:
    return values.compress(mask, 0) if isinstance(values, np.ndarray) else values.filter(pa.array(mask))
