"""Rows of whole documents, fitted tightly and padded.

Documents are fitted within a *run*: consecutive ones of one shard, with tokens for at least `RUN_ROWS` rows
if the shard has that many. Saved states rest on where runs end and on `fit`, so neither can ever change.
"""

import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Rows
from batchwire_server.base.kernel import copy_ranges
from batchwire_server.base.source import Origin
from batchwire_server.formats.reader import OpenContext
from batchwire_server.selection import scans
from batchwire_server.selection.packing.documents import Documents, DocumentTokens
from batchwire_server.selection.packing.reader import PackedReader

RUN_ROWS = 128


def fit(sizes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The documents that are not empty, row by row, and each one's row.

    The longest goes first, each into the fullest row that has room. Rows then follow their first documents,
    and each has its own in their stored order.
    """
    by_size = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    shift = len(sizes).bit_length()
    rooms: list[int] = []  # each open row's room and its number, as one integer that sorts by the first
    rows, count, mask = [], 0, (1 << shift) - 1
    for size in (sizes[by_size] << shift).tolist():
        if rooms and rooms[-1] >= size:
            room = rooms.pop(bisect.bisect_left(rooms, size)) - size
        else:
            room, count = (length << shift) - size + count, count + 1
        rows.append(room & mask)
        if room > mask:
            bisect.insort(rooms, room)
    row_of, first_of = np.array(rows, np.int64), np.full(count, len(sizes))
    np.minimum.at(first_of, row_of, by_size)
    row_of = first_of.argsort().argsort()[row_of]
    order = np.lexsort((by_size, row_of))
    return by_size[order], row_of[order]


def _run_edges(sizes: np.ndarray, least: int) -> list[int]:
    """Cuts items into runs that each add up to `least` or more. What is left over joins the last."""
    ends, edges = sizes.cumsum(), [0]
    while len(sizes):
        edge = int(ends.searchsorted((ends[edges[-1] - 1] if edges[-1] else 0) + least)) + 1
        if edge >= len(sizes) or ends[-1] - ends[edge - 1] < least:
            return [*edges, len(sizes)]
        edges.append(edge)
    return edges


class FittedDocuments(PackedReader):
    """Packs whole documents. A section is one run, or the runs of row groups that must be read whole."""

    def __init__(self, documents: Documents, context: OpenContext, pairing: object) -> None:
        inner, pack = documents.reader, documents.pack
        self.documents, self.pack = documents, pack
        lengths, starts = documents.all_lengths(context, pairing), inner.layout.section_starts
        self._edges = [0]
        """The row of the inner reader at which each run starts, and then their number."""
        first_runs, first_sections, run_rows = [0], [0], list[int]()
        self.overlong_documents = 0
        context.progress.begin("fitting documents", len(inner.first_sections) - 1)
        for first, stop in pairwise(inner.first_sections.tolist()):
            stored = np.concatenate([np.zeros(0, np.int64), *lengths[first:stop]])
            sizes = self._sizes(stored, int(starts[first]))
            self.overlong_documents += int(self._overlong(stored).sum())
            for edges in self._runs_by_section(sizes, starts[first : stop + 1] - starts[first]):
                self._edges += [int(starts[first]) + edge for edge in edges[1:]]
                first_runs.append(len(self._edges) - 1)
            first_sections.append(len(first_runs) - 1)
            own = np.array(self._edges[len(run_rows) :]) - starts[first]
            run_rows += self._rows_of_runs(sizes, own.tolist(), context)
            context.progress.advance()
        self._first_runs, self._run_starts = first_runs, np.cumsum([0, *run_rows])
        super().__init__(documents, np.diff(self._run_starts[first_runs]), sequential=True)
        self.first_sections = np.array(first_sections)

    def _overlong(self, lengths: np.ndarray) -> np.ndarray:
        return lengths > self.pack.length - bool(self.documents.separators)

    def _sizes(self, lengths: np.ndarray, first_row: int) -> np.ndarray:
        """What each document takes of a row. One that is empty or left out takes nothing."""
        sizes, overlong = lengths + (lengths > 0) * bool(self.documents.separators), self._overlong(lengths)
        if self.pack.overlong == "error" and overlong.any():
            first = int(overlong.argmax())
            raise DataError(
                f"The document in {self.documents.reader.locate(first_row + first)} has {sizes[first]:,} "
                f"tokens{' with its separator' if self.documents.separators else ''}, so it does not fit a "
                f'row of {self.pack.length:,}. Raise `length`, or pass overlong="truncate" or "drop".'
            )
        return np.where(overlong, self.pack.length if self.pack.overlong == "truncate" else 0, sizes)

    def _kept(self, tokens: DocumentTokens) -> DocumentTokens:
        """Empties the documents that are left out, since a run may have any number of them."""
        if self.pack.overlong != "drop" or (fits := ~self._overlong(tokens.lengths)).all():
            return tokens
        kept = np.repeat(fits, tokens.lengths)
        return DocumentTokens(
            {name: own[kept] for name, own in tokens.columns.items()}, tokens.lengths * fits
        )

    def _runs_by_section(self, sizes: np.ndarray, groups: np.ndarray) -> Iterator[list[int]]:
        """For each section of one shard, the documents at which its runs start, and where the last ends."""
        least = RUN_ROWS * self.pack.length
        if not self.documents.reader.layout.sequential:
            yield from map(list, pairwise(_run_edges(sizes, least)))
            return
        group_sizes = np.diff(np.append(0, sizes.cumsum())[groups])
        for start, stop in pairwise(groups[_run_edges(group_sizes, least)].tolist()):
            if start < stop:
                yield [start + edge for edge in _run_edges(sizes[start:stop], least)]

    def _rows_of_runs(self, sizes: np.ndarray, edges: Sequence[int], context: OpenContext) -> list[int]:
        def count() -> bytes:
            counts = []
            for start, stop in pairwise(edges):
                counts.append(int(fit(sizes[start:stop], self.pack.length)[1].max(initial=-1)) + 1)
                context.progress.advance(0)
            return np.array(counts, "<u4").tobytes()

        result = scans.remembered(context, ("fitted", self.pack.length, edges), sizes, count)
        return scans.numbers_in(result, "<u4", len(edges) - 1).tolist()

    def first_inner_section(self, section: int) -> int:
        return int(self.inner.layout.section_of(np.asarray(self._edges[self._first_runs[section]])))

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if start == stop:
            return
        first, last = self._first_runs[section : section + 2]
        for run, tokens in enumerate(self._runs(self._edges[first : last + 1], part_bytes), first):
            rows = self._rows(tokens, self._edges[run])
            if len(rows[self.columns[0].name]) != self._run_starts[run + 1] - self._run_starts[run]:
                raise self.miscounted(section)
            yield rows

    def origins(self, row: int) -> list[Origin]:
        run = int(self._run_starts.searchsorted(row, "right")) - 1
        first = self._edges[run]
        lengths = next(self._runs(self._edges[run : run + 2], 1 << 20)).lengths
        sizes = self._sizes(lengths, first)
        order, rows = fit(sizes, self.pack.length)
        own = order[rows == row - self._run_starts[run]].tolist()
        return [self.documents.origin(first + at, int(lengths[at]), 0, int(sizes[at])) for at in own]

    def _runs(self, edges: Sequence[int], part_bytes: int) -> Iterator[DocumentTokens]:
        """The documents between each of these rows of the inner reader and the next."""
        layout, held, run = self.inner.layout, list[DocumentTokens](), 0
        first, last = layout.section_of(np.array([edges[0], edges[-1] - 1])).tolist()
        for section in range(first, last + 1):
            base, rows = int(layout.section_starts[section]), int(layout.section_rows[section])
            start, stop = (
                (0, rows) if layout.sequential else (max(edges[0] - base, 0), min(edges[-1] - base, rows))
            )
            at = base + start
            for tokens in map(self._kept, self.documents.read(section, start, stop, part_bytes)):
                begin, at = at, at + len(tokens.lengths)
                while run + 1 < len(edges) and edges[run] < at:
                    held.append(_slice(tokens, max(edges[run] - begin, 0), min(edges[run + 1], at) - begin))
                    if edges[run + 1] > at:
                        break
                    yield _joined(held)
                    held, run = [], run + 1

    def _rows(self, tokens: DocumentTokens, first_row: int) -> Rows:
        length, lengths = self.pack.length, tokens.lengths
        sizes = self._sizes(lengths, first_row)
        order, row_of = fit(sizes, length)
        count, sizes = int(row_of.max(initial=-1)) + 1, sizes[order]
        filled = np.bincount(row_of, sizes, count).astype(np.int64)
        # Each row's documents, and then its padding.
        last_of_row = row_of.searchsorted(np.arange(count), "right")
        stretches = np.insert(sizes, last_of_row, length - filled)
        is_padding = np.insert(np.zeros(len(sizes), bool), last_of_row, True)
        targets = (stretches.cumsum() - stretches)[~is_padding]
        copied, sources = np.minimum(lengths[order], sizes), (lengths.cumsum() - lengths)[order]
        found = {}
        for name, own in tokens.columns.items():
            rows = np.full((count * length, *own.shape[1:]), self.documents.pads[name])
            _copy_stretches(own, sources, copied, rows, targets)
            if self.documents.separators:
                rows[(targets + copied)[copied < sizes]] = self.documents.separators[name]
            found[name] = rows.reshape(count, length, *own.shape[1:])
        return found | self.marks(stretches[stretches > 0], is_padding[stretches > 0])


def _copy_stretches(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray, targets: np.ndarray
) -> None:
    copy_ranges(np.ascontiguousarray(source), out, np.stack([starts, targets, lengths], 1) * out[:1].nbytes)


def _slice(tokens: DocumentTokens, start: int, stop: int) -> DocumentTokens:
    first, size = int(tokens.lengths[:start].sum()), int(tokens.lengths[start:stop].sum())
    return DocumentTokens(
        {name: own[first : first + size] for name, own in tokens.columns.items()}, tokens.lengths[start:stop]
    )


def _joined(held: Sequence[DocumentTokens]) -> DocumentTokens:
    if len(held) == 1:
        return held[0]
    columns = {name: np.concatenate([tokens.columns[name] for tokens in held]) for name in held[0].columns}
    return DocumentTokens(columns, np.concatenate([tokens.lengths for tokens in held]))
