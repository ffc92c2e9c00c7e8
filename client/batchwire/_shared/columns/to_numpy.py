"""A column's values as the numpy array that `batch[column]` gives."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwire._shared.columns import Column, Kind, Values, object_array


def to_numpy(column: Column, values: Values) -> np.ndarray:
    """The result is writable and C-contiguous, and its dtype follows from `column` alone.

    Writable DENSE numbers and RAGGED cells are not copied.
    """
    if column.kind is Kind.ARROW:
        from batchwire._shared.columns.from_arrow import from_arrow

        return from_arrow(column, values)
    if column.kind is Kind.RAGGED:
        return object_array(None if cell is None else _writable(cell) for cell in values)
    return _dense(values)


def to_cells(column: Column, values: Values) -> np.ndarray:
    """A 1-D object array with each row's value. Unlike `to_numpy` it takes any null, which becomes None."""
    if column.kind is Kind.ARROW:
        from batchwire._shared.columns.from_arrow import to_objects

        return to_objects(column, values)
    return object_array(to_numpy(column, values))


def _dense(values: np.ndarray) -> np.ndarray:
    if values.dtype.names is not None:
        return object_array(_records(values.reshape(-1))).reshape(values.shape)
    if values.dtype.kind in "US":
        return values.astype(object, order="C")
    return _writable(values)


def _writable(values: np.ndarray) -> np.ndarray:
    return values if values.flags.writeable and values.flags.c_contiguous else values.copy()


def _records(records: np.ndarray) -> list[dict[str, Any]]:
    fields = {name: _cells(records[name]) for name in records.dtype.names or ()}
    return [{name: cells[row] for name, cells in fields.items()} for row in range(len(records))]


def _cells(field: np.ndarray) -> list[Any]:
    values = _dense(field.copy())  # a copy, so that keeping one dict does not pin a shared buffer
    # `tolist` would turn fine or distant times into bare integers.
    return list(values) if values.ndim > 1 or values.dtype.kind in "Mm" else values.tolist()
