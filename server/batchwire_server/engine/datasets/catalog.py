"""The operator's named datasets, and what each caller may open."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from batchwire import Dataset, Denied, ops
from batchwire._shared.columns import dtype_named
from batchwire._shared.data.batching import scanned_columns
from batchwire._shared.data.choices import Split, Weighing, Where
from batchwire._shared.data.dataset import (
    DEFAULT_MAX_BAD,
    ColumnSources,
    PythonSource,
    batching_of,
    choices_of,
    rules_of,
)
from batchwire._shared.data.filters import Filter, meaning_of
from batchwire._shared.data.rules import LATEST_RULES
from batchwire._shared.errors import InvalidRequest, checking_request
from batchwire_server.engine.datasets.revisions import Revisions
from batchwire_server.ops.keep_columns import KeepColumns
from batchwire_server.python.registry import CodeRegistry
from batchwire_server.storage import Access, is_uri


@dataclass(frozen=True)
class Grant:
    """What one caller may open. It is part of every snapshot's key, so no cache crosses grants."""

    access: Access
    datasets: frozenset[str] | None = None
    """None: every named dataset."""
    maps: frozenset[str] | None = None
    """The Map functions that it may add to a dataset. None: all of them."""
    names: frozenset[str] = frozenset()
    """The [tokens.NAME] tables that it comes from. Callers with the same names share streams and limits."""
    admin: bool = field(default=False, compare=False)
    max_streams: int | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return "+".join(sorted(self.names))


class Resolved(NamedTuple):
    """What a request means."""

    spec: Dataset
    access: Access
    named: Dataset | None = None
    """As its operator defined it, before the caller narrowed it."""
    filterable: frozenset[str] | None = None
    """Set if the operator's ops include a Map, of which nothing can tell what it hides."""
    private_ops: int = 0
    """How many of the first ops work on values that only a caller who may read the files may find in an
    error."""
    caller: Access = Access(())
    """For a named dataset, the paths that the ops which its caller added may read."""


@dataclass
class Catalog:
    """The engine has one, made from the config. Any thread may read it; reloads go through `revisions`."""

    datasets: dict[str, Dataset] = field(default_factory=dict)
    """A Python source's `obj` is its name in `code`."""
    code: CodeRegistry = field(default_factory=CodeRegistry)
    revisions: Revisions = field(default_factory=Revisions)
    filterable: dict[str, frozenset[str]] = field(default_factory=dict)
    """For each dataset that has a Map, the stored columns that callers may choose rows by."""
    secrets: frozenset[str] = frozenset()
    """The paths of the server's own files, which are in no dataset."""
    runs_callers_templates: bool = False
    """Whether a caller may add a Chat, whose template is code. Only a loader's own server lets it."""

    def names(self, grant: Grant) -> list[str]:
        return sorted(name for name in self.datasets if grant.datasets is None or name in grant.datasets)

    def resolve(self, asked: Dataset, grant: Grant) -> Resolved:
        """The dataset that a request means, and the paths that it may touch."""
        for op in asked.ops:
            if isinstance(op, ops.Map) and grant.maps is not None and op.f not in grant.maps:
                raise Denied(f"{op.f!r} is not a Map function that you may run on this server.")
            if isinstance(op, ops.Chat) and not self.runs_callers_templates:
                raise Denied(
                    "A chat template is code, so this server runs only the Chat ops in its config. Ask its "
                    "operator to add this one, or read with a Loader, which runs it on the trainer's host."
                )
        source, paths, names = asked.source, _paths_of(asked), self.names(grant)
        if isinstance(source, tuple) and len(source) == 1 and source[0] in names:
            named = self.datasets[source[0]]
            filterable = self.filterable.get(source[0], frozenset()) if _has_map(named) else None
            with checking_request():  # The two together may not make a dataset, though each does.
                spec = _refine(source[0], named, asked)
            return Resolved(spec, Access(), named, filterable, _private_ops(named, grant), grant.access)
        for path in paths:
            if grant.access.prefixes is not None and not (os.path.isabs(path) or is_uri(path)):
                raise Denied(
                    f"{path!r} is not a dataset that you may open on this server, and paths there must be "
                    f"absolute. You may open {', '.join(map(repr, names)) or 'no named dataset'}."
                    + (" A name must stand alone: to combine datasets, use Mix." if path in names else "")
                )
        return Resolved(asked, grant.access)


def _paths_of(spec: Dataset) -> Sequence[str]:
    if isinstance(spec.source, ColumnSources):
        return [path for _, paths in spec.source.columns for path in paths]
    return () if isinstance(spec.source, PythonSource) else spec.source


def _has_map(spec: Dataset) -> bool:
    return any(isinstance(op, ops.Map) for op in spec.ops)


def _private_ops(named: Dataset, grant: Grant) -> int:
    """Up to the last that may disguise values, or whose error may quote one that a later op cuts away."""
    count, cut_later = 0, False
    for number, op in reversed(list(enumerate(named.ops, 1))):
        coarse = isinstance(op, ops.Cast) and (cut_later or dtype_named(op.dtype).kind in "bMm")
        if coarse or isinstance(op, ops.Map | ops.Hash | ops.Lookup | ops.Read):
            count = max(count, number)
        cut_later |= isinstance(op, ops.Crop | ops.Image | ops.Audio | ops.Video) or (
            isinstance(op, ops.Pad) and bool(op.length)
        )
    return count if grant.access.prefixes is not None else 0


