"""A reader of rows cut from each shard's tokens, laid end to end.

A shard's row r starts at its token r * stride. It belongs to the section in which it starts, and may run on
into those that follow.
"""

import collections
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Rows, Values
from batchwire._shared.columns.arrow_types import is_any_list
from batchwire._shared.columns.from_arrow import list_elements
from batchwire._shared.dataset import Pack
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base import limits
from batchwire_server.base.layout import Layout
from batchwire_server.base.limits import KIB
from batchwire_server.formats.reader import ColumnCost, OpenContext, Reader
from batchwire_server.selection import scans


def token_dtype(reader: Reader, pack: Pack) -> np.dtype:
    """Check that the reader's one column can be packed so."""
    [column] = reader.columns
    dtype = None
    if (kind := column.arrow_type) is not None:
        if is_any_list(kind) and pa.types.is_integer(kind.value_type):
            dtype = np.dtype(str(kind.value_type))
    elif reader.flat and column.kind is Kind.DENSE and not column.shape:
        dtype = column.dtype
    if dtype is None or dtype.kind not in "iu":
        raise InvalidRequest(
            "Pack needs a 1-D numpy array of integers or a parquet list of integers, but column "
            f"{column.name!r} of {reader.shards[0].entry.path!r} holds {column.describe()}."
        )
    if pack.separator is not None and not np.iinfo(dtype).min <= pack.separator <= np.iinfo(dtype).max:
        raise InvalidRequest(
            f"Pack's separator, {pack.separator}, does not fit the {dtype} of column {column.name!r}."
        )
    limits.enforce(
        pack.length * dtype.itemsize, limits.ROW_BYTES, "Bytes in a packed row", "Use a smaller length."
    )
    return dtype


def packed(inner: Reader, pack: Pack, context: OpenContext) -> Reader:
    dtype, rows = token_dtype(inner, pack), inner.layout.section_rows
    separators = int(pack.separator is not None)
    if inner.flat:
        return _PackedArrays(inner, pack, dtype, rows + separators)

    def count(section: int) -> int:
        if (known := inner.element_count(section, pack.column)) is not None:
            return known
        parts = scans.parts(inner, section, context)
        return sum(len(_flat(part[pack.column], inner, section)) for part in parts)

    counts = scans.scan(inner.layout, context, "counting tokens", scans.section_keys(inner, "tokens"), count)
    tokens = np.array([count or 0 for count in counts], np.int64) + separators * rows
    return _PackedLists(inner, pack, dtype, tokens)


