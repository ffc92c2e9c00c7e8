"""Decoded blocks, shared by all streams. It knows nothing of shuffling.

A block that a window needs is *pinned*: it stays, in memory if there is room and on disk if not.
Any other block stays in memory until the room is wanted, least recently used first.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from batchwire_server import allocator, counters
from batchwire_server.engine.budget import Budget
from batchwire_server.engine.parts import Part
from batchwire_server.engine.pool import FairPool
from batchwire_server.engine.spill import Spill
from batchwire_server.tracebacks import detached

OVERHEAD_BYTES = 2048  # of a block's Python objects, so that tiny blocks cannot pile up uncounted


class Load(Protocol):
    def parts(self, number: int) -> Iterator[Part]:
        """Reads the block of this number."""

    def scratch_bytes(self, block_bytes: int) -> int:
        """The memory that reading such a block takes meanwhile."""


@dataclass(eq=False, slots=True)
class Block:
    key: tuple[Hashable, int]
    expected_bytes: int
    pins: int = 0
    memory_bytes: int = 0
    spilled: bool = False
    parts: list[Part] | None = None
    error: Exception | None = None
    done: threading.Event = field(default_factory=threading.Event)


class BlockCache:
    def __init__(self, budget: Budget, spill: Spill) -> None:
        self.budget, self._spill = budget, spill
        self._blocks: dict[tuple[Hashable, int], Block] = {}
        self._unpinned: OrderedDict[Block, None] = OrderedDict()
        self.memory_bytes = self._pinned_bytes = 0
        self._lock = threading.Lock()

    def fits(self, dataset: Hashable, numbers: Sequence[int], sizes: Sequence[int]) -> bool:
        """Whether memory could hold these blocks beside all that are pinned."""
        with self._lock:
            blocks = (self._blocks.get((dataset, number)) for number in numbers)
            wanted = sum(
                size for block, size in zip(blocks, sizes, strict=True) if not (block and block.pins)
            )
            return not wanted or self._pinned_bytes + wanted <= self.budget.block_limit

    def pin(
        self,
        dataset: Hashable,
        numbers: Sequence[int],
        sizes: Sequence[int],
        load: Load,
        pool: FairPool,
        owner: object,
    ) -> list[Block]:
        """Pin blocks, and load those that are missing in this order, once for all who want them."""
        blocks, missing = [], []
        with self._lock:
            for number, size in zip(numbers, sizes, strict=True):
                if (block := self._blocks.get((dataset, number))) is None:
                    block = self._blocks[dataset, number] = Block((dataset, number), size)
                    missing.append(block)
                elif not block.pins:
                    self._unpinned.pop(block, None)
                    counters.add("cache_hits")
                self._pinned_bytes += 0 if block.pins else block.expected_bytes
                block.pins += 1
                blocks.append(block)
        counters.add("cache_misses", len(missing))
        for block in missing:
            pool.submit(owner, functools.partial(self._load, block, load))
        return blocks

    def unpin(self, blocks: Sequence[Block]) -> None:
        with self._lock:
            for block in blocks:
                block.pins -= 1
                if not block.pins:
                    self._pinned_bytes -= block.expected_bytes
                    self._settle(block)

    def make_room(self, buffer_bytes: int = 0) -> bool:
        """Evict blocks for a new outgoing buffer. False if the budget has no room for it even so."""
        with self._lock:
            return self._evict_to(self.budget.shared_bytes - self.budget.buffer_bytes - buffer_bytes)

    def _load(self, block: Block, load: Load) -> None:
        parts = []
        try:
            with self.budget.scratch(load.scratch_bytes(block.expected_bytes)):
                if self._abandon(block):
                    return
                for part in load.parts(block.key[1]):
                    parts.append(part if self._admit(block, part) else part.spilled(self._spill))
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
                block.done.set()
                self._settle(block)

    def _abandon(self, block: Block) -> bool:
        with self._lock:
            if not block.pins:
                self._forget(block)
            return not block.pins

    def _admit(self, block: Block, part: Part) -> bool:
        size = part.memory_bytes + OVERHEAD_BYTES
        with self._lock:
            if not self._evict_to(self.budget.block_limit - size):
                block.spilled = True
                return False
            block.memory_bytes += size
            self.memory_bytes += size
            return True

    def _settle(self, block: Block) -> None:
        """Keep or drop a block whose loading or last pin has ended."""
        if not block.done.is_set():
            return
        if block.parts is None or (block.spilled and not block.pins):
            self._forget(block)  # so the next to want a failed block tries again
        elif not block.pins:
            self._unpinned[block] = None

    def _evict_to(self, limit: int) -> bool:
        while self.memory_bytes > limit and self._unpinned:
            self._forget(self._unpinned.popitem(last=False)[0])
        return self.memory_bytes <= limit

    def _forget(self, block: Block) -> None:
        if self._blocks.get(block.key) is block:
            del self._blocks[block.key]
        self.memory_bytes -= block.memory_bytes
        block.memory_bytes = 0
