"""Refuses a folder that can be read, but would give other rows than its owner means.

| module | finds | `accept` |
| `tables` | a Hudi, Iceberg or Delta table whose log is not followed | dead_rows |
| `splits`, `hub` | several splits or configs side by side | several_splits |
| `hub` | settings of a card that would not be followed | card_settings |
| `skipped` | data that is not among the shards | skipped_files |
| `copies` | shards that may repeat others | stray_shards |
| `numbering` | a gap or a late start in the shards' numbers, or two sets of them | missing_shards |
| `megatron` | tokens of several keys, such as text and labels | none: a glob picks one |

Each yields sentences that say where, what and the cure, and changes nothing. Files that are named one by one
are taken as meant. `formats.sidecars` lists the files that are never taken for data.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from batchwire import Csv, DataError, Dataset
from batchwire._shared.data.rules import Rules
from batchwire_server.discovery.checks import copies, hub, megatron, numbering, skipped, splits, tables
from batchwire_server.discovery.checks.listed_source import ListedSource
from batchwire_server.discovery.inventory import WHOLE, Inventory
from batchwire_server.formats import Format, MayBeSamples, OpenContext, ShardsByColumn, SourceFiles

__all__ = [
    "ListedSource",
    "check_headers",
    "check_manifest",
    "check_picked",
    "check_skipped",
    "check_sources",
]

_MOST_OF_A_KIND = 20


def check_sources(
    format: Format, sources: Sequence[ListedSource], dataset: Dataset, context: OpenContext
) -> None:
    """Check the sources of one dataset, or of one column of parallel arrays."""
    folders = [source for source in sources if source.needs_checking]
    _refuse("dead_rows", tables.unfollowed_logs(format, folders, context), context)
    _refuse("several_splits", _several_splits(format, folders, dataset, context), context)
    check_skipped(format, sources, dataset, context)
    _refuse("stray_shards", hub.undeclared_shards(folders, context), context)
    if not isinstance(dataset.format, Csv):  # whose arguments take the place of the card's
        _refuse("card_settings", hub.unfollowed_settings(format, folders, context), context)
    _check_names(format, sources, context)


def check_skipped(
    format: Format, sources: Sequence[ListedSource], dataset: Dataset, context: OpenContext
) -> None:
    _refuse("skipped_files", skipped.skipped_data(format, sources, context, not dataset.format), context)


def check_picked(
    format: Format, source: ListedSource, dataset: Dataset, context: OpenContext, *, unsplit: bool
) -> None:
    """Check a split of a repository. `unsplit` says that the Hub's rules saw none, and so took every file."""
    if not source.shards:
        return
    _refuse("dead_rows", tables.unfollowed_logs(format, [source], context), context)
    if unsplit:
        _refuse("several_splits", splits.named_splits(format, [source], dataset), context)
    _check_names(format, [source], context)


def check_manifest(inventory: Inventory, dataset: Dataset, context: OpenContext) -> None:
    """Check the names in a manifest, unless `batchwire index` has done so. No file is read."""
    format = inventory.format
    for shards in inventory.groups.values():
        by_root: dict[str, ListedSource] = {}
        for shard in shards:
            # What a table's log lists is known by its facts, which a manifest keeps in the header.
            entry = shard.entry._replace(facts=(("table", ""),)) if "table" in shard.header else shard.entry
            if entry.root not in by_root:
                by_root[entry.root] = ListedSource(SourceFiles([entry]), [], in_manifest=True)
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
    """Refuse files that may each be one row or many, if their format was detected and not given."""
    if context.rules is Rules.V1:
        return
    if WHOLE in shards and (problem := format.ambiguity(shards[WHOLE])):
        context.report(DataError(problem))
    if isinstance(format, MayBeSamples) and all(own and format.like_samples(own) for own in shards.values()):
        context.report(
            DataError(
                f"Files such as {next(iter(shards.values()))[0].entry.path!r} look like one sample each. "
                f'Pass format="{format.name}-files" if each is one row, or format="{format.name}" if they '
                "are shards whose first axis is their rows."
            )
        )


def _several_splits(
    format: Format, sources: Sequence[ListedSource], dataset: Dataset, context: OpenContext
) -> Iterator[str]:
    """At most one problem for each source. Declared splits are checked before those that names suggest."""
    for source in sources:
        found = itertools.chain(
            hub.declared_splits(source, context), splits.named_splits(format, [source], dataset)
        )
        yield from itertools.islice(found, 1)


def _check_names(format: Format, sources: Sequence[ListedSource], context: OpenContext) -> None:
    unlogged = [source for source in sources if source.needs_checking and not source.logged]
    if format.name == "megatron":
        if context.rules is not Rules.V1 and (problem := megatron.several_keys(sources)):
            context.report(DataError(problem))
        _refuse("stray_shards", megatron.merged_partitions(unlogged), context)
    _refuse("stray_shards", copies.stray_copies(format, unlogged), context)
    if format.has_headers:
        _refuse("missing_shards", numbering.missing_shards(unlogged), context)


def _refuse(name: str, problems: Iterable[str], context: OpenContext) -> None:
    """Refuse each problem unless `name` is accepted. `problems` is lazy, so then none is looked for."""
    if name not in context.accept:
        for problem in itertools.islice(problems, _MOST_OF_A_KIND):
            context.refuse(name, problem)
