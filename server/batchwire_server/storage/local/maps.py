"""Which local files are mapped, and for how long.

A map is only ever a quicker way to the page cache. Whenever it fails, the caller reads the same rows with
`Storage.read_ranges`, which gives them or says what is wrong.
"""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from batchwire_server.base import allocator, counters
from batchwire_server.base.kernel.maps import CopyOutcome, MapTable
from batchwire_server.storage.files import File
from batchwire_server.storage.local import page_cache

UNUSED_S = 30.0
"""Maps are let go after this long without a copy. Until then a deleted file keeps its space on disk."""
IN_USE_S = 1.0
"""Maps that were used this recently are not let go to make room for more files."""
MOST_MAPS = 16_384


def _most_maps() -> int:
    """A quarter of what Linux allows a process. Threads, segments and malloc need the rest."""
    try:
        return min(MOST_MAPS, int(Path("/proc/sys/vm/max_map_count").read_text()) // 4)
    except (OSError, ValueError):
        return MOST_MAPS


class FileMaps:
    """The maps of one reader's files, which go when it does. Any thread may call it."""

    def __init__(self, files: Sequence[File], manager: "MapManager") -> None:
        self.files, self._manager = files, manager
        self.table: MapTable | None = None
        self.reserved: set[int] = set()
        """The files that are in that table, or about to be."""
        self.blocks: dict[int, int] = {}
        """The bytes of each block that has been admitted to this table, and so may be resident."""
        self.nbytes = 0
        self.used_at = 0.0
        self._mapping = threading.Lock()

    @property
    def too_many(self) -> bool:
        """Whether its files could never all be mapped at once."""
        return len(self.files) > self._manager.most_maps

    def admit(self, numbers: Sequence[int], blocks: dict[int, int], most_bytes: int) -> bool:
        """Map these files, to read these blocks. False if some file cannot be mapped.

        `blocks` gives bytes by any numbering of the caller's. Once all the server's come to over
        `most_bytes`, the maps used longest ago are let go.
        """
        return self._manager.admit(self, numbers, blocks, most_bytes)

    def copy_rows(self, sections: np.ndarray, rows: np.ndarray, out: np.ndarray) -> bool:
        """As `MapTable.copy`. After False the caller must fill all of `out` in another way."""
        self.used_at = time.monotonic()
        allocator.about_to_fill(out)
        with counters.waiting_for_storage():
            table = self.table
            outcome = CopyOutcome.UNMAPPED if table is None else table.copy(sections, rows, out)
            if outcome is CopyOutcome.UNMAPPED:  # they were let go under a hold
                numbers = np.unique(sections[sections[:, 0].searchsorted(rows, "right") - 1, 2])
                if (table := self._manager.map_again(self, numbers.tolist())) is not None:
                    outcome = table.copy(sections, rows, out)
        if outcome is CopyOutcome.COPIED:
            counters.add("local_bytes", out.nbytes)
        elif outcome is CopyOutcome.CHANGED:
            self.drop()
        return outcome is CopyOutcome.COPIED

    def is_cold(self, extents: np.ndarray) -> bool:
        """Whether the page cache lacks some of these, going by a sample. Each is (file, offset, length)."""
        return page_cache.is_cold(self.files, extents)

    def warm(self, extents: np.ndarray) -> None:
        """Have these read into the page cache."""
        page_cache.load(self.files, extents)

    def map_into(self, table: MapTable, numbers: Sequence[int]) -> bool:
        """Map these files once the manager has made room. False at the first that cannot be mapped."""
        with self._mapping:
            for number in numbers:
                if number in table:
                    continue
                file = self.files[number]
                if not table.add(number, os.fsencode(file.uri), (file.size, file.modified_ns, file.inode)):
                    self.reserved -= {each for each in numbers if each not in table}
                    return False
        return True

    def drop(self) -> None:
        """Let go of all the maps. The files are unmapped as soon as the copies under way have ended."""
        self.reserved, self.blocks, self.nbytes = set(), {}, 0
        self.table = None


class MapManager:
    """Bounds the maps of all readers: their number, the bytes that they add to RSS, and their idle time.

    `Storage` owns one. While there are maps, a thread of its own looks for unused ones.
    """

    def __init__(self) -> None:
        self.most_maps = _most_maps()
        self._readers: weakref.WeakSet[FileMaps] = weakref.WeakSet()
        # Totals that may be too high, since maps go without telling. They are counted again at a limit.
        self._maps = self._bytes = 0
        self._watching = False
        self._lock = threading.Lock()

    def admit(self, maps: FileMaps, numbers: Sequence[int], blocks: dict[int, int], most_bytes: int) -> bool:
        with self._lock:
            maps.used_at = time.monotonic()
            if self._bytes + _new_bytes(maps, blocks) > most_bytes:
                # A little more than is needed, or each source of a large mix would count them all again.
                for other in self._by_last_use():
                    if self._bytes + _new_bytes(maps, blocks) <= most_bytes * 7 // 8:
                        break
                    self._drop(other)
            if self._maps + len(_unmapped(maps, numbers)) > self.most_maps:
                for other in self._by_last_use():
                    if self._maps + len(_unmapped(maps, numbers)) <= self.most_maps:
                        break
                    if other is maps or maps.used_at - other.used_at > IN_USE_S:
                        self._drop(other)
            table = self._reserve(maps, numbers)
        if table is None or not maps.map_into(table, numbers):
            return False
        with self._lock:
            more = _new_bytes(maps, blocks)
            maps.blocks.update(blocks)
            maps.nbytes += more
            self._bytes += more
        return True

    def map_again(self, maps: FileMaps, numbers: Sequence[int]) -> MapTable | None:
        """A table that has these files, if there is room for them without letting any go."""
        with self._lock:
            table = self._reserve(maps, numbers)
        return table if table is not None and maps.map_into(table, numbers) else None

    def _reserve(self, maps: FileMaps, numbers: Sequence[int]) -> MapTable | None:
        """Count these files as mapped. They are opened outside the lock, as a network's may hang."""
        more = _unmapped(maps, numbers)
        if self._maps + len(more) > self.most_maps or not self._start_watching():
            return None
        if (table := maps.table) is None:
            table = maps.table = MapTable(len(maps.files))
            self._readers.add(maps)
        maps.reserved |= more
        self._maps += len(more)
        return table

    def _by_last_use(self) -> list[FileMaps]:
        """The readers that have maps. It also corrects the totals."""
        readers = [maps for maps in self._readers if maps.table is not None]
        self._maps = sum(len(maps.reserved) for maps in readers)
        self._bytes = sum(maps.nbytes for maps in readers)
        return sorted(readers, key=lambda maps: maps.used_at)

    def _drop(self, maps: FileMaps) -> None:
        self._maps -= len(maps.reserved)
        self._bytes -= maps.nbytes
        maps.drop()

    def _start_watching(self) -> bool:
        """Start the thread that drops idle maps, unless it runs. False if the system has none to spare."""
        if not self._watching:
            try:
                threading.Thread(target=self._watch, name="batchwire-maps", daemon=True).start()
            except RuntimeError:
                return False
            self._watching = True
        return True

    def _watch(self) -> None:
        while self._drop_unused():
            time.sleep(UNUSED_S / 6)

    def _drop_unused(self) -> bool:
        """Drop the maps that have been idle for too long, and return whether any are left."""
        with self._lock:
            self._watching = False
            for maps in self._by_last_use():
                if time.monotonic() - maps.used_at > UNUSED_S:
                    self._drop(maps)
                else:
                    self._watching = True
            return self._watching


def _new_bytes(maps: FileMaps, blocks: dict[int, int]) -> int:
    return sum(blocks[number] for number in blocks.keys() - maps.blocks.keys())


def _unmapped(maps: FileMaps, numbers: Sequence[int]) -> set[int]:
    return set(numbers) - maps.reserved
