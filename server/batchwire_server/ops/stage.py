"""The interface between the pipeline and an op, and helpers to allocate results and report bad rows."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from batchwire import DataError, ops
from batchwire._shared.columns import Column, Kind, Rows, jagged_names, object_array, unknown_column
from batchwire_server.base import limits
from batchwire_server.base.rows import BadRows, Destinations, RowContext
from batchwire_server.ops.history import Cut, History
from batchwire_server.storage import Access, Storage

FirstRows: TypeAlias = Callable[[], Iterator[tuple[Rows, RowContext]]]
"""Yields the first rows, one at a time: a bounded number, perhaps none."""

Varying: TypeAlias = frozenset[str] | None
"""The columns whose rows may differ in shape, because an op will see to it. None: all of them."""


class Region(Protocol):
    """The part of each row that a first op keeps, so that the engine need read no more."""

    columns: tuple[str, ...]

    def shape(self, column: str) -> tuple[int, ...]:
        """Its size on every axis of a row."""

    def starts(self, column: str, context: RowContext) -> np.ndarray:
        """Where it begins, as int64 (rows, axes), given the context that `Pipeline.apply` will get."""


class SampleRate(NamedTuple):
    """The rate of the sound that a stage makes."""

    per_second: int
    stated: bool
    """False if it is only that of the dataset's first row."""


class Stage(ABC):
    """An op, bound to its input's columns. Threads may call it at once."""

    columns: tuple[Column, ...]
    """All the columns after it."""
    writes: tuple[str, ...] = ()
    """The columns that it makes or changes. It hands on the others as they are."""
    renames: Mapping[str, str] = MappingProxyType({})
    """Old name to new, of columns that it hands on."""
    random: bool = False
    """Whether it reads the context's keys."""
    lossy: bool = False
    """Whether what it writes may show less than it was given, as a crop does."""
    cut: Cut | None = None
    """What it crops or flips, so that the pipeline can tell whether its columns still line up."""
    rate: SampleRate | None = None
    """Set if it makes sound, so that a mix can tell whether its datasets agree."""
    region: Region | None = None
    """What can be pushed down to the reader, if it is the first op."""
    keeps: str | None = None
    """The column whose cells it puts in the op cache, as they are before any random draw.

    It offers them to `context.kept`, if there is one, and finds them there in later epochs. If it finds every
    row's, it must not look at the column, which may not have been read.
    """
    per_step: bool = False
    """Whether steps must come one at a time.

    That is so if a row's result depends on the others in its step, or its size cannot be told from its
    input's.
    """
    leaves_padding: bool = False
    """Whether it is `per_step` only because it pads, and can leave that to the body: see `Unpadded`."""
    batched: bool = False
    """Whether it must be given each batch's rows together and by themselves, with `context.batch`."""
    waits_for: frozenset[object] = frozenset()
    """The worker pools that it waits for. If there are any, it uses no core of the server's."""
    read_bytes: int = 0
    """About the size of the file that it reads for a row, going by the latest. 0 if it reads none."""
    buckets: frozenset[object] = frozenset()
    """Those that it fetches such files from."""

    @abstractmethod
    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        """Raises `BadRows`, with all that it found, for rows that cannot be decoded. Never alters `rows`."""

    def shows(self, name: str) -> str | None:
        """The column in which one of its input's can still be seen whole, or None if it hides that one."""
        return None if self.lossy and name in self.writes else self.renames.get(name, name)


class Run(ABC):
    """A `DecodingStage`'s work on some rows, which may be done before that stage's turn."""

    @abstractmethod
    def render(self, others: Sequence[Self] = ()) -> None:
        """Does the work of this run and of later stages' runs, decoding each cell once for them all."""

    @abstractmethod
    def finish(self, rows: Rows) -> Rows:
        """What `Stage.apply` gives or raises, once the run is rendered."""


class DecodingStage(Stage):
    """Decodes a column. The pipeline renders together the stages that would decode the same cells alike."""

    decodes: Hashable
    """What it decodes, and how."""
    reads: frozenset[str]
    """The columns that `begin` and `Run.render` look at."""

    @abstractmethod
    def begin(self, rows: Rows, context: RowContext, out: Destinations) -> Run:
        """Leaves bad rows for `Run.finish` to raise."""

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        run = self.begin(rows, context, out)
        run.render()
        return run.finish(rows)


T = TypeVar("T")


@dataclass(frozen=True)
class ChannelsFirst(Column):
    """An image column in CHW layout. `dataclasses.replace` keeps the class, so later ops know."""


