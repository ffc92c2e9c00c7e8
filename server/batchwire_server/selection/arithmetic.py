"""The subsets that follow from row numbers alone: slices, lists and exact splits.

They keep nothing for each row. Saved states rest on which rows a split has, so this can never change.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate

import numpy as np
import xxhash

from batchwire._shared.data.choices import Listed, Slice, Split
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base.hashing import derive, scramble
from batchwire_server.base.layout import Layout
from batchwire_server.selection.subsets import Subset


def arithmetic_subset(choice: Split | Slice | Listed, whole: Layout, earlier_splits: int) -> Subset:
    rules: list[_Rule]
    if isinstance(choice, Split):
        rules = _halvings(choice, whole.rows, earlier_splits)
    elif isinstance(choice, Slice):
        rules = [_Stride(range(whole.rows)[choice.start : choice.stop : choice.step])]
    elif len(rows := choice.rows) and rows[-1] >= whole.rows:
        at = int(rows.searchsorted(whole.rows))
        raise InvalidRequest(
            f"select's rows[{at}] is {rows[at]:,}, but the dataset has only {whole.rows:,} rows."
        )
    else:
        rules = [_Listing(rows)]
    spelt = choice.data if isinstance(choice, Listed) else repr((choice, earlier_splits, whole.rows)).encode()
    return _RuleSubset(whole, rules, xxhash.xxh3_128_hexdigest(spelt))


def share_edges(shares: Sequence[float], total: int) -> list[int]:
    """Cuts `total` into parts that are each within one of their share."""
    sums = list(accumulate(map(Fraction, shares), initial=Fraction(0)))
    return [int(total * part / sums[-1] + Fraction(1, 2)) for part in sums]


class _Rule(ABC):
    """A subset of the integers from 0 on, which can be searched in both directions without a table."""

    @abstractmethod
    def at(self, places: np.ndarray) -> np.ndarray:
        """The kept numbers that have these places among them."""

    @abstractmethod
    def before(self, numbers: np.ndarray) -> np.ndarray:
        """How many kept numbers lie below each."""


class _Stride(_Rule):
    def __init__(self, kept: range) -> None:
        self._start, self._step, self._count = kept.start, kept.step if len(kept) > 1 else 1, len(kept)

    def at(self, places: np.ndarray) -> np.ndarray:
        return self._start + places * self._step

    def before(self, numbers: np.ndarray) -> np.ndarray:
        return np.clip(-((self._start - numbers) // self._step), 0, self._count)


class _Listing(_Rule):
    def __init__(self, kept: np.ndarray) -> None:
        self._kept = kept

    def at(self, places: np.ndarray) -> np.ndarray:
        return self._kept[places]

    def before(self, numbers: np.ndarray) -> np.ndarray:
        return self._kept.searchsorted(numbers)


class _Sample(_Rule):
    """Cuts the numbers below `total` into `count` even strata, and draws one from each."""

    def __init__(self, total: int, count: int, key: int) -> None:
        self.total, self.count, self._key = total, count, key

    def at(self, places: np.ndarray) -> np.ndarray:
        start, stop = (scaled(edge, self.total, self.count) for edge in (places, places + 1))
        return start + (scramble(self._key, places) % (stop - start).astype(np.uint64)).astype(np.int64)

    def before(self, numbers: np.ndarray) -> np.ndarray:
        stratum = scaled(numbers + 1, self.count, self.total, less=1)
        return stratum + (self.at(stratum) < numbers)


class _Complement(_Rule):
    """The numbers that a sample does not draw. The sample must be at most half of them."""

    def __init__(self, sample: _Sample) -> None:
        self._sample = sample

    def at(self, places: np.ndarray) -> np.ndarray:
        sample = self._sample
        stratum = scaled(places + 1, sample.count, sample.total - sample.count, less=1)
        return places + stratum + (sample.at(stratum) <= places + stratum)

    def before(self, numbers: np.ndarray) -> np.ndarray:
        return numbers - self._sample.before(numbers)


def _halvings(split: Split, total: int, earlier_splits: int) -> list[_Rule]:
    """The parts are halved until one is left. Each time, the half with fewer rows is a sample of both."""
    edges, low, high = share_edges(split.shares, total), 0, len(split.shares)
    rules: list[_Rule] = []
    while high - low > 1:
        middle, key = (low + high) // 2, derive(split.seed, earlier_splits, low, high)
        sizes, side = (edges[middle] - edges[low], edges[high] - edges[middle]), int(split.part >= middle)
        if not sizes[side]:
            return [_Stride(range(0))]
        if min(sizes):
            sample = _Sample(sum(sizes), min(sizes), key)
            rules.append(sample if side == int(sizes[1] < sizes[0]) else _Complement(sample))
        low, high = (middle, high) if side else (low, middle)
    return rules


def scaled(numbers: np.ndarray, times: int, over: int, *, less: int = 0) -> np.ndarray:
    """(numbers * times - less) // over, exactly, though the product may not fit in 64 bits."""
    guess = (numbers * (times / over)).astype(np.int64)
    # The remainder is small, so it does not matter that its terms wrap.
    return guess + (numbers * times - less - guess * over) // over


class _RuleSubset(Subset):
    """What is left when each rule in turn has kept some of what the one before kept."""

    def __init__(self, whole: Layout, rules: Sequence[_Rule], key: str) -> None:
        self.whole, self._rules, self._key = whole, rules, key
        self.layout = replace(whole, section_rows=np.diff(self._before(whole.section_starts)))

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        numbers = np.asarray(numbers, np.int64)
        for rule in reversed(self._rules):
            numbers = rule.at(numbers)
        return numbers

    def mask(self, section: int, start: int, stop: int) -> np.ndarray:
        first = int(self.whole.section_starts[section]) + start
        mask = np.zeros(stop - start, bool)
        mask[self.rows(np.arange(*self._before(np.array([first, first + len(mask)])))) - first] = True
        return mask

    def key(self, section: int) -> str:
        return f"{self._key}@{self.whole.section_starts[section]}"

    def _before(self, numbers: np.ndarray) -> np.ndarray:
        for rule in self._rules:
            numbers = rule.before(numbers)
        return numbers
