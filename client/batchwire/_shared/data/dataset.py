"""What to read: frozen descriptions that do no I/O."""

import copy
import math
import numbers
import os
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from batchwire._shared import checks as check
from batchwire._shared.columns import SOURCE, dtype_named
from batchwire._shared.data.accept import accepted_names
from batchwire._shared.data.batching import Batching, scanned_columns
from batchwire._shared.data.choices import Choice, Split, Weighing, checked_shares, selection_of
from batchwire._shared.data.context import Context
from batchwire._shared.data.csv_format import Csv
from batchwire._shared.data.filters import checked_filter
from batchwire._shared.data.pack import Pack
from batchwire._shared.data.rules import LATEST_RULES, Rules
from batchwire._shared.data.unread_formats import UNREAD_FORMATS
from batchwire._shared.urls import redacted
from batchwire._shared.user_code import MAX_WORKERS
from batchwire.ops import Op

if TYPE_CHECKING:
    import pyarrow as pa

    from batchwire._shared.server import Server

FORMATS = (
    "npy",
    "npy-files",
    "npz",
    "parquet",
    "recordio",
    "insightface",
    "recordio-raw",
    "llmc",
    "megatron",
    "arrow",
    "jsonl",
    "json",
    "csv",
    "text",
    "webdataset",
    "tfrecord",
    "files",
    "npz-files",
)
DEFAULT_MAX_BAD = 0.05
DEFAULT_WORKERS = 16  # at most; each holds its own interpreter and imports


