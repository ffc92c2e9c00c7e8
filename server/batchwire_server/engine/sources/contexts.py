"""Rows with their neighbours, for a `Context`. Each stored row is cached once, however many contexts hold it.

A context may run over a section's end, and loading the next section for a few rows would read everything
twice. So the stored rows are cut into *stretches*, each of which is loaded along with the first rows of the
next. A row belongs to the stretch that its context begins in.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire import Context, DataError
from batchwire._shared.columns import Column, Kind, Rows, Values, object_array
from batchwire._shared.columns.arrow_types import is_tensor
from batchwire._shared.data.context import reach_of
from batchwire_server.base import limits
from batchwire_server.base.kernel import last_at_or_before
from batchwire_server.base.layout import Layout
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, Destinations, RowContext, cut_rows, take_rows
from batchwire_server.base.source import Origin, Release, Source, counted
from batchwire_server.formats.capabilities import Columnar, HasPlacement
from batchwire_server.selection import Selection

# Saved states rest on these sizes.
STRETCH_BYTES = 4 * MIB
"""Of rows that can be read alone."""
SEQUENTIAL_BYTES, LEAST_STRETCHES = 16 * MIB, 32
"""Small sequential sections are joined, since the next one's first rows cost a whole page of each column."""
STRETCH_CONTEXTS = 8
"""A stretch is about this many times as long as a context, or longer."""

Wrap = Callable[[Source], Source]


class Overlapping(Source):
    """A reader's rows, with a section for each of some ranges that may overlap."""

    def __init__(self, inner: Source, starts: np.ndarray, stops: np.ndarray) -> None:
        self.inner, self.columns = inner, inner.columns
        self.layout = replace(inner.layout, section_rows=stops - starts)
        self._shifts = starts - self.layout.section_starts[:-1]

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        return self.inner.take(rows + self._shifts[self.layout.section_of(rows)], out, context)

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        stored, first = self.inner.layout, int(self.layout.section_starts[section] + self._shifts[section])
        start, stop = first + start, first + stop
        while start < stop:
            number = int(stored.section_of(np.array(start)))
            base, end = stored.section_starts[number : number + 2].tolist()
            if stored.sequential and stop < end:
                yield from self._head(number, stop - base, part_bytes)
            else:
                yield from self.inner.read_parts(number, start - base, min(stop, end) - base, part_bytes)
            start = end

    def origins(self, row: int) -> list[Origin]:
        return self.inner.origins(row + int(self._shifts[self.layout.section_of(np.array(row))]))

    def _head(self, section: int, count: int, part_bytes: int) -> Iterator[Rows]:
        """The first rows of a sequential section, in parts so small that little else is fetched or
        decoded."""
        stored = self.inner.layout
        base, end = stored.section_starts[section : section + 2].tolist()
        small = min(part_bytes, max(2 * count * stored.row_bytes, 32 * KIB))
        for first, part in counted(
            self.inner, self.inner.read_parts(section, 0, end - base, small), base, end
        ):
            left, rows = base + count - first, len(part[self.columns[0].name])
            yield part if rows <= left else cut_rows(part, 0, left)
            if rows >= left:
                return


class _Group(NamedTuple):
    """Columns that are read together."""

    source: Source
    offsets: np.ndarray
    """All that any of them needs."""
    shifts: np.ndarray
    """For each stretch, what turns a stored row's number into its number in `source`."""


