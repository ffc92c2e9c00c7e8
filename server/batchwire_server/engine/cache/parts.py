"""Decoded rows as the cache keeps them, and gathering from many such parts at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Kind, Rows
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire._shared.columns.ragged import decode_ragged
from batchwire_server.base import counters, kernel
from batchwire_server.base.rows import Destinations, destination, groups
from batchwire_server.engine.cache.row_sizes import outline
from batchwire_server.engine.cache.spill import Spill, SpillExtent

ARRAY_BYTES = 512  # of the objects behind one Arrow array, which add up in a wide table


@dataclass(frozen=True)
class Part:
    """Consecutive rows of one block, in memory or spilled."""

    start: int
    count: int
    records: np.ndarray | SpillExtent
    others: pa.RecordBatch | SpillExtent | None
    sizes: np.ndarray | None = None
    """The `outline` of its rows in `others`."""

    @classmethod
    def pack(cls, groups: ColumnGroups, rows: Rows, start: int) -> "Part":
        count = len(rows[groups.columns[0].name])
        dense = [
            kernel.as_bytes(np.ascontiguousarray(groups.checked(column, rows[column.name], count)))
            for column in groups.dense
        ]
        others = groups.arrow(rows, count) if groups.others else None
        sizes = outline(others, start) if groups.others and count else None
        return cls(start, count, kernel.interleave(dense, count), others, sizes)

    @property
    def memory_bytes(self) -> int:
        records = self.records.nbytes if isinstance(self.records, np.ndarray) else 0
        if not isinstance(self.others, pa.RecordBatch):
            return records
        return records + self.others.get_total_buffer_size() + ARRAY_BYTES * self.others.num_columns

    def spilled(self, spill: Spill) -> "Part":
        part = self
        if isinstance(self.records, np.ndarray) and self.records.nbytes:
            part = replace(part, records=spill.write(self.records.reshape(-1).data))
        if isinstance(self.others, pa.RecordBatch):
            part = replace(part, others=spill.write(memoryview(self.others.serialize())))
        return part


class Gatherer:
    """Takes any rows from a set of parts. A row that none of them holds is an error, never a gap."""

    def __init__(self, groups: ColumnGroups, parts: Sequence[Part]) -> None:
        self._groups, self._parts = groups, sorted(parts, key=lambda part: part.start)
        self._starts = np.array([part.start for part in self._parts], np.int64)
        self._counts = np.array([part.count for part in self._parts], np.int64)
        held = {part.start: part.records for part in self._parts if isinstance(part.records, np.ndarray)}
        self._memory = kernel.InterleavedRows(list(held), list(held.values()), groups.stride)
        self._files: list[int] = []
        # For each part, its spill file's place in `_files` (-1 if it is in memory) and its offset there.
        self._extents = np.full((len(parts), 2), -1, np.int64)
        for number, part in enumerate(self._parts):
            if isinstance(part.records, SpillExtent):
                if part.records.file.fd not in self._files:
                    self._files.append(part.records.file.fd)
                self._extents[number] = self._files.index(part.records.file.fd), part.records.offset

    def take(self, rows: np.ndarray, out: Destinations) -> Rows:
        found: Rows = {column.name: destination(out, column, len(rows)) for column in self._groups.dense}
        fields, offset = [], 0
        for column in self._groups.dense:
            fields.append((offset, kernel.as_bytes(found[column.name])))
            offset += column.row_bytes
        if self._files:
            records = kernel.InterleavedRows([0], [self._read_records(rows)], self._groups.stride)
            records.gather(np.arange(len(rows)), fields)
        elif fields:
            self._memory.gather(rows, fields)
        if self._groups.others:
            for column, array in zip(self._groups.others, self._take_others(rows).columns, strict=True):
                found[column.name] = array if column.kind is Kind.ARROW else decode_ragged(array)
        return found

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """About the bytes of each row's columns that are not dense."""
        if not self._groups.others:
            return np.zeros_like(rows)
        starts, sizes = self._outline
        return sizes[starts.searchsorted(rows, "right") - 1]

    @cached_property
    def _outline(self) -> np.ndarray:
        return np.concatenate([part.sizes for part in self._parts if part.sizes is not None], axis=1)

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        part = self._starts.searchsorted(rows, "right") - 1
        local = rows - self._starts[part]
        if (part < 0).any() or (local >= self._counts[part]).any():
            raise IndexError("A row is not among the parts.")
        return part, local

    def _read_records(self, rows: np.ndarray) -> np.ndarray:
        stride = self._groups.stride
        records = np.empty((len(rows), stride), np.uint8)
        part, local = self._locate(rows)
        file, offset = self._extents[part].T
        spilled = file >= 0
        held = np.empty((len(rows) - spilled.sum(), stride), np.uint8)
        self._memory.gather(rows[~spilled], [(0, held)])
        records[~spilled] = held
        ranges = np.stack(
            [file, offset + local * stride, np.full_like(file, stride), np.arange(len(rows)) * stride], 1
        )
        with counters.waiting_for_storage():
            kernel.read_ranges(self._files, [(0, 0)] * len(self._files), ranges[spilled], records.reshape(-1))
        return records

    def _take_others(self, rows: np.ndarray) -> pa.RecordBatch:
        part, local = self._locate(rows)
        pieces, order, numbers = [], [], np.arange(len(rows))
        for number, places in groups(part):
            others, wanted = self._parts[number].others, local[places]
            if isinstance(others, SpillExtent):
                others = pa.ipc.read_record_batch(others.view(), self._groups.schema)
            assert others is not None
            # A slice is far cheaper than a take, but would keep a spilled part mapped.
            lone = len(wanted) == 1 and others is self._parts[number].others
            pieces.append(others.slice(wanted[0], 1) if lone else others.take(wanted))
            order.append(numbers[places])
        if len(pieces) == 1:
            return pieces[0]
        pieces = [pa.concat_batches(pieces)]  # so that there are never three copies
        return pieces[0].take(np.concatenate(order).argsort())
