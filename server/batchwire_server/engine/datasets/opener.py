"""From a request's description to a snapshot."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from batchwire import DataError, Dataset, Denied, Mix, ops
from batchwire._shared.data.dataset import PythonSource, choices_of, datasets_of
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base import limits
from batchwire_server.base.lru import LRU
from batchwire_server.base.progress import Progress
from batchwire_server.base.source import Source
from batchwire_server.discovery.describing import take_inventory
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.discovery.listing import Listing
from batchwire_server.engine.datasets import identity
from batchwire_server.engine.datasets.catalog import (
    Catalog,
    Grant,
    Resolved,
    refuse_unlisted,
    refuse_unoffered,
    selecting_columns,
)
from batchwire_server.engine.datasets.classes import refuse_renumbering, visible_classes
from batchwire_server.engine.datasets.file_set import FileSet
from batchwire_server.engine.datasets.files import (
    advising_to_prune,
    context_for,
    find_files,
    open_files,
    why_empty,
)
from batchwire_server.engine.datasets.mix_groups import group_alike
from batchwire_server.engine.datasets.open_dataset import OpenDataset, OpenFiles, first_rows_of
from batchwire_server.engine.datasets.snapshot import IterableSnapshot, Snapshot
from batchwire_server.engine.sources.cached import LoadingResources, Verifier
from batchwire_server.engine.sources.composing import source_for
from batchwire_server.engine.sources.contexts import Contexts
from batchwire_server.engine.sources.cropped import cropped
from batchwire_server.engine.sources.memoized import Memoized
from batchwire_server.engine.sources.shared import SharedReader
from batchwire_server.formats import OpenContext, Reader
from batchwire_server.ops import FileScope, Pipeline, redacting
from batchwire_server.selection.fields import stored_column
from batchwire_server.selection.subset_chain import chosen_rows
from batchwire_server.storage import Access


class SnapshotOpener:
    """Opens data in two steps, so that a job's files can be listed once and opened again later.

    The engine has one. It keeps nothing but `memos`, and any thread may call it.
    """

    def __init__(self, catalog: Catalog, loading: LoadingResources, memos: LRU[Any]) -> None:
        self._catalog, self._loading, self._memos = catalog, loading, memos

    def find(
        self, data: Dataset | Mix, grant: Grant, progress: Progress, file_set: FileSet | None
    ) -> list[Listing]:
        """The files of each dataset that has any: as they are now, or those of an earlier `file_set`."""
        wanted = [
            (spec, self._context(spec, access, progress))
            for spec, access, *_ in self._resolve(data, grant)
            if not isinstance(spec.source, PythonSource)
        ]
        if file_set is None:
            return [find_files(spec, context) for spec, context in wanted]
        listings = [find_files(spec, context, file_set.newest_ns) for spec, context in wanted]
        if (kept := file_set.recognise(listings)) is None:
            raise DataError(identity.FILES_CHANGED)
        return kept

    def open(
        self, data: Dataset | Mix, listings: Sequence[Listing], grant: Grant, progress: Progress
    ) -> Snapshot | IterableSnapshot:
        datasets, code, file_set, unused = [], [], FileSet.of(listings), iter(listings)
        resolved = self._resolve(data, grant)
        selectors = Counter(spec.source for spec, *_ in resolved if spec.filter or choices_of(spec))
        for asked, meant in zip(datasets_of(data), resolved, strict=True):
            spec, access, named, filterable, private_ops, _ = meant
            context, source = self._context(spec, access, progress), spec.source
            context = replace(context, narrowed=bool(named and named.context and asked.columns))
            with redacting(private_ops > 0 and isinstance(source, PythonSource)):
                code += self._code_of(spec, progress)
            if not isinstance(source, PythonSource):
                with advising_to_prune(spec, listing := next(unused), context):
                    inventory = take_inventory(spec, listing, context)
                    if named:
                        self._check_narrowing(asked, named, filterable, inventory, progress)
                    if private_ops and all(grant.access.allows(file.uri) for file in inventory.files()):
                        meant = meant._replace(private_ops=0)
                    datasets.append(
                        self._open_files(meant, inventory, context, grant, shared=selectors[spec.source] > 1)
                    )
                    datasets[-1].contents = identity.contents_sample(inventory, context)
                    datasets[-1].offered = named.columns if named and filterable is None else filterable
                    datasets[-1].classes = visible_classes(datasets[-1], filterable)
            elif source.kind == "indexable":
                with redacting(private_ops > 0):
                    indexable = self._catalog.code.indexable(
                        source.obj, context.columns, context.ragged, progress
                    )
                datasets.append(self._bind(meant, chosen_rows(indexable, choices_of(spec)), progress))
            elif isinstance(data, Mix):
                raise InvalidRequest(
                    f"{source.obj!r} is an iterable source, which has no row numbers to mix by."
                )
            else:
                iterable = self._catalog.code.iterable(source.obj, context.columns, context.ragged, progress)
                bind = functools.partial(self._bind, meant)
                return IterableSnapshot(
                    iterable, spec, bind, identity.identify_iterable(spec, code, file_set), private_ops > 0
                )
        if isinstance(data, Dataset) and not datasets[0].source.layout.rows:  # a mix has its own rule
            files = datasets[0].files
            (files.inventory.accepting(context) if files else context).refuse("empty", why_empty(spec, files))
        groups = functools.partial(group_alike, datasets, self._loading)
        return Snapshot(datasets, data if isinstance(data, Mix) else None, code, file_set, groups)

    def _resolve(self, data: Dataset | Mix, grant: Grant) -> list[Resolved]:
        limits.enforce(len(datasets_of(data)), limits.MIX_SOURCES, "Datasets in a mix", "Join some of them.")
        return [self._catalog.resolve(asked, grant) for asked in datasets_of(data)]

    def _context(self, spec: Dataset, access: Access, progress: Progress) -> OpenContext:
        return replace(context_for(spec, self._loading.storage, access, progress), memos=self._memos)

    def _code_of(self, spec: Dataset, progress: Progress) -> list[str]:
        used = [(str(op.f), "map") for op in spec.ops if isinstance(op, ops.Map)]
        if isinstance(spec.source, PythonSource):
            used.insert(0, (spec.source.obj, spec.source.kind))
        return [self._catalog.code.identify(name, kind, progress) for name, kind in used]

    def _open_files(
        self, meant: Resolved, inventory: Inventory, context: OpenContext, grant: Grant, *, shared: bool
    ) -> OpenDataset:
        """`shared` says that other datasets of the mix select from the same files."""
        spec = meant.spec

        def open_reader(context: OpenContext) -> Reader:
            reader = inventory.open(context)
            if shared and (reader.layout.sequential or reader.layout.remote):  # else the page cache shares it
                return SharedReader(reader, self._loading, (context.columns, tuple(inventory.groups)))
            return reader

        files = open_files(spec, inventory, context, open_reader)
        source = source_of(spec, files, self._loading)
        pipeline = self._bind(meant, source, context.progress, inventory).pipeline

        def open_columns(names: tuple[str, ...]) -> Source:
            return source_of(
                spec, open_files(spec, inventory, replace(context, columns=names)), self._loading
            )

        if (
            pipeline.region
            and not spec.context
            and (regions := cropped(files.reader, pipeline.region, open_columns))
        ):
            source = regions
        elif pipeline.keeps:
            source = self._memoized(spec, files, source, pipeline, grant)
        return OpenDataset(spec, source, pipeline, files)

    def _memoized(
        self, spec: Dataset, files: OpenFiles, source: Source, pipeline: Pipeline, grant: Grant
    ) -> Source:
        """A job's ranks, and loaders that are made again, have snapshots of their own but share these
        results."""
        rows = identity.rows_key(spec, files)
        pins = hash(tuple(files.inventory.files()))  # with ctimes, which show a rewrite that kept its mtime
        replaces = None if source.layout.remote else rows
        tables = {
            place: self._loading.cache.op_cache.table_for(
                (rows, pins, grant, spec.accept, repr(spec.ops[: place + 1])), replaces
            )
            for place in pipeline.keeps
        }
        verifier = Verifier(self._loading.storage, files.inventory.files())
        return Memoized(source, tables, pipeline.keeps.get(0), verifier)

    def _bind(
        self, meant: Resolved, source: Source, progress: Progress, inventory: Inventory | None = None
    ) -> OpenDataset:
        spec, named = meant.spec, meant.named
        scope = FileScope(
            self._loading.storage,
            meant.caller if named else meant.access,
            inventory.folders if inventory else set,
            trusted_ops=len(named.ops) if named else 0,
        )
        bind_map = functools.partial(self._catalog.code.bind_map, progress=progress)
        sample = first_rows_of(source, progress)
        pipeline = Pipeline(
            spec.ops,
            source.columns,
            sample,
            bind_map,
            accept=spec.accept,
            private=meant.private_ops,
            scope=scope,
            same_on_all_ranks=not (isinstance(spec.source, PythonSource) and spec.source.kind == "iterable"),
        )
        return OpenDataset(spec, source, pipeline)

    def _check_narrowing(
        self,
        asked: Dataset,
        named: Dataset,
        filterable: frozenset[str] | None,
        inventory: Inventory,
        progress: Progress,
    ) -> None:
        """What a caller adds to a named dataset must not show more than its operator chose to."""
        context = self._context(named, Access(), progress)
        if asked.classes and not named.classes:
            refuse_renumbering(str(asked.source[0]), named, inventory, context)
        probed = {name: stored_column(inventory.open, context, name) for name in selecting_columns(asked)}
        if filterable is None:
            refuse_unoffered(str(asked.source[0]), named, probed.values())
        else:
            for read, stored in probed.items():
                refuse_unlisted(str(asked.source[0]), filterable, read, stored)
        if asked.pack and choices_of(named) and not named.pack and inventory.open(context).layout.flat:
            raise Denied("The server chooses among this dataset's stored rows, so they cannot be packed.")
        if probed and named.ops and filterable is None:
            self._refuse_hidden(probed.values(), named, inventory, progress)

    def _refuse_hidden(
        self, probed: Iterable[str], named: Dataset, inventory: Inventory, progress: Progress
    ) -> None:
        """A filter or pack sees rows before the ops, so it could reveal what the operator's ops take away."""
        files = open_files(named, inventory, self._context(named, Access(), progress))
        source = source_of(named, files, self._loading)
        pipeline = self._bind(
            Resolved(named, Access(), private_ops=len(named.ops)), source, progress, inventory
        ).pipeline
        stored = {column.name for column in source.columns}
        for name in probed:
            if name in stored and pipeline.hides(name):
                raise Denied(
                    f"The server's ops for this dataset hide or change column {name!r}, so a filter, pack, "
                    "Batching or Context cannot read it. Use a column that its batches hold unchanged, or "
                    "ask its operator."
                )


def source_of(spec: Dataset, files: OpenFiles, loading: LoadingResources) -> Source:
    """The dataset's rows before its ops."""
    pinned, key = files.inventory.files(), identity.rows_key(spec, files)
    if not spec.context:
        return source_for(files.reader, pinned, key, loading)
    return Contexts(
        spec.context,
        files.selection,
        lambda reader, wrap: source_for(reader, pinned, (key, reader.columns), loading, wrap),
    )
