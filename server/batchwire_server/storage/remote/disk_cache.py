"""Ranges of remote files and the results of scans, kept on disk. No fault here fails a read.

Each range is a file: a checksum of its key and bytes, and then the bytes. Its mtime says when it was last
used. Readers take no lock. Writers, in this process or another, take turns by locking the ledger, which
holds the bytes in use. It is raised before a write, so a killed writer leaves it too high and never too low.
"""

import fcntl
import functools
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from batchwire_server.base import counters

log = logging.getLogger(__name__)

_OURS = re.compile(r"[0-9a-f]{32}\.range")
_CHECKSUM_BYTES = 8
_DISK_BLOCK_BYTES = 4096
_TURN_S = 2.0  # a slow disk or a frozen neighbour holds a read up for no longer than this
_BACKOFF_S = 10.0


class DiskCache:
    """The folder of cached ranges. `Storage` owns it, and the threads that fetch call it at once."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self._limit = Path(folder).absolute() / "ranges-v1", limit_bytes
        self._incoming = self.folder / "incoming"
        self._lock = threading.Lock()
        self._oldest: list[tuple[int, str]] = []  # mtimes and paths at the last scan, the oldest last
        self._skip_writes_until = 0.0
        self._warned = False
        with self._ignoring_errors(), self._locked_ledger() as ledger:
            self._incoming.unlink(missing_ok=True)
            _record(ledger, self._make_room(self._scan(), 0))

    def get(self, key: str, out: memoryview) -> bool:
        """Whether `out` now holds the range. If not, it may hold anything."""
        path, stored = self._path(key), bytearray(_CHECKSUM_BYTES)
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                got = os.preadv(fd, [stored, out], 0)
            finally:
                os.close(fd)
        except OSError:
            counters.add("disk_cache_misses")
            return False
        if got != _CHECKSUM_BYTES + len(out) or stored != _checksum(key, out):
            counters.add("disk_cache_damaged")
            counters.add("disk_cache_misses")
            return False
        with suppress(OSError):
            _touch(path)
        counters.add("disk_cache_hits")
        return True

    def load(self, key: str) -> bytes | None:
        """As `get`, for a value of unknown size."""
        try:
            out = bytearray(max(os.lstat(self._path(key)).st_size - _CHECKSUM_BYTES, 0))
        except OSError:
            return None
        return bytes(out) if self.get(key, memoryview(out)) else None

    def put(self, key: str, data: memoryview) -> None:
        size = _on_disk(_CHECKSUM_BYTES + len(data))
        if size > self._limit or time.monotonic() < self._skip_writes_until:
            return
        path, checksum = self._path(key), _checksum(key, data)
        with self._ignoring_errors(), self._locked_ledger() as ledger:
            recorded = os.pread(ledger, 20, 0)
            used = self._make_room(int(recorded) if recorded.isdigit() else self._scan(), size)
            _record(ledger, used + size)
            replaced = _on_disk(os.lstat(path).st_size) if os.path.lexists(path) else 0
            self._incoming.unlink(missing_ok=True)
            try:
                with open(self._incoming, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                    file.write(checksum)
                    file.write(data)
                _touch(self._incoming)
                os.replace(self._incoming, path)  # no fsync: the checksum catches what a power cut tears
            except OSError:
                self._incoming.unlink(missing_ok=True)
                _record(ledger, used)
                raise
            _record(ledger, used + size - replaced)

    def _path(self, key: str) -> str:
        return f"{self.folder}/{xxhash.xxh3_128_hexdigest(key.encode())}.range"

    def _make_room(self, used: int, size: int) -> int:
        """Deletes the least recently used ranges until `size` more fits. Returns the bytes then in use."""
        while used + size > self._limit:
            if not self._oldest:
                used = self._scan()
                if not self._oldest:
                    break
                continue
            seen_ns, path = self._oldest.pop()
            with suppress(FileNotFoundError):
                if (now := os.lstat(path)).st_mtime_ns == seen_ns:
                    os.unlink(path)
                    used -= _on_disk(now.st_size)
        return used

    def _scan(self) -> int:
        with os.scandir(self.folder) as items:
            ours = [
                item for item in items if _OURS.fullmatch(item.name) and item.is_file(follow_symlinks=False)
            ]
        self._oldest = sorted(((item.stat().st_mtime_ns, item.path) for item in ours), reverse=True)
        return sum(_on_disk(item.stat().st_size) for item in ours)

    @contextmanager
    def _locked_ledger(self) -> Iterator[int]:
        """The ledger's descriptor, locked. It is opened each time, so the folder may be emptied at will."""
        deadline = time.monotonic() + _TURN_S
        if not self._lock.acquire(timeout=_TURN_S):
            raise TimeoutError("the disk is too slow")
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            ledger = os.open(self.folder / "ledger", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                while not _try_lock(ledger):
                    if time.monotonic() > deadline:
                        raise TimeoutError("another server holds its lock")
                    time.sleep(0.001)
                yield ledger
            finally:
                os.close(ledger)
        finally:
            self._lock.release()

    @contextmanager
    def _ignoring_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._skip_writes_until = time.monotonic() + _BACKOFF_S
            if not self._warned:
                self._warned = True
                log.warning(
                    "The disk cache in %r cannot be written (%s). Reads go on.", str(self.folder), error
                )


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _record(ledger: int, used: int) -> None:
    os.pwrite(ledger, b"%020d" % max(used, 0), 0)


def _touch(path: str | Path) -> None:
    os.utime(path, ns=(time.time_ns(),) * 2)  # the kernel's own clock is too coarse to order uses


def _checksum(key: str, data: memoryview) -> bytes:
    checksum = xxhash.xxh3_64(key.encode())
    checksum.update(data)
    return checksum.digest()


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES
