"""One row group, decoded a part at a time, so that its size does not matter."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_server.base import limits
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.formats.capabilities import ColumnCost
from batchwire_server.formats.parquet import pages
from batchwire_server.formats.parquet.fetching import LEAST_WINDOW, FetchedColumns
from batchwire_server.formats.parquet.footer import Footer, Leaf, decoded_bytes
from batchwire_server.formats.parquet.thrift import DICTIONARY_ENCODINGS, ColumnChunk
from batchwire_server.formats.reader import PAGE_BYTES, PARTS_FETCHED
from batchwire_server.formats.row_groups import arrays
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.header import PYARROW_ERRORS, wrap_errors
from batchwire_server.storage import Entry, Storage

_TRIAL_ROWS = 64
_GLANCE_BYTES = 128 * KIB
"""Who asks for parts this small, as Pack does for the end of a row, seldom wants more than the first."""
_BUFFER_BYTES = 64 * KIB
_DECODER_BYTES = 8 * KIB  # of pyarrow's objects for one leaf
_PAGE_VALUES = 1024  # writers look at a page's size only after so many values
_RISKY_PARTS, _RISKY_BYTES = 16, 64 * MIB
"""A chunk larger than both could swamp the budget, if most of its bytes lie in a few neighbouring rows."""
_MEASURED_BYTES = 64 * MIB
"""A chunk that is stored in no more, yet decodes to over `ROW_BYTES`, has its rows measured first."""
_SIPS, _LEAST_SIP_BYTES = 128, 32 * KIB
_DELTA_LENGTH_BYTE_ARRAY, _DELTA_BYTE_ARRAY = 6, 7


def column_cost(footer: Footer, group: int, name: str) -> ColumnCost:
    decoded = held = 0
    for leaf in footer.leaves[name] if footer.rows[group] else ():
        chunk = footer.groups[group].chunks[leaf.number]
        page = max(PAGE_BYTES, _PAGE_VALUES * chunk.uncompressed_bytes // chunk.values)
        copies = 2 if chunk.start < chunk.data_start else 1  # a dictionary is held as stored, and as decoded
        stored = min(chunk.stop - chunk.start, LEAST_WINDOW + _BUFFER_BYTES)
        decoded += decoded_bytes(leaf, chunk)
        held += _DECODER_BYTES + stored + copies * min(chunk.uncompressed_bytes, page)
    return ColumnCost(decoded, held)


class RowGroupDecoder:
    """Some columns of a row group, in the types that pyarrow gives them."""

    def __init__(
        self,
        storage: Storage,
        entry: Entry,
        footer: Footer,
        number: int,
        names: Sequence[str],
        uneven: Collection[str],
    ) -> None:
        """`uneven` names the columns whose rows may differ in size."""
        self._storage, self._entry, self._footer, self._number = storage, entry, footer, number
        self._names, self._uneven, self._rows = names, uneven, footer.rows[number]

    def parts(self, part_bytes: int) -> Iterator[Arrays]:
        try:
            yield from self._parts(self._names, part_bytes)
        except PYARROW_ERRORS:
            for name in self._names:  # pyarrow does not say which column is at fault
                with wrap_errors("parquet", self._entry.path, name):
                    if len(self._names) == 1:
                        raise
                    for _ in self._parts([name], part_bytes):
                        pass
            with wrap_errors("parquet", self._entry.path):
                raise

    def _parts(self, names: Sequence[str], part_bytes: int) -> Iterator[Arrays]:
        chunks = self._chunks(names)
        estimate = sum(decoded_bytes(leaf, chunk) for leaf, chunk in chunks.items())
        what = f"Bytes in a mean row of row group {self._number} of {self._entry.path!r}"
        limits.enforce(estimate // max(self._rows, 1), limits.ROW_BYTES, what, "Store smaller rows.")
        self._check_longest_rows(chunks)
        rows = most_rows = min(-(-self._rows // max(1, round(estimate / part_bytes))), part_bytes)
        if any(_DELTA_BYTE_ARRAY in chunk.encodings for chunk in chunks.values()):
            rows = min(rows, _TRIAL_ROWS)  # shared prefixes are stored once, so the estimate can be far off
        uneven = self._chunks([name for name in names if name in self._uneven])
        varying = {
            leaf: chunk for leaf, chunk in uneven.items() if not leaf.width or chunk.values > self._rows
        }
        sip_rows = self._sip_rows(varying, len(chunks), part_bytes)

        source = self._fetch(chunks, part_bytes)
        self._check_int96(names, source, rows, part_bytes)
        ready = self._from_pages(names, source, part_bytes)
        if len(ready) == len(names):
            yield ready
            return
        given = 0
        if part_bytes <= _GLANCE_BYTES and (head := self._head(names, source, part_bytes)) is not None:
            yield {names[0]: head}
            given = len(head)
        chunks = self._chunks([name for name in names if name not in ready])
        indices = [leaf.number for leaf, chunk in chunks.items() if _is_indices(leaf, chunk)]
        decoder = self._decoder(source, read_dictionary=indices)
        seen = 0
        batches = self._batches(decoder, chunks, min(rows, sip_rows))
        for batch in _joined(batches, most_rows, part_bytes) if sip_rows < most_rows else batches:
            seen += batch.num_rows
            if seen > self._rows:
                break
            if seen <= given:
                continue
            if seen - batch.num_rows < given:
                batch = batch.slice(batch.num_rows - (seen - given))
            part = dict(zip(self._footer.names(batch.schema.names), batch.columns, strict=True))
            part |= {name: array[seen - batch.num_rows : seen] for name, array in ready.items()}
            size = sum(map(arrays.expanded_bytes, part.values())) if varying else 0
            if size:
                rows = max(1, min(most_rows, 8 * rows, batch.num_rows * part_bytes // size))
                decoder.set_batch_size(min(rows, sip_rows))
            yield from arrays.cut(part, part_bytes, self._entry.path) if size > 2 * part_bytes else [part]
        if seen != self._rows:
            raise ValueError(f"row group {self._number} does not hold the {self._rows:,} rows that it claims")

    def _check_longest_rows(self, chunks: dict[Leaf, ColumnChunk]) -> None:
        """The mean says nothing of one huge list among many small ones, which a few bytes can stand for."""
        for leaf, chunk in chunks.items():
            width, stored = leaf.width or 4, chunk.stop - chunk.start
            if leaf.repetition and chunk.values * width > limits.ROW_BYTES and stored <= _MEASURED_BYTES:
                data = self._storage.read(self._entry.file, chunk.start, stored)
                slots = pages.longest_row(data, leaf, chunk)
                what = f"Bytes in a row of row group {self._number} of {self._entry.path!r}"
                limits.enforce(slots * width, limits.ROW_BYTES, what, "Store smaller rows.")

    def _suited(self, names: Sequence[str]) -> list[tuple[pa.Field, Leaf, ColumnChunk]]:
        suited = []
        for name in names:
            leaf, *others = self._footer.leaves[name]
            chunk = self._footer.groups[self._number].chunks[leaf.number]
            if leaf.repetition and not others:
                suited.append((self._footer.schema.field(name), leaf, chunk))
        return [column for column in suited if pages.suits(*column)]

    def _head(self, names: Sequence[str], source: FetchedColumns, part_bytes: int) -> pa.Array | None:
        """The first rows of a lone column, for which pyarrow would decompress a whole page."""
        if len(names) > 1 or not (suited := self._suited(names)):
            return None
        [(field, leaf, chunk)] = suited
        source.seek(chunk.start)
        data = source.read(min(chunk.data_start + pages.HEAD_BYTES, chunk.stop) - chunk.start)
        return pages.decode_head(data, field, leaf, chunk, self._rows, values=part_bytes // 2 // leaf.width)

    def _from_pages(self, names: Sequence[str], source: FetchedColumns, part_bytes: int) -> Arrays:
        """The columns that `pages` can decode. It does so whole, so they must make about one part."""
        suited = self._suited(names) if source.whole else []
        ready: Arrays = {}
        if sum(decoded_bytes(leaf, chunk) for _, leaf, chunk in suited) > 1.5 * part_bytes:
            return ready
        for field, leaf, chunk in suited:
            source.seek(chunk.start)
            array = pages.decode(source.read(chunk.stop - chunk.start), field, leaf, chunk, self._rows)
            if array is not None:
                ready[field.name] = array
        return ready

    def _sip_rows(self, varying: dict[Leaf, ColumnChunk], leaves: int, part_bytes: int) -> int:
        """The most rows to ask pyarrow for at once.

        Nothing tells where the large rows lie until they are decoded. So a large chunk is decoded in sips,
        of which one still fits the budget if its rows are two thousand times the mean.
        """
        sizes = (
            decoded_bytes(leaf, chunk) for leaf, chunk in varying.items() if not _is_indices(leaf, chunk)
        )
        largest = max(sizes, default=0)
        if largest <= max(_RISKY_PARTS * part_bytes, _RISKY_BYTES):
            return self._rows
        sip_bytes = max(part_bytes // _SIPS, _LEAST_SIP_BYTES) * max(1, leaves // 4)  # each leaf costs a call
        return max(1, self._rows * sip_bytes // largest)

    def _chunks(self, names: Sequence[str]) -> dict[Leaf, ColumnChunk]:
        chunks = self._footer.groups[self._number].chunks
        return {leaf: chunks[leaf.number] for name in names for leaf in self._footer.leaves[name]}

    def _fetch(self, chunks: dict[Leaf, ColumnChunk], part_bytes: int) -> FetchedColumns:
        ranges = [(chunk.start, chunk.stop) for chunk in chunks.values()]
        return FetchedColumns(self._storage, self._entry.file, ranges, PARTS_FETCHED * part_bytes)

    def _decoder(self, source: FetchedColumns, **options: object) -> pq.ParquetReader:
        """Without a buffer, pyarrow asks for each chunk whole. With one, it asks for a page at a time."""
        buffer_size = 0 if source.whole else _BUFFER_BYTES
        return self._footer.decoder(pa.PythonFile(source, "r"), buffer_size=buffer_size, **options)

    def _batches(
        self, decoder: pq.ParquetReader, leaves: Iterable[Leaf], rows: int
    ) -> Iterator[pa.RecordBatch]:
        return decoder.iter_batches(rows, [self._number], [leaf.number for leaf in leaves], use_threads=False)

    def _check_int96(self, names: Sequence[str], fetched: FetchedColumns, rows: int, part_bytes: int) -> None:
        """Before any row is served. It costs two more passes over the columns that have such a leaf."""
        leaves = self._footer.leaves
        chunks = self._chunks(
            [name for name in names if any(leaf.physical == "INT96" for leaf in leaves[name])]
        )
        if not chunks:
            return
        passes = []
        for unit in "ns", "ms":
            source = fetched if fetched.whole else self._fetch(chunks, part_bytes)
            passes.append(
                self._batches(self._decoder(source, coerce_int96_timestamp_unit=unit), chunks, rows)
            )
        for in_ns, in_ms in zip(*passes, strict=True):
            for pair in zip(in_ns.columns, in_ms.columns, strict=True):
                arrays.check_int96(*pair)


def _is_indices(leaf: Leaf, chunk: ColumnChunk) -> bool:
    """Whether a chunk of strings is a dictionary and little else, so that it may decode to any size at all.

    It is then kept as indices until it is cut to size. That would be slow for values stored in full.
    """
    encodings = set(chunk.encodings)
    if leaf.width or encodings & {_DELTA_LENGTH_BYTE_ARRAY, _DELTA_BYTE_ARRAY}:
        return False
    data_bytes = chunk.stop - chunk.data_start
    if chunk.start == chunk.data_start:  # the writers that do not say where it ends keep it under 1 MiB
        data_bytes -= MIB
    small = data_bytes <= 4 * chunk.values + KIB and chunk.uncompressed_bytes <= 256 * MIB
    return small and bool(encodings & DICTIONARY_ENCODINGS)


def _joined(batches: Iterator[pa.RecordBatch], most_rows: int, part_bytes: int) -> Iterator[pa.RecordBatch]:
    """Small batches, joined until they make a part."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        nbytes = batch.get_total_buffer_size()
        if held and (rows >= most_rows or size + nbytes > part_bytes):
            yield pa.concat_batches(held) if len(held) > 1 else held[0]
            held, rows, size = [], 0, 0
        held.append(batch)
        rows, size = rows + batch.num_rows, size + nbytes
    if held:
        yield pa.concat_batches(held)
