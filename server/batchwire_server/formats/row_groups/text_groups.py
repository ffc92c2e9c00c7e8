"""The base for files of text, such as CSV, whose groups are runs of whole rows.

A scan `cut`s a file into pieces, reads them side by side with `scan_pieces`, and records where they lie with
`places_header`. A file that is compressed, or not in UTF-8, can be read only from its start, and so is one
group. It is cut again as it is read.
"""

import codecs
import itertools
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.formats.files import LFS_ADVICE, LFS_MAGIC
from batchwire_server.formats.numpy.dtypes import sizes
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.header import group_header, wrap_errors
from batchwire_server.formats.row_groups.reading import RowGroupReader
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import CODECS, ByteStream, compression_of

GROUP_BYTES = 2 * limits.MIB
"""Saved states rest on this size, and on how `cut` uses it."""
UTF8 = "utf-8"
_PIECES_AT_ONCE = 16  # of one file

T = TypeVar("T")


class BadLine(Exception):
    """Its text continues a sentence whose subject is the line."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(cause)
        self.number = number
        """The line's number within its piece, from 0."""

    def error(self, path: str, lines_before: int = 0, noun: str = "Line") -> DataError:
        return DataError(f"{noun} {lines_before + self.number + 1:,} of {path!r} {self}.")


class Group(NamedTuple):
    nbytes: int
    lines: int
    rows: int
    hash: bytes

    @classmethod
    def of(cls, data: bytes, *, lines: int, rows: int) -> "Group":
        return cls(len(data), lines, rows, xxhash.xxh3_64_digest(data))


def open_text(
    entry: Entry, context: OpenContext, encoding: str = UTF8, start: int = 0
) -> tuple[Iterator[bytes], str | None]:
    """A file's chunks, for a scan, and its compression."""
    compression = compression_of(context.storage.read_head(entry.file, 16))
    stream = ByteStream(context.storage, entry, compression, context.progress)
    return _chunks(stream, entry.path, encoding, start), compression


def text_of(shard: Shard, stream: ByteStream) -> Iterator[bytes]:
    """The chunks of a described shard, from its first row on."""
    header = shard.header
    return _chunks(stream, shard.entry.path, header.get("encoding", UTF8), header.get("start", [0])[0])


def _chunks(stream: ByteStream, path: str, encoding: str, start: int) -> Iterator[bytes]:
    """The stream's text as UTF-8, from byte `start` of that. Text that claims to be UTF-8 is not checked."""
    chunks: Iterator[bytes] = iter(lambda: stream.read(GROUP_BYTES), b"")
    if encoding != UTF8:
        chunks = (text.encode() for text in codecs.iterdecode(chunks, encoding))
    try:
        for chunk in chunks:
            if start < len(chunk):
                yield chunk[start:]
            start = max(0, start - len(chunk))
    except UnicodeError:
        raise DataError(f"{path!r} is not {encoding}. Pass the `encoding` that it was saved in.") from None


