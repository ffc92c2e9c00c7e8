"""What the engine needs from a format."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire import DataError, Error
from batchwire._shared.columns import Column, Rows, unknown_column
from batchwire._shared.data.accept import how_to_accept
from batchwire._shared.data.rules import LATEST_RULES, Rules
from batchwire_server.base.layout import Layout
from batchwire_server.base.limits import MIB
from batchwire_server.base.lru import LRU
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, Destinations
from batchwire_server.formats.classes import Classes
from batchwire_server.storage import Access, Entry, File, FileMaps, Storage

PARTS_FETCHED = 8
"""A reader that streams holds at most this many times `part_bytes` of stored bytes."""
PAGE_BYTES = 2 << 20
"""What such a reader usually holds for each column: a decompressed page and a dictionary."""
CLASS_NAMES = "classes"
"""The item of a header that names the shard's classes."""


class ColumnCost(NamedTuple):
    """The memory of one column of one section."""

    decoded_bytes: int
    held_bytes: int
    """By its decoder, however few rows are decoded at once."""


@dataclass(frozen=True)
class Shard:
    entry: Entry
    header: dict[str, Any]
    """All that opening needs to know of the file, as JSON, so that a manifest can stand in for the scan."""
    content_hash: str
    """A hash of the bytes read with its header or footer. Copies share it."""
    companions: tuple[File, ...] = ()
    """Other files that define its rows, such as an .idx."""
    from_manifest: bool = False
    """The header and hash are a manifest's word, not yet compared with the file."""


Report = Callable[[Error], None]
"""Told of a problem. If it returns, the work goes on: without the file at fault, or as if accepted."""


def stop(error: Error) -> None:
    """The `Report` of a loader, which never skips a file."""
    raise error


@dataclass(frozen=True)
class OpenContext:
    """What a reader is wanted for."""

    storage: Storage
    access: Access
    progress: Progress
    """For use while opening only."""
    columns: tuple[str, ...] | None = None
    ragged: frozenset[str] | None = frozenset()
    """Columns whose rows may differ in shape, because an op will see to it. None: all of them.
    It matters only where the format leaves shapes open; those columns are then RAGGED, not DENSE."""
    cropped: frozenset[str] = frozenset()
    """Those of `ragged` that go straight to a Crop, which gives the same whether they are RAGGED or DENSE.
    Regions are read only of DENSE columns, so it may pay to prove that all their rows have one shape."""
    memos: LRU[Any] = field(default_factory=lambda: LRU(64 * MIB))
    """Keeps what is costly to learn again, such as parsed footers. A key must hold the pinned `File`."""
    cast: frozenset[str] = frozenset()
    """Columns that a Cast names, whose shards may therefore differ in having integers or floats."""
    null_missing: bool = False
    """Whether a column that a shard lacks is null there."""
    comparing: bool = False
    """Whether the columns are only to be compared, as by a filter, so that a missing key may be a null."""
    manifest_scans: dict[str, bytes] = field(default_factory=dict)
    """The results of scans that the dataset's manifest holds. They serve this dataset alone."""
    indexing: bool = False
    """Whether a manifest is being written, so that each scan adds its result to `manifest_scans`."""
    classes: tuple[str, ...] | None = None
    """The numbering of classes that the user fixed."""
    accept: frozenset[str] = frozenset()
    """The refusals that the user has lifted."""
    rules: Rules = LATEST_RULES
    report: Report = stop
    """Is given each refusal, so that `inspect` can list them all."""

    def refuse(self, name: str, problem: str) -> None:
        """Raise a DataError, unless the user has accepted `name`. `problem` says where, what and the cure."""
        if name not in self.accept:
            self.report(DataError(f"{problem} {how_to_accept(name)}"))


class Origin(NamedTuple):
    """Where a row, or one document of a packed row, is stored."""

    shard: str
    row: int
    tokens: tuple[int, int] | None = None
    """For a packed row, the stretch of the document that it holds."""


class Bounds(NamedTuple):
    """What is known of one column in one section, without decoding it."""

    ends: pa.Array | None = None
    """Two values, with every value but NaN between them. Of the column's type, but binary for strings."""
    nulls: bool = True
    """Whether there may be nulls."""
    values: bool = True
    """Whether there may be anything else."""


