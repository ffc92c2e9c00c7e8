"""Some of a source's rows, in their order, and the wrappers that give only those."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Rows
from batchwire_server.base.layout import Layout
from batchwire_server.base.limits import KIB
from batchwire_server.base.rows import MarkedRows, causes_of
from batchwire_server.base.source import Source, Wrapper
from batchwire_server.formats.capabilities import (
    Columnar,
    ColumnCost,
    HasLengths,
    HasRegions,
    NumberedParts,
    ReadsPages,
    TakeRegion,
    column_costs,
)
from batchwire_server.formats.reader import Reader
from batchwire_server.storage import Storage

_SKIPPED_BYTES = 32 * KIB  # between one kept row and the next, past which reading single rows is quicker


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


class SubsetSource(Wrapper):
    """The rows that a filter, a split or a selection keeps."""

    def __init__(self, inner: Source, subset: Subset) -> None:
        super().__init__(inner)
        self.subset, self.layout = subset, replace(inner.layout, section_rows=subset.layout.section_rows)
        if self.layout.rows < inner.layout.rows:  # the nulls that statistics show may be among those dropped
            self.columns = tuple(replace(column, has_nulls=False) for column in inner.columns)

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        return self.subset.rows(rows)


class SubsetReader(SubsetSource, Reader):
    """The same of a reader, so that the rows left out are dropped as they are read, and never cached."""

    inner: Reader

    def __init__(self, inner: Reader, subset: Subset) -> None:
        super().__init__(inner, subset)
        self.format, self.shards, self.first_sections = inner.format, inner.shards, inner.first_sections
        self.warnings, self.classes = inner.warnings, inner.classes

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if start == stop:
            return
        if self._keeps_all(section):
            yield from self.inner.read_parts(section, start, stop, part_bytes)
            return
        if self.layout.sequential:
            first, last = 0, int(self.inner.layout.section_rows[section]) - 1
        else:
            ends = self.subset.rows(self.layout.section_starts[section] + np.array([start, stop - 1]))
            first, last = (ends - self.inner.layout.section_starts[section]).tolist()
        skipped = (last + 1 - first - (stop - start)) * self.layout.row_bytes
        if not self.layout.random_access or skipped <= (stop - start) * _SKIPPED_BYTES:
            try:
                for part in self.inner.read_parts(section, first, last + 1, part_bytes):
                    count = len(part[self.columns[0].name])
                    mask = self.subset.mask(section, first, min(first + count, last + 1))
                    first += len(mask)
                    if mask.any():
                        causes = {
                            int(mask[:at].sum()): why for at, why in causes_of(part).items() if mask[at]
                        }
                        yield MarkedRows(
                            {name: _where(values, mask) for name, values in part.items()}, causes
                        )
                        start += int(mask.sum())
                return
            except DataError:  # The bad row may be one that is not kept.
                if not self.layout.random_access:
                    raise
        yield from super().read_parts(section, start, stop, part_bytes)

    def read_pages(
        self, section: int, starts: np.ndarray, stops: np.ndarray, part_bytes: int
    ) -> NumberedParts | None:
        ours, theirs = self.layout.section_starts[section], self.inner.layout.section_starts[section]
        firsts, lasts = (self.subset.rows(ours + rows) - theirs for rows in (starts, stops - 1))
        parts = (
            self.inner.read_pages(section, firsts, lasts + 1, part_bytes)
            if isinstance(self.inner, ReadsPages)
            else None
        )

        def kept(parts: NumberedParts) -> NumberedParts:
            every = self.subset.mask(section, 0, int(self.inner.layout.section_rows[section]))
            for first, part in parts:
                mask = every[first : first + len(part[self.columns[0].name])]
                yield int(every[:first].sum()), {name: _where(values, mask) for name, values in part.items()}

        return parts and kept(parts)

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
        return super().sizes(starts, stops) if self.layout.random_access else None

    def section_key(self, section: int, storage: Storage | None) -> str:
        return f"{self.inner.section_key(section, storage)}/{self.subset.key(section)}"

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        return column_costs(self.inner, section)

    def narrowed(self, names: Sequence[str]) -> Reader:
        assert isinstance(self.inner, Columnar)
        return SubsetReader(self.inner.narrowed(names), self.subset)

    def region(self, column: str, shape: Sequence[int]) -> TakeRegion | None:
        take = self.inner.region(column, shape) if isinstance(self.inner, HasRegions) else None
        return take and (lambda rows, starts: take(self.subset.rows(rows), starts))

    def lengths(self, section: int, column: str) -> np.ndarray | int | None:
        known = self.inner.lengths(section, column) if isinstance(self.inner, HasLengths) else None
        if isinstance(known, np.ndarray):
            return known[self.subset.mask(section, 0, len(known))]
        return known if self._keeps_all(section) else None

    def _keeps_all(self, section: int) -> bool:
        return bool(self.layout.section_rows[section] == self.inner.layout.section_rows[section])


def _where(values: np.ndarray | pa.Array, mask: np.ndarray) -> np.ndarray | pa.Array:
    return values.compress(mask, 0) if isinstance(values, np.ndarray) else values.filter(pa.array(mask))
