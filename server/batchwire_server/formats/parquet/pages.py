"""Decodes lists of numbers, such as tokens, straight from their pages.

pyarrow expands two levels for every value, which takes it longer than the values do. Here only the levels
that differ from the usual are looked at. Whatever is unusual or damaged is left to pyarrow, to decode or to
refuse, so this module reports no errors. Field numbers are those of parquet.thrift.
"""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns.arrow_types import is_any_list, scalar_form
from batchwire_server.base.allocator import to_fill
from batchwire_server.base.kernel.compiled import load
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.formats.parquet import thrift
from batchwire_server.formats.parquet.footer import Leaf
from batchwire_server.formats.parquet.thrift import ColumnChunk
from batchwire_server.formats.row_groups.header import PYARROW_ERRORS

native = load("base.kernel._bit_runs")

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _BIT_PACKED, _RLE_DICTIONARY = 0, 2, 3, 4, 8
_ENCODINGS = {_PLAIN, _PLAIN_DICTIONARY, _RLE, _BIT_PACKED, _RLE_DICTIONARY}
_CODECS = {0: None, 1: "snappy", 6: "zstd"}
_ALL_CODECS = _CODECS | {2: "gzip", 4: "brotli", 7: "lz4_raw"}
_STORED: dict[str, np.dtype] = {
    "INT32": np.dtype("i4"),
    "INT64": np.dtype("i8"),
    "FLOAT": np.dtype("f4"),
    "DOUBLE": np.dtype("f8"),
}
_LEAST_PAGE_VALUES = 8192  # with fewer, the Python here costs more than it saves
_LEAST_VALUES = 4 * _LEAST_PAGE_VALUES

HEAD_BYTES = 144 * KIB
"""What `decode_head` needs after the dictionary: a page's levels, and the first of zstd's blocks."""
_HEAD_DECOMPRESSED_BYTES = 96 * KIB
_ZSTD_HAS_CHECKSUM = 4
_LEVEL_BYTES = 16 * MIB
_MOST_LISTS = 1 << 21  # in a page whose rows are measured
_DECLINED = (*PYARROW_ERRORS, LookupError, TypeError, AttributeError, RecursionError, StopIteration)


class _Page(NamedTuple):
    """A data page, decompressed."""

    slots: int
    """Its values, and its empty and null lists."""
    repetitions: memoryview
    definitions: memoryview
    encoding: int
    values: memoryview


def suits(field: pa.Field, leaf: Leaf, chunk: ColumnChunk) -> bool:
    """Whether the footer suggests that `decode` can decode this chunk, and gain by it."""
    if not (
        native and is_any_list(field.type) and chunk.values >= _LEAST_VALUES and leaf.physical in _STORED
    ):
        return False
    kind, stored = field.type.value_type, _STORED[leaf.physical]
    levels = 1, field.nullable + 1 + field.type.value_field.nullable
    if stored.kind == "i":
        fits = t.is_integer(kind) and kind.byte_width <= stored.itemsize
    else:
        fits = t.is_floating(kind) and kind.byte_width == stored.itemsize
    known = chunk.codec in _CODECS and _ENCODINGS.issuperset(chunk.encodings)
    return fits and known and levels == (leaf.repetition, leaf.definition)


def decode(data: np.ndarray, field: pa.Field, leaf: Leaf, chunk: ColumnChunk, rows: int) -> pa.Array | None:
    """What pyarrow would make of a chunk that `suits`, given its bytes. None if it is left to pyarrow."""
    try:
        return _ChunkDecoder(leaf, chunk, rows).array(data.data, field)
    except _DECLINED:
        return None


def decode_head(
    data: np.ndarray, field: pa.Field, leaf: Leaf, chunk: ColumnChunk, rows: int, *, values: int
) -> pa.Array | None:
    """As `decode`, but only enough rows to hold about so many values, from only the chunk's first bytes."""
    try:
        return _HeadDecoder(leaf, chunk, rows, values).array(data.data, field)
    except _DECLINED:
        return None


def longest_row(data: np.ndarray, leaf: Leaf, chunk: ColumnChunk) -> int:
    """The slots of the longest row in a chunk of lists, from its levels alone. At worst it says too few."""
    longest = start = slots = 0
    with suppress(*_DECLINED):
        _require(native)
        for page in _LevelReader(leaf, chunk, 0)._pages(data.data):
            lists = _Unusual(leaf.repetition, min(page.slots, _MOST_LISTS))
            lists.add(page.repetitions, slots, page.slots)
            places, levels = lists.places_and_levels()
            slots += page.slots
            bounds = np.concatenate([[start], places[levels == 0], [slots]])
            longest, start = max(longest, int(np.diff(bounds).max())), bounds[-2]
    return longest


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("This chunk is left to pyarrow.")


