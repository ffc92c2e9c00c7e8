"""Folders that are managed tables. They keep their old files, and only a log tells which are live."""

from contextlib import suppress

from batchwire import Denied, Error, NotFound
from batchwire_server.base.progress import Progress
from batchwire_server.formats import OpenContext, SourceFiles
from batchwire_server.storage import Entry

_DELTA_LOG, _HUDI_LOG = "_delta_log", ".hoodie"
_FOLDERS_PROBED = 4


def live_files(candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
    """Those of a Delta table. Any other table gets a warning."""
    if found.entries[0].explicit:
        return candidates
    root = _above_partitions(found.root)
    parent = root[:-1].rpartition("/")[0] + "/"
    listed = found.is_folder and root == found.root  # so whatever lies in it has been seen

    def files(pattern: str) -> list[Entry]:
        with suppress(Denied, NotFound):
            return context.storage.find(pattern, context.access, Progress())
        return []

    if (not listed or root + _DELTA_LOG in found.hidden) and (log := files(f"{root}{_DELTA_LOG}/")):
        try:
            from batchwire_server.formats.parquet.delta import DeltaLog
        except Error as missing:
            found.warnings.append(_dead_files(root, "a Delta Lake", str(missing)))
            return candidates
        return DeltaLog(root, log, found, context).live(candidates)

    advice = "Give a list of its current files, or export it as plain parquet."
    logs = {path.rpartition("/")[2]: path.rpartition("/")[0] for path in sorted(found.hidden, reverse=True)}
    if not found.is_folder:  # a glob may pass through a table's folder without listing it
        folders = dict.fromkeys(entry.path.rpartition("/")[0] + "/" for entry in candidates)
        tables = [table for table in dict.fromkeys(map(_above_partitions, folders)) if table != root]
        for table in tables[:_FOLDERS_PROBED]:
            logs |= {log: table for log in (_DELTA_LOG, _HUDI_LOG) if files(f"{table}{log}/")}
    iceberg = next((entry for entry in found.entries if entry.name.endswith(".metadata.json")), None)
    if _DELTA_LOG in logs:
        found.warnings.append(_dead_files(logs[_DELTA_LOG], "a Delta Lake", "Name that folder itself."))
    elif _HUDI_LOG in logs or (not listed and files(f"{root}{_HUDI_LOG}/hoodie.properties")):
        found.warnings.append(_dead_files(logs.get(_HUDI_LOG, root), "a Hudi", advice))
    elif iceberg:
        found.warnings.append(_dead_files(iceberg.path.rpartition("metadata/")[0], "an Iceberg", advice))
    elif root.endswith("/data/") and files(f"{parent}metadata/*.metadata.json"):
        found.warnings.append(_dead_files(parent, "an Iceberg", advice))
    elif not listed and files(f"{root}metadata/*.metadata.json"):
        found.warnings.append(_dead_files(root, "an Iceberg", advice))
    return candidates


def _above_partitions(folder: str) -> str:
    while "=" in (parts := folder[:-1].rpartition("/"))[2]:
        folder = parts[0] + "/"
    return folder


def _dead_files(root: str, table: str, advice: str) -> str:
    return (
        f"{root!r} is {table} table, whose log is not read: rows that were deleted or overwritten are served "
        f"too. {advice}"
    )
