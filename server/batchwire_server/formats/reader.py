"""A format's `Reader`, and the shards and the context that it is opened with."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from batchwire import DataError, Error
from batchwire._shared.columns import Column, unknown_column
from batchwire._shared.data.accept import how_to_accept
from batchwire._shared.data.rules import LATEST_RULES, Rules
from batchwire_server.base.limits import MIB
from batchwire_server.base.lru import LRU
from batchwire_server.base.progress import Progress
from batchwire_server.base.source import Origin, Source
from batchwire_server.formats.classes import Classes
from batchwire_server.storage import Access, Entry, File, Storage

PARTS_FETCHED = 8
"""A reader that streams holds at most this many times `part_bytes` of stored bytes."""
PAGE_BYTES = 2 << 20
"""What such a reader usually holds for each column: a decompressed page and a dictionary."""
CLASS_NAMES = "classes"
"""The item of a header that names the shard's classes."""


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
    narrowed: bool = False
    """Whether `columns` are a caller's choice among a named dataset's, and so may omit its Context's."""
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


class Reader(Source):
    """A source whose rows are stored in shards. It keeps no rows: the engine caches them.

    It has `take` if its layout has `random_access`, and else `read_parts`. Its columns are those asked for,
    in the order asked, and every DENSE one is `fixed`. What only some readers can do is in `capabilities`.
    """

    format: str
    shards: Sequence[Shard]
    warnings: Sequence[str] = ()
    classes: Classes = Classes()
    """How its labels are numbered. A reader that changes their numbers must say so in `section_key` too."""

    @cached_property
    def first_sections(self) -> np.ndarray:
        """Each shard's first section, and then the number of sections. By default a shard is one section."""
        return np.arange(len(self.layout.section_rows) + 1)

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
        shard = self.shard_of(int(self.layout.section_of(np.asarray(row))))
        first = int(self.layout.section_starts[self.first_sections[shard]])
        return [Origin(self.shards[shard].entry.path, row - first)]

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