class _Unusual:
    """The slots whose level is not the greatest: the starts of rows, or else the slots with no value."""

    def __init__(self, greatest: int, most: int) -> None:
        self._greatest, self._found, self._count = greatest, np.empty((most, 2), np.int64), 0

    def add(self, levels: memoryview, first: int, slots: int) -> int:
        """Looks through one page's levels, and returns how many it found."""
        assert native
        bits, room = self._greatest.bit_length(), self._found[self._count :]
        count: int = native.find_unusual(levels, bits, slots, self._greatest, first, room)
        _require(count >= 0)
        self._count += count
        return count

    def keep_before(self, slot: int) -> int:
        """Forgets those from this slot on, and returns how many are left."""
        self._count = int(self.places_and_levels()[0].searchsorted(slot))
        return self._count

    def places_and_levels(self) -> np.ndarray:
        return np.ascontiguousarray(self._found[: self._count].T)


class _ChunkDecoder:
    """Decodes one chunk, once."""

    _may_stop_short = False
    """Whether its bytes may end in the middle of a page."""

    def __init__(self, leaf: Leaf, chunk: ColumnChunk, rows: int) -> None:
        self._leaf, self._slots, self._rows = leaf, chunk.values, rows
        name = _ALL_CODECS[chunk.codec]
        self._codec = pa.Codec(name) if name else None
        self._dictionary = memoryview(b"")
        self._starts, self._gaps = _Unusual(leaf.repetition, rows), _Unusual(leaf.definition, rows)

    def array(self, data: memoryview, field: pa.Field) -> pa.Array:
        kind = field.type.value_type
        form = scalar_form(kind)
        assert form
        values = self._values(data).view(_STORED[self._leaf.physical])
        values = values.view(form[0]) if values.itemsize == form[0].itemsize else values.astype(form[0])
        return self._lists(pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)], 0), field)

    def _values(self, data: memoryview) -> np.ndarray:
        width, slots, filled = self._leaf.width, 0, 0
        out = to_fill(self._slots * width)
        for number, page in enumerate(self._pages(data)):
            _require(0 < page.slots <= self._slots - slots and slots >= (number - 2) * _LEAST_PAGE_VALUES)
            self._starts.add(page.repetitions, slots, page.slots)
            size = (page.slots - self._gaps.add(page.definitions, slots, page.slots)) * width
            self._fill(out[filled : filled + size], page)
            slots, filled = slots + page.slots, filled + size
        _require(slots == self._slots)
        return out[:filled]

    def _fill(self, target: np.ndarray, page: _Page) -> None:
        assert native
        if page.encoding == _PLAIN:
            target[:] = np.frombuffer(page.values, np.uint8, len(target))
            return
        _require(page.encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY))
        _require(native.look_up(page.values[1:], page.values[0], self._dictionary, self._leaf.width, target))

    def _lists(self, values: pa.Array, field: pa.Field) -> pa.Array:
        kind, (gaps, levels) = field.type, self._gaps.places_and_levels()
        bounds = np.append(self._starts.places_and_levels()[0], self._slots)
        # A slot with no value must be a whole row, which is then empty or null. Any other is a null element.
        bare: np.ndarray = np.asarray(bounds.searchsorted(gaps))
        empty_level = int(field.nullable)
        _require(len(bounds) == self._rows + 1 and bounds[0] == 0 and (levels <= empty_level).all())
        _require((bounds[bare] == gaps).all() and (bounds[bare + 1] == gaps + 1).all())
        offsets, rows, validity = bounds - gaps.searchsorted(bounds), self._rows, None
        if len(nulls := bare[levels < empty_level]):
            valid = np.ones(rows, bool)
            valid[nulls] = False
            validity = pa.py_buffer(np.packbits(valid, bitorder="little"))
        if t.is_fixed_size_list(kind):
            _require((np.diff(offsets) == kind.list_size).all() and not len(nulls))
            return pa.Array.from_buffers(kind, rows, [None], 0, children=[values])
        _require(len(values) < 2**31)
        offsets = offsets if t.is_large_list(kind) else offsets.astype(np.int32)
        return pa.Array.from_buffers(
            kind, rows, [validity, pa.py_buffer(offsets)], len(nulls), children=[values]
        )

    def _pages(self, data: memoryview) -> Iterator[_Page]:
        """The data pages. It keeps the dictionary that comes before them."""
        at = 0
        while at < len(data):
            first = at == 0
            header, at = thrift.page_header(data, at)
            kind, size, stored = header[1], header[2], data[at : at + header[3]]
            _require(len(stored) == header[3] or (self._may_stop_short and header[3] > 0))
            _require(0 <= size <= 2 * self._slots * max(self._leaf.width, 4) + 64 * KIB)
            _require(4 not in header or zlib.crc32(stored) == header[4] % 2**32)
            at += len(stored)
            if kind == _DICTIONARY_PAGE:
                _require(first and header[7][2] in (_PLAIN, _PLAIN_DICTIONARY))
                self._dictionary = self._decompressed(stored, size)
                _require(len(self._dictionary) == header[7][1] * self._leaf.width)
            elif kind == _DATA_PAGE:
                yield self._page(header[5], self._body(stored, size))
            else:
                _require(kind == _DATA_PAGE_V2)
                yield self._page_v2(header[8], stored, size, header[3])

    def _page(self, header: dict[int, Any], body: memoryview) -> _Page:
        levels = []
        _require(header[3] == header[4] == _RLE)
        for _ in range(2):
            end = 4 + int.from_bytes(body[:4], "little")
            _require(end <= len(body))
            levels.append(body[4:end])
            body = body[end:]
        return _Page(header[1], levels[0], levels[1], header[2], body)

    def _page_v2(self, header: dict[int, Any], stored: memoryview, size: int, stored_size: int) -> _Page:
        middle, end = header[6], header[6] + header[5]
        _require(0 <= middle <= end <= min(len(stored), size) and header[2] >= 0 and header[3] >= 0)
        if header.get(7) is False:
            _require(stored_size == size)
            values = stored[end:]
        else:
            values = self._body(stored[end:], size - end)
        return _Page(header[1], stored[:middle], stored[middle:end], header[4], values)

    def _body(self, stored: memoryview, size: int) -> memoryview:
        """What a data page has compressed."""
        return self._decompressed(stored, size)

    def _decompressed(self, stored: memoryview, size: int) -> memoryview:
        if self._codec is None:
            _require(len(stored) == size)
            return stored
        # Given too much room, zstd fails, but snappy leaves the rest unwritten. It starts with its size.
        _require(self._codec.name != "snappy" or thrift.varint(stored, 0)[0] == size)
        return memoryview(self._codec.decompress(stored, size)).cast("B")


