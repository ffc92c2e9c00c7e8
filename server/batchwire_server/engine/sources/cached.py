"""Rows from decoded blocks, which the block cache keeps within the memory budget."""

import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchwire import DataError, Unavailable
from batchwire._shared.columns import Rows
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire_server.base import counters
from batchwire_server.base.layout import Blocks
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import Destinations, RowContext, groups
from batchwire_server.base.source import Release, Source, Wrapper, stored_bytes
from batchwire_server.base.threads import FairPool
from batchwire_server.engine.cache.blocks import Block, BlockCache, BlockLoad
from batchwire_server.engine.cache.decoding import BlockRows, decode, scratch_bytes
from batchwire_server.engine.cache.parts import Gatherer, Part
from batchwire_server.engine.sources.concat import Concat
from batchwire_server.formats.capabilities import column_costs
from batchwire_server.storage import File, Storage
from batchwire_server.storage.stores import top_folder

LARGE_ROW_BYTES = 32 * KIB
"""From this size, reading rows one by one costs no more than reading them in blocks."""
SPARSE_SHARE = 0.25
"""A hold that wants less than this of its blocks' rows would waste most of what it fetched."""
KEPT_AT_ONCE_BYTES = 1536 * MIB
"""A larger dataset's blocks stay cached only from their second use on, as one pass is all that it may get."""
VERIFIED_PER_CHUNK = 8
POLL_S = 0.1


@dataclass(frozen=True)
class LoadingResources:
    """What the sources of all datasets share."""

    storage: Storage
    cache: BlockCache
    local_pool: FairPool
    remote_pool: FairPool


class Ranges(NamedTuple):
    """The name of a block that has only these ranges of row numbers, which lie in one section.

    Any other block's name is its number. A window gets such blocks if its own are smaller than the usual
    ones.
    """

    starts: tuple[int, ...]
    stops: tuple[int, ...]


