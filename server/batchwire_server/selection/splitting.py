"""A plain split, in which a row's side follows from the seed, its shard's name and its number in that shard.

It is arithmetic, and keeps nothing for each row. Users' held-out sets rest on it, so it can never change.

The parts are joined in pairs, smallest first, into a tree. At each fork the smaller branch is a `_Draw` from
the rows that reach the fork, and the larger branch has the rest.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import xxhash

from batchwire._shared.data.choices import Split
from batchwire_server.base.hashing import derive, scramble
from batchwire_server.base.layout import Layout
from batchwire_server.selection.arithmetic import scaled
from batchwire_server.selection.subsets import Subset

_FINEST = 1 << 30
"""A share is rounded to a fraction with at most this denominator, so 0.1 is exactly a tenth."""
_HALF = np.uint64(32)


@dataclass(frozen=True)
class NamedShards:
    """Which of a layout's rows each shard has."""

    keys: np.ndarray
    """A uint64 hash of each shard's name."""
    starts: np.ndarray
    """Each shard's first row number, and then the number of rows."""

    @classmethod
    def of(cls, names: Sequence[str], starts: np.ndarray) -> "NamedShards":
        keys = [xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) for name in names]
        return cls(np.array(keys, np.uint64), starts)

    def holding(self, rows: np.ndarray) -> np.ndarray:
        return self.starts[:-1].searchsorted(rows, "right") - 1


class _Draw:
    """Draws a share, of at most a half, of the numbers from 0 on. Each call has a key for each number.

    It cuts the number line into stretches of length 1/share, and draws one number from each. So any first n
    numbers hold their share to within one. A number that straddles two stretches is given whole to one of
    them, by lot, which makes every number equally likely, even in a shard of one row.
    """

    def __init__(self, share: Fraction) -> None:
        self._top, self._bottom = share.numerator, share.denominator

    def at(self, places: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The number drawn from each of these stretches."""
        start, straddles, goes_back, roll = self._edge(places, keys)
        stop, _, is_ours, _ = self._edge(places + 1, keys)
        first = start + straddles
        inner = first + (scramble(~keys, places) % (stop - first).astype(np.uint64)).astype(np.int64)
        drawn = np.where(is_ours & (roll >= self._bottom - self._top), stop, inner)
        return np.where(straddles & ~goes_back & (roll < self._top), start, drawn)

    def before(self, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """How many of those drawn lie below each number."""
        stretch = scaled(numbers, self._top, self._bottom)
        return stretch + (self.at(stretch, keys) < numbers)

    def rest_at(self, places: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The numbers that have these places among those not drawn."""
        least = scaled(places, self._top, self._bottom - self._top)
        passed = (self.at(least + more, keys) - (least + more) <= places for more in (0, 1))
        return places + least + next(passed) + next(passed)

    def _edge(self, stretches: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, ...]:
        """Describes the edge at which each of these stretches begins.

        Returns the number in which it lies, whether that number straddles the edge, whether it goes to the
        stretch before, and a random integer below the share's denominator.
        """
        number = scaled(stretches, self._bottom, self._top)
        behind = stretches * self._bottom - number * self._top  # small, so wrapping is harmless
        bits = scramble(keys, stretches)
        lot = ((bits >> _HALF) * np.uint64(self._top) >> _HALF).astype(np.int64)
        roll = ((bits << _HALF >> _HALF) * np.uint64(self._bottom) >> _HALF).astype(np.int64)
        return number, behind > 0, lot < behind, roll


def _forks(shares: Sequence[float], part: int) -> Iterator[tuple[int, Fraction, bool]]:
    """Each fork from the part up to the root: its number, its smaller share, and whether that is ours."""
    heap = [(Fraction(str(share)), number) for number, share in enumerate(shares)]
    heapq.heapify(heap)
    for fork in range(len(shares), 2 * len(shares) - 1):
        (less, smaller), (more, larger) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (less + more, fork))
        if part in (smaller, larger):
            yield fork, (less / (less + more or 1)).limit_denominator(_FINEST), part == smaller
            part = fork


class Side(Subset):
    """One part of a plain split."""

    def __init__(self, split: Split, earlier_splits: int, whole: Layout, shards: NamedShards) -> None:
        self.whole, self._shards, self._definition = whole, shards, repr((split, earlier_splits))
        forks = list(_forks(split.shares, split.part))[::-1]
        self._empty = any(drawn and not share for _, share, drawn in forks)
        self._forks = [
            (_Draw(share), drawn, scramble(derive(split.seed, earlier_splits, fork), shards.keys))
            for fork, share, drawn in forks
            if share
        ]
        counts = self._kept_before(np.diff(shards.starts), np.arange(len(shards.keys)))
        self.kept = NamedShards(shards.keys, np.append(0, counts.cumsum()))
        """The same shards, with only this side's rows."""
        self.layout = replace(whole, section_rows=np.diff(self._before(whole.section_starts)))

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        numbers = np.asarray(numbers, np.int64)
        shards = self.kept.holding(numbers)
        numbers = numbers - self.kept.starts[shards]
        for draw, drawn, keys in reversed(self._forks):
            numbers = (draw.at if drawn else draw.rest_at)(numbers, keys[shards])
        return self._shards.starts[shards] + numbers

    def mask(self, section: int, start: int, stop: int) -> np.ndarray:
        ends = int(self.whole.section_starts[section]) + np.array([start, stop])
        first = int(self._shards.holding(ends[0]))
        if self._empty or ends[1] > self._shards.starts[first + 1]:  # as where each row is a file
            mask = np.zeros(stop - start, bool)
            mask[self.rows(np.arange(*self._before(ends))) - ends[0]] = True
            return mask
        # Within one shard only the rows drawn need working out, and they are the fewer.
        ends, masks = ends - self._shards.starts[first], []
        for draw, drawn, keys in self._forks:
            counts = draw.before(ends, keys[first : first + 1])
            masks.append(mask := np.full(ends[1] - ends[0], not drawn))
            mask[draw.at(np.arange(*counts), keys[first : first + 1]) - ends[0]] = drawn
            ends = counts if drawn else ends - counts
        mask = masks.pop() if masks else np.ones(stop - start, bool)
        for outer in reversed(masks):
            outer[outer.copy()] = mask
            mask = outer
        return mask

    def key(self, section: int) -> str:
        start, stop = self.whole.section_starts[section : section + 2].tolist()
        first, last = self._shards.holding(np.array([start, max(start, stop - 1)])).tolist()
        places = self._shards.starts[first : last + 1] - start
        return xxhash.xxh3_128_hexdigest(
            self._definition.encode() + self._shards.keys[first : last + 1].tobytes() + places.tobytes()
        )

    def _before(self, rows: np.ndarray) -> np.ndarray:
        """How many of this side's rows lie below each row number."""
        shards = self._shards.holding(rows)
        return self.kept.starts[shards] + self._kept_before(rows - self._shards.starts[shards], shards)

    def _kept_before(self, numbers: np.ndarray, shards: np.ndarray) -> np.ndarray:
        """The same, for numbers within these shards."""
        for draw, drawn, keys in self._forks:
            count = draw.before(numbers, keys[shards])
            numbers = count if drawn else numbers - count
        return numbers * (not self._empty)
