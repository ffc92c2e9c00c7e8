"""How many bytes each row of a part has, kept in little room."""

import numpy as np
import pyarrow as pa
from pyarrow import types as t

_SLACK_BYTES = 256
_OFFSET_BYTES = 4


def size_changes(batch: pa.RecordBatch, start: int) -> np.ndarray:
    """Two rows: the row numbers at which the size changes, from `start` on, and the size from each on.

    Large rows have their own sizes. The rest share their mean, and none is much over twice the batch's.
    """
    places, ends = np.arange(len(batch) + 1), np.zeros(len(batch) + 1, np.int64)
    for array in batch.columns:
        ends += _offsets(array, 4) if _is_narrow_bytes(array.type) else _ends(array, places)
    sizes = np.diff(ends) + _OFFSET_BYTES * batch.num_columns
    large = np.flatnonzero(sizes > 2 * sizes.mean() + _SLACK_BYTES)
    usual = (sizes.sum() - sizes[large].sum()) // (len(sizes) - len(large))
    found = np.full((2, 1 + 2 * len(large)), usual)
    found[0] = start + np.append(0, np.column_stack([large, large + 1]))
    found[1, 1::2] = sizes[large]
    return found


def _ends(array: pa.Array, places: np.ndarray) -> np.ndarray:
    """The bytes that lie before each of these places in the array, give or take a constant."""
    kind = array.type
    if not len(array):
        return np.zeros_like(places)
    if isinstance(array, pa.ExtensionArray):
        return _ends(array.storage, places)
    if t.is_struct(kind):
        return sum((_ends(array.field(number), places) for number in range(kind.num_fields)), 0 * places)
    if t.is_fixed_size_list(kind):
        return _ends(array.values, (array.offset + places) * kind.list_size)
    if t.is_large_list(kind) or t.is_large_binary(kind) or t.is_large_string(kind):
        width = 8
    elif t.is_list(kind) or t.is_map(kind) or _is_narrow_bytes(kind):
        width = 4
    else:
        return places * (array.nbytes // len(array))
    inner = _offsets(array, width)[places].astype(np.int64)
    return width * places + (_ends(array.values, inner) if kind.num_fields else inner)


def _is_narrow_bytes(kind: pa.DataType) -> bool:
    """The commonest columns, whose offsets are their ends as they stand."""
    return t.is_string(kind) or t.is_binary(kind)


def _offsets(array: pa.Array, width: int) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width)