class Contexts(Source):
    def __init__(
        self, context: Context, selection: Selection, source_for: Callable[[Source, Wrap], Source]
    ) -> None:
        """`source_for` chooses how to read a reader. It applies the wrapper to one that is to be cached."""
        assert selection.episodes is not None
        self._context, self._selection, self._episodes = context, selection, selection.episodes
        self._back, self._ahead = reach_of(context)
        stored, chosen = selection.stored, selection.reader
        edges = _stretch_edges(stored.layout, self._back + self._ahead + 1)
        episode = self._episodes.searchsorted(edges)  # which starts at each edge, or else next after it
        owned_from = np.minimum(edges + self._back, self._episodes[episode])
        self._starts, self._stops = (
            edges[:-1],
            np.minimum(owned_from + self._ahead, self._episodes[episode])[1:],
        )
        self.layout = replace(chosen.layout, section_rows=np.diff(self._chosen_before(owned_from)))
        self._groups = []
        for names in _read_together(stored, context):
            reader = stored if len(names) == len(stored.columns) else selection.stored_columns(names)
            source = source_for(reader, lambda reader: Overlapping(reader, self._starts, self._stops))
            overlaps = source.layout.rows > stored.layout.rows
            shifts = source.layout.section_starts[:-1] - self._starts if overlaps else 0 * self._starts
            offsets = dict.fromkeys(offset for name in names for offset in context.offsets.get(name, [0]))
            self._groups.append(_Group(source, np.array(list(offsets)), shifts))
        # A filter may have left out the nulls of the rows themselves, but not those of their neighbours.
        self.columns = tuple(
            made
            for whole, kept in zip(stored.columns, chosen.columns, strict=True)
            for made in (_with_context(whole, context) if whole.name in context.offsets else [kept])
        )
        self._by_name = {column.name: column for column in self.columns}
        if len(self._by_name) < len(self.columns):
            raise DataError(
                'With edges="repeat", a Context adds COLUMN_real for each of its columns, but the data has a '
                "column of such a name. Leave that out of `columns`."
            )
        row_bytes = sum(column.row_bytes for column in self.columns if column.fixed)
        limits.enforce(row_bytes, limits.ROW_BYTES, "Bytes in a row with its context", "Use fewer offsets.")

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        found: Rows = {}
        for group, wanted, real in self._wanted(rows):
            count, offsets = wanted.size, group.offsets.tolist()
            needs = {c.name: list(self._context.offsets.get(c.name, [0])) for c in group.source.columns}
            flat = {
                c.name: out[c.name].reshape(count, *c.shape)
                for c in group.source.columns
                if c.name in out and needs[c.name] == offsets
            }
            try:
                taken = group.source.take(wanted.ravel(), flat, context)
            except BadRows as error:
                raise BadRows({place // len(offsets): why for place, why in error.causes.items()}) from None
            for name, values in taken.items():
                among: slice | list[int] = slice(None)
                if needs[name] != offsets:
                    among = list(
                        map({offset: n for n, offset in enumerate(offsets)}.__getitem__, needs[name])
                    )
                    places = np.arange(count).reshape(wanted.shape)[:, among].ravel()
                    values = take_rows({name: values}, places)[name]
                if name in self._context.offsets:
                    values = _stacked(self._by_name[name], values, len(rows), len(needs[name]))
                    if real is not None:
                        found[f"{name}_real"] = np.ascontiguousarray(real[:, among])
                found[name] = values
        return {name: found[name] for name in self._by_name}

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Release | None:
        (begin, begins_in), (end, ends_in) = self._stored(starts), self._stored(stops - 1)
        begin = np.maximum(begin - self._back, self._starts[begins_in])
        end = np.minimum(end + self._ahead + 1, self._stops[ends_in])
        urgent, releases = None if first is None else self._stored(first), list[Release]()

        def release() -> None:
            for each in releases:
                each()

        try:
            for source, _, shifts in self._groups:
                own_first = urgent and urgent[0] + shifts[urgent[1]]
                held = source.hold(
                    begin + shifts[begins_in], end + shifts[ends_in], owner=owner, first=own_first
                )
                releases += filter(None, [held])
        except BaseException:
            release()
            raise
        return release if releases else None

    def wait(self, rows: np.ndarray, progress: Progress) -> frozenset[object]:
        buckets = [
            group.source.wait(wanted.ravel(), progress) for group, wanted, _ in self._wanted(rows, few=True)
        ]
        return frozenset().union(*buckets)

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
        """Each row's neighbours are taken to be of its own size."""
        (stored, stretch), total = self._stored(starts), np.zeros(len(starts), np.int64)
        for source, offsets, shifts in self._groups:
            if not all(column.fixed for column in source.columns):
                sizes = source.sizes(rows := stored + shifts[stretch], rows + 1)
                total += len(offsets) * (source.layout.row_bytes if sizes is None else sizes)
        return total * (stops - starts)

    def origins(self, row: int) -> list[Origin]:
        return self._selection.reader.origins(row)

    def locate(self, row: int) -> str:
        return f"the context of {self._selection.reader.locate(row)}"

    def __repr__(self) -> str:
        return f"Contexts({', '.join(repr(group.source) for group in self._groups)})"

    def _stored(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These rows' stored numbers, and their stretches."""
        return self._selection.stored_rows(rows), self.layout.section_of(rows)

    def _wanted(
        self, rows: np.ndarray, *, few: bool = False
    ) -> Iterator[tuple[_Group, np.ndarray, np.ndarray | None]]:
        """For each group: its rows that make these contexts, and which of them are not repeats.

        With `few`, it gives only one row of each context, where the others are sure to be in the same block.
        """
        stored, stretch = self._stored(rows)
        if repeats := self._context.edges == "repeat":
            episode = last_at_or_before(self._episodes, stored)
            lowest, highest = self._episodes[episode, None], self._episodes[episode + 1, None] - 1
        for group in self._groups:
            offsets, shifts = group.offsets, group.shifts[stretch]
            if few and self.layout.sequential:
                offsets = offsets[:1]
            if repeats:
                asked = stored[:, None] + offsets
                nearest = asked.clip(lowest, highest)
                yield group, nearest + shifts[:, None], nearest == asked
            else:
                yield group, (stored + shifts)[:, None] + offsets, None

    def _chosen_before(self, stored: np.ndarray) -> np.ndarray:
        """How many of the dataset's rows lie before each of these stored ones, by bisection."""
        low, high = np.zeros_like(stored), np.full_like(stored, self._selection.reader.layout.rows)
        while len(open_ := np.flatnonzero(low < high)):
            middle = (low[open_] + high[open_]) // 2
            before = self._selection.stored_rows(middle) < stored[open_]
            low[open_[before]], high[open_[~before]] = middle[before] + 1, middle[~before]
        return low


def _stretch_edges(stored: Layout, context_rows: int) -> np.ndarray:
    """Each stretch's first stored row, and then the number of rows. A sequential section is never cut."""
    least = STRETCH_CONTEXTS * context_rows
    if stored.sequential:
        least = max(least, min(SEQUENTIAL_BYTES // stored.row_bytes, stored.rows // LEAST_STRETCHES))
        starts = stored.section_starts[:-1][stored.section_rows > 0]
        starts = starts[np.diff(starts // least, prepend=-1) > 0]
    else:
        starts = np.arange(0, stored.rows, max(STRETCH_BYTES // stored.row_bytes, least))
    return np.append(starts, stored.rows)


def _read_together(stored: Source, context: Context) -> list[Sequence[str]]:
    """Columns with other offsets are read apart, unless that would fetch or parse whole rows again."""
    layout, names = stored.layout, [column.name for column in stored.columns]
    if not isinstance(stored, Columnar | HasPlacement) and (layout.sequential or layout.remote):
        return [names]
    alike: dict[object, list[str]] = {}
    for name in names:
        alike.setdefault(context.offsets.get(name, (0,)), []).append(name)
    return list(alike.values())


def _with_context(column: Column, context: Context) -> list[Column]:
    count, kind = len(context.offsets[column.name]), column.arrow_type
    if column.kind is Kind.ARROW:
        made = replace(column, arrow_type=pa.list_(kind, count))
    else:
        kind = None if kind is None or is_tensor(kind) else pa.list_(kind, count)
        made = replace(
            column, shape=(count if column.kind is Kind.DENSE else -1, *column.shape), arrow_type=kind
        )
    real = Column(f"{column.name}_real", Kind.DENSE, np.dtype(bool), (count,))
    return [made, real] if context.edges == "repeat" else [made]


def _stacked(column: Column, values: Values, rows: int, each: int) -> Values:
    """The values of `each` stored rows at a time, as one row."""
    if column.kind is Kind.ARROW:
        return pa.Array.from_buffers(column.arrow_type, rows, [None], children=[values])
    values = values.reshape(rows, each, *values.shape[1:])
    if column.kind is Kind.DENSE:
        return values
    forms = ({None if cell is None else (cell.dtype, cell.shape) for cell in cells} for cells in values)
    if bad := [row for row, own in enumerate(forms) if len(own) > 1 or None in own]:
        raise BadRows(dict.fromkeys(bad, f"column {column.name!r} is null, or changes its shape, within it."))
    return object_array(np.stack(list(cells)) for cells in values)
