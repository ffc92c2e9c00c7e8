"""Finds the log of the Delta table that a source names. It alone tells which of the files are live."""

from batchwire import Error
from batchwire._shared.data.rules import Rules
from batchwire_server.formats import OpenContext, SourceFiles
from batchwire_server.storage import Entry


def live_files(candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
    """All the candidates where there is no log to follow. `discovery.checks` refuses a table read so."""
    if found.entries[0].explicit:
        return candidates
    # A folder named like day=1 is a partition of a table above it, or else the table itself.
    roots = [found.root]
    while "=" in (parts := roots[-1][:-1].rpartition("/"))[2]:
        roots.append(parts[0] + "/")
    if context.rules is Rules.V1 and "dead_rows" in context.accept:
        del roots[:-1]
    for root in roots:
        log = found.nearby(f"{root}_delta_log/")
        if log := [e for e in log if found.until_ns is None or e.file.modified_ns <= found.until_ns]:
            try:
                from batchwire_server.formats.parquet.delta import DeltaLog
            except Error:  # the extra is not installed
                break
            return DeltaLog(root, log, found, context).live(candidates)
    return candidates
