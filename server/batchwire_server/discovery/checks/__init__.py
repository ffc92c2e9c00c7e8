"""Refuses a folder that can be read, but would give other rows than its owner means.

| module | finds | `accept` |
| `tables` | a Hudi, Iceberg or Delta table whose log is not followed | dead_rows |
| `splits`, `hub` | several splits or configs side by side | several_splits |
| `skipped` | data that is not among the shards | skipped_files |
| `copies` | shards that may repeat others | stray_shards |
| `numbering` | a gap or a late start in the shards' numbers, or two sets of them | missing_shards |
| `megatron` | tokens of several keys, such as text and labels | none: a glob picks one |

Each yields sentences that say where, what and the cure, and changes nothing. Files that are named one by one
are taken as meant. `formats.sidecars` lists the files that are never taken for data.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from batchwire import DataError, Dataset
from batchwire._shared.data.rules import Rules
from batchwire_server.discovery.checks import copies, hub, megatron, numbering, skipped, splits, tables
from batchwire_server.discovery.checks.source import Source
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.formats import Format, MayBeSamples, OpenContext, ShardsByColumn, SourceFiles

__all__ = ["Source", "check_headers", "check_manifest", "check_sources"]

_MOST_OF_A_KIND = 20


def check_sources(format: Format, sources: Sequence[Source], dataset: Dataset, context: OpenContext) -> None:
    """The sources of one dataset, or of one column of parallel arrays."""
    folders = [source for source in sources if source.needs_checking]
    _refuse("dead_rows", tables.unfollowed_logs(format, folders, context), context)
    _refuse("several_splits", _several_splits(format, folders, dataset, context), context)
    _refuse("skipped_files", skipped.skipped_data(format, sources, context, not dataset.format), context)
    _refuse("stray_shards", hub.undeclared_shards(folders, context), context)
    _check_names(format, sources, context)


def check_manifest(inventory: Inventory, dataset: Dataset, context: OpenContext) -> None:
    """What the names in a manifest show, unless `batchwire index` has judged it. No file is read."""
    format = inventory.format
    for shards in inventory.groups.values():
        by_root: dict[str, Source] = {}
        for shard in shards:
            # What a table's log lists is known by its facts, which a manifest keeps in the header.
            entry = shard.entry._replace(facts=(("table", ""),)) if "table" in shard.header else shard.entry
            if entry.root not in by_root:
                by_root[entry.root] = Source(SourceFiles([entry]), [], in_manifest=True)
            by_root[entry.root].shards.append(entry)
        sources = list(by_root.values())
        # A filter may have chosen among partitions such as split=train, and a manifest holds no filter.
        suspects = [s for s in sources if not inventory.checked or "=" in s.shards[0].name]
        _refuse("several_splits", splits.named_splits(format, suspects, dataset), context)
        if not inventory.checked:
            _refuse("dead_rows", tables.rewritten_files(sources), context)
            _refuse("stray_shards", copies.reached_twice(inventory, shards), context)
            _check_names(format, sources, context)
    if not (inventory.checked or dataset.format):
        check_headers(format, inventory.groups, context)


def check_headers(format: Format, shards: ShardsByColumn, context: OpenContext) -> None:
    """For a format that was detected, and not given."""
    if context.rules is Rules.V1 or not isinstance(format, MayBeSamples):
        return
    if all(own and format.like_samples(own) for own in shards.values()):
        context.report(
            DataError(
                f"Files such as {next(iter(shards.values()))[0].entry.path!r} look like one sample each. "
                f'Pass format="{format.name}-files" if each is one row, or format="{format.name}" if they '
                "are shards whose first axis is their rows."
            )
        )


def _several_splits(
    format: Format, sources: Sequence[Source], dataset: Dataset, context: OpenContext
) -> Iterator[str]:
    """One for each source. What a dataset declares says more than its names do."""
    for source in sources:
        found = itertools.chain(
            hub.declared_splits(source, context), splits.named_splits(format, [source], dataset)
        )
        yield from itertools.islice(found, 1)


def _check_names(format: Format, sources: Sequence[Source], context: OpenContext) -> None:
    unlogged = [source for source in sources if source.needs_checking and not source.logged]
    if format.name == "megatron":
        if context.rules is not Rules.V1 and (problem := megatron.several_keys(sources)):
            context.report(DataError(problem))
        _refuse("stray_shards", megatron.merged_partitions(unlogged), context)
    _refuse("stray_shards", copies.stray_copies(format, unlogged), context)
    if format.has_headers:
        _refuse("missing_shards", numbering.missing_shards(unlogged), context)


def _refuse(name: str, problems: Iterable[str], context: OpenContext) -> None:
    """`problems` is lazy, so that what has been accepted is not even looked for."""
    if name not in context.accept:
        for problem in itertools.islice(problems, _MOST_OF_A_KIND):
            context.refuse(name, problem)
