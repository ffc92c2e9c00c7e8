"""A shuffle of the blocks in which any few neighbours are spread evenly over the epoch."""

import numpy as np

from batchwire_server.base.hashing import scramble
from batchwire_server.base.layout import Blocks, Layout

STRATUM_BLOCKS = 64
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""The golden ratio's share of 2^64. However many of its multiples are taken, they are evenly spaced."""


class SpreadBlocks:
    """A permutation, as `v1.permutation` has. Each block gets a lane and a time, and they are sorted by
    those.

    A time is a uint64, which wraps around. Each stratum of neighbouring blocks starts at a time of its own.
    """

    def __init__(self, layout: Layout, blocks: Blocks, key: int, *, lanes: int, visits: int) -> None:
        """With `visits`, each section is a stratum, whose blocks share so many times between them."""
        numbers = np.arange(blocks.count)
        if visits:
            starts, _ = blocks.bounds(numbers)
            strata = layout.section_of(starts)
            turns = (starts - layout.section_starts[strata]) // blocks.size % visits
            step = np.uint64((2**64 - 1) // visits)
        else:
            (strata, turns), step = np.divmod(numbers, STRATUM_BLOCKS), _GOLDEN
        times = scramble(key, strata) + turns.astype(np.uint64) * step
        self._table = np.lexsort((numbers, times, scramble(key, times) % np.uint64(lanes)))

    def __call__(self, places: np.ndarray) -> np.ndarray:
        return self._table[places]

    def inverse(self, numbers: np.ndarray) -> np.ndarray:
        return self._table.argsort()[numbers]
