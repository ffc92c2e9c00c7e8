"""Managed tables keep deleted and overwritten rows in their folders, and only a log tells which are live."""

import itertools
import re
from collections.abc import Iterator, Sequence

from batchwire import Error
from batchwire._shared.errors import require
from batchwire_server.base.progress import Progress
from batchwire_server.discovery.checks.listed_source import (
    ListedSource,
    folder_of,
    folders_above,
    is_partition,
)
from batchwire_server.formats import Format, OpenContext

_DELTA, _HUDI, _ICEBERG = "a Delta Lake", "a Hudi", "an Iceberg"
_LOGS = {"_delta_log": _DELTA, ".hoodie": _HUDI}
_ICEBERG_LOG = re.compile(r"(.*/)metadata/[^/]*\.metadata\.json(?:\.gz)?")
_HUDI_FILE = re.compile(r"(.*-[0-9]+)_[0-9]+-[0-9]+-[0-9]+_[0-9]{14,17}\.parquet")
_LEVELS_UP = 4  # besides folders such as day=1. Hudi's partitions may be plain, as in 2024/01/31
_PARTITIONS_PROBED = 8


def unfollowed_logs(format: Format, sources: Sequence[ListedSource], context: OpenContext) -> Iterator[str]:
    """Find tables whose logs are not read, whether they lie in a source or a source lies in them."""
    for source in sources if format.name == "parquet" else ():
        if source.logged:
            continue
        for table, kind in sorted((_probed(source, context) | _listed(source)).items()):
            yield (
                f"{table!r} is {kind} table, whose log is not read, so rows that were deleted or overwritten "
                f"would be served too. {_cure(kind, table)}"
            )


def rewritten_files(sources: Sequence[ListedSource]) -> Iterator[str]:
    """Find two versions of a Hudi file in a manifest. Their names give the file's id and its commit."""
    seen: dict[str, str] = {}
    for entry in (entry for source in sources for entry in source.shards):
        match = _HUDI_FILE.fullmatch(entry.path)
        if match and seen.setdefault(match[1], entry.path) != entry.path:
            yield (
                f"{seen[match[1]]!r} and {entry.name!r} are versions of one file of a Hudi table, so rows "
                "that were overwritten would be served too. Index a list of its current files."
            )
            return


def _listed(source: ListedSource) -> dict[str, str]:
    """The tables that the listing came across, if some of the shards lie in them."""
    tables = {
        folder_of(path): kind for path in source.found.hidden if (kind := _LOGS.get(path.rpartition("/")[2]))
    }
    for entry in itertools.chain(*source.others.values()):
        if ".metadata.json" in entry.name and (match := _ICEBERG_LOG.fullmatch(entry.path)):
            tables[match[1]] = _ICEBERG
    return {t: kind for t, kind in tables.items() if any(e.path.startswith(t) for e in source.shards)}


def _probed(source: ListedSource, context: OpenContext) -> dict[str, str]:
    """The tables whose logs lie where the listing did not look."""
    first, folders = source.shards[0], []
    # A link may lead into a table, so the folders above its target count too.
    roots = {source.root}
    if first.file.uri.endswith(f"/{first.name}"):
        roots.add(first.file.uri.removesuffix(first.name))
    for root in roots:
        above = [root, *folders_above(root)]
        last = list(itertools.filterfalse(is_partition, above))[: _LEVELS_UP + 1][-1:]
        folders += above[: above.index(last[0]) + 1] if last else above
    if source.found.is_folder:
        folders = [folder for folder in folders if folder != source.root]
    else:
        inside = {folder_of(entry.path) for entry in source.shards}
        inside |= {up for folder in inside for up in folders_above(folder) if up.startswith(source.root)}
        folders += itertools.filterfalse(is_partition, inside)
        folders += sorted(filter(is_partition, inside), key=len)[:_PARTITIONS_PROBED]
    probes = {(folder, kind): f"{folder}{log}/" for folder in folders for log, kind in _LOGS.items()}
    # Iceberg keeps its files in data/, beside metadata/.
    beside = [folder.removesuffix("data/") for folder in (source.root, *folders) if folder.endswith("/data/")]
    for folder in *beside, *([] if source.found.is_folder else [source.root]):
        probes[folder, _ICEBERG] = f"{folder}metadata/*.metadata.json*"
    logs = context.storage.parallel_map(
        source.found.nearby, list(probes.values()), Progress(), remote=first.file.remote
    )
    return dict(table for table, log in zip(probes, logs, strict=True) if log)


def _cure(kind: str, table: str) -> str:
    if kind != _DELTA:
        return "Give a list of its current files, or export it as plain parquet."
    try:
        require("deltalake", extra="delta", purpose="Reading the log")
    except Error as missing:
        return str(missing)
    return f"To read its live rows, name {table!r} itself, with the whole of its log."
