"""How the rows of a request or an answer are laid out in shared memory.

In an answer each dense column has room for all the rows asked for. After them come the cells of the other
columns, column by column, and the answer gives each cell's shape.
"""

import functools
import itertools
import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwire._shared.columns import dtype_from_text, dtype_to_text, object_array
from batchwire_server.python.channel import SharedBuffer

DENSE, RAGGED, TEXT, BYTES = "dense", "ragged", "text", "bytes"
NESTED = "nested"  # a dict or list, which travels as marshalled bytes
JSON = "json"  # any value that JSON can hold, which travels as its text
KEPT = "kept"  # a column that Map hands on untouched, such as a struct; it need not travel back

Shapes = list[tuple[int, ...] | None]
dtype_of = functools.lru_cache(256)(dtype_from_text)


class Field(NamedTuple):
    """A column, as the first row showed it, in plain values."""

    name: str
    kind: str
    dtype_text: str = '"|u1"'
    shape: tuple[int, ...] = ()
    form: tuple[Any, ...] = ()
    """The `nested.NestedType` of a NESTED column."""

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.dtype_text)

    @property
    def row_bytes(self) -> int:
        """Exact if dense, and otherwise the first row's."""
        return self.dtype.itemsize * math.prod(self.shape)


def dense_starts(fields: Sequence[Field], room: int) -> list[int]:
    """Where each field starts, and then where the cells start."""
    starts = [0]
    for field in fields:
        size = room * field.row_bytes if field.kind == DENSE else 0
        starts.append(starts[-1] + size + -size % 64)
    return starts


def append(buffer: SharedBuffer, start: int, parts: Sequence[bytes | np.ndarray]) -> int:
    """Write runs of bytes one after another, and return where they end."""
    end = start + sum(map(len, parts))
    target = buffer.view(end).data
    for part in parts:
        target[start : start + len(part)] = part  # type: ignore[assignment]
        start += len(part)
    return end


class RowWriter:
    """Writes an answer's rows. Each is copied at once, since the user's code may reuse its buffers."""

    def __init__(self, buffer: SharedBuffer, fields: Sequence[Field], room: int) -> None:
        *starts, self._end = dense_starts(fields, room)
        data = buffer.view(self._end)
        self._buffer = buffer
        self._dense = [
            (place, np.ndarray((room, *field.shape), field.dtype, data, starts[place]))
            for place, field in enumerate(fields)
            if field.kind == DENSE
        ]
        self._cells: dict[int, list[tuple[tuple[int, ...], bytes] | None]] = {
            place: [None] * room for place, field in enumerate(fields) if field.kind not in (DENSE, KEPT)
        }

    def put(self, row: int, values: Sequence[Any]) -> None:
        """Writes one row, whose values `RowSchema` has converted."""
        for place, column in self._dense:
            column[row] = values[place]
        for place in self._cells:
            self.put_cell(place, row, values[place])

    def put_column(self, place: int, values: np.ndarray) -> None:
        """Writes all the rows of a dense field, which already have its type."""
        dict(self._dense)[place][...] = values

    def put_cell(self, place: int, row: int, value: Any) -> None:
        if isinstance(value, bytes):
            self._cells[place][row] = (len(value),), value
        elif value is not None:
            self._cells[place][row] = value.shape, value.tobytes()

    def finish(self) -> tuple[dict[int, Shapes], int]:
        """The cells' shapes by column, and the bytes used."""
        shapes = {place: [cell and cell[0] for cell in cells] for place, cells in self._cells.items()}
        parts = [cell[1] for cells in self._cells.values() for cell in cells if cell]
        return shapes, append(self._buffer, self._end, parts)


def read(
    data: np.ndarray, fields: Sequence[Field], shapes: dict[int, Shapes], *, room: int, rows: int
) -> dict[str, np.ndarray]:
    """The first `rows` rows. Dense columns are views of `data`; the others are object arrays of copies."""
    *starts, at = dense_starts(fields, room)
    columns = {}
    for place, field in enumerate(fields):
        if field.kind == DENSE:
            columns[field.name] = np.ndarray((rows, *field.shape), field.dtype, data, starts[place])
        elif field.kind != KEPT:
            cells = columns[field.name] = np.full(rows, None, object)
            dtype, ragged = field.dtype, field.kind == RAGGED
            for row, shape in enumerate(shapes[place]):
                if shape is not None:
                    cell = np.ndarray(shape, dtype, data, at)
                    cells[row] = cell.copy() if ragged else cell.tobytes()
                    at += cell.nbytes
    return columns


def pack_inputs(columns: dict[str, np.ndarray]) -> tuple[list[Any], list[Any]]:
    """Serializes Map's input. Returns an entry for each column, for `MapInputs`, and the runs of bytes."""
    entries: list[Any] = []
    parts: list[Any] = []
    at = 0
    for name, values in columns.items():
        if values.dtype.hasobject or type(values) is not np.ndarray:
            # One pickle a cell, so that equal rows share nothing. Protocol 5 would keep arrays read-only.
            cells = [pickle.dumps(cell, 4) for cell in values]
            ends = list(itertools.accumulate(map(len, cells), initial=at))
            entries.append((name, None, ends, at))
            parts += cells
            at = ends[-1]
        else:
            entries.append((name, dtype_to_text(values.dtype), values.shape, at))
            parts.append(values.reshape(-1).view(np.uint8))
            at += values.nbytes
    return entries, parts


class MapInputs:
    """The worker's side of `pack_inputs`. Every value is a copy, which the function may change or keep."""

    def __init__(self, data: np.ndarray, entries: list[Any]) -> None:
        self._data = data.data
        self._columns = {
            name: np.ndarray(sizes, dtype_of(dtype), data, at) if dtype else sizes
            for name, dtype, sizes, at in entries
        }

    def row(self, place: int) -> dict[str, Any]:
        row = {}
        for name, column in self._columns.items():
            if isinstance(column, list):
                row[name] = pickle.loads(self._data[column[place] : column[place + 1]])
            else:
                row[name] = column[place] if column.ndim == 1 else column[place].copy()
        return row


def pack_batch(columns: dict[str, np.ndarray]) -> tuple[list[Any], list[Any]]:
    """As `pack_inputs`, for a function that takes whole columns: they go as the cells of one row."""
    return pack_inputs(
        {
            name: values[np.newaxis]
            if type(values) is np.ndarray and not values.dtype.hasobject
            else object_array([values])
            for name, values in columns.items()
        }
    )
