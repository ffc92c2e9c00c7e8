"""Reads only the region that a Crop keeps, where that saves I/O."""

import numpy as np

from batchwire._shared.columns import Rows
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.base.source import Hold, RowSource
from batchwire_server.engine.cache.file_source import FileSource
from batchwire_server.engine.cache.read_policy import ReadPath
from batchwire_server.ops.stage import Region


def saves_reading(source: FileSource, region: Region) -> bool:
    saves = all(source.reader.region_saves(name, region.shape(name)) for name in region.columns)
    return source.read_path(region_saves=saves) is ReadPath.REGIONS


class CroppedSource(RowSource):
    """Stands in for a `FileSource` whose first op is a Crop, and gives rows that are cropped already."""

    def __init__(self, whole: FileSource, region: Region, rest: RowSource | None) -> None:
        """`rest` has the columns that are not cropped, if there are any."""
        self.whole, self.region, self._rest = whole, region, rest
        self.columns, self.layout = whole.columns, whole.layout

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Hold:
        return _CroppedHold(
            self, self._rest.hold(starts, stops, owner=owner, first=first) if self._rest else None
        )

    def locate(self, row: int) -> str:
        return self.whole.locate(row)


class _CroppedHold(Hold):
    def __init__(self, source: CroppedSource, rest: Hold | None) -> None:
        self._reader, self._region, self._rest = source.whole.reader, source.region, rest

    def wait(self, rows: np.ndarray, progress: Progress) -> None:
        if self._rest:
            self._rest.wait(rows, progress)

    def sizes(self, rows: np.ndarray) -> np.ndarray | int:
        return self._rest.sizes(rows) if self._rest else 0

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        found = self._rest.take(rows, context, out) if self._rest else {}
        for name in self._region.columns:
            starts = self._region.starts(name, context)
            found[name] = self._reader.take_region(name, rows, starts, self._region.shape(name))
        return found

    def release(self) -> None:
        if self._rest:
            self._rest.release()
