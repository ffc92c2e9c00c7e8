"""Which rows each rank gets at each step. Counts go in and row numbers come out, with no I/O.

Saved states rest on every detail of an order, so none is ever changed. A new one is a new version, in a
file or folder of its own beside `v1`, and a position says which version it belongs to. A dataset or mix names
the order that it needs, and `NEW_JOBS` says which version serves that name. docs/order.md draws them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from batchwire._shared.stepping import Stepping
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.layout import Layout
from batchwire_server.base.progress import Progress
from batchwire_server.base.registry import Registry
from batchwire_server.order.v1.grain import choose_grain
from batchwire_server.order.v3.row_shares import RowShares
from batchwire_server.order.v6.pools import BatchKeys


class Window(ABC):
    """Rows that are needed at about the same time, and so are worth keeping in the cache together."""

    following: "Callable[[], Window | None]"
    """The next window that this lane needs in this epoch."""
    last: bool
    """Whether nothing but the tail comes after it."""
    source = 0
    """Its dataset's number in a mix."""

    @abstractmethod
    def ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Starts and stops of ranges of row numbers that cover its rows."""

    def rows(self, slots: np.ndarray) -> np.ndarray:
        """The row numbers at these slots, which lie in this window. One that is only held need not tell."""
        raise NotImplementedError

    def prepare(self) -> None:  # noqa: B027 (most have nothing to compute)
        """Compute ahead whatever `rows` will need."""


@dataclass(frozen=True)
class DrawnRows:
    """The rows that a draw takes from one dataset."""

    rows: np.ndarray
    occurrences: np.ndarray
    """A number for each that tells it from every other draw of this dataset in the epoch."""
    windows: tuple[Window, ...] = ()
    """Those that hold the rows. None are known for a sampler's."""


@dataclass(frozen=True)
class MixedRows:
    """The rows that a draw takes from a mix. Each array has an entry for each row, in the batches' order.

    They are not sorted by dataset, so that a draw costs much the same however many datasets there are.
    """

    rows: np.ndarray
    occurrences: np.ndarray
    sources: np.ndarray
    """As int32."""
    window_numbers: np.ndarray
    """Places in `known_windows`."""
    known_windows: Sequence[Window]

    def cut(self, run: slice) -> "MixedRows":
        arrays = self.rows, self.occurrences, self.sources, self.window_numbers
        rows, occurrences, sources, window_numbers = (array[run] for array in arrays)
        return MixedRows(rows, occurrences, sources, window_numbers, self.known_windows)

    @cached_property
    def windows(self) -> dict[int, tuple[Window, ...]]:
        """For each dataset that is drawn on, those that hold its rows."""
        found: dict[int, tuple[Window, ...]] = {}
        for number in np.flatnonzero(np.bincount(self.window_numbers)).tolist():
            window = self.known_windows[number]
            found[window.source] = (*found.get(window.source, ()), window)
        return found

    def rows_of(self, source: int) -> np.ndarray:
        """Those of one dataset that is drawn on."""
        by_source, edges = self._sorted
        return self.rows[by_source[edges[source] : edges[source + 1]]]

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, list[int]]:
        return sorted_by_source(self.sources)


