"""Infers columns from the first row, and checks later rows against them."""

import functools
import marshal
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from batchwire._shared.columns import dtype_to_text
from batchwire_server.python.worker import nested
from batchwire_server.python.worker.serialization import (
    BYTES,
    DENSE,
    JSON,
    KEPT,
    NESTED,
    RAGGED,
    TEXT,
    Field,
    RowWriter,
)
from batchwire_server.python.worker.values import BINARY, BadValue, as_array, as_bytes, convert, unknown_type


def as_columns(row: Any) -> Mapping[Any, Any]:
    """A tuple's items are named by their places, and a lone value is named "data"."""
    if type(row) is dict or isinstance(row, Mapping):
        return row
    if isinstance(row, tuple):
        return {str(place): value for place, value in enumerate(row)}
    return {"data": row}


def batch_of(columns: Mapping[Any, Any], rows: int) -> dict[Any, Any]:
    """What a batched function returned, with each column as a list or a numpy array of so many rows."""
    found = {}
    for name, values in columns.items():
        if not isinstance(values, (list, tuple, np.ndarray, str, Mapping, *BINARY)):
            values = as_array(name, values)
        has_rows = values.ndim > 0 if isinstance(values, np.ndarray) else isinstance(values, list | tuple)
        count = len(values) if has_rows else None
        if count != rows:
            has = "is not a list or an array of rows" if count is None else f"has {count} rows"
            raise BadValue(f"Column {name!r} {has}, and the batch has {rows}. Return a value for each row.")
        found[name] = values
    return found


def copy_row(row: Mapping[Any, Any], columns: Collection[str] | None) -> dict[Any, Any]:
    """A copy that the user's code cannot change. What cannot be stored is left for `RowSchema` to refuse."""
    return {name: _copied(name, row[name]) for name in columns or row if name in row}


def _copied(name: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return copy_row(value, None)
    if isinstance(value, list | tuple):
        return [item if type(item) in (int, float, bool) else _copied(name, item) for item in value]
    try:
        return bytes(value) if isinstance(value, BINARY) else as_array(name, value).copy()
    except BadValue:
        return value


def describe(name: Any, value: Any, ragged: Collection[str] | None) -> Field:
    """The column that a first value implies. `ragged` names those that may vary in shape (None: arrays)."""
    if not isinstance(name, str) or not name:
        raise BadValue(f"A column's name must be a string that is not empty, not {name!r}.")
    name = "".join(name)  # a plain str, whatever its subclass
    if isinstance(value, (str, *BINARY)):
        return Field(name, TEXT if isinstance(value, str) else BYTES, shape=(len(value),))
    if value is None or (isinstance(value, list | tuple) and not value):
        raise unknown_type(name, value)
    if nested.is_nested(value):
        form = nested.form_of(name, value)
        return Field(name, NESTED, shape=(len(marshal.dumps(nested.checked(name, form, value))),), form=form)
    array = as_array(name, value)
    kind = RAGGED if (array.ndim if ragged is None else name in ragged) else DENSE
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return Field(name, kind, dtype_to_text(dtype), array.shape)


class RowSchema:
    """The columns of the first row. It converts later rows to their types, or raises `BadValue`."""

    def __init__(self, fields: Sequence[tuple[Any, ...]], *, selected: bool = False) -> None:
        """If the fields were `selected`, a row may have others too."""
        self.fields, self._selected = [Field(*field) for field in fields], selected
        self._names = {field.name for field in self.fields}
        self._converters = [(field.name, _converter(field)) for field in self.fields]

    def fit(self, row: Mapping[Any, Any]) -> list[Any]:
        """A value for each field: an array, a number, bytes or None. Arrays are not always copied."""
        if not (self._names <= row.keys() if self._selected else self._names == row.keys()):
            raise self._other_columns(row)
        return [fit(row[name]) for name, fit in self._converters]

    def put_batch(self, columns: Mapping[Any, Any], writer: RowWriter) -> None:
        """Checks and writes whole columns, as `batch_of` gives them."""
        if self._names != columns.keys():
            raise self._other_columns(columns)
        for place, (field, (name, fit)) in enumerate(zip(self.fields, self._converters, strict=True)):
            values = columns[name]
            if field.kind not in (DENSE, KEPT):
                for row, value in enumerate(values):
                    writer.put_cell(place, row, fit(value))
            elif field.kind == DENSE:
                plain = type(values) is np.ndarray and not values.dtype.hasobject
                if plain and values.shape[1:] == field.shape:
                    writer.put_column(place, convert(name, values, field.dtype))
                else:
                    writer.put_column(place, np.array([fit(value) for value in values], field.dtype))

    def _other_columns(self, row: Mapping[Any, Any]) -> BadValue:
        return BadValue(
            f"The row has the columns {list(row)}, but the first row has "
            f"{[field.name for field in self.fields]}. Return the same columns in every row."
        )


def _converter(field: Field) -> Callable[[Any], Any]:
    """`_convert_value` for one field, with a fast path for values that already have its type and shape."""
    dtype, shape = field.dtype, field.shape
    slow_path = functools.partial(_convert_value, field, dtype)
    if field.kind != DENSE:
        return slow_path
    if shape or dtype.kind not in "biuf":
        return lambda value: (
            value
            if type(value) is np.ndarray and value.dtype == dtype and value.shape == shape
            else slow_path(value)
        )
    if dtype == np.int64:
        return lambda value: (
            value
            if type(value) is np.int64 or (type(value) is int and -(2**63) <= value < 2**63)
            else slow_path(value)
        )
    exact = {dtype.type, float} if dtype == np.float64 else {dtype.type}
    return lambda value: value if type(value) in exact else slow_path(value)


def _convert_value(field: Field, dtype: np.dtype, value: Any) -> Any:
    name, kind, _, shape, form = field
    if kind == KEPT or (value is None and kind != DENSE):
        return None
    if kind in (TEXT, BYTES):
        return as_bytes(name, value, text=kind == TEXT)
    if kind == JSON:
        return nested.as_json(name, value)
    if kind == NESTED:
        return marshal.dumps(nested.checked(name, form, value))
    array = as_array(name, value)
    if kind == DENSE and array.shape != shape:
        raise BadValue(
            f"Column {name!r} has the shape {array.shape}, but {shape} in the first row. "
            "Use the Ragged, Pad or Crop op for rows that differ in shape."
        )
    return convert(name, array, dtype)
