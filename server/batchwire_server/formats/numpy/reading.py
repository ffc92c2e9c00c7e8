"""Rows along the first axis of stored arrays: the reader of npy, npz and parallel arrays."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Column, Rows
from batchwire_server.base import limits
from batchwire_server.base.layout import Layout
from batchwire_server.base.rows import BadRows, Destinations, MarkedRows, RowContext, destination
from batchwire_server.base.source import Origin
from batchwire_server.formats import Format
from batchwire_server.formats.capabilities import TakeRegion
from batchwire_server.formats.numpy.dtypes import convert, has_text, invalid_text
from batchwire_server.formats.numpy.regions import RegionReader
from batchwire_server.formats.numpy.schema import FIELDS, ArraySet, shared_columns
from batchwire_server.formats.numpy.stored_array import ChecksumError
from batchwire_server.formats.placement import Placement, read_rows
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.storage import File

_FIELD_READ_BYTES = 4 * limits.KIB
"""Fields are read one by one, each to its own place, where a record has this much for each."""
_CHECKED_BYTES = limits.MIB
"""An array of up to this size is one block of the cache, and loading it whole checks its CRC."""


class _ColumnOffsets:
    """Where some columns lie in each section: a whole array, or one field of it."""

    def __init__(self, sections: Sequence[ArraySet], columns: Sequence[Column], *, whole: bool) -> None:
        self.columns, self.whole = columns, whole
        self.files: list[File] = []
        kinds: dict[np.dtype, int] = {}
        table = []
        for section in sections:
            if not section.rows:
                self.files.append(section.shards[0].entry.file)
                table.append((0, 0, 0))
                continue
            array, field = section.source(columns[0].name)
            dtype, offset = array.header.dtype, 0
            if field is not None and not whole:
                dtype, offset = dtype[field], cast(Any, dtype.fields)[field][1]
            self.files.append(array.file)
            table.append((array.start + offset, array.stride, kinds.setdefault(dtype.base, len(kinds))))
        self.starts, self.strides, self.kinds = np.array(table, np.int64).T.copy()
        self.dtypes = list(kinds)
        """The distinct stored dtypes, which `kinds` numbers."""
        self.exact = not whole and self.dtypes == [columns[0].dtype]

    def find(self, sections: np.ndarray, rows: np.ndarray) -> tuple[list[File], np.ndarray | int, np.ndarray]:
        """For rows within sections: the files they use, and each row's file and offset."""
        if len(self.files) == 1:
            return self.files, 0, rows * self.strides[0] + self.starts[0]
        used = sorted(set(sections.tolist()))
        offsets = rows * self.strides[sections] + self.starts[sections]
        return [self.files[section] for section in used], np.array(used).searchsorted(sections), offsets


