"""One dataset's pools: sets of blocks that stay together in every epoch, and the batches that each makes."""

import threading

import numpy as np
import xxhash

from batchwire import Batching
from batchwire_server.base.layout import Blocks, Layout
from batchwire_server.base.lru import LRU
from batchwire_server.base.progress import Progress
from batchwire_server.order.v1.grain import Grain
from batchwire_server.order.v1.permutation import Permutation
from batchwire_server.order.v6.buckets import MOST_ROWS, Buckets

WANTED_POOLS = 128
"""Neighbouring lanes both read the pool on their edge, so a dataset should have many more pools than
lanes."""
LEAST_BLOCKS = 4
LEAST_BATCHES, LEAST_BUDGET_BATCHES = 64, 256
"""That a pool should make of each group. Its last batch is short, and lengths need many buckets."""
MOST_POOL_ROWS = 1 << 20
LEAST_ROW_BYTES = 128
"""Windows are sized as if rows were no smaller, which bounds the tables that say where each row goes."""
_FINE = 1 << 20
"""Shares of the budget are summed as integers, in parts of this many, so that every machine agrees."""


class BatchKeys:
    """Each row's length and group, where the `Batching` has them. A snapshot's streams share it."""

    def __init__(
        self, batching: Batching, lengths: np.ndarray | None = None, groups: np.ndarray | None = None
    ) -> None:
        self.batching, self.lengths, self.groups = batching, lengths, groups
        arrays = [array for array in (lengths, groups) if array is not None]
        self.nbytes = sum(array.nbytes for array in arrays)
        self.hash = "".join(xxhash.xxh3_64_hexdigest(array.data) for array in arrays)
        self._pools, self._making = LRU[Pools](4), threading.Lock()

    def pools(self, layout: Layout, grain: Grain, progress: Progress, *, shuffled: bool) -> "Pools":
        if (pools := self._pools.get((grain, shuffled))) is None:
            with progress.computing("cutting batches"), self._making:
                pools = self._pools.get((grain, shuffled)) or Pools(
                    self, layout, grain, progress, shuffled=shuffled
                )
                self._pools.put((grain, shuffled), pools, 1)
        return pools

    def least_batches(self, rows: int) -> int:
        """About how many batches all the rows would make if none was padded."""
        batches = rows // (self.batching.rows or MOST_ROWS)
        if self.lengths is None or self.batching.budget is None:
            return batches
        pieces = (self.lengths[at : at + _FINE].astype(np.float64) for at in range(0, rows, _FINE))
        parts = sum(int((piece / self.batching.budget * _FINE).astype(np.int64).sum()) for piece in pieces)
        return max(batches, parts // _FINE)


class Pools:
    """It never changes, and any thread may call it. Batches are numbered pool by pool."""

    def __init__(
        self, keys: BatchKeys, layout: Layout, grain: Grain, progress: Progress, *, shuffled: bool
    ) -> None:
        self._keys, self._blocks, self.grain = keys, Blocks(layout, grain.block_rows), grain
        self._block_at = Permutation(self._blocks.count, 0) if shuffled else None
        self.scattered = shuffled and grain.block_rows == 1
        """Whether its rows are read one by one, so that there is no use in holding a pool."""
        self._count = self._how_many(layout.rows) if layout.rows else 0
        progress.begin("cutting batches", self._count)
        sizes = [np.zeros(0, np.uint8)]
        for pool in range(self._count):
            buckets = self._buckets(self._rows(pool))
            own = buckets.sizes if shuffled else buckets.in_stored_order()[1]
            sizes.append(own.astype(np.min_scalar_type(own.max())))
            progress.advance()
        self.sizes = np.concatenate(sizes)
        """Of each batch."""
        self.mean_rows = max(1, layout.rows // max(len(self.sizes), 1))
        row_bytes = self.mean_rows * max(layout.row_bytes, LEAST_ROW_BYTES)
        self.layout = Layout(np.array(list(map(len, sizes[1:])), np.int64), row_bytes, True, layout.remote)
        """That of the batches, with a section for each pool."""
        self.window_batches = max(1, grain.window_rows * layout.row_bytes // row_bytes)

    def ranges(self, pool: int) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of a pool's blocks, ascending."""
        places = np.arange(*(each * self._blocks.count // self._count for each in (pool, pool + 1)))
        return self._blocks.bounds(np.sort(self._block_at(places)) if self._block_at else places)

    def deal(self, pool: int, key: int) -> tuple[np.ndarray, np.ndarray]:
        """A pool's rows, batch by batch, and where each batch starts among them and the last one ends."""
        buckets = self._buckets(rows := self._rows(pool))
        if self._block_at:
            places, sizes = buckets.deal(Permutation(len(rows), key)(np.arange(len(rows)))), buckets.sizes
        else:
            places, sizes = buckets.in_stored_order()
        return rows[places], np.append(0, sizes.cumsum())

    def _how_many(self, rows: int) -> int:
        """Enough that each fits a window, and more while each still has enough blocks and batches."""
        keys, few_blocks = self._keys, max(1, self._blocks.count // LEAST_BLOCKS)
        needed = min(-(-rows // MOST_POOL_ROWS), few_blocks)
        if self.scattered or rows <= self.grain.window_rows:
            return needed
        each = LEAST_BATCHES if keys.lengths is None else LEAST_BUDGET_BATCHES
        each *= 1 if keys.groups is None else int(keys.groups.max()) + 1
        wanted = min(WANTED_POOLS, few_blocks, keys.least_batches(rows) // each)
        return min(max(needed, wanted, -(-rows // self.grain.window_rows)), self._blocks.count)

    def _rows(self, pool: int) -> np.ndarray:
        starts, stops = self.ranges(pool)
        counts = stops - starts
        return np.arange(counts.sum()) + (starts - (counts.cumsum() - counts)).repeat(counts)

    def _buckets(self, rows: np.ndarray) -> Buckets:
        lengths, groups = (
            None if own is None else own[rows] for own in (self._keys.lengths, self._keys.groups)
        )
        return Buckets(self._keys.batching, len(rows), lengths, groups, least=2 if self._block_at else 1)
