"""A tar's samples as rows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Rows, unknown_column
from batchwire._shared.data.rules import Rules
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base import limits
from batchwire_server.base.limits import MIB
from batchwire_server.base.rows import BadRows, runs
from batchwire_server.formats.indexed import RecordPlaces, ScannedReader, binary_array
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.rescanning import rescanned
from batchwire_server.formats.webdataset import tar
from batchwire_server.formats.webdataset.regrouping import Pieces, gather
from batchwire_server.formats.webdataset.scanning import describe, is_padding
from batchwire_server.formats.webdataset.tar import KEY
from batchwire_server.storage import Storage
from batchwire_server.storage.streams import ByteStream, gunzipped

_TYPES = {KEY: pa.string(), "cls": pa.int64(), "txt": pa.large_string(), "json": pa.large_string()}
_INTEGER = re.compile(rb"\s*[-+]?[0-9]{1,19}\s*")
_GZIPPED = re.compile(r"(?!(?:.*\.)?np[yz]\.gz$).*\.gz")
"""Arrays such as masks may grow a thousandfold, so they are cached as stored, and `Array` inflates them."""
_USUAL_INFLATION = 8
_PASS_BYTES = 128 * MIB
"""The bytes of samples that are gathered in each pass through a compressed tar that is regrouped."""


class WebDatasetReader(ScannedReader):
    """A record is all of a sample's members, with their headers, which are checked at every read."""

    format = "webdataset"

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        self._pieces: dict[int, Pieces] = {}
        """The pieces of each shard that is regrouped, by the shard's number."""
        if context.rules != Rules.V1:
            shards = self._regrouped(rescanned(shards, context, outdated=_is_outdated, describe=describe))
        super().__init__(shards, context)
        counts = Counter({KEY: self.layout.rows})
        for shard in shards:
            counts.update({name: int(count) for name, count in shard.header["members"].items()})
        self._choices: dict[str, list[str]] = {}
        """For each column, the extensions that it is taken from: the first that a sample has."""
        for asked in context.columns or counts:
            choices = [asked] if asked in counts else asked.split(";")
            if not any(choice in counts for choice in choices):
                raise unknown_column(asked, counts, repr(shards[0].entry.path))
            if choices[0] in self._choices:
                raise InvalidRequest(f"Two of `columns` would be named {choices[0]!r}.")
            self._choices[choices[0]] = choices
        wanted = (choice for choices in self._choices.values() for choice in choices)
        self._gzipped = set() if context.rules == Rules.V1 else set(filter(_GZIPPED.fullmatch, wanted))
        """The extensions of the members that are served decompressed."""
        self._kinds = {name: name[:-3] if name in self._gzipped else name for name in self._choices}
        """For each column, the extension that decides its type."""
        self.columns = tuple(self._column(name, counts) for name in self._choices)
        self.warnings = [
            f"{shard.entry.path!r} is compressed, and has links or samples whose members lie apart, so each "
            "epoch may decompress it many times. Decompress it, or write it again with tar's --sort=name."
            for shard in (shards[number] for number in self._pieces)
            if shard.header["compression"] and shard.header["end"] > 2 * _PASS_BYTES
        ][:1]

    def _regrouped(self, shards: Sequence[Shard]) -> list[Shard]:
        result = list(shards)
        for number, shard in enumerate(shards):
            if problem := shard.header.get("problem"):
                raise DataError(f"{shard.entry.path!r} {problem}.")
            if regrouped := shard.header.get("regrouped"):
                result[number] = replace(shard, header=shard.header | regrouped)
                self._pieces[number] = Pieces.of(regrouped)
        return result

    def stored(self, rows: np.ndarray) -> RecordPlaces:
        places = self.places(rows)
        if not self._pieces:
            return places
        found = []
        for row in np.stack([self.layout.section_of(rows), *places[1:]], 1).tolist():
            shard, file, offset, room = row
            own = self._pieces[shard].within(offset, room) if shard in self._pieces else [(offset, room)]
            found += [(file, *piece) for piece in own]
        return RecordPlaces(places.files, *np.array(found, np.int64).reshape(-1, 3).T)

    def decompressed(self, section: int, rows: np.ndarray, part_bytes: int) -> Iterator[tuple[slice, Any]]:
        if section not in self._pieces:
            yield from super().decompressed(section, rows, part_bytes)
            return
        shard, sizes = self.shards[section], self.sizes(rows, rows + 1)
        for whole in runs(sizes, _PASS_BYTES):
            places = self.stored(rows[whole])
            stream = ByteStream(self.storage, shard.entry, shard.header["compression"])
            data = gather(stream, places.offsets, places.rooms)
            for run in runs(sizes[whole], part_bytes):
                length = int(sizes[whole][run].sum())
                yield slice(whole.start + run.start, whole.start + run.stop), data[:length]
                data = data[length:]

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        stored_bytes = max(part_bytes // _USUAL_INFLATION, 1) if self._gzipped else part_bytes
        return super().read_parts(section, start, stop, stored_bytes)

    def section_key(self, section: int, storage: Storage | None) -> str:
        return super().section_key(section, storage) + ("/gunzipped" if self._gzipped else "")

    def _column(self, name: str, counts: Counter[str]) -> Column:
        column = Column(name, Kind.ARROW, arrow_type=_TYPES.get(self._kinds[name], pa.large_binary()))
        if self._kinds[name] == "cls" and counts[name] == self.layout.rows:
            return replace(column, kind=Kind.DENSE, dtype=np.dtype(np.int64))
        return replace(
            column, has_nulls=sum(counts[choice] for choice in self._choices[name]) < self.layout.rows
        )

    def decode(self, records: Sequence[memoryview]) -> Rows:
        cells: dict[str, list[Any]] = {column.name: [] for column in self.columns}
        causes, inflated_bytes = {}, 0
        for place, record in enumerate(records):
            try:
                sample = _sample(record, follow_links=bool(self._pieces))
                for name in self._gzipped & sample.keys() if self._gzipped else ():
                    sample[name] = _gunzipped(name, sample[name])
                    limits.enforce_step_bytes(inflated_bytes := inflated_bytes + len(sample[name]))
                for column in self.columns:
                    cells[column.name].append(self._cell(column, sample))
            except tar.BadTar as error:
                causes[place] = f"its sample {error}."
        if causes:
            raise BadRows(causes)
        return {column.name: _values(column, cells[column.name]) for column in self.columns}

    def _cell(self, column: Column, sample: dict[str, memoryview]) -> Any:
        for choice in self._choices[column.name]:
            if choice in sample:
                return _parsed(column.name, self._kinds[column.name], sample[choice])
        if column.kind is Kind.DENSE:
            raise tar.BadTar(f"has no member {column.name!r}, though it had when the tar was scanned")
        return None


def _is_outdated(shard: Shard) -> bool:
    """Release 0.1 only noted the tars that need regrouping, and did not look at the length of the padding."""
    header = shard.header
    if "problem" in header:
        return False
    return bool(header["notes"]) or not (
        header["compression"] or is_padding(header["end"], shard.entry.file.size)
    )


def _sample(record: memoryview, *, follow_links: bool) -> dict[str, memoryview]:
    """The data of a sample's members, by extension."""
    sample, keys = {}, set()
    members = tar.members(tar.MemorySource(record), whole=False)
    for member in members:
        if member.extension and (follow_links or member.link is None):
            file = member if member.link is None else next(members, None)
            if file is None:
                raise tar.BadTar("has a link that it did not have when the tar was scanned")
            sample[member.extension] = record[file.start : file.start + file.size]
            keys.add(member.key)
    if len(keys) != 1:
        raise tar.BadTar("is not where it was when the tar was scanned")
    sample[KEY] = memoryview(keys.pop())
    return sample


def _gunzipped(name: str, data: memoryview) -> memoryview:
    try:
        return memoryview(gunzipped(data, f"Bytes in a decompressed member {name!r}"))
    except ValueError as error:
        raise tar.BadTar(f"has {error} in its member {name!r}") from None


def _parsed(name: str, kind: str, data: memoryview) -> Any:
    if kind not in _TYPES:
        return data
    if kind == "cls":
        if not (_INTEGER.fullmatch(data) and -(2**63) <= (number := int(bytes(data))) < 2**63):
            raise tar.BadTar(f"has a value in column {name!r} that is not an integer")
        return number
    try:
        return str(data, "utf-8", "backslashreplace" if name == KEY else "strict")
    except UnicodeDecodeError:
        raise tar.BadTar(f"has text in column {name!r} that is not UTF-8") from None


def _values(column: Column, cells: list[Any]) -> Any:
    if column.kind is Kind.DENSE:
        return np.array(cells, column.dtype)
    if column.arrow_type != pa.large_binary() or any(cell is None for cell in cells):
        return pa.array(cells, column.arrow_type)
    # Sized first, since a builder that grows would copy large images again and again.
    edges = np.cumsum([0, *map(len, cells)], dtype=np.int64)
    buffer = pa.allocate_buffer(int(edges[-1]))
    target = memoryview(buffer).cast("B")
    for start, cell in zip(edges.tolist(), cells, strict=False):
        target[start : start + len(cell)] = cell
    return binary_array(edges, buffer)