def sorted_by_source(sources: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The places of each source in turn, and where each source's begin among those."""
    # numpy sorts 16-bit integers by radix, and limits.MIX_SOURCES fits them.
    return sources.astype(np.int16).argsort(kind="stable"), [0, *np.bincount(sources).cumsum().tolist()]


@dataclass(frozen=True)
class Draw:
    """The rows of some whole, consecutive steps."""

    by_dataset: "list[DrawnRows] | MixedRows"
    """A list of one, unless the data is a mix."""
    batch_rows: list[int]
    positions: list[int]
    """The position after each step."""
    fillers: list[int] = field(default_factory=list)
    """The places of rows that only stand in, so that ranks stay level."""


class SpanSteps(Protocol):
    """One rank's steps through one span."""

    count: int

    def draw(self, first: int, count: int) -> Draw: ...


@dataclass(frozen=True)
class SortedRuns:
    """What a sample shows of data that is sorted by class."""

    rows: int
    """How many neighbouring rows have one class, on average."""
    page_rows: int
    """The rows that can be read without the rest of their sequential section. 0 if none can."""


@dataclass(frozen=True)
class OrderInputs:
    """What the later versions know of a snapshot, besides its layouts."""

    names: Sequence[str] = ()
    """Of a named mix's sources."""
    block_keys: Sequence[str] = ()
    """For each of those. Sources with equal keys take their blocks in the same sequence."""
    row_shares: RowShares | None = None
    """For a weighted shuffle."""
    sorted_runs: SortedRuns | None = None
    batch_keys: Sequence[BatchKeys] = ()
    """For each dataset, under a `Batching`."""
    progress: Progress = field(default_factory=Progress)


class Order(ABC):
    """One version of the order, for one snapshot. Each stream has its own; one thread calls it at a time."""

    table_bytes = 0
    """About the most memory that the latest walk's permutations take."""

    def __init__(
        self,
        layouts: Sequence[Layout],
        weights: Sequence[float] | None,
        rows: int,
        inputs: OrderInputs | None = None,
    ) -> None:
        """`weights` is None unless the datasets are a mix. `rows` make an epoch."""
        self.layouts, self.weights, self.rows, self.inputs = layouts, weights, rows, inputs or OrderInputs()

    @abstractmethod
    def resolve(self, shuffle: pb.Shuffle) -> tuple[pb.Shuffle, list[str]]:
        """The shuffle with its defaults filled in, and warnings about it."""

    def source_grains(self, shuffle: pb.Shuffle) -> Sequence[pb.Shuffle]:
        """For a named mix, the sizes that each source's passes get."""
        return ()

    def step_rows(self, stepping: Stepping) -> int:
        """About the rows in one rank's step of the latest walk."""
        return stepping.step_rows

    @abstractmethod
    def walk(self, span: pb.Span, stepping: Stepping, seed: int) -> SpanSteps:
        """From the span's position to the end of its epoch."""

    @abstractmethod
    def picks(self, span: pb.Span, stepping: Stepping) -> SpanSteps:
        """The rows that a sampler chose."""

    @staticmethod
    @abstractmethod
    def keys(seed: int, epoch: int, source: int | np.ndarray, occurrences: np.ndarray) -> np.ndarray:
        """A uint64 for each row drawn, from which ops take all their random numbers.

        `source` is the number in its mix of the rows' dataset, or of each row's.
        """


ORDERS: Registry[int, type[Order]] = Registry(
    {
        1: "order.v1.order:OrderV1",
        2: "order.v2.order:OrderV2",
        3: "order.v3.order:OrderV3",
        4: "order.v4.order:OrderV4",
        5: "order.v5:OrderV5",
        6: "order.v6.order:OrderV6",
    }
)

NEW_JOBS: dict[str, int] = {
    "plain": 1,
    "mix": 1,
    "named mix": 2,
    "weighted": 3,
    "sorted": 4,
    "large": 5,
    "batched": 6,
}
"""The version that a new job gets, by the name of the order that its data asks for."""


def plain_order_name(layout: Layout, shuffle: pb.Shuffle, is_sorted: Callable[[], object]) -> str:
    """A "plain" dataset that outgrows a window may need another order, where the sizes are left to the
    server."""
    coarse = shuffle.coarse if shuffle.HasField("coarse") else layout.remote
    window_rows = choose_grain(layout, coarse=coarse, window_rows=shuffle.window_rows).window_rows
    if shuffle.block_rows or layout.rows <= window_rows:
        return "plain"
    if is_sorted():
        return "sorted"
    return "large" if (layout.sequential or coarse) and not shuffle.window_rows else "plain"