@dataclass(frozen=True)
class Raw:
    """The format of files that are one array with no header: `Raw("uint16")` for nanoGPT's tokens.

    `shape` is that of one row. `header_bytes` are passed over at the start of each file. Unless they are
    given, a file that begins with a header that Batchwire knows is refused.
    """

    dtype: Any
    _: KW_ONLY
    shape: Sequence[int] = ()
    header_bytes: int | None = None

    def __post_init__(self) -> None:
        try:
            dtype = dtype_named(self.dtype) if isinstance(self.dtype, str) else np.dtype(self.dtype)
        except (TypeError, ValueError, SyntaxError):
            dtype = None
        if self.dtype is None or dtype is None or dtype.hasobject or dtype.subdtype or not dtype.itemsize:
            raise ValueError(
                f'Raw needs a numpy dtype of a fixed size, such as "uint16", not {self.dtype!r}.'
            )
        sizes = self.shape if isinstance(self.shape, list | tuple) else [self.shape]
        check.freeze(
            self,
            dtype=dtype,
            shape=tuple(check.integer("Each size in shape", size, least=1) for size in sizes),
            header_bytes=check.optional_integer("header_bytes", self.header_bytes),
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
    sharded: bool | None = None
    """Whether an iterable shares its items among the ranks and workers by itself. None: it must show so."""


@dataclass(frozen=True)
class Dataset:
    """Shards, and what to do with their rows.

    `source` is a file, folder, glob or URI (s3, gs, az, abfs[s], hf or http[s]), or a list of them; a name
    that the server knows; a manifest; or a dict from column name to files, for parallel arrays. `subset` and
    `split_name` pick a config and a split of a Hugging Face repository.
    """

    source: Any
    _: KW_ONLY
    format: str | Raw | Csv | None = None
    columns: Sequence[str] | None = None
    filter: Any = None
    pack: Pack | None = None
    context: Context | None = None
    ops: Sequence[Op] = ()
    on_error: Literal["raise", "fill"] = "raise"
    missing_columns: Literal["error", "null"] = "error"
    prune: bool = False
    subset: str | None = None
    split_name: str | None = None
    classes: Sequence[str] | None = None
    max_bad: float = DEFAULT_MAX_BAD
    accept: Sequence[str] = ()
    _choices: tuple[Choice, ...] = ()
    _rules: Rules = LATEST_RULES
    _batching: Batching | None = None

    def __post_init__(self) -> None:
        _check_format(self.format)
        check.choice("missing_columns", self.missing_columns, ("error", "null"))
        check.choice("on_error", self.on_error, ("raise", "fill"))
        if not isinstance(self.pack, Pack | None):
            raise TypeError(f"pack must be a Pack, not {self.pack!r}.")
        if isinstance(self.ops, list | tuple) and any(isinstance(op, Pack) for op in self.ops):
            raise TypeError(
                "Pack is not an op: packing comes first, on the stored tokens, and the ops run on packed "
                "rows. Pass it as Dataset(..., pack=Pack(...)). To pack text, run `batchwire tokenize` on it "
                "first."
            )
        if not isinstance(self.ops, list | tuple) or not all(isinstance(op, Op) for op in self.ops):
            raise TypeError(
                f"ops must be a list of batchwire.ops, not {redacted(repr(self.ops))}. Wrap a function in "
                "Map."
            )
        check.freeze(
            self,
            source=_source(self.source),
            columns=None if self.columns is None else check.names("columns", self.columns),
            filter=checked_filter(self.filter),
            ops=tuple(self.ops),
            prune=check.flag("prune", self.prune),
            classes=None if self.classes is None else _classes(self.classes),
            max_bad=check.share("max_bad", self.max_bad),
            accept=accepted_names(self.accept),
            subset=None if self.subset is None else check.text("subset", self.subset),
            split_name=None if self.split_name is None else check.text("split_name", self.split_name),
        )
        if (self.subset or self.split_name) and not (
            isinstance(self.source, tuple) and len(self.source) == 1
        ):
            raise ValueError("subset and split_name pick from one repository. Join several with Mix.")
        if isinstance(self.source, PythonSource) and (self.format or self.filter or self.pack):
            raise ValueError("format, filter and pack apply to files, not to a Python source.")
        if isinstance(self.source, PythonSource) and (
            self.prune or self.missing_columns != "error" or self.classes
        ):
            raise ValueError("missing_columns, prune and classes apply to files, not to a Python source.")
        _check_context(self)
        _check_batching(self)

    def split(
        self, shares: Sequence[float], *, seed: int = 0, by: str | None = None, exact: bool = False
    ) -> list["Dataset"]:
        """One dataset for each share. They are disjoint, cover all the rows, and are drawn from all over.

        A row keeps its side when shards or rows are added, or the filter changes. With `by`, rows with equal
        values of that column stay together. With `exact`, the sizes are exact, but any change to the rows
        deals them all out afresh.
        """
        if by is not None and isinstance(self.source, PythonSource):
            raise ValueError(
                "`by` reads a column of files. For a Python source, work out the rows and select them."
            )
        shares = checked_shares(shares)
        return [self._choosing(Split(shares, part, seed, by, exact)) for part in range(len(shares))]

    def select(self, rows: slice | Sequence[int] | np.ndarray) -> "Dataset":
        """Only these rows: a slice, or increasing row numbers."""
        return self._choosing(selection_of(rows))

    def head(self, n: int = 5, *, server: "Server | str | Sequence[str] | None" = None) -> "pa.Table":
        """The first `n` rows after the ops, or all of them if there are fewer. Every rank gets the same.

        Each call opens the dataset, as a `Loader` with this `server` would.
        """
        from batchwire._loader.head import head

        return head(self, check.integer("n", n), server)

    def _choosing(self, choice: Choice) -> "Dataset":
        if is_iterable(self):
            raise ValueError("An iterable source has no row numbers to choose by. Use from_indexable.")
        chosen = copy.copy(self)
        check.freeze(chosen, _choices=(*self._choices, choice))
        _check_context(chosen)
        return chosen

    @classmethod
    def from_indexable(
        cls, obj: Any, *, workers: int | None = None, fingerprint: str | None = None, **options: Any
    ) -> "Dataset":
        """Serve an object with `__len__` and `__getitem__`.

        `options` are `columns`, `ops`, `on_error`, `max_bad` and `accept`.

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
        cls,
        obj: Any,
        *,
        workers: int = 1,
        worker_init: Callable[[int], None] | None = None,
        sharded: bool | None = None,
        **options: Any,
    ) -> "Dataset":
        """Serve a stream. `options` are as for `from_indexable`.

        On several ranks or workers, `sharded=True` says that the object splits itself, and `sharded=False`
        has each keep every n-th item. By default it must ask for `worker_info()` before its first item.

        `worker_init(worker_id)` runs once in each worker, before its first epoch, with `worker_info()` set.
        `len(loader)` takes `len(obj)` for the total over all ranks, and the ranks to take items in turn.
        `on_error` covers only the ops.
        """
        if not isinstance(obj, Iterable):
            raise TypeError(f"{type(obj).__name__} needs __iter__, since it is iterated anew each epoch.")
        if isinstance(obj, types.GeneratorType):
            raise TypeError("A generator cannot be sent to workers. Pass an object whose __iter__ makes one.")
        if worker_init is not None and not callable(worker_init):
            raise TypeError(f"worker_init must be a function of the worker's id, not {worker_init!r}.")
        workers = check.integer("workers", workers, least=1, most=MAX_WORKERS)
        sharded = None if sharded is None else check.flag("sharded", sharded)
        return cls(PythonSource(obj, "iterable", workers, worker_init, sharded=sharded), **options)


@dataclass(frozen=True)
class Mix:
    """Datasets of equal schema, interleaved: `Mix([(a, 0.7), (b, 0.3)])`.

    Weights are shares of rows. An epoch has `rows`, by default the datasets' total. With names, as in
    `Mix({"web": (web, 0.7), "code": (code, 0.3)})`, a weight may be 0, and weights and sources may change at
    a checkpoint.
    """

    sources: Sequence[tuple[Any, float]] | Mapping[str, tuple[Any, float]] = field(hash=False)
    _: KW_ONLY
    rows: int | None = None

    def __post_init__(self) -> None:
        named = isinstance(self.sources, Mapping)
        if not isinstance(self.sources, list | tuple | Mapping) or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in _pairs(self)
        ):
            raise TypeError(
                f"Mix takes a list of (dataset, weight) pairs, or a dict from names to them, not "
                f"{redacted(repr(self.sources))}."
            )
        if not self.sources:
            raise ValueError("Mix needs at least one dataset.")
        places = (
            [check.text("A source's name", name) for name in self.sources]
            if named
            else range(len(self.sources))
        )
        pairs = {place: _mixed(place, *pair) for place, pair in zip(places, _pairs(self), strict=True)}
        if not any(weight for _, weight in pairs.values()):
            raise ValueError("The mix's weights are all zero. At least one must be positive.")
        check.freeze(
            self,
            sources=pairs if named else tuple(pairs.values()),
            rows=check.optional_integer("rows", self.rows, least=1),
        )
        if any(map(is_iterable, datasets_of(self))):
            raise ValueError("An iterable source has no row numbers to mix by. Use from_indexable.")


def _mixed(place: object, source: Any, weight: Any) -> tuple[Dataset, float]:
    """`place` is the source's name, or its number in a mix that has no names."""
    if isinstance(source, Mix):
        raise TypeError("A Mix cannot hold a Mix. List its datasets here, with weights multiplied.")
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
        raise TypeError(f"A weight must be a number, not {weight!r}, which source {place!r} has.")
    if weight == 0 and not isinstance(place, str):
        raise ValueError(
            f"A weight must be positive, but source {place} has 0. Only a named source may have that."
        )
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"A weight must be positive and finite, not {weight}, which source {place!r} has.")
    return as_dataset(source), float(weight)


