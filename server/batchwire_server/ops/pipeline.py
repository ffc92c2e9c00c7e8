"""A dataset's ops, bound to its columns and run in order."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from batchwire import DataError, ops
from batchwire._shared.checks import freeze
from batchwire._shared.columns import Column, Rows, jagged_names
from batchwire_server.base import limits
from batchwire_server.base.hashing import scramble
from batchwire_server.base.registry import Registry
from batchwire_server.base.rows import BadRows, Destinations, Kept, RowContext, RowsWithKept
from batchwire_server.ops.history import History
from batchwire_server.ops.stage import (
    Binder,
    ColumnListStage,
    DecodingStage,
    FileScope,
    FirstRows,
    OpInput,
    PartialStage,
    Run,
    Stage,
    Varying,
    unmarked,
)

OPS: Registry[str, Binder] = Registry(
    {
        "Array": "ops.array:BINDER",
        "Audio": "ops.media.audio:BINDER",
        "Cast": "ops.cast:BINDER",
        "Chat": "ops.chat.stage:BINDER",
        "Crop": "ops.crop:BINDER",
        "FillNull": "ops.fill_null:BINDER",
        "FinishOnTrainer": "ops.finish_on_trainer:BINDER",
        "Hash": "ops.hash:BINDER",
        "Image": "ops.image.stage:BINDER",
        "Jagged": "ops.jagged:BINDER",
        "KeepColumns": "ops.keep_columns:BINDER",
        "Lookup": "ops.lookup:BINDER",
        "Map": "ops.map:BINDER",
        "Normalize": "ops.normalize:BINDER",
        "Nullable": "ops.nullable:BINDER",
        "Pad": "ops.pad:BINDER",
        "Ragged": "ops.ragged:BINDER",
        "Read": "ops.read:BINDER",
        "Reinterpret": "ops.reinterpret:BINDER",
        "Rename": "ops.rename:BINDER",
        "Stack": "ops.stack:BINDER",
        "Tokenize": "ops.tokenize:BINDER",
        "Video": "ops.media.video:BINDER",
    }
)


def ragged_columns(listed: Sequence[ops.Op]) -> Varying:
    """The columns whose rows may differ in shape, because one of these ops will see to it."""
    varying: Varying = frozenset()
    for op in reversed(listed):
        if varying is not None:
            varying = OPS[type(op).__name__].varying(op, varying)
    return varying


def _bind(binder: Binder, op: ops.Op, given: OpInput) -> Stage | None:
    """An op on a list of columns is bound once for each, and sees only the columns that it needs."""
    if not isinstance(names := getattr(op, "column", None), tuple):
        return binder.bind(op, given)
    columns, stages = {column.name: column for column in given.columns}, []
    jagged = {name: column for column in given.columns if column.jagged for name in jagged_names(column.name)}
    for name in names:
        single = copy.copy(op)  # its arguments, which may be large, are not checked again
        freeze(single, column=name)
        others = (columns.get(n) or jagged.get(n) for n in binder.other_columns(single) if n != name)
        needed = columns.get(name) or given.column(name), *filter(None, others)
        if stage := binder.bind(single, dataclasses.replace(given, columns=needed, alone=len(names) == 1)):
            assert isinstance(stage, PartialStage)
            columns |= {column.name: column for column in stage.columns}
            stages.append(stage)
    return ColumnListStage(columns.values(), stages) if stages else None


def cropped_columns(listed: Sequence[ops.Op]) -> frozenset[str]:
    """The columns of which the first op may keep only a region."""
    return frozenset(name for op in listed[:1] for name in OPS[type(op).__name__].cropped(op))


class _BoundStage(NamedTuple):
    """A stage in its pipeline."""

    place: int
    """The op's place in the dataset's list, from which its random keys are derived."""
    stage: Stage
    final_names: dict[str, str]
    """The columns that it is the last to write, and what they are called in the end."""
    private: bool

    def given(
        self, context: RowContext, out: Destinations, kept: Mapping[int, Kept]
    ) -> tuple[RowContext, Destinations]:
        """The stage's own context and destinations, from the pipeline's."""
        if self.stage.random:
            context = dataclasses.replace(context, keys=scramble(context.keys, self.place))
        if own := kept.get(self.place):
            context = dataclasses.replace(context, kept=own)
        return context, {name: out[end] for name, end in self.final_names.items() if end in out}


def _sharers(stages: Sequence[_BoundStage]) -> dict[int, list[_BoundStage]]:
    """By the place of the first, each group of stages that decode the same cells alike."""
    groups: dict[int, list[_BoundStage]] = {}
    firsts: dict[Hashable, int] = {}
    changed_at: dict[str, int] = {}
    for bound in stages:
        stage = bound.stage
        if isinstance(stage, DecodingStage):
            first = firsts.get(key := (stage.decodes, bound.private))
            if first is None or any(changed_at.get(name, -1) >= first for name in stage.reads):
                first = firsts[key] = bound.place
            groups.setdefault(first, []).append(bound)
        changed_at |= dict.fromkeys([*stage.writes, *stage.renames.values()], bound.place)
    return {first: group for first, group in groups.items() if len(group) > 1}


def _run(
    stages: Sequence[_BoundStage],
    sharers: Mapping[int, Sequence[_BoundStage]],
    rows: Rows,
    context: RowContext,
    out: Destinations,
) -> Rows:
    """Stages that share their decoding are rendered at the first one's turn, and finish each at its own."""
    kept = rows.kept if isinstance(rows, RowsWithKept) else {}
    runs: dict[int, Run] = {}
    for bound in stages:
        with redacting(bound.private):
            if group := sharers.get(bound.place):
                for sharer in group:
                    assert isinstance(sharer.stage, DecodingStage)
                    runs[sharer.place] = sharer.stage.begin(rows, *sharer.given(context, out, kept))
                runs[bound.place].render([runs[sharer.place] for sharer in group[1:]])
            if bound.place in runs:
                rows = runs.pop(bound.place).finish(rows)
            else:
                rows = bound.stage.apply(rows, *bound.given(context, out, kept))
    return rows


