"""Decoded blocks, shared by all streams. It knows nothing of shuffling.

A block that a window needs is *pinned*: it stays, in memory if there is room and on disk if not.
Any other block stays in memory until the room is wanted, least recently used first. When that
is not enough, idle streams unpin theirs. A *spent* block, which is unlikely to be read again, goes as soon as
any other loads, so that the new one gets its pages: fresh ones cost as much as filling them.

What ops keep, in the `op_cache`, has the memory that blocks leave. It gives way to every block that a job may
still want, and outlasts only *spare* ones: those of jobs that have ended, and local ones that it replaces.
"""

import contextlib
import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from batchwire import LimitExceeded
from batchwire_server.base import allocator, counters
from batchwire_server.base.threads import FairPool
from batchwire_server.base.tracebacks import detached
from batchwire_server.engine.cache.budget import Budget, Scratch
from batchwire_server.engine.cache.idle_streams import IdleStreams
from batchwire_server.engine.cache.op_cache import IDLE_S, OpCache
from batchwire_server.engine.cache.parts import Part
from batchwire_server.engine.cache.spill import Spill

OVERHEAD_BYTES = 2048  # of a block's Python objects, so that tiny blocks cannot pile up uncounted
OP_SHARES = 64  # an op's scratch is counted from this share of the budget on


class BlockLoad(NamedTuple):
    scratch_bytes: int
    parts: Callable[[Callable[[Part], Part]], Iterator[Part]]
    """Reads the block. It is given a function that spills what it will need again."""


class BlockLoader(Protocol):
    """What the cache calls, on a pool's thread, for a block that it lacks."""

    scratch: Scratch
    buckets: frozenset[str] | None
    """Those that loading waits for."""

    def prepare(self, name: Any) -> BlockLoad:
        """For the block of this name."""


@dataclass(eq=False, slots=True)
class Block:
    """One entry of the `BlockCache`, which changes it only under its lock. Holds wait for `done`."""

    key: tuple[Hashable, Any]
    expected_bytes: int
    """A guess until it is loaded, and then its real size."""
    owner: object = None
    """While it loads, the last to have pinned it, who must not be made to give way to it."""
    pins: int = 0
    memory_bytes: int = 0
    spilled: bool = False
    parts: list[Part] | None = None
    error: Exception | None = None
    done: threading.Event = field(default_factory=threading.Event)


