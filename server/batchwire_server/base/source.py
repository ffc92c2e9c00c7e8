"""The one interface that rows pass through between a file and a chunk.

A format's `Reader` is a source, and so is a Python object. Every other concern is a source that wraps one: a
filter, a pack, the block cache. Opening composes them once, and `repr` shows the result, such as
`Cached(SubsetReader(ParquetReader))`. docs/extending.md adds a wrapper.
"""

from abc import ABC
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Column, Rows
from batchwire_server.base.layout import Layout
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, Destinations, RowContext, causes_of, runs

Release: TypeAlias = Callable[[], None]
"""Ends a hold. It is called once, from any thread, after the last `take` that relies on the hold."""


class Origin(NamedTuple):
    """Where a row, or one document of a packed row, is stored."""

    shard: str
    row: int
    tokens: tuple[int, int] | None = None
    """For a packed row, the stretch of the document that it holds."""


class Source(ABC):
    """Numbered rows. All the streams that read a dataset share its source, and their threads call it at once.

    A stream calls `hold` for each shuffle window. For each chunk it then calls `wait`, and a pool's thread
    calls `take`. Only `take` decides what a batch holds: the other two make it quick.
    """

    columns: tuple[Column, ...]
    layout: Layout
    waits_for: frozenset[object] = frozenset()
    """The pools of worker processes that `take` waits for. With any, it needs no core of the server's."""

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        """These row numbers, in this order. They may repeat. It raises `BadRows` for those that are bad.

        Unless the layout has `random_access`, they must be held. Only Python sources use the `context`, and
        they always get one.
        """
        raise TypeError(f"Single rows of {self!r} cannot be read.")

    def read(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        """As `read_parts`, but it raises at a bad row, so that no scan or pack can take a blank for a
        value."""
        row = int(self.layout.section_starts[section]) + start
        for part in self.read_parts(section, start, stop, part_bytes):
            for place, cause in sorted(causes_of(part).items()):
                raise DataError(f"Cannot read {self.locate(row + place)}: {cause}")
            row += len(next(iter(part.values()), ()))
            yield part
            del part  # before the next is decoded

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        """Rows `start` to `stop` of one section, in order, in parts of about `part_bytes` at most.

        A sequential layout's sections are only ever asked for whole. The parts are cached, so they must
        not be small views of something large. They may be `MarkedRows`.
        """
        rows = self.layout.section_starts[section] + np.arange(start, stop)
        for run in runs(np.maximum(stored_bytes(self, rows, rows + 1), 64), part_bytes):
            try:
                yield self.take(rows[run], {})
            except BadRows as error:
                place, cause = min(error.causes.items())
                raise DataError(f"Cannot read {self.locate(int(rows[run][place]))}: {cause}") from None

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Release | None:
        """Begin loading these ranges of row numbers, those of the rows `first` before the others.

        Without `first` this is read-ahead. Owners get equal turns at loading. None means that nothing is
        held.
        """
        return None

    def wait(self, rows: np.ndarray, progress: Progress) -> frozenset[object]:
        """Wait for these held rows to load. Returns the buckets that `take` will have to wait for even so."""
        return frozenset()

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
        """About the bytes of the columns of no fixed size, in each of these ranges of row numbers.

        No range is empty or crosses a section's end. None if only decoding would tell.
        """
        return None

    def origins(self, row: int) -> list[Origin]:
        """Where a row is stored. Only a packed row has more than one."""
        return [Origin("", row)]

    def locate(self, row: int) -> str:
        """The same for a message, such as "row 7 of '/data/a.rec'"."""
        origin = self.origins(row)[0]
        return f"row {origin.row} of {origin.shard!r}"

    def __repr__(self) -> str:
        inner = getattr(self, "inner", None)
        return type(self).__name__ + (f"({inner!r})" if inner else "")


class Wrapper(Source):
    """Passes the calls of a stream on to the source inside it. A subclass overrides what it changes."""

    def __init__(self, inner: Source) -> None:
        self.inner, self.columns, self.layout = inner, inner.columns, inner.layout
        self.waits_for = inner.waits_for

    def inner_rows(self, rows: np.ndarray) -> np.ndarray:
        """The numbers that these rows have in `inner`. A wrapper that changes them must keep their order."""
        return rows

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        return self.inner.take(self.inner_rows(rows), out, context)

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Release | None:
        first = None if first is None else self.inner_rows(first)
        return self.inner.hold(
            self.inner_rows(starts), self.inner_rows(stops - 1) + 1, owner=owner, first=first
        )

    def wait(self, rows: np.ndarray, progress: Progress) -> frozenset[object]:
        return self.inner.wait(self.inner_rows(rows), progress)

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
        """Exact for single rows. A longer range gets its share of the stretch of `inner` that it lies in."""
        firsts, ends = self.inner_rows(starts), self.inner_rows(stops - 1) + 1
        sizes = self.inner.sizes(firsts, ends)
        return None if sizes is None else sizes // (ends - firsts) * (stops - starts)

    def origins(self, row: int) -> list[Origin]:
        return self.inner.origins(int(self.inner_rows(np.array([row]))[0]))

    def locate(self, row: int) -> str:
        return self.inner.locate(int(self.inner_rows(np.array([row]))[0]))


def stored_bytes(source: Source, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """About the bytes of all the columns, in ranges such as `Source.sizes` takes."""
    fixed = [column.row_bytes for column in source.columns if column.fixed]
    sizes = 0 if len(fixed) == len(source.columns) else source.sizes(starts, stops)
    return (
        (stops - starts) * source.layout.row_bytes if sizes is None else (stops - starts) * sum(fixed) + sizes
    )


def read_counted(
    source: Source, section: int, start: int, stop: int, part_bytes: int
) -> Iterator[tuple[int, Rows]]:
    """`Source.read` by row numbers of the dataset, as `counted` gives it."""
    base = int(source.layout.section_starts[section])
    return counted(source, source.read(section, start - base, stop - base, part_bytes), start, stop)


def counted(source: Source, parts: Iterator[Rows], start: int, stop: int) -> Iterator[tuple[int, Rows]]:
    """Each part, with the number of its first row. Raises unless they hold exactly `start` to `stop`."""
    at = start
    for rows in parts:
        first, at = at, at + len(rows[source.columns[0].name])
        if first < at <= stop:
            yield first, rows
        del rows  # before the next part is decoded
    if at != stop:
        raise DataError(
            f"The block that starts at {source.locate(start)} holds {at - start:,} rows, but its header "
            f"promised {stop - start:,}. The file is damaged: write it again."
        )
