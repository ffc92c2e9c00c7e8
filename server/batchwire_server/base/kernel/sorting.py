"""Sorts hashes, which is how a window is shuffled."""

import numpy as np

from batchwire_server.base.kernel.compiled import native


def sort_hashes(hashes: np.ndarray) -> None:
    """Sorts a uint64 array in place. Its high bits must be evenly spread, or this may take very long.

    Those bits then tell nearly where each belongs, which is several times quicker than comparing them.
    """
    if hashes.dtype != np.uint64:
        raise TypeError("Hashes must be uint64.")
    if not (native and native.sort_hashes(hashes, np.empty_like(hashes))):
        hashes.sort()
