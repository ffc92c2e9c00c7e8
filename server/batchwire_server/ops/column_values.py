"""Reads any kind of column in the form that an op needs: cells, one dense array, or files' bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind, object_array
from batchwire._shared.columns.arrow_types import (
    Form,
    is_bytes,
    is_extension,
    is_text,
    numpy_form,
    scalar_form,
)
from batchwire._shared.columns.from_arrow import list_elements, missing_value, null_mask, plain, to_tensor
from batchwire._shared.columns.json_text import is_json
from batchwire_server.base import limits
from batchwire_server.ops.stage import BadCell, OpInput, allocate, each, reject

IS_NULL = "is null. Use Ragged to keep nulls, FillNull to replace them, or a filter to leave them out."
HOLDS_A_NULL = "holds a null, which its type cannot stand for. Put FillNull, or a Cast to floats, first."


def arrow_form(kind: pa.DataType) -> Form | None:
    """As `numpy_form`, for the values that ops work on: text too, and no times of day."""

    def scalar(kind: pa.DataType) -> Form | None:
        if is_extension(kind):
            return None if is_json(kind) else arrow_form(kind.storage_type)
        if is_text(kind):
            return np.dtype("U"), ()
        return None if pa.types.is_time(kind) else scalar_form(kind)

    return numpy_form(kind, scalar)


def form(given: OpInput, column: Column) -> Form:
    """The dtype and shape of a row, with -1 where a size varies."""
    if column.kind is not Kind.ARROW:
        return column.dtype, column.shape
    if found := arrow_form(column.arrow_type):
        return found
    raise given.refuse(column, "it takes numbers, times, or lists or tensors of them.")


def is_ragged(given: OpInput, column: Column) -> bool:
    return column.kind is Kind.RAGGED or (column.kind is Kind.ARROW and -1 in form(given, column)[1])


def require_unpadded(given: OpInput, column: Column) -> None:
    if column.kind is Kind.DENSE and not column.fixed:
        raise given.refuse(column, "its size depends on the batch. Give Pad a length, or put Pad last.")


def cells(column: Column, values: Any) -> np.ndarray:
    """An object array of each row's array, or None."""
    if column.kind is Kind.ARROW:
        return arrow_cells(column.name, values)
    if column.kind is Kind.RAGGED:
        return values
    return object_array(values[row, ...] for row in range(len(values)))


