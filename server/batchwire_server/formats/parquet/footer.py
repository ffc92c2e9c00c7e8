"""A file's footer, and the summary of it that stands in for it on opening."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from batchwire import DataError, LimitExceeded
from batchwire_server.base import limits
from batchwire_server.base.limits import KIB
from batchwire_server.formats import tokenized
from batchwire_server.formats.parquet import thrift
from batchwire_server.formats.parquet.thrift import ColumnChunk
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups import types
from batchwire_server.formats.row_groups.class_labels import class_header
from batchwire_server.formats.row_groups.column_mapping import Renaming
from batchwire_server.formats.row_groups.header import PYARROW_ERRORS, group_header, wrap_errors
from batchwire_server.storage import Entry

_TAIL_BYTES = 64 * KIB  # holds most footers, so that one read is enough
_HASHED_BYTES = 4 * KIB
_LEAST_INT64 = (-(2**63)).to_bytes(8, "little", signed=True)
# Before 21, pyarrow gives a UUID or JSON column its own type only if the file has an Arrow schema.
_EXTENSION_TYPES = {"arrow_extensions_enabled": True} if int(pa.__version__.split(".")[0]) >= 21 else {}
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8}


class Leaf(NamedTuple):
    """A physical column. A nested column has several."""

    number: int
    physical: str
    width: int
    """Of a decoded value. 0 if that varies."""
    repetition: int
    definition: int
    """The greatest level of each kind."""
    path: tuple[str, ...]

    @property
    def optional(self) -> bool:
        return self.definition > self.repetition


class Footer:
    def __init__(self, metadata: pq.FileMetaData, encoded: bytes, content_hash: str, entry: Entry) -> None:
        self.metadata, self.content_hash, path = metadata, content_hash, entry.path
        limits.enforce(metadata.num_columns, limits.COLUMNS, f"Columns in {path!r}", "Store them as lists.")
        decoder = self.decoder(pa.BufferReader(b""))
        schema = decoder.schema_arrow
        self.schema: pa.Schema = schema.remove_metadata()
        self.class_header = class_header(
            schema.with_metadata((metadata.metadata or {}) | (schema.metadata or {}))
        )
        self.groups = thrift.row_groups(encoded)
        self.rows = [group.rows for group in self.groups]  # some writers leave the footer's own total at zero
        for rows, chunks in self.groups:
            if rows and (len(chunks) != metadata.num_columns or any(chunk.values < rows for chunk in chunks)):
                raise ValueError("a row group does not have the rows and columns that it claims")
            if rows and any(chunk.stop > entry.file.size for chunk in chunks):
                raise ValueError("its data runs past its end, so part of the file is missing")
        self.leaves: dict[str, list[Leaf]] = {}
        self._renamed: dict[str, str] = {}
        for number, names in enumerate(decoder.column_paths):
            leaf = metadata.schema.column(number)
            physical = leaf.physical_type
            width = leaf.length if physical == "FIXED_LEN_BYTE_ARRAY" else _WIDTHS.get(physical, 0)
            levels = leaf.max_repetition_level, leaf.max_definition_level
            self.leaves.setdefault(names[0], []).append(Leaf(number, physical, width, *levels, tuple(names)))
        if metadata.num_rows > sum(self.rows) and self._has_unclaimed_rows():
            raise ValueError("a row group claims fewer rows than it holds")

    def renamed(self, renaming: Renaming) -> "Footer":
        """The same file, as if its columns had its table's names. Their inner fields keep their own."""
        view = copy.copy(self)
        view.schema, view._renamed = renaming.schema(self.schema), renaming.columns
        view.leaves = {
            name: [leaf._replace(path=(name, *leaf.path[1:])) for leaf in leaves]
            for name, leaves in zip(view.names(self.leaves), self.leaves.values(), strict=True)
        }
        return view

    def names(self, decoded: Iterable[str]) -> list[str]:
        """The names in `schema` of columns that a `decoder` has given."""
        return [self._renamed.get(name, name) for name in decoded]

    def _has_unclaimed_rows(self) -> bool:
        """The footer's total alone proves nothing, as some writers put that of a whole dataset there."""
        flat = [leaf.number for leaves in self.leaves.values() for leaf in leaves if not leaf.repetition]
        return any(
            any(chunks[n].values > rows for n in flat) if rows else any(chunk.values for chunk in chunks)
            for rows, chunks in self.groups
        )

    def decoder(self, source: Any, **options: Any) -> pq.ParquetReader:
        decoder = pq.ParquetReader()
        decoder.open(
            source,
            metadata=self.metadata,
            pre_buffer=False,
            page_checksum_verification=True,
            **_EXTENSION_TYPES,
            **options,
        )
        return decoder


