"""Records: each row's fixed-size columns side by side, so that a shuffled read touches memory once."""

import ctypes
from collections.abc import Sequence

import numpy as np

from batchwire_server.base.allocator import to_fill
from batchwire_server.base.kernel.compiled import native

Field = tuple[int, np.ndarray]
"""A column's offset in the record, and its rows as `as_bytes` gives them."""


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A C-contiguous array, viewed as (rows, bytes a row)."""
    if not array.flags.c_contiguous:
        raise ValueError("Only a C-contiguous array can be viewed as bytes.")
    if not array.nbytes:
        return np.empty((len(array), 0), np.uint8)
    return array.reshape(-1).view(np.uint8).reshape(len(array), -1)


def interleave(columns: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """Columns, as `as_bytes` gives them, joined into records of shape (rows, stride)."""
    if len(columns) == 1:
        return columns[0]
    offsets = np.cumsum([0, *(column.shape[1] for column in columns)]).tolist()
    records = to_fill(rows * offsets[-1]).reshape(rows, offsets[-1])
    fields = list(zip(offsets, columns, strict=False))
    table = _field_table(fields, rows, offsets[-1])
    if native:
        native.interleave(records, offsets[-1], table)
    else:
        for offset, column in fields:
            _items(records, offset, column.shape[1])[:] = _items(column, 0, column.shape[1])
    return records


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
        table = _field_table(fields, len(rows), self._stride)
        if native:
            if (missing := native.gather(self._table, self._stride, rows, table)) >= 0:
                raise IndexError(f"Row {rows[missing]} is not among the records.")
            return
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


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _field_table(fields: Sequence[Field], rows: int, stride: int) -> np.ndarray:
    for offset, array in fields:
        if len(array) != rows or not array.flags.c_contiguous or not 0 <= offset <= stride - array.shape[1]:
            raise ValueError("A field does not fit its records.")
    return np.array([(offset, array.shape[1], _address(array)) for offset, array in fields], np.int64)


def _items(records: np.ndarray, offset: int, width: int) -> np.ndarray:
    """One field of the records, typed so that numpy moves a row's worth at a time."""
    field = records[:, offset : offset + width]
    return field.view(f"u{width}") if width in (2, 4, 8) else field
