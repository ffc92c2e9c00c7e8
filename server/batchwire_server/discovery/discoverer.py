"""From a dataset's description to its reader: list, detect, describe, check."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import numpy as np

from batchwire import DataError, Dataset, Error, ops
from batchwire._shared.dataset import ColumnSources
from batchwire_server.base import limits
from batchwire_server.base.lru import LRU
from batchwire_server.base.progress import Progress
from batchwire_server.discovery import manifest
from batchwire_server.discovery import warnings as suspicions
from batchwire_server.discovery.detection import MANIFEST, Detector, by_content
from batchwire_server.discovery.inventory import WHOLE, Inventory, digest, module_of
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import Access, Entry, File, Storage

T = TypeVar("T")
Report = Callable[[Error], None]
"""Told of a problem with one file. If it returns, the work goes on without that file."""

_CACHE_BYTES = 64 * limits.MIB


@dataclass(frozen=True)
class Opened:
    reader: Reader
    fingerprint: str
    """Of the data. It is the same for a copy elsewhere, and whatever `columns`, `filter` and `pack` are."""
    digest: str
    """Of the files' pinned versions."""
    files: Sequence[File]
    """Companions included."""


@dataclass(frozen=True)
class Listing:
    """The files that a dataset's sources name, before any header is read."""

    format: str
    sources: dict[str, list[list[Entry]]]
    """By column of parallel arrays (else under `WHOLE`), and then by source."""
    warnings: Sequence[str] = ()
    manifest: Inventory | None = None
    """If the source is a manifest, what it says. Its files are not yet checked."""

    def places(self) -> Iterator[tuple[str, Entry]]:
        """Each entry, with a label for the source that gave it."""
        for column, sources in self.sources.items():
            for number, entries in enumerate(sources):
                label = f"{column}/{number}"
                yield from ((label, entry) for entry in entries)

    def only(self, kept: Iterator[bool]) -> "Listing":
        """Takes one flag from `kept` for each of `places`."""
        sources = {
            column: [[entry for entry in entries if next(kept)] for entries in sources]
            for column, sources in self.sources.items()
        }
        return dataclasses.replace(self, sources=sources)


