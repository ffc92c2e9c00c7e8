"""Rows that are copied from the page cache through mapped files, so that the server keeps no copy."""

import numpy as np

from batchwire._shared.columns import Rows
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.base.source import Hold
from batchwire_server.base.threads import FairPool
from batchwire_server.formats.reader import Reader
from batchwire_server.storage import FileMaps


class MappedHold(Hold):
    """Pins nothing: the reader maps its files again if they have been let go."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        return self._reader.take_mapped(rows, out)


class WarmingHold(MappedHold):
    """Has a pool thread read its blocks into the page cache.

    Until then rows are read directly. That asks the disk for all of a step's rows at once, where faults
    in a map would wait for each in turn.
    """

    def __init__(
        self, reader: Reader, maps: FileMaps, extents: np.ndarray, pool: FairPool, owner: object
    ) -> None:
        super().__init__(reader)
        self._warm = self._released = False
        pool.submit(owner, lambda: self._load(maps, extents))

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        return super().take(rows, context, out) if self._warm else self._reader.take(rows, out)

    def release(self) -> None:
        self._released = True

    def _load(self, maps: FileMaps, extents: np.ndarray) -> None:
        maps.warm(extents, lambda: not self._released)
        self._warm = not self._released
