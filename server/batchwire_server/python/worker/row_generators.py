"""`np.random.default_rng(key)` for each of many keys, at a fifth of the cost.

Most of that cost is `SeedSequence` hashing the key, which is done here for all the keys at once. Each row
still gets a real `Generator` of its own, which it may keep, pickle or spawn from.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence, default_rng

_FEW_KEYS = 8  # which are quicker one by one
_POOL_WORDS = 4


def _multipliers(first: int, factor: int, count: int) -> np.ndarray:
    return np.array([[first * factor**power % 2**32] for power in range(count + 1)], np.uint32)


# The constants, and the steps of `_states`, are those of numpy's bit_generator.pyx.
_INTO_POOL = _multipliers(0x43B0D7E5, 0x931E8875, _POOL_WORDS**2)
_OUT_OF_POOL = _multipliers(0x8B51F9DD, 0x58F38DED, 2 * _POOL_WORDS)
_MIX_LEFT, _MIX_RIGHT = np.uint32(0xCA01F9DD), np.uint32(0x4973F715)


def generators(keys: Sequence[int]) -> Callable[[int], Generator]:
    """A function from a place among these keys, which have 64 bits, to a new generator."""
    if len(keys) < _FEW_KEYS or not _agrees_with_numpy():
        return lambda place: default_rng(keys[place])
    states = _states(keys)
    return lambda place: Generator(PCG64(_HashedSeed(keys[place], states[place])))


@functools.cache
def _agrees_with_numpy() -> bool:
    """Whether `_states` still matches `default_rng`, since a later numpy may choose another default."""
    keys = [1, 2**64 - 3]
    return all(
        PCG64(_HashedSeed(key, state)).state == default_rng(key).bit_generator.state
        for key, state in zip(keys, _states(keys), strict=True)
    )


def _states(keys: Sequence[int]) -> np.ndarray:
    """A row of `SeedSequence(key).generate_state(4, np.uint64)` for each key."""
    pool = np.zeros((_POOL_WORDS, len(keys)), np.uint32)
    pool[:2] = np.array(keys, "<u8").view("<u4").reshape(-1, 2).T
    pool = _hashed(pool, _INTO_POOL[: _POOL_WORDS + 1])
    for source in range(_POOL_WORDS):
        others = [word for word in range(_POOL_WORDS) if word != source]
        first = _POOL_WORDS + source * len(others)
        hashed = _hashed(pool[source], _INTO_POOL[first : first + len(others) + 1])
        mixed = _MIX_LEFT * pool[others] - _MIX_RIGHT * hashed
        pool[others] = mixed ^ (mixed >> 16)
    words = _hashed(np.concatenate([pool, pool]), _OUT_OF_POOL)
    return np.ascontiguousarray(words.T, "<u4").view("<u8").astype(np.uint64, copy=False)


def _hashed(words: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    """A row for each multiplier but the last."""
    words = (words ^ multipliers[:-1]) * multipliers[1:]
    return words ^ (words >> 16)


def _forwarded(name: str) -> Any:
    return property(operator.attrgetter(f"_real.{name}"))


class _HashedSeed(SeedSequence):
    """A `SeedSequence` whose first state is already computed. Any other use goes to a real one."""

    def __init__(self, key: int, state: np.ndarray) -> None:
        self._key = key
        self._known: np.ndarray | None = state

    def generate_state(self, *arguments: Any, **options: Any) -> Any:
        known, self._known = self._known, None
        return self._real.generate_state(*arguments, **options) if known is None else known

    @functools.cached_property
    def _real(self) -> SeedSequence:
        return SeedSequence(self._key)

    entropy, spawn_key, state = _forwarded("entropy"), _forwarded("spawn_key"), _forwarded("state")
    pool, pool_size = _forwarded("pool"), _forwarded("pool_size")
    spawn, n_children_spawned = _forwarded("spawn"), _forwarded("n_children_spawned")

    def __reduce__(self) -> Any:
        return self._real.__reduce__()

    def __repr__(self) -> str:
        return repr(self._real)
