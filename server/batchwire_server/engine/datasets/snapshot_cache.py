"""Opens datasets, and finds a running job's snapshot again when it reconnects."""

import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait

from batchwire import DataError, NotFound
from batchwire._shared.data_messages import data_from_message
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.limits import MIB
from batchwire_server.base.lru import LRU
from batchwire_server.base.progress import Cancelled, Progress
from batchwire_server.discovery.listing import Listing
from batchwire_server.engine.cache.budget import Budget
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.engine.datasets.identity import FILES_CHANGED, Identity
from batchwire_server.engine.datasets.opener import SnapshotOpener
from batchwire_server.engine.datasets.revisions import Revisions
from batchwire_server.engine.datasets.snapshot import IterableSnapshot, Snapshot

SNAPSHOTS_KEPT, LEAST_SNAPSHOTS_KEPT = 32, 4
"""Between these, their size decides. A job opens a few datasets before it reads any of them."""
LISTINGS_BYTES, LISTED_FILE_BYTES = 128 * MIB, 600

AnySnapshot = Snapshot | IterableSnapshot


class SnapshotCache:
    """The engine has one, which any thread may call.

    A reconnect gets its snapshot from the first of these that has it: the latest snapshots; the many more
    listings that are kept, from which it is opened again; or a new listing, less the files added since.
    """

    def __init__(self, opener: SnapshotOpener, revisions: Revisions, budget: Budget, kept_bytes: int) -> None:
        self._opener, self._revisions, self._budget = opener, revisions, budget
        self._least_bytes = kept_bytes // SNAPSHOTS_KEPT
        self._snapshots: LRU[AnySnapshot] = LRU(kept_bytes, least=LEAST_SNAPSHOTS_KEPT)
        self._alive: weakref.WeakValueDictionary[Hashable, Snapshot] = weakref.WeakValueDictionary()
        """Those that streams still read, too."""
        self._listings: LRU[list[Listing]] = LRU(LISTINGS_BYTES)
        self._under_way: dict[Hashable, tuple[Future[AnySnapshot], Progress]] = {}
        self._lock = threading.Lock()

    def open(
        self,
        data: pb.Data,
        grant: Grant,
        progress: Progress,
        digest: str | None = None,
        file_keys: bytes = b"",
    ) -> AnySnapshot:
        """The data as it is now or, given a plan's `digest`, as it was when any replica made that plan."""
        wanted = None if digest is None else Identity.parse(digest, file_keys)
        return self._revisions.retrying(data, lambda now: self._open(data, grant, progress, wanted, now))

    def _open(
        self,
        data: pb.Data,
        grant: Grant,
        progress: Progress,
        wanted: Identity | None,
        revisions: tuple[int, ...],
    ) -> AnySnapshot:
        digest = wanted.digest if wanted else None
        request = data.SerializeToString(deterministic=True), grant, revisions
        if digest and (
            snapshot := self._snapshots.get((request, digest)) or self._alive.get((request, digest))
        ):
            return snapshot

        def build() -> AnySnapshot:
            asked, listings = data_from_message(data), self._listings.get((request, digest))
            try:
                if listings is None:
                    listings = self._opener.find(asked, grant, progress, wanted.file_set if wanted else None)
                snapshot = self._opener.open(asked, listings, grant, progress)
            except NotFound as error:
                if wanted:
                    raise DataError(f"{error}\n{FILES_CHANGED}") from error
                raise
            if wanted:
                wanted.require(snapshot.identity)
            key = request, snapshot.identity.digest if digest is None else digest
            files = sum(1 for listing in listings for _ in listing.places())
            nbytes = 0
            if isinstance(snapshot, Snapshot):
                # Ranks that open one after another then share one copy of its offsets, scans and weights.
                if (earlier := self._alive.get(key)) and earlier.stands_for(snapshot):
                    snapshot = earlier
                else:
                    self._budget.count_while_alive(snapshot, snapshot.nbytes)
                self._alive[key], nbytes = snapshot, snapshot.nbytes
            self._snapshots.put(key, snapshot, max(nbytes, self._least_bytes))
            self._listings.put(key, listings, len(request[0]) + (files + 4) * LISTED_FILE_BYTES)
            return snapshot

        return self._once((request, digest), build, progress)

    def _once(self, key: Hashable, build: Callable[[], AnySnapshot], progress: Progress) -> AnySnapshot:
        """Callers who ask at the same time, as ranks do, share one scan, even if its leader leaves."""
        while True:
            with self._lock:
                future, leader = self._under_way.setdefault(key, (Future(), progress))
            if leader is progress:
                break
            while not wait([future], 0.1).done:
                progress.follow(leader)
            if not isinstance(future.exception(), Cancelled):
                return future.result()
        try:
            try:
                snapshot = build()
            finally:
                with self._lock:
                    del self._under_way[key]
        except Exception as error:
            future.set_exception(error)
            del future  # or the error and this frame would be a cycle, which keeps what was being opened
            raise
        future.set_result(snapshot)
        return snapshot
