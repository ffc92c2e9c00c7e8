"""Decoded rows as the cache keeps them, and gathering from many such parts at once."""

import operator
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Kind, Rows
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire._shared.columns.ragged import decode_ragged
from batchwire_server.base import counters, kernel
from batchwire_server.base.kernel.varying import PLACE, RowCodec, codec_for
from batchwire_server.base.limits import MIB
from batchwire_server.base.rows import BadRows, Destinations, causes_of, destination, groups
from batchwire_server.engine.cache.row_sizes import size_changes
from batchwire_server.engine.cache.spill import Spill, SpillExtent, in_page_cache

ARRAY_BYTES = 512  # of the objects behind one Arrow array, which add up in a wide table
SAMPLED_ROWS = 64  # of a take, to tell whether spilled rows are still in the page cache
SMALL_ROW_BYTES = 2048  # below this, a system call for each spilled row would cost more than decoding it

_codecs: weakref.WeakKeyDictionary[ColumnGroups, RowCodec | None] = weakref.WeakKeyDictionary()


def _codec(groups: ColumnGroups) -> RowCodec | None:
    """What packs the columns that are not dense. With none, they stay in Arrow."""
    if groups not in _codecs:
        _codecs[groups] = codec_for(groups.schema)
    return _codecs[groups]


@dataclass(frozen=True)
class Part:
    """Consecutive rows of one block, in memory or spilled."""

    start: int
    count: int
    records: np.ndarray | SpillExtent
    """Each row's dense columns, and then its `PLACE` in `others` if those are packed."""
    others: np.ndarray | pa.RecordBatch | SpillExtent | None
    """The columns that are not dense: packed row by row where they have a codec, and else in Arrow."""
    sizes: np.ndarray | None = None
    """The `size_changes` of its rows in `others`."""
    causes: Mapping[int, str] | None = None
    """What is wrong with its bad rows, by place."""

    @classmethod
    def pack(cls, groups: ColumnGroups, rows: Rows, start: int) -> "Part":
        count = len(rows[groups.columns[0].name])
        dense = [np.ascontiguousarray(groups.checked(c, rows[c.name], count)) for c in groups.dense]
        others = groups.arrow(rows, count) if groups.others else None
        sizes = size_changes(others, start) if groups.others and count else None
        if codec := _codec(groups):
            others, places = codec.pack(others)
            dense.append(places)
        elif others is not None and others.get_total_buffer_size() > 2 * others.nbytes + MIB:
            others = others.take(np.arange(count))  # or a few rows would keep all their neighbours in memory
        return cls(start, count, kernel.interleave(dense, count), others, sizes, causes_of(rows))

    @property
    def memory_bytes(self) -> int:
        arrays = sum(held.nbytes for held in (self.records, self.others) if isinstance(held, np.ndarray))
        if not isinstance(self.others, pa.RecordBatch):
            return arrays
        return arrays + self.others.get_total_buffer_size() + ARRAY_BYTES * self.others.num_columns

    @cached_property
    def entry(self) -> bytes:
        """Its row in a `Gatherer`'s table: its first row, the row after its last, and its two arrays'
        places."""
        places = _place_of(self.records) + _place_of(self.others)
        return np.array([self.start, self.start + self.count, *places], np.int64).tobytes()

    def spilled(self, spill: Spill) -> "Part":
        part = self
        if isinstance(self.records, np.ndarray) and self.records.nbytes:
            part = replace(part, records=spill.write(self.records.reshape(-1).data))
        if isinstance(self.others, pa.RecordBatch):
            part = replace(part, others=spill.write(memoryview(self.others.serialize())))
        elif isinstance(self.others, np.ndarray) and self.others.nbytes:
            part = replace(part, others=spill.write(self.others.data))
        return part