def cut(
    chunks: Iterable[bytes], whole_bytes: Callable[[bytes], int], path: str, advice: str, line: int = 0
) -> Iterator[bytes]:
    """The same bytes, in pieces of whole rows. `line` counts the lines before them.

    `whole_bytes` says how many bytes of a text are whole rows. `advice` is for a row that is too long.
    """
    held: list[bytes] = []
    wanted = GROUP_BYTES // 2
    for chunk in chunks:
        if sum(map(len, held)) >= wanted:
            data = b"".join(held)
            if end := whole_bytes(data):
                yield data[:end]
                line += data.count(b"\n", 0, end)
            else:
                what = f"Bytes in the row that starts on line {line + 1:,} of {path!r}"
                limits.enforce(len(data), limits.LINE_BYTES, what, advice)
            held = [data[end:]]
            wanted = min(max(GROUP_BYTES // 2, 2 * len(held[0])), limits.LINE_BYTES + 1)
        held.append(chunk)
    if data := b"".join(held):
        yield data


def scan_pieces(
    pieces: Iterator[bytes],
    scan: Callable[[bytes], tuple[Group, T]],
    join: Callable[[T], None],
    context: OpenContext,
) -> list[Group]:
    """Scan the pieces side by side, and `join` what is learnt of them, in their order.

    The first piece is scanned before any other. Raises the first `BadLine`, numbered from that one's start.
    """
    groups, numbers, lock = list[Group](), itertools.count(), threading.Lock()
    done: dict[int, tuple[Group, T] | Exception] = {}

    def scan_next(_: int) -> bool:
        try:
            with lock:
                number = next(numbers)
                data = next(pieces, None)
            if data is not None:
                done[number] = scan(data)
        except Exception as error:
            done[number] = error
        return number in done

    more, progress = True, context.progress.unmeasured()
    while more:
        turns = range(_PIECES_AT_ONCE if len(groups) > 1 else 1)  # most files have one piece
        more = all(context.storage.parallel_map(scan_next, turns, progress, remote=False))
        while (result := done.pop(len(groups), None)) is not None:
            if isinstance(result, BadLine):
                result.number += sum(group.lines for group in groups)
            if isinstance(result, Exception):
                raise result
            groups.append(result[0])
            join(result[1])
    return groups


def places_header(
    schema: pa.Schema, nulls: str, groups: Sequence[Group], compression: str | None, encoding: str = UTF8
) -> dict[str, Any]:
    """A format may add "start": the bytes and the lines that come before the first group."""
    rows, nbytes = [group.rows for group in groups], [group.nbytes for group in groups]
    streamed = compression or encoding != UTF8
    header = group_header(schema, [sum(rows)] if streamed else rows, sum(nbytes), nulls)
    header |= {"compression": compression} | ({} if encoding == UTF8 else {"encoding": encoding})
    return header if streamed else header | {"sizes": nbytes, "lines": [group.lines for group in groups]}


def content_hash(groups: Sequence[Group], more: bytes = b"") -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(group.hash for group in groups) + more)


def line_count(data: bytes) -> int:
    """The number of line ends, of all three kinds."""
    count = data.count(b"\n")
    return count + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else count


def check_start(head: bytes, advice: str) -> None:
    """Refuse two kinds of file that would pass for text: UTF-16 with no mark, and a Git LFS pointer."""
    if b"\0" in head[:4] or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BadLine(0, f"is not UTF-8. {advice}")
    if head.startswith(LFS_MAGIC):
        raise BadLine(0, LFS_ADVICE.rstrip("."))


def require_utf8(data: bytes, advice: str) -> None:
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        raise BadLine(line_count(data[: error.start]), f"is not UTF-8. {advice}") from None


class TextGroupReader(RowGroupReader):
    """For shards that `places_header` describes. A subclass says how to cut a text, and to parse a piece."""

    title: str

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        super().__init__(shards, context)
        self._starts = [_group_starts(shard) for shard in shards]
        self._types = {column.name: column.arrow_type for column in self.columns}

    @abstractmethod
    def pieces(self, shard: Shard, stream: ByteStream, part_bytes: int) -> Iterator[bytes]:
        """All the rows of a shard that can be read only from its start."""

    @abstractmethod
    def parse(self, shard: Shard, data: bytes, schema: pa.Schema) -> Iterator[tuple[Arrays, int]]:
        """A piece's columns, in parts, each with its number of lines. Raises `BadLine` for the next part."""

    def noun(self, shard: Shard) -> str:
        """What a `BadLine` counts."""
        return "Line"

    def decode(self, shard: int, group: int, names: Sequence[str], part_bytes: int) -> Iterator[Arrays]:
        own, storage = self.shards[shard], self.context.storage
        schema = pa.schema([(name, self._types[name]) for name in names])
        start, line = self._starts[shard][group].tolist()
        if "sizes" in own.header:
            pieces = iter([storage.read(own.entry.file, start, own.header["sizes"][group]).tobytes()])
        else:
            pieces = self.pieces(own, ByteStream(storage, own.entry, own.header["compression"]), part_bytes)
        try:
            with wrap_errors(self.title, own.entry.path):
                for data in pieces:
                    for part, lines in self.parse(own, data, schema):
                        line += lines
                        if len(part[names[0]]):
                            yield part
        except BadLine as bad:
            raise bad.error(own.entry.path, line, self.noun(own)) from None


def _group_starts(shard: Shard) -> np.ndarray:
    """The byte and the line at which each group starts."""
    header = shard.header
    first = np.array(sizes(header.get("start", [0, 0])), np.int64).reshape(1, 2)
    if "sizes" not in header:
        if header["compression"] not in (None, *CODECS) or len(header["rows"]) != 1:
            raise ValueError("its compression is not known")
        return first
    counts = np.array([sizes(header["sizes"]), sizes(header["lines"])], np.int64).T.reshape(
        len(header["rows"]), 2
    )
    starts = np.vstack([first, counts]).cumsum(axis=0)
    if (
        starts[-1, 0] != shard.entry.file.size
        or not counts[:, 0].all()
        or (counts >= 2 * limits.LINE_BYTES).any()
    ):
        raise ValueError("its groups do not fit its file")
    return starts
