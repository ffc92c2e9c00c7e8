"""Pad: rows of different lengths as one array, with a column of their lengths and perhaps a mask."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.columns.arrow_types import is_list
from batchwire._shared.columns.from_arrow import list_elements, plain, to_tensor
from batchwire._shared.data.pack import widened
from batchwire_server.base import limits
from batchwire_server.base.rows import Destinations, RowContext, Unpadded
from batchwire_server.ops import column_values
from batchwire_server.ops.numbers import exactly, padding_value, reject_beyond_int64
from batchwire_server.ops.stage import (
    Binder,
    OpInput,
    PartialStage,
    allocate,
    allows_varying,
    check_row_bytes,
    each,
    reject,
    retyped,
)

_COUNT = np.dtype(np.int64)


class PadStage(PartialStage):
    """Pads one column, and adds the columns of its lengths and its mask."""

    def __init__(self, op: ops.Pad, given: OpInput) -> None:
        self._op, self._input = op, (column := given.column(op.column))
        column_values.require_unpadded(given, column)
        self._stored, shape = column_values.form(given, column)
        if not self._stored.itemsize:
            raise given.refuse(column, "it takes numbers or times.")
        value = padding_value(given, column, op.value, self._stored, alone=given.alone)
        dtype = widened(self._stored, value)
        self._value = exactly(given, column, value or 0, dtype)
        shape = shape or (1,)  # a scalar is also a list of one
        if not -len(shape) <= op.axis < len(shape):
            raise given.refuse(column, f"a row has no axis {op.axis}.")
        self._axis = axis = op.axis % len(shape)
        sizes = column_values.resolved(given, column, (*shape[:axis], 0, *shape[axis + 1 :]))
        self._before, self._after = sizes[:axis], sizes[axis + 1 :]
        self.per_step, self.lossy = op.length is None, op.length is not None
        self.leaves_padding = not axis and all(isinstance(later, ops.Pad) for later in given.later)
        width, left = self._rounded(op.length or 0) or -1, op.side == "left"
        padding = self._value[()] if self.per_step else None
        result = retyped(column, Kind.DENSE, dtype, self._shape(width), padding=padding, pads_left=left)
        added: list[Column] = [Column(f"{op.column}_length", Kind.DENSE, _COUNT, role="lengths")]
        if not axis:
            result = replace(result, role=column.role or "padded", lengths=added[0].name)
        if op.mask:
            fill = 0 if self.per_step else None
            mask = Column(op.mask, Kind.DENSE, _COUNT, (width,), padding=fill, pads_left=left, role="mask")
            # The columns of one list share it.
            added += [] if mask in given.columns else [mask]
        self.columns, self.writes = given.replacing(result), (result.name, *(new.name for new in added))
        check_row_bytes(given, result)
        for new in added:
            replace(given, columns=self.columns).require_unused(new.name)
            check_row_bytes(given, new)
            self.columns += (new,)

    def written(self, rows: Rows, out: Destinations) -> Rows:
        op, (name, lengths_name, *_) = self._op, self.writes
        cells = self._cells(rows[name])
        lengths = allocate(lengths_name, (len(cells),), _COUNT, out.get(lengths_name))
        lengths[:] = [cell.shape[self._axis] for cell in cells]
        length = op.length or int(lengths.max(initial=0))
        if op.overlong == "error":
            cure = 'Raise `length`, or pass overlong="truncate".'
            reject(
                name,
                lengths > length,
                lambda row: f"has {lengths[row]:,} items, but Pad's length is {length:,}. {cure}",
            )
        np.minimum(lengths, length, out=lengths)
        width = self._rounded(length)
        row_bytes = math.prod(self._shape(width)) * self._value.itemsize
        row_bytes = max(row_bytes, width * _COUNT.itemsize if op.mask else 0)
        what = f"Bytes in a row of {name!r} after Pad"
        limits.enforce(row_bytes, limits.ROW_BYTES, what, "Give Pad a length, or a smaller multiple.")
        starts = width - lengths if op.side == "left" else np.zeros_like(lengths)
        result = allocate(name, (len(cells), *self._shape(width)), self._value.dtype, out.get(name))
        result[...] = self._value
        along = result.swapaxes(1, 1 + self._axis)
        cells = [cell.swapaxes(0, self._axis) for cell in cells] if self._axis else cells
        for row, (cell, start, kept) in enumerate(zip(cells, starts.tolist(), lengths.tolist(), strict=True)):
            along[row, start : start + kept] = cell[:kept]
        if self._stored == np.uint64 != result.dtype:
            reject_beyond_int64("Pad", name, cells)
        made = {name: result, lengths_name: lengths}
        if op.mask and op.mask in self.writes:
            made[op.mask] = mask = allocate(op.mask, (len(cells), width), _COUNT, out.get(op.mask))
            places = np.arange(width)
            mask[...] = places >= starts[:, None] if op.side == "left" else places < lengths[:, None]
        elif op.mask:
            self._require_marked(rows[op.mask].sum(axis=1), lengths)
        return made

    def written_for(self, context: RowContext, rows: Rows, out: Destinations) -> Rows:
        if not (context.many_steps and self.per_step):
            return self.written(rows, out)
        op, (name, lengths_name, *_) = self._op, self.writes
        if flat := self._flat(rows[name]):
            items, lengths = flat[0], np.diff(flat[1]).astype(_COUNT)
        else:
            cells = self._cells(rows[name])
            items, lengths = np.concatenate(cells), np.array(list(map(len, cells)), _COUNT)
        if self._stored == np.uint64 != self._value.dtype:
            reject_beyond_int64("Pad", name, np.split(items, lengths.cumsum()[:-1]))
        items = np.ascontiguousarray(items, self._value.dtype)
        made = {name: Unpadded(items, lengths, op.multiple), lengths_name: lengths}
        if op.mask and op.mask in self.writes:
            made[op.mask] = Unpadded(None, lengths, op.multiple)
        elif op.mask:
            self._require_marked(rows[op.mask].lengths, lengths)
        return made

    def _require_marked(self, marked: np.ndarray, lengths: np.ndarray) -> None:
        problem = f"differs in length from the column that {self._op.mask!r} marks. Give it a Pad of its own."
        reject(self.writes[0], marked != lengths, lambda _: problem)

    def _shape(self, width: int) -> tuple[int, ...]:
        return (*self._before, width, *self._after)

    def _rounded(self, length: int) -> int:
        return length + -length % self._op.multiple

    def _flat(self, values: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """The items of plain lists, which need no check by row, and each row's bounds among them."""
        if isinstance(values, pa.Array) and is_list(values.type) and not (self._before or self._after):
            elements, bounds = list_elements(values)
            if not (values.null_count or plain(elements).null_count):
                return to_tensor(elements)[0], bounds
        return None

    def _cells(self, values: Any) -> list[np.ndarray]:
        if flat := self._flat(values):
            return [flat[0][start:stop] for start, stop in pairwise(flat[1].tolist())]
        dtype, shape = self._stored, self._shape(-1)
        cells = column_values.cells(self._input, values)
        return each(self._input.name, cells, lambda cell: column_values.check_cell(cell, dtype, shape))


BINDER = Binder(PadStage, varying=allows_varying, other_columns=lambda op: (f"{op.column}_length", op.mask))