class Discoverer:
    """Threads may share one. It remembers the headers of files that have not changed."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._described: LRU[Shard] = LRU(_CACHE_BYTES)

    def open(
        self,
        dataset: Dataset,
        access: Access,
        progress: Progress,
        ragged: frozenset[str] | None = frozenset(),
        listing: Listing | None = None,
    ) -> Opened:
        context = self._context(dataset, access, progress, ragged)
        return self._open(dataset, context, self._inventory(dataset, context, _raise, listing))

    def find(self, dataset: Dataset, access: Access, progress: Progress, until_ns: int | None) -> Listing:
        """With `until_ns`, folders and globs pass over whatever was written later, shard or not."""
        context = self._context(dataset, access, progress, None)
        return self._list(dataset, context, _raise if until_ns is None else lambda error: None, until_ns)

    def salvage(
        self, dataset: Dataset, access: Access, progress: Progress, ragged: frozenset[str] | None
    ) -> Opened:
        """Without the shards that `problems` blames. For `inspect` alone: a loader never skips one."""
        context = self._context(dataset, access, progress, ragged)
        inventory = self._inventory(dataset, context, lambda error: None)
        bad = _mismatches(inventory, context)
        groups = {
            name: [shard for number, shard in enumerate(shards) if number not in bad]
            for name, shards in inventory.groups.items()
        }
        if not all(groups.values()):
            raise DataError("No shard can be opened.")
        return self._open(dataset, context, dataclasses.replace(inventory, groups=groups))

    def _open(self, dataset: Dataset, context: OpenContext, inventory: Inventory) -> Opened:
        made: list[Reader] = []

        def make(context: OpenContext) -> Reader:
            with manifest.distrusting(inventory.manifest):
                made.append(inventory.reader(context))
            if not np.array_equal(made[-1].layout.section_rows, made[0].layout.section_rows):  # in an npz
                raise DataError(
                    f"In {made[0].shards[0].entry.path!r} or its neighbours, the columns {context.columns} "
                    "of the filter differ in length from those selected. Filter on columns of equal length."
                )
            return made[-1]

        if dataset.filter or dataset.pack:
            select = module_of("selection").select
            reader = select(make, context, dataset.filter, dataset.pack, tuple(inventory.groups))
        else:
            reader = make(context)
        rows, columns = made[0].layout.rows, len(reader.columns)
        limits.enforce(rows, limits.DATASET_ROWS, "Rows in the dataset", "Use fewer shards.")
        limits.enforce(columns, limits.COLUMNS, "Columns in the dataset", "Select fewer `columns`.")
        files = inventory.files()
        return Opened(reader, inventory.fingerprint(made[0]), digest(files), files)

    def manifest(self, dataset: Dataset, access: Access, progress: Progress) -> bytes:
        """What `batchwire index` writes. It lists files only, so it holds for any columns, filter or pack."""
        context = self._context(dataset, access, progress, None)
        inventory = self._inventory(dataset, context, _raise)
        if inventory.format != "npz" or dataset.columns:  # which members agree depends on those chosen later
            with manifest.distrusting(inventory.manifest):
                inventory.reader(context)
        return manifest.write(inventory)

    def problems(
        self,
        dataset: Dataset,
        access: Access,
        progress: Progress,
        ragged: frozenset[str] | None = frozenset(),
    ) -> list[Error]:
        """What is wrong with each shard, and with the shards together. Empty if the dataset opens."""
        found: list[Error] = []
        context = self._context(dataset, access, progress, ragged)
        try:
            inventory = self._inventory(dataset, context, found.append)
            if inventory.format == "npy-files":
                found += module_of(inventory.format).problems(inventory.groups, context)
            else:
                found += _mismatches(inventory, context).values()
            if not found:
                self.open(dataset, access, progress, ragged)
        except Error as error:
            found.append(error)
        return list({str(error): error for error in found}.values())

    def _context(
        self, dataset: Dataset, access: Access, progress: Progress, ragged: frozenset[str] | None
    ) -> OpenContext:
        columns = None if dataset.columns is None else tuple(dataset.columns)
        first = dataset.ops[0] if dataset.ops else None
        cropped = first.columns if isinstance(first, ops.Crop) and first.out_of_bounds != "trim" else ()
        return OpenContext(self._storage, access, progress, columns, ragged, frozenset(cropped))

    def _list(
        self, dataset: Dataset, context: OpenContext, report: Report, until_ns: int | None = None
    ) -> Listing:
        parallel = isinstance(dataset.source, ColumnSources)
        sources = dict(dataset.source.columns) if parallel else {WHOLE: dataset.source}
        detector = Detector(dataset.format, context, report)
        found: dict[str, list[list[Entry]]] = {}
        total = 0
        for name, paths in sources.items():
            found[name] = []
            for path, entries in zip(paths, self._find(paths, context, report), strict=True):
                alone = not parallel and len(paths) == len(entries) == 1 and entries[0].explicit
                if alone and by_content(entries[0], context) == MANIFEST:
                    written = manifest.read(entries[0], context)
                    listed = {c: [[shard.entry for shard in shards]] for c, shards in written.groups.items()}
                    return Listing(written.format, listed, manifest=written)
                if until_ns is not None:
                    entries = [e for e in entries if e.explicit or e.file.modified_ns <= until_ns]
                found[name].append(detector.shards(path, entries) if entries else [])
                total += len(found[name][-1])
                limits.enforce(total, limits.SHARDS, "Shards in the dataset", "Use fewer, larger shards.")
        # There is no format only if every file was reported.
        return Listing(detector.format or "npy", found, detector.warnings)

    def _inventory(
        self, dataset: Dataset, context: OpenContext, report: Report, listing: Listing | None = None
    ) -> Inventory:
        listing = listing or self._list(dataset, context, report)
        if listing.manifest:
            return self._from_manifest(listing, dataset.format, context, report)
        format, found = listing.format, listing.sources
        if WHOLE in found:
            groups = {WHOLE: [entry for entries in found[WHOLE] for entry in entries]}
        elif format in module_of("parallel").FORMATS:
            groups = module_of("parallel").pair(found, report)
        else:
            raise DataError(
                f"Parallel arrays must be .npy files, but these are {format}. "
                "To choose among the columns of other formats, use `columns`."
            )
        shards = _complete(
            {name: self._describe(group, format, context, report) for name, group in groups.items()}
        )
        warnings = [*listing.warnings, *suspicions.found_twice(chain.from_iterable(found.values()))]
        if format == "npy" and not dataset.format:
            warnings += suspicions.samples_as_shards(shards)
        elif format == "parquet" and groups[WHOLE]:
            warnings += suspicions.managed_table(groups[WHOLE][0], context)
        return Inventory(format, shards, warnings)

    def _find(self, paths: Sequence[str], context: OpenContext, report: Report) -> list[list[Entry]]:
        storage, access, progress = self._storage, context.access, context.progress
        if len(paths) == 1:
            return [storage.find(paths[0], access, progress)]
        progress.begin("listing files", len(paths))
        remote = any(path.startswith("s3://") for path in paths)
        found = _each(
            lambda path: storage.find(path, access, progress), paths, context, report, remote=remote
        )
        return [entries or [] for entries in found]

    def _describe(
        self, entries: Sequence[Entry], format: str, context: OpenContext, report: Report
    ) -> Sequence[Shard | None]:
        module = module_of(format)
        if format == "npy-files":  # nothing is read, so threads and the cache would only cost time
            return [module.describe(entry, format, context) for entry in entries]

        def describe(entry: Entry) -> Shard:
            companions = module.companions(entry, context) if hasattr(module, "companions") else ()
            key = (format, entry, companions)
            if (shard := self._described.get(key)) is None:
                shard = module.describe(entry, format, context)
                self._described.put(key, shard, len(json.dumps(shard.header)) + limits.KIB)
            return shard

        context.progress.begin("reading headers", len(entries))
        return _each(describe, entries, context, report, remote=any(entry.file.remote for entry in entries))

    def _from_manifest(
        self, listing: Listing, format: str | None, context: OpenContext, report: Report
    ) -> Inventory:
        inventory = listing.manifest
        assert inventory and inventory.manifest
        if format and format != inventory.format:
            raise DataError(
                f"Manifest {inventory.manifest!r} was written for format {inventory.format}, not {format}. "
                "Leave `format` out, or index the files again with that format."
            )
        groups: dict[str, list[Shard | None]] = {name: [] for name in inventory.groups}
        gate = manifest.Gate(inventory.manifest, context)
        context.progress.begin("checking files", sum(map(len, inventory.groups.values())))
        with manifest.distrusting(inventory.manifest):
            for name, shards in inventory.groups.items():
                wanted = set(listing.sources[name][0])
                for shard in (shard for shard in shards if shard.entry in wanted):
                    try:
                        groups[name].append(gate.admit(shard))
                    except DataError as error:
                        report(error)
                        groups[name].append(None)
                    context.progress.advance()
        return dataclasses.replace(inventory, groups=_complete(groups))


def _raise(error: Error) -> None:
    raise error


def _each(
    work: Callable[..., T], items: Sequence[object], context: OpenContext, report: Report, *, remote: bool
) -> list[T | None]:
    """`work` in parallel, with None for each item that was reported."""

    def attempt(item: object) -> T | Error:
        try:
            return work(item)
        except Error as error:
            if report is _raise:  # at once, not after thousands of other reads
                raise
            return error

    results = context.storage.each(attempt, items, context.progress, remote=remote)
    for result in results:
        if isinstance(result, Error):
            report(result)
    return [None if isinstance(result, Error) else result for result in results]


def _complete(groups: Mapping[str, Sequence[Shard | None]]) -> dict[str, list[Shard]]:
    """Without the shards that were reported, nor their partners."""
    gaps = {number for shards in groups.values() for number, shard in enumerate(shards) if shard is None}
    return {
        name: [shard for number, shard in enumerate(shards) if shard and number not in gaps]
        for name, shards in groups.items()
    }


def _mismatches(inventory: Inventory, context: OpenContext) -> dict[int, Error]:
    """Open each shard beside the first that is sound and has rows. Failures are by the shard's number."""
    found: dict[int, Error] = {}
    good: list[int] = []
    count = len(next(iter(inventory.groups.values())))
    context.progress.begin("comparing schemas", count)
    quiet = dataclasses.replace(context, progress=Progress())
    for number in range(count):
        groups = {name: [shards[n] for n in (*good, number)] for name, shards in inventory.groups.items()}
        try:
            with manifest.distrusting(inventory.manifest):
                if Inventory(inventory.format, groups).reader(quiet).layout.rows:
                    good = good or [number]
        except Error as error:
            found[number] = error
        context.progress.advance()
    return found
