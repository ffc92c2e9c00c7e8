"""Several datasets in one endless sequence of draws, of which each epoch takes the next so many."""

import heapq
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from batchwire_server.base.hashing import derive
from batchwire_server.base.layout import Layout
from batchwire_server.base.rows import groups
from batchwire_server.order import DrawnRows, Window
from batchwire_server.order.v1.epoch import EpochOrder, deal_by_lane
from batchwire_server.order.v1.grain import Grain

WEIGHT_UNITS = 1 << 32


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Weights as integers that add up to about `WEIGHT_UNITS`."""
    total = sum(map(Fraction, weights))
    return [max(1, round(Fraction(weight) / total * WEIGHT_UNITS)) for weight in weights]


@dataclass(frozen=True)
class _Split:
    """Gives `left` its share of any first so many draws, to the nearest one, and `right` the rest."""

    left: "_Split | int"
    right: "_Split | int"
    left_weight: int
    weight: int


class Shares:
    """Which dataset each draw goes to. A Huffman tree of splits keeps each within 2 rows of its share."""

    def __init__(self, weights: Sequence[float]) -> None:
        heap: list[tuple[int, int, _Split | int]] = [(w, n, n) for n, w in enumerate(whole_weights(weights))]
        heapq.heapify(heap)
        while len(heap) > 1:
            (a, number, left), (b, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (a + b, number, _Split(left, right, a, a + b)))
        self._root = heap[0][2]

    def assign(self, draws: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each dataset drawn: its number, its places in `draws`, and its draws before each of them."""
        pending = [(self._root, np.arange(len(draws)), draws)]
        while pending:
            node, places, counts = pending.pop()
            if not len(places):
                continue
            if isinstance(node, int):
                yield node, places, counts
                continue
            base = int(counts.min())  # the large part of the product stays in Python's integers
            whole, rest = divmod(base * node.left_weight + node.weight // 2, node.weight)
            more, rest_each = np.divmod(rest + (counts - base) * node.left_weight, node.weight)
            left, before = rest_each + node.left_weight >= node.weight, whole + more
            pending.append((node.left, places[left], before[left]))
            pending.append((node.right, places[~left], (counts - before)[~left]))


class Passes:
    """Each dataset's own run of reshuffled passes, which goes on from epoch to epoch."""

    def __init__(
        self, layouts: Sequence[Layout], grains: Sequence[Grain | None], *, seed: int, lanes: int
    ) -> None:
        self.layouts, self.lanes, self._grains, self._seed = layouts, lanes, grains, seed
        self._orders: weakref.WeakValueDictionary[tuple[int, int], EpochOrder] = weakref.WeakValueDictionary()

    def select(self, source: int, places: np.ndarray, counts: np.ndarray) -> DrawnRows:
        layout = self.layouts[source]
        numbers, positions = np.divmod(counts, layout.rows)
        rows, windows = np.empty(len(counts), np.int64), list[Window]()
        for number, among in groups(numbers):
            order = self._orders.get((source, number)) or EpochOrder(
                layout,
                self._grains[source],
                key=derive(self._seed, number, source),
                lanes=self.lanes,
                lane_rows=layout.rows // self.lanes,
                mixed_with=len(self.layouts) - 1,
            )
            self._orders[source, number] = order  # its windows keep it alive
            (drawn,) = order.select(order.slots_at(positions[among])[0])
            rows[among] = drawn.rows
            windows += drawn.windows
        return DrawnRows(rows, numbers * layout.rows + rows, tuple(windows), source, places)


class MixOrder:
    """One epoch of a mix. A slot is a draw's number since the first epoch."""

    def __init__(self, shares: Shares, passes: Passes, *, first_draw: int) -> None:
        self._shares, self._passes, self._first_draw = shares, passes, first_draw

    def deal(self, position: int, *, batches: int, width: int, share: range) -> np.ndarray:
        draws = self._first_draw + position + np.arange(batches * width)
        lanes = np.empty_like(draws)
        for source, places, counts in self._shares.assign(draws):
            # Datasets are dealt round the lanes in opposite directions, so that their remainders even out.
            lanes[places] = (~counts if source % 2 else counts) % self._passes.lanes
        return deal_by_lane(draws, lanes, width=width, share=share)

    def select(self, slots: np.ndarray) -> list[DrawnRows]:
        return [self._passes.select(*assigned) for assigned in self._shares.assign(slots)]