def block_rows(source: Source) -> np.ndarray:
    """For each section, the rows that are loaded together. It is quickest if a shuffle's blocks are the
    same."""
    if isinstance(source, Concat):
        return np.concatenate(list(map(block_rows, source.members)))
    layout = source.layout
    if layout.sequential:
        return layout.section_rows
    return np.full_like(layout.section_rows, (4 * MIB if layout.remote else MIB) // layout.row_bytes)


class Verifier:
    """Cached rows are never read again, so their local files take turns at being checked for changes."""

    def __init__(self, storage: Storage, files: Sequence[File]) -> None:
        self._storage, self._turn = storage, itertools.count()
        self._files = [file for file in files if not file.remote]

    def verify(self) -> None:
        if count := min(VERIFIED_PER_CHUNK, len(self._files)):
            self._storage.verify([self._files[next(self._turn) % len(self._files)] for _ in range(count)])


class Cached(Wrapper):
    """A hold pins its blocks in the cache, whose pools load them through `parts`. `take` gathers from those.

    Where blocks would not pay or do not fit, a hold pins none, and `take` reads from the source inside.
    """

    def __init__(
        self, inner: Source, files: Sequence[File], key: Hashable, loading: LoadingResources
    ) -> None:
        super().__init__(inner)
        self.key, self._loading, self._cache = key, loading, loading.cache
        self.groups, self.blocks = ColumnGroups(self.columns), Blocks(self.layout, block_rows(inner))
        budget = loading.cache.budget
        self.scratch = budget.remote_scratch if self.layout.remote else budget.local_scratch
        self.buckets = frozenset(top_folder(file.uri) for file in files if file.remote) or None
        self._verifier = Verifier(loading.storage, files)
        self._storage_s = self._load_s = 1e-9
        self._parts_loaded = 0
        self._used = np.zeros(self.blocks.count, bool)
        """Whether each block has been in a window that has ended."""
        self._lock = threading.Lock()  # for the next three
        self._held: Counter[Block] = Counter()
        """The blocks of all the streams' present windows. Those that are read ahead are pinned, but not
        here."""
        self._missing: list[Block] = []
        """Those of them that were loading, or had failed, when the gatherer was made."""
        self._gatherer: Gatherer | None = None

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Release | None:
        layout, numbers = self.layout, self.blocks.of_ranges(starts, stops)
        block_starts, block_stops = self.blocks.bounds(numbers)
        share = (stops - starts).sum() / (block_stops - block_starts).sum()
        is_window = (stops - starts).max() > 1  # and not a sampler's single rows
        names: list[int] | list[Ranges]
        if is_window and len(starts) > 1 and share < 0.5 and self._outgrows_cache:
            names, sizes = self._ranges(starts, stops)
        elif share < SPARSE_SHARE and self._reads_singly:
            return None
        else:
            ahead = (
                np.zeros(len(numbers), bool)
                if first is None
                else ~np.isin(numbers, self.blocks.of_rows(first))
            )
            order = ahead.argsort(kind="stable")
            names, sizes = (
                numbers[order].tolist(),
                stored_bytes(self.inner, block_starts, block_stops)[order].tolist(),
            )
        wanted = self.key, names, sizes
        # To spill local rows would only copy one file to another, so it is kept for those that must be held.
        may_spill = layout.remote or not (layout.random_access or first is None)
        if not (may_spill or self._cache.fits(*wanted, owner)):
            return None
        pool = self._loading.remote_pool if layout.remote else self._loading.local_pool
        blocks = self._cache.pin(*wanted, self, pool, owner)
        if first is None:
            return functools.partial(self._cache.unpin, blocks)
        with self._lock:
            self._held.update(blocks)
            self._gatherer = None
        return functools.partial(self._release, blocks, is_window)

    def wait(self, rows: np.ndarray, progress: Progress) -> frozenset[object]:
        layout, missing = self.layout, self._current()[1]
        if missing and (layout.remote or not layout.file_per_row):  # or a block is no quicker than its rows
            began = time.perf_counter()
            for block in self._among(missing, rows):
                self._wait_for(block, progress)
            waited = time.perf_counter() - began
            counters.count_storage_seconds(waited * min(1.0, self._storage_s / self._load_s))
        if self.buckets and self._reads_singly and not self._current()[0].holds(rows):
            return frozenset(self.buckets)
        return frozenset()

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
        gatherer = self._current()[0]
        if self.layout.sequential or gatherer.holds(starts):
            return gatherer.sizes(starts) * (stops - starts)
        return self.inner.sizes(starts, stops)

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        self._verifier.verify()
        try:
            return self._current()[0].take(rows, out)
        except IndexError:
            if (
                not self.layout.random_access
            ):  # Another stream loaded it anew after a fault, and has let it go.
                raise Unavailable("A block failed to load.") from None
        return self.inner.take(rows, out)

    def prepare(self, name: int | Ranges) -> BlockLoad:
        starts, stops = np.array(name) if isinstance(name, Ranges) else self.blocks.bounds(np.array([name]))
        section = int(self.layout.section_of(starts[0]))
        base = int(self.layout.section_starts[section])
        reader, own = (
            self.inner.member_at(section) if isinstance(self.inner, Concat) else (self.inner, section)
        )
        block = BlockRows(reader, own, starts - base, stops - base, column_costs(reader, own))
        return BlockLoad(
            scratch_bytes(block, self._cache.budget), functools.partial(self._parts, block, base)
        )

    def _parts(self, block: BlockRows, base: int, spill: Callable[[Part], Part]) -> Iterator[Part]:
        """`base` is the number here of the first row of the block's section."""
        began, storage_before = time.perf_counter(), counters.storage_seconds()

        def set_aside(part: Part) -> Part:
            self._parts_loaded += 1
            return spill(part)

        for first, rows in decode(block, self._cache.budget, set_aside):
            part = Part.pack(self.groups, rows, base + first)
            del rows
            self._parts_loaded += 1
            yield part
        self._storage_s += counters.storage_seconds() - storage_before
        self._load_s += time.perf_counter() - began

    @property
    def _bytes(self) -> int:
        return self.layout.rows * (self.layout.row_bytes if self.groups.others else self.groups.stride)

    @property
    def _outgrows_cache(self) -> bool:
        return self._bytes > self._cache.budget.block_limit

    @property
    def _reads_singly(self) -> bool:
        """Each request costs a round trip, so single remote rows pay only where their blocks would be of no
        use later."""
        layout = self.layout
        return (
            layout.remote
            and layout.random_access
            and layout.row_bytes >= LARGE_ROW_BYTES
            and self._outgrows_cache
        )

    def _ranges(self, starts: np.ndarray, stops: np.ndarray) -> tuple[list[Ranges], list[int]]:
        """Blocks of just these rows, and their sizes. A sequential section's ranges are decoded together."""
        order = starts.argsort()
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        starts[1:] = np.maximum(starts[1:], stops[:-1])  # A weighted shuffle's ranges may overlap.
        starts, stops = starts[starts < stops], stops[starts < stops]
        numbers, sizes = self.blocks.of_rows(starts), stored_bytes(self.inner, starts, stops)
        own = [places for _, places in groups(numbers if self.layout.sequential else np.arange(len(starts)))]
        names = [Ranges(tuple(starts[at].tolist()), tuple(stops[at].tolist())) for at in own]
        return names, [int(sizes[at].sum()) for at in own]

    def _among(self, blocks: Sequence[Block], rows: np.ndarray) -> Iterator[Block]:
        """Those that hold any of these rows."""
        rows = np.sort(rows)
        names = [block.key[1] for block in blocks]
        numbers = np.array([0 if isinstance(name, Ranges) else name for name in names])
        starts, stops = rows.searchsorted(self.blocks.bounds(numbers))
        for block, name, touched in zip(blocks, names, (starts < stops).tolist(), strict=True):
            if np.diff(rows.searchsorted(name), axis=0).any() if isinstance(name, Ranges) else touched:
                yield block

    def _wait_for(self, block: Block, progress: Progress) -> None:
        loaded = self._parts_loaded
        while not block.done.wait(POLL_S):
            progress.check()
            if loaded != self._parts_loaded:
                loaded = self._parts_loaded
                progress.advance()
        # Reading single rows can tell bad ones from their neighbours.
        if block.error and not (isinstance(block.error, DataError) and self.layout.random_access):
            raise block.error

    def _current(self) -> tuple[Gatherer, list[Block]]:
        """A gatherer of the held blocks that have loaded, and the others."""
        with self._lock:
            if self._gatherer is None or any(block.parts is not None for block in self._missing):
                found = [(block, block.parts) for block in self._held]
                loaded = {block.key[1]: parts for block, parts in found if parts is not None}
                self._missing = list(
                    {block.key: block for block, _ in found if block.key[1] not in loaded}.values()
                )
                parts = [part for own in loaded.values() for part in own]
                self._gatherer = Gatherer(self.groups, parts, self._cache.budget.total_bytes)
            return self._gatherer, self._missing

    def _release(self, blocks: Sequence[Block], is_window: bool) -> None:
        with self._lock:
            for block in blocks:
                self._held[block] -= 1
                if not self._held[block]:
                    del self._held[block]
            self._gatherer, self._missing = None, []
        spent = [block for block in blocks if isinstance(block.key[1], Ranges)]
        # A remote block is dear to load again, so it stays if the whole dataset can.
        if (
            is_window
            and not spent
            and self._bytes > KEPT_AT_ONCE_BYTES
            and (self._outgrows_cache or not self.layout.remote)
        ):
            spent = [block for block in blocks if not self._used[block.key[1]]]
            self._used[[block.key[1] for block in blocks]] = True
        self._cache.unpin(blocks, spent)
