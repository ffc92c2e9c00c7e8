"""How a part with bad rows gets from a reader to the block cache, which jobs share whatever their `on_error`.

A compressed shard cannot be read again row by row, so its good rows must be kept along with what is wrong
with the others. `Reader.read` raises at the first bad row, so no scan or pack can take a blank for a value.
A caller that can keep the marks uses `read_marked`, which goes on from there.
"""

from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Rows
from batchwire_server.formats.reader import Reader


class MarkedRows(Rows):
    """A part of which some rows hold no real values. `causes` says why, by place in the part."""

    def __init__(self, rows: Rows, causes: Mapping[int, str]) -> None:
        super().__init__(rows)
        self.causes = causes


class _Stopped(DataError):
    """A `read` has come to a bad row. `rest` has that part, and those after it."""

    reader: Reader
    rest: Iterator[Rows]


def marked(rows: Rows, causes: Mapping[int, str]) -> Rows:
    return MarkedRows(rows, causes) if causes else rows


def causes_of(part: Rows, kept: np.ndarray | None = None) -> Mapping[int, str]:
    """With a mask, they are those of the rows that it keeps, by place among those."""
    if not isinstance(part, MarkedRows):
        return {}
    if kept is None:
        return part.causes
    places = kept.cumsum() - 1
    return {int(places[place]): cause for place, cause in part.causes.items() if kept[place]}


def until_marked(reader: Reader, section: int, start: int, parts: Iterator[Rows]) -> Iterator[Rows]:
    """What `reader.read` gives, for parts that may be marked."""
    row = int(reader.layout.section_starts[section]) + start
    for part in parts:
        if causes := causes_of(part):
            place, cause = min(causes.items())
            error = _Stopped(f"Cannot read {reader.locate(row + place)}: {cause}")
            error.reader, error.rest = reader, chain([part], parts)
            raise error
        row += len(next(iter(part.values()), ()))
        yield part
        del part  # before the next is decoded


def read_marked(reader: Reader, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
    """As `reader.read`, but parts with bad rows come too. The caller must heed their `causes_of`."""
    try:
        yield from reader.read(section, start, stop, part_bytes)
        return
    except _Stopped as error:
        if error.reader is not reader:  # such as a pack's documents, which are not its rows
            raise DataError(str(error)) from None
        rest = error.rest
    yield from rest
