"""What ops keep of each row from one epoch to the next, such as an image's decoded and resized pixels.

Every epoch visits every row, so pushing out old rows for new ones would lose each just before its next use.
Each stage's *table* of results therefore fills while there is room and then stays as it is, and gives up what
it took last first.
"""

import threading
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from batchwire_server.engine.cache.budget import Budget

ROW_OVERHEAD_BYTES = 448  # of a row's Python objects
IDLE_S = 60.0
"""What has not been used for this long gives its room to any job that wants it."""
FORGOTTEN_S = 1800.0
"""A table that has not been used for this long is emptied, even if nobody wants the room."""
RETRY_S = 1.0
"""How long a refusal of room stands, for the table that asked and for all that are no smaller."""


class CachedRow(NamedTuple):
    value: np.ndarray
    beside: bytes
    """The row's small columns, where keeping those too saves reading the row at all."""


@dataclass(eq=False)
class _Slab:
    """Many rows' memory in one piece, which is cheap to get and really goes back to the system."""

    memory: np.ndarray
    left_bytes: int
    """Less than is unwritten: the rows' Python objects are paid for by pages that are never touched."""
    written_bytes: int = 0
    rows: list[int] = field(default_factory=list)


class ResultTable:
    """What one stage has kept of one dataset's rows, by row number. Any thread may call it.

    The datasets that use it own it, and its memory goes with the last of them.
    """

    def __init__(self, cache: "OpCache", replaces: Hashable) -> None:
        self._cache, self.replaces = cache, replaces
        self._rows: dict[int, CachedRow] = {}
        self._slabs: list[_Slab] = []
        self.memory_bytes = 0
        self.used_at = time.monotonic()

    def find(self, rows: list[int]) -> list[CachedRow | None]:
        """What is returned stays valid, whatever the table gives up afterwards."""
        self.used_at = time.monotonic()
        return list(map(self._rows.get, rows))

    def has_room(self, nbytes: int) -> bool:
        """Whether a row of this size is worth offering."""
        with self._cache.lock:
            return self._slab_for(nbytes + ROW_OVERHEAD_BYTES) is not None

    def put(self, row: int, value: np.ndarray, beside: bytes) -> None:
        """Keep a copy, if there is room."""
        cost = value.nbytes + len(beside) + ROW_OVERHEAD_BYTES
        with self._cache.lock:
            if row in self._rows or (slab := self._slab_for(cost)) is None:
                return
            copy = np.ndarray(value.shape, value.dtype, slab.memory, slab.written_bytes)
            slab.written_bytes += value.nbytes + -value.nbytes % 64
            slab.left_bytes -= cost
        copy[...] = value
        copy.flags.writeable = False
        with self._cache.lock:
            if slab.left_bytes >= 0 and row not in self._rows:
                self._rows[row] = CachedRow(copy, beside)
                slab.rows.append(row)

    def shrink(self) -> int:
        """Give up the newest slab, under the lock. Returns its size."""
        slab = self._slabs.pop()
        for row in slab.rows:
            del self._rows[row]
        slab.left_bytes = -1  # for a row that is being copied into it
        self.memory_bytes -= slab.memory.nbytes
        return slab.memory.nbytes

    def _slab_for(self, cost: int) -> _Slab | None:
        if self._slabs and self._slabs[-1].left_bytes >= cost:
            return self._slabs[-1]
        largest = self._cache.budget.part_bytes
        # Slabs grow with the table, so that a mix's many small tables hold little that they do not use.
        nbytes = cost * max(1, min(self.memory_bytes // 2, largest) // cost)
        if cost > largest or not self._cache.grant(self, nbytes):
            return None
        self._slabs.append(_Slab(np.empty(nbytes, np.uint8), nbytes))
        self.memory_bytes += nbytes
        return self._slabs[-1]


class OpCache:
    """All the tables. The block cache owns it and shares its lock, since both draw on the same memory."""

    def __init__(self, budget: Budget, lock: threading.Lock, clear_blocks: Callable[[int], int]) -> None:
        """`clear_blocks` evicts spare blocks towards a number of bytes, and returns what blocks then hold."""
        self.budget, self.lock, self._clear_blocks = budget, lock, clear_blocks
        self._tables: weakref.WeakValueDictionary[Hashable, ResultTable] = weakref.WeakValueDictionary()
        self._sweeping = False
        self._refused_until, self._refused_bytes = 0.0, 0

    def table_for(self, key: Hashable, replaces: Hashable = None) -> ResultTable:
        """Equal keys share a table. `replaces` names a dataset whose blocks are worth less than it is."""
        with self.lock:
            return self._tables.setdefault(key, ResultTable(self, replaces))

    # The rest is called under the lock.

    @property
    def memory_bytes(self) -> int:
        return sum(table.memory_bytes for table in self._tables.values()) if self._tables else 0

    def replaced(self) -> set[Hashable]:
        """The datasets whose blocks should give way to the tables in use."""
        since = time.monotonic() - IDLE_S
        return {table.replaces for table in self._tables.values() if table.used_at > since}

    def grant(self, asker: ResultTable, nbytes: int) -> bool:
        """Find room for a slab: from what is idle or spare, or else from tables larger than the asker."""
        if time.monotonic() < self._refused_until and asker.memory_bytes >= self._refused_bytes:
            return False
        limit = self.budget.op_cache_limit - nbytes
        limit -= self._clear_blocks(limit - self.memory_bytes)
        self.shrink_to(limit, idle_s=IDLE_S)
        # By a margin of a slab, or two tables of about one size would take the same room back and forth.
        floor_bytes = asker.memory_bytes + nbytes + self.budget.part_bytes
        if self.shrink_to(limit, floor_bytes=floor_bytes) > limit:
            self._refused_until, self._refused_bytes = time.monotonic() + RETRY_S, asker.memory_bytes
            return False
        if not self._sweeping:
            self._sweeping = True
            threading.Thread(target=self._sweep, name="op cache", daemon=True).start()
        return True

    def shrink_to(self, limit: int, *, idle_s: float = 0.0, floor_bytes: int = 0) -> int:
        """The largest give way first, of those idle so long and above the floor. Returns what all hold."""
        total, since = self.memory_bytes, time.monotonic() - idle_s
        able = [table for table in self._tables.values() if table.used_at <= since or not idle_s]
        while total > limit and able:
            largest = max(able, key=lambda table: table.memory_bytes)
            if largest.memory_bytes <= floor_bytes:
                break
            total -= largest.shrink()
        return total

    def _sweep(self) -> None:
        while True:
            time.sleep(FORGOTTEN_S / 8)
            with self.lock:
                if not self.shrink_to(0, idle_s=FORGOTTEN_S):
                    self._sweeping = False
                    return
