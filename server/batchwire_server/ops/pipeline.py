"""A dataset's ops, bound to its columns and run in order."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from batchwire import ops
from batchwire._shared.columns import Column, Rows
from batchwire_server.base import limits
from batchwire_server.base.hashing import scramble
from batchwire_server.base.rows import BadRows, Destinations, RowContext
from batchwire_server.ops import (
    array,
    cast,
    column_values,
    crop,
    fill_null,
    normalize,
    nullable,
    pad,
    ragged,
    reinterpret,
    rename,
    stack,
)
from batchwire_server.ops.image import stage as image
from batchwire_server.ops.stage import BuiltIn, FirstRows, OpInput, Stage

BindMap: TypeAlias = Callable[[ops.Map, tuple[Column, ...], FirstRows], Stage]

# Each gives None where its op would change nothing.
_BINDERS: dict[type[ops.Op], Callable[[Any, OpInput], Stage | None]] = {
    ops.Array: array.array,
    ops.Cast: cast.cast,
    ops.Crop: crop.CropStage,
    ops.FillNull: fill_null.fill_null,
    ops.Image: image.ImageStage,
    ops.Normalize: normalize.normalize,
    ops.Nullable: nullable.nullable,
    ops.Pad: pad.PadStage,
    ops.Ragged: ragged.ragged,
    ops.Reinterpret: reinterpret.reinterpret,
    ops.Rename: rename.RenameStage,
    ops.Stack: stack.StackStage,
}


def ragged_columns(listed: Sequence[ops.Op]) -> frozenset[str] | None:
    """The columns whose rows may differ in shape, because one of these ops will see to it. None: all."""
    covered: set[str] = set()
    for op in reversed(listed):
        match op:
            case ops.Map():
                return None
            case ops.Ragged() | ops.Pad():
                covered.add(op.column)
            case ops.Crop():
                covered.update(op.columns)
            case ops.Rename():
                covered = covered - {op.old, op.new} | ({op.old} if op.new in covered else set())
            case ops.Image() | ops.Array():
                covered.discard(op.column)
            case ops.Stack():
                covered -= {op.into, *op.columns}
    return frozenset(covered)


class _Step(NamedTuple):
    place: int
    """Among the ops, which picks its keys."""
    stage: Stage
    finals: dict[str, str]
    """The columns that it is the last to write, and what they are called in the end."""

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        if not isinstance(self.stage, BuiltIn) or self.stage.random:
            context = dataclasses.replace(context, keys=scramble(context.keys, self.place))
        return self.stage.apply(
            rows, context, {name: out[end] for name, end in self.finals.items() if end in out}
        )


class Pipeline:
    """Types are fixed here, on opening. Threads may then call `apply` at once."""

    columns: tuple[Column, ...]
    passthrough: Mapping[str, str]
    """The source's fixed columns that reach the output untouched, and what they are called there."""
    region: crop.CropRegion | None = None
    """Set where the first op is a Crop of fixed columns that stays in bounds."""

    def __init__(
        self, ops: Sequence[ops.Op], columns: tuple[Column, ...], sample: FirstRows, bind_map: BindMap
    ) -> None:
        """`sample` is called only if an op must see a row to know its types."""
        limits.enforce(len(ops), limits.OPS, "Ops in one dataset", "Join some of them in a Map.")
        self._steps: list[_Step] = []
        current = columns
        for place, op in enumerate(ops):
            given = OpInput(
                type(op).__name__, current, self._sampler(sample), ragged_columns(ops[place + 1 :])
            )
            if stage := _bind(op, given, bind_map):
                self._steps.append(_Step(place, stage, {}))
                current = stage.columns
        self.columns = _plain(current)
        built_in = [step.stage for step in self._steps if isinstance(step.stage, BuiltIn)]
        self.warnings = [warning for stage in built_in for warning in stage.warnings]
        self.per_step = any(step.stage.per_step for step in self._steps)
        self.waits = frozenset(pool for step in self._steps for pool in step.stage.waits)
        untouched = self._share_out_destinations()
        self.passthrough = {c.name: untouched[c.name] for c in columns if c.name in untouched}
        first = self._steps[0].stage if self._steps and self._steps[0].place == 0 else None
        if isinstance(first, crop.CropStage) and first.is_plain_slice:
            self.region = crop.CropRegion(first)

    def apply(self, rows: Rows, context: RowContext, out: Destinations, *, cropped: bool = False) -> Rows:
        """`out` is by final name. `cropped` says that `rows` already hold just the `region`."""
        for step in self._steps[1:] if cropped else self._steps:
            rows = step.apply(rows, context, out)
        return rows

    def _sampler(self, sample: FirstRows) -> FirstRows:
        """The source's first rows as the stages bound so far leave them."""
        steps = list(self._steps)

        def through() -> Iterator[tuple[Rows, RowContext]]:
            for rows, context in sample():
                try:
                    for step in steps:
                        rows = step.apply(rows, context, {})
                except BadRows:
                    continue
                yield rows, context

        return through

    def _share_out_destinations(self) -> dict[str, str]:
        """Trace each fixed column back to the stage that last writes it. Returns those that none does."""
        finals = {column.name: column.name for column in self.columns if column.fixed}
        for _, stage, its_finals in reversed(self._steps):
            if isinstance(stage, rename.RenameStage) and stage.new in finals:
                finals[stage.old] = finals.pop(stage.new)
            written = stage.writes if isinstance(stage, BuiltIn) else list(finals)
            its_finals.update({name: finals.pop(name) for name in written if name in finals})
        return finals


def _bind(op: ops.Op, given: OpInput, bind_map: BindMap) -> Stage | None:
    if isinstance(op, ops.Map):
        for column in given.columns:  # it would see a width that depends on how the step was split
            column_values.require_unpadded(given, column)
        return bind_map(op, _plain(given.columns), given.sample)
    return _BINDERS[type(op)](op, given)


def _plain(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """Without the marks that only ops know of."""
    return tuple(column if type(column) is Column else Column(**vars(column)) for column in columns)