class _PackedReader(Reader):
    def __init__(self, inner: Reader, pack: Pack, dtype: np.dtype, tokens: np.ndarray) -> None:
        """`tokens` counts each section's."""
        firsts = self.first_sections = inner.first_sections
        self._inner, self._tokens, self._dtype, self._separator = inner, tokens, dtype, pack.separator
        self._length, self._stride = pack.length, pack.stride or pack.length
        self.format, self.shards, self.warnings = inner.format, inner.shards, inner.warnings
        self.columns = (Column(pack.column, Kind.DENSE, dtype, (pack.length,)),)

        edges = np.append(0, tokens.cumsum())
        self._shard = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
        self._starts = edges[:-1] - edges[firsts[self._shard]]  # of each section's tokens, in its shard
        shard_rows = np.maximum((np.diff(edges[firsts]) - self._length) // self._stride + 1, 0)[self._shard]
        self._first_rows = np.minimum(-(-self._starts // self._stride), shard_rows)
        rows = np.minimum(-(-(self._starts + tokens) // self._stride), shard_rows) - self._first_rows
        limits.enforce(int(rows.sum()), limits.DATASET_ROWS, "Packed rows", "Use a larger stride.")
        self.layout = Layout(rows, self.columns[0].row_bytes, inner.layout.sequential, inner.layout.remote)

    @abstractmethod
    def _stream(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[np.ndarray]:
        """Tokens `start` to `stop`, counted from the section's first. It may give more."""

    def read(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if start == stop:
            return
        length, stride, left = self._length, self._stride, stop - start
        first = (int(self._first_rows[section]) + start) * stride - int(self._starts[section])
        most = max(part_bytes // self.layout.row_bytes, 1)
        pieces: list[np.ndarray] = []
        held = 0  # tokens from the next row's start on. Negative in the gap between two rows.
        stream = self._stream(
            section, first, first + (left - 1) * stride + length, most * self.layout.row_bytes
        )
        for piece in stream:
            pieces.append(piece[max(-held, 0) :])
            held += len(piece)
            if held < length:
                continue
            tokens = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            count = min((held - length) // stride + 1, left)
            if stride == length and count <= most and 2 * count * length > len(piece):
                yield {self.columns[0].name: tokens[: count * length].reshape(count, length)}
            else:
                windows = sliding_window_view(tokens, length)[::stride][:count]
                for row in range(0, count, most):
                    yield {self.columns[0].name: windows[row : row + most].copy()}
            left, held = left - count, held - count * stride
            if not left:
                return
            pieces = [tokens[count * stride :]] if held > 0 else []
        where = self.locate(int(self.layout.section_starts[section]))
        raise DataError(f"The tokens from {where} on are not those that were counted on opening.")

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        return self._inner.column_costs(section)

    def locate(self, row: int) -> str:
        section = int(self.layout.section_of(np.asarray(row)))
        number = int(self._first_rows[section] + row - self.layout.section_starts[section])
        if not self._inner.layout.section_rows[section]:  # nothing but a separator
            return f"packed row {number} of shard {self._shard[section]}"
        where = self._inner.locate(int(self._inner.layout.section_starts[section]))
        return f"packed row {number} of the shard that holds {where}"


class _PackedArrays(_PackedReader):
    """Each section is a shard and one document, and each of its rows a token."""

    def _stream(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[np.ndarray]:
        name, size = self.columns[0].name, int(self._inner.layout.section_rows[section])
        if self.layout.sequential:  # so it is asked for whole, and `start` is 0
            # Even the dropped remainder is read, because the checksum comes at its end.
            parts = (part[name] for part in self._inner.read(section, 0, size, part_bytes))
            place = 0
            for tokens in parts:
                place += len(tokens)
                if place >= stop:
                    collections.deque(parts, maxlen=0)
                yield tokens
        elif start < size:
            yield from (part[name] for part in self._inner.read(section, start, min(stop, size), part_bytes))
        if self._separator is not None:
            yield np.array([self._separator], self._dtype)


class _PackedLists(_PackedReader):
    """Each section is a row group, and each of its rows a document."""

    def _stream(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[np.ndarray]:
        place = 0
        for number in range(section, int(self._shard.searchsorted(self._shard[section], "right"))):
            if number > section:  # only the last row's end lies here, so decode and fetch little
                part_bytes = min(part_bytes, max(2 * (stop - place) * self._dtype.itemsize, 32 * KIB))
            end = place + int(self._tokens[number])
            for part in self._inner.read(number, 0, int(self._inner.layout.section_rows[number]), part_bytes):
                tokens = self._separated(part[self.columns[0].name], number)
                place += len(tokens)
                if place > end:
                    return
                yield tokens[max(start - place + len(tokens), 0) :]
            if place != end:
                return

    def _separated(self, documents: Values, section: int) -> np.ndarray:
        tokens = _flat(documents, self._inner, section)
        if self._separator is None:
            return tokens
        if isinstance(documents, np.ndarray):
            lengths = np.full(len(documents), documents.shape[1])
        else:
            lengths = documents.value_lengths().fill_null(0).to_numpy()
        return np.insert(tokens, lengths.cumsum(), self._separator)


def _flat(documents: Values, reader: Reader, section: int) -> np.ndarray:
    """Their tokens, end to end. A null document has none."""
    if isinstance(documents, np.ndarray):
        return documents.reshape(-1)
    tokens = documents.flatten() if documents.null_count else list_elements(documents)[0]
    if tokens.null_count:
        where = reader.locate(int(reader.layout.section_starts[section]))
        raise DataError(
            f"Column {reader.columns[0].name!r} has a null token, in the row group that holds {where}. "
            "Pack cannot tell what to put in its place, so rewrite the shard without it."
        )
    return tokens.to_numpy()