@contextlib.contextmanager
def redacting(private: bool) -> Iterator[None]:
    """Takes the cause out of the errors of work on `private` values."""
    try:
        yield
    except DataError as error:
        if not private:
            raise
        cause = (
            "the server's own code for this dataset fails. Its error may quote a value that the server's ops "
            "hide, so only a caller who may read the dataset's files is given it."
        )
        if isinstance(error, BadRows):
            raise BadRows(dict.fromkeys(error.causes, cause)) from None
        raise DataError(f"The rows cannot be made: {cause}") from None


class Pipeline:
    """One dataset's stages. Types are fixed here, on opening. Threads may then call `apply` at once."""

    def __init__(
        self,
        listed: Sequence[ops.Op],
        columns: tuple[Column, ...],
        sample: FirstRows,
        bind_map: Callable[..., Stage] | None = None,
        *,
        accept: Collection[str] = (),
        private: int = 0,
        first_place: int = 0,
        history: History | None = None,
        scope: FileScope | None = None,
        same_on_all_ranks: bool = True,
    ) -> None:
        """Binds the ops in order. `sample` is called only if an op must see a row to know its types.

        The errors of the first `private` ops give no cause. `first_place` and `history` describe any ops that
        ran on another server before these. `same_on_all_ranks` says whether the sample is.
        """
        limits.enforce(len(listed), limits.OPS, "Ops on one dataset", "Join some of them in a Map.")
        self._stages: list[_BoundStage] = []
        self.private = private
        current, history = columns, history or History()
        for place, op in enumerate(listed, first_place):
            name, later = type(op).__name__, listed[place - first_place + 1 :]
            first_rows, varying = _sample_after(self._stages[:], sample), ragged_columns(later)
            given = OpInput(
                name,
                current,
                first_rows,
                varying,
                bind_map,
                place,
                history,
                accept,
                later,
                scope,
                same_on_all_ranks,
            )
            with redacting(place < private):
                stage = _bind(OPS[name], op, given)
            if stage:
                if stage.cut and "independent_crops" not in accept:
                    history.refuse_misaligned(stage.cut)
                self._stages.append(_BoundStage(place, stage, {}, place < private))
                history = history.after(name, current, stage.columns, stage.writes, stage.cut)
                current = stage.columns
        self.columns, self.history = unmarked(current), history
        self.per_step = any(bound.stage.per_step for bound in self._stages)
        self.many_steps = all(bound.stage.leaves_padding for bound in self._stages if bound.stage.per_step)
        """Whether it can take several steps at once, given `RowContext.many_steps`."""
        self.rates = [bound.stage.rate for bound in self._stages if bound.stage.rate]
        self.batched = any(bound.stage.batched for bound in self._stages)
        self.waits_for = frozenset(pool for bound in self._stages for pool in bound.stage.waits_for)
        self.buckets = frozenset(bucket for bound in self._stages for bucket in bound.stage.buckets)
        self._reading = [bound.stage for bound in self._stages if bound.stage.read_bytes]
        untouched = self._assign_destinations()
        self.passthrough = {c.name: untouched[c.name] for c in columns if c.name in untouched}
        """The source's fixed columns that reach the output untouched, and what they are called there."""
        self.region = next((bound.stage.region for bound in self._stages if bound.place == 0), None)
        self._sharers = _sharers(self._stages)
        self.keeps = self._keeping_stages()
        """By the op's place, the column whose results it may put in the op cache. See `Stage.keeps`."""

    def apply(self, rows: Rows, context: RowContext, out: Destinations, *, cropped: bool = False) -> Rows:
        """Runs the stages. `out` goes by the final names. With `cropped`, `rows` hold just the `region`."""
        return _run(self._stages[1:] if cropped else self._stages, self._sharers, rows, context, out)

    @property
    def read_bytes(self) -> int:
        """About the size of the files that the stages read for a row. 0 if they read none."""
        return sum(stage.read_bytes for stage in self._reading)

    def hides(self, name: str) -> bool:
        """Whether the ops drop or lose part of this column of the source. It cannot tell what a Map does."""
        for bound in self._stages:
            if (shown := bound.stage.shows(name)) is None:
                return True
            name = shown
        return False

    def _keeping_stages(self) -> dict[int, str]:
        keeps: dict[int, str] = {}
        written: set[str] = set()
        for place, stage, *_ in self._stages:
            if stage.keeps is not None and stage.keeps not in written:
                keeps[place] = stage.keeps
            written = {stage.renames.get(name, name) for name in written} | set(stage.writes)
        return keeps

    def _assign_destinations(self) -> dict[str, str]:
        """Trace each fixed column back to the stage that last writes it. Returns those that none does."""
        final_names = {column.name: column.name for column in self.columns if column.fixed}
        for _, stage, own_names, _ in reversed(self._stages):
            for old, new in stage.renames.items():
                if new in final_names:
                    final_names[old] = final_names.pop(new)
            own_names.update({name: final_names.pop(name) for name in stage.writes if name in final_names})
        return final_names


def require_one_rate(pipelines: Iterable[Pipeline]) -> None:
    """Refuses a mix whose datasets give sound at different rates, unless their ops have asked for those."""
    for rates in zip(*(pipeline.rates for pipeline in pipelines if pipeline.rates), strict=False):
        found = sorted({rate.per_second for rate in rates if rate.per_second})
        if len(found) > 1 and not all(rate.stated for rate in rates):
            raise DataError(
                f"One dataset of the mix has sound at {found[0]:,} samples a second, and another at "
                f"{found[-1]:,}. Give each Audio the same `rate`."
            )


def _sample_after(stages: Sequence[_BoundStage], sample: FirstRows) -> FirstRows:
    """The source's first rows as these stages leave them."""

    def first_rows() -> Iterator[tuple[Rows, RowContext]]:
        for rows, context in sample():
            try:
                rows = _run(stages, {}, rows, context, {})
            except BadRows:
                continue
            yield rows, context

    return first_rows
