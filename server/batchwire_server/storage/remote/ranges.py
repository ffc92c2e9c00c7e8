"""Turns ranges of objects into requests of a good size, and runs them side by side."""

import functools
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from batchwire_server.base import counters
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.threads import FairPool
from batchwire_server.storage.files import File, check_ranges
from batchwire_server.storage.remote.disk_cache import DiskCache

REQUEST_BYTES = 8 * MIB
GAP_BYTES = 256 * KIB  # fetching this much costs less than another request
IN_FLIGHT = 48  # to one bucket


class Fetcher(Protocol):
    """What a store does for its `RangeReader`."""

    def read_into(self, file: File, offset: int, out: memoryview) -> None: ...

    def bucket_of(self, file: File) -> str:
        """Files with one answer share a limit on requests, so that a stalled bucket holds up no other."""

    def cache_key(self, file: File) -> tuple[object, ...] | None:
        """Names this version of the file in the disk cache. None if nothing is sure to."""


@dataclass
class _Fetch:
    file: File
    start: int
    stop: int
    pieces: list[tuple[int, int, int]]
    """The offset, length and target of each range that it serves."""


class RangeReader:
    """Each remote store has one, which any thread may call. Every request goes by way of the disk cache."""

    def __init__(self, store: Fetcher, cache: DiskCache | None) -> None:
        self._store, self._cache = store, cache
        # Its tasks never wait for other tasks, so any number of callers can share it without deadlock.
        self._pool = FairPool(2 * IN_FLIGHT, "batchwire-fetch")

    def read(self, files: Sequence[File], ranges: np.ndarray, out: np.ndarray) -> None:
        check_ranges(files, ranges)
        if (ranges[:, 3] < 0).any() or (ranges[:, 3] + ranges[:, 2] > len(out)).any():
            raise IndexError("A range lies outside its buffer.")
        fetches = _plan(files, ranges)
        if len(fetches) == 1:
            self._run(fetches[0], out)
            return
        futures = [self._begin(fetch, out) for fetch in fetches]
        try:
            done, _ = wait(futures, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
        finally:
            # Nothing may write to `out` once the caller has it back.
            wait([future for future in futures if not future.cancel()])

    def _begin(self, fetch: _Fetch, out: np.ndarray) -> Future[None]:
        bucket = self._store.bucket_of(fetch.file)
        return self._pool.call(self, functools.partial(self._run, fetch, out), waits_for=bucket)

    def _run(self, fetch: _Fetch, out: np.ndarray) -> None:
        if len(fetch.pieces) == 1:
            offset, length, target = fetch.pieces[0]
            self._fill(fetch.file, offset, out[target : target + length].data)
            return
        whole = np.empty(fetch.stop - fetch.start, np.uint8)
        self._fill(fetch.file, fetch.start, whole.data)
        for offset, length, target in fetch.pieces:
            out[target : target + length] = whole[offset - fetch.start :][:length]

    def _fill(self, file: File, offset: int, out: memoryview) -> None:
        if self._cache is None or (pin := self._store.cache_key(file)) is None:
            self._fetch(file, offset, out)
        elif not self._cache.get(key := repr((*pin, offset, len(out))), out):
            self._fetch(file, offset, out)
            self._cache.put(key, out)

    def _fetch(self, file: File, offset: int, out: memoryview) -> None:
        self._store.read_into(file, offset, out)
        counters.add("s3_bytes", 0 if file.on_disk else len(out))


def _plan(files: Sequence[File], ranges: np.ndarray) -> list[_Fetch]:
    """Cut long ranges evenly and join near ones. Drop empty ones, for which S3 sends the whole object."""
    fetches: list[_Fetch] = []
    for number, first, total, target in sorted(ranges[ranges[:, 2] > 0].tolist()):
        step = -(-total // -(-total // REQUEST_BYTES))
        for start in range(first, first + total, step):
            stop = min(start + step, first + total)
            piece = start, stop - start, target + start - first
            last = fetches[-1] if fetches and fetches[-1].file is files[number] else None
            if last and last.start <= start <= last.stop + GAP_BYTES and stop - last.start <= REQUEST_BYTES:
                last.stop = max(last.stop, stop)
                last.pieces.append(piece)
            else:
                fetches.append(_Fetch(files[number], start, stop, [piece]))
    return fetches
