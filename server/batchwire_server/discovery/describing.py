"""Reading the headers of listed files, and finding all that is wrong with them."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from itertools import chain

from batchwire import Csv, DataError, Dataset, Error, Raw
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.discovery import checks, manifest
from batchwire_server.discovery.detection import HEAD_BYTES, detectable
from batchwire_server.discovery.foreign_files import identify_by_magic
from batchwire_server.discovery.inventory import WHOLE, Inventory, wrap_manifest_errors
from batchwire_server.discovery.listing import Listing, map_reporting_errors, without_duplicates
from batchwire_server.discovery.pairing import pair
from batchwire_server.formats import Format, HasArguments, Pairs, format_for
from batchwire_server.formats.reader import OpenContext, Report, Shard
from batchwire_server.storage import Entry, File

_HEADERS = "headers, version 1"  # in the disk cache's keys


def take_inventory(dataset: Dataset, listing: Listing, context: OpenContext) -> Inventory:
    if listing.manifest:
        inventory = _verified_manifest(listing, dataset.format, context)
        with wrap_manifest_errors(inventory.manifest):
            checks.check_manifest(inventory, dataset, inventory.accepting(context))
        return inventory
    format, found = listing.format, listing.sources
    if WHOLE not in found:
        if not isinstance(format, Pairs):
            raise DataError(
                f'Parallel arrays must be .npy files, or have format="files", but these are {format.name}. '
                "To choose among the columns of other formats, use `columns`."
            )
        paired = dataclasses.replace(listing, sources=pair(found, context.report))
        found = without_duplicates(paired, dataset, context).sources
    shards = _complete({name: _describe(list(chain(*own)), format, context) for name, own in found.items()})
    if not dataset.format:
        checks.check_headers(format, shards, context)
    inventory = Inventory(format, shards)
    picked = listing.picked
    if picked and (picked.config.features or picked.rows is not None) and shards[WHOLE]:
        whole = len(shards[WHOLE]) == len(picked.shards)
        picked.check(inventory.open(context), context, whole=whole)
    return inventory


def without_incompatible_shards(inventory: Inventory, context: OpenContext, report: Report) -> Inventory:
    """For `inspect`: opens each shard beside the first sound one with rows, and reports those that fail."""
    fitting: dict[str, list[Shard]] = {name: [] for name in inventory.groups}
    model: list[int] = []
    count = len(next(iter(inventory.groups.values())))
    context.progress.begin("comparing schemas", count)
    quiet = dataclasses.replace(context, progress=Progress())
    for number in range(count):
        groups = {name: [shards[n] for n in (*model, number)] for name, shards in inventory.groups.items()}
        try:
            if dataclasses.replace(inventory, groups=groups).open(quiet).layout.rows:
                model = model or [number]
            for name, shards in groups.items():
                fitting[name].append(shards[-1])
        except Error as error:
            report(error)
        context.progress.advance()
    return dataclasses.replace(inventory, groups=fitting)


def _describe(entries: Sequence[Entry], format: Format, context: OpenContext) -> Sequence[Shard | None]:
    if not format.has_headers:  # so threads and the memos would only cost time
        return [format.describe(entry, context) for entry in entries]

    def describe(entry: Entry) -> Shard:
        companions = format.companions(entry, context)
        key = "header", _key_of(format), entry, companions
        if (shard := context.memos.get(key)) is None:
            shard = _describe_cached(entry, companions, format, context)
            context.memos.put(key, shard, len(json.dumps(shard.header)) + limits.KIB)
        return dataclasses.replace(shard, header=shard.header | dict(entry.facts)) if entry.facts else shard

    context.progress.begin("reading headers", len(entries))
    return map_reporting_errors(
        describe, entries, context, remote=any(entry.file.remote for entry in entries)
    )


def _key_of(format: Format) -> str:
    """A cache key, which is equal for formats that describe every file alike."""
    return repr(format) if isinstance(format, HasArguments) else format.name


def _describe_cached(
    entry: Entry, companions: tuple[File, ...], format: Format, context: OpenContext
) -> Shard:
    storage = context.storage
    if not (format.scans and storage.has_disk_cache):
        return _describe_file(entry, format, context)
    key = repr((_HEADERS, _key_of(format), [storage.pin_text(file) for file in (entry.file, *companions)]))
    if data := storage.cache_get(key):
        header, content_hash, has_companions = json.loads(data)
        return Shard(entry, header, content_hash, companions if has_companions else ())
    shard = _describe_file(entry, format, context)
    storage.cache_put(key, json.dumps([shard.header, shard.content_hash, bool(shard.companions)]).encode())
    return shard


def _describe_file(entry: Entry, format: Format, context: OpenContext) -> Shard:
    try:
        return format.describe(entry, context)
    except DataError as error:
        head = context.storage.read_head(entry.file, HEAD_BYTES)
        if what := identify_by_magic(entry, head):
            raise DataError(what) from error
        for other in detectable():
            if other.name not in (format.name, format.detection.variant_of) and other.recognises(head):
                advice = f'It starts as {other.title} files do. If it is one, pass format="{other.name}".'
                raise DataError(f"{error} {advice}") from error
        raise


def _verified_manifest(listing: Listing, option: str | Raw | Csv | None, context: OpenContext) -> Inventory:
    """A manifest's inventory, once its files have been checked."""
    inventory = listing.manifest
    assert inventory and inventory.manifest
    format = format_for(option) if option else inventory.format
    if format.name != inventory.format.name or not _manifest_format(format, inventory):
        raise DataError(
            f"Manifest {inventory.manifest!r} was written for format {inventory.format.name}, not {option}. "
            "Leave `format` out, or index the files again with that format."
        )
    groups: dict[str, list[Shard | None]] = {name: [] for name in inventory.groups}
    find = context.storage.finder(context.access)
    context.progress.begin("checking files", sum(map(len, inventory.groups.values())))
    with wrap_manifest_errors(inventory.manifest):
        for name, shards in inventory.groups.items():
            wanted = set(listing.sources[name][0])
            for shard in (shard for shard in shards if shard.entry in wanted):
                try:
                    groups[name].append(manifest.verified(shard, find, inventory.manifest))
                except DataError as error:
                    context.report(error)
                    groups[name].append(None)
                context.progress.advance()
    return _recheck_touched(dataclasses.replace(inventory, format=format, groups=_complete(groups)), context)


