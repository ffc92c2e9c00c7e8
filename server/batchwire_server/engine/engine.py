"""What all streams share: snapshots, the block cache and the threads."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

from batchwire import DataError, NotFound
from batchwire._errors import ServerFull
from batchwire._wire import data_from_message
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server import limits, machine
from batchwire_server.engine.budget import Budget
from batchwire_server.engine.cache import BlockCache
from batchwire_server.engine.catalog import Catalog, Grant
from batchwire_server.engine.files import Loading
from batchwire_server.engine.opening import SnapshotOpener
from batchwire_server.engine.pool import FairPool
from batchwire_server.engine.snapshot import IterableSnapshot, Snapshot
from batchwire_server.engine.spill import Spill
from batchwire_server.progress import Cancelled, Progress
from batchwire_server.storage import Storage

SNAPSHOTS_KEPT = 32
REMOTE_THREADS = 48
WAITING_THREADS = 256
CHANGED = (
    "The dataset's files have changed, been added or been removed since it was opened, or this replica "
    "sees other copies of them. To go on with the new files, make a new loader. To keep one snapshot "
    "while files arrive, read from a manifest that `batchwire index` wrote."
)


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
    def __init__(self, catalog: Catalog, resources: Resources) -> None:
        self.catalog, self.max_streams, self.streams = catalog, resources.max_streams, 0
        memory_bytes = default_memory_bytes() if resources.memory_bytes is None else resources.memory_bytes
        threads = resources.threads or machine.cpus()
        self.budget = Budget(memory_bytes)
        if resources.cache_dir:
            resources.cache_dir.mkdir(parents=True, exist_ok=True)
        self.spill = Spill(resources.cache_dir, resources.spill_bytes)
        self.cache = BlockCache(self.budget, self.spill)
        self.cores = FairPool(threads, "gather")
        self.waiting = FairPool(WAITING_THREADS, "wait")
        """For jobs that mostly wait, on workers or the network."""
        storage = Storage(cache_dir=resources.cache_dir, cache_bytes=resources.cache_bytes)
        loading = Loading(storage, self.cache, FairPool(threads, "decode"), FairPool(REMOTE_THREADS, "fetch"))
        self.opener = SnapshotOpener(catalog, loading)
        self._snapshots: OrderedDict[tuple[bytes, Grant], Snapshot | IterableSnapshot] = OrderedDict()
        self._opening: dict[tuple[bytes, Grant], tuple[Future[Snapshot | IterableSnapshot], Progress]] = {}
        self._lock = threading.Lock()

    def open(self, data: pb.Data, grant: Grant, progress: Progress) -> Snapshot | IterableSnapshot:
        """The data as it is now. Callers who ask at the same time, as ranks do, share one scan."""
        key = data.SerializeToString(deterministic=True), grant
        while True:
            with self._lock:
                future, leader = self._opening.setdefault(key, (Future(), progress))
            if leader is progress:
                self._scan(key, data, progress, future)
                return future.result()
            while not wait([future], 0.1).done:
                progress.follow(leader)
            if not isinstance(future.exception(), Cancelled):
                return future.result()

    def reopen(
        self, data: pb.Data, digest: str, grant: Grant, progress: Progress
    ) -> Snapshot | IterableSnapshot:
        """The snapshot that a plan describes, whichever replica made that plan."""
        key = data.SerializeToString(deterministic=True), grant
        with self._lock:
            if (snapshot := self._snapshots.get(key)) and snapshot.digest == digest:
                self._snapshots.move_to_end(key)
                return snapshot
        try:
            snapshot = self.open(data, grant, progress)
        except NotFound as error:
            raise DataError(f"{error}\n{CHANGED}") from error
        if snapshot.digest != digest:
            raise DataError(CHANGED)
        return snapshot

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

    def _scan(
        self,
        key: tuple[bytes, Grant],
        data: pb.Data,
        progress: Progress,
        future: Future[Snapshot | IterableSnapshot],
    ) -> None:
        try:
            snapshot = self.opener.open(data_from_message(data), key[1], progress)
        except Exception as error:
            with self._lock:
                del self._opening[key]
            future.set_exception(error)
            return
        with self._lock:
            del self._opening[key]
            self._snapshots.pop(key, None)
            self._snapshots[key] = snapshot
            if len(self._snapshots) > SNAPSHOTS_KEPT:
                self._snapshots.popitem(last=False)
        future.set_result(snapshot)