class BlockCache:
    """The engine has one. Streams pin and unpin from their own threads, and pools' threads load."""

    def __init__(self, budget: Budget, spill: Spill) -> None:
        self.budget, self._spill = budget, spill
        self._blocks: dict[tuple[Hashable, Any], Block] = {}
        self._unpinned: OrderedDict[Block, float] = OrderedDict()  # and since when
        self._spent: dict[Block, None] = {}
        """Those of the unpinned that are spent, the oldest first."""
        self._block_bytes = self._pinned_bytes = 0
        self.idle_streams = IdleStreams()
        self._lock = threading.Lock()
        self.op_cache = OpCache(budget, self._lock, self._evict_spare_to)

    @property
    def memory_bytes(self) -> int:
        """Of blocks and the op cache."""
        with self._lock:
            return self._block_bytes + self.op_cache.memory_bytes

    def fits(self, dataset: Hashable, names: Sequence[Hashable], sizes: Sequence[int], owner: object) -> bool:
        """Whether memory could hold these blocks beside all that must stay pinned."""
        with self._lock:
            wanted = 0
            for name, size in zip(names, sizes, strict=True):
                block = self._blocks.get((dataset, name))
                wanted += size if block is None else 0 if block.pins else block.expected_bytes
        if wanted > self.budget.shared_bytes:
            return False
        return not wanted or self._insist(
            owner, lambda: self._pinned_bytes + wanted <= self.budget.block_limit
        )

    def pin(
        self,
        dataset: Hashable,
        names: Sequence[Hashable],
        sizes: Sequence[int],
        loader: BlockLoader,
        pool: FairPool,
        owner: object,
    ) -> list[Block]:
        """Pin blocks, and load those that are missing in this order, once for all who want them."""
        blocks, missing = [], []
        with self._lock:
            for name, size in zip(names, sizes, strict=True):
                if (block := self._blocks.get((dataset, name))) is None:
                    block = self._blocks[dataset, name] = Block((dataset, name), size)
                    missing.append(block)
                elif not block.pins:
                    self._unpinned.pop(block, None)
                    self._spent.pop(block, None)
                    counters.add("cache_hits")
                self._pinned_bytes += 0 if block.pins else block.expected_bytes
                block.pins += 1
                block.owner = None if block.done.is_set() else owner
                blocks.append(block)
        counters.add("cache_misses", len(missing))
        for block in missing:
            pool.submit(owner, functools.partial(self._load, block, loader), waits_for=loader.buckets)
        return blocks

    def unpin(self, blocks: Sequence[Block], spent: Sequence[Block] = ()) -> None:
        with self._lock:
            for block in blocks:
                block.pins -= 1
                if not block.pins:
                    self._pinned_bytes -= block.expected_bytes
                    self._settle(block)
            self._spent.update((block, None) for block in spent if block in self._unpinned)

    def make_room(self, buffer_bytes: int = 0, owner: object = None) -> bool:
        """Evict blocks for a new outgoing buffer. False if the budget has no room for it even so."""
        budget = self.budget
        return self._insist(
            owner, lambda: self._evict_to(budget.shared_bytes - budget.buffer_bytes - buffer_bytes)
        )

    @contextlib.contextmanager
    def op_scratch(self, nbytes: int) -> Iterator[bool]:
        """`RowContext.scratch`."""
        if nbytes <= self.budget.total_bytes // OP_SHARES:
            yield False
            return
        with self.budget.op_scratch.borrow(nbytes):
            self.make_room()
            yield True

    def _insist(self, owner: object, attempt: Callable[[], bool]) -> bool:
        """Whether `attempt`, made under the lock, succeeds by the time every idle stream has given way."""
        reclaimed = True
        while True:
            with self._lock:
                if (succeeded := attempt()) or not reclaimed:
                    return succeeded
            reclaimed = self.idle_streams.reclaim(owner)  # if not, another thread may just have done so

    def _load(self, block: Block, loader: BlockLoader) -> None:
        parts, name, real_bytes = [], block.key[1], 0
        try:
            if self._abandon(block):
                return
            load = loader.prepare(name)
            with loader.scratch.borrow(load.scratch_bytes, loader.buckets):
                if self._abandon(block):
                    return
                self._evict_spent(block.expected_bytes)
                self.make_room(owner=block.owner)
                for part in load.parts(functools.partial(self._spilled, block)):
                    real_bytes += part.memory_bytes
                    parts.append(self._kept(block, part))
                    del part  # before the next is decoded
                    if block.spilled and self._abandon(block):
                        return
                if block.spilled:
                    allocator.trim()
            block.parts = parts
        except Exception as error:
            block.error = detached(error)
        finally:
            with self._lock:
                self._pinned_bytes += real_bytes - block.expected_bytes if block.pins else 0
                block.expected_bytes, block.owner = real_bytes, None
                block.done.set()
                self._settle(block)

    def _evict_spent(self, nbytes: int) -> None:
        with self._lock:
            while nbytes > 0 and self._spent:
                del self._unpinned[block := next(iter(self._spent))]
                nbytes -= block.memory_bytes
                self._forget(block)

    def _kept(self, block: Block, part: Part) -> Part:
        """The part in memory if room can be found there, or else on disk."""
        admit = functools.partial(self._admit, block, part.memory_bytes + OVERHEAD_BYTES)
        if self._insist(block.owner, admit):
            return part
        try:
            part = self._spilled(block, part)
        except LimitExceeded:
            # What has given way for the disk's sake may have been in memory.
            if self._insist(block.owner, admit):
                return part
            raise
        block.spilled = True
        return part

    def _spilled(self, block: Block, part: Part) -> Part:
        with contextlib.suppress(LimitExceeded):
            return part.spilled(self._spill)
        self.idle_streams.reclaim_all(block.owner)
        return part.spilled(self._spill)

    def _abandon(self, block: Block) -> bool:
        with self._lock:
            if not block.pins:
                self._forget(block)
            return not block.pins

    def _admit(self, block: Block, nbytes: int) -> bool:
        if not self._evict_to(self.budget.block_limit - nbytes):
            return False
        block.memory_bytes += nbytes
        self._block_bytes += nbytes
        return True

    def _settle(self, block: Block) -> None:
        """Keep or drop a block whose loading or last pin has ended."""
        if not block.done.is_set():
            return
        if block.parts is None or (block.spilled and not block.pins):
            self._forget(block)  # so the next to want a failed block tries again
        elif not block.pins:
            self._unpinned[block] = time.monotonic()

    def _evict_to(self, limit: int) -> bool:
        if (kept := self.op_cache.memory_bytes) and self._block_bytes + kept > limit:
            kept = self.op_cache.shrink_to(limit - self._block_bytes, idle_s=IDLE_S)
            self.op_cache.shrink_to(limit - self._evict_spare_to(limit - kept))
        while self._block_bytes > limit and self._unpinned:
            self._forget(self._unpinned.popitem(last=False)[0])
        return self._block_bytes <= limit

    def _evict_spare_to(self, limit: int) -> int:
        """Returns what blocks hold then."""
        if self._block_bytes > limit and self._unpinned:
            since = time.monotonic() - IDLE_S
            wanted = {block.key[0] for block in self._blocks.values() if block.pins}
            wanted |= {block.key[0] for block, unpinned_at in self._unpinned.items() if unpinned_at > since}
            wanted -= self.op_cache.replaced()
            for block in [block for block in self._unpinned if block.key[0] not in wanted]:
                if self._block_bytes <= limit:
                    break
                del self._unpinned[block]
                self._forget(block)
        return self._block_bytes

    def _forget(self, block: Block) -> None:
        if self._blocks.get(block.key) is block:
            del self._blocks[block.key]
        self._spent.pop(block, None)
        self._block_bytes -= block.memory_bytes
        block.memory_bytes = 0
