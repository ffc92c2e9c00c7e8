"""Jagged: a column of lists, which the client gives as its values and their offsets.

It stays a list column on the server and the wire, so a step can still be cut between any two rows.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.columns import Column, Kind, jagged_names
from batchwire._shared.columns.arrow_types import fixed_form, is_any_list, is_list
from batchwire._shared.columns.from_arrow import list_elements, missing_value, plain, to_tensor
from batchwire._shared.columns.to_arrow import to_arrow
from batchwire_server.ops import column_values
from batchwire_server.ops.stage import Binder, ColumnStage, OpInput, allows_varying, each, reject


def jagged(op: ops.Jagged, given: OpInput) -> ColumnStage:
    column = given.column(op.column)
    column_values.require_unpadded(given, column)
    for name in jagged_names(column.name):
        given.require_unused(name)
    stored = plain(pa.nulls(0, column.arrow_type)).type if column.kind is Kind.ARROW else None
    if stored is not None and is_any_list(stored):
        return _from_lists(given, column, stored)
    if not column_values.form(given, column)[1]:
        raise given.refuse(column, "it takes lists or arrays.")
    return _from_cells(given, column)


def _from_lists(given: OpInput, column: Column, stored: pa.DataType) -> ColumnStage:
    kind = stored if is_list(stored) else pa.large_list(stored.value_type)
    form = fixed_form(stored.value_type)
    refuses_nulls = form is not None and missing_value(form[0]) is None

    def convert(values: pa.Array, out: np.ndarray | None) -> pa.Array:
        lists = plain(values)
        if lists.null_count or lists.type != kind:
            lengths = to_tensor(lists.value_lengths())[0]
            lists = column_values.as_lists(kind, np.append(0, lengths.cumsum()), lists.flatten())
        if refuses_nulls and (lists.values.null_count or pa.types.is_nested(kind.value_type)):
            elements, bounds = list_elements(lists)
            if (nulls := to_tensor(elements)[1]) is not None:
                nulls_before = np.append(0, nulls.reshape(len(nulls), -1).sum(axis=1).cumsum())
                reject(column.name, np.diff(nulls_before[bounds]) > 0, lambda _: column_values.HOLDS_A_NULL)
        return lists

    return ColumnStage(given, Column(column.name, Kind.ARROW, arrow_type=kind, jagged=True), convert)


def _from_cells(given: OpInput, column: Column) -> ColumnStage:
    """For a column of arrays, each of which becomes a list along its first axis."""
    dtype, shape = column_values.form(given, column)
    if dtype.kind not in "biufMm":
        raise given.refuse(column, "it takes lists, or arrays of numbers that Arrow has.")
    rest = column_values.resolved(given, column, (0, *shape[1:]))[1:]
    element, empty = Column(column.name, Kind.DENSE, dtype, rest), np.empty((0, *rest), dtype)
    kind = pa.large_list(to_arrow(element, empty).type)

    def checked(cell: np.ndarray | None) -> np.ndarray:
        return empty if cell is None else column_values.check_cell(cell, dtype, (-1, *rest))

    def convert(values: Any, out: np.ndarray | None) -> pa.Array:
        cells = each(column.name, column_values.cells(column, values), checked)
        bounds = np.cumsum([0, *map(len, cells)])
        return column_values.as_lists(kind, bounds, to_arrow(element, np.concatenate([empty, *cells])))

    return ColumnStage(given, Column(column.name, Kind.ARROW, arrow_type=kind, jagged=True), convert)


BINDER = Binder(jagged, varying=allows_varying, other_columns=lambda op: jagged_names(op.column))
