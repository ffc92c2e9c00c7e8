"""Which streams should move, given the replicas' loads. It does no I/O.

Every move goes to a replica with at least two streams fewer. So each one evens the loads, and none is undone.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Bounds(NamedTuple):
    """A stream may leave a replica whose load is above the first, for one whose load is below the second."""

    leave_above: int
    arrive_below: int


def fewest_moves(loads: Sequence[int]) -> Bounds:
    """If all keep to these, the loads end within one of each other, and no stream moves twice.

    Streams above the mean, rounded up, must move in any case, so they go first. Likewise the places below
    the mean, rounded down, are the first to be filled.
    """
    low, high = sum(loads) // len(loads), -(-sum(loads) // len(loads))
    if min(loads) < low:
        return Bounds(high if max(loads) > high else low, low)
    return Bounds(high, high)


def halfway(own: int, least: int) -> Bounds:
    """For when the streams that should go first cannot: those of iterables and of Flight clients."""
    return Bounds(-(-(own + least) // 2), (own + least) // 2)
