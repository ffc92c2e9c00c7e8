"""From a chunk's body to its steps, in the form that the trainer asked for. Runs on the feed's thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwire._loader.batch import Batch, BatchForm, copy_of
from batchwire._loader.options import Options
from batchwire._loader.outputs.pytree import register_with_jax
from batchwire._shared.bad_rows import bad_rows_by_step
from batchwire._shared.columns.chunks import ColumnGroups, added_columns, added_values
from batchwire._shared.wire import columns_of
from batchwire.v1 import batchwire_pb2 as pb


class Step(NamedTuple):
    payload: Any
    position: int
    """The `consumed` of the position after it."""
    rows: int
    fillers: int
    nbytes: int
    batch: Batch
    """What `payload` was made of."""
    bad: Sequence[pb.BadRows]


class Unpacker:
    """Cuts chunks into batches, as views where it can. Each feed has one, and calls it on its own thread."""

    def __init__(
        self, options: Options, plan: pb.Plan, convert: Callable[[Batch], Any] | None, *, marks: bool
    ) -> None:
        """`marks` is as for `form_of`."""
        self._options, self._convert, self._marks = options, convert, marks
        self._form: BatchForm | None = None
        register_with_jax(Batch)
        if plan.columns:
            self._learn(plan)

    def steps(self, chunk: pb.Chunk, body: np.ndarray, copy: bool) -> list[Step]:
        """With `copy`, nothing refers to `body` afterwards."""
        if not (batch_rows := list(chunk.batch_rows)):
            return []
        if chunk.HasField("plan") and not self._form:
            self._learn(chunk.plan)
        whole, each = self._whole(chunk, body, batch_rows), self._options.batches_per_step
        row_bytes, any_fillers = chunk.body_bytes / whole.num_rows, whole._index.min() < 0
        steps, start, bad = list[Step](), 0, bad_rows_by_step(chunk, each)
        for step, position in enumerate(chunk.positions, chunk.step):
            sizes = batch_rows[len(steps) * each : (len(steps) + 1) * each]
            rows = sum(sizes)
            batch = whole._cut(start, start + rows, sizes, step)
            start += rows
            if copy:
                batch._values = {name: copy_of(values) for name, values in batch._values.items()}
            fillers = int(np.count_nonzero(batch._index < 0)) if any_fillers else 0
            payload = self._convert(batch) if self._convert else batch
            steps.append(
                Step(
                    payload,
                    position,
                    rows - fillers,
                    fillers,
                    int(rows * row_bytes),
                    batch,
                    bad.get(step, ()),
                )
            )
        return steps

    def _learn(self, plan: pb.Plan) -> None:
        self._groups, self._form = (
            ColumnGroups(columns_of(plan)),
            form_of(self._options, plan, marks=self._marks),
        )
        self._meta = list(self._form.columns.values())[len(plan.columns) :]

    def _whole(self, chunk: pb.Chunk, body: np.ndarray, batch_rows: list[int]) -> Batch:
        values, index, source = self._groups.read(chunk, body)
        if self._meta:
            values |= added_values(self._meta, index, source)
        assert self._form
        return Batch(self._form, values, index, source, batch_rows, chunk.epoch, chunk.step)


def form_of(options: Options, plan: pb.Plan, *, marks: bool) -> BatchForm:
    """`marks` says that there will be fillers, though no option asks for them."""
    marks = (marks or options.pad_last or plan.fill_on_error) and not options.meta_columns
    added = added_columns(plan, meta=options.meta_columns, marked=marks)
    meta = [] if marks else added  # numpy batches have `valid`, so only their conversions add a mark
    single = options.batch_size is None and options.batch_sampler is None
    return BatchForm({column.name: column for column in (*columns_of(plan), *meta)}, single, marks)
