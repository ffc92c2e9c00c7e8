"""From a request's description to a snapshot."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from batchwire import DataError, Dataset, Mix, ops
from batchwire._shared.columns import Column, Rows
from batchwire._shared.dataset import PythonSource, datasets_of
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import RowContext
from batchwire_server.base.source import RowSource
from batchwire_server.discovery.discoverer import Discoverer, Listing, Opened
from batchwire_server.engine.cache.cropped_source import CroppedSource, saves_reading
from batchwire_server.engine.cache.file_source import FileSource, Loading
from batchwire_server.engine.datasets.catalog import Catalog, Grant
from batchwire_server.engine.datasets.census import Census
from batchwire_server.engine.datasets.identity import FILES_CHANGED, Identity, definition, short_hash
from batchwire_server.engine.datasets.open_dataset import OpenDataset, first_rows_of
from batchwire_server.engine.datasets.snapshot import IterableSnapshot, Member, Snapshot
from batchwire_server.ops import Pipeline, ragged_columns
from batchwire_server.ops.stage import Stage, marked
from batchwire_server.storage import Access


class SnapshotOpener:
    def __init__(self, catalog: Catalog, loading: Loading) -> None:
        self._catalog, self._loading, self.formats = catalog, loading, Discoverer(loading.storage)

    def find(
        self, data: Dataset | Mix, grant: Grant, progress: Progress, census: Census | None
    ) -> list[Listing]:
        """The files of each dataset that has any: as they are now, or those of an earlier `census`."""
        until_ns = census.newest_ns if census else None
        listings = [
            self.formats.find(dataset, access, progress, until_ns)
            for dataset, access in self._resolve(data, grant)
            if not isinstance(dataset.source, PythonSource)
        ]
        if (kept := census.recognise(listings) if census else listings) is None:
            raise DataError(FILES_CHANGED)
        return kept

    def open(
        self, data: Dataset | Mix, listings: Sequence[Listing], grant: Grant, progress: Progress
    ) -> Snapshot | IterableSnapshot:
        members, census, unused = [], Census.of(listings), iter(listings)
        for dataset, access in self._resolve(data, grant):
            limits.enforce(len(dataset.ops), limits.OPS, "Ops on one dataset", "Use Map, or Stack first.")
            source, ragged = dataset.source, ragged_columns(dataset.ops)
            columns = tuple(dataset.columns) if dataset.columns else None
            if not isinstance(source, PythonSource):
                members.append(self._files(dataset, next(unused), access, progress))
            elif source.kind == "indexable":
                indexable = self._catalog.code.indexable(source.obj, columns, ragged, progress)
                table, length = (
                    self._table(dataset, indexable, progress),
                    short_hash(["indexable", indexable.layout.rows]),
                )
                members.append(
                    Member(dataset, table, length, length, self._definition(dataset, table.columns, progress))
                )
            elif isinstance(data, Mix):
                raise ValueError(f"{source.obj!r} is an iterable source, which has no row numbers to mix by.")
            else:
                stream = self._catalog.code.iterable(source.obj, columns, ragged, progress)
                identity = Identity("", self._definition(dataset, (), progress), census)
                return IterableSnapshot(stream, dataset, functools.partial(self._table, dataset), identity)
        return Snapshot(members, census, data if isinstance(data, Mix) else None)

    def _resolve(self, data: Dataset | Mix, grant: Grant) -> list[tuple[Dataset, Access]]:
        limits.enforce(len(datasets_of(data)), limits.MIX_SOURCES, "Datasets in a mix", "Join some of them.")
        return [self._catalog.resolve(asked, grant) for asked in datasets_of(data)]

    def _definition(self, dataset: Dataset, columns: Sequence[Column], progress: Progress) -> str:
        used = [(str(op.f), "map") for op in dataset.ops if isinstance(op, ops.Map)]
        if isinstance(dataset.source, PythonSource):
            used.append((dataset.source.obj, dataset.source.kind))
        return definition(dataset, columns, [self._catalog.code.identify(*each, progress) for each in used])

    def _files(self, dataset: Dataset, listing: Listing, access: Access, progress: Progress) -> Member:
        ragged = ragged_columns(dataset.ops)
        opened = self.formats.open(dataset, access, progress, ragged, listing)
        source = self._source(dataset, opened)
        table = self._table(dataset, source, progress, opened.reader.format)
        if (region := table.pipeline.region) and saves_reading(source, region):
            rest = None
            if others := [column.name for column in source.columns if column.name not in region.columns]:
                narrowed = replace(dataset, columns=others)
                rest = self._source(dataset, self.formats.open(narrowed, access, progress, ragged, listing))
            table = OpenDataset(
                CroppedSource(source, region, rest), table.pipeline, fill=table.fill, cropped=True
            )
        reader, defined = opened.reader, self._definition(dataset, table.columns, progress)
        return Member(
            dataset, table, opened.fingerprint, opened.digest, defined, len(reader.shards), reader.warnings
        )

    def _source(self, dataset: Dataset, opened: Opened) -> FileSource:
        """Requests that come to the same rows of the same files share blocks, however they spelt them."""
        reader = opened.reader
        paths = "\0".join(
            [f"{file.uri} {file.inode}" for file in opened.files]
            + [shard.entry.path for shard in reader.shards]
        )
        rest = repr((opened.fingerprint, opened.digest, reader.columns, dataset.filter, dataset.pack))
        key = hashlib.sha256((paths + rest).encode(errors="surrogatepass")).digest()
        return FileSource(reader, opened.files, key, self._loading)

    def _table(
        self, dataset: Dataset, source: RowSource, progress: Progress, format: str | None = None
    ) -> OpenDataset:
        maps = (place for place, op in enumerate(dataset.ops) if isinstance(op, ops.Map))

        def bind_map(
            op: ops.Map, columns: tuple[Column, ...], sample: Callable[[], Iterator[tuple[Rows, RowContext]]]
        ) -> Stage:
            ragged = ragged_columns(dataset.ops[next(maps) + 1 :])
            return self._catalog.code.bind_map(op, columns, sample, progress, ragged=ragged)

        pipeline = Pipeline(
            dataset.ops, marked(source.columns, format), first_rows_of(source, progress), bind_map
        )
        return OpenDataset(source, pipeline, fill=dataset.on_error == "fill")
