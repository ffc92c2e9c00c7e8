"""Stack: several columns of one shape as one."""

import numpy as np

from batchwire import ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops import column_values
from batchwire_server.ops.cast import unrepresentable
from batchwire_server.ops.numbers import is_float, is_number
from batchwire_server.ops.stage import Binder, OpInput, Stage, allocate, check_row_bytes, reject


class StackStage(Stage):
    """The result takes the place of the first column stacked."""

    def __init__(self, op: ops.Stack, given: OpInput) -> None:
        known = {column.name: column for column in given.columns if not column.jagged}
        inputs = [known.get(name) or given.column(name) for name in op.columns]
        if op.into not in op.columns:
            given.require_unused(op.into)
        forms = [column_values.dense(given, column) for column in inputs]
        dtype, shape, _ = forms[0]
        for column, (its_dtype, its_shape, _) in zip(inputs, forms, strict=True):
            unlike = f"{inputs[0].name!r} is {inputs[0].describe()}"
            if its_shape != shape:
                raise given.refuse(column, f"{unlike}, and their shapes must be the same.")
            try:
                if not (is_number(dtype) and is_number(its_dtype)) and its_dtype.kind != dtype.kind:
                    raise TypeError
                common = np.result_type(dtype, its_dtype)
                # numpy takes it that a float8 holds any int8.
                too_narrow = dtype != its_dtype and is_float(common) and common.itemsize == 1
                dtype = np.dtype(np.float32) if too_narrow else common
            except TypeError:
                raise given.refuse(column, f"{unlike}, and no type holds both. Cast them first.") from None
        self._readers = {name: read for name, (_, _, read) in zip(op.columns, forms, strict=True)}
        self._result = Column(op.into, Kind.DENSE, dtype, (len(inputs), *shape))
        check_row_bytes(given, self._result)
        self.writes = (op.into,)
        kept = (c for c in given.columns if c is inputs[0] or c.name not in self._readers)
        self.columns = tuple(self._result if c is inputs[0] else c for c in kept)

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        name, dtype = self._result.name, self._result.dtype
        parts = [read(rows[column]) for column, read in self._readers.items()]
        for column, values in zip(self._readers, parts, strict=True):
            if dtype.kind in "fc" and values.dtype.kind in "iu" and values.itemsize == 8:
                _refuse_rounding(column, values, name)
            elif dtype.kind in "Mm" and (bad := unrepresentable(values, dtype)) is not None:
                reject(column, bad, lambda _: f"holds a time that {dtype} cannot hold. Cast to one unit.")
        result = allocate(name, (len(parts[0]), *self._result.shape), dtype, out.get(name))
        np.stack(parts, axis=1, out=result, casting="unsafe")
        return {c.name: result if c is self._result else rows[c.name] for c in self.columns}

    def shows(self, name: str) -> str | None:
        return self._result.name if name in self._readers else name


def _refuse_rounding(column: str, values: np.ndarray, into: str) -> None:
    if values.size and max(int(values.max()), -int(values.min())) > 2**53:
        advice = f"holds an integer beyond 2**53, which the floats of {into!r} would round. Cast it first."
        reject(column, (values > 2**53) | (values < -(2**53)), lambda _: advice)


BINDER = Binder(StackStage, varying=lambda op, after: after - {op.into, *op.columns})