def selecting_columns(spec: Dataset) -> list[str]:
    """Those that its filter, splits, weights, pack, context and Batching read, which they do before any
    op."""
    filtered = [column for clause in spec.filter or () for column, _, _ in clause]
    grouping = [choice.by for choice in choices_of(spec) if isinstance(choice, Split) and choice.by]
    weighing = [choice.column for choice in choices_of(spec) if isinstance(choice, Weighing)]
    context = [*spec.context.offsets, *filter(None, [spec.context.by])] if spec.context else []
    batching = scanned_columns(own) if (own := batching_of(spec)) else []
    return [*filtered, *grouping, *weighing, *(spec.pack.columns if spec.pack else ()), *context, *batching]


def refuse_unoffered(name: str, named: Dataset, columns: Iterable[str]) -> None:
    for column in columns if named.columns else ():
        if column not in (named.columns or ()):
            raise Denied(
                f"Dataset {name!r} offers only the columns {list(named.columns or ())}, not {column!r}."
            )


def refuse_unlisted(name: str, filterable: frozenset[str], read: str, stored: str) -> None:
    """`read` is a name in a caller's filter, split, pack or weights, and `stored` the column that it is
    in."""
    fields = (listed for listed in filterable if listed.startswith(stored + "."))
    if stored not in filterable and not any(f"{read}.".startswith(listed + ".") for listed in fields):
        raise Denied(
            f"Dataset {name!r} has a Map that may hide or change column {read!r}, so a filter, split, pack, "
            f"Batching or weights may read only {sorted(filterable)}. Ask its operator to add it to "
            "`filterable`."
        )


def _refine(name: str, named: Dataset, asked: Dataset) -> Dataset:
    """A caller may narrow a named dataset and add ops, but never see more than its operator chose."""
    for option in "format", "pack", "context", "classes", "subset", "split_name":
        ours, theirs = getattr(named, option), getattr(asked, option)
        if ours and theirs and ours != theirs:
            raise InvalidRequest(
                f"Dataset {name!r} has its {option} set by the server, to {ours!r}. Leave it out."
            )
    chooses = named.columns or named.filter or named.ops or choices_of(named)
    if asked.format and not named.format and chooses:
        raise Denied(f"The server chooses what is read of dataset {name!r}, so its format cannot be changed.")
    if asked.context and not named.context and (named.filter or choices_of(named)):
        raise Denied(
            f"The server chooses among the rows of dataset {name!r}, and a Context would show the others."
        )
    if asked.context and not named.context and _has_map(named):
        raise Denied(
            f"Dataset {name!r} has a Map that may hide values by what it finds in a row, which a Context "
            "would change. Ask its operator to give it the context."
        )
    picks = (asked.subset and not named.subset) or (asked.split_name and not named.split_name)
    if picks and (chooses or named.split_name or named.accept or len(_paths_of(named)) != 1):
        raise Denied(f"The server chooses the files of dataset {name!r}. Leave out subset and split_name.")
    columns, narrowing = asked.columns, list[ops.Op]()
    nulls_asked = asked.missing_columns == "null"
    if _has_map(named):  # which must get what its operator chose, as it may redact one column by another
        columns, narrowing, nulls_asked = None, [KeepColumns(tuple(columns))] if columns else [], False
    else:
        # Which column a dotted name reads is known only on opening, and is checked again then.
        roots = (
            next((c for c in named.columns or () if read.startswith(c + ".")), read)
            for read in selecting_columns(asked)
        )
        refuse_unoffered(name, named, [*(columns or ()), *roots])
    # A filter that came before the operator's split would deal the rows out afresh.
    later_filter = (Where(asked.filter),) if asked.filter and choices_of(named) else ()
    return replace(
        named,
        subset=named.subset or asked.subset,
        split_name=named.split_name or asked.split_name,
        format=named.format or asked.format,
        columns=columns or (asked.pack.columns if asked.pack and not named.pack else named.columns),
        # The caller's rules must not change which rows the operator's filter hides.
        filter=_both(
            named.filter and meaning_of(named.filter, LATEST_RULES), None if later_filter else asked.filter
        ),
        pack=named.pack or asked.pack,
        context=named.context or asked.context,
        ops=(*named.ops, *narrowing, *asked.ops),
        on_error="fill" if "fill" in (named.on_error, asked.on_error) else "raise",
        missing_columns="null" if nulls_asked else named.missing_columns,
        prune=named.prune or (asked.prune and not choices_of(named)),
        classes=named.classes or asked.classes,
        max_bad=named.max_bad if asked.max_bad == DEFAULT_MAX_BAD else asked.max_bad,
        # Rows that a table has deleted are not the caller's to bring back.
        accept=(*named.accept, *(name for name in asked.accept if name != "dead_rows")),
        _choices=(*choices_of(named), *later_filter, *choices_of(asked)),
        _rules=rules_of(asked),
        _batching=batching_of(asked),
    )


def _both(first: Filter | None, second: Filter | None) -> Filter | None:
    return tuple(a + b for a in first for b in second) if first and second else first or second
