"""A file's footer, and the summary of it that stands in for it on opening."""

import base64
import functools
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from batchwire import DataError, LimitExceeded
from batchwire_server.base import limits
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.lru import LRU
from batchwire_server.formats.parquet import thrift
from batchwire_server.formats.parquet.thrift import ColumnChunk
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups import types
from batchwire_server.storage import Entry, Storage

_TAIL_BYTES = 64 * KIB  # holds most footers, so that one read is enough
_DIGEST_BYTES = 4 * KIB
_LEAST_INT64 = (-(2**63)).to_bytes(8, "little", signed=True)
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8}

PYARROW_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError)


@contextmanager
def blaming(path: str, column: str | None = None) -> Iterator[None]:
    """Turn pyarrow's errors into ours."""
    try:
        yield
    except PYARROW_ERRORS as error:
        what = repr(path) if column is None else f"Column {column!r} of {path!r}"
        raise DataError(f"{what} cannot be read as parquet: {str(error).strip().rstrip('.')}.") from error


class Leaf(NamedTuple):
    """A physical column. A nested column has several."""

    number: int
    physical: str
    width: int
    """Of a decoded value. 0 if that varies."""
    optional: bool


class Footer:
    def __init__(self, metadata: pq.FileMetaData, encoded: bytes, digest: str, entry: Entry) -> None:
        self.metadata, self.digest, path = metadata, digest, entry.path
        limits.enforce(metadata.num_columns, limits.COLUMNS, f"Columns in {path!r}", "Store them as lists.")
        decoder = self.decoder(pa.BufferReader(b""))
        self.schema: pa.Schema = decoder.schema_arrow.remove_metadata()
        self.groups = thrift.row_groups(encoded)
        self.rows = [group.rows for group in self.groups]  # some writers leave the footer's own total at zero
        for rows, chunks in self.groups:
            if rows and (len(chunks) != metadata.num_columns or any(chunk.values < rows for chunk in chunks)):
                raise ValueError("a row group does not have the rows and columns that it claims")
            if rows and any(chunk.stop > entry.file.size for chunk in chunks):
                raise ValueError("its data runs past its end, so part of the file is missing")
        self.leaves: dict[str, list[Leaf]] = {}
        for number, (name, *_) in enumerate(decoder.column_paths):
            leaf = metadata.schema.column(number)
            physical = leaf.physical_type
            width = leaf.length if physical == "FIXED_LEN_BYTE_ARRAY" else _WIDTHS.get(physical, 0)
            optional = leaf.max_definition_level > leaf.max_repetition_level
            self.leaves.setdefault(name, []).append(Leaf(number, physical, width, optional))

    def decoder(self, source: Any, **options: Any) -> pq.ParquetReader:
        decoder = pq.ParquetReader()
        decoder.open(
            source,
            metadata=self.metadata,
            pre_buffer=False,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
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


_footers: LRU[Footer] = LRU(128 * MIB)


def load(entry: Entry, storage: Storage) -> Footer:
    if footer := _footers.get(entry.file):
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
    with blaming(path):
        parser = pq.ParquetReader()
        try:
            parser.open(pa.BufferReader(tail), pre_buffer=False)
        except PYARROW_ERRORS as error:
            if "too deeply nested" in str(error):  # pyarrow's own limit, which lies above ours
                raise LimitExceeded(
                    f"Levels of nesting in {path!r}: over the limit of {limits.NESTING_DEPTH}. Flatten it."
                ) from error
            raise
        digest = xxhash.xxh3_128_hexdigest(tail[-_DIGEST_BYTES:])
        footer = Footer(parser.metadata, tail[-length:], digest, entry)
    _footers.put(entry.file, footer, 16 * KIB + 12 * length)  # parsed, it is many times larger
    return footer


def describe(entry: Entry, format: str, context: OpenContext) -> Shard:
    footer = load(entry, context.storage)
    with blaming(entry.path):
        return Shard(entry, _summary(footer), footer.digest)


def _summary(footer: Footer) -> dict[str, Any]:
    """`nulls` has a letter a column: its statistics show [n]one, [s]ome or [a]ll, or leave it [u]nknown."""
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
    return {
        "schema": _schema_to_text(footer.schema.serialize().to_pybytes()),
        "rows": footer.rows,
        "bytes": size,
        "nulls": "".join(nulls.get(name, "u") for name in footer.schema.names),
    }


def _looks_null(footer: Footer, name: str, chunks: list[tuple[Leaf, ColumnChunk]]) -> bool:
    """Whether a time has the count that numpy keeps for NaT, which a dense array could not tell from null."""
    if not any(chunk.low == _LEAST_INT64 for _, chunk in chunks):
        return False
    forms = (types.dense_form(field.type) for field in footer.schema if field.name == name)
    return any(form and form[0].kind in "Mm" for form in forms)


@functools.lru_cache(16)
def _schema_to_text(serialized: bytes) -> str:
    return base64.b64encode(zlib.compress(serialized)).decode()


def schema_from_text(text: str) -> pa.Schema:
    try:
        serialized = zlib.decompressobj().decompress(base64.b64decode(text), limits.PARQUET_FOOTER_BYTES)
        return pa.ipc.read_schema(pa.py_buffer(serialized))
    except (zlib.error, EOFError) as error:
        raise ValueError(str(error)) from error


def check_nesting(field: pa.Field, path: str) -> None:
    what = f"Levels of nesting in column {field.name!r} of {path!r}"
    limits.enforce(
        types.depth(field.type), limits.NESTING_DEPTH, what, "Flatten it, or leave it out of `columns`."
    )
