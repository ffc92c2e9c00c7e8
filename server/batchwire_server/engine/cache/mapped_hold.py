"""Rows that are copied from the page cache through mapped files, so that the server keeps no copy."""

import functools

import numpy as np

from batchwire._shared.columns import Rows
from batchwire_server.base.limits import MIB
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.base.source import Hold
from batchwire_server.base.threads import FairPool
from batchwire_server.formats.reader import Reader, runs
from batchwire_server.storage import FileMaps

TASK_BYTES = 16 * MIB


class MappedHold(Hold):
    """Pins nothing: the reader maps its files again if they have been let go."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        return self._reader.take_mapped(rows, out)


class WarmingHold(MappedHold):
    """Has a pool's threads read its blocks into the page cache.

    Until then rows are read directly. That asks the disk for all of a step's rows at once, where faults
    in a map would wait for each in turn.
    """

    def __init__(
        self, reader: Reader, maps: FileMaps, extents: np.ndarray, pool: FairPool, owner: object
    ) -> None:
        super().__init__(reader)
        self._maps, self._released = maps, False
        # In short tasks, so that other streams get their turns, and this one's next window comes after.
        tasks = dict(enumerate(runs(extents[:, 2], TASK_BYTES)))
        self._left = set(tasks)
        for number, run in tasks.items():
            pool.submit(owner, functools.partial(self._warm, number, extents[run]))

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        return self._reader.take(rows, out) if self._left else super().take(rows, context, out)

    def release(self) -> None:
        self._released = True

    def _warm(self, number: int, extents: np.ndarray) -> None:
        if not self._released:
            self._maps.warm(extents)
            self._left.remove(number)
