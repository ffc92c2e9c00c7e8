"""A tar's samples as rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind, Rows, unknown_column
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base.rows import BadRows
from batchwire_server.formats.indexed import ScannedReader
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.webdataset import tar

KEY = "__key__"
_TYPES = {KEY: pa.string(), "cls": pa.int64(), "txt": pa.large_string(), "json": pa.large_string()}
_INTEGER = re.compile(rb"\s*[-+]?[0-9]{1,19}\s*")
_NOTES = {
    "link": "has links among its members, such as {!r}. They are not followed, and count as missing. "
    "Write it again with tar's --dereference and --hard-dereference.",
    "scattered": "has members, such as {!r}, that lie apart from the others with their key, and so make rows "
    "of their own. Write it again with tar's --sort=name.",
}


class WebDatasetReader(ScannedReader):
    """A record is all of a sample's members, with their headers, which are checked at every read."""

    format = "webdataset"

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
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
        self.columns = tuple(self._column(name, counts) for name in self._choices)
        self.warnings = [
            f"{shard.entry.path!r} {text.format(shard.header['notes'][note])}"
            for note, text in _NOTES.items()
            for shard in [shard for shard in shards if note in shard.header["notes"]][:1]
        ]

    def _column(self, name: str, counts: Counter[str]) -> Column:
        column = Column(name, Kind.ARROW, arrow_type=_TYPES.get(name, pa.large_binary()))
        if name == "cls" and counts[name] == self.layout.rows:
            return replace(column, kind=Kind.DENSE, dtype=np.dtype(np.int64))
        return replace(
            column, has_nulls=sum(counts[choice] for choice in self._choices[name]) < self.layout.rows
        )

    def decode(self, records: Sequence[memoryview]) -> Rows:
        cells: dict[str, list[Any]] = {column.name: [] for column in self.columns}
        causes = {}
        for place, record in enumerate(records):
            try:
                sample = _sample(record)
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
                return _parsed(column.name, sample[choice])
        if column.kind is Kind.DENSE:
            raise tar.BadTar(f"has no member {column.name!r}, though it had when the tar was scanned")
        return None


def _sample(record: memoryview) -> dict[str, memoryview]:
    """Its members' data, by extension."""
    found = [member for member in tar.members(tar.MemorySource(record), whole=False) if not member.is_link]
    if len({member.key for member in found}) != 1:
        raise tar.BadTar("is not where it was when the tar was scanned")
    sample = {member.extension: record[member.start : member.start + member.size] for member in found}
    sample[KEY] = memoryview(found[0].key)
    return sample


def _parsed(name: str, data: memoryview) -> Any:
    if name not in _TYPES:
        return data
    if name == "cls":
        if not (_INTEGER.fullmatch(data) and -(2**63) <= (number := int(bytes(data))) < 2**63):
            raise tar.BadTar(f"has {bytes(data[:40])!r} for column 'cls', which is not an integer")
        return number
    try:
        return str(data, "utf-8", "backslashreplace" if name == KEY else "strict")
    except UnicodeDecodeError:
        raise tar.BadTar(f"has text in column {name!r} that is not UTF-8") from None


def _values(column: Column, cells: list[Any]) -> Any:
    if column.kind is Kind.DENSE:
        return np.array(cells, column.dtype)
    if column.name in _TYPES or any(cell is None for cell in cells):
        return pa.array(cells, column.arrow_type)
    # Sized first, since a builder that grows would copy large images again and again.
    edges = np.cumsum([0, *map(len, cells)], dtype=np.int64)
    buffer = pa.allocate_buffer(int(edges[-1]))
    target = memoryview(buffer).cast("B")
    for start, cell in zip(edges.tolist(), cells, strict=False):
        target[start : start + len(cell)] = cell
    return pa.Array.from_buffers(column.arrow_type, len(cells), [None, pa.py_buffer(edges), buffer])
