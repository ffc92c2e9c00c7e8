"""Some rows of a row group, decoded from only their own pages.

It serves groups whose bytes lie nearly all in *heavy* leaves of strings or bytes, as the Hub's images and
sounds do. The other leaves are *light*: they are decoded whole, and remembered for the next time. pyarrow
decodes the pages, from a stand-in for the file in which they come at the start of their chunk.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_server.base.allocator import to_fill
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.rows import runs
from batchwire_server.formats.parquet import thrift
from batchwire_server.formats.parquet.fetching import FetchedColumns, StandInFile
from batchwire_server.formats.parquet.footer import Footer, Leaf, decoded_bytes
from batchwire_server.formats.parquet.thrift import ColumnChunk
from batchwire_server.formats.reader import OpenContext
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.storage import File

LIGHT_SHARE, MOST_LIGHT_BYTES = 16, 16 * MIB
LEAST_PAGES, MOST_PAGES = 4, 1 << 14
_HEADER_BYTES, _BUFFER_BYTES = 16 * KIB, 64 * KIB
_DATA_PAGE_HEADERS = {0: (5, 1, 2), 3: (8, 3, 4)}
"""By a page's type, the field numbers of its own header, and of the rows and the encoding in that."""
_DAMAGED = (LookupError, TypeError, AttributeError, RecursionError, ValueError)


class PageTable(NamedTuple):
    """Each array has an entry for each data page of a chunk, and then one for the chunk's end."""

    offsets: np.ndarray
    first_rows: np.ndarray


