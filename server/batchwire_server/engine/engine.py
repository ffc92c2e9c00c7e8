"""What all streams share: snapshots, the block cache and the threads."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from batchwire._shared.errors import ServerFull
from batchwire_server.base import limits, machine
from batchwire_server.base.threads import FairPool
from batchwire_server.engine.cache.blocks import BlockCache
from batchwire_server.engine.cache.budget import Budget
from batchwire_server.engine.cache.spill import Spill
from batchwire_server.engine.datasets.catalog import Catalog
from batchwire_server.engine.datasets.opener import SnapshotOpener
from batchwire_server.engine.datasets.snapshot_cache import SnapshotCache
from batchwire_server.engine.sources.cached import LoadingResources
from batchwire_server.engine.streaming.live_ranks import LiveRanks
from batchwire_server.storage import Storage

if TYPE_CHECKING:
    from batchwire_server.engine.upstream import Upstream

LOADS_PER_CORE = 2
REMOTE_THREADS = 96  # of which one bucket may have half
WAITING_THREADS = 256
OPENING_THREADS = 512  # of which one dataset's ranks may have half


@dataclass(frozen=True)
class Resources:
    """None means: by the size of the machine or its cgroup."""

    memory_bytes: int | None = None
    threads: int | None = None
    cache_dir: Path | None = None
    cache_bytes: int = 64 * limits.GIB
    max_streams: int = limits.STREAMS
    spill_bytes: int | None = None
    """None means as much as the disk holds."""


def default_memory_bytes() -> int:
    return machine.memory_bytes() // 2


class Engine:
    """What all the streams of a server process share. The service owns one, and any thread may use it.

    It has five pools. The opening pool opens datasets. The gathering pool gathers rows and runs ops, and the
    waiting pool does the same where that means waiting for workers or a network. Two more load the cache's
    blocks, from disk and from remote stores.
    """

    def __init__(self, catalog: Catalog, resources: Resources) -> None:
        self.catalog, self.max_streams, self.streams = catalog, resources.max_streams, 0
        memory_bytes = default_memory_bytes() if resources.memory_bytes is None else resources.memory_bytes
        threads = resources.threads or machine.cpus()
        self.budget = Budget(memory_bytes)
        if resources.cache_dir:
            resources.cache_dir.mkdir(0o700, parents=True, exist_ok=True)
        self.disk_cache_bytes = resources.cache_bytes if resources.cache_dir else 0
        self.spill = Spill(resources.cache_dir, resources.spill_bytes)
        self.cache = BlockCache(self.budget, self.spill)
        self.gathering_pool = FairPool(threads, "gather")
        self.waiting_pool = FairPool(WAITING_THREADS, "wait")
        """For tasks that mostly wait, on workers or the network."""
        self.opening_pool = FairPool(OPENING_THREADS, "open")
        storage = Storage(
            cache_dir=resources.cache_dir, cache_bytes=resources.cache_bytes, secrets=lambda: catalog.secrets
        )
        # A load waits for the disk before it decodes, so it takes more than one to keep a core busy.
        local_pool = FairPool(LOADS_PER_CORE * threads, "decode")
        self.loading = LoadingResources(storage, self.cache, local_pool, FairPool(REMOTE_THREADS, "fetch"))
        opener = SnapshotOpener(catalog, self.loading, self.budget.memos)
        self.snapshots: SnapshotCache | Upstream = SnapshotCache(
            opener, catalog.revisions, self.budget, self.budget.memos.capacity
        )
        self.ranks = LiveRanks()
        self._lock = threading.Lock()

    def admit(self) -> None:
        with self._lock:
            if self.streams >= self.max_streams:
                raise ServerFull(
                    f"The server is full: it has {self.streams} streams, its limit. "
                    "Add replicas, close idle loaders, or raise --max-streams."
                )
            self.streams += 1

    def dismiss(self) -> None:
        with self._lock:
            self.streams -= 1

    def close(self) -> None:
        self.catalog.code.close()
