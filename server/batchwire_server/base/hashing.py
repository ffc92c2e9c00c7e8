"""The project's own keyed hashes. Saved states rest on them, so they can never change."""

import numpy as np

_MASK = (1 << 64) - 1
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's


def derive(*numbers: int) -> int:
    """One 64-bit key from several non-negative integers. Their order matters."""
    key = 0
    for number in numbers:
        key = (key + (number + 1) * _GOLDEN) & _MASK
        key = (key ^ key >> 30) * _FIRST & _MASK
        key = (key ^ key >> 27) * _SECOND & _MASK
        key ^= key >> 31
    return key


def scramble(key: int | np.ndarray, numbers: int | np.ndarray) -> np.ndarray:
    """A well-mixed uint64 for each pair of key and number. At least one of the two is an array."""
    x = np.add(
        np.multiply(np.asarray(numbers).astype(np.uint64), np.uint64(_GOLDEN)), np.asarray(key, np.uint64)
    )
    x ^= x >> np.uint64(30)
    x *= np.uint64(_FIRST)
    x ^= x >> np.uint64(27)
    x *= np.uint64(_SECOND)
    x ^= x >> np.uint64(31)
    return x
