"""What to read: frozen descriptions that do no I/O."""

import math
import numbers
import os
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from batchwire._shared import checks as check
from batchwire._shared.checks import literal
from batchwire.ops import Op

FORMATS = ("npy", "npy-files", "npz", "parquet", "recordio", "insightface", "recordio-raw")
OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")
MAX_WORKERS = 1024
DEFAULT_WORKERS = 16  # at most; each holds its own interpreter and imports

Condition = tuple[str, str, Any]
Filter = tuple[tuple[Condition, ...], ...]
"""A row is kept if, in any inner tuple, all the conditions hold."""


@dataclass(frozen=True)
class Pack:
    """Join a token column within each shard, and cut rows of `length` every `stride` tokens.

    `separator` is a token to put after each document. Each shard's remainder is dropped.
    """

    column: str
    length: int
    _: KW_ONLY
    stride: int | None = None
    separator: int | None = None

    def __post_init__(self) -> None:
        check.freeze(
            self,
            column=check.text("column", self.column),
            length=check.integer("length", self.length, least=1),
            stride=check.optional_integer("stride", self.stride, least=1),
            separator=check.optional_integer("separator", self.separator, least=-check.MAX_INTEGER),
        )


@dataclass(frozen=True)
class ColumnSources:
    """Parallel arrays: each column's own files, folders or globs."""

    columns: tuple[tuple[str, tuple[str, ...]], ...]


@dataclass(frozen=True, eq=False)
class PythonSource:
    """An object whose rows are made in worker processes."""

    obj: Any
    kind: Literal["indexable", "iterable"]
    workers: int | None
    worker_init: Callable[[int], None] | None = None
    fingerprint: str | None = None
    """The user's name for an indexable's contents. Only states use it; no server sees it."""


@dataclass(frozen=True)
class Dataset:
    """Shards, and what to do with their rows.

    `source` is a file, folder, glob or s3:// URI, or a list of them; a name that the server knows; a
    manifest; or a dict from column name to files, for parallel arrays.
    """

    source: Any
    _: KW_ONLY
    format: str | None = None
    columns: Sequence[str] | None = None
    filter: Any = None
    pack: Pack | None = None
    ops: Sequence[Op] = ()
    on_error: Literal["raise", "fill"] = "raise"

    def __post_init__(self) -> None:
        check.choice("format", self.format, (None, *FORMATS))
        check.choice("on_error", self.on_error, ("raise", "fill"))
        if not isinstance(self.pack, Pack | None):
            raise TypeError(f"pack must be a Pack, not {self.pack!r}.")
        if not isinstance(self.ops, list | tuple) or not all(isinstance(op, Op) for op in self.ops):
            raise TypeError(f"ops must be a list of batchwire.ops, not {self.ops!r}. Wrap a function in Map.")
        check.freeze(
            self,
            source=_source(self.source),
            columns=None if self.columns is None else check.names("columns", self.columns),
            filter=_filter(self.filter),
            ops=tuple(self.ops),
        )
        if isinstance(self.source, PythonSource) and (self.format or self.filter or self.pack):
            raise ValueError("format, filter and pack apply to files, not to a Python source.")

    @classmethod
    def from_indexable(
        cls, obj: Any, *, workers: int | None = None, fingerprint: str | None = None, **options: Any
    ) -> "Dataset":
        """Serve an object with `__len__` and `__getitem__`. `options` are `columns`, `ops` and `on_error`.

        `fingerprint` names the object's contents, such as by a version, and a saved state must match it.
        Without one, states compare only the length and the columns.
        """
        if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
            raise TypeError(f"{type(obj).__name__} needs __len__ and __getitem__. Is it for from_iterable?")
        workers = check.optional_integer("workers", workers, least=1, most=MAX_WORKERS)
        fingerprint = None if fingerprint is None else check.text("fingerprint", fingerprint)
        return cls(PythonSource(obj, "indexable", workers, fingerprint=fingerprint), **options)

    @classmethod
    def from_iterable(
        cls, obj: Any, *, workers: int = 1, worker_init: Callable[[int], None] | None = None, **options: Any
    ) -> "Dataset":
        """Serve a stream, which splits itself by `worker_info()`. `options` are as for `from_indexable`."""
        if not isinstance(obj, Iterable):
            raise TypeError(f"{type(obj).__name__} needs __iter__, since it is iterated anew each epoch.")
        if isinstance(obj, types.GeneratorType):
            raise TypeError("A generator cannot be sent to workers. Pass an object whose __iter__ makes one.")
        if worker_init is not None and not callable(worker_init):
            raise TypeError(f"worker_init must be a function of the worker's id, not {worker_init!r}.")
        workers = check.integer("workers", workers, least=1, most=MAX_WORKERS)
        return cls(PythonSource(obj, "iterable", workers, worker_init), **options)


