"""Nullable: a column whose nulls the client masks."""

import dataclasses

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.columns import Column, Kind, object_array
from batchwire._shared.columns.to_arrow import from_tensor
from batchwire_server.ops import column_values
from batchwire_server.ops.stage import Binder, ColumnStage, OpInput, zoned_type


def nullable(op: ops.Nullable, given: OpInput) -> ColumnStage:
    column = given.column(op.column)
    if column.kind is Kind.ARROW:
        return ColumnStage(given, dataclasses.replace(column, masked=True), lambda values, _: values)
    dtype, shape, dense = column_values.dense(given, column)
    zoned = zoned_type(column)

    def convert(values: np.ndarray) -> pa.Array:
        array = from_tensor(values)
        return array if zoned is None else array.cast(zoned)

    try:
        kind = convert(np.empty((0, *shape), dtype)).type
    except pa.ArrowException:
        kind = None
    if kind is None or dtype.kind not in "biufMm":
        raise given.refuse(column, "such a column has no nulls to mask.")
    result = Column(column.name, Kind.ARROW, arrow_type=kind, masked=True)
    if column.kind is Kind.DENSE:
        return ColumnStage(given, result, lambda values, _: convert(values))

    def mask_cells(cells: np.ndarray, out: np.ndarray | None) -> pa.Array:
        absent, blank = np.array([cell is None for cell in cells], bool), np.zeros(shape, dtype)
        values = dense(object_array(blank if cell is None else cell for cell in cells))
        return convert(values).take(pa.array(np.arange(len(cells)), mask=absent))

    return ColumnStage(given, result, mask_cells)


BINDER = Binder(nullable)
