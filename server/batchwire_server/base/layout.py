"""How a source's rows lie in sections, which is all that an order knows of it, and the blocks in them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from batchwire_server.base.kernel import last_at_or_before


@dataclass(frozen=True, eq=False)
class Layout:
    """Saved states rest on these values, so a format may never change how it derives them.

    They depend on the data, `filter` and `pack` alone, and not on the columns chosen, the ops or the
    server. Only `remote` depends on where the files lie.
    """

    section_rows: np.ndarray
    """The int64 size of each stretch that no block may cross: a shard, or a row group. Zeros are fine."""
    row_bytes: int
    """The mean size of a decoded row, with all its columns. At least 1."""
    sequential: bool = False
    """Whether a section can only be decoded from its start, and so is one block."""
    remote: bool = False
    """Whether any shard is in a store, or on a network mount."""
    random_access: bool = False
    """Whether single rows can be read without their neighbours."""
    file_per_row: bool = False
    """Whether each row is a file, so that reading rows together saves nothing."""
    flat: bool = False
    """Whether each shard is one array, so that a column of scalars is a run of tokens that Pack can cut."""

    @cached_property
    def section_starts(self) -> np.ndarray:
        """Each section's first row number, and then the number of rows."""
        return np.concatenate([[0], np.cumsum(self.section_rows, dtype=np.int64)])

    @cached_property
    def rows(self) -> int:
        return int(self.section_starts[-1])

    def section_of(self, rows: np.ndarray) -> np.ndarray:
        return last_at_or_before(self.section_starts, rows)


class Blocks:
    """Runs of `size` rows, numbered in the dataset's order. The last of each section may be short."""

    def __init__(self, layout: Layout, size: int | np.ndarray) -> None:
        """An array has a size for each section."""
        self._layout, longest = layout, max(1, int(layout.section_rows.max(initial=0)))
        self.size = min(max(1, int(np.max(size, initial=0))), longest)
        self._sizes = np.broadcast_to(np.clip(size, 1, longest), layout.section_rows.shape)
        self._firsts = np.concatenate([[0], np.cumsum(-(-layout.section_rows // self._sizes))])
        self.count = int(self._firsts[-1])

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        section = self._layout.section_of(rows)
        return self._firsts[section] + (rows - self._layout.section_starts[section]) // self._sizes[section]

    def of_ranges(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Every block that these ranges of rows touch, once each, ascending. No range is empty."""
        first = self.of_rows(starts)
        counts = self.of_rows(stops - 1) - first + 1
        return np.unique(np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts))

    def bounds(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each block's first row, and the row after its last."""
        section = self._firsts.searchsorted(blocks, "right") - 1
        sizes = self._sizes[section]
        starts = self._layout.section_starts[section] + (blocks - self._firsts[section]) * sizes
        return starts, np.minimum(starts + sizes, self._layout.section_starts[section + 1])

    def short(self) -> tuple[np.ndarray, np.ndarray]:
        """The blocks with fewer than `size` rows, and how many each lacks."""
        lacking = -self._layout.section_rows % self._sizes
        return self._firsts[1:][lacking > 0] - 1, lacking[lacking > 0]
