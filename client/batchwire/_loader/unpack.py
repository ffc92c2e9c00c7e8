"""From a chunk's body to its steps, in the form that the trainer asked for. Runs on the feed's thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire._loader.batch import VALID, Batch, BatchForm, copy_of
from batchwire._loader.options import Options
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.columns.ragged import RAGGED_TYPE, decode_ragged
from batchwire._shared.errors import DataError
from batchwire._shared.wire import columns_of
from batchwire.v1 import batchwire_pb2 as pb

INDEX = Column("_index", Kind.DENSE, np.dtype(np.int64))
SOURCE = Column("_source", Kind.DENSE, np.dtype(np.int32))
SMALL_SHARE = 16
"""Columns that together are under 1/16 of a body are copied out, so that keeping labels pins no images."""


class Step(NamedTuple):
    payload: Any
    rows: int
    fillers: int
    nbytes: int


class Unpacker:
    def __init__(self, options: Options, plan: pb.Plan, convert: Callable[[Batch], Any] | None) -> None:
        self._options, self._plan, self._convert = options, plan, convert
        self._form: BatchForm | None = None
        if plan.columns:
            self._learn(plan)

    def steps(self, chunk: pb.Chunk, body: np.ndarray, *, copy: bool) -> list[Step]:
        """With `copy`, nothing refers to `body` afterwards."""
        if not (batch_rows := list(chunk.batch_rows)):
            return []
        if chunk.HasField("plan") and not self._form:
            self._learn(chunk.plan)
        elif chunk.plan.fingerprint and not _alike(self._plan, chunk.plan):
            raise DataError(
                "The dataset's definition has changed since it was opened: this server gives it other rows "
                "or columns. Restore the server's config, or make a new loader to read it as it is defined "
                "now."
            )
        whole, each = self._whole(chunk, body, batch_rows), self._options.batches_per_step
        row_bytes, any_fillers = chunk.body_bytes / whole.num_rows, whole._index.min() < 0
        steps, start = [], 0
        for step, at in enumerate(range(0, len(batch_rows), each), chunk.step):
            sizes = batch_rows[at : at + each]
            rows = sum(sizes)
            batch = whole._cut(start, start + rows, sizes, step)
            start += rows
            if copy:
                batch._values = {name: copy_of(values) for name, values in batch._values.items()}
            fillers = int(np.count_nonzero(batch._index < 0)) if any_fillers else 0
            payload = self._convert(batch) if self._convert else batch
            steps.append(Step(payload, rows - fillers, fillers, int(rows * row_bytes)))
        return steps

    def _learn(self, plan: pb.Plan) -> None:
        options, self._columns = self._options, columns_of(plan)
        self._dense = [column for column in self._columns if column.kind is Kind.DENSE]
        self._others = [column for column in self._columns if column.kind is not Kind.DENSE]
        self._schema = pa.schema(
            [(c.name, c.arrow_type if c.kind is Kind.ARROW else RAGGED_TYPE) for c in self._others]
        )
        self._meta = (
            [INDEX, VALID, SOURCE][: 2 + (plan.kind == pb.PLAN_KIND_MIX)] if options.meta_columns else []
        )
        marks = (options.pad_last or plan.fill_on_error) and not options.meta_columns
        columns = {column.name: column for column in self._columns}
        for meta in self._meta or [VALID] * marks:
            if meta.name in columns:
                raise DataError(
                    f"The data has a column {meta.name!r}, a name that is needed here. Rename it."
                )
        single = options.batch_size is None and options.batch_sampler is None
        self._form = BatchForm(columns | {meta.name: meta for meta in self._meta}, single, marks)

    def _whole(self, chunk: pb.Chunk, body: np.ndarray, batch_rows: list[int]) -> Batch:
        rows, found = sum(batch_rows), {}
        for column, tensor in zip(self._dense, chunk.tensors, strict=True):
            found[column.name] = np.ndarray((rows, *tensor.shape), column.dtype, body, tensor.offset)
        allowance = len(body) // SMALL_SHARE
        for name in sorted(found, key=lambda name: found[name].nbytes):
            if (allowance := allowance - found[name].nbytes) < 0:
                break
            found[name] = found[name].copy()
        if self._others:
            message = body[chunk.arrow.offset : chunk.arrow.offset + chunk.arrow.bytes]
            buffer = pa.py_buffer(message.copy() if len(message) <= len(body) // SMALL_SHARE else message)
            for column, array in zip(
                self._others, pa.ipc.read_record_batch(buffer, self._schema).columns, strict=True
            ):
                found[column.name] = array if column.kind is Kind.ARROW else decode_ragged(array)
        index = np.ndarray(rows, np.int64, body, chunk.index.offset).copy()
        source = np.ndarray(rows, np.int32, body, chunk.source.offset).copy() if chunk.source.bytes else None
        values: Rows = {column.name: found[column.name] for column in self._columns}
        if self._meta:
            given = index.copy(), index >= 0, None if source is None else source.copy()
            values |= {meta.name: array for meta, array in zip(self._meta, given, strict=False)}
        assert self._form
        return Batch(self._form, values, index, source, batch_rows, chunk.epoch, chunk.step)


def _alike(opened: pb.Plan, found: pb.Plan) -> bool:
    def outline(plan: pb.Plan) -> object:
        return plan.rows, [(c.name, c.kind, c.describe()) for c in columns_of(plan)]

    same_data = all(found.fingerprint[part] == value for part, value in opened.fingerprint.items())
    return same_data and outline(opened) == outline(found)
