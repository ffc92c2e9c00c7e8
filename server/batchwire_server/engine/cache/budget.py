"""How `--memory` is shared out."""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from batchwire_server.base import allocator
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.lru import LRU

LEAST_MEMO_BYTES, MOST_MEMO_BYTES = 32 * MIB, 512 * MIB
MOST_OVERDRAWN = 4
"""While fewer kinds of work than this have loans, one more may begin though there is no room for it."""


class Scratch:
    """Memory that threads borrow while they decode. They get it in turn, so no large loan starves.

    Work that waits for different things, such as two buckets, stands in different lines. So one that stalls
    with all the memory on loan slows the other, and does not stop it.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self._lent_bytes = limit_bytes, 0
        self.peak_bytes = 0
        """The most that has been lent at once since the server was last idle."""
        self._lines: dict[Hashable, deque[object]] = {}
        self._loans: Counter[Hashable] = Counter()
        self._changed = threading.Condition()

    @contextmanager
    def borrow(self, nbytes: int, waits_for: Hashable = None) -> Iterator[None]:
        """Wait for room. A loan over the limit is made once its line has no other."""
        turn = object()
        with self._changed:
            line = self._lines.setdefault(waits_for, deque())
            line.append(turn)
            self._changed.wait_for(lambda: line[0] is turn and self._may_lend(nbytes, waits_for))
            line.popleft()
            if not line:
                del self._lines[waits_for]
            self._loans[waits_for] += 1
            self._lent_bytes += nbytes
            self.peak_bytes = max(self.peak_bytes, self._lent_bytes)
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._loans -= Counter([waits_for])
                self._lent_bytes -= nbytes
                self._changed.notify_all()

    def _may_lend(self, nbytes: int, waits_for: Hashable) -> bool:
        if self._lent_bytes + nbytes <= self.limit_bytes:
            return True
        if self._loans.total() == 1 and self._lent_bytes + nbytes <= 2 * self.limit_bytes:
            return True  # or a small budget would leave all the decoding to one core
        return waits_for not in self._loans and len(self._loans) < MOST_OVERDRAWN


class Budget:
    """The engine's account of its memory. Any thread may call it.

    A fifth is kept for decoding, and up to half once decoding has needed that. Snapshots, memos and
    permutations take what they need, and blocks, the op cache and buffers share the rest.
    """

    def __init__(self, total_bytes: int) -> None:
        # Apart, so that neither local reading nor ops ever queue behind a load that waits for S3.
        self.local_scratch = Scratch(total_bytes // 5)
        self.remote_scratch = Scratch(total_bytes // 5)
        self.op_scratch = Scratch(total_bytes // 5)
        self._reservations: dict[object, int] = {}
        self._reserved_bytes = 0
        self.buffer_bytes = self._snapshot_bytes = 0
        self.memos = LRU[Any](min(max(total_bytes // 16, LEAST_MEMO_BYTES), MOST_MEMO_BYTES))
        """Headers, parsed footers and the results of scans."""
        self._lock = threading.RLock()
        self.resize(total_bytes)

    def resize(self, total_bytes: int) -> None:
        """An embedded server's share changes as it runs. What is in use stays until it is next given up."""
        self.total_bytes = total_bytes
        for scratch in self.local_scratch, self.remote_scratch, self.op_scratch:
            scratch.limit_bytes = total_bytes // 5
        self.part_bytes = min(max(total_bytes // 64, 256 * KIB), 64 * MIB)
        """The most that is decoded in one go."""
        self.chunk_bytes = min(max(total_bytes // 128, 64 * KIB), 8 * MIB)
        """Small steps travel together up to this size."""
        allocator.keep_for_reuse(min(total_bytes // 12, 128 * MIB))

    @property
    def shared_bytes(self) -> int:
        """For blocks and buffers. They always get a fifth, however much else is asked for."""
        peak = self.local_scratch.peak_bytes + self.remote_scratch.peak_bytes + self.op_scratch.peak_bytes
        scratch = min(max(peak, self.total_bytes // 5), self.total_bytes // 2)
        needed = scratch + self._reserved_bytes + self._snapshot_bytes + self.memos.size
        return max(self.total_bytes - needed, self.total_bytes // 5)

    @property
    def block_limit(self) -> int:
        """Blocks always leave room for the buffers of a stream that has yet to start."""
        return max(0, self.shared_bytes - max(self.buffer_bytes, self.total_bytes // 10))

    @property
    def op_cache_limit(self) -> int:
        """The op cache grows until it and the blocks hold this much, so small changes do not push it back."""
        return max(0, self.block_limit - self.total_bytes // 32)

    def largest_chunk(self, streams: int = 1, prefetch: int = 1) -> int:
        """For a client that takes all it can get: a chunk costs as much Python as copying several MiB."""
        in_flight = min(self.total_bytes // (8 * max(streams, 1)), 256 * MIB)
        return max(self.chunk_bytes, in_flight // max(prefetch, 4))

    def reserve(self, owner: object, nbytes: int) -> None:
        """Set this much aside, in place of what `owner` had before."""
        with self._lock:
            self._reservations[owner] = nbytes
            self._reserved_bytes = min(sum(self._reservations.values()), self.total_bytes // 2)

    def release(self, owner: object) -> None:
        with self._lock:
            self.reserve(owner, 0)
            del self._reservations[owner]
            if not self._reservations:
                for scratch in self.local_scratch, self.remote_scratch, self.op_scratch:
                    scratch.peak_bytes = 0

    def count_while_alive(self, snapshot: object, nbytes: int) -> None:
        self._count_snapshot(nbytes)
        weakref.finalize(snapshot, self._count_snapshot, -nbytes)

    def _count_snapshot(self, nbytes: int) -> None:
        with self._lock:
            self._snapshot_bytes += nbytes

    def count_buffer(self, nbytes: int) -> None:
        with self._lock:
            self.buffer_bytes += nbytes
