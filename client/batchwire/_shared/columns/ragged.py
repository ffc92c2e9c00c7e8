"""RAGGED columns as Arrow arrays, which is how they are cached and sent."""

import functools

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import dtype_from_text, dtype_to_text, object_array

RAGGED_TYPE = pa.struct(
    [("dtype", pa.string()), ("shape", pa.list_(pa.int64())), ("data", pa.large_binary())]
)

_to_text = functools.lru_cache(256)(dtype_to_text)
_from_text = functools.lru_cache(256)(dtype_from_text)


def encode_ragged(cells: np.ndarray) -> pa.Array:
    return pa.array(
        [None if cell is None else (_to_text(cell.dtype), cell.shape, cell.tobytes()) for cell in cells],
        RAGGED_TYPE,
    )


def decode_ragged(array: pa.Array) -> np.ndarray:
    """Each cell is a writable copy."""
    return object_array(
        None
        if cell is None
        else np.ndarray(cell["shape"], _from_text(cell["dtype"]), bytearray(cell["data"]))
        for cell in array.to_pylist()
    )
