"""Plain text, on the `row_groups.text_groups` base. Each line is a row, with the one column `text`."""

import codecs
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchwire_server.formats import Detection, Format, OpenContext, Precedence, Reader, Shard, SourceFiles
from batchwire_server.formats.row_groups import text_groups
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.text_groups import BadLine, Group, TextGroupReader
from batchwire_server.formats.sidecars import is_description
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import ByteStream

_SCHEMA = pa.schema([("text", pa.string())])
_ENCODING_ADVICE = "Save the file as UTF-8"


class TextFormat(Format):
    name, title = "text", "text"
    detection = Detection(fallback_extensions=("txt",), compressible=True, precedence=Precedence.LAST)
    scans = partitioned = True
    smaller_blocks = "decompress the files, or write smaller ones"

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        return [entry for entry in candidates if not is_description(entry.name)] or candidates

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        chunks, compression = text_groups.open_text(entry, context)
        head = next(chunks, b"")
        start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        try:
            text_groups.check_start(head, _ENCODING_ADVICE)
            pieces = _pieces(itertools.chain([head[start:]], chunks), entry.path)
            groups = text_groups.scan_pieces(pieces, _scan, lambda _: None, context)
        except BadLine as bad:
            raise bad.error(entry.path) from None
        header = text_groups.places_header(_SCHEMA, "n", groups, compression) | {"start": [start, 0]}
        return Shard(entry, header, text_groups.content_hash(groups))

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return TextReader(shards, context)


TEXT = TextFormat()


def _pieces(chunks: Iterator[bytes], path: str) -> Iterator[bytes]:
    def whole_bytes(data: bytes) -> int:
        return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # a line feed may follow the last byte

    return text_groups.cut(chunks, whole_bytes, path, 'Break it into lines, or pass format="files".')


def _scan(data: bytes) -> tuple[Group, None]:
    text_groups.require_utf8(data, _ENCODING_ADVICE)
    lines = text_groups.line_count(data) + (not data.endswith((b"\n", b"\r")))
    return Group.of(data, lines=lines, rows=lines), None


class TextReader(TextGroupReader):
    format, title = "text", "text"

    def pieces(self, shard: Shard, stream: ByteStream, part_bytes: int) -> Iterator[bytes]:
        return _pieces(text_groups.text_of(shard, stream), shard.entry.path)

    def parse(self, shard: Shard, data: bytes, schema: pa.Schema) -> Iterator[tuple[Arrays, int]]:
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        feeds = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n"))
        text = data.replace(b"\n", b"")
        edges = np.concatenate([[0], feeds - np.arange(len(feeds)), [len(text)]]).astype(np.int32)
        lines = pa.Array.from_buffers(pa.string(), len(feeds) + 1, [None, *map(pa.py_buffer, (edges, text))])
        yield {"text": lines}, len(lines)
