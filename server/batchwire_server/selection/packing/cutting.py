"""Rows cut from a dataset's tokens, laid end to end. A row may run on into the sections after its own."""

import collections
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from batchwire._shared.columns import Rows
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.base.source import Origin
from batchwire_server.formats.capabilities import HasPlacement
from batchwire_server.formats.placement import Placement
from batchwire_server.formats.reader import OpenContext
from batchwire_server.selection.packing.cuts import Cuts, carrying_matters
from batchwire_server.selection.packing.documents import Documents
from batchwire_server.selection.packing.reader import PackedReader

_BEGINS = ""
"""Among a piece's columns, the one that marks the first token of each document, and that of the padding."""
_DOCUMENT, _PADDING = 1, 2
_MOST_ASSEMBLED = 1 / 256
"""The share of rows that may have to be put together one by one, before caching blocks is quicker."""

Piece = dict[str, np.ndarray]


class _Cutter(PackedReader):
    """Cuts rows from a stream of tokens. A subclass reads each section's tokens, in `_pieces`."""

    def __init__(self, documents: Documents, tokens: np.ndarray, remainder: str, *, by_shard: bool) -> None:
        """`tokens` counts each section's, with separators. With `by_shard`, "pad" pads each shard's end."""
        inner, pack, firsts = documents.reader, documents.pack, documents.reader.first_sections
        self._tokens, self._length, self._stride = tokens, pack.length, pack.stride or pack.length
        self._marked = bool(pack.positions or pack.segments)
        shard_tokens = np.diff(np.append(0, tokens.cumsum())[firsts])
        carries = remainder == "carry" or (remainder == "pad" and not by_shard)
        carries = carries and carrying_matters(shard_tokens, self._length, self._stride)
        chains = firsts[[0, -1]] if carries else firsts
        self._cuts = Cuts(tokens, chains, self._length, self._stride, pad=remainder == "pad")
        if carries and inner.layout.sequential and len(inner.shards) == len(shard_tokens):
            stored_bytes = [shard.entry.file.size for shard in inner.shards]
            self._cuts.merge_shards(firsts, np.maximum(stored_bytes, shard_tokens * documents.token_bytes))
        super().__init__(documents, self._cuts.rows, sequential=inner.layout.sequential)
        self.first_sections = firsts
        self.remainder = "pad" if self._cuts.padded else "carry" if carries else "drop"

    @abstractmethod
    def _pieces(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Piece]:
        """Tokens `start` to `stop` of one section. It may go on to the section's end."""

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if start == stop:
            return
        length, stride, left = self._length, self._stride, stop - start
        first = int(self._cuts.starts[section]) + start * stride
        most = max(part_bytes // self.layout.row_bytes, 1)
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

    def _stream(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Piece]:
        """Tokens `start` to `stop` of the dataset, for some rows of this section. It may give more."""
        end = min(stop, int(self._cuts.ends[section]))
        for number in self._cuts.sections(start, end):
            edge, size = int(self._cuts.edges[number]), int(self._tokens[number])
            place, wanted, own_bytes = max(start - edge, 0), min(end - edge, size), part_bytes
            if number > section and wanted < size:  # as a rule only a row's end, so decode and fetch little
                own_bytes = min(part_bytes, max(2 * wanted * self.documents.token_bytes, 32 * KIB))
            for piece in self._pieces(number, place, wanted, own_bytes):
                if (place := place + len(piece[self.columns[0].name])) > size:
                    break
                yield piece
            if not wanted <= place <= size:
                raise self.miscounted(section)
        if end < stop:
            yield self._piece(self._repeated(self.documents.pads, stop - end), [0], _PADDING)

    def _repeated(self, tokens: Mapping[str, np.ndarray], count: int) -> Piece:
        return {name: np.full((count, *self.documents.forms[name][1]), own) for name, own in tokens.items()}

    def _piece(self, tokens: Piece, begins: np.ndarray | list[int], mark: int = _DOCUMENT) -> Piece:
        """`begins` has the places to mark, of which any at the very end are those of empty documents."""
        if not self._marked:
            return tokens
        marks = np.zeros(len(tokens[self.columns[0].name]) + 1, np.uint8)
        marks[begins] = mark
        return tokens | {_BEGINS: marks[:-1]}

    def _rows(self, windows: Piece) -> Rows:
        if not self._marked:
            return dict(windows)
        marks = windows.pop(_BEGINS).copy()
        marks[:, 0] = _DOCUMENT
        begins = np.flatnonzero(marks != 0)
        is_padding = marks.reshape(-1)[begins] == _PADDING if self._cuts.padded else None
        return windows | self.marks(np.diff(begins, append=marks.size), is_padding)

    def _stretches(self, row: int) -> Iterator[tuple[int, int, int]]:
        """Each section that a row has tokens of, with the row's start and stop as that section counts."""
        own = int(self.layout.section_of(np.asarray(row)))
        start = int(self._cuts.starts[own]) + (row - int(self.layout.section_starts[own])) * self._stride
        stop = min(start + self._length, int(self._cuts.ends[own]))
        for section in self._cuts.sections(start, stop):
            edge = int(self._cuts.edges[section])
            yield section, max(start - edge, 0), stop - edge


class CutArrays(_Cutter):
    """Packs flat arrays, in which each section is a shard and one document, and each stored row a token.

    Rows that lie in their files just as they are delivered have random access. The few among them that cross
    a shard's end are put together one by one.
    """

    def __init__(self, documents: Documents, remainder: str, traced: Documents | None = None) -> None:
        """`traced` has the documents that the arrays were joined from, if they were."""
        inner = documents.reader
        tokens = inner.layout.section_rows + bool(documents.separators)
        super().__init__(documents, tokens, remainder, by_shard=traced is None)
        self._traced = traced
        self._offsets = self._cuts.starts - self._cuts.edges[:-1]
        """Where each section's first row starts in it."""
        self._inside = np.clip(
            (tokens - self._offsets - self._length) // self._stride + 1, 0, self._cuts.rows
        )
        """How many of each section's rows also end in it."""
        as_stored = all(documents.forms[column.name][0] == column.dtype for column in inner.columns)
        few_cross = self.layout.rows - int(self._inside.sum()) <= _MOST_ASSEMBLED * self.layout.rows
        plain = as_stored and few_cross and not (documents.separators or self._marked)
        self._placement = (
            self._place(inner.placement()) if plain and isinstance(inner, HasPlacement) else None
        )
        self.layout = replace(self.layout, random_access=self._placement is not None)

    def dropped_tokens(self) -> int:
        """How many tokens are lost if each shard's remainder is dropped."""
        return int(np.maximum(self.inner.layout.section_rows - self._cuts.reached, 0).sum())

    def placement(self) -> Placement | None:
        return self._placement

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        return (
            self._placement.take(rows, out, self._assembled) if self._placement else super().take(rows, out)
        )

    def _place(self, tokens: Placement | None) -> Placement | None:
        """Where the rows lie, given where the tokens do. A row's tokens must be neighbours."""
        if tokens is None:
            return None
        firsts, tables = self.layout.section_starts[:-1], {}
        for column in self.inner.columns:
            _, _, files, offsets, strides = tokens.tables[column.name].T
            if (strides != column.row_bytes)[self._tokens > 0].any():
                return None
            steps = np.where(self._inside > 1, strides * min(self._stride, 1 << 40), 0)
            starts = offsets + np.where(self._inside > 0, self._offsets, 0) * strides
            tables[column.name] = np.stack([firsts, firsts + self._inside, files, starts, steps], axis=1)
        return replace(tokens, columns=self.columns, rows=self.layout.rows, tables=tables)

    def _assembled(self, rows: np.ndarray) -> Rows:
        """Rows that cross a shard's end."""
        sections = self.layout.section_of(rows)
        places = zip(sections.tolist(), (rows - self.layout.section_starts[sections]).tolist(), strict=True)
        parts = [next(self.read(section, row, row + 1, MIB)) for section, row in places]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def origins(self, row: int) -> list[Origin]:
        found: list[Origin] = []
        for section, start, stop in self._stretches(row):
            if self._traced:
                found += _origins(self._traced, section, self._traced.lengths(section).cumsum(), start, stop)
            elif size := int(self.inner.layout.section_rows[section]):
                [first] = self.inner.origins(int(self.inner.layout.section_starts[section]))
                found.append(Origin(first.shard, 0, (start, min(stop, size))))
        return found

    def _pieces(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Piece]:
        size = int(self.inner.layout.section_rows[section])
        first, last = (0, size) if self.layout.sequential else (start, min(stop, size))
        # A checksum comes at a shard's end. It is read to there, unless a block of its own will do that.
        checks = self.layout.sequential and not self._is_for_earlier_row(section, stop)
        parts, place = self.inner.read(section, first, last, part_bytes) if first < last else iter(()), first
        for part in parts:
            begin, place = place, place + len(part[self.columns[0].name])
            if checks and stop <= place:
                collections.deque(parts, maxlen=0)
            yield _from(self._piece(self.documents.served(part), [] if begin else [0]), max(start - begin, 0))
        if self.documents.separators and stop > size:
            yield self._piece(self._repeated(self.documents.separators, 1), [] if size else [0])

    def _is_for_earlier_row(self, section: int, stop: int) -> bool:
        """Whether a read that stops at this token is for a row before the section's own."""
        return bool(self._cuts.rows[section] and stop < self._offsets[section] + self._length)


class CutDocuments(_Cutter):
    """Packs a reader in which each stored row is a document."""

    def __init__(self, documents: Documents, remainder: str, context: OpenContext, pairing: object) -> None:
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
        super().__init__(documents, tokens, remainder, by_shard=False)

    def origins(self, row: int) -> list[Origin]:
        documents, found = self.documents, list[Origin]()
        for section, start, stop in self._stretches(row):
            if self._ends:
                ends = self._ends[section]
            else:
                ends = (documents.lengths(section) + bool(documents.separators)).cumsum()
            found += _origins(documents, section, ends, start, stop)
        return found

    def _pieces(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Piece]:
        first, last, place = 0, int(self.inner.layout.section_rows[section]), 0
        if self._ends:
            ends = self._ends[section]
            first, last = int(ends.searchsorted(start, "right")), int(ends.searchsorted(stop)) + 1
            place = int(ends[first - 1]) if first else 0
        for columns, lengths in map(
            self.documents.separated, self.documents.read(section, first, last, part_bytes)
        ):
            begin, place = place, place + int(lengths.sum())
            yield _from(self._piece(columns, lengths.cumsum() - lengths), max(start - begin, 0))


def _from(piece: Piece, start: int) -> Piece:
    return {name: tokens[start:] for name, tokens in piece.items()}


def _origins(documents: Documents, section: int, ends: np.ndarray, start: int, stop: int) -> Iterator[Origin]:
    """Where these tokens of a section came from, given the `ends` of its documents."""
    first_row, separator = int(documents.reader.layout.section_starts[section]), bool(documents.separators)
    for row in range(
        int(ends.searchsorted(start, "right")), min(int(ends.searchsorted(stop)) + 1, len(ends))
    ):
        begin, end = int(ends[row - 1]) if row else 0, int(ends[row])
        if begin < end:
            yield documents.origin(
                first_row + row, end - begin - separator, max(start - begin, 0), stop - begin
            )