@dataclass(frozen=True)
class Mix:
    """Datasets of equal schema, interleaved: `Mix([(a, 0.7), (b, 0.3)])`.

    Weights are shares of rows. An epoch has `rows`, by default the datasets' total.
    """

    sources: Sequence[tuple[Any, float]]
    _: KW_ONLY
    rows: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.sources, list | tuple) or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in self.sources
        ):
            raise TypeError(f"Mix takes a list of (dataset, weight) pairs, not {self.sources!r}.")
        for source, weight in self.sources:
            if isinstance(source, Mix):
                raise TypeError("A Mix cannot hold a Mix. List its datasets here, with weights multiplied.")
            if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
                raise TypeError(f"A weight must be a number, not {weight!r}.")
            if not 0 < float(weight) < math.inf:
                raise ValueError(f"A weight must be positive and finite, not {weight}.")
        if not self.sources:
            raise ValueError("Mix needs at least one dataset.")
        check.freeze(
            self,
            sources=tuple((as_dataset(source), float(weight)) for source, weight in self.sources),
            rows=check.optional_integer("rows", self.rows, least=1),
        )
        if any(map(is_iterable, datasets_of(self))):
            raise ValueError("An iterable source has no row numbers to mix by. Use from_indexable.")


def as_dataset(source: Any) -> Dataset:
    return source if isinstance(source, Dataset) else Dataset(source)


def datasets_of(data: Dataset | Mix) -> list[Dataset]:
    return [dataset for dataset, _ in data.sources] if isinstance(data, Mix) else [data]


def is_iterable(data: Dataset | Mix) -> bool:
    return isinstance(data, Dataset) and getattr(data.source, "kind", None) == "iterable"


def runs_once(obj: Any) -> bool:
    """Whether it is one of Python's own iterators. A user's may start afresh in its `__iter__`."""
    return isinstance(obj, Iterator) and type(obj).__module__ in ("builtins", "itertools")


def _source(source: Any) -> tuple[str, ...] | ColumnSources | PythonSource:
    if isinstance(source, ColumnSources | PythonSource):
        return source
    if isinstance(source, Mapping):
        columns = check.names("source", list(source))
        return ColumnSources(tuple((column, _paths(source[column])) for column in columns))
    return _paths(source)


def _paths(source: Any) -> tuple[str, ...]:
    items = source if isinstance(source, list | tuple) else [source]
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(
                f"A source is a path, URI or name, or a list or dict of them, not {type(item).__name__}. "
                "For a Python object, use Dataset.from_indexable or Dataset.from_iterable."
            )
    if not items:
        raise ValueError("The list of sources is empty.")
    paths = tuple(check.text("A source", os.fspath(item)) for item in items)
    if any("\0" in path for path in paths):
        raise ValueError("A source must not contain a NUL character.")
    return paths


def _filter(given: Any) -> Filter | None:
    """pyarrow's form: a list of conditions that must all hold, or a list of such lists."""
    if given is None:
        return None
    form = 'filter must be a list of conditions such as [("lang", "==", "en")], or a list of such lists'

    def is_condition(item: Any) -> bool:
        return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], str)

    if not isinstance(given, list | tuple):
        raise TypeError(f"{form}, not {given!r}.")
    if not given:
        return None
    clauses = [given] if is_condition(given[0]) else given
    if not all(isinstance(c, list | tuple) and c and all(map(is_condition, c)) for c in clauses):
        raise ValueError(f"{form}, not {given!r}.")
    return tuple(tuple(_condition(*condition) for condition in clause) for clause in clauses)


def _condition(column: str, operator: Any, value: Any) -> Condition:
    operator = check.choice("A filter's operator", "==" if operator == "=" else operator, OPERATORS)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # a state names its filter, in every process alike
    value = literal(value)
    if isinstance(value, tuple) != (operator in ("in", "not in")):
        wanted = "one value" if isinstance(value, tuple) else "a list of values"
        raise TypeError(f"The filter's {operator!r} on {column!r} takes {wanted}, not {value!r}.")
    return column, operator, value
