"""Cuts one pool's rows into batches. How many there are, and their sizes, do not depend on the rows'
order."""

import numpy as np

from batchwire import Batching

NARROW = 0.94
"""A bucket takes rows down to this share of its longest, unless it needs more to fill its batches."""
MOST_ROWS = 1 << 16
"""In a batch that has only a budget, which rows of no length would never reach."""


class Buckets:
    """Runs of rows that are of one group and of about one length. Each makes batches of one size.

    Only a group's last batch, which has its shortest rows, may be smaller.
    """

    def __init__(
        self,
        batching: Batching,
        count: int,
        lengths: np.ndarray | None,
        groups: np.ndarray | None,
        least: int,
    ) -> None:
        """A bucket makes at least `least` batches. Its rows can change places only if it makes several."""
        # A row's key is its group, and then its length's place among the distinct ones, the longest first.
        levels, self._keys = np.zeros(1), np.zeros(count, np.int64)
        if lengths is not None:
            distinct, places = np.unique(lengths, return_inverse=True)
            levels, self._keys = distinct[::-1].astype(np.float64), len(distinct) - 1 - places
        if groups is not None:
            self._keys += groups.astype(np.int64) * len(levels)
        keys = np.sort(self._keys)
        at = np.flatnonzero(np.diff(keys // len(levels), prepend=-1))
        ends, most, found = np.append(at[1:], count), batching.rows or MOST_ROWS, []
        while len(at):  # Each turn makes the next bucket of every group that has rows left.
            group, level = np.divmod(keys[at], len(levels))
            with np.errstate(all="ignore"):
                size = np.fmin(np.floor_divide(batching.budget or np.inf, levels[level]), most).astype(
                    np.int64
                )
            too_short = (-levels).searchsorted(-NARROW * levels[level], "right")
            narrow = keys.searchsorted(group * len(levels) + too_short) - at
            rows = np.maximum(narrow // size, least) * size
            rows = np.where(ends - at - rows < size, ends - at, rows)
            found.append(np.stack([at, rows, size]))
            at, ends = (at + rows)[at + rows < ends], ends[at + rows < ends]
        every = np.concatenate(found, axis=1)
        _, self._rows, size = every[:, every[0].argsort()]
        batches = -(-self._rows // size)
        self.sizes = size.repeat(batches)
        """Of each batch, bucket by bucket."""
        self.sizes[batches.cumsum() - 1] -= batches * size - self._rows

    def deal(self, order: np.ndarray) -> np.ndarray:
        """The rows' places, batch by batch. Within a bucket they keep this order, which also settles ties."""
        bucket = np.empty(len(order), np.min_scalar_type(len(self._rows)))
        keys = self._keys[order].astype(
            np.min_scalar_type(self._keys.max())
        )  # numpy sorts narrow ones by radix
        bucket[keys.argsort(kind="stable")] = np.arange(len(self._rows)).repeat(self._rows)
        return order[bucket.argsort(kind="stable")]

    def in_stored_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows' places and the batches' sizes, with each batch where its first row lies."""
        places = self.deal(np.arange(len(self._keys)))
        firsts, batch = places[self.sizes.cumsum() - self.sizes], np.empty(len(places), np.int64)
        batch[places] = firsts.repeat(self.sizes)
        return batch.argsort(kind="stable"), self.sizes[firsts.argsort()]
