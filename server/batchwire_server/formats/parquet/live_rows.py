"""A Delta table's files without the rows that their deletion vectors name."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Rows
from batchwire_server.base.source import Origin
from batchwire_server.formats.capabilities import Bounds, ColumnCost, NumberedParts
from batchwire_server.formats.parquet.deletion_vectors import DeletionVector
from batchwire_server.formats.parquet.reading import ParquetReader
from batchwire_server.formats.reader import Reader
from batchwire_server.formats.row_groups.header import wrap_errors
from batchwire_server.storage import Storage


class LiveRows(Reader):
    """The same sections as `inner`, each with only its live rows.

    The format itself adds this wrapper, so that nothing which opens a reader can come upon a deleted row.
    """

    def __init__(self, inner: ParquetReader) -> None:
        self.inner, self.format, self.shards = inner, inner.format, inner.shards
        self.warnings, self.classes, self.first_sections = inner.warnings, inner.classes, inner.first_sections
        self.date_partitions = inner.date_partitions
        # The nulls that statistics show may all be in deleted rows.
        self.columns = tuple(replace(column, has_nulls=False) for column in inner.columns)
        self._vectors: dict[int, tuple[DeletionVector, int]] = {}
        """For each section that has deleted rows, its file's vector and the number of its first row there."""
        counts = inner.layout.section_rows.copy()
        for shard, first_section in zip(self.shards, self.first_sections.tolist(), strict=False):
            if "deleted" not in shard.header:
                continue
            edges = np.cumsum([0, *shard.header["rows"]]).tolist()
            with wrap_errors(self.format, shard.entry.path):
                vector = DeletionVector(shard.header["deleted"])
                kept = list(map(vector.kept_before, edges))
            if edges[-1] - kept[-1] != vector.count:
                raise DataError(
                    f"The deletion vector of {shard.entry.path!r} names rows past that file's end, so one "
                    "of them is damaged or has been replaced. Restore the table."
                )
            for group, count in enumerate(np.diff(kept).tolist()):
                if count < counts[section := first_section + group]:
                    counts[section], self._vectors[section] = count, (vector, edges[group])
        self.layout = replace(inner.layout, section_rows=counts)

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if section not in self._vectors:
            yield from self.inner.read_parts(section, start, stop, part_bytes)
        elif (start, stop) != (0, self.layout.section_rows[section]):
            raise ValueError("A row group can only be read whole.")
        elif stop:
            first = 0
            for part in self.inner.read_parts(
                section, 0, int(self.inner.layout.section_rows[section]), part_bytes
            ):
                live, first = self._live(section, first, part), first + len(part[self.columns[0].name])
                if len(live[self.columns[0].name]):
                    yield live
                del part, live  # before the next is decoded

    def read_pages(
        self, section: int, starts: np.ndarray, stops: np.ndarray, part_bytes: int
    ) -> NumberedParts | None:
        if section not in self._vectors:
            return self.inner.read_pages(section, starts, stops, part_bytes)
        vector, base = self._vectors[section]
        with wrap_errors(self.format, self._path(section)):
            live = np.flatnonzero(vector.kept(base, base + int(self.inner.layout.section_rows[section])))
        parts = self.inner.read_pages(section, live[starts], live[stops - 1] + 1, part_bytes)
        return parts and ((int(live.searchsorted(at)), self._live(section, at, part)) for at, part in parts)

    def origins(self, row: int) -> list[Origin]:
        section = int(self.layout.section_of(np.asarray(row)))
        row -= int(self.layout.section_starts[section])
        if section in self._vectors:
            vector, base = self._vectors[section]
            with wrap_errors(self.format, self._path(section)):
                row = vector.stored_row(vector.kept_before(base) + row) - base
        return self.inner.origins(int(self.inner.layout.section_starts[section]) + row)

    def narrowed(self, names: Sequence[str]) -> Reader:
        narrow, inner = copy.copy(self), self.inner.narrowed(names)
        assert isinstance(inner, ParquetReader)
        narrow.inner, narrow.columns = inner, tuple(column for column in self.columns if column.name in names)
        return narrow

    def lengths(self, section: int, column: str) -> int | None:
        return None if section in self._vectors else self.inner.lengths(section, column)

    def statistics(self, section: int) -> Iterator[Mapping[str, Bounds]]:
        return self.inner.statistics(section)  # what holds for all the stored rows holds for the live ones

    def section_key(self, section: int, storage: Storage | None) -> str:
        return self.inner.section_key(section, storage)  # which covers the header, and so the vector

    def page_rows(self, section: int) -> int:
        return self.inner.page_rows(section)

    def stored_bytes(self, section: int) -> Mapping[str, int]:
        return self.inner.stored_bytes(section)

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        return self.inner.column_costs(section)

    def _live(self, section: int, first: int, part: Rows) -> Rows:
        """The live rows of a part that starts at the section's stored row `first`."""
        vector, base = self._vectors[section]
        with wrap_errors(self.format, self._path(section)):
            kept = vector.kept(base + first, base + first + len(part[self.columns[0].name]))
        places, mask = np.flatnonzero(kept), pa.array(kept)
        return {
            name: values.take(places, 0) if isinstance(values, np.ndarray) else values.filter(mask)
            for name, values in part.items()
        }

    def _path(self, section: int) -> str:
        return self.shards[self.shard_of(section)].entry.path
