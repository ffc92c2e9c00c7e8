"""Records: each row's fixed-size columns side by side, so that a shuffled read touches memory once."""

import ctypes
import itertools
from collections.abc import Sequence

import numpy as np

from batchwire_server.base.allocator import to_fill
from batchwire_server.base.kernel.compiled import native

Field = tuple[int, np.ndarray]
"""A column's offset in the record, and its rows as a C-contiguous array."""


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A C-contiguous array, viewed as (rows, bytes a row)."""
    if not array.flags.c_contiguous:
        raise ValueError("Only a C-contiguous array can be viewed as bytes.")
    if not array.nbytes:
        return np.empty((len(array), 0), np.uint8)
    return array.reshape(-1).view(np.uint8).reshape(len(array), -1)


def interleave(columns: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """C-contiguous columns, joined into records of shape (rows, stride)."""
    if len(columns) == 1:
        return as_bytes(columns[0])
    *offsets, stride = itertools.accumulate((column.nbytes // max(rows, 1) for column in columns), initial=0)
    records, fields = to_fill(rows * stride).reshape(rows, stride), tuple(zip(offsets, columns, strict=True))
    if native:
        native.interleave(records, rows, fields)
    else:
        for offset, column in _checked(fields, rows, stride):
            _items(records, offset, column.shape[1])[:] = _items(column, 0, column.shape[1])
    return records


def copy_ranges(source: np.ndarray, out: np.ndarray, ranges: np.ndarray) -> None:
    """Between C-contiguous arrays. Each row of `ranges` is (offset in source, offset in out, length), in
    bytes."""
    ranges = np.ascontiguousarray(ranges, np.int64)
    if (ranges < 0).any() or (ranges[:, :2] + ranges[:, 2:] > (source.nbytes, out.nbytes)).any():
        raise IndexError("A range lies outside its array.")
    if native:
        native.copy_ranges(source, out, ranges)
        return
    read, written = (as_bytes(array).reshape(-1).data for array in (source, out))
    for start, target, length in ranges.tolist():
        written[target : target + length] = read[start : start + length]


class InterleavedRows:
    """Runs of records that lie anywhere in memory, addressed by row number."""

    def __init__(self, table: np.ndarray, stride: int) -> None:
        """Each row of the int64 `table` is a run's first row, the row after its last, and its address.

        The rows ascend. The caller keeps the memory alive.
        """
        self._table, self._stride = np.ascontiguousarray(table), stride

    def gather(self, rows: np.ndarray, fields: Sequence[Field]) -> None:
        """Fill every field with these rows, in this order. A row that no part holds is an IndexError."""
        rows = np.ascontiguousarray(rows, np.int64)
        if native:
            if (missing := native.gather(self._table, self._stride, rows, tuple(fields))) >= 0:
                raise IndexError(f"Row {rows[missing]} is not among the records.")
            return
        fields = _checked(fields, len(rows), self._stride)
        whole = len(fields) == 1 and fields[0][1].shape[1] == self._stride
        records = fields[0][1] if whole else np.empty((len(rows), self._stride), np.uint8)
        self._gather_records(rows, records)
        for offset, out in () if whole else fields:
            _items(out, 0, out.shape[1])[:] = _items(records, offset, out.shape[1])

    def _gather_records(self, rows: np.ndarray, out: np.ndarray) -> None:
        part = self._table[:, 0].searchsorted(rows, "right") - 1
        if (part < 0).any() or (rows >= self._table[part, 1]).any():
            raise IndexError("A row is not among the records.")
        local, by_part = rows - self._table[part, 0], part.argsort()
        numbers, firsts = np.unique(part[by_part], return_index=True)
        edges = [*firsts.tolist(), len(rows)]
        for number, first, last in zip(numbers.tolist(), edges, edges[1:], strict=False):
            places = by_part[first] if last - first == 1 else by_part[first:last]
            start, stop, address = self._table[number].tolist()
            run = (ctypes.c_ubyte * ((stop - start) * self._stride)).from_address(address)
            out[places] = np.ndarray((stop - start, self._stride), np.uint8, run)[local[places]]


def _checked(fields: Sequence[Field], rows: int, stride: int) -> list[Field]:
    """The fields as bytes. native.c checks them in the same way."""
    found = [(offset, as_bytes(array)) for offset, array in fields]
    if any(len(array) != rows or not 0 <= offset <= stride - array.shape[1] for offset, array in found):
        raise ValueError("A field does not fit its records.")
    return found


def _items(records: np.ndarray, offset: int, width: int) -> np.ndarray:
    """One field of the records, typed so that numpy moves a row's worth at a time."""
    field = records[:, offset : offset + width]
    return field.view(f"u{width}") if width in (2, 4, 8) else field