def as_dataset(source: Any) -> Dataset:
    return source if isinstance(source, Dataset) else Dataset(source)


def choices_of(dataset: Dataset) -> tuple[Choice, ...]:
    return dataset._choices


def rules_of(data: Dataset | Mix) -> Rules:
    return min(dataset._rules for dataset in datasets_of(data))


OrderName = Literal["plain", "mix", "named mix", "weighted", "batched"]


def order_name(data: Dataset | Mix) -> OrderName:
    """The kind of order that it needs. Each kind has versions of its own, so a new one changes no other."""
    if batching_of(data):
        return "batched"
    if isinstance(data, Mix):
        return "named mix" if source_names(data) else "mix"
    return "weighted" if weighing_of(data) else "plain"


def weighing_of(dataset: Dataset) -> Weighing | None:
    return next((choice for choice in dataset._choices if isinstance(choice, Weighing)), None)


def weighed(data: Dataset | Mix, weighing: Weighing) -> Dataset:
    """The dataset that a weighted shuffle reads."""
    if isinstance(data, Mix) or data.pack or isinstance(data.source, PythonSource):
        raise ValueError(
            "Shuffle's weights and balance need a column with a value for each row, so they cannot be used "
            "with a Mix, a pack or a Python source. Weigh whole datasets with a Mix, or use a batch_sampler."
        )
    return data if weighing_of(data) == weighing else data._choosing(weighing)


def batching_of(data: Dataset | Mix) -> Batching | None:
    return datasets_of(data)[0]._batching


def batched(data: Dataset | Mix, batching: Batching) -> Dataset | Mix:
    """The data that a loader with this `Batching` reads. A mix's sources get names, if they have none."""
    if isinstance(data, Dataset):
        return replace(data, _batching=batching)
    if SOURCE.name not in (batching.same or ()):
        raise ValueError(
            "A mix under Batching gives each step from one source, and its weights count steps. Say so with "
            'same="_source". To put rows of several sources in one batch, list their files in one Dataset.'
        )
    names = source_names(data) or map(str, range(len(data.sources)))
    pairs = ((replace(dataset, _batching=batching), weight) for dataset, weight in _pairs(data))
    return Mix(dict(zip(names, pairs, strict=True)), rows=data.rows)


