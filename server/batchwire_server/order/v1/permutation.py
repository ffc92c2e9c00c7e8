"""Keyed permutations in our own integer arithmetic, since numpy promises no stable stream."""

import math

import numpy as np

from batchwire_server.base.hashing import derive, scramble
from batchwire_server.base.kernel import sort_hashes

TABLE_BITS = 22
ROUNDS = 8


class Permutation:
    """A shuffle of range(size). Small ones are a table of sorted hashes; large ones take no memory."""

    def __init__(self, size: int, key: int) -> None:
        self._size, self._key = size, key
        self._table = _sorted_hashes(size, key) if size <= 1 << TABLE_BITS else None

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        if self._table is None:
            return self._walk(numbers, forward=True)
        return self._table.take(numbers).astype(np.int64)

    def inverse(self, numbers: np.ndarray) -> np.ndarray:
        if self._table is None:
            return self._walk(numbers, forward=False)
        table = np.empty(self._size, np.int64)
        table[self._table] = np.arange(self._size)
        return table[numbers]

    def _walk(self, numbers: np.ndarray, *, forward: bool) -> np.ndarray:
        """A Feistel network over the smallest square that holds `size`, repeated until it lands inside."""
        side = math.isqrt(self._size - 1) + 1
        rounds = [(turn % 2, derive(self._key, turn)) for turn in range(ROUNDS)]
        result = np.array(numbers, np.int64)
        outside = np.arange(len(result))
        while len(outside):
            halves = list(np.divmod(result[outside], side))
            for half, key in rounds if forward else reversed(rounds):
                shift = ((scramble(key, halves[1 - half]) >> np.uint64(32)) * np.uint64(side)) >> np.uint64(
                    32
                )
                moved = halves[half] + (shift.view(np.int64) if forward else side - shift.view(np.int64))
                halves[half] = moved - side * (moved >= side)
            result[outside] = landed = halves[0] * side + halves[1]
            outside = outside[landed >= self._size]
        return result


def _sorted_hashes(size: int, key: int) -> np.ndarray:
    """Each number rides in the low bits of its hash, so there are no ties and any sort will do."""
    low = np.uint64((1 << TABLE_BITS) - 1)
    hashes = np.empty(size, np.uint64)
    for start in range(0, size, 1 << 15):  # in runs that stay in the CPU's cache
        numbers = np.arange(start, min(start + (1 << 15), size), dtype=np.uint64)
        np.bitwise_or(scramble(key, numbers) & ~low, numbers, out=hashes[start : start + len(numbers)])
    sort_hashes(hashes)
    hashes &= low
    return hashes.astype(np.int32)
