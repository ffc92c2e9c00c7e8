"""Describes JSON Lines or a JSON array: where its groups lie, and a type for every key of every row."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.formats.jsonl import ARRAY_START, inference, lossless
from batchwire_server.formats.jsonl.array_items import Items, item_pieces
from batchwire_server.formats.jsonl.lines import LONG_BYTES, MOST_CELLS, Lines, pieces
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups import text_groups, types
from batchwire_server.formats.row_groups.text_groups import GROUP_BYTES, BadLine, Group
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import ByteStream, compression_of

_STRETCH_BYTES = 16 * GROUP_BYTES
"""A plain file is scanned in stretches of this size, side by side. Saved states rest on it."""
_SAMPLE_LINES = 32
_HEAD_BYTES = limits.KIB
_MOST_NESTED_CELLS = 8 * MOST_CELLS
_PARSING_LONG_LINES = threading.Lock()
_POLL_S = 0.2


class _Columns:
    """What some lines have shown of their keys."""

    def __init__(self) -> None:
        self.types: dict[str, pa.DataType] = {}
        self.irregular: set[str] = set()
        """The keys whose types are not `lossless` to their values."""
        self.values = Counter[str]()
        """For each key, the number of its values that are not null."""

    def learn(self, lines: Lines) -> int:
        """Widen the types to fit these lines, and return their number of rows."""
        if not self.types:
            self._widen(inference.by_key(list(lines.objects(_SAMPLE_LINES).values())))
        if (batch := self._parsed(lines)) is not None:
            self.values.update({name: len(batch) - batch[name].null_count for name in self.types})
            return len(batch)
        objects = list(lines.objects().values())
        self._widen(found := inference.by_key(objects))
        self.values.update({name: sum(value is not None for value in own) for name, own in found.items()})
        return len(objects)

    def join(self, later: "_Columns") -> None:
        self.irregular |= later.irregular
        self.values += later.values
        for name, kind in later.types.items():
            self._include(name, kind)

    def _parsed(self, lines: Lines) -> pa.RecordBatch | None:
        """The lines as pyarrow parses them, or None unless the known types hold them unchanged."""
        if self._is_too_sparse(lines) or any(types.has_json(self.types[name]) for name in self.irregular):
            return None
        batch = lines.parsed(pa.schema(self.types.items()), whole=True)
        return (
            batch if batch is not None and lossless.holds_parsed(batch, lines.data, self.irregular) else None
        )

    def _is_too_sparse(self, lines: Lines) -> bool:
        """Whether pyarrow would make too many cells: one for every field of each object, present or not."""
        fields = inference.field_count(pa.struct(self.types.items()))
        if lines.count * fields > MOST_CELLS:
            return True
        most_objects = _MOST_NESTED_CELLS // max(fields, 1)
        return len(lines.data) > 3 * most_objects and lines.data.count(b"{") > most_objects

    def _widen(self, found: dict[str, list[Any]]) -> None:
        for name, values in found.items():
            self._include(name, inference.type_of(values))
            if name not in self.irregular and not lossless.holds_values(self.types[name], values):
                self.irregular.add(name)

    def _include(self, name: str, kind: pa.DataType) -> None:
        before = self.types.get(name, pa.null())
        self.types[name] = wide = inference.widened(before, kind)
        if not (lossless.holds_type(wide, before) and lossless.holds_type(wide, kind)):
            self.irregular.add(name)


class _Stretch(NamedTuple):
    groups: list[Group]
    columns: _Columns
    bad: BadLine | None
    """The line that stopped the scan, which lies in the group after the last of `groups`."""


def describe(entry: Entry, context: OpenContext) -> Shard:
    compression = compression_of(head := context.storage.read_head(entry.file, _HEAD_BYTES))
    if compression:
        head = ByteStream(context.storage, entry, compression).read(_HEAD_BYTES)
    if array := ARRAY_START.match(head):
        groups, columns = _scan_array(entry, context, array.end())
    else:
        groups, columns = _scan_lines(entry, context, compression)
    _check_keys(columns, entry)
    rows = sum(group.rows for group in groups)
    nulls = "".join(
        "n" if (n := columns.values[name]) == rows else "s" if n else "a" for name in columns.types
    )
    header = text_groups.places_header(pa.schema(columns.types.items()), nulls, groups, compression)
    header |= {"irregular": sorted(columns.irregular)} | ({"start": [array.end(), 0]} if array else {})
    return Shard(entry, header, text_groups.content_hash(groups))


def is_array(shard: Shard) -> bool:
    return "start" in shard.header


def _scan_array(entry: Entry, context: OpenContext, start: int) -> tuple[list[Group], _Columns]:
    """`start` is the place after the array's bracket."""
    columns, ended = _Columns(), threading.Event()

    def scan(data: bytes) -> tuple[Group, _Columns]:
        items, own = Items(data, entry.path), _Columns()
        rows = _learn(own, lines := items.lines(), entry, context)
        if items.closed:
            ended.set()
        return Group.of(data, lines=lines.count, rows=rows), own

    def join(later: _Columns) -> None:
        columns.join(later)
        _check_keys(columns, entry)

    chunks, _ = text_groups.open_text(entry, context, start=start)
    try:
        groups = text_groups.scan_pieces(item_pieces(chunks, entry.path), scan, join, context)
    except BadLine as bad:
        raise bad.error(entry.path, noun="Item") from None
    if not ended.is_set():
        raise DataError(f"{entry.path!r} is truncated: its array is never closed. Write or copy it again.")
    return groups, columns


