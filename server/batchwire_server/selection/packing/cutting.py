"""Rows cut from each shard's tokens, laid end to end.

A shard's row r starts at its token r * stride. It belongs to the section in which it starts, and may run on
into those that follow.
"""

import collections
from abc import abstractmethod
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from batchwire._shared.columns import Rows
from batchwire_server.base.limits import KIB
from batchwire_server.base.rows import Destinations
from batchwire_server.formats.reader import OpenContext, Origin
from batchwire_server.selection.packing.documents import Documents, DocumentTokens
from batchwire_server.selection.packing.reader import PackedReader

_BEGINS = ""
"""Among a piece's columns, the one that marks each document's first token."""

Piece = dict[str, np.ndarray]


class _Cutter(PackedReader):
    def __init__(self, documents: Documents, tokens: np.ndarray) -> None:
        """`tokens` counts each section's, with their separators."""
        pack, firsts = documents.pack, documents.reader.first_sections
        self._tokens, self._length, self._stride = tokens, pack.length, pack.stride or pack.length
        self._marked = bool(pack.positions or pack.segments)
        edges = np.append(0, tokens.cumsum())
        self._shard = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
        self._starts = edges[:-1] - edges[firsts[self._shard]]  # of each section's tokens, in its shard
        shard_tokens = np.diff(edges[firsts])
        shard_rows = np.maximum((shard_tokens - self._length) // self._stride + 1, 0)
        self._first_rows = np.minimum(-(-self._starts // self._stride), shard_rows[self._shard])
        stop_rows = np.minimum(-(-(self._starts + tokens) // self._stride), shard_rows[self._shard])
        super().__init__(
            documents, stop_rows - self._first_rows, sequential=documents.reader.layout.sequential
        )
        self.first_sections = firsts
        reached = np.where(
            shard_rows > 0, (shard_rows - 1) * self._stride + max(self._length, self._stride), 0
        )
        dropped = int(np.maximum(shard_tokens - reached, 0).sum())
        cause = "since each shard's remainder makes no whole row. Write larger shards, or lower `length`."
        self.warn_of_dropped(dropped, int(edges[-1]), cause)

    @abstractmethod
    def _stream(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Piece]:
        """Tokens `start` to `stop`, counted from the section's first. It may give more."""

    def read(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if start == stop:
            return
        length, stride, left = self._length, self._stride, stop - start
        first, most = self._first_token(section, start), max(part_bytes // self.layout.row_bytes, 1)
        pieces: list[Piece] = []
        held = 0  # tokens from the next row's start on. Negative in the gap between two rows.
        for piece in self._stream(
            section, first, first + (left - 1) * stride + length, most * self.layout.row_bytes
        ):
            pieces.append(_from(piece, max(-held, 0)))
            held += (size := len(piece[self.columns[0].name]))
            if held < length:
                continue
            tokens = (
                pieces[0] if len(pieces) == 1 else {n: np.concatenate([p[n] for p in pieces]) for n in piece}
            )
            count = min((held - length) // stride + 1, left)
            if stride == length and count <= most and 2 * count * length > size:  # views waste little
                yield self._rows(
                    {
                        n: own[: count * length].reshape(count, length, *own.shape[1:])
                        for n, own in tokens.items()
                    }
                )
            else:
                windows = {
                    n: np.moveaxis(sliding_window_view(own, length, 0)[::stride], -1, 1)
                    for n, own in tokens.items()
                }
                for row in range(0, count, most):
                    yield self._rows(
                        {n: own[row : min(row + most, count)].copy() for n, own in windows.items()}
                    )
            left, held = left - count, held - count * stride
            if not left:
                return
            pieces = [_from(tokens, count * stride)] if held > 0 else []
        raise self.miscounted(section)

    def _rows(self, windows: Piece) -> Rows:
        if not self._marked:
            return dict(windows)
        begins = windows.pop(_BEGINS).copy()
        begins[:, 0] = True
        return windows | self.marks(np.diff(np.flatnonzero(begins), append=begins.size))

    def _first_token(self, section: int, row: int) -> int:
        """Of one of a section's rows, counted from the section's first token."""
        return (int(self._first_rows[section]) + row) * self._stride - int(self._starts[section])

    def _place_of(self, row: int) -> tuple[int, int]:
        """A row's section, and its `_first_token`."""
        section = int(self.layout.section_of(np.asarray(row)))
        return section, self._first_token(section, row - int(self.layout.section_starts[section]))


class CutArrays(_Cutter):
    """Each section is a shard and one document, and each of its rows a token.

    Rows that lie in their files just as they are delivered have random access.
    """

    def __init__(self, documents: Documents, traced: Documents | None = None) -> None:
        """`traced` has the documents that the arrays were joined from, if they were."""
        super().__init__(documents, documents.reader.layout.section_rows + bool(documents.separators))
        self._traced = traced
        plain = not (documents.separators or self._marked)
        if windows := self.inner.windows(self._length, self._stride) if plain else None:
            self._windows, self.random_access, self.maps = windows, True, windows.maps

    def take(self, rows: np.ndarray, out: Destinations) -> Rows:
        return self._windows.take(rows, out)

    def take_mapped(self, rows: np.ndarray, out: Destinations) -> Rows:
        return self._windows.take_mapped(rows, out)

    def mapped_sections(self) -> Mapping[str, np.ndarray]:
        return self._windows.mapped_sections()

    def extents(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._windows.extents(starts, stops)

    def origins(self, row: int) -> list[Origin]:
        section, start = self._place_of(row)
        if self._traced:
            return _origins(self._traced, range(section, section + 1), start)
        size = int(self.inner.layout.section_rows[section])
        path = self.inner.origins(int(self.inner.layout.section_starts[section]))[0].shard if size else ""
        return [Origin(path, 0, (start, min(start + self._length, size)))]

    def _stream(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Piece]:
        name, size = self.columns[0].name, int(self.inner.layout.section_rows[section])
        if self.layout.sequential:  # so it is asked for whole, and `start` is 0
            # Even the dropped remainder is read, because the checksum comes at its end.
            parts, place = self.inner.read(section, 0, size, part_bytes), 0
            for part in parts:
                place += len(part[name])
                if place >= stop:
                    collections.deque(parts, maxlen=0)
                yield self._unmarked(part)
        elif start < size:
            yield from map(self._unmarked, self.inner.read(section, start, min(stop, size), part_bytes))
        if separators := self.documents.separators:
            forms = self.documents.forms
            yield self._unmarked({n: np.full((1, *forms[n][1]), token) for n, token in separators.items()})

    def _unmarked(self, tokens: Piece) -> Piece:
        return (
            tokens | {_BEGINS: np.zeros(len(tokens[self.columns[0].name]), bool)} if self._marked else tokens
        )


class CutDocuments(_Cutter):
    """Each row of a section is a document."""

    def __init__(self, documents: Documents, context: OpenContext, pairing: object) -> None:
        layout, separators = documents.reader.layout, int(bool(documents.separators))
        self._ends: list[np.ndarray] = []
        """Where each document ends in its section, if a section can be entered in the middle."""
        if layout.sequential:
            tokens = documents.counts(context, pairing) + separators * layout.section_rows
        else:
            self._ends = [
                (own.astype(np.int64) + separators).cumsum()
                for own in documents.all_lengths(context, pairing)
            ]
            tokens = np.array([ends[-1] if len(ends) else 0 for ends in self._ends], np.int64)
        super().__init__(documents, tokens)

    def origins(self, row: int) -> list[Origin]:
        section, start = self._place_of(row)
        return _origins(self.documents, self._sections_from(section), start, self._ends)

    def _sections_from(self, section: int) -> range:
        return range(section, int(self.first_sections[self._shard[section] + 1]))

    def _stream(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Piece]:
        end = 0
        for number in self._sections_from(section):
            place, end = end, end + int(self._tokens[number])
            if number > section:  # only the last row's end lies here, so decode and fetch little
                part_bytes = min(part_bytes, max(2 * (stop - place) * self.documents.token_bytes, 32 * KIB))
            first, last = 0, int(self.inner.layout.section_rows[number])
            if self._ends and last:
                ends = self._ends[number]
                first, last = (
                    int(ends.searchsorted(start - place, "right")),
                    min(int(ends.searchsorted(stop - place)) + 1, last),
                )
                place, end_read = place + (int(ends[first - 1]) if first else 0), place + int(ends[last - 1])
            else:
                end_read = end
            for tokens in map(self.documents.separated, self.documents.read(number, first, last, part_bytes)):
                size = int(tokens.lengths.sum())
                if (place := place + size) > end_read:
                    return
                yield _from(self._piece(tokens, size), max(start - place + size, 0))
            if place != end:
                return

    def _piece(self, tokens: DocumentTokens, size: int) -> Piece:
        if not self._marked:
            return tokens.columns
        begins = np.zeros(size + 1, bool)
        begins[tokens.lengths.cumsum() - tokens.lengths] = True
        return tokens.columns | {_BEGINS: begins[:-1]}


def _from(piece: Piece, start: int) -> Piece:
    return {name: tokens[start:] for name, tokens in piece.items()}


def _origins(
    documents: Documents, sections: range, start: int, ends: list[np.ndarray] | None = None
) -> list[Origin]:
    """Of the row that starts at this token of the first of these sections."""
    found, stop, separator = [], start + documents.pack.length, int(bool(documents.separators))
    for section in sections:
        own = ends[section] if ends else (documents.lengths(section) + separator).cumsum()
        first_row = int(documents.reader.layout.section_starts[section])
        for row in range(
            int(own.searchsorted(max(start, 0), "right")), min(int(own.searchsorted(stop)) + 1, len(own))
        ):
            begin, end = int(own[row - 1]) if row else 0, int(own[row])
            if begin < end:
                found.append(
                    documents.origin(
                        first_row + row, end - begin - separator, max(start - begin, 0), stop - begin
                    )
                )
        size = int(own[-1]) if len(own) else 0
        if (stop := stop - size) <= 0:
            break
        start -= size
    return found