class PagedGroup:
    """Some columns of one row group. It raises `ValueError` for anything damaged."""

    def __init__(
        self, file: File, footer: Footer, number: int, names: Sequence[str], context: OpenContext
    ) -> None:
        self._file, self._footer, self._number, self._context = file, footer, number, context
        self._rows, self._chunks = footer.groups[number]
        self._names, leaves = names, [leaf for name in names for leaf in footer.leaves[name]]
        sizes = {leaf: decoded_bytes(leaf, self._chunks[leaf.number]) for leaf in leaves}
        least = sum(sizes.values()) // LIGHT_SHARE
        heavy = [leaf for leaf in leaves if sizes[leaf] > least and self._can_be_paged(leaf)]
        self._light = tuple(leaf for leaf in leaves if leaf not in heavy)
        suits = sum(map(sizes.__getitem__, self._light)) <= min(least, MOST_LIGHT_BYTES)
        suits = suits and not any(leaf.physical == "INT96" for leaf in leaves)  # which must be checked whole
        tables = {leaf: table for leaf in heavy if suits and (table := self._table(leaf))}
        self.tables = tables if len(tables) == len(heavy) else {}
        """Of the heavy leaves. Empty if the group can only be read whole."""

    @property
    def page_rows(self) -> int:
        return max((int(np.median(np.diff(table.first_rows))) for table in self.tables.values()), default=0)

    def parts(self, starts: np.ndarray, stops: np.ndarray, part_bytes: int) -> Iterator[tuple[int, Arrays]]:
        """These ascending ranges of rows, each in one part or more."""
        row_bytes = (
            sum(self._chunks[leaf.number].uncompressed_bytes for leaf in self.tables) // self._rows + 1
        )
        most = max(part_bytes // row_bytes, self.page_rows)
        cut = [
            (at, min(at + most, stop))
            for start, stop in zip(starts, stops, strict=True)
            for at in range(start, stop, most)
        ]
        (starts, stops), light = np.array(cut).T, self._decoded_light()
        for run in runs(stops - starts, most):
            heavy = [self._decode(leaf, starts[run], stops[run]) for leaf in self.tables]
            for start, stop, *own in zip(starts[run].tolist(), stops[run].tolist(), *heavy, strict=True):
                pieces = [*((name, array[start:stop]) for name, array in light.items()), *own]
                yield (
                    start,
                    {name: self._joined(name, [a for n, a in pieces if n == name]) for name in self._names},
                )

    def _can_be_paged(self, leaf: Leaf) -> bool:
        """It must be a column of its own, or a field of a plain struct."""
        kind = self._footer.schema.field(leaf.path[0]).type
        placed = len(leaf.path) == 1 or (len(leaf.path) == 2 and pa.types.is_struct(kind))
        return placed and leaf.physical == "BYTE_ARRAY" and not leaf.repetition

    def _table(self, leaf: Leaf) -> PageTable | None:
        """None unless the pages are small, and the dictionary too."""
        key, chunk = ("pages", self._file, self._number, leaf.number), self._chunks[leaf.number]
        if (found := self._context.memos.get(key)) is None:
            try:
                pages = list(itertools.islice(self._pages(chunk), MOST_PAGES + 1))
                found = np.array([*pages, (chunk.stop, self._rows)], np.int64).T
            except (*_DAMAGED, OverflowError):  # which decoding the whole group will report, if it matters
                found = np.zeros((2, 1), np.int64)
            self._context.memos.put(key, found, KIB + found.nbytes)
        table = PageTable(*found)
        sizes = np.diff(table.offsets, prepend=chunk.start)
        sound = table.first_rows[0] == 0 and (np.diff(found) > 0).all() and sizes[0] >= 0
        small = LEAST_PAGES <= len(sizes) - 1 <= MOST_PAGES and 4 * sizes.max() <= chunk.stop - chunk.start
        return table if sound and small else None

    def _pages(self, chunk: ColumnChunk) -> Iterator[tuple[int, int]]:
        """Each data page's offset and first row, from the offset index or else from the pages' headers."""
        storage, (index_at, index_bytes) = self._context.storage, chunk.page_index
        if 0 < index_bytes <= min(64 * MOST_PAGES, self._file.size - index_at):
            index, _ = thrift.page_header(storage.read(self._file, index_at, index_bytes).tobytes(), 0)
            yield from ((page[1], page[3]) for page in index[1])
            return
        at, row = chunk.start, 0
        while at < chunk.stop:
            header, size = thrift.page_header(
                storage.read(self._file, at, min(_HEADER_BYTES, chunk.stop - at)).data, 0
            )
            if header[1] in _DATA_PAGE_HEADERS:
                yield at, row
                row += _rows_and_encoding(header)[0]
            at += size + max(header[3], 0)
        if row != self._rows:
            raise ValueError("its pages do not hold its rows")

    def _decode(self, leaf: Leaf, starts: np.ndarray, stops: np.ndarray) -> list[tuple[str, pa.Array]]:
        """For each range, the leaf's column with only that leaf."""
        (offsets, first_rows), chunk = self.tables[leaf], self._chunks[leaf.number]
        firsts, ends = first_rows.searchsorted(starts, "right") - 1, first_rows.searchsorted(stops)
        pages = np.unique(np.concatenate(list(map(np.arange, firsts, ends))))
        sizes, counts = np.diff(offsets)[pages], np.diff(first_rows)[pages]
        places, data = sizes.cumsum() - sizes, to_fill(int(sizes.sum()))
        self._context.storage.read_ranges(
            [self._file], np.stack([0 * pages, offsets[pages], sizes, places], 1), data
        )
        try:
            found, encodings = zip(
                *(_rows_and_encoding(thrift.page_header(data.data, at)[0]) for at in places.tolist()),
                strict=True,
            )
        except _DAMAGED:
            found = encodings = ()
        if list(found) != counts.tolist():
            raise ValueError(f"the pages of row group {self._number} are not where its index says")
        if not thrift.DICTIONARY_ENCODINGS.isdisjoint(encodings):
            data = np.concatenate(
                [self._context.storage.read(self._file, chunk.start, int(offsets[0]) - chunk.start), data]
            )
        decoder = self._footer.decoder(
            pa.PythonFile(_Moved(data, chunk.start, self._file.size), "r"), buffer_size=_BUFFER_BYTES
        )
        batch = next(
            decoder.iter_batches(int(counts.sum()), [self._number], [leaf.number], use_threads=False), None
        )
        if batch is None or batch.num_rows != counts.sum():
            raise ValueError(f"the pages of row group {self._number} do not hold the rows that they claim")
        within = (counts.cumsum() - counts)[pages.searchsorted(firsts)] + starts - first_rows[firsts]
        return [
            (leaf.path[0], batch.column(0)[at : at + n])
            for at, n in zip(within.tolist(), (stops - starts).tolist(), strict=True)
        ]

    def _decoded_light(self) -> Arrays:
        key = "light", self._file, self._number, self._light
        if not self._light:
            return {}
        if (known := self._context.memos.get(key)) is not None:
            return known
        ranges = [self._chunks[leaf.number][:2] for leaf in self._light]
        source = FetchedColumns(self._context.storage, self._file, ranges, self._file.size)
        numbers = [leaf.number for leaf in self._light]
        table = self._footer.decoder(pa.PythonFile(source, "r")).read_row_groups(
            [self._number], numbers, use_threads=False
        )
        if table.num_rows != self._rows:
            raise ValueError(f"row group {self._number} does not hold the {self._rows:,} rows that it claims")
        found = {
            name: column.combine_chunks()
            for name, column in zip(self._footer.names(table.column_names), table.columns, strict=True)
        }
        self._context.memos.put(key, found, KIB + table.nbytes, bulky=True)
        return found

    def _joined(self, name: str, pieces: Sequence[pa.Array]) -> pa.Array:
        """A struct whose fields were decoded apart."""
        if len(pieces) == 1:
            return pieces[0]
        fields = {field.name: (field, own.field(field.name)) for own in pieces for field in own.type}
        described, arrays = zip(
            *(fields[field.name] for field in self._footer.schema.field(name).type), strict=True
        )
        return pa.StructArray.from_arrays(
            arrays, fields=described, mask=pieces[0].is_null() if pieces[0].null_count else None
        )


def _rows_and_encoding(header: dict) -> tuple[int, int]:
    own, rows, encoding = _DATA_PAGE_HEADERS[header[1]]
    return header[own][rows], header[own][encoding]


class _Moved(StandInFile):
    """A file of which pyarrow reads only one chunk, whose bytes it finds to be `data`."""

    def __init__(self, data: np.ndarray, start: int, size: int) -> None:
        super().__init__(size)
        self._data, self._start = data, start

    def read(self, length: int) -> np.ndarray:
        piece = self._data[self._position - self._start :][:length]
        self._position += len(piece)
        return piece
