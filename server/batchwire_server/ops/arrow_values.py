"""Arrow arrays as numpy values: tensors with a mask, and lists as cells."""

import math

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import object_array
from batchwire_server.ops.stage import BadCell, each

Form = tuple[np.dtype, tuple[int, ...]]


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_bytes(kind: pa.DataType) -> bool:
    tests = (
        pa.types.is_binary,
        pa.types.is_large_binary,
        pa.types.is_binary_view,
        pa.types.is_fixed_size_binary,
    )
    return any(test(kind) for test in tests)


def form(kind: pa.DataType) -> Form | None:
    """The dtype and shape of one value, with -1 for a list's axis. None where numpy has no such thing."""
    if isinstance(kind, pa.FixedShapeTensorType):
        inner = form(kind.value_type)
        return inner and (inner[0], tuple(kind.shape[axis] for axis in _order(kind)))
    if isinstance(kind, pa.BaseExtensionType):
        return form(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return form(kind.value_type)
    if is_list(kind) or pa.types.is_fixed_size_list(kind):
        inner = form(kind.value_type)
        return inner and (inner[0], (-1 if is_list(kind) else kind.list_size, *inner[1]))
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return np.dtype(f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]"), ()
    if pa.types.is_date(kind):
        return np.dtype("M8[D]" if pa.types.is_date32(kind) else "M8[ms]"), ()
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype()), ()
    return (np.dtype("U"), ()) if is_text(kind) else None


def _order(kind: pa.FixedShapeTensorType) -> list[int]:
    return list(kind.permutation or range(len(kind.shape)))


def plain(array: pa.Array) -> pa.Array:
    """Without dictionary encoding or an extension type, other than a tensor's."""
    if pa.types.is_dictionary(array.type):
        return plain(array.dictionary_decode())
    if isinstance(array.type, pa.BaseExtensionType) and not isinstance(array.type, pa.FixedShapeTensorType):
        return plain(array.storage)
    return array


def null_mask(array: pa.Array) -> np.ndarray | None:
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def tensor(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """The values of an array whose `form` is fixed, and a mask of nulls, if any. A null's value is zero."""
    array = plain(array)
    kind, count = array.type, len(array)
    if isinstance(kind, pa.FixedShapeTensorType):
        values, nulls = tensor(array.storage)
        shape, order = (count, *kind.shape), (0, *(axis + 1 for axis in _order(kind)))
        values = values.reshape(shape).transpose(order)
        return values, None if nulls is None else nulls.reshape(shape).transpose(order)
    absent = null_mask(array)
    if pa.types.is_fixed_size_list(kind):
        # `values` ignores a slice, and `flatten` would drop null rows.
        values, nulls = tensor(array.values.slice(array.offset * kind.list_size, count * kind.list_size))
        values = values.reshape(count, kind.list_size, *values.shape[1:])
        nulls = None if nulls is None else nulls.reshape(values.shape)
        if absent is not None:
            nulls = np.zeros(values.shape, bool) if nulls is None else nulls.copy()
            nulls[absent] = True
            values = values.copy()
            values[absent] = np.zeros((), values.dtype)
        return values, nulls
    if is_text(kind):
        return np.array([text or "" for text in array.to_pylist()], "U"), absent
    if absent is None:
        return array.to_numpy(zero_copy_only=False), None
    present = array.drop_null().to_numpy(zero_copy_only=False)
    values = np.zeros(count, present.dtype)
    values[~absent] = present
    return values, absent


def missing_value(dtype: np.dtype) -> np.ndarray | None:
    """NaN or NaT, where `dtype` has one."""
    if dtype.kind in "Mm":
        return np.array("NaT", dtype)
    if dtype.kind in "fc" or dtype.name.startswith(("bfloat", "float8")):
        return np.array(np.nan, dtype)
    return None


HOLDS_A_NULL = "holds a null, which its type cannot stand for. Put FillNull, or a Cast to floats, first."


def cells(name: str, array: pa.Array, dtype: np.dtype | None = None) -> np.ndarray:
    """An object array of each row's array, or None. A null inside a row is the NaN of `dtype`, if given."""
    array = plain(array)
    absent = null_mask(array)
    levels: list[tuple[list[int], np.ndarray | None]] = []
    leaves = array
    while (found := form(leaves.type)) and -1 in found[1]:
        if not is_list(leaves.type):
            leaves = leaves.cast(pa.large_list(leaves.type.value_type))
        offsets = leaves.offsets.to_numpy()
        levels.append(((offsets - offsets[0]).tolist(), null_mask(leaves)))
        leaves = plain(leaves.values.slice(offsets[0], offsets[-1] - offsets[0]))
    values, nulls = tensor(leaves)
    if nulls is not None:
        values = values if dtype is None or missing_value(dtype) is None else values.astype(dtype)
        if (missing := missing_value(values.dtype)) is not None:
            values, nulls = np.where(nulls, missing, values), None

    def cell(row: int) -> np.ndarray | None:
        if absent is not None and absent[row]:
            return None
        start, stop, shape = row, row + 1, []
        for offsets, null_lists in levels:
            size = offsets[start + 1] - offsets[start] if stop > start else 0
            if null_lists is not None and null_lists[start:stop].any():
                raise BadCell("holds a null list inside a list, so it is not an array.")
            if stop - start > 1 and (np.diff(offsets[start : stop + 1]) != size).any():
                raise BadCell("holds lists of unequal lengths, so it is not an array.")
            shape.append(size)
            start, stop = offsets[start], offsets[stop]
        if nulls is not None and nulls[start:stop].any():
            raise BadCell(HOLDS_A_NULL)
        return values[start:stop].reshape((*shape, *values.shape[1:]))

    return object_array(each(name, range(len(array)), cell))


def from_tensor(values: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    """Nested fixed-size lists of these values. Raises `pa.ArrowException` where Arrow lacks the type."""
    array = pa.array(values.reshape(-1), mask=None if nulls is None else nulls.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        kind = pa.list_(array.type, values.shape[axis])
        array = pa.Array.from_buffers(kind, math.prod(values.shape[:axis]), [None], children=[array])
    return array


def byte_views(array: pa.Array) -> list[memoryview | None]:
    """Each value of a binary array, without copying it."""
    array = plain(array)
    if pa.types.is_fixed_size_binary(array.type) or pa.types.is_binary_view(array.type):
        array = array.cast(pa.large_binary())
    if not len(array):
        return []
    _, offset_bytes, data = array.buffers()
    width = np.dtype(np.int64 if pa.types.is_large_binary(array.type) else np.int32)
    offsets = np.frombuffer(offset_bytes, width, len(array) + 1, array.offset * width.itemsize).tolist()
    whole, absent = memoryview(data or b"").cast("B"), null_mask(array)
    return [
        None if absent is not None and absent[row] else whole[offsets[row] : offsets[row + 1]]
        for row in range(len(array))
    ]
