"""Ragged: rows of different shapes, as an object array of arrays."""

from typing import Any

import numpy as np

from batchwire import ops
from batchwire._shared.columns import Kind, object_array
from batchwire_server.ops import column_values
from batchwire_server.ops.stage import Binder, ColumnStage, OpInput, allows_varying, retyped


def ragged(op: ops.Ragged, given: OpInput) -> ColumnStage:
    column = given.column(op.column)
    column_values.require_unpadded(given, column)
    dtype, shape = column_values.form(given, column)

    def convert(values: Any, out: np.ndarray | None) -> np.ndarray:
        cells = column_values.cells(column, values)
        return object_array(cell if cell is None or cell.ndim else cell.reshape(1) for cell in cells)

    return ColumnStage(given, retyped(column, Kind.RAGGED, dtype, shape or (-1,)), convert)


BINDER = Binder(ragged, varying=allows_varying)