def _scan_lines(entry: Entry, context: OpenContext, compression: str | None) -> tuple[list[Group], _Columns]:
    storage, size = context.storage, entry.file.size

    def scan_from(start: int) -> _Stretch:
        """The lines that start in one stretch."""
        stream = ByteStream(storage, entry, compression, context.progress)
        if start:
            stream.skip(start - 1)
            _skip_line(stream, start + _STRETCH_BYTES)
        groups = pieces(stream, GROUP_BYTES, entry.path) if compression else _groups(stream, start, entry)
        return _scan(entry, context, map(Lines, groups))

    starts = [0] if compression else range(0, size, _STRETCH_BYTES)
    stretches = storage.parallel_map(scan_from, starts, context.progress.unmeasured(), remote=False)
    groups: list[Group] = []
    columns = _Columns()
    for stretch in stretches:
        groups += stretch.groups
        if stretch.bad:
            raise stretch.bad.error(entry.path, sum(group.lines for group in groups))
        columns.join(stretch.columns)
    return groups, columns


def _skip_line(stream: ByteStream, stop: int) -> None:
    """Passes the rest of a line that started in an earlier stretch, or as much as lies before `stop`."""
    while stream.position < stop and stream.readline(limits.MIB)[-1:] not in (b"", b"\n"):
        pass


@contextmanager
def _turn_to_parse(lines: Lines, progress: Progress) -> Iterator[None]:
    """Long lines take turns, in all scans. Side by side, their memory and their holds on the GIL add up."""
    if len(lines.data) < LONG_BYTES:
        yield
        return
    while not _PARSING_LONG_LINES.acquire(timeout=_POLL_S):
        progress.advance(0)
    try:
        yield
    finally:
        _PARSING_LONG_LINES.release()


def _groups(stream: ByteStream, start: int, entry: Entry) -> Iterator[bytes]:
    while (left := start + _STRETCH_BYTES - stream.position) > 0:
        if (data := next(pieces(stream, min(GROUP_BYTES, left), entry.path), None)) is None:
            return
        yield data


def _scan(entry: Entry, context: OpenContext, groups: Iterable[Lines]) -> _Stretch:
    found, columns = list[Group](), _Columns()
    for lines in groups:
        try:
            rows = _learn(columns, lines, entry, context)
        except BadLine as bad:
            return _Stretch(found, columns, bad)
        found.append(Group.of(lines.data, lines=lines.count, rows=rows))
        context.progress.advance(0)
    return _Stretch(found, columns, None)


def _learn(columns: _Columns, lines: Lines, entry: Entry, context: OpenContext) -> int:
    try:
        with _turn_to_parse(lines, context.progress):
            rows = columns.learn(lines)
    except UnicodeError:  # from pyarrow, of a key
        raise DataError(f"A key in {entry.path!r} holds half of a surrogate pair. Mend that line.") from None
    _check_keys(columns, entry)
    return rows


def _check_keys(columns: _Columns, entry: Entry) -> None:
    limits.enforce(
        len(columns.types), limits.COLUMNS, f"Keys in {entry.path!r}", "Nest some of them in a text."
    )
    if odd := [name for name in columns.types if not inference.is_unicode(name)]:
        raise DataError(f"The key {odd[0]!r} in {entry.path!r} holds half of a surrogate pair. Rename it.")