@dataclass(frozen=True)
class ChannelsSecond(Column):
    """Likewise, a video column in TCHW layout."""


@dataclass(frozen=True)
class FileScope:
    """What an op needs to read the files that rows name."""

    storage: Storage
    access: Access
    """The paths that the caller may read."""
    folders: Callable[[], set[str]] = set
    """Gives the folder of each of the dataset's sources."""
    trusted_ops: int = 0
    """How many of the first ops are the operator's own, which `access` does not bind."""


@dataclass(frozen=True)
class OpInput:
    """All that an op is told on opening: its input columns, their first rows, and the ops around it."""

    op: str
    columns: tuple[Column, ...]
    sample: FirstRows
    varying: Varying
    """The columns that the ops after this one allow to differ in shape."""
    bind_map: Callable[..., Stage] | None = None
    """How Map reaches the server's Python code, where there is any."""
    place: int = 0
    """The op's place in the dataset's list."""
    history: History = field(default_factory=History)
    """What the ops before it have done, wherever they ran."""
    accept: Collection[str] = ()
    """The names of the refusals that the dataset lifts."""
    later: Sequence[ops.Op] = ()
    """The ops after this one."""
    scope: FileScope | None = None
    same_on_all_ranks: bool = True
    """Whether the first rows are. Those of an iterable are each rank's own."""
    alone: bool = True
    """False if the op lists several columns, and is being bound to one of them."""

    def column(self, name: str) -> Column:
        for column in self.columns:
            if column.jagged and name in (column.name, *jagged_names(column.name)):
                raise self.refuse(column, "Jagged has taken it, and must come after any other op on it.")
            if column.name == name:
                return column
        raise unknown_column(name, (column.name for column in self.columns), f"the input of {self.op}")

    def may_vary(self, name: str) -> bool:
        return self.varying is None or name in self.varying

    def refuse(self, column: Column, reason: str) -> DataError:
        return DataError(
            f"{self.op} cannot take column {column.name!r}, which is {column.describe()}: {reason}"
        )

    def require_unused(self, name: str) -> None:
        if any(name == c.name or (c.jagged and name in jagged_names(c.name)) for c in self.columns):
            raise DataError(
                f"{self.op} makes a column {name!r}, but there is one already. Rename that first."
            )

    def replacing(self, *changed: Column) -> tuple[Column, ...]:
        by_name = {column.name: column for column in changed}
        return tuple(by_name.get(column.name, column) for column in self.columns)

    def writing(self, source: str, *made: Column) -> tuple[Column, ...]:
        """The columns after an op that makes these. Only `source` may be replaced, and the rest are new."""
        added = [column for column in made if column.name != source]
        for column in added:
            self.require_unused(column.name)
        return *self.replacing(*made), *added

    def first(self, name: str, read: Callable[[Any], Any]) -> np.ndarray | None:
        """The first cell that `read` makes of a sampled row, passing over null and bad ones."""
        for rows, _ in self.sample():
            try:
                if (cell := read(rows[name])[0]) is not None:
                    return cell
            except BadRows:
                continue
        return None


@dataclass(frozen=True)
class Binder:
    """How one op becomes a stage. Each op's file ends with one, which `OPS` finds by the op's name."""

    bind: Callable[[Any, OpInput], Stage | None]
    """Makes the stage. It returns None where the op would change nothing."""
    varying: Callable[[Any, frozenset[str]], Varying] = lambda op, after: after
    """What may differ in shape before the op, given what may after it. Asked before columns are known."""
    cropped: Callable[[Any], Sequence[str]] = lambda op: ()
    """The columns of which it may keep only a `Region`."""
    other_columns: Callable[[Any], Sequence[str]] = lambda op: ()
    """For an op that takes a list of columns: the names, besides its `column`, that it must see if in use."""


def allows_varying(op: Any, after: frozenset[str]) -> Varying:
    """`Binder.varying` for an op whose `column`, which may be a list, can have rows of any shape."""
    return after.union(op.column if isinstance(op.column, tuple) else [op.column])


class PartialStage(Stage):
    """Makes or changes some columns, and hands on all the others."""

    @abstractmethod
    def written(self, rows: Rows, out: Destinations) -> Rows:
        """The values of the columns in `writes`."""

    def written_for(self, context: RowContext, rows: Rows, out: Destinations) -> Rows:
        """The same, for a stage that needs to know who the rows are for."""
        return self.written(rows, out)

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        return {**rows, **self.written_for(context, rows, out)}