class Reader(ABC):
    """An opened dataset's rows. Threads may call it at once. It keeps no rows: the engine caches them."""

    format: str
    columns: tuple[Column, ...]
    """Those asked for, in the order asked. Every DENSE one is `fixed`."""
    layout: Layout
    shards: Sequence[Shard]
    warnings: Sequence[str] = ()
    random_access: bool = False
    """Whether `take` works: single rows can be read without their neighbours."""
    file_per_row: bool = False
    """Whether each row is a file, so that reading rows together saves nothing."""
    flat: bool = False
    """Whether a shard is one array, so that a column of scalars is a run of tokens that Pack can cut."""
    date_partitions: frozenset[str] = frozenset()
    """Columns of text that come from folders' names, and hold only ISO dates."""
    classes: Classes = Classes()
    """How its labels are numbered. A reader that changes their numbers must say so in `section_key` too."""
    maps: FileMaps | None = None
    """Its files, if rows can be copied from maps just as they lie. Then `extents` and `take_mapped` work."""

    @cached_property
    def first_sections(self) -> np.ndarray:
        """Each shard's first section, and then the number of sections. By default a shard is one section."""
        return np.arange(len(self.layout.section_rows) + 1)

    @abstractmethod
    def read(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        """Rows `start` to `stop` of one section, in order, in parts of about `part_bytes` at most.

        A sequential layout's sections are only ever asked for whole. The parts are kept, so they must
        not be small views of something large.
        """

    def take(self, rows: np.ndarray, out: Destinations) -> Rows:
        """These row numbers of the dataset, in this order, straight from storage. They may repeat."""
        raise TypeError(f"Single rows of {self.format} cannot be read.")

    def take_mapped(self, rows: np.ndarray, out: Destinations) -> Rows:
        """As `take`, but through `maps` wherever that works."""
        return self.take(rows, out)

    def mapped_sections(self) -> Mapping[str, np.ndarray]:
        """By column, the `sections` for `maps.copy_rows`. Empty while `take_mapped` does more than copy."""
        return {}

    def extents(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Where these ranges of row numbers lie, as (ranges, columns, 3): file of `maps`, offset, length.

        No range is empty or crosses a section's end.
        """
        raise TypeError(f"The files of {self.format} cannot be mapped.")

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
        """The bytes of the columns that are not DENSE, in each of these ranges of row numbers.

        No range is empty or crosses a section's end. None if only decoding would tell.
        """
        return None

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        """By name, if they are known. It may read a footer. With more than one, `narrowed` must work."""
        return {}

    def narrowed(self, names: Sequence[str]) -> "Reader":
        """A reader of only these of its columns, for `read`."""
        raise TypeError(f"The columns of {self.format} cannot be read apart.")

    def region_saves(self, column: str, shape: Sequence[int]) -> bool:
        """Whether `take_region` works for this shape, and reads at most about half of a large row."""
        return False

    def take_region(
        self, column: str, rows: np.ndarray, starts: np.ndarray, shape: Sequence[int]
    ) -> np.ndarray:
        """One box from each row, as a native array of shape (rows, *shape).

        `starts` holds each box's corner, as int64 of shape (rows, axes of a row). Boxes must be in bounds.
        """
        raise TypeError(f"Regions of column {column!r} cannot be read.")

    def statistics(self, section: int) -> Iterator[Mapping[str, Bounds]]:
        """What is known of the columns, so that a filter need not scan. The cheapest answer comes first."""
        return iter(())

    def element_count(self, section: int, column: str) -> int | None:
        """The elements of a list column, if that is known without decoding it, and none is null."""
        return None

    def lengths(self, section: int, column: str) -> np.ndarray | None:
        """The elements in each row of a list column, if that is known without decoding it."""
        return None

    def joined(self) -> "Reader | None":
        """A `flat` reader of its one list column, if each shard stores the elements end to end."""
        return None

    def windows(self, length: int, stride: int) -> "Reader | None":
        """For a `flat` reader: one with random access to runs of `length` rows, if it has only to copy."""
        return None

    def section_key(self, section: int, storage: Storage | None) -> str:
        """Equal, in any process, only for sections that give these columns the same values.

        Without `storage`, files are known as a manifest knows them, whichever way leads to them.
        """
        if len(self.shards) == len(self.first_sections) - 1:
            shard = self.shard_of(section)
            shards, number = slice(shard, shard + 1), section - int(self.first_sections[shard])
        else:
            shards, number = slice(0, len(self.shards)), section
        asked = shards.start, shards.stop, storage is None
        if (key := self._shard_keys.get(asked)) is None:
            key = self._shard_keys[asked] = _key_of(self.shards[shards], storage)
        return f"{key}/{number}"

    @cached_property
    def _shard_keys(self) -> dict[tuple[int, int, bool], str]:
        return {}

    def origins(self, row: int) -> list[Origin]:
        """Where a row number of the dataset is stored. Only a packed row has more than one."""
        shard = self.shard_of(int(self.layout.section_of(np.asarray(row))))
        first = int(self.layout.section_starts[self.first_sections[shard]])
        return [Origin(self.shards[shard].entry.path, row - first)]

    def locate(self, row: int) -> str:
        """The same for a message, such as "row 7 of '/data/a.rec'"."""
        origin = self.origins(row)[0]
        return f"row {origin.row} of {origin.shard!r}"

    def shard_of(self, section: int) -> int:
        return int(self.first_sections.searchsorted(section, "right")) - 1


def _key_of(shards: Sequence[Shard], storage: Storage | None) -> str:
    """The header counts, since a manifest may have said anything of a file. Names alone change no value."""
    found = hashlib.sha256()
    for shard in shards:
        files = shard.entry.file, *shard.companions
        pins = [storage.pin_text(file) if storage else [file.uri, file.size, file.version] for file in files]
        if CLASS_NAMES in (header := shard.header):
            header = {key: value for key, value in header.items() if key != CLASS_NAMES}
        found.update(json.dumps([pins, shard.entry.path, shard.entry.name, header], sort_keys=True).encode())
    return found.hexdigest()


def chosen_columns(known: Sequence[Column], context: OpenContext, where: str) -> tuple[Column, ...]:
    """Those that the context asks for, in its order."""
    by_name = {column.name: column for column in known}
    for name in context.columns or ():
        if name not in by_name:
            raise unknown_column(name, by_name, where)
    return tuple(by_name[name] for name in context.columns or by_name)


def read_counted(
    reader: Reader, section: int, start: int, stop: int, part_bytes: int
) -> Iterator[tuple[int, Rows]]:
    """`Reader.read` by row numbers of the dataset, as `counted` gives it."""
    base = int(reader.layout.section_starts[section])
    return counted(reader, reader.read(section, start - base, stop - base, part_bytes), start, stop)


def counted(reader: Reader, parts: Iterator[Rows], start: int, stop: int) -> Iterator[tuple[int, Rows]]:
    """Each part, with the number of its first row. Raises unless they hold exactly `start` to `stop`."""
    at = start
    for rows in parts:
        first, at = at, at + len(rows[reader.columns[0].name])
        if first < at <= stop:
            yield first, rows
        del rows  # before the next part is decoded
    if at != stop:
        raise DataError(
            f"The block that starts at {reader.locate(start)} holds {at - start:,} rows, but its header "
            f"promised {stop - start:,}. The file is damaged: write it again."
        )


def runs(sizes: np.ndarray, most: int) -> Iterator[slice]:
    """Consecutive runs that each add up to at most `most`, or are a single item."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - sizes[start] + most, "right")))
        yield slice(start, stop)
        start = stop


def read_by_taking(reader: Reader, rows: np.ndarray, sizes: np.ndarray, part_bytes: int) -> Iterator[Rows]:
    """`Reader.read`, for a reader whose `take` is as quick. `rows` are row numbers of the dataset."""
    for run in runs(sizes, part_bytes):
        try:
            yield reader.take(rows[run], {})
        except BadRows as error:
            place, cause = min(error.causes.items())
            raise DataError(f"Cannot read {reader.locate(int(rows[run][place]))}: {cause}") from None
