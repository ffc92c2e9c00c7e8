"""A reader behind the block cache. The one place that decides how rows are read."""

import itertools
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batchwire import DataError
from batchwire._columns import Rows
from batchwire_server import counters
from batchwire_server.engine.cache import Block, BlockCache
from batchwire_server.engine.parts import Gatherer, Part, Shape
from batchwire_server.engine.pool import FairPool
from batchwire_server.formats.reader import PARTS_FETCHED, Reader
from batchwire_server.ops.stage import Context
from batchwire_server.order.blocks import Blocks
from batchwire_server.order.grain import LARGE_ROW_BYTES, run_rows
from batchwire_server.progress import Progress
from batchwire_server.rows import Destinations
from batchwire_server.source import Hold, Source
from batchwire_server.storage import File, Storage

VERIFIED_PER_CHUNK = 8
POLL_S = 0.1
SCRATCH_PARTS = 3  # stored bytes, decoded columns and packed records
COLUMN_SCRATCH_BYTES = 2 << 20  # a decompressed page and a dictionary


@dataclass(frozen=True)
class Loading:
    """What all file sources share."""

    storage: Storage
    cache: BlockCache
    local_pool: FairPool
    remote_pool: FairPool


class FileSource(Source):
    def __init__(self, reader: Reader, files: Sequence[File], key: Hashable, loading: Loading) -> None:
        """Sources with equal `key`s have the same rows, and share blocks."""
        self.reader, self._key, self._loading = reader, key, loading
        self.columns, self.layout = reader.columns, reader.layout
        self.shape = Shape(reader.columns)
        self.blocks = Blocks(self.layout, run_rows(self.layout, coarse=self.layout.remote))
        self._row_bytes = self.layout.row_bytes if self.shape.others else self.shape.stride
        self.file_per_row = reader.format == "npy-files" and reader.direct and not self.layout.remote
        """Then a block is no quicker to read than its rows, and no step waits for one."""
        self._local = [file for file in files if not file.remote]
        self._turn = itertools.count()
        self._storage_s = self._load_s = 1e-9
        self.parts_loaded = 0

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Hold:
        cache, remote = self._loading.cache, self.layout.remote
        large = self.reader.direct and self.layout.row_bytes >= LARGE_ROW_BYTES
        if large and not remote:
            return DirectHold(self.reader)  # the kernel's page cache is all the cache they need
        numbers = self.blocks.of_ranges(starts, stops)
        if first is not None:
            urgent = np.isin(numbers, self.blocks.of_rows(first))
            numbers = np.concatenate([numbers[urgent], numbers[~urgent]])
        block_starts, block_stops = self.blocks.bounds(numbers)
        rows = block_stops - block_starts
        sizes = (rows * self._row_bytes).tolist()
        if remote:
            # A few large rows of each block, from a dataset too large to end up cached: fetch just those.
            sparse = 4 * (stops - starts).sum() < rows.sum()
            if large and sparse and self.layout.rows * self._row_bytes > cache.budget.block_limit:
                return DirectHold(self.reader)
        elif (self.reader.direct or first is None) and not cache.fits(self._key, numbers.tolist(), sizes):
            return DirectHold(self.reader)  # a spill would only copy one local file to another
        pool = self._loading.remote_pool if remote else self._loading.local_pool
        blocks = cache.pin(self._key, numbers.tolist(), sizes, self, pool, owner)
        return BlockHold(self, cache, dict(zip(numbers.tolist(), blocks, strict=True)))

    def locate(self, row: int) -> str:
        return self.reader.locate(row)

    def verify(self) -> None:
        """Cached blocks are never read again, so the files take turns at being looked at."""
        if count := min(VERIFIED_PER_CHUNK, len(self._local)):
            self._loading.storage.verify(
                [self._local[next(self._turn) % len(self._local)] for _ in range(count)]
            )

    def scratch_bytes(self, block_bytes: int) -> int:
        part_bytes = self._loading.cache.budget.part_bytes
        working = SCRATCH_PARTS * min(block_bytes, part_bytes)
        if not self.layout.sequential:
            return working
        fetched, pages = PARTS_FETCHED * part_bytes, COLUMN_SCRATCH_BYTES * len(self.columns)
        return working + min(block_bytes, fetched) + min(block_bytes, pages)

    def parts(self, number: int) -> Iterator[Part]:
        began, storage_before = time.perf_counter(), counters.storage_seconds()
        starts, stops = self.blocks.bounds(np.array([number]))
        segment = int(self.layout.segment_of(starts)[0])
        at, stop, base = int(starts[0]), int(stops[0]), int(self.layout.segment_starts[segment])
        for rows in self.reader.read(segment, at - base, stop - base, self._loading.cache.budget.part_bytes):
            part = Part.pack(self.shape, rows, at)
            del rows
            at += part.count
            self.parts_loaded += 1
            if part.count and at <= stop:
                yield part
        if at != stop:
            raise DataError(
                f"The block that starts at {self.locate(int(starts[0]))} holds {at - starts[0]:,} rows, but "
                f"its header promised {stop - starts[0]:,}. The file is damaged: write it again."
            )
        self._storage_s += counters.storage_seconds() - storage_before
        self._load_s += time.perf_counter() - began
        self.storage_share = min(1.0, self._storage_s / self._load_s)


class DirectHold(Hold):
    """Keeps nothing: each row is read from its file into its place."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        if reader.layout.remote:
            self.waits = frozenset(["S3"])

    def take(self, rows: np.ndarray, context: Context, out: Destinations) -> Rows:
        return self._reader.take(rows, out)


class BlockHold(Hold):
    def __init__(self, source: FileSource, cache: BlockCache, blocks: dict[int, Block]) -> None:
        self._source, self._cache, self._blocks = source, cache, blocks
        self._pinned = list(blocks.values())
        self._whole: Gatherer | None = None

    def wait(self, rows: np.ndarray, progress: Progress) -> None:
        if self._whole:
            return
        loaded = self._source.parts_loaded
        for block in () if self._source.file_per_row else self._blocks_of(rows):
            while not block.done.wait(POLL_S):
                progress.check()
                if loaded != (loaded := self._source.parts_loaded):
                    progress.advance()
        if all(block.parts is not None for block in self._blocks.values()):
            self._whole = self._gatherer(list(self._blocks.values()))

    def take(self, rows: np.ndarray, context: Context, out: Destinations) -> Rows:
        self._source.verify()
        if self._whole:
            return self._whole.take(rows, out)
        if self._source.file_per_row:
            return self._source.reader.take(rows, out)
        blocks = self._blocks_of(rows)
        for error in (block.error for block in blocks if block.error):
            if isinstance(error, DataError) and self._source.reader.direct:
                return self._source.reader.take(rows, out)  # which can tell bad rows from their neighbours
            raise error
        return self._gatherer(blocks).take(rows, out)

    def release(self) -> None:
        pinned, self._pinned = self._pinned, []
        self._cache.unpin(pinned)

    def _blocks_of(self, rows: np.ndarray) -> list[Block]:
        return [self._blocks[number] for number in np.unique(self._source.blocks.of_rows(rows)).tolist()]

    def _gatherer(self, blocks: list[Block]) -> Gatherer:
        return Gatherer(self._source.shape, [part for block in blocks for part in block.parts or ()])