def decoded_bytes(leaf: Leaf, chunk: ColumnChunk) -> int:
    """An estimate. Saved states rest on it, so it can never change."""
    if leaf.width:
        return chunk.values * leaf.width
    return chunk.values * 4 + (chunk.string_bytes or chunk.uncompressed_bytes)


def null_count(leaf: Leaf, chunk: ColumnChunk) -> int | None:
    return chunk.nulls if leaf.optional else 0


def load(entry: Entry, context: OpenContext) -> Footer:
    storage, key = context.storage, ("footer", entry.file)
    if footer := context.memos.get(key):
        return footer
    size, path = entry.file.size, entry.path
    tail = storage.read(entry.file, max(size - _TAIL_BYTES, 0), min(size, _TAIL_BYTES)).tobytes()
    if tail.endswith(b"PARE"):
        raise DataError(f"{path!r} is an encrypted parquet file, which cannot be read. Decrypt it first.")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(b"PAR1") or length + 4 > size:
        raise DataError(
            f"{path!r} has no parquet footer: it is truncated, still being written, or not parquet."
        )
    advice = "Write it with fewer row groups."
    limits.enforce(length, limits.PARQUET_FOOTER_BYTES, f"Bytes in the footer of {path!r}", advice)
    if length > len(tail):
        tail = storage.read(entry.file, size - length, length - len(tail)).tobytes() + tail
    with wrap_errors("parquet", path):
        parser = pq.ParquetReader()
        try:
            parser.open(pa.BufferReader(tail), pre_buffer=False)
        except PYARROW_ERRORS as error:
            if "too deeply nested" in str(error):  # pyarrow's own limit, which lies above ours
                raise LimitExceeded(
                    f"Levels of nesting in {path!r}: over the limit of {limits.NESTING_DEPTH}. Flatten it."
                ) from error
            raise
        content_hash = xxhash.xxh3_128_hexdigest(tail[-_HASHED_BYTES:])
        footer = Footer(parser.metadata, tail[-length:], content_hash, entry)
    context.memos.put(key, footer, 16 * KIB + 12 * length, bulky=True)  # parsed, it is many times larger
    return footer


def describe(entry: Entry, context: OpenContext) -> Shard:
    footer = load(entry, context)
    with wrap_errors("parquet", entry.path):
        record = tokenized.Record.among(footer.metadata.metadata)
        return Shard(entry, _summary(footer) | (record.header() if record else {}), footer.content_hash)


def _summary(footer: Footer) -> dict[str, Any]:
    groups = [group for group in footer.groups if group.rows]
    size, nulls = 0, {}
    for name, leaves in footer.leaves.items():
        chunks = [(leaf, group.chunks[leaf.number]) for group in groups for leaf in leaves]
        size += sum(itertools.starmap(decoded_bytes, chunks))
        counts = list(itertools.starmap(null_count, chunks))
        if counts == [group.rows for group in groups]:
            nulls[name] = "a"
        elif any(counts):
            nulls[name] = "s"
        else:
            nulls[name] = "u" if None in counts or _looks_null(footer, name, chunks) else "n"
    letters = "".join(nulls.get(name, "u") for name in footer.schema.names)
    return group_header(footer.schema, footer.rows, size, letters) | footer.class_header


def _looks_null(footer: Footer, name: str, chunks: list[tuple[Leaf, ColumnChunk]]) -> bool:
    """Whether a time has the count that numpy keeps for NaT, which a dense array could not tell from null."""
    if not any(chunk.low == _LEAST_INT64 for _, chunk in chunks):
        return False
    forms = (types.dense_form(field.type) for field in footer.schema if field.name == name)
    return any(form and form[0].kind in "Mm" for form in forms)
