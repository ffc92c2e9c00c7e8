"""Finding the files of a dataset's sources."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from batchwire import Dataset, Error, NotFound
from batchwire._shared.data.dataset import ColumnSources
from batchwire_server.base import limits
from batchwire_server.discovery import manifest, suspicions
from batchwire_server.discovery.detection import Detector, head_of
from batchwire_server.discovery.inventory import WHOLE, Inventory
from batchwire_server.formats import FORMATS, Format, SourceFiles
from batchwire_server.formats.reader import OpenContext
from batchwire_server.storage import Entry, is_remote

_MOST_WARNINGS = 8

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
    changed_ns: int = 0
    """As in `SourceFiles`."""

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
    filtered = {column for clause in dataset.filter or () for column, _, _ in clause}
    warnings: list[str] = []
    total = changed_ns = 0
    for name, paths in sources.items():
        found[name] = []
        listings = _find(paths, context, report)
        named = {entry.path for files in listings for entry in files.entries[:1] if entry.explicit}
        for path, files in zip(paths, listings, strict=True):
            entries = files.entries
            alone = not parallel and len(paths) == len(entries) == 1 and entries[0].explicit
            if alone and manifest.is_manifest(head_of(entries[0], context)):
                written = manifest.read(entries[0], context)
                listed = {c: [[shard.entry for shard in shards]] for c, shards in written.groups.items()}
                return Listing(written.format, listed, manifest=written)
            if until_ns is not None:
                files.entries = [e for e in entries if e.explicit or e.file.modified_ns <= until_ns]
                files.until_ns = until_ns
            shards = detector.shards(path, files) if files.entries else []
            if shards and entries[0].explicit and entries[0].path != shards[0].path in named:
                shards = []  # an index, whose shard is listed too
            found[name].append(shards)
            if detector.format:
                warnings += *files.warnings, *suspicions.of_names(detector.format, shards, files, filtered)
            total, changed_ns = total + len(shards), max(changed_ns, files.changed_ns)
            limits.enforce(total, limits.SHARDS, "Shards in the dataset", "Use fewer, larger shards.")
    format = detector.format or next(iter(FORMATS.values()))  # there is none only if every file was reported
    return Listing(format, found, list(dict.fromkeys(warnings))[:_MOST_WARNINGS], changed_ns=changed_ns)


def _find(paths: Sequence[str], context: OpenContext, report: Report) -> list[SourceFiles]:
    def find(path: str) -> SourceFiles:
        hidden: set[str] = set()
        try:
            return SourceFiles(context.storage.find(path, context.access, context.progress, hidden), hidden)
        except NotFound as error:
            with suppress(Error):  # some libraries name a shard and its index by what the two share
                if context.storage.stat(f"{path}.idx", context.access):
                    error = NotFound(f"{error} To read the shard beside {path}.idx, give its extension too.")
            raise error from None

    if len(paths) == 1:
        return [find(paths[0])]
    context.progress.begin("listing files", len(paths))
    found = each_reporting(find, paths, context, report, remote=any(map(is_remote, paths)))
    return [files or SourceFiles([]) for files in found]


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