class ArrayReader(Reader):
    """Each section is an `ArraySet`. Rows of C-ordered, uncompressed arrays are read at their offsets."""

    def __init__(self, format: Format, sections: Sequence[ArraySet], context: OpenContext) -> None:
        self.format, self._describe = format.name, format.describe
        self._sections, self._context, self._storage = sections, context, context.storage
        self.shards = [shard for section in sections for shard in section.shards]
        self.columns = shared_columns(sections, context.columns)
        rows = sum(section.rows for section in sections)
        limits.enforce(rows, limits.DATASET_ROWS, "Rows in the dataset", "Use fewer shards.")
        sequential = any(array.sequential for section in sections for array in section.arrays.values())
        self.layout = Layout(
            np.array([section.rows for section in sections], np.int64),
            row_bytes=max(1, sum(section.rows * section.row_bytes for section in sections) // max(1, rows)),
            sequential=sequential,
            remote=any(shard.entry.file.remote for shard in self.shards),
            random_access=not sequential,
            flat=True,
        )
        self._text = [column.name for column in self.columns if has_text(column.dtype)]
        self._unverified: dict[int, str | None] = {
            number: None
            for number, section in enumerate(sections)
            if any(s.from_manifest for s in section.shards)
        }
        """Sections whose headers are still to be compared with the manifest, or what is wrong with them."""
        self._places = self._plan() if rows and not sequential else {}

    def _plan(self) -> dict[str, _ColumnOffsets]:
        sources = [section.source(self.columns[0].name) for section in self._sections if section.rows]
        # A field is one range only where a row is a single record, and worth a read only if that is large.
        least = _FIELD_READ_BYTES * len(self.columns)
        if any(field is not None and (array.row_shape or array.stride < least) for array, field in sources):
            return {FIELDS: _ColumnOffsets(self._sections, self.columns, whole=True)}
        return {column.name: _ColumnOffsets(self._sections, [column], whole=False) for column in self.columns}

    def placement(self) -> Placement | None:
        """None if the rows need converting or checking, which is better done once, into the cache."""
        checked = any(
            array.crc is not None and 0 < section.rows * self.layout.row_bytes <= _CHECKED_BYTES
            for section in self._sections
            for array in section.arrays.values()
        )
        exact = bool(self._places) and all(places.exact for places in self._places.values())
        if not exact or checked or self._text or not all(column.row_bytes for column in self.columns):
            return None
        numbers: dict[File, int] = {}
        edges, tables = self.layout.section_starts, {}
        for name, places in self._places.items():
            files = [numbers.setdefault(file, len(numbers)) for file in places.files]
            fields = [edges[:-1], edges[1:], np.array(files, np.int64), places.starts, places.strides]
            tables[name] = np.stack(fields, axis=1)
        return Placement(self._storage, list(numbers), self.columns, self.layout.rows, tables, self._confirm)

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if start >= stop:
            return
        self._confirm([section])
        sources = [self._sections[section].source(column.name) for column in self.columns]
        arrays = {id(array): array for array, _ in sources}
        stored_bytes = sum(array.stride for array in arrays.values())
        step = max(1, part_bytes // max(1, stored_bytes, sum(column.row_bytes for column in self.columns)))
        streams = {key: array.parts(self._storage, start, stop, step) for key, array in arrays.items()}
        for _ in range(start, stop, step):
            try:
                parts = {key: next(stream) for key, stream in streams.items()}
            except ChecksumError as error:
                self._unverified[section] = str(error)  # or `take` would hand out the same bytes unchecked
                raise DataError(str(error)) from None
            rows = {}
            for column, (array, field) in zip(self.columns, sources, strict=True):
                values = parts[id(array)] if field is None else parts[id(array)][field]
                if field is not None or array.header.fortran or values.dtype != column.dtype:
                    values = convert(values, destination({}, column, len(values)))
                rows[column.name] = values
            yield MarkedRows(rows, self._bad_text(rows))

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        if self.layout.sequential:
            return super().take(rows, out)
        taken = {column.name: destination(out, column, len(rows)) for column in self.columns}
        if not len(rows):
            return taken
        sections, within = self._split(rows)
        for name, places in self._places.items():
            if places.exact:
                read_rows(self._storage, *places.find(sections, within), taken[name])
            else:
                self._take_converting(places, sections, within, taken)
        if self._text and (causes := self._bad_text(taken)):
            raise BadRows(causes)
        return taken

    def _take_converting(
        self, places: _ColumnOffsets, sections: np.ndarray, within: np.ndarray, taken: Rows
    ) -> None:
        kinds = places.kinds[sections]
        for kind in np.unique(kinds):
            (chosen,) = np.nonzero(kinds == kind)
            array, field = self._sections[sections[chosen[0]]].source(places.columns[0].name)
            shape = array.row_shape if places.whole else places.columns[0].shape
            dtype = places.dtypes[kind]
            data = np.empty((len(chosen), dtype.itemsize * math.prod(shape)), np.uint8)
            read_rows(self._storage, *places.find(sections[chosen], within[chosen]), data)
            stored = np.ndarray((len(chosen), *shape), dtype, data)
            for column in places.columns:
                values = stored[column.name] if places.whole and field is not None else stored
                if len(chosen) == len(sections):
                    convert(values, taken[column.name])
                else:
                    taken[column.name][chosen] = convert(values, destination({}, column, len(chosen)))

    def region(self, column: str, shape: Sequence[int]) -> TakeRegion | None:
        places = self._places.get(column)
        if places is None or places.whole or len(places.dtypes) > 1 or column in self._text:
            return None
        if not (row_shape := places.columns[0].shape):
            return None
        region = RegionReader(places.dtypes[0], row_shape, shape, remote=self.layout.remote)

        def take(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
            return region.read(self._storage, *places.find(*self._split(rows)), starts)

        return take if region.saves else None

    def origins(self, row: int) -> list[Origin]:
        section = int(self.layout.section_of(np.array(row)))
        return [Origin(self._sections[section].path, row - int(self.layout.section_starts[section]))]

    def _split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's section, and its number there."""
        rows = np.asarray(rows, np.int64)
        if len(rows) and rows.view(np.uint64).max() >= self.layout.rows:  # so negative ones are caught too
            raise IndexError("A row number lies outside the dataset.")
        sections = self.layout.section_of(rows)
        if self._unverified:
            self._confirm(sorted(set(sections.tolist())))
        return sections, rows - self.layout.section_starts[sections]

    def _confirm(self, sections: Sequence[int]) -> None:
        for section in sections:
            if section not in self._unverified:
                continue
            if problem := self._unverified.get(section):
                raise DataError(problem)
            for shard in self._sections[section].shards:
                real = self._describe(shard.entry, self._context)
                if (real.header, real.content_hash) != (shard.header, shard.content_hash):
                    raise DataError(
                        f"Shard {shard.entry.path!r} is not what its manifest says. "
                        "Run `batchwire index` again."
                    )
            if self._unverified.get(section) is None:
                self._unverified.pop(section, None)

    def _bad_text(self, rows: Rows) -> dict[int, str]:
        return {
            place: f"column {name!r} holds a string that is not Unicode."
            for name in self._text
            for place in np.flatnonzero(invalid_text(rows[name])).tolist()
        }