def _place_of(array: object) -> list[int]:
    """Its address, its size, and the descriptor and the offset of its spill file, or -1 and 0."""
    if isinstance(array, SpillExtent):
        return [
            array.file.address and array.file.address + array.offset,
            array.nbytes,
            array.file.fd,
            array.offset,
        ]
    return [array.ctypes.data, array.nbytes, -1, 0] if isinstance(array, np.ndarray) else [0, 0, -1, 0]


class Locations:
    """Where one array of each part lies: in memory, or in a spill file. The parts keep them there."""

    def __init__(self, places: np.ndarray, most_mapped_bytes: int) -> None:
        self.addresses, self.nbytes, self._file, self._offset = places.T
        spilled = self._file >= 0
        self.any_spilled = bool(spilled.any())
        self._mapped = most_mapped_bytes > 0 and bool(self.addresses[spilled].all())
        # Pages that are read through a map stay in the process's resident size until their part goes.
        self._modest = self.nbytes[spilled].sum() <= most_mapped_bytes

    def at_hand(self, part: np.ndarray, starts: np.ndarray, row_bytes: float) -> bool:
        """Whether to use these bytes where they lie. Through a map, a disk would read one at a time."""
        if not (self._mapped and (self._modest or row_bytes < SMALL_ROW_BYTES)):
            return False
        return in_page_cache((self.addresses[part] + starts)[self._file[part] >= 0])

    def spilled(self, part: np.ndarray) -> np.ndarray:
        return self._file[part] >= 0

    def read(self, part: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """These stretches of spilled arrays, one after another."""
        out = np.empty(lengths.sum(), np.uint8)
        fds, numbers = np.unique(self._file[part], return_inverse=True)
        ranges = [numbers, self._offset[part] + starts, lengths, lengths.cumsum() - lengths]
        with counters.waiting_for_storage():
            kernel.read_ranges(fds.tolist(), [(0, 0)] * len(fds), np.stack(ranges, 1), out)
        return out


class Gatherer:
    """Takes any rows from a set of parts. A row that none of them holds is an error, never a gap."""

    def __init__(self, groups: ColumnGroups, parts: Sequence[Part], most_mapped_bytes: int = 0) -> None:
        """`most_mapped_bytes` bounds the spilled rows that are read through maps, unless they are small."""
        self._groups, self._parts = groups, _without_covered(parts)
        self._codec = _codec(groups)
        self._stride = groups.stride + (PLACE.itemsize if self._codec else 0)
        table = np.frombuffer(b"".join([part.entry for part in self._parts]), np.int64).reshape(-1, 10)
        self._starts, self._stops = table[:, :2].T.copy()
        self._records = Locations(table[:, 2:6], most_mapped_bytes)
        self._packed = Locations(table[:, 6:], most_mapped_bytes)
        self._memory = kernel.InterleavedRows(table[self._records.addresses != 0, :3], self._stride)
        """The records that are in memory or mapped."""
        self._causes = {p.start + n: cause for p in parts if p.causes for n, cause in p.causes.items()}

    def holds(self, rows: np.ndarray) -> bool:
        part = kernel.last_at_or_before(self._starts, rows)
        return bool(self._parts) and bool(((part >= 0) & (rows < self._stops[part])).all())

    def take(self, rows: np.ndarray, out: Destinations) -> Rows:
        if self._causes and len(bad := np.flatnonzero(np.isin(rows, list(self._causes)))):
            raise BadRows({place: self._causes[rows[place]] for place in bad.tolist()})
        found: Rows = {column.name: destination(out, column, len(rows)) for column in self._groups.dense}
        fields = list(zip(self._groups.offsets, found.values(), strict=True))
        if self._codec:
            places = np.empty(len(rows), PLACE)
            fields.append((self._groups.stride, places))
        if fields:
            self._gather(rows, fields)
        if self._groups.others:
            arrays = self._unpack(rows, places) if self._codec else self._take_arrow(rows).columns
            for column, array in zip(self._groups.others, arrays, strict=True):
                found[column.name] = array if column.kind is Kind.ARROW else decode_ragged(array)
        return found

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """About the bytes of each row's columns that are not dense."""
        if not self._groups.others:
            return np.zeros_like(rows)
        starts, sizes = self._size_changes
        return sizes[kernel.last_at_or_before(starts, rows)]

    @cached_property
    def _size_changes(self) -> np.ndarray:
        return np.concatenate([part.sizes for part in self._parts if part.sizes is not None], axis=1)

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        part = kernel.last_at_or_before(self._starts, rows)
        if (part < 0).any() or (rows >= self._stops[part]).any():
            raise IndexError("A row is not among the parts.")
        return part, rows - self._starts[part]

    def _gather(self, rows: np.ndarray, fields: Sequence[tuple[int, np.ndarray]]) -> None:
        if self._records.any_spilled:
            part, local = self._locate(rows[_sample(len(rows))])
            if not self._records.at_hand(part, local * self._stride, self._stride):
                read = self._read_records(rows)
                records = kernel.InterleavedRows(np.array([[0, len(rows), read.ctypes.data]]), self._stride)
                records.gather(np.arange(len(rows)), fields)
                return
        self._memory.gather(rows, fields)

    def _read_records(self, rows: np.ndarray) -> np.ndarray:
        stride, (part, local) = self._stride, self._locate(rows)
        records, spilled = np.empty((len(rows), stride), np.uint8), self._records.spilled(part)
        held = np.empty((len(rows) - spilled.sum(), stride), np.uint8)
        self._memory.gather(rows[~spilled], [(0, held)])
        records[~spilled] = held
        read = self._records.read(part[spilled], local[spilled] * stride, np.full(spilled.sum(), stride))
        records[spilled] = read.reshape(-1, stride)
        return records

    def _unpack(self, rows: np.ndarray, places: np.ndarray) -> list[pa.Array]:
        assert self._codec
        packed, (part, _) = self._packed, self._locate(rows)
        starts, lengths = places["start"].astype(np.int64), places["length"].astype(np.int64)
        if (starts + lengths > packed.nbytes[part]).any():
            raise IndexError("A row lies outside its part.")
        addresses, sample = packed.addresses[part] + starts, _sample(len(rows))
        if packed.any_spilled and not packed.at_hand(part[sample], starts[sample], lengths.mean()):
            spilled = packed.spilled(part)
            read = packed.read(part[spilled], starts[spilled], lengths[spilled])
            addresses[spilled] = read.ctypes.data + lengths[spilled].cumsum() - lengths[spilled]
        return self._codec.unpack(addresses, lengths)

    def _take_arrow(self, rows: np.ndarray) -> pa.RecordBatch:
        part, local = self._locate(rows)
        pieces, order, numbers = [], [], np.arange(len(rows))
        for number, places in groups(part):
            others, wanted = self._parts[number].others, local[places]
            if isinstance(others, SpillExtent):
                others = pa.ipc.read_record_batch(others.view(), self._groups.schema)
            assert isinstance(others, pa.RecordBatch)
            # A slice is far cheaper than a take, but would keep a spilled part on disk.
            lone = len(wanted) == 1 and others is self._parts[number].others
            pieces.append(others.slice(wanted[0], 1) if lone else others.take(wanted))
            order.append(numbers[places])
            if isinstance(extent := self._parts[number].others, SpillExtent):
                extent.unmap_pages()
        if len(pieces) == 1:
            return pieces[0]
        pieces = [pa.concat_batches(pieces)]  # so that there are never three copies
        return pieces[0].take(np.concatenate(order).argsort())


def _without_covered(parts: Sequence[Part]) -> list[Part]:
    """In order, and each reaching further than the one before. Blocks of chosen ranges may overlap."""
    kept, reached = [], 0
    for part in sorted(parts, key=operator.attrgetter("start")):
        if part.start + part.count > reached:
            kept.append(part)
            reached = part.start + part.count
    return kept


def _sample(count: int) -> slice:
    return slice(0, count, max(1, count // SAMPLED_ROWS))