class _LevelReader(_ChunkDecoder):
    """Gives pages of which only the start is decompressed, where the levels lie, if the codec allows."""

    def _decompressed(self, stored: memoryview, size: int) -> memoryview:
        if size <= _LEVEL_BYTES or self._codec is None or self._codec.name not in ("zstd", "gzip", "brotli"):
            return super()._decompressed(stored, size)
        with pa.CompressedInputStream(pa.BufferReader(stored), self._codec.name) as stream:
            return memoryview(stream.read(_LEVEL_BYTES))


class _HeadDecoder(_ChunkDecoder):
    """Decodes the first few rows of the first page, of which it decompresses little if the codec allows."""

    _may_stop_short = True

    def __init__(self, leaf: Leaf, chunk: ColumnChunk, rows: int, values: int) -> None:
        super().__init__(leaf, chunk, rows)
        self._wanted = values

    def _values(self, data: memoryview) -> np.ndarray:
        page = next(self._pages(data))
        _require(0 < page.slots <= self._slots)
        self._starts.add(page.repetitions, 0, page.slots)
        self._gaps.add(page.definitions, 0, page.slots)
        starts = self._starts.places_and_levels()[0]
        self._slots = int(starts[starts.searchsorted(self._wanted)])  # a row ends only where another starts
        self._rows = self._starts.keep_before(self._slots)
        size = (self._slots - self._gaps.keep_before(self._slots)) * self._leaf.width
        _require(self._rows and size <= HEAD_BYTES)
        self._fill(out := np.empty(size, np.uint8), page)
        return out

    def _body(self, stored: memoryview, size: int) -> memoryview:
        if self._codec is None:
            return stored
        if self._codec.name != "zstd" or size <= HEAD_BYTES or stored[4] & _ZSTD_HAS_CHECKSUM:
            return self._decompressed(stored, size)
        with pa.CompressedInputStream(pa.BufferReader(stored), "zstd") as stream:
            return memoryview(stream.read(_HEAD_DECOMPRESSED_BYTES))