class ColumnStage(PartialStage):
    """Changes one column by `convert(values, out)`, where `out` is its destination or None."""

    def __init__(
        self, given: OpInput, result: Column, convert: Callable[[Any, np.ndarray | None], Any]
    ) -> None:
        check_row_bytes(given, result)
        self.columns, self.writes, self.convert = given.replacing(result), (result.name,), convert

    def written(self, rows: Rows, out: Destinations) -> Rows:
        (name,) = self.writes
        return {name: self.convert(rows[name], out.get(name))}


class ColumnListStage(Stage):
    """Runs an op on a list of columns. There may be thousands, so the others are handed on only once."""

    def __init__(self, columns: Iterable[Column], stages: Sequence[PartialStage]) -> None:
        self._stages = {stage.writes[0]: stage for stage in stages}
        self.columns = tuple(columns)
        self.writes = tuple(name for stage in stages for name in stage.writes)
        self.per_step = any(stage.per_step for stage in stages)
        self.leaves_padding = all(stage.leaves_padding for stage in stages)

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        rows = dict(rows)
        for stage in self._stages.values():
            rows.update(stage.written_for(context, rows, out))
        return rows

    def shows(self, name: str) -> str | None:
        return self._stages[name].shows(name) if name in self._stages else name


def retyped(column: Column, kind: Kind, dtype: np.dtype, shape: Iterable[int], **fields: Any) -> Column:
    """`column` as numpy values, forgetting how it was stored."""
    shape = tuple(shape)
    fields = {"arrow_type": None, "has_nulls": False, "masked": False, "padding": None, **fields}
    fields.setdefault("lengths", column.lengths if shape[:1] == column.shape[:1] else "")
    return dataclasses.replace(column, kind=kind, dtype=dtype, shape=shape, **fields)


def unmarked(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """Without the marks that only ops know of, such as `ChannelsFirst`."""
    return tuple(column if type(column) is Column else Column(**vars(column)) for column in columns)


def zoned_type(column: Column) -> Any:
    """The Arrow type of timestamps with a time zone, which numpy's dtype would forget. Otherwise None."""
    return column.arrow_type if getattr(column.arrow_type, "tz", None) else None


def check_row_bytes(given: OpInput, column: Column) -> None:
    if column.fixed:
        what = f"Bytes in a row of {column.name!r} after {given.op}"
        limits.enforce(column.row_bytes, limits.ROW_BYTES, what, "Ask for a smaller result.")


def allocate(name: str, shape: tuple[int, ...], dtype: np.dtype, out: np.ndarray | None) -> np.ndarray:
    """`out`, else a new array. Ops can make rows far larger than those read, so the size is checked."""
    if out is not None and out.shape == shape:
        return out
    size = dtype.itemsize * int(np.prod(shape, dtype=object))
    limits.enforce(size, limits.STEP_BYTES, f"Bytes of {name!r} in one step", "Use a smaller batch.")
    return np.empty(shape, dtype)


def allocate_rows(column: Column, rows: int, out: np.ndarray | None) -> np.ndarray:
    """As `allocate`, for rows of a column. If their shapes may differ, it is an object array."""
    if column.kind is Kind.DENSE:
        return allocate(column.name, (rows, *column.shape), column.dtype, out)
    return np.empty(rows, object)


class BadCell(Exception):
    """What is wrong with one row's value, worded to follow "column 'x'"."""


def each(name: str, items: Iterable[Any], work: Callable[[Any], T]) -> list[T]:
    """`work` of each item. Raises `BadRows` for all those where it raised `BadCell`."""
    results, causes = [], {}
    for place, item in enumerate(items):
        try:
            results.append(work(item))
        except BadCell as problem:
            causes[place] = f"column {name!r} {problem}"
        except BadRows as problem:  # from `reject`, given this item alone
            causes[place] = str(problem)
    if causes:
        raise BadRows(causes)
    return results


def each_cell(name: str, cells: Iterable[Any], work: Callable[[Any], Any]) -> np.ndarray:
    """As `each`, but it gives an object array, and a cell that is None stays None."""
    return object_array(each(name, cells, lambda cell: None if cell is None else work(cell)))


def reject(name: str, bad: np.ndarray, problem: Callable[[int], str]) -> None:
    """Raise `BadRows` for each row in which any of `bad` is set."""
    if bad.any():
        places = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1)).tolist()
        raise BadRows({place: f"column {name!r} {problem(place)}" for place in places})
