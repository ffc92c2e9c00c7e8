"""How a chunk's columns lie in its body, and the columns that a reader may add about the rows."""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import INDEX, SOURCE, VALID, Column, Kind, Rows
from batchwire._shared.columns.ragged import RAGGED_TYPE, decode_ragged, encode_ragged
from batchwire._shared.errors import DataError
from batchwire.v1 import batchwire_pb2 as pb

SMALL_SHARE = 16
"""Columns that together are under 1/16 of a body are copied out, so that keeping labels pins no images."""


class StepArrays:
    """A chunk's padded column, in which each step has its own shape. It can only be cut into those steps."""

    def __init__(
        self, dtype: np.dtype, tensor: pb.Tensor, step_rows: Sequence[int], body: np.ndarray
    ) -> None:
        self._arrays, row, offset, item = {}, 0, tensor.offset, tuple(tensor.shape)
        for rows, width in zip(step_rows, tensor.step_widths, strict=True):
            array = self._arrays[row, row + rows] = np.ndarray((rows, width, *item), dtype, body, offset)
            row, offset = row + rows, offset + array.nbytes

    def __getitem__(self, step: slice) -> np.ndarray:
        return self._arrays[step.start, step.stop]


class ColumnGroups:
    """Columns by how they are cached and sent: the dense ones as plain bytes, and the others in Arrow."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self.dense = [column for column in columns if column.kind is Kind.DENSE]
        self.others = [column for column in columns if column.kind is not Kind.DENSE]
        self.fixed = [column for column in self.dense if column.fixed]
        *self.offsets, self.stride = itertools.accumulate((c.row_bytes for c in self.fixed), initial=0)
        """Where each fixed column would start among a row's, and the bytes of them all."""
        self.schema = pa.schema(
            [
                (column.name, column.arrow_type if column.kind is Kind.ARROW else RAGGED_TYPE)
                for column in self.others
            ]
        )

    def checked(self, column: Column, values: np.ndarray, count: int) -> np.ndarray:
        """Dense values are about to be treated as bytes, so nothing about them is taken on trust."""
        if values.shape == (count, *column.shape) and values.dtype == column.dtype:
            return values
        sizes = zip((count, *column.shape), values.shape, strict=False)
        if (
            values.dtype != column.dtype
            or values.ndim != 1 + len(column.shape)
            or any(wanted not in (-1, found) for wanted, found in sizes)
        ):
            raise TypeError(f"{count} rows of {column} came as {values.dtype}{list(values.shape)}.")
        return values

    def arrow(self, rows: Rows, count: int) -> pa.RecordBatch:
        arrays = [rows[c.name] if c.kind is Kind.ARROW else encode_ragged(rows[c.name]) for c in self.others]
        for array, field in zip(arrays, self.schema, strict=True):
            if len(array) != count or array.type != field.type:
                raise TypeError(f"{count} rows of {field} came as {len(array)} of {array.type}.")
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def read(self, chunk: pb.Chunk, body: np.ndarray) -> tuple[Rows, np.ndarray, np.ndarray | None]:
        """A chunk's values, row numbers and, in a mix, sources. Large columns are views of `body`."""
        rows, found = sum(chunk.batch_rows), Rows()
        for column, tensor in zip(self.dense, chunk.tensors, strict=True):
            if not tensor.step_widths:
                found[column.name] = np.ndarray((rows, *tensor.shape), column.dtype, body, tensor.offset)
        allowance = len(body) // SMALL_SHARE
        for name in sorted(found, key=lambda name: found[name].nbytes):
            if (allowance := allowance - found[name].nbytes) < 0:
                break
            found[name] = found[name].copy()
        for column, tensor in (
            zip(self.dense, chunk.tensors, strict=True) if len(found) < len(self.dense) else ()
        ):
            if tensor.step_widths:
                found[column.name] = StepArrays(column.dtype, tensor, chunk.batch_rows, body)
        if self.others:
            message = body[chunk.arrow.offset : chunk.arrow.offset + chunk.arrow.bytes]
            buffer = pa.py_buffer(message.copy() if len(message) <= len(body) // SMALL_SHARE else message)
            for column, array in zip(
                self.others, pa.ipc.read_record_batch(buffer, self.schema).columns, strict=True
            ):
                found[column.name] = array if column.kind is Kind.ARROW else decode_ragged(array)
        index = np.ndarray(rows, np.int64, body, chunk.index.offset).copy()
        source = np.ndarray(rows, np.int32, body, chunk.source.offset).copy() if chunk.source.bytes else None
        return {column.name: found[column.name] for column in self.columns}, index, source


def added_columns(plan: pb.Plan, *, meta: bool, marked: bool) -> list[Column]:
    """All the meta columns, or else just the one that marks fillers, or none."""
    added = [VALID] if marked else []
    if meta:
        added = [INDEX, VALID, SOURCE] if plan.kind == pb.PLAN_KIND_MIX else [INDEX, VALID]
    if taken := {column.name for column in added} & {column.name for column in plan.columns}:
        raise DataError(f"The data has a column {min(taken)!r}, a name that is needed here. Rename it.")
    return added


def added_values(added: Sequence[Column], index: np.ndarray, source: np.ndarray | None) -> Rows:
    values = {INDEX.name: index, VALID.name: index >= 0, SOURCE.name: source}
    return {column.name: np.array(values[column.name]) for column in added}
