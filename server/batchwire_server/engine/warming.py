"""Reads a snapshot's remote files once, so that the disk cache has the very ranges that jobs ask for."""

import numpy as np

from batchwire._shared.errors import InvalidRequest
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.hashing import scramble
from batchwire_server.base.limits import MIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, RowContext
from batchwire_server.base.sizes import format_size
from batchwire_server.engine.cache.file_source import FileSource
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.engine.datasets.snapshot import Snapshot
from batchwire_server.engine.engine import Engine

ROUND_BYTES = 256 * MIB
"""About how much is loaded at once: enough to keep a bucket's requests in flight."""


class _Ticks(Progress):
    """Passes on signs of life, but not the units, which are parts of blocks where the caller counts rows."""

    def __init__(self, caller: Progress) -> None:
        super().__init__()
        self._caller = caller

    def advance(self, units: int = 1) -> None:
        self._caller.advance(0)

    def check(self) -> None:
        self._caller.check()


def warm(engine: Engine, data: pb.Data, grant: Grant, progress: Progress) -> pb.Warmed:
    snapshot = engine.snapshots.open(data, grant, progress)
    datasets = snapshot.datasets if isinstance(snapshot, Snapshot) else []
    sources = [d.source for d in datasets if isinstance(d.source, FileSource) and d.source.layout.remote]
    if not sources:
        return pb.Warmed(warnings=["None of this data is in a remote store, so there is nothing to cache."])
    if not engine.disk_cache_bytes:
        raise InvalidRequest("This server has no disk cache to fill. Start it with --cache-dir.")
    warmed = pb.Warmed(rows=sum(source.layout.rows for source in sources))
    stored = sum(file.size for d in datasets if d.files for file in d.files.inventory.files() if file.remote)
    if stored > engine.disk_cache_bytes:
        warmed.warnings.append(
            f"The files take {format_size(stored)}, and the disk cache holds "
            f"{format_size(engine.disk_cache_bytes)}. Unless few of their columns are read, only the last of "
            "them have stayed. Raise --cache-size."
        )
    progress.begin("warming the disk cache", warmed.rows)
    for source in sources:
        _load(source, min(ROUND_BYTES, engine.budget.total_bytes // 8), progress)
    return warmed


def _load(source: FileSource, round_bytes: int, progress: Progress) -> None:
    each = max(1, round_bytes // (source.blocks.size * source.layout.row_bytes))
    for at in range(0, source.blocks.count, each):
        starts, stops = source.blocks.bounds(np.arange(at, min(at + each, source.blocks.count)))
        hold = source.hold(starts, stops, owner=progress, first=starts)
        try:
            hold.wait(starts, _Ticks(progress))
            hold.take(starts, RowContext(scramble(0, starts), progress), {})  # raises what failed to load
        except BadRows:
            pass  # their bytes are cached all the same, and a job may have them filled in
        finally:
            hold.release()
        progress.advance(int((stops - starts).sum()))