def resolved(given: OpInput, column: Column, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape`, with the first row's size in place of each -1."""
    if -1 not in shape:
        return shape
    cell = given.first(column.name, lambda values: cells(column, values))
    if cell is None or cell.ndim != len(shape):  # Any row that does turn up will be refused by its shape.
        return tuple(max(size, 0) for size in shape)
    return tuple(found if size < 0 else size for size, found in zip(shape, cell.shape, strict=True))


def check_cell(cell: np.ndarray | None, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """`cell`, if it has this dtype and shape, in which -1 is any size. A scalar is also a list of one."""
    if cell is None:
        raise BadCell(IS_NULL)
    if cell.dtype != dtype and not (
        cell.dtype.kind == dtype.kind in "SU" and cell.itemsize <= dtype.itemsize
    ):
        raise BadCell(
            f"is {cell.dtype} here, but {dtype} in the first row. Use Ragged, or Cast them to one type."
        )
    if cell.shape == shape:
        return cell
    if shape and not cell.ndim:
        cell = cell.reshape(1)
    if cell.ndim != len(shape) or any(size not in (-1, n) for size, n in zip(shape, cell.shape, strict=True)):
        expected = str(shape).replace("-1", "?")
        raise BadCell(
            f"has shape {cell.shape}, where the first row leads to expect {expected}. "
            "Use Ragged, Pad or Crop for the axes that vary."
        )
    return cell


def dense(given: OpInput, column: Column) -> tuple[np.dtype, tuple[int, ...], Callable[[Any], np.ndarray]]:
    """The dtype and shape of the first row, and a function that gives rows as one array of that form."""
    require_unpadded(given, column)
    dtype, shape = form(given, column)
    if column.kind is Kind.DENSE:
        return dtype, shape, lambda values: values
    if not dtype.itemsize:
        raise given.refuse(column, "it takes numbers or times.")
    if not is_ragged(given, column):
        return dtype, shape, lambda values: without_nulls(column.name, *to_tensor(values))
    shape = resolved(given, column, shape)

    def join(values: Any) -> np.ndarray:
        checked = each(column.name, cells(column, values), lambda cell: check_cell(cell, dtype, shape))
        joined = allocate(column.name, (len(checked), *shape), dtype, None)
        for row, cell in enumerate(checked):
            joined[row] = cell
        return joined

    return dtype, shape, join


def without_nulls(name: str, values: np.ndarray, nulls: np.ndarray | None) -> np.ndarray:
    """Nulls as NaN or NaT. Where the type has neither, their rows are bad."""
    if nulls is None:
        return values
    missing = missing_value(values.dtype)
    if missing is None:
        reject(name, nulls, lambda _: HOLDS_A_NULL)
        return values
    return np.where(nulls, missing, values)


def files(given: OpInput, column: Column) -> Callable[[Any], list[memoryview | None]]:
    """A function that gives each row's bytes, uncopied. Of a Hugging Face struct, `path` is never read."""
    kind = column.arrow_type
    if column.kind is Kind.ARROW and kind is not None:
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        if is_bytes(kind):
            return byte_views
        if pa.types.is_null(kind):
            return lambda values: [None] * len(values)
        field = kind.get_field_index("bytes") if pa.types.is_struct(kind) else -1
        if field >= 0 and is_bytes(kind[field].type):
            return lambda values: byte_views(plain(values).flatten()[field])
    found = arrow_form(kind) if column.kind is Kind.ARROW else None
    dtype, shape = found or (column.dtype, column.shape)
    if (dtype == np.uint8 and len(shape) == 1) or (dtype.kind in "SV" and dtype.itemsize and not shape):
        return lambda values: [
            None if cell is None else np.ascontiguousarray(cell).reshape(-1).view(np.uint8).data
            for cell in cells(column, values)
        ]
    takes = "it takes the bytes of an encoded file, or a struct with a 'bytes' field."
    if dtype.kind == "U" and not shape:
        takes += f" If this column holds the files' paths, put ops.Read({column.name!r}) first."
    raise given.refuse(column, takes)


def arrow_cells(name: str, array: pa.Array, dtype: np.dtype | None = None) -> np.ndarray:
    """An object array of each row's array, or None. Integers with nulls get NaN if `dtype` has one."""
    array = plain(array)
    absent = null_mask(array)
    levels: list[tuple[list[int], np.ndarray | None]] = []
    leaves = array
    while (found := arrow_form(leaves.type)) and -1 in found[1]:
        elements, bounds = list_elements(leaves)
        levels.append((bounds.tolist(), null_mask(leaves)))
        leaves = plain(elements)
    if is_text(leaves.type):  # numpy gives every string the room of the longest, at four bytes a character
        import pyarrow.compute as pc  # slow to import, and numbers never need it

        longest = pc.max(pc.utf8_length(leaves.cast(pa.large_string()))).as_py() or 0
        limits.enforce_step_bytes(4 * longest * len(leaves))
    values, nulls = to_tensor(leaves)
    if nulls is not None:
        if dtype is not None and missing_value(values.dtype) is None and missing_value(dtype) is not None:
            values = values.astype(dtype if dtype.kind in "Mm" else float)  # A narrower float could overflow.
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


def byte_views(array: pa.Array) -> list[memoryview | None]:
    """Each value of a binary array, without copying it."""
    if not len(array := plain(array)):
        return []
    (edges, data), absent = offsets_and_bytes(array), null_mask(array)
    offsets = edges.tolist()
    return [
        None if absent is not None and absent[row] else data[offsets[row] : offsets[row + 1]]
        for row in range(len(array))
    ]


def offsets_and_bytes(array: pa.Array) -> tuple[np.ndarray, memoryview]:
    """The two buffers of an array of strings or bytes, which must not be empty."""
    small = pa.types.is_string(array.type) or pa.types.is_binary(array.type)
    if not (small or pa.types.is_large_string(array.type) or pa.types.is_large_binary(array.type)):
        array = array.cast(pa.large_binary())
    _, offset_bytes, data = array.buffers()
    width = np.dtype(np.int32 if small else np.int64)
    offsets = np.frombuffer(offset_bytes, width, len(array) + 1, array.offset * width.itemsize)
    return offsets, memoryview(data or b"").cast("B")


def as_lists(
    kind: pa.DataType, bounds: np.ndarray, elements: pa.Array, nulls: np.ndarray | None = None
) -> pa.Array:
    """The reverse of `list_elements`, for a type of list of any length or of one."""
    buffers = [None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))]
    if not pa.types.is_fixed_size_list(kind):
        width = np.int64 if pa.types.is_large_list(kind) else np.int32
        buffers.append(pa.py_buffer(bounds.astype(width, copy=False)))
    return pa.Array.from_buffers(kind, len(bounds) - 1, buffers, children=[elements])
