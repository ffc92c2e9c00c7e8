"""Crop: one region of several columns."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from batchwire import ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.data.pack import widened
from batchwire_server.base.hashing import scramble
from batchwire_server.base.rows import BadRows, Destinations, RowContext
from batchwire_server.ops import column_values, draws
from batchwire_server.ops.history import Cut
from batchwire_server.ops.numbers import exactly, padding_value, reject_beyond_int64
from batchwire_server.ops.stage import (
    Binder,
    ChannelsFirst,
    OpInput,
    Stage,
    allocate,
    allocate_rows,
    check_row_bytes,
    each,
    retyped,
)

ADVICE = 'Crop less, or set out_of_bounds to "pad" or "trim".'


class _Target:
    """One of the columns cropped."""

    def __init__(self, op: ops.Crop, given: OpInput, column: Column) -> None:
        column_values.require_unpadded(given, column)
        dtype, shape = column_values.form(given, column)
        pads, alone = op.out_of_bounds == "pad", len(op.columns) == 1
        value = padding_value(given, column, op.value, dtype, alone=alone) if pads else 0
        self.stored, dtype = dtype, widened(dtype, value)
        self.padding = exactly(given, column, value, dtype) if value else None
        """The value to pad with. None stands for the zero of any type."""
        self.ragged = column_values.is_ragged(given, column)
        shape = shape or ((-1,) if self.ragged else ())  # a scalar label is a list of one
        region = cast("tuple[int, ...]", op.shape)
        skip = isinstance(column, ChannelsFirst) and len(region) < len(shape)
        axes = cast("tuple[int, ...] | None", op.axes) or tuple(range(skip, skip + len(region)))
        if not all(-len(shape) <= axis < len(shape) for axis in axes):
            raise given.refuse(column, f"a row does not have the axes {axes}.")
        self.axes = [axis % len(shape) for axis in axes]
        if len(set(self.axes)) < len(self.axes):
            raise given.refuse(column, f"the axes {axes} name one axis twice.")
        self.input, self.name = column, column.name
        self.sizes = tuple(shape[axis] for axis in self.axes)
        cropped = self.on_axes(region, shape)
        trimmed = self.ragged and op.out_of_bounds == "trim"
        if trimmed or not dtype.itemsize or (-1 in cropped and given.may_vary(column.name)):
            cropped = self.on_axes([-1] * len(self.axes), shape) if trimmed else cropped
            self.result = retyped(column, Kind.RAGGED, dtype, cropped)
        else:
            self.result = retyped(column, Kind.DENSE, dtype, column_values.resolved(given, column, cropped))

    def on_axes(self, cut: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
        """`others` has an item for each axis of a row. Returns it with `cut`'s items on the cropped axes."""
        items = list(others)
        for axis, item in zip(self.axes, cut, strict=True):
            items[axis] = item
        return tuple(items)

    def cells(self, values: Any) -> Sequence[np.ndarray]:
        if self.input.kind is Kind.DENSE:
            return values
        dense = self.result.kind is Kind.DENSE
        shape = self.on_axes([-1] * len(self.axes), self.result.shape)
        shape = shape if dense else (-1,) * len(shape)

        def check(cell: np.ndarray | None) -> np.ndarray:
            return column_values.check_cell(cell, self.stored if dense or cell is None else cell.dtype, shape)

        return each(self.name, column_values.cells(self.input, values), check)


