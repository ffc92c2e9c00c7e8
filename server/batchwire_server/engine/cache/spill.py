"""Disk space for blocks that a window needs and memory cannot hold."""

import contextlib
import ctypes
import mmap
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchwire import LimitExceeded
from batchwire_server.base import counters, kernel
from batchwire_server.base.limits import MIB
from batchwire_server.base.sizes import format_size

FILE_BYTES = 256 * MIB
FILES = 64  # that a limit is cut into, for file systems that have no holes
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_mincore = ctypes.PyDLL(None).mincore  # too quick to be worth giving up the GIL for
_mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]


def in_page_cache(addresses: np.ndarray) -> bool:
    """Whether reading at each of these mapped addresses would wait for no disk."""
    found = ctypes.create_string_buffer(1)
    pages = (addresses - addresses % mmap.PAGESIZE).tolist()
    return all(not _mincore(page, 1, found) and found.raw[0] & 1 for page in pages)


class SpillFile:
    """Has no name, so even a killed server leaves nothing. It closes with the last extent in it."""

    def __init__(self, folder: Path | None, capacity: int) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            self.fd, self.size = os.dup(file.fileno()), 0
        weakref.finalize(self, os.close, self.fd)
        self.capacity = capacity
        self.address = max(_libc.mmap(None, capacity, mmap.PROT_READ, mmap.MAP_SHARED, self.fd, 0), 0)
        """Where it is mapped, or 0 if it could not be. That is safe, as no one else can truncate it."""
        if self.address:
            weakref.finalize(self, _libc.munmap, self.address, capacity).atexit = False
        self.freed: list[int] = []
        """The sizes of its holes. Any thread appends to it, with no lock, as it drops an extent."""

    def free(self, offset: int, nbytes: int) -> None:
        """Punch a hole. On a file system that has none, the space comes back when the file closes."""
        with contextlib.suppress(AttributeError):  # it is not Linux
            if not _libc.fallocate(self.fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(nbytes)):
                self.freed.append(nbytes)


@dataclass(frozen=True)
class SpillExtent:
    """A stretch of a spill file. Its disk space is given back as soon as nothing refers to it."""

    file: SpillFile
    offset: int
    nbytes: int

    def view(self) -> pa.Buffer:
        """Its bytes, which are a copy only if the file is not mapped."""
        if self.file.address:
            # It keeps this extent, or an array that shares its bytes could come to read a hole.
            return pa.foreign_buffer(self.file.address + self.offset, self.nbytes, base=self)
        out = np.empty(self.nbytes, np.uint8)
        kernel.read_ranges([self.file.fd], [(0, 0)], np.array([[0, self.offset, self.nbytes, 0]]), out)
        return pa.py_buffer(out)

    def unmap_pages(self) -> None:
        """Take what `view` has touched out of the process's resident size. Its views stay good."""
        if self.file.address:
            start = ctypes.c_void_p(self.file.address + self.offset)
            _libc.madvise(start, ctypes.c_size_t(self.nbytes), mmap.MADV_DONTNEED)


class Spill:
    """Appends parts of blocks to spill files, and keeps those files within `--spill-size`.

    The engine has one, and every decoding thread calls it.
    """

    def __init__(self, folder: Path | None, limit_bytes: int | None = None) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._file_bytes = FILE_BYTES if limit_bytes is None else min(FILE_BYTES, limit_bytes // FILES)
        self._files: weakref.WeakSet[SpillFile] = weakref.WeakSet()
        self._current: weakref.ref[SpillFile] | None = None
        self._lock = threading.RLock()

    @property
    def used_bytes(self) -> int:
        """The size of the files that are open, less their holes."""
        with self._lock:
            return sum(file.size - sum(file.freed) for file in self._files)

    def write(self, data: memoryview) -> SpillExtent:
        try:
            extent = self._reserve(len(data))
            done = 0
            while done < len(data):
                done += os.pwrite(extent.file.fd, data[done:], extent.offset + done)
        except OSError as error:
            raise LimitExceeded(
                f"A shuffle window does not fit the server's memory, and cannot be spilled to "
                f"{str(self._folder or 'the temporary folder')!r}: {error.strerror}. Raise --memory, give a "
                "roomier --cache-dir, or lower Shuffle(window_rows=...)."
            ) from error
        counters.add("spilled_bytes", len(data))
        return extent

    def _reserve(self, nbytes: int) -> SpillExtent:
        padded = nbytes + -nbytes % mmap.ALLOCATIONGRANULARITY
        with self._lock:
            self._check_room(padded)
            file = self._current() if self._current else None
            if file is None or file.size + padded > file.capacity:
                file = SpillFile(self._folder, max(self._file_bytes, padded))
                self._files.add(file)
                self._current = weakref.ref(file)
            extent = SpillExtent(file, file.size, nbytes)
            weakref.finalize(extent, file.free, file.size, padded).atexit = False
            file.size += padded
            return extent

    def _check_room(self, nbytes: int) -> None:
        if self._limit_bytes is not None and (wanted := self.used_bytes + nbytes) > self._limit_bytes:
            raise LimitExceeded(
                f"A shuffle window does not fit the server's memory, and spilling it would take the spill "
                f"files to {format_size(wanted)}, past their limit of {format_size(self._limit_bytes)}. "
                "Raise --spill-size or --memory (BATCHWIRE_SPILL_SIZE or BATCHWIRE_MEMORY for an embedded "
                "server), or lower Shuffle(window_rows=...)."
            )
