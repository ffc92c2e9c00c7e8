"""Sections cut into blocks, and those blocks in a shuffled sequence. Neither lists every block."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from batchwire_server.base.hashing import derive
from batchwire_server.base.layout import Blocks
from batchwire_server.order.v1.permutation import Permutation

ShuffleBlocks: TypeAlias = Callable[[Blocks, int], Any]
"""Given the blocks and a key, makes what stands for their `Permutation`."""


def permuted(blocks: Blocks, key: int) -> Permutation:
    return Permutation(blocks.count, key)


class BlockSequence:
    """All the rows, block by block, with the blocks shuffled. A *slot* is a place in it.

    Finding a slot's block takes only the places of the short blocks, of which a section has one at
    most. That is what makes a seek into billions of rows immediate.
    """

    def __init__(self, blocks: Blocks, key: int, shuffle: ShuffleBlocks = permuted) -> None:
        self.blocks, self._block_at = blocks, shuffle(blocks, derive(key, 0))
        short, lacking = blocks.short()
        places = self._block_at.inverse(short)
        ascending = places.argsort()
        self._short_places = places[ascending]
        self._lacking_before = np.concatenate([[0], np.cumsum(lacking[ascending])])
        self._short_ends = (self._short_places + 1) * blocks.size - self._lacking_before[1:]
        self.rows_within = functools.lru_cache(4)(
            lambda block, rows: Permutation(rows, derive(key, 1, block))
        )

    def covering(self, start: int, stop: int) -> tuple[np.ndarray, int]:
        """The blocks that hold these slots, in sequence, and the first block's first slot."""
        ends = np.array([start, stop - 1])
        first, last = (
            ends + self._lacking_before[self._short_ends.searchsorted(ends, "right")]
        ) // self.blocks.size
        first_slot = first * self.blocks.size - self._lacking_before[self._short_places.searchsorted(first)]
        return self._block_at(np.arange(first, last + 1)), int(first_slot)
