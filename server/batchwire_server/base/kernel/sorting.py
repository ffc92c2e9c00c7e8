"""Sorts hashes, which is how a window is shuffled, and finds where shuffled rows lie."""

import numpy as np

from batchwire_server.base.kernel.compiled import native

_MANY = 256


def last_at_or_before(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each integer, the place of the last of the ascending `edges` that is not above it, or -1."""
    if not native or np.size(values) < _MANY:
        return edges.searchsorted(values, "right") - 1
    found = np.empty(values.shape, np.int64)
    native.last_at_or_before(*(np.ascontiguousarray(each, np.int64) for each in (edges, values)), found)
    return found


def sort_hashes(hashes: np.ndarray) -> None:
    """Sorts a uint64 array in place. Its high bits must be evenly spread, or this may take very long.

    Those bits then tell nearly where each belongs, which is several times quicker than comparing them.
    """
    if hashes.dtype != np.uint64:
        raise TypeError("Hashes must be uint64.")
    if not (native and native.sort_hashes(hashes, np.empty_like(hashes))):
        hashes.sort()
