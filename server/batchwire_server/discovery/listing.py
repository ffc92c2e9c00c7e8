"""Finding the files of a dataset's sources."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from batchwire import Dataset, Error
from batchwire._shared.dataset import ColumnSources
from batchwire_server.base import limits
from batchwire_server.discovery import manifest
from batchwire_server.discovery.detection import MANIFEST, Detector, by_content
from batchwire_server.discovery.inventory import WHOLE, Inventory
from batchwire_server.formats import FORMATS, Format
from batchwire_server.formats.reader import OpenContext
from batchwire_server.storage import Entry, is_remote

T = TypeVar("T")
Report = Callable[[Error], None]
"""Told of a problem with one file. If it returns, the work goes on without that file."""


def stop(error: Error) -> None:
    """The `Report` of a loader, which never skips a file."""
    raise error


@dataclass(frozen=True)
class Listing:
    """The files that a dataset's sources name, before any header is read."""

    format: Format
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


def list_files(
    dataset: Dataset, context: OpenContext, report: Report = stop, until_ns: int | None = None
) -> Listing:
    """With `until_ns`, folders and globs pass over whatever was written later, shard or not."""
    parallel = isinstance(dataset.source, ColumnSources)
    sources = dict(dataset.source.columns) if parallel else {WHOLE: dataset.source}
    detector = Detector(dataset.format, context, report)
    found: dict[str, list[list[Entry]]] = {}
    total = 0
    for name, paths in sources.items():
        found[name] = []
        for path, entries in zip(paths, _find(paths, context, report), strict=True):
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
    return Listing(FORMATS[detector.format or next(iter(FORMATS))], found, detector.warnings)


def _find(paths: Sequence[str], context: OpenContext, report: Report) -> list[list[Entry]]:
    storage, access, progress = context.storage, context.access, context.progress
    if len(paths) == 1:
        return [storage.find(paths[0], access, progress)]
    progress.begin("listing files", len(paths))
    remote = any(map(is_remote, paths))
    found = each_reporting(
        lambda path: storage.find(path, access, progress), paths, context, report, remote=remote
    )
    return [entries or [] for entries in found]


def each_reporting(
    work: Callable[..., T], items: Sequence[object], context: OpenContext, report: Report, *, remote: bool
) -> list[T | None]:
    """`work` in parallel, with None for each item that was reported."""

    def attempt(item: object) -> T | Error:
        try:
            return work(item)
        except Error as error:
            if report is stop:  # at once, not after thousands of other reads
                raise
            return error

    results = context.storage.each(attempt, items, context.progress, remote=remote)
    for result in results:
        if isinstance(result, Error):
            report(result)
    return [None if isinstance(result, Error) else result for result in results]
