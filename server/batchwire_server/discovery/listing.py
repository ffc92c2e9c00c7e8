"""Finding the files of a dataset's sources."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from batchwire import Dataset, Denied, Error, NotFound
from batchwire._shared.data.dataset import ColumnSources
from batchwire._shared.data.rules import Rules
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.discovery import checks, manifest, metadata
from batchwire_server.discovery.detection import HEAD_BYTES, Detector
from batchwire_server.discovery.duplicates import first_occurrences
from batchwire_server.discovery.hub.picking import Picked, pick
from batchwire_server.discovery.inventory import WHOLE, Inventory
from batchwire_server.formats import FORMATS, Format, SourceFiles
from batchwire_server.formats.reader import OpenContext, stop
from batchwire_server.storage import Entry, is_remote, without_secrets

T = TypeVar("T")


@dataclass(frozen=True)
class Listing:
    """The files that a dataset's sources name, before any header is read."""

    format: Format
    sources: dict[str, list[list[Entry]]]
    """By column of parallel arrays (else under `WHOLE`), and then by source."""
    manifest: Inventory | None = None
    """If the source is a manifest, what it says. Its files are not yet checked."""
    changed_ns: int = 0
    """The latest `SourceFiles.changed_ns` of its sources."""
    with_duplicates: "Listing | None" = None
    """The listing before duplicates were left out, if any were."""
    picked: Picked | None = None
    """If the files are a split of a repository, what its card says of them."""
    paths: dict[str, list[str]] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    """What each of `sources` was found by, once braces were expanded."""

    def places(self) -> Iterator[tuple[str, Entry]]:
        """Each entry, with a label for the source that gave it."""
        for column, sources in self.sources.items():
            for number, entries in enumerate(sources):
                label = f"{column}/{number}"
                yield from ((label, entry) for entry in entries)

    def only(self, kept: Iterator[bool]) -> "Listing":
        """The listing with only some entries. It takes one flag from `kept` for each item of `places`."""
        sources = {
            column: [[entry for entry in entries if next(kept)] for entries in sources]
            for column, sources in self.sources.items()
        }
        return dataclasses.replace(self, sources=sources)


def list_files(dataset: Dataset, context: OpenContext, until_ns: int | None = None) -> Listing:
    """With `until_ns`, it looks for the files of a running job, which were checked when that job began.

    Folders and globs then pass over whatever was written later, shard or not.
    """
    if dataset.subset or dataset.split_name:
        picked = pick(dataset, context, until_ns)
        return Listing(picked.format, {WHOLE: [picked.shards]}, changed_ns=picked.changed_ns, picked=picked)
    parallel = isinstance(dataset.source, ColumnSources)
    detector = Detector(dataset.format, context)
    found: dict[str, list[checks.ListedSource]] = {}
    total = 0
    resolved = {
        n: context.storage.resolve(own, context.access, context.progress)
        for n, own in _paths_of(dataset).items()
    }
    for name, paths in resolved.items():
        found[name] = []
        listings = _find(paths, context)
        named = {entry.path for files in listings for entry in files.entries[:1] if entry.explicit}
        for path, files in zip(paths, listings, strict=True):
            entries = files.entries
            alone = not parallel and len(paths) == len(entries) == 1 and entries[0].explicit
            if alone and manifest.is_manifest(context.storage.read_head(entries[0].file, HEAD_BYTES)):
                written = manifest.read(entries[0], context)
                listed = {c: [[shard.entry for shard in shards]] for c, shards in written.groups.items()}
                return Listing(written.format, listed, manifest=written)
            if until_ns is not None:
                files.entries = [e for e in entries if e.explicit or e.file.modified_ns <= until_ns]
                files.until_ns = until_ns
            tables = [] if parallel else metadata.set_aside(files, dataset.format, context)
            shards, others = detector.sort(without_secrets(path), files) if files.entries else ([], {})
            if tables and shards and detector.format is FORMATS["files"]:
                shards = metadata.joined(shards, tables, files, context)
            if shards and entries[0].explicit and entries[0].path != shards[0].path in named:
                shards = []  # an index, whose shard is listed too
            found[name].append(checks.ListedSource(files, shards, others))
            total += len(shards)
            limits.enforce(total, limits.SHARDS, "Shards in the dataset", "Use fewer, larger shards.")
    format = detector.format or next(iter(FORMATS.values()))  # there is none only if every file was reported
    for sources in found.values() if until_ns is None else ():
        checks.check_sources(format, sources, dataset, context)
    every = [source.found for sources in found.values() for source in sources]
    listing = Listing(
        format,
        {name: [source.shards for source in sources] for name, sources in found.items()},
        changed_ns=max(files.changed_ns for files in every),
        paths=resolved,
    )
    return listing if parallel else without_duplicates(listing, dataset, context)


def without_duplicates(listing: Listing, dataset: Dataset, context: OpenContext) -> Listing:
    """Leave out files that are reached a second time. Parallel arrays must have been paired first."""
    if context.rules is Rules.V1:
        return listing
    paths = list(zip(*listing.paths.values(), strict=True))
    sources = list(zip(*listing.sources.values(), strict=True))
    kept = first_occurrences(paths, sources, listing.format, context.storage)
    if all(kept):
        return listing
    return dataclasses.replace(listing.only(iter(kept * len(listing.sources))), with_duplicates=listing)


def _paths_of(dataset: Dataset) -> dict[str, Sequence[str]]:
    source = dataset.source
    return dict(source.columns) if isinstance(source, ColumnSources) else {WHOLE: source}


def _find(paths: Sequence[str], context: OpenContext) -> list[SourceFiles]:
    storage, access = context.storage, context.access

    @functools.cache
    def nearby(path: str) -> list[Entry]:
        with suppress(Denied, NotFound):
            return storage.find(path, access, Progress())
        return []

    def find(path: str) -> SourceFiles:
        hidden: set[str] = set()
        try:
            files = SourceFiles(storage.find(path, access, context.progress, hidden), hidden, nearby=nearby)
        except NotFound as error:
            with suppress(Error):  # some libraries name a shard and its index by what the two share
                if path == without_secrets(path) and storage.stat(f"{path}.idx", access):
                    error = NotFound(f"{error} To read the shard beside {path}.idx, give its extension too.")
            raise error from None
        if not files.entries[0].explicit:
            files.glob = _parts(access.absolute(path))[len(_parts(files.root)) :]
            if context.rules is Rules.V1:  # which hid partitions such as _year=2020, unless they were spelled
                spelled = f"/{'/'.join(files.glob)}".count("/_")
                files.entries = [
                    e for e in files.entries if f"/{e.name}".count("/_") <= spelled
                ] or files.entries
        return files

    if len(paths) == 1:
        return [find(paths[0])]
    context.progress.begin("listing files", len(paths))
    found = map_reporting_errors(find, paths, context, remote=any(map(is_remote, paths)))
    return [files or SourceFiles([]) for files in found]


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def map_reporting_errors(
    work: Callable[..., T], items: Sequence[object], context: OpenContext, *, remote: bool
) -> list[T | None]:
    """Run `work` on the items in parallel. An item that fails is reported, and gives None."""

    def attempt(item: object) -> T | Error:
        try:
            return work(item)
        except Error as error:
            if context.report is stop:  # at once, not after thousands of other reads
                raise
            return error

    results = context.storage.parallel_map(attempt, items, context.progress, remote=remote)
    for result in results:
        if isinstance(result, Error):
            context.report(result)
    return [None if isinstance(result, Error) else result for result in results]
