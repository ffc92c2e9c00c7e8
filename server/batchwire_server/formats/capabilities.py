"""What only some readers can do. The one caller that needs each asks for it with `isinstance`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Rows
from batchwire_server.formats.placement import Placement
from batchwire_server.formats.reader import Reader


class Bounds(NamedTuple):
    """What is known of one column in one section, without decoding it."""

    ends: pa.Array | None = None
    """Two values, with every value but NaN between them. Of the column's type, but binary for strings."""
    nulls: bool = True
    """Whether there may be nulls."""
    values: bool = True
    """Whether there may be anything else."""


@runtime_checkable
class HasStatistics(Protocol):
    """For filters, which then need not scan."""

    date_partitions: frozenset[str]
    """Columns of text that come from folders' names, and hold only ISO dates."""

    def statistics(self, section: int) -> Iterator[Mapping[str, Bounds]]:
        """What is known of the columns. The cheapest answer comes first."""


@runtime_checkable
class HasLengths(Protocol):
    """For packs, which then need not decode a list column to count its tokens."""

    def lengths(self, section: int, column: str) -> np.ndarray | int | None:
        """The elements in each row; or in all, if only that is known and none is null; or None."""


@runtime_checkable
class HasFlatForm(Protocol):
    """For packs, where each shard stores the elements of its one list column end to end."""

    def flattened(self) -> Reader:
        """A reader with a `flat` layout, whose rows are those elements."""


@runtime_checkable
class HasPlacement(Protocol):
    """For memory maps."""

    def placement(self) -> Placement | None:
        """None unless its rows lie in its files just as they are delivered."""


class ColumnCost(NamedTuple):
    """The memory of one column of one section."""

    decoded_bytes: int
    held_bytes: int
    """By its decoder, however few rows are decoded at once."""


@runtime_checkable
class HasColumnCosts(Protocol):
    """For the block cache, which decodes a wide table a few columns at a time."""

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        """By name. It may read a footer. With more than one, the reader must be `Columnar` too."""


@runtime_checkable
class Columnar(Protocol):
    def narrowed(self, names: Sequence[str]) -> Reader:
        """A reader of only these of its columns, for `read`."""


NumberedParts: TypeAlias = Iterator[tuple[int, Rows]]
"""Runs of a section's rows, ascending, each with the number that its first has in the section."""


@runtime_checkable
class ReadsPages(Protocol):
    """For the block cache, where a shuffle's blocks are smaller than a sequential section."""

    def read_pages(
        self, section: int, starts: np.ndarray, stops: np.ndarray, part_bytes: int
    ) -> NumberedParts | None:
        """Runs that cover these ascending ranges of a section's rows. None if it can only be read whole."""


@runtime_checkable
class HasPages(Protocol):
    """For choosing the size of those blocks."""

    def page_rows(self, section: int) -> int:
        """About the fewest rows that `read_pages` decodes. 0 if it would give None."""

    def stored_bytes(self, section: int) -> Mapping[str, int]:
        """By column."""


TakeRegion: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Given row numbers, and a corner for each as int64 of shape (rows, axes of a row), gives one box of each."""


@runtime_checkable
class HasRegions(Protocol):
    """For a Crop that is a dataset's first op."""

    def region(self, column: str, shape: Sequence[int]) -> TakeRegion | None:
        """None unless boxes of this shape can be read alone, at half the cost of a large row or less."""


def column_costs(source: Any, section: int) -> dict[str, ColumnCost]:
    # Unlike `isinstance`, this remembers its answer.
    return source.column_costs(section) if issubclass(type(source), HasColumnCosts) else {}
