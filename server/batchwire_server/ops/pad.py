"""Pad: rows of different lengths as one array, with a column of their lengths."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.columns.arrow_types import (
    is_list,
)
from batchwire._shared.columns.from_arrow import list_elements, plain, to_tensor
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops import column_values
from batchwire_server.ops.numbers import exactly
from batchwire_server.ops.stage import (
    Binder,
    OpInput,
    Stage,
    allocate,
    check_row_bytes,
    each,
    retyped,
)


class PadStage(Stage):
    def __init__(self, op: ops.Pad, given: OpInput) -> None:
        self._input = column = given.column(op.column)
        column_values.require_unpadded(given, column)
        dtype, shape = column_values.form(given, column)
        if not dtype.itemsize:
            raise given.refuse(column, "it takes numbers or times.")
        self._value = exactly(given, column, op.value or 0, dtype)
        self._length, self._multiple, self._left = op.length, op.multiple, op.side == "left"
        self._rest = column_values.settle(given, column, (0, *shape[1:]))[1:]
        self.per_step, self.lossy = op.length is None, op.length is not None
        padding = self._value[()] if self.per_step else None
        result = retyped(
            column,
            Kind.DENSE,
            dtype,
            (self._rounded(op.length or 0) or -1, *self._rest),
            padding=padding,
            pads_left=self._left,
            role=column.role or "padded",
            lengths=f"{op.column}_length",
        )
        check_row_bytes(given, result)
        lengths = Column(result.lengths, Kind.DENSE, np.dtype(np.int64), role="lengths")
        given.require_unused(lengths.name)
        self.columns, self.writes = (*given.replacing(result), lengths), (result.name, lengths.name)

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        name, lengths_name = self.writes
        cells = self._cells(rows[name])
        lengths = allocate(lengths_name, (len(cells),), np.dtype(np.int64), out.get(lengths_name))
        lengths[:] = [len(cell) for cell in cells]
        length = self._length or int(lengths.max(initial=0))
        width = self._rounded(length)
        np.minimum(lengths, length, out=lengths)
        result = allocate(name, (len(cells), width, *self._rest), self._value.dtype, out.get(name))
        result[...] = self._value
        for row, (cell, kept) in enumerate(zip(cells, lengths.tolist(), strict=True)):
            start = width - kept if self._left else 0
            result[row, start : start + kept] = cell[:kept]
        return {**rows, name: result, lengths_name: lengths}

    def _rounded(self, length: int) -> int:
        return length + -length % self._multiple

    def _cells(self, values: Any) -> list[np.ndarray]:
        if isinstance(values, pa.Array) and is_list(values.type) and not self._rest:
            elements, bounds = list_elements(values)
            if not (values.null_count or plain(elements).null_count):  # plain tokens need no check by row
                flat = to_tensor(elements)[0]
                return [flat[start:stop] for start, stop in pairwise(bounds.tolist())]
        dtype, shape = self._value.dtype, (-1, *self._rest)
        cells = column_values.cells(self._input, values)
        return each(self._input.name, cells, lambda cell: column_values.check_cell(cell, dtype, shape))


BINDER = Binder(PadStage, varying=lambda op, after: after | {op.column})
