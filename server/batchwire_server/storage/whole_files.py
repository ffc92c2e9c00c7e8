"""Reads whole files by their paths alone, many at a time. Nothing has listed them, so none is pinned."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import wait

import numpy as np

from batchwire import DataError, Denied, NotFound
from batchwire_server.base import counters, limits
from batchwire_server.base.progress import Progress
from batchwire_server.base.threads import FairPool
from batchwire_server.storage.access import Access, Forbidden
from batchwire_server.storage.files import File
from batchwire_server.storage.remote.ranges import IN_FLIGHT
from batchwire_server.storage.storage import Storage
from batchwire_server.storage.stores import is_remote, top_folder

_ATTEMPTS = 3  # at local files, one of which may be replaced between finding and reading it
_POOL = FairPool(2 * IN_FLIGHT, "batchwire-fetch")


class WholeFiles:
    """Reads the files for one run of rows, whose sizes together must be within a step's limit."""

    def __init__(self, storage: Storage, access: Access, progress: Progress) -> None:
        self._storage, self._access, self._progress = storage, access, progress
        self._bytes, self._lock = 0, threading.Lock()

    def read(self, paths: Sequence[str]) -> list[np.ndarray | None]:
        """Each file's bytes. None if there is no such file within `access`. The paths are of one store."""
        with counters.waiting_for_storage():
            if paths and is_remote(paths[0]):
                return self._fetch(paths)
            for _ in range(_ATTEMPTS - 1):
                try:
                    return self._read_local(paths)
                except DataError:
                    self._bytes = 0
            return self._read_local(paths)

    def _allocate(self, nbytes: int) -> np.ndarray:
        self._count(nbytes, nbytes)
        return np.empty(nbytes, np.uint8)

    def _count(self, total: int, largest: int) -> None:
        limits.enforce(largest, limits.ROW_BYTES, "Bytes in a file that a row names", "Is it a shard?")
        with self._lock:
            self._bytes += total
            limits.enforce_step_bytes(self._bytes)

    def _fetch(self, uris: Sequence[str]) -> list[np.ndarray | None]:
        def fetch(uri: str) -> np.ndarray | None:
            self._progress.advance(0)
            try:
                return self._storage.read_whole(uri, self._access, self._allocate)
            except Forbidden:  # which is how a missing key looks to whoever may not list the bucket
                return None

        bucket = top_folder(uris[0])
        futures = [
            _POOL.call(self._progress, functools.partial(fetch, uri), waits_for=bucket) for uri in uris
        ]
        try:
            return [future.result() for future in futures]
        finally:
            wait([future for future in futures if not future.cancel()])

    def _read_local(self, paths: Sequence[str]) -> list[np.ndarray | None]:
        finder = self._storage.finder(self._access)

        def find(path: str) -> File | None:
            try:
                return finder(File(path, 0, ""), path)
            except (Denied, NotFound):
                return None

        found = list(map(find, paths[:1]))
        if any(file and file.remote for file in found):  # on a network mount, each look costs a round trip
            found += self._storage.parallel_map(find, paths[1:], self._progress.unmeasured(), remote=True)
        else:
            found += map(find, paths[1:])
        files = list(filter(None, found))
        sizes = np.array([file.size for file in files], np.int64)
        self._count(int(sizes.sum()), int(sizes.max(initial=0)))
        out, starts = np.empty(sizes.sum(), np.uint8), sizes.cumsum() - sizes
        self._storage.read_ranges(files, np.stack([np.arange(len(files)), 0 * sizes, sizes, starts], 1), out)
        cells = (out[start : start + file.size] for start, file in zip(starts.tolist(), files, strict=True))
        return [file and next(cells) for file in found]
