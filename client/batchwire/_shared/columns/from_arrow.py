"""Arrow arrays as numpy arrays and Python objects, without rounding and without pandas.

Any array here may be a slice. `.values` ignores a slice's offset, so children are cut by hand.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, object_array
from batchwire._shared.errors import DataError


def from_arrow(column: Column, array: pa.Array) -> np.ndarray:
    """Always a copy, since Arrow's memory is read-only."""
    array = _decoded(array)
    if dense_form(array.type) is None:
        objects = object_array(_objects(array))
        if column.masked:
            return np.ma.MaskedArray(objects, np.array([cell is None for cell in objects], bool))
        return objects
    values, nulls = _dense(array)
    if column.masked:
        return np.ma.MaskedArray(values, np.zeros(values.shape, bool) if nulls is None else nulls)
    if _lacks_nan(values) and (column.has_nulls or nulls is not None):
        name = repr(column.name)
        raise DataError(
            f"Column {name} has nulls, which a numpy array of {values.dtype} cannot hold. Add one of "
            f"ops.FillNull({name}, value), ops.Nullable({name}) or ops.Cast({name}, 'float64'), "
            'leave it out of `columns`, or read it as Arrow: output="arrow", or to_arrow() on a numpy batch.'
        )
    return values


def dense_form(kind: pa.DataType) -> tuple[np.dtype, tuple[int, ...]] | None:
    """The dtype and row shape that an Arrow type has in numpy, or None if its rows are objects."""
    if pa.types.is_dictionary(kind):
        return dense_form(kind.value_type)
    if isinstance(kind, pa.FixedShapeTensorType):
        inner = dense_form(kind.value_type)
        axes = kind.permutation or range(len(kind.shape))
        return inner and (inner[0], (*(kind.shape[axis] for axis in axes), *inner[1]))
    if pa.types.is_fixed_size_list(kind):
        inner = dense_form(kind.value_type)
        return inner and (inner[0], (kind.list_size, *inner[1]))
    dtype = _scalar_dtype(kind)
    return None if dtype is None else (dtype, ())


def _scalar_dtype(kind: pa.DataType) -> np.dtype | None:
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_integer(kind):
        return np.dtype(str(kind))
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    if pa.types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if pa.types.is_date(kind):
        return np.dtype("M8[D]" if pa.types.is_date32(kind) else "M8[ms]")
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return np.dtype(f"m8[{kind.unit}]")
    return None


def _decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _lacks_nan(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu"


def _bits(array: pa.Array, buffer: int) -> np.ndarray:
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, (skip + len(array) + 7) // 8, first)
    return np.unpackbits(packed, bitorder="little")[skip : skip + len(array)].view(bool)


def _nulls(array: pa.Array) -> np.ndarray | None:
    return ~_bits(array, 0) if array.null_count else None


def _dense(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """The values, with NaN, NaT or zero at each null, and where the nulls are, if there are any."""
    values, nulls = _unpacked(array)
    if nulls is None or not nulls.any():
        return values, None
    values[nulls] = np.array(0 if _lacks_nan(values) else None, values.dtype)
    return values, nulls


def _unpacked(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """As `_dense`, with whatever bytes lie under the nulls."""
    array = _decoded(array)
    kind, rows = array.type, len(array)
    if isinstance(kind, pa.FixedShapeTensorType):
        values, nulls = _unpacked(array.storage)
        return _logical(values, kind), None if nulls is None else _logical(nulls, kind)
    if not pa.types.is_fixed_size_list(kind):
        return _scalars(array), _nulls(array)
    values, nulls = _unpacked(_elements(array)[0])
    values = values.reshape(rows, kind.list_size, *values.shape[1:])
    nulls = None if nulls is None else nulls.reshape(values.shape)
    if array.null_count:
        nulls = np.zeros(values.shape, bool) if nulls is None else nulls
        nulls[_nulls(array)] = True
    return values, nulls


def _logical(flat: np.ndarray, kind: pa.FixedShapeTensorType) -> np.ndarray:
    stored = flat.reshape(len(flat), *kind.shape, *flat.shape[2:])
    order = [axis + 1 for axis in kind.permutation or ()]
    return np.ascontiguousarray(np.moveaxis(stored, order, sorted(order)))


def _scalars(array: pa.Array) -> np.ndarray:
    dtype = _scalar_dtype(array.type)
    assert dtype is not None
    if not len(array):  # an empty array may have no buffers
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(array, 1)
    width = array.type.byte_width
    stored = dtype if width == dtype.itemsize else np.dtype(np.int32)  # date32 and time32
    return np.frombuffer(array.buffers()[1], stored, len(array), array.offset * width).astype(dtype)


def _elements(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The elements of these rows alone, and the bounds of each row among them."""
    if not len(lists):
        return lists.values[:0], np.zeros(1, np.int64)
    if pa.types.is_fixed_size_list(lists.type):
        bounds = (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
    elif isinstance(lists, pa.ListViewArray | pa.LargeListViewArray):
        return lists.flatten(), np.cumsum([0, *(size or 0 for size in lists.value_lengths().to_pylist())])
    else:
        bounds = _scalars(lists.offsets)
    return lists.values.slice(int(bounds[0]), int(bounds[-1] - bounds[0])), bounds - bounds[0]


def _objects(array: pa.Array) -> list[Any]:
    """One Python object for each row, and None for a null."""
    array = _decoded(array)
    kind, dtype = array.type, _scalar_dtype(array.type)
    cells: list[Any]
    if isinstance(kind, pa.FixedShapeTensorType) and dense_form(kind):
        values, nulls = _dense(array)
        cells = [_cell(values, nulls, row) for row in range(len(array))]
    elif isinstance(kind, pa.BaseExtensionType):
        return array.to_pylist() if isinstance(kind, pa.UuidType | pa.Bool8Type) else _objects(array.storage)
    elif dtype is not None:
        # Times stay numpy's own, since Python's have no nanoseconds and end in the year 9999.
        cells = list(_scalars(array)) if dtype.kind in "Mm" else _scalars(array).tolist()
    elif pa.types.is_struct(kind):
        fields = {field.name: _objects(array.field(place)) for place, field in enumerate(kind)}
        cells = [{name: items[row] for name, items in fields.items()} for row in range(len(array))]
    elif isinstance(array, _LISTS):
        cells = _lists(array)
    else:
        return array.to_pylist()
    if array.null_count:
        for row in np.flatnonzero(~_bits(array, 0)).tolist():
            cells[row] = None
    return cells


_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray, pa.LargeListViewArray)


def _lists(lists: pa.Array) -> list[Any]:
    elements, bounds = _elements(lists)
    spans = [slice(start, stop) for start, stop in pairwise(bounds.tolist())]
    if dense_form(elements.type):
        values, nulls = _dense(elements)
        return [_cell(values, nulls, span) for span in spans]
    if pa.types.is_map(lists.type):
        items = list(zip(_objects(elements.field(0)), _objects(elements.field(1)), strict=True))
    else:
        items = _objects(elements)
    return [items[span] for span in spans]


def _cell(values: np.ndarray, nulls: np.ndarray | None, where: int | slice) -> np.ndarray:
    """Null integers become None, not a mask: numpy and torch drop a mask silently, and refuse a None."""
    cell = values[where, ...]
    if nulls is not None and _lacks_nan(values) and nulls[where].any():
        cell = cell.astype(object)
        cell[nulls[where]] = None
    return cell
