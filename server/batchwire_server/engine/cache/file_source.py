"""A dataset's files as a source of rows: read row by row, from maps, or through the block cache."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Rows
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire_server.base import counters
from batchwire_server.base.layout import Blocks
from batchwire_server.base.limits import MIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.base.source import Hold, Joiner, RowSource
from batchwire_server.base.threads import FairPool
from batchwire_server.engine.cache.blocks import Block, BlockCache
from batchwire_server.engine.cache.mapped_hold import MappedHold, WarmingHold
from batchwire_server.engine.cache.parts import Gatherer, Part
from batchwire_server.engine.cache.read_policy import ReadPath, cache_block_rows, choose_read_path
from batchwire_server.formats.marked_rows import read_marked
from batchwire_server.formats.reader import PAGE_BYTES, PARTS_FETCHED, Reader, counted, runs
from batchwire_server.storage import File, Storage
from batchwire_server.storage.stores import top_folder

VERIFIED_PER_CHUNK = 8
POLL_S = 0.1
WARM_S = 5.0
"""How long a dataset that is all mapped is taken to be in the page cache, once it was found there."""
REFUSED_S = 1.0
"""How long a dataset whose files could not be mapped waits before it tries again."""
SCRATCH_PARTS = 3  # stored bytes, decoded columns and packed records
LEAST_BAND_BYTES = 16 * MIB  # however small the budget


@dataclass(frozen=True)
class LoadingResources:
    """What all file sources share."""

    storage: Storage
    cache: BlockCache
    local_pool: FairPool
    remote_pool: FairPool


class Verifier:
    """Cached blocks are never read again, so their local files take turns at being looked at."""

    def __init__(self, storage: Storage, files: Sequence[File], first: int = 0) -> None:
        self.storage, self.files, self._turn = storage, files, itertools.count(first)

    def verify(self) -> None:
        if count := min(VERIFIED_PER_CHUNK, len(self.files)):
            self.storage.verify([self.files[next(self._turn) % len(self.files)] for _ in range(count)])


class FileSource(RowSource):
    """One dataset's files, as the engine reads them. Its `OpenDataset` owns it, and all its streams share it.

    Streams' threads call `hold`. The loading pools call `scratch_bytes` and `parts`, for the block cache.
    """

    def __init__(
        self, reader: Reader, files: Sequence[File], key: Hashable, loading: LoadingResources
    ) -> None:
        """Sources with equal `key`s have the same rows, and share blocks."""
        self.reader, self._key, self._loading = reader, key, loading
        self.columns, self.layout = reader.columns, reader.layout
        self.groups = ColumnGroups(reader.columns)
        self.blocks = Blocks(self.layout, cache_block_rows(self.layout))
        budget = loading.cache.budget
        self.scratch = budget.remote_scratch if self.layout.remote else budget.local_scratch
        self.verifier = Verifier(loading.storage, [file for file in files if not file.remote])
        self.buckets = frozenset(top_folder(file.uri) for file in files if file.remote) or None
        self._storage_s = self._load_s = 1e-9
        self._warm_until = self._refused_until = 0.0
        self.parts_loaded = 0

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Hold:
        if mapped := self._hold_mapped(starts, stops, owner, read_ahead=first is None):
            return mapped
        path = self.read_path(read_ahead=first is None, wanted_share=self._wanted_share(starts, stops))
        if path is ReadPath.ROW_BY_ROW:
            return RowByRowHold(self)
        numbers = self.blocks.of_ranges(starts, stops)
        if first is not None:
            urgent = np.isin(numbers, self.blocks.of_rows(first))
            numbers = np.concatenate([numbers[urgent], numbers[~urgent]])
        cache, sizes = self._loading.cache, self.block_bytes(*self.blocks.bounds(numbers)).tolist()
        if path is not ReadPath.BLOCKS and not cache.fits(self._key, numbers.tolist(), sizes, owner):
            return RowByRowHold(self)
        pool = self._loading.remote_pool if self.layout.remote else self._loading.local_pool
        blocks = cache.pin(self._key, numbers.tolist(), sizes, self, pool, owner)
        by_number = dict(zip(numbers.tolist(), blocks, strict=True))
        return BlockHold(self, cache, by_number, background=path is ReadPath.BLOCKS_IN_BACKGROUND)

    def _hold_mapped(
        self, starts: np.ndarray, stops: np.ndarray, owner: object, *, read_ahead: bool
    ) -> Hold | None:
        """None unless the read policy wants maps for these rows, and they can be had."""
        maps, now = self.reader.maps, time.monotonic()
        if maps is None or self.read_path(mappable=now >= self._refused_until) is not ReadPath.MAPPED:
            return None
        if len(maps.blocks) == self.blocks.count and now < self._warm_until:
            return MappedHold(self.reader)  # there is nothing more to map, or to count
        numbers = self.blocks.of_ranges(starts, stops)
        block_starts, block_stops = self.blocks.bounds(numbers)
        by_block = self.reader.extents(block_starts, block_stops)
        extents, sizes = by_block.swapaxes(0, 1).reshape(-1, 3), by_block[:, :, 2].sum(axis=1)
        most_bytes = self._loading.cache.budget.total_bytes
        path_if = functools.partial(
            self.read_path,
            read_ahead=read_ahead,
            wanted_share=int((stops - starts).sum()) / max(1, int((block_stops - block_starts).sum())),
            mappable=int(sizes.sum()) <= most_bytes,
        )
        if path_if(cold=False) is not ReadPath.MAPPED:
            return None
        # Files are mapped before they are probed, since that is what tells a network file system.
        blocks = {} if read_ahead else dict(zip(numbers.tolist(), sizes.tolist(), strict=True))
        if not maps.admit(np.unique(extents[:, 0]).tolist(), blocks, most_bytes):
            self._refused_until = now + REFUSED_S
            return None
        cold = maps.is_cold(extents)
        self._warm_until = 0.0 if cold else now + WARM_S
        match path_if(cold=cold):
            case ReadPath.MAPPED:
                return MappedHold(self.reader)
            case ReadPath.MAPPED_ONCE_WARM:
                return WarmingHold(self.reader, maps, extents, self._loading.local_pool, owner)
        return None

    def read_path(
        self,
        *,
        region_saves: bool = False,
        read_ahead: bool = False,
        wanted_share: float = 1.0,
        mappable: bool = False,
        cold: bool = False,
    ) -> ReadPath:
        layout, maps, budget = self.layout, self.reader.maps, self._loading.cache.budget
        cached_row_bytes = layout.row_bytes if self.groups.others else self.groups.stride
        return choose_read_path(
            random_access=self.reader.random_access,
            remote=layout.remote,
            row_bytes=layout.row_bytes,
            file_per_row=self.reader.file_per_row,
            region_saves=region_saves,
            read_ahead=read_ahead,
            wanted_share=wanted_share,
            outgrows_cache=layout.rows * cached_row_bytes > budget.block_limit,
            mappable=mappable,
            outgrows_maps=layout.rows * layout.row_bytes > budget.total_bytes or bool(maps and maps.too_many),
            cold=cold,
        )

    def locate(self, row: int) -> str:
        return self.reader.locate(row)

    def verify(self) -> None:
        self.verifier.verify()

    def gatherer(self, parts: Sequence[Part]) -> Gatherer:
        return Gatherer(self.groups, parts, self._loading.cache.budget.total_bytes)

    def scratch_bytes(self, number: int) -> int:
        part_bytes = self._loading.cache.budget.part_bytes
        section, start, stop = self._bounds(number)
        block_bytes = int(self.block_bytes(np.array([start]), np.array([stop]))[0])
        if not self.layout.sequential:
            if block_bytes > part_bytes:  # and so may one row be
                rows = np.arange(start, stop) if self.groups.others else np.array([start])
                part_bytes = max(part_bytes, int(self.block_bytes(rows, rows + 1).max()))
            return SCRATCH_PARTS * min(block_bytes, part_bytes)
        if costs := self.reader.column_costs(section):
            block_bytes = sum(cost.decoded_bytes for cost in costs.values())
            pages = max(sum(costs[name].held_bytes for name in band) for band in self._bands(section))
        else:
            pages = min(block_bytes, PAGE_BYTES * len(self.columns))
        return (
            SCRATCH_PARTS * min(block_bytes, part_bytes)
            + min(block_bytes, PARTS_FETCHED * part_bytes)
            + pages
        )

    def parts(self, number: int, spill: Callable[[Part], Part]) -> Iterator[Part]:
        began, storage_before = time.perf_counter(), counters.storage_seconds()
        section, start, stop = self._bounds(number)
        part_bytes, bands = self._loading.cache.budget.part_bytes, self._bands(section)
        if len(bands) > 1:
            decoded = self._read_in_bands(section, bands, spill)
        else:
            base = int(self.layout.section_starts[section])
            decoded = read_marked(self.reader, section, start - base, stop - base, part_bytes)
        for first, rows in counted(self.reader, decoded, start, stop):
            part = Part.pack(self.groups, rows, first)
            del rows
            self.parts_loaded += 1
            yield part
        self._storage_s += counters.storage_seconds() - storage_before
        self._load_s += time.perf_counter() - began
        self.storage_share = min(1.0, self._storage_s / self._load_s)

    def _wanted_share(self, starts: np.ndarray, stops: np.ndarray) -> float:
        """How much of the blocks that these ranges touch lies in them. It matters only over a network."""
        if not self.layout.remote:
            return 1.0
        block_starts, block_stops = self.blocks.bounds(self.blocks.of_ranges(starts, stops))
        return int((stops - starts).sum()) / max(1, int((block_stops - block_starts).sum()))

    def _bounds(self, number: int) -> tuple[int, int, int]:
        """A block's section, its first row, and the row after its last."""
        starts, stops = self.blocks.bounds(np.array([number]))
        return int(self.layout.section_of(starts)[0]), int(starts[0]), int(stops[0])

    def block_bytes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        if not self.groups.others:
            return (stops - starts) * self.groups.stride
        if (sizes := self.reader.sizes(starts, stops)) is None:
            return (stops - starts) * self.layout.row_bytes  # the cache corrects it as the block loads
        return (stops - starts) * self.groups.stride + sizes

    def _bands(self, section: int) -> list[list[str]]:
        """The columns to decode together: all of them, unless their decoders would take too much memory."""
        total_bytes, costs = self._loading.cache.budget.total_bytes, self.reader.column_costs(section)
        names, held = list(costs), np.array([cost.held_bytes for cost in costs.values()])
        if held.sum() - held.max(initial=0) <= max(total_bytes // 3, 2 * LEAST_BAND_BYTES):
            return [names]
        return [names[run] for run in runs(held, max(total_bytes // 8, LEAST_BAND_BYTES))]

    def _read_in_bands(
        self, section: int, bands: Sequence[Sequence[str]], spill: Callable[[Part], Part]
    ) -> Iterator[Rows]:
        """Decode each band of columns to disk in turn, and then read them back side by side."""
        part_bytes, count = self._loading.cache.budget.part_bytes, int(self.layout.section_rows[section])
        gatherers = []
        for names in bands:
            reader, parts, at = self.reader.narrowed(names), [], 0
            groups = ColumnGroups(reader.columns)
            for rows in reader.read(section, 0, count, part_bytes):
                parts.append(spill(Part.pack(groups, rows, at)))
                at += parts[-1].count
                self.parts_loaded += 1
            gatherers.append(Gatherer(groups, parts))
        numbers = np.arange(count)
        sizes = sum((each.sizes(numbers) for each in gatherers), np.full(count, self.groups.stride))
        for run in runs(sizes, part_bytes):
            yield {name: values for each in gatherers for name, values in each.take(numbers[run], {}).items()}


class RowByRowHold(Hold):
    """Keeps nothing: each row is read from its file into its place."""

    def __init__(self, source: FileSource) -> None:
        self._reader, self.waits_for = source.reader, source.buckets or frozenset()

    def sizes(self, rows: np.ndarray) -> np.ndarray | int:
        return 0 if (sizes := self._reader.sizes(rows, rows + 1)) is None else sizes

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        return self._reader.take(rows, out)


class BlockHold(Hold):
    """Keeps some blocks pinned in the cache. A stream's thread waits on it, and pool threads take from it."""

    def __init__(
        self, source: FileSource, cache: BlockCache, blocks: dict[int, Block], *, background: bool
    ) -> None:
        self._source, self._cache, self._blocks, self._background = source, cache, blocks, background
        self._pinned = list(blocks.values())
        self._whole: Gatherer | None = None
        self._awaited: list[Block] = []

    def wait(self, rows: np.ndarray, progress: Progress) -> None:
        if self._whole:
            return
        loaded = self._source.parts_loaded
        self._awaited = [] if self._background else self._blocks_of(rows)
        for block in self._awaited:
            while not block.done.wait(POLL_S):
                progress.check()
                if loaded != self._source.parts_loaded:
                    loaded = self._source.parts_loaded
                    progress.advance()
        if all(block.parts is not None for block in self._blocks.values()):
            self._whole = self._gatherer(list(self._blocks.values()))

    def sizes(self, rows: np.ndarray) -> np.ndarray | int:
        if not self._source.groups.others:
            return 0
        if self._whole:
            return self._whole.sizes(rows)
        blocks = self._awaited
        if not blocks or any(block.parts is None for block in blocks):
            return RowByRowHold(self._source).sizes(rows)
        return self._gatherer(blocks).sizes(rows)

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        self._source.verify()
        if self._whole:
            return self._whole.take(rows, out)
        if self._background:
            return self._source.reader.take(rows, out)
        blocks = self._blocks_of(rows)
        for error in (block.error for block in blocks if block.error):
            if isinstance(error, DataError) and self._source.reader.random_access:
                return self._source.reader.take(rows, out)  # which can tell bad rows from their neighbours
            raise error
        return self._gatherer(blocks).take(rows, out)

    def joiner(self) -> Joiner | None:
        return BlockHold._join if self._whole else None

    @staticmethod
    def _join(holds: Sequence["BlockHold"], firsts: Sequence[int]) -> Hold:
        parts = [
            part.moved(first)
            for hold, first in zip(holds, firsts, strict=True)
            for block in hold._blocks.values()
            for part in block.parts or ()
        ]
        source, files = holds[0]._source, [file for hold in holds for file in hold._source.verifier.files]
        # It may not last a whole round, so it must not always start at the same file.
        verifier = Verifier(source.verifier.storage, files, random.randint(0, len(files)))
        return JoinedBlocks(source, parts, verifier)

    def release(self) -> None:
        pinned, self._pinned = self._pinned, []
        self._cache.unpin(pinned)

    def _blocks_of(self, rows: np.ndarray) -> list[Block]:
        return [self._blocks[number] for number in np.unique(self._source.blocks.of_rows(rows)).tolist()]

    def _gatherer(self, blocks: list[Block]) -> Gatherer:
        return self._source.gatherer([part for block in blocks for part in block.parts or ()])


class JoinedBlocks(Hold):
    """The loaded blocks of several `BlockHold`s, which keep them pinned."""

    def __init__(self, member: FileSource, parts: Sequence[Part], verifier: Verifier) -> None:
        self._gatherer, self._verifier = member.gatherer(parts), verifier
        self._varying = bool(member.groups.others)

    def sizes(self, rows: np.ndarray) -> np.ndarray | int:
        return self._gatherer.sizes(rows) if self._varying else 0

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        self._verifier.verify()
        return self._gatherer.take(rows, out)
