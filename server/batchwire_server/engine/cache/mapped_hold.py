"""Rows that are copied from the page cache through mapped files, so that the server keeps no copy."""

import functools
from collections.abc import Sequence

import numpy as np

from batchwire._shared.columns import Rows
from batchwire_server.base.kernel import as_bytes
from batchwire_server.base.limits import MIB
from batchwire_server.base.rows import Destinations, RowContext, destination, groups
from batchwire_server.base.source import Hold, Joiner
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

    def joiner(self) -> Joiner | None:
        maps = self._reader.maps
        return MappedHold._join if maps and not maps.too_many and self._reader.mapped_sections() else None

    @staticmethod
    def _join(holds: Sequence["MappedHold"], firsts: Sequence[int]) -> Hold:
        return JoinedMaps([hold._reader for hold in holds], firsts)


class WarmingHold(MappedHold):
    """Has a pool's threads read its blocks into the page cache.

    Until then rows are read row by row. That asks the disk for all of a step's rows at once, where faults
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

    def joiner(self) -> Joiner | None:
        return None if self._left else super().joiner()

    def release(self) -> None:
        self._released = True

    def _warm(self, number: int, extents: np.ndarray) -> None:
        if not self._released:
            self._maps.warm(extents)
            self._left.remove(number)


class JoinedMaps(Hold):
    """Copies the rows of several readers in one call for each column."""

    def __init__(self, readers: Sequence[Reader], firsts: Sequence[int]) -> None:
        self._readers, self._firsts, self._columns = readers, np.array(firsts), readers[0].columns
        self._maps = [reader.maps for reader in readers if reader.maps]
        sections = [reader.mapped_sections() for reader in readers]
        first_files = np.cumsum([0, *(len(maps.files) for maps in self._maps[:-1])])
        shifts = np.zeros((len(readers), 5), np.int64)
        shifts[:, 0], shifts[:, 1], shifts[:, 2] = firsts, firsts, first_files
        shifts = shifts.repeat([len(reader.layout.section_rows) for reader in readers], axis=0)
        self._sections = {
            c.name: np.concatenate([own[c.name] for own in sections]) + shifts for c in self._columns
        }

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        taken = {column.name: destination(out, column, len(rows)) for column in self._columns}
        wanted = [(self._sections[name], as_bytes(values)) for name, values in taken.items()]
        if not FileMaps.copy_together(self._maps, rows, wanted):
            # Each reader maps its files again, or else reads its rows or says what is wrong.
            for number, places in groups(self._firsts.searchsorted(rows, "right") - 1):
                own = self._readers[number].take_mapped(rows[places] - self._firsts[number], {})
                for name, values in taken.items():
                    values[places] = own[name]
        return taken
