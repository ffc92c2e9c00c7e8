"""Reads a snapshot's remote files once, so that the disk cache has the very ranges that jobs ask for."""

import numpy as np

from batchwire._shared.errors import InvalidRequest
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.layout import Blocks
from batchwire_server.base.limits import MIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.sizes import format_size
from batchwire_server.base.source import Source
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.engine.datasets.open_dataset import held
from batchwire_server.engine.datasets.snapshot import Snapshot
from batchwire_server.engine.engine import Engine
from batchwire_server.engine.sources.cached import block_rows

ROUND_BYTES = 256 * MIB
"""About how much is loaded at once: enough to keep a bucket's requests in flight."""


def warm(engine: Engine, data: pb.Data, grant: Grant, progress: Progress) -> pb.Warmed:
    snapshot = engine.snapshots.open(data, grant, progress)
    datasets = snapshot.datasets if isinstance(snapshot, Snapshot) else []
    sources = [d.source for d in datasets if d.source.layout.remote]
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


def _load(source: Source, round_bytes: int, progress: Progress) -> None:
    blocks = Blocks(source.layout, block_rows(source))
    each = max(1, round_bytes // (blocks.size * source.layout.row_bytes))
    for at in range(0, blocks.count, each):
        starts, stops = blocks.bounds(np.arange(at, min(at + each, blocks.count)))
        with held(source, starts, stops, progress.unmeasured()):
            progress.advance(int((stops - starts).sum()))
