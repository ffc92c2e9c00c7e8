"""A stream's outgoing buffers. On one host they are shared memory, which the client holds on lease."""

import fcntl
import itertools
import mmap
import os
import threading
import weakref

import numpy as np

from batchwire._shared.memfd import new_memfd
from batchwire_server.base import allocator, limits
from batchwire_server.engine.cache.blocks import BlockCache

MAX_SEGMENTS = 4096
OVERSIZE = 4
"""A buffer shrinks once it is this many times larger than recent chunks."""
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2  # Linux's values, which conda's Pythons lack


class Segment:
    """One outgoing buffer, which holds one chunk's body at a time. The stream's `Segments` owns it."""

    def __init__(self, number: int, room: int, *, shared: bool) -> None:
        """It can grow to `room` bytes in place. Pages cost nothing until they are written."""
        self.number, self.fd = number, -1
        self.announced = False
        """Whether the client has its descriptor, at its present size."""
        self.working_bytes = 0
        """What making its chunk takes besides, until it is sent."""
        self.array = self._room = np.zeros(0, np.uint8)
        try:
            if shared:
                self.fd = new_memfd("batchwire")
                weakref.finalize(self, os.close, self.fd)
                # Or a client could cause a SIGBUS here.
                fcntl.fcntl(self.fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
        except OSError:
            self.fd = -1
        self._move(room)

    @property
    def shared(self) -> bool:
        return self.fd >= 0

    def grow(self, nbytes: int) -> None:
        """Keeps the contents."""
        if nbytes > len(self._room):
            self._move(nbytes + nbytes // 4)
        self.array = self._room[:nbytes]

    def shrink(self, nbytes: int) -> None:
        """Keeps the contents up to there, and the room to grow again."""
        allocator.discard(self.array[nbytes:], shared=self.shared)
        self.array = self.array[:nbytes]

    def _move(self, room: int) -> None:
        """If it cannot be mapped it becomes private, and its bytes are sent in pieces."""
        self.announced = False
        if self.shared:
            try:
                os.ftruncate(self.fd, room)
                self._room = np.frombuffer(mmap.mmap(self.fd, room), np.uint8)
                return
            except OSError:
                self.fd = -1
        self._room = allocator.sparse(room)  # zeros, as the gaps between columns are sent too
        self._room[: len(self.array)] = self.array


class Segments:
    """One stream's segments. The stream's thread acquires them, and the event loop releases them.

    A segment is written only between `acquire` and its sending, and never again until it is released.
    """

    def __init__(self, cache: BlockCache, *, shared: bool) -> None:
        self._cache, self._shared = cache, shared
        self._numbers = itertools.count(1)
        self._counted: dict[int, int] = {}
        self._free: list[Segment] = []
        self._lent: dict[int, Segment] = {}
        self.recent_bytes = 0
        """The size of the latest chunks. A large one is forgotten by half with each that follows."""
        self._ample_bytes = 0
        """The same, forgotten more slowly. Pages that are given back cost more to fill again than rows do."""
        self._closed = False
        self._lock = threading.Lock()

    @property
    def unsent(self) -> bool:
        """Whether a buffer is sure to come free as the client reads, whatever its credits claim."""
        return not self._shared and len(self._counted) > len(self._free)

    def affordable(self, nbytes: int, owner: object) -> bool:
        """Whether the budget has room for a chunk that takes this much."""
        more = nbytes - sum(len(segment.array) for segment in self._free[-1:])
        if (self._free and more <= 0) or self._cache.make_room(more, owner):
            return True
        return self.trim(keep=1) and self._cache.make_room(more, owner)

    def acquire(self, nbytes: int, working_bytes: int) -> Segment:
        with self._lock:
            segment = self._free.pop() if self._free else None
        if segment is None:
            limits.enforce(
                len(self._counted) + 1, MAX_SEGMENTS, "Buffers held by one stream", "Lower prefetch."
            )
            allocator.trim()
            room = max(nbytes, self._cache.budget.largest_chunk() * 9 // 8)
            segment = Segment(next(self._numbers), room, shared=self._shared)
        segment.working_bytes = working_bytes
        self.fit(segment, nbytes)
        return segment

    def fit(self, segment: Segment, nbytes: int) -> None:
        if nbytes > len(segment.array):
            segment.grow(nbytes)
        with self._lock:
            more = self._count(segment)
        if more > 0 and not self._cache.make_room():
            self.trim()

    def trim(self, *, keep: int = 0) -> bool:
        """Empty the spare buffers, except for the next `keep` to be used. False if that freed nothing."""
        with self._lock:
            spare = [segment for segment in self._free[: len(self._free) - keep] if len(segment.array)]
            for segment in spare:
                segment.shrink(0)
                self._count(segment)
        return bool(spare)

    def lend(self, segment: Segment, nbytes: int) -> None:
        """Its chunk is finished, and has this many bytes."""
        with self._lock:
            self._lent[segment.number] = segment
            self.recent_bytes = max(nbytes, self.recent_bytes // 2)
            self._ample_bytes = max(nbytes, self._ample_bytes * 7 // 8)
            ample = max(self._ample_bytes, self._cache.budget.chunk_bytes)
            for each in *self._free, segment:
                if len(each.array) > OVERSIZE * ample:
                    each.shrink(ample)
                    self._count(each)
            if segment.working_bytes:
                segment.working_bytes = 0
                self._count(segment)

    def release(self, number: int) -> None:
        with self._lock:
            if segment := self._lent.pop(number, None):
                self._free.append(segment)

    def retire(self, number: int) -> None:
        with self._lock:
            if self._shared and self._lent.pop(number, None) is not None:
                self._cache.budget.count_buffer(-self._counted.pop(number))

    def close(self) -> None:
        """The client's mappings outlive ours, and nothing writes to them again."""
        with self._lock:
            self._closed = True
            self._cache.budget.count_buffer(-sum(self._counted.values()))
            self._counted, self._free, self._lent = {}, [], {}

    def _count(self, segment: Segment) -> int:
        """Bring the budget up to date with a segment, under the lock. Returns the change."""
        if self._closed:
            return 0
        nbytes = len(segment.array) + segment.working_bytes
        more, self._counted[segment.number] = nbytes - self._counted.get(segment.number, 0), nbytes
        if more:
            self._cache.budget.count_buffer(more)
        return more
