"""The columns that a folder's metadata.csv, .jsonl or .parquet gives to its files.

`discovery.metadata` does the join, and notes each file's row in its header. The first file of each table also
has the table's path, and the table as its companion. So manifests, fingerprints and pins all cover it.
"""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import xxhash

from batchwire import DataError
from batchwire._shared.columns import Column, Rows
from batchwire._shared.columns.arrow_types import is_text
from batchwire._shared.columns.from_arrow import plain
from batchwire_server.base import limits
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.rows import join_rows, take_rows
from batchwire_server.formats import FORMATS, extension_of
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import Entry
from batchwire_server.storage.files import changed

NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
FILE_NAME = "file_name"
ROW, _TABLE, _VERSION = "row", "metadata", "metadata_version"  # in a header
_PART_BYTES = 8 * MIB


def facts_of(table: Entry, row: int, *, first: bool) -> tuple[tuple[str, str], ...]:
    """For the entry of the file that has this row of the table."""
    return ((ROW, str(row)), *([(_TABLE, table.path), (_VERSION, table.file.version)] if first else []))


def with_table(shard: Shard, context: OpenContext) -> Shard:
    """A file's shard, with the table as its companion if it is the table's first."""
    if not (path := shard.header.get(_TABLE)):
        return shard
    file = context.storage.stat(path, context.access)
    if file is None or file.version != shard.header[_VERSION]:
        raise changed(shard.entry.file._replace(uri=path), "changed")
    if (content_hash := context.memos.get(("hash", file))) is None:
        found = xxhash.xxh3_128()
        for start in range(0, file.size, _PART_BYTES):
            found.update(context.storage.read(file, start, min(_PART_BYTES, file.size - start)).data)
        context.memos.put(("hash", file), content_hash := found.hexdigest(), KIB)
    return replace(shard, content_hash=content_hash, companions=(file,))


def file_names(table: Entry, context: OpenContext) -> dict[str, list[str | None]]:
    """The cells of a table's `file_name`, and of columns such as `mask_file_name`, if they are text."""
    if not (names := tuple(n for n in _columns_of(table, context) if f"_{n}".endswith(f"_{FILE_NAME}"))):
        return {}
    rows = _read_all(_open([table], replace(context, columns=names, classes=None)))
    if not rows:
        return {FILE_NAME: []}
    return {name: cells.to_pylist() for name, cells in rows.items() if _is_text(cells)}


def _columns_of(table: Entry, context: OpenContext) -> dict[str, Column]:
    reader = _open([table], replace(context, columns=None, classes=None, ragged=None))
    return {column.name: column for column in reader.columns}


def _is_text(cells: object) -> bool:
    return isinstance(cells, pa.Array) and is_text(plain(cells).type)


def _open(tables: Sequence[Entry], context: OpenContext) -> Reader:
    if len(kinds := {extension_of(table.path) for table in tables}) > 1:
        raise DataError(
            f"{tables[0].path!r} and the other metadata files are not all of one format. Make them so."
        )
    format, shards = FORMATS[kinds.pop()], []
    for table in tables:
        entry = Entry(table.file, table.path, table.base_name)
        if (shard := context.memos.get(("metadata", entry))) is None:
            shard = format.describe(entry, context)
            context.memos.put(("metadata", entry), shard, KIB + len(repr(shard.header)))
        shards.append(shard)
    reader = format.open(shards, context)
    limits.enforce(
        reader.layout.rows * reader.layout.row_bytes,
        limits.METADATA_BYTES,
        f"Bytes in the rows of {tables[0].path!r}",
        "Name it as the source, and read the files with ops.Read.",
    )
    return reader


def _read_all(reader: Reader) -> Rows:
    sections = enumerate(reader.layout.section_rows.tolist())
    parts = [part for section, rows in sections for part in reader.read(section, 0, rows, _PART_BYTES)]
    return join_rows(parts, np.arange(reader.layout.rows)) if parts else {}


class Metadata:
    """Some columns of the tables that a reader's files are joined to. They are read whole, when first needed.

    Any thread may call it.
    """

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        is_first = np.array([_TABLE in shard.header for shard in shards])
        if bare := next((s for s in shards if ROW not in s.header), None if is_first[0] else shards[0]):
            raise DataError(
                f"Some of the dataset's files are joined to metadata, but {bare.entry.path!r} is not. Give "
                "every folder its metadata, or name only the files, with globs."
            )
        firsts = [shards[number] for number in np.flatnonzero(is_first).tolist()]
        tables = [Entry(s.companions[0], path := s.header[_TABLE], path.rpartition("/")[2]) for s in firsts]
        self.stored = _columns_of(tables[0], context)
        """Every column of the first table, by name. The `reader` has those that are wanted."""
        if self.stored.pop("data", None) and not context.columns:
            raise DataError(
                f"{tables[0].path!r} has a column 'data', which is also the name of the files' bytes. Rename "
                "it there, or list the `columns` to read, among which it means the bytes."
            )
        own = {"data", "path"} - self.stored.keys()
        columns = context.columns and (tuple(n for n in context.columns if n not in own) or (FILE_NAME,))
        self.reader = reader = _open(tables, replace(context, columns=columns))
        starts, table = reader.layout.section_starts[reader.first_sections], is_first.cumsum() - 1
        self._rows = starts[table] + np.array([shard.header[ROW] for shard in shards], np.int64)
        if ((self._rows < starts[table]) | (self._rows >= starts[table + 1])).any():
            raise DataError(
                f"{tables[0].path!r} lacks rows that the manifest has. Run `batchwire index` again."
            )
        self._values: Rows | None = None
        self._lock = threading.Lock()

    def take(self, rows: np.ndarray) -> Rows:
        """`rows` are places among the shards."""
        with self._lock:
            if self._values is None:
                self._values = _read_all(self.reader)
        return take_rows(self._values, self._rows[rows])
