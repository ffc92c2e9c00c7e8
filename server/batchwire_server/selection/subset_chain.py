"""Makes a dataset's splits and selections one after another, for files and for Python sources alike."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from batchwire._shared.data.choices import Choice, Listed, Slice, Split, Weighing, Where
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base.layout import Layout
from batchwire_server.base.source import Source
from batchwire_server.selection.arithmetic import arithmetic_subset
from batchwire_server.selection.matches import Matches, packed_masks
from batchwire_server.selection.splitting import NamedShards, Side
from batchwire_server.selection.subsets import Subset, SubsetSource

_PIECE_ROWS = 1 << 20


class SubsetChain:
    """Stored rows, and the subsets taken so far. Each subset is of the rows that the one before kept."""

    def __init__(self, stored: Layout, shards: Callable[[], NamedShards]) -> None:
        """`shards` is called only for a plain split."""
        self._stored, self._shards = stored, shards
        self.subsets: list[Subset] = []
        self._sides: list[Side] = []
        """The plain splits alone, as if no other subset had been taken."""
        self.splits = 0

    @property
    def layout(self) -> Layout:
        return self.subsets[-1].layout if self.subsets else self._stored

    def subset_for(self, choice: Split | Slice | Listed) -> Subset:
        """The subset for a choice that reads no column. The caller adds it to `subsets`."""
        if not isinstance(choice, Split) or choice.exact:
            return arithmetic_subset(choice, self.layout, self.splits)
        alone = len(self._sides) == len(self.subsets)
        whole, shards = (
            (self._sides[-1].layout, self._sides[-1].kept) if self._sides else (self._stored, self._shards())
        )
        self._sides.append(side := Side(choice, self.splits, whole, shards))
        if alone:
            return side
        return Matches(
            self.layout, [packed_masks(self._on_side(section)) for section in range(len(whole.section_rows))]
        )

    def _on_side(self, section: int) -> Iterator[np.ndarray]:
        """Which of the rows that are left in a section have stored numbers on the plain splits' side."""
        if self.layout.section_rows[section]:
            masks = (self._stored_masks(subsets, section) for subsets in (self._sides, self.subsets))
            yield from (on_side[left] for on_side, left in zip(*masks, strict=True))

    def _stored_masks(self, subsets: Sequence[Subset], section: int) -> Iterator[np.ndarray]:
        """Which of a section's stored rows all these subsets keep, a piece at a time."""
        rows, starts = int(self._stored.section_rows[section]), [0] * len(subsets)
        for first in range(0, rows, _PIECE_ROWS):
            mask = np.ones(min(_PIECE_ROWS, rows - first), bool)
            for number, subset in enumerate(subsets):
                if count := int(np.count_nonzero(mask)):
                    mask[mask.copy()] = subset.mask(section, starts[number], starts[number] + count)
                    starts[number] += count
            yield mask


def chosen_rows(source: Source, choices: Sequence[Choice]) -> Source:
    """The rows of a Python source that its splits and selections keep."""
    shards = NamedShards.of([""], np.array([0, source.layout.rows]))
    chain = SubsetChain(source.layout, lambda: shards)
    for choice in choices:
        if isinstance(choice, Where | Weighing) or (isinstance(choice, Split) and choice.by):
            raise InvalidRequest(
                "A filter, weights and a split `by` a column apply to files, not to a Python source."
            )
        chain.subsets.append(subset := chain.subset_for(choice))
        source = SubsetSource(source, subset)
        chain.splits += isinstance(choice, Split)
    return source
