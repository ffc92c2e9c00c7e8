"""Reads only the region that a Crop keeps, where that saves I/O."""

from collections.abc import Callable, Mapping

import numpy as np

from batchwire._shared.columns import Rows
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.base.source import Source, Wrapper
from batchwire_server.formats.capabilities import HasRegions, TakeRegion
from batchwire_server.ops.stage import Region


class Cropped(Wrapper):
    """Gives rows to which the dataset's first op, a Crop, has been applied already."""

    def __init__(self, others: Source, region: Region, takes: Mapping[str, TakeRegion]) -> None:
        """`others` has the columns that are not cropped. If there are none, it is the reader."""
        super().__init__(others)
        self._region, self._takes = region, takes

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        assert context
        found = {} if self.inner.columns[0].name in self._takes else self.inner.take(rows, out, context)
        return found | {
            name: take(rows, self._region.starts(name, context)) for name, take in self._takes.items()
        }


def cropped(
    reader: Source, region: Region, open_columns: Callable[[tuple[str, ...]], Source]
) -> Cropped | None:
    """None unless that saves reading. Over a network it does not, as each request costs a round trip."""
    if reader.layout.remote or not isinstance(reader, HasRegions):
        return None
    takes = {name: take for name in region.columns if (take := reader.region(name, region.shape(name)))}
    if len(takes) < len(region.columns):
        return None
    others = tuple(column.name for column in reader.columns if column.name not in takes)
    source = Cropped(open_columns(others) if others else reader, region, takes)
    source.columns = reader.columns
    return source
