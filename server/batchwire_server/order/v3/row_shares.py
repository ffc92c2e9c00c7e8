"""How many times each row comes in an epoch: its share, rounded up or down so that the total is kept."""

import threading
import weakref

import numpy as np

from batchwire_server.base.hashing import derive, scramble

_UNIT_BITS = 24
"""Shares are fixed-point numbers with this many bits after the point."""
_OFFSET_BITS = 12
"""An epoch's offset is the middle of one of 2^12 steps, so no rounding error can move a whole share."""


class RowShares:
    """The rows are laid along a line, each as long as its share, and a comb with a tooth at every whole
    number is put on it at an offset that the epoch draws. A row comes once for each tooth that it gets.

    Rows of one group lie together, so the group's total is also within one of its share. It never changes.
    """

    def __init__(self, weights: np.ndarray, groups: np.ndarray) -> None:
        """`weights` are finite float64, none negative and not all zero."""
        rows = len(weights)
        along = np.lexsort((scramble(0, np.arange(rows)), groups))
        ends = _sums(weights[along] / weights.max())
        ends = np.rint(ends / ends[-1] * float(rows << _UNIT_BITS)).astype(np.int64)
        self._shares, self._phases = np.empty(rows, np.int64), np.empty(rows, np.int32)
        self._shares[along] = shares = np.diff(ends, prepend=0)
        self._phases[along] = (ends - shares) % (1 << _UNIT_BITS)
        self.nbytes = self._shares.nbytes + self._phases.nbytes
        self._ends: weakref.WeakValueDictionary[tuple[int, int], np.ndarray] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def ends(self, seed: int, epoch: int) -> np.ndarray:
        """Where each row's repeats end. All the ranks that are in the epoch share the one array."""
        with self._lock:
            if (ends := self._ends.get((seed, epoch))) is None:
                ends = self._ends[seed, epoch] = self.counts(seed, epoch).cumsum()
            return ends

    def counts(self, seed: int, epoch: int) -> np.ndarray:
        offset = (2 * (derive(seed, epoch, 3) % (1 << _OFFSET_BITS)) + 1) << (_UNIT_BITS - _OFFSET_BITS - 1)
        return (self._shares + (self._phases + offset) % (1 << _UNIT_BITS)) >> _UNIT_BITS

    def totals(self, starts: np.ndarray) -> np.ndarray:
        """The shares of the runs of rows that start at these, added up."""
        return np.add.reduceat(self._shares, starts) >> _UNIT_BITS


def _sums(values: np.ndarray) -> np.ndarray:
    """Cumulative sums that never fall, in two levels, so that errors grow only with the root of the count."""
    width = int(len(values) ** 0.5) + 1
    within = np.pad(values, (0, -len(values) % width)).reshape(-1, width).cumsum(axis=1)
    return (within + np.append(0, within[:-1, -1].cumsum())[:, None]).ravel()[: len(values)]
