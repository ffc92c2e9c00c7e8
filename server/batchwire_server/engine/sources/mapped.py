"""Rows that are copied from the page cache through memory maps, so that the server keeps no copy."""

import functools
import threading
import time

import numpy as np

from batchwire._shared.columns import Rows
from batchwire_server.base import counters
from batchwire_server.base.layout import Blocks
from batchwire_server.base.limits import MIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import Destinations, RowContext, runs
from batchwire_server.base.source import Release, Source, Wrapper
from batchwire_server.engine.sources.cached import (
    LARGE_ROW_BYTES,
    POLL_S,
    SPARSE_SHARE,
    LoadingResources,
    block_rows,
)
from batchwire_server.formats.placement import Placement
from batchwire_server.storage import FileMaps

TASK_BYTES = 16 * MIB
IMPATIENT_BYTES = 16 * MIB
SAMPLED_ROWS = 64  # of a take, to tell whether its blocks are ready
WARM_S = 5.0
"""How long a dataset that is all mapped is taken to be in the page cache, once it was found there."""
REFUSED_S = 1.0
"""How long a dataset whose files could not be mapped waits before it tries again."""


class Mapped(Wrapper):
    """A hold maps its blocks' files, and has a pool's threads read those blocks into the page cache.

    Until a block is *ready* in that way, its rows come from the reader inside. That asks the disk for all of
    a step's rows at once, where faults in a map would wait for each in turn. But such small reads take the
    disk's time from the large ones, so only a stream's first few steps make them, and later ones wait.
    """

    def __init__(
        self, inner: Source, placement: Placement, maps: FileMaps, loading: LoadingResources
    ) -> None:
        super().__init__(inner)
        self._placement, self._maps, self._loading = placement, maps, loading
        self._blocks = Blocks(self.layout, block_rows(inner))
        self._ready = np.zeros(self._blocks.count, bool)
        self._warm_until = self._refused_until = 0.0
        self._warming: dict[int, threading.Event] = {}
        """For each block that a pool's thread has yet to read, the event that says when it has."""
        self._impatient_rows = 0

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        if not self._ready[self._sampled_blocks(rows)].all():
            return self.inner.take(rows, out)
        return self._placement.take(rows, out, lambda rest: self.inner.take(rest, {}), self._maps.copy_rows)

    def wait(self, rows: np.ndarray, progress: Progress) -> frozenset[object]:
        self._impatient_rows -= len(rows)
        if self._warming and self._impatient_rows < 0:
            with counters.waiting_for_storage():
                for event in filter(None, map(self._warming.get, self._sampled_blocks(rows).tolist())):
                    while not event.wait(POLL_S):
                        progress.check()
        return frozenset()

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Release | None:
        maps, now, most_bytes = self._maps, time.monotonic(), self._loading.cache.budget.total_bytes
        if len(maps.blocks) == self._blocks.count and now < self._warm_until and self._ready.all():
            return None  # there is nothing more to map, or to count
        numbers = self._blocks.of_ranges(starts, stops)
        block_starts, block_stops = self._blocks.bounds(numbers)
        self._placement.confirm(np.unique(self.layout.section_of(block_starts)).tolist())
        by_block = self._placement.extents(block_starts, block_stops)
        extents, sizes = by_block.swapaxes(0, 1).reshape(-1, 3), by_block[:, :, 2].sum(axis=1)
        sparse = (stops - starts).sum() < SPARSE_SHARE * (block_stops - block_starts).sum()
        in_vain = sizes.sum() > most_bytes or (
            sparse and self.layout.rows * self.layout.row_bytes > most_bytes
        )
        counted = {} if first is None else dict(zip(numbers.tolist(), sizes.tolist(), strict=True))
        if in_vain or now < self._refused_until:
            self._ready[numbers] = False
        elif not maps.admit(np.unique(extents[:, 0]).tolist(), counted, most_bytes):
            self._ready[numbers], self._refused_until = False, now + REFUSED_S
        elif not maps.is_cold(extents):
            self._ready[numbers], self._warm_until = True, now + WARM_S
        else:
            self._ready[numbers], self._warm_until = False, 0.0
            if self.layout.row_bytes < LARGE_ROW_BYTES:  # Larger rows are as quick to read one by one.
                if not self._warming and first is not None:
                    self._impatient_rows = IMPATIENT_BYTES // self.layout.row_bytes + len(first)
                return self._warm(numbers, by_block, owner)
        return None

    def _sampled_blocks(self, rows: np.ndarray) -> np.ndarray:
        return self._blocks.of_rows(rows[:: len(rows) // SAMPLED_ROWS + 1])

    def _warm(self, numbers: np.ndarray, by_block: np.ndarray, owner: object) -> Release:
        released = threading.Event()

        def warm(run: slice, done: threading.Event) -> None:
            try:
                if not released.is_set():
                    self._maps.warm(by_block[run].swapaxes(0, 1).reshape(-1, 3))
                    self._ready[numbers[run]] = True
            finally:
                for number in numbers[run].tolist():
                    self._warming.pop(number, None)
                done.set()

        # In short tasks, so that other streams get their turns, and this one's next window comes after.
        for run in runs(by_block[:, :, 2].sum(axis=1), TASK_BYTES):
            done = threading.Event()
            self._warming.update(dict.fromkeys(numbers[run].tolist(), done))
            self._loading.local_pool.submit(owner, functools.partial(warm, run, done))
        return released.set
