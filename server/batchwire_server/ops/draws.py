"""Random numbers from rows' keys. Draw `number` of a row depends on its key and on nothing else."""

import numpy as np

from batchwire_server.base.hashing import scramble


def uniform(keys: np.ndarray, number: int | np.ndarray) -> np.ndarray:
    """Floats in [0, 1)."""
    return (scramble(keys, number) >> np.uint64(11)) * 2.0**-53


def up_to(keys: np.ndarray, number: int | np.ndarray, most: np.ndarray) -> np.ndarray:
    """Integers from 0 to `most` inclusive; 0 where `most` is negative."""
    return (scramble(keys, number) % (np.maximum(most, 0) + 1).astype(np.uint64)).astype(np.int64)