def source_names(data: Dataset | Mix) -> list[str]:
    """Empty unless it is a named mix."""
    return list(data.sources) if isinstance(data, Mix) and isinstance(data.sources, dict) else []


def weights_of(mix: Mix) -> list[float]:
    return [weight for _, weight in _pairs(mix)]


def _pairs(mix: Mix) -> Iterable[tuple[Any, float]]:
    return mix.sources.values() if isinstance(mix.sources, Mapping) else mix.sources


def datasets_of(data: Dataset | Mix) -> list[Dataset]:
    return [dataset for dataset, _ in _pairs(data)] if isinstance(data, Mix) else [data]


def is_iterable(data: Dataset | Mix) -> bool:
    return isinstance(data, Dataset) and getattr(data.source, "kind", None) == "iterable"


def runs_once(obj: Any) -> bool:
    """Whether it is one of Python's own iterators. A user's may start afresh in its `__iter__`."""
    return isinstance(obj, Iterator) and type(obj).__module__ in ("builtins", "itertools")


def may_prune(dataset: Dataset) -> bool:
    """Whether prune=True is safe. It is not if a Context could reach across a partition that is left out."""
    context = dataset.context
    return not context or all(name == context.by for clause in dataset.filter or () for name, _, _ in clause)


def _check_context(dataset: Dataset) -> None:
    if (context := dataset.context) is None:
        return
    if not isinstance(context, Context):
        raise TypeError(
            f'context must be a Context, as in Context({{"state": [-1, 0]}}), not {context!r:.80}.'
        )
    if dataset.pack or isinstance(dataset.source, PythonSource):
        raise ValueError(
            "A context is made of stored rows, so it goes with neither a pack nor a Python source."
        )
    if dataset.prune and not may_prune(dataset):
        raise ValueError(
            "With prune=True the rows on either side of a partition that is ruled out would be taken for "
            "neighbours. Leave prune out, or filter only by the Context's `by`."
        )
    splits = (choice for choice in dataset._choices if isinstance(choice, Split))
    if any(not split.by or split.by != context.by for split in splits):
        raise ValueError(
            "Neighbouring rows share their contexts, so the parts of this split would share rows. Give the "
            f'Context and the split the same column, as in by="{context.by or "episode"}". Or hold out a '
            "stretch, with select(slice(...))."
        )


def _check_batching(dataset: Dataset) -> None:
    if (batching := dataset._batching) is None:
        return
    if is_iterable(dataset):
        raise ValueError("Batching needs row numbers, which an iterable source lacks. Use from_indexable.")
    if weighing_of(dataset):
        raise ValueError(
            "Shuffle's weights and balance draw other rows in each epoch, so Batching could not keep one "
            'length. Weigh whole datasets with a Mix and same="_source".'
        )
    if scanned_columns(batching) and (dataset.pack or isinstance(dataset.source, PythonSource)):
        raise ValueError(
            "Batching's length and same name stored columns, which a pack's rows and a Python source's lack. "
            "Packed rows are all of one length, so give them a batch size. For a Python source, use a "
            "batch_sampler."
        )


def _check_format(format: Any) -> None:
    if format == "raw" or format is Raw:
        raise ValueError('Nothing in a headerless file gives its dtype, so name it: format=Raw("uint16").')
    if isinstance(format, str) and (unread := UNREAD_FORMATS.get(format.lower())):
        raise ValueError(unread.refusal)
    if format == "tsv" or format is Csv:
        raise ValueError('Pass format="csv", which reads TSV too, or give its arguments: format=Csv(...).')
    if not isinstance(format, Raw | Csv):
        check.choice("format", format, (None, *FORMATS))


def _classes(given: Any) -> tuple[str, ...]:
    if not isinstance(given, list | tuple | np.ndarray):
        raise TypeError(
            f"classes must be a list of names, each at the place that is its number, not {given!r}."
        )
    names = tuple(str(check.text("Each of classes", name)) for name in given)
    if not names:
        raise ValueError("classes must name at least one class.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes holds {twice[0]!r} more than once, so its number is not clear.")
    return names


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
        if not isinstance(item, str) and str(item).startswith(("http:/", "https:/")):
            raise TypeError("Give a URL as a str. A Path drops one of the slashes after its scheme.")
    if not items:
        raise ValueError("The list of sources is empty.")
    paths = tuple(check.text("A source", os.fspath(item)) for item in items)
    if any("\0" in path for path in paths):
        raise ValueError("A source must not contain a NUL character.")
    return paths