class CropStage(Stage):
    """Cuts the same box from each of its columns. Where it has a `region`, a reader may cut instead."""

    random = lossy = True

    def __init__(self, op: ops.Crop, given: OpInput) -> None:
        self._op, self._shape = op, np.array(op.shape, np.int64)
        self.targets = {name: _Target(op, given, given.column(name)) for name in op.columns}
        plain_slices = all(t.input.fixed and t.stored == t.result.dtype for t in self.targets.values())
        fixed = [target for target in self.targets.values() if not target.ragged]
        for target in fixed:
            if problem := self._problem(target.sizes, fixed[0].name, fixed[0].sizes):
                raise given.refuse(target.input, f"it {problem}")
            sizes = np.array([target.sizes])
            start = self.starts(np.zeros(1, np.uint64), sizes)
            inside = np.clip(start + self._shape, 0, sizes) - np.clip(start, 0, sizes)
            plain_slices &= bool((inside == self._shape).all())
            if op.out_of_bounds == "trim":  # The part inside has the same size wherever a draw puts it.
                shape = target.on_axes(inside[0].tolist(), target.result.shape)
                target.result = retyped(target.input, target.result.kind, target.result.dtype, shape)
        results = [target.result for target in self.targets.values()]
        for result in results:
            check_row_bytes(given, result)
        self.columns, self.writes = given.replacing(*results), tuple(op.columns)
        self.cut = Cut("Crop", self.writes, self.writes, op.start == "random")
        self.region = CropRegion(self) if plain_slices else None

    def _problem(self, sizes: tuple[int, ...], first: str, first_sizes: tuple[int, ...]) -> str | None:
        op = self._op
        if isinstance(op.start, str) and sizes != first_sizes:
            return f"measures {sizes} on the cropped axes and {first!r} {first_sizes}, so no one region fits."
        start = (0,) * len(sizes) if isinstance(op.start, str) else op.start
        if op.out_of_bounds == "error" and (np.add(start, self._shape) > sizes).any():
            return f"measures {sizes} on the cropped axes, too small for {op.shape} from {start}. {ADVICE}"
        return None

    def starts(self, keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Where each row's region begins on each cropped axis, given the rows' `sizes` there."""
        room = np.broadcast_to(sizes - self._shape, (len(keys), len(self._shape)))
        if self._op.start == "random":
            return draws.up_to(keys[:, np.newaxis], np.arange(len(self._shape)), room)
        if self._op.start == "center":
            return np.sign(room) * (np.abs(room) // 2)
        return np.broadcast_to(np.array(self._op.start, np.int64), room.shape)

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        cells = {}
        causes: dict[int, str] = {}
        for name, target in self.targets.items():
            try:
                cells[name] = target.cells(rows[name])
            except BadRows as error:
                causes.update(error.causes)
        if causes:
            raise BadRows(causes)
        starts = self.starts(context.keys, self._sizes(cells)).tolist()
        cropped = {name: self._cut(t, cells[name], starts, out.get(name)) for name, t in self.targets.items()}
        return {**rows, **cropped}

    def _sizes(self, cells: dict[str, Sequence[np.ndarray]]) -> np.ndarray:
        """The first column's sizes on the cropped axes, once all columns are known to suit the region."""
        first, *_ = targets = list(self.targets.values())
        if not any(target.ragged for target in targets):
            return np.array(first.sizes)

        def measure(row: int) -> tuple[int, ...]:
            found = [tuple(cells[t.name][row].shape[axis] for axis in t.axes) for t in targets]
            for target, sizes in zip(targets, found, strict=True):
                if problem := self._problem(sizes, first.name, found[0]):
                    raise BadRows({row: f"column {target.name!r} {problem}"})
            return found[0]

        sizes = each(first.name, range(len(cells[first.name])), measure)
        return np.array(sizes, np.int64).reshape(-1, len(self._shape))

    def _cut(
        self, target: _Target, cells: Sequence[np.ndarray], starts: list[list[int]], out: np.ndarray | None
    ) -> np.ndarray:
        column, shape, pads = target.result, self._shape.tolist(), self._op.out_of_bounds == "pad"
        whole = [slice(None)] * len(column.shape)
        result = allocate_rows(column, len(cells), out)
        widens = target.stored != column.dtype
        if widens and target.stored == np.uint64:
            reject_beyond_int64("Crop", column.name, cells)
        for row, (cell, start) in enumerate(zip(cells, starts, strict=True)):
            spans = [slice(max(at, 0), max(at + size, 0)) for at, size in zip(start, shape, strict=True)]
            part = cell[target.on_axes(spans, whole)]
            part = part.astype(column.dtype) if widens else part
            if pads and part.shape != (full := target.on_axes(shape, part.shape)):
                sizes = [part.shape[axis] for axis in target.axes]
                spans = [slice(max(-at, 0), max(-at, 0) + n) for at, n in zip(start, sizes, strict=True)]
                part, inside = allocate(column.name, full, part.dtype, None), part
                part[...] = np.zeros((), part.dtype) if target.padding is None else target.padding
                part[target.on_axes(spans, whole)] = inside
            result[row] = part
        return result


class CropRegion:
    """The `Region` of a Crop whose columns are fixed, and whose region lies inside every row."""

    def __init__(self, crop: CropStage) -> None:
        self._crop = crop
        self.columns = tuple(crop.targets)

    def shape(self, column: str) -> tuple[int, ...]:
        return self._crop.targets[column].result.shape

    def starts(self, column: str, context: RowContext) -> np.ndarray:
        target = self._crop.targets[column]
        starts = np.zeros((len(context.keys), len(target.result.shape)), np.int64)
        starts[:, target.axes] = self._crop.starts(scramble(context.keys, 0), np.array(target.sizes))
        return starts


BINDER = Binder(
    CropStage,
    varying=lambda op, after: after | set(op.columns),
    cropped=lambda op: () if op.out_of_bounds == "trim" else op.columns,
)
