"""What passes between readers, ops and the engine besides the rows themselves."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Column, Rows
from batchwire_server.base.progress import Progress

Destinations: TypeAlias = Mapping[str, np.ndarray]
"""Parts of the outgoing buffer, by column. A stage that fills one and returns it saves a copy.

They hold stale bytes, so whoever returns one must have written all of it.
"""

_PARTICULARS = re.compile(r"""(column '[^']*')|(?<![ac-zA-Z])(['"])(?:\\.|(?!\2)[^\\])*\2|-?\d[\d.,]*""")


def destination(out: Destinations, column: Column, rows: int) -> np.ndarray:
    """Where to write `rows` rows of a fixed column: its part of the outgoing buffer, else a new array."""
    found = out.get(column.name)
    return np.empty((rows, *column.shape), column.dtype) if found is None else found


@dataclass(frozen=True)
class RoundedLabel(Column):
    """Marks labels that their format stores as float32, whatever the writer meant, for Cast to check."""


class BadRows(DataError):
    """Some rows cannot be decoded, and the rest could be.

    `causes` maps a place among the rows asked for (not a row number) to what is wrong there, naming
    the column. The engine adds the shard and row, and raises or makes fillers as `on_error` says.
    """

    def __init__(self, causes: Mapping[int, str]) -> None:
        super().__init__(next(iter(causes.values())))
        self.causes = causes


def kind_of(cause: str) -> str:
    """A cause without its numbers and quoted values, so that rows that are bad alike can be counted."""
    return _PARTICULARS.sub(r"\1", cause)


class BadValueCause(str):
    """The cause of a row that Python made in another form than the first. Fillers would be no cure for it."""


class Kept(ABC):
    """What one stage has kept of a run of rows in earlier epochs, by place among them. See `Stage.keeps`."""

    found: Sequence[np.ndarray | None]
    """Read-only. None for a row of which nothing is kept."""

    @abstractmethod
    def has_room(self, nbytes: int) -> bool:
        """Whether it is worth any extra work to offer a value of this size."""

    @abstractmethod
    def keep(self, place: int, value: np.ndarray) -> None:
        """Offer a value, which is copied if there is room."""


@dataclass(frozen=True)
class WholeBatch:
    """The batch that a run of rows is. Once some have proved bad, the run is only the rest of it."""

    key: int
    """Its first row's, as no stage has changed it."""
    rows: int
    places: np.ndarray
    """Those of the run's rows."""


@dataclass(frozen=True)
class RowContext:
    """Who a run of rows is for."""

    keys: np.ndarray
    """A uint64 for each row, from the seed, the epoch and the row's occurrence. All randomness is drawn
    from these. The pipeline gives each stage keys of its own."""
    progress: Progress
    epoch: int = 0
    rank: int = 0
    world_size: int = 1
    scratch: Callable[[int], AbstractContextManager[object]] = nullcontext
    """Waits until the budget has so many bytes to work in. What it yields is true if that was
    enough to be counted, and then none of it may be kept. Calls must not nest."""
    kept: Kept | None = None
    """Given only to a stage that `keeps` something, and only where its rows are the same in every epoch."""
    batch: WholeBatch | None = None
    """Given where a stage is `batched`. Without it, such a stage takes the run for a batch."""
    many_steps: bool = False
    """Whether the rows may be those of several steps. A stage that pads to the longest gives `Unpadded`."""

    def only(self, places: np.ndarray) -> "RowContext":
        batch = self.batch and replace(self.batch, places=self.batch.places[places])
        return replace(self, keys=self.keys[places], batch=batch)


@dataclass(frozen=True)
class Unpadded:
    """A column's rows, which the body is to pad along their first axis, each to the longest of its step."""

    items: np.ndarray | None
    """Those of all the rows, end to end. None if each is 1, as in a mask."""
    lengths: np.ndarray
    multiple: int = 1


class MarkedRows(dict[str, Any]):
    """A part of which some rows are bad, and hold no real values.

    A compressed shard cannot be read again row by row, and jobs share its cached blocks whatever their
    `on_error`. So its good rows are kept along with what is wrong with the others.
    """

    def __init__(self, rows: Rows, causes: Mapping[int, str]) -> None:
        super().__init__(rows)
        self.causes = causes
        """By place in the part."""


def causes_of(part: Rows) -> Mapping[int, str]:
    return part.causes if isinstance(part, MarkedRows) else {}


class RowsWithKept(dict[str, Any]):
    """Rows, with what the stages have kept of them in earlier epochs."""

    kept: Mapping[int, Kept]
    """By the op's place."""


def groups(labels: np.ndarray) -> list[tuple[int, np.ndarray | slice]]:
    """Each distinct label, with the places that have it."""
    if not len(labels):
        return []
    if (lowest := labels.min()) == labels.max():
        return [(int(lowest), slice(None))]
    by_label = labels.argsort(kind="stable")
    distinct, firsts = np.unique(labels[by_label], return_index=True)
    return list(zip(distinct.tolist(), np.split(by_label, firsts[1:]), strict=True))


def runs(sizes: np.ndarray, most: int) -> Iterator[slice]:
    """Consecutive runs that each add up to at most `most`, or are a single item."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - sizes[start] + most, "right")))
        yield slice(start, stop)
        start = stop


def take_rows(rows: Rows, places: np.ndarray) -> Rows:
    return {name: v[places] if isinstance(v, np.ndarray) else v.take(places) for name, v in rows.items()}


def cut_rows(rows: Rows, start: int, stop: int) -> Rows:
    """Some of a part, for the cache. That copies Arrow's arrays itself, but may keep numpy's as they are."""
    causes = {at - start: cause for at, cause in causes_of(rows).items() if start <= at < stop}
    cut = {name: values[start:stop] for name, values in rows.items()}
    return MarkedRows({n: v.copy() if isinstance(v, np.ndarray) else v for n, v in cut.items()}, causes)


def join_rows(pieces: Sequence[Rows], places: np.ndarray) -> Rows:
    """Pieces with the same columns as one. `places` says where each of their rows goes, piece by piece."""
    joined = {}
    for name, first in pieces[0].items():
        join = np.concatenate if isinstance(first, np.ndarray) else pa.concat_arrays
        joined[name] = join([piece[name] for piece in pieces]) if len(pieces) > 1 else first
    return joined if (np.diff(places) == 1).all() else take_rows(joined, places.argsort())


def without_bad_rows(
    count: int, make: Callable[[np.ndarray], Rows], report: Callable[[int, str], None]
) -> tuple[Rows | None, np.ndarray]:
    """Calls `make` with places below `count`, and again without each bad one that it names, which is
    reported.

    Returns the rows, or None if all are bad, and their places.
    """
    places = np.arange(count)
    while len(places):
        try:
            return make(places), places
        except BadRows as error:
            for among, cause in sorted(error.causes.items()):
                report(int(places[among]), cause)
            places = np.delete(places, list(error.causes))
    return None, places
