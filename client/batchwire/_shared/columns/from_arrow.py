"""Arrow arrays as numpy arrays and Python objects, without rounding and without pandas.

This is the only such conversion: the formats, the ops and the client all come here.
Any array here may be a slice. `.values` ignores a slice's offset, so children are cut by hand.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, object_array
from batchwire._shared.columns.arrow_types import (
    fixed_form,
    is_any_list,
    is_extension,
    is_list_view,
    is_tensor,
    scalar_form,
    tensor_axes,
)
from batchwire._shared.columns.json_text import NotJson, is_json, parsed
from batchwire._shared.errors import DataError


def from_arrow(column: Column, array: pa.Array) -> np.ndarray:
    """Always a copy, since Arrow's memory is read-only."""
    array = _decoded(array)
    if fixed_form(array.type) is None:
        objects = to_objects(column, array)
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


def to_objects(column: Column, array: pa.Array) -> np.ndarray:
    """A 1-D object array with each row's value, and None for a null."""
    try:
        return object_array(_objects(array))
    except NotJson as error:
        raise DataError(
            f"Column {column.name!r} {error}. Rewrite it, or read it as Arrow, which gives the text."
        ) from None


def values_and_offsets(column: Column, lists: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A jagged column's two arrays. Both are copies."""
    elements, bounds = list_elements(lists)
    return from_arrow(column, elements), bounds.astype(np.int64, copy=False)


def to_tensor(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """The values of an array whose rows have one shape, and where its nulls are, if it has any.

    A null's value is zero. With no nulls, the result may be a read-only view of the array.
    """
    values, nulls = _unpacked(array)
    if nulls is None or not nulls.any():
        return values, None
    values = values.copy()
    values[nulls] = np.zeros((), values.dtype)
    return values, nulls


def list_elements(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The elements of these rows of any kind of list or map, and each row's bounds among them, from zero."""
    if not len(lists):
        return lists.values[:0], np.zeros(1, np.int64)
    if is_list_view(lists.type):
        # By runs of adjoining views, since `flatten` and `take` each lack some types of value.
        sizes = to_tensor(lists.value_lengths())[0]
        starts = _scalars(lists.offsets)[sizes > 0]
        stops = starts + sizes[sizes > 0]
        breaks = np.flatnonzero(starts[1:] != stops[:-1]) + 1
        runs = zip(np.split(starts, breaks), np.split(stops, breaks), strict=True)
        pieces = [lists.values[first[0] : last[-1]] for first, last in runs if len(first)]
        return pa.concat_arrays(pieces) if pieces else lists.values[:0], np.append(0, sizes.cumsum())
    if pa.types.is_fixed_size_list(lists.type):
        bounds = (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
    else:
        bounds = _scalars(lists.offsets)
    return lists.values.slice(int(bounds[0]), int(bounds[-1] - bounds[0])), bounds - bounds[0]


def plain(array: pa.Array) -> pa.Array:
    """Without dictionary encoding, or any extension type but a tensor's or JSON's."""
    array = _decoded(array)
    kept = not is_extension(array.type) or is_tensor(array.type) or is_json(array.type)
    return array if kept else plain(array.storage)


def null_mask(array: pa.Array) -> np.ndarray | None:
    """Which rows are null. None if none is."""
    if not array.null_count:
        return None
    return np.ones(len(array), bool) if pa.types.is_null(array.type) else ~_bits(array, 0)


def missing_value(dtype: np.dtype) -> np.ndarray | None:
    """NaN or NaT, where `dtype` has one."""
    if dtype.kind in "Mm":
        return np.array("NaT", dtype)
    if dtype.kind in "fc" or dtype.name.startswith(("bfloat", "float8")):
        return np.array(np.nan, dtype)
    return None


def _decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _lacks_nan(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu"


def _bits(array: pa.Array, buffer: int) -> np.ndarray:
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, (skip + len(array) + 7) // 8, first)
    return np.unpackbits(packed, bitorder="little")[skip : skip + len(array)].view(bool)


def _dense(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """As `to_tensor`, but a copy, and with NaN or NaT at the nulls where the dtype has one."""
    values, nulls = to_tensor(array)
    values = np.array(values, order="C")
    if nulls is not None and not _lacks_nan(values):
        values[nulls] = missing_value(values.dtype)
    return values, nulls


def _unpacked(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """As `to_tensor`, with whatever bytes lie under the nulls."""
    if isinstance(array, pa.NumericArray):  # the commonest case, made quick
        return _scalars(array), null_mask(array)
    array = plain(array)
    kind, rows = array.type, len(array)
    if is_tensor(kind):
        values, nulls = _unpacked(array.storage)
        return _logical(values, kind), None if nulls is None else _logical(nulls, kind)
    if not pa.types.is_fixed_size_list(kind):
        return _scalars(array), null_mask(array)
    values, nulls = _unpacked(array.values.slice(array.offset * kind.list_size, rows * kind.list_size))
    values = values.reshape(rows, kind.list_size, *values.shape[1:])
    nulls = None if nulls is None else nulls.reshape(values.shape)
    if array.null_count:
        nulls = np.zeros(values.shape, bool) if nulls is None else nulls
        nulls[null_mask(array)] = True
    return values, nulls


def _logical(flat: np.ndarray, kind: pa.FixedShapeTensorType) -> np.ndarray:
    stored = flat.reshape(len(flat), *kind.shape, *flat.shape[2:])
    order = [axis + 1 for axis in tensor_axes(kind)]
    return np.moveaxis(stored, order, sorted(order))


def _scalars(array: pa.Array) -> np.ndarray:
    if (form := scalar_form(array.type)) is None:
        return np.array([text or "" for text in array.to_pylist()], "U")
    dtype = form[0]
    if not len(array):  # an empty array may have no buffers
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(array, 1)
    width = array.type.byte_width
    stored = dtype if width == dtype.itemsize else np.dtype(np.int32)  # date32 and time32
    return np.frombuffer(array.buffers()[1], stored, len(array), array.offset * width).astype(
        dtype, copy=False
    )


def _objects(array: pa.Array) -> list[Any]:
    """One Python object for each row, and None for a null."""
    array = _decoded(array)
    kind, scalar = array.type, scalar_form(array.type)
    cells: list[Any]
    if is_tensor(kind) and fixed_form(kind):
        values, nulls = _dense(array)
        cells = [_cell(values, nulls, row) for row in range(len(array))]
    elif is_json(kind):
        return parsed(array)
    elif is_extension(kind):
        return array.to_pylist() if isinstance(kind, pa.UuidType | pa.Bool8Type) else _objects(array.storage)
    elif scalar:
        # Times stay numpy's own, since Python's have no nanoseconds and end in the year 9999.
        cells = list(_scalars(array)) if scalar[0].kind in "Mm" else _scalars(array).tolist()
    elif pa.types.is_struct(kind):
        fields = {field.name: _objects(array.field(place)) for place, field in enumerate(kind)}
        cells = [{name: items[row] for name, items in fields.items()} for row in range(len(array))]
    elif is_any_list(kind) or is_list_view(kind) or pa.types.is_map(kind):
        cells = _lists(array)
    else:
        return array.to_pylist()
    if array.null_count:
        for row in np.flatnonzero(~_bits(array, 0)).tolist():
            cells[row] = None
    return cells


def _lists(lists: pa.Array) -> list[Any]:
    elements, bounds = list_elements(lists)
    spans = pairwise(bounds.tolist())
    if fixed_form(elements.type):
        values, nulls = _dense(elements)
        if nulls is None:
            return [values[start:stop] for start, stop in spans]
        return [_cell(values, nulls, slice(*span)) for span in spans]
    if pa.types.is_map(lists.type):
        items = list(zip(_objects(elements.field(0)), _objects(elements.field(1)), strict=True))
    else:
        items = _objects(elements)
    return [items[start:stop] for start, stop in spans]


def _cell(values: np.ndarray, nulls: np.ndarray | None, where: int | slice) -> np.ndarray:
    """Null integers become None, not a mask: numpy and torch drop a mask silently, and refuse a None."""
    cell = values[where, ...]
    if nulls is not None and _lacks_nan(values) and nulls[where].any():
        cell = cell.astype(object)
        cell[nulls[where]] = None
    return cell
