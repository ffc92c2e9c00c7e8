"""Joins the holds of a mix's datasets, so that a chunk takes their rows at once, straight into its body."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from batchwire_server.base.source import Hold, Joiner
from batchwire_server.engine.datasets.families import Families
from batchwire_server.engine.datasets.open_dataset import OpenDataset

APART_S, APART_S_PER_BYTE = 50e-6, 0.2e-9
"""About what a chunk loses on each dataset that is taken by itself, whose rows are then copied twice."""


@dataclass(eq=False)
class Join:
    """The holds of one family that can be joined in one way."""

    family: OpenDataset
    joiner: Joiner
    members: dict[int, Hold] = field(default_factory=dict)
    """By dataset. Some may have come since `hold` was made."""
    hold: Hold | None = None
    covers: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """Whether `hold` has each dataset of the mix."""
    owed_s: float = 0.0
    """What joining last took, less what has been lost since by not joining again."""


class Joins:
    """One stream's joins. It is called as the stream's `WindowKeeper`s are, whose holds it borrows."""

    def __init__(self, families: Families) -> None:
        self._families = families
        self._joins: dict[tuple[OpenDataset, Joiner], Join] = {}
        self._join_of: dict[int, Join] = {}
        self._covered: dict[int, Hold] = {}

    def apart(self, holds: Mapping[int, Hold]) -> list[int]:
        """The datasets whose present holds no join covers. A join of holds that have gone is dropped."""
        covered = self._covered
        for source in [source for source, hold in holds.items() if covered.get(source) is not hold]:
            if (join := self._join_of.get(source)) and join.members[source] is not holds[source]:
                self._dissolve(join)  # at once, or it would keep blocks that the cache counts as gone
                del join.members[source], self._join_of[source]
        return [source for source in holds if source not in covered]

    def offer(self, holds: Mapping[int, Hold], bytes_each: float) -> None:
        """Join these, which have been waited for, where they can be and it has come to pay.

        `bytes_each` is about what the chunk takes from each.
        """
        lost_s = defaultdict[Join, float](float)
        for source, hold in holds.items():
            if (family := self._families.of[source]) and (joiner := hold.joiner()):
                if (join := self._join_of.get(source)) is None:
                    join = self._joins.get((family, joiner)) or Join(family, joiner)
                    self._joins[family, joiner] = self._join_of[source] = join
                    join.members[source] = hold
                lost_s[join] += APART_S + bytes_each * APART_S_PER_BYTE
        for join, seconds in lost_s.items():
            join.owed_s -= seconds
            if join.owed_s <= 0 and len(join.members) > 1:
                self._make(join)

    def made(self) -> list[Join]:
        return [join for join in self._joins.values() if join.hold]

    def clear(self) -> None:
        self._joins, self._join_of, self._covered = {}, {}, {}

    def _make(self, join: Join) -> None:
        began, sources = time.thread_time(), sorted(join.members)
        firsts = self._families.firsts
        join.hold = join.joiner([join.members[source] for source in sources], firsts[sources].tolist())
        join.covers = np.zeros(len(firsts), bool)
        join.covers[sources] = True
        self._covered.update(join.members)
        join.owed_s = time.thread_time() - began

    def _dissolve(self, join: Join) -> None:
        if join.hold:
            join.hold = None
            for source in join.members:
                self._covered.pop(source, None)
