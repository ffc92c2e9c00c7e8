"""Which of a mix's datasets each draw goes to. Saved states rest on all of it, so none of it can change.

It lies here, and not with the server's orders, because a loader counts each source's rows with it.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

WEIGHT_UNITS = 1 << 32


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Weights as integers that add up to about `WEIGHT_UNITS`."""
    total = sum(map(Fraction, weights))
    return [max(1, round(Fraction(weight) / total * WEIGHT_UNITS)) for weight in weights]


@dataclass(frozen=True)
class _Fork:
    """Gives `left` its share of any first so many draws, to the nearest one, and `right` the rest."""

    left: "_Fork | int"
    right: "_Fork | int"
    left_weight: int
    weight: int


class Shares:
    """Which dataset each draw goes to. A Huffman tree of forks keeps each within 2 rows of its share."""

    def __init__(self, weights: Sequence[float]) -> None:
        heap: list[tuple[int, int, _Fork | int]] = [(w, n, n) for n, w in enumerate(whole_weights(weights))]
        heapq.heapify(heap)
        while len(heap) > 1:
            (a, number, left), (b, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (a + b, number, _Fork(left, right, a, a + b)))
        self._root, self.count = heap[0][2], len(weights)

    def drawn_before(self, draw: int) -> np.ndarray:
        """How many of the draws before this one went to each dataset."""
        counts = np.empty(self.count, np.int64)
        pending = [(self._root, draw)]
        while pending:
            node, count = pending.pop()
            if isinstance(node, int):
                counts[node] = count
            else:
                left = (count * node.left_weight + node.weight // 2) // node.weight
                pending += (node.left, left), (node.right, count - left)
        return counts

    def assign(self, first: int, count: int) -> Iterator[tuple[int, np.ndarray, int]]:
        """Each dataset of `count` draws from `first` on: its number, its places, and its earlier draws."""
        pending = [(self._root, np.arange(count), first)]
        while pending:
            node, places, before = pending.pop()
            if isinstance(node, int):
                yield node, places, before
                continue
            # Of the next n draws, (rest + n * left_weight) // weight go left. That is solved for the n at
            # which each does, and likewise for the right. The large product stays in Python's integers.
            weight = node.weight
            left_before, rest = divmod(before * node.left_weight + weight // 2, weight)
            left = (rest + len(places) * node.left_weight) // weight
            for side, taken, side_weight, offset, side_before in (
                (node.left, left, node.left_weight, weight - 1 - rest, left_before),
                (node.right, len(places) - left, weight - node.left_weight, rest, before - left_before),
            ):
                if taken:
                    among = (np.arange(taken) * weight + offset) // side_weight
                    pending.append((side, places.take(among), side_before))


class Rounds:
    """A named mix's draws, from the place where it was last remixed.

    A *round* is one draw for each lane, all from one source. So every lane has as many rows of a source, and
    a rank can keep to its own lanes. The draws that an epoch has left over are shared out one by one.
    """

    def __init__(self, weights: Sequence[int], *, lanes: int, rows: int, epoch: int, position: int) -> None:
        """`rows` make an epoch. Draws start at `position` of `epoch`."""
        self._drawn_on = np.flatnonzero(weights)
        self._shares, self._count = Shares([weight for weight in weights if weight]), len(weights)
        self._lanes, self._rows, self._epoch, self._position = lanes, rows, epoch, position

    @classmethod
    def endless(cls, weights: Sequence[int], *, lanes: int) -> "Rounds":
        """Rounds that run on across the ends of epochs, as if all the draws were epoch 0's."""
        return cls(weights, lanes=lanes, rows=1 << 63, epoch=0, position=0)

    def drawn_before(self, epoch: int, position: int) -> np.ndarray:
        """The rows that each source has given by then."""
        counts = np.zeros(self._count, np.int64)
        if (epoch, position) > (self._epoch, self._position):
            start, rounds_end, rounds, singles = self._outline(epoch)
            done, part = divmod(min(position, rounds_end) - start, self._lanes)
            before, after = (self._shares.drawn_before(rounds + done + more) for more in (0, 1))
            left_over = self._shares.drawn_before(singles + max(position - rounds_end, 0))
            counts[self._drawn_on] = before * self._lanes + (after - before) * part + left_over
        return counts

    def assign(self, epoch: int, position: int, count: int) -> Iterator[tuple[int, np.ndarray, int]]:
        """As `Shares.assign`, for these positions of one epoch. A source may come twice."""
        (start, rounds_end, rounds, singles), lanes = self._outline(epoch), self._lanes
        stop = position + count
        if position < rounds_end:
            first, skipped = divmod(position - start, lanes)
            wanted, earlier = min(stop, rounds_end) - position, self._shares.drawn_before(singles)
            for source, own, before in self._shares.assign(rounds + first, -(-(skipped + wanted) // lanes)):
                places = (own[:, None] * lanes + np.arange(-skipped, lanes - skipped)).ravel()
                cut = skipped if own[0] == 0 else 0
                before = before * lanes + cut + int(earlier[source])
                yield int(self._drawn_on[source]), places[cut : places.searchsorted(wanted)], before
        if stop > rounds_end:
            first = max(position, rounds_end)
            earlier = self._shares.drawn_before(rounds + (rounds_end - start) // lanes) * lanes
            for source, own, before in self._shares.assign(singles + first - rounds_end, stop - first):
                yield int(self._drawn_on[source]), own + (first - position), before + int(earlier[source])

    def _outline(self, epoch: int) -> tuple[int, int, int, int]:
        """The positions at which an epoch's rounds start and end, and the rounds and singles before it."""
        start, rounds, singles = self._position, 0, 0
        if epoch > self._epoch:
            (rounds, singles), start = divmod(self._rows - start, self._lanes), 0
            rounds += (epoch - self._epoch - 1) * (self._rows // self._lanes)
            singles += (epoch - self._epoch - 1) * (self._rows % self._lanes)
        return start, self._rows - (self._rows - start) % self._lanes, rounds, singles


def weight_units(weights: Sequence[float]) -> list[int]:
    """As `whole_weights`, for a named mix, where a weight may be 0."""
    return [units if weight else 0 for weight, units in zip(weights, whole_weights(weights), strict=True)]