def _manifest_format(format: Format, inventory: Inventory) -> Format | None:
    with wrap_manifest_errors(inventory.manifest):
        return (
            format.for_manifest(list(chain(*inventory.groups.values())))
            if isinstance(format, HasArguments)
            else format
        )


def _recheck_touched(inventory: Inventory, context: OpenContext) -> Inventory:
    """Read again the files whose ctime is after the manifest's, and refuse those that differ.

    Only the ctime shows a rewrite that kept a file's size and mtime, but a chmod changes it too.
    """
    touched = [
        shard
        for shard in chain(*inventory.groups.values())
        if shard.entry.file.ctime_ns > inventory.changed_ns
        or any(file.ctime_ns > inventory.changed_ns for file in shard.companions)
    ]
    if not touched:
        return inventory
    fresh, format = {}, _manifest_format(inventory.format, inventory) or inventory.format
    # Where files have no headers, all that a shard's holds came from the listing.
    entries = [s.entry._replace(facts=() if format.has_headers else tuple(s.header.items())) for s in touched]
    for old, new in zip(touched, _describe(entries, format, context), strict=True):
        if new and new.content_hash == old.content_hash:
            fresh[id(old)] = dataclasses.replace(old, header=old.header | new.header)
        elif new:
            context.report(manifest.changed(old.entry.file, "has changed", str(inventory.manifest)))
    groups = {name: [fresh.get(id(s), s) for s in shards] for name, shards in inventory.groups.items()}
    return dataclasses.replace(inventory, groups=groups, scans={})


def _complete(groups: Mapping[str, Sequence[Shard | None]]) -> dict[str, list[Shard]]:
    """The shards without those that were reported, which are None, and without their partners."""
    gaps = {number for shards in groups.values() for number, shard in enumerate(shards) if shard is None}
    return {
        name: [shard for number, shard in enumerate(shards) if shard and number not in gaps]
        for name, shards in groups.items()
    }
