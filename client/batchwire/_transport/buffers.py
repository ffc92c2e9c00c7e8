"""Buffers that the trainer holds on lease. One is used again only after its last view has been collected."""

import itertools
import mmap
import os
import queue
import weakref

import numpy as np

from batchwire._transport import forks

ALIGNMENT = 64


class Leases:
    """One connection's buffers: the server's segments, and buffers of our own for bodies sent in pieces."""

    def __init__(self) -> None:
        self._segments: dict[int, mmap.mmap] = {}
        self._own: dict[int, memoryview] = {}  # by negative numbers
        self._own_numbers = itertools.count(-1, -1)
        self._free: list[int] = []
        self._ended: queue.SimpleQueue[tuple[int, bool]] = queue.SimpleQueue()
        self._released: list[int] = []
        self._retired: list[int] = []
        self.held = 0

    def map(self, number: int, fd: int) -> None:
        self._segments[number] = mmap.mmap(fd, os.fstat(fd).st_size)

    def of_segment(self, number: int, nbytes: int) -> np.ndarray:
        return self._lease(number, self._segments[number], nbytes)

    def of_own(self, nbytes: int) -> np.ndarray:
        """Leases a private buffer, with stale contents. Fresh memory would cost a page fault per 4 KiB."""
        self.collect()
        number = self._free.pop() if self._free else next(self._own_numbers)
        # A buffer that one outsized step left far too large is given back.
        if not nbytes <= len(self._own.get(number, b"")) <= 16 * max(nbytes, 8 << 20):
            raw = np.empty(2 * nbytes + ALIGNMENT, np.uint8)  # room to grow, which is free until written
            self._own[number] = raw.data[-raw.ctypes.data % ALIGNMENT :]
        return self._lease(number, self._own[number], nbytes)

    def collect(self) -> None:
        while not self._ended.empty():
            number, forked = self._ended.get()
            self.held -= 1
            if number < 0:
                self._free.append(number)  # a child has its own copy of private memory
            elif forked:
                self._retired.append(number)
                del self._segments[number]
            else:
                self._released.append(number)

    def returns(self) -> tuple[list[int], list[int]]:
        """The segments released, and those retired, since the last call."""
        self.collect()
        found, self._released, self._retired = (self._released, self._retired), [], []
        return found

    def _lease(self, number: int, buffer: mmap.mmap | memoryview, nbytes: int) -> np.ndarray:
        # Every view of this array has it as its base. That would not hold if `buffer` were an array too.
        lease = np.frombuffer(buffer, np.uint8, nbytes)
        weakref.finalize(lease, _end, self._ended, number, forks.mark()).atexit = False
        self.held += 1
        return lease


def _end(ended: queue.SimpleQueue[tuple[int, bool]], number: int, mark: int) -> None:
    """Runs wherever the garbage collector does, so it takes no lock."""
    ended.put((number, forks.forked_since(mark)))
