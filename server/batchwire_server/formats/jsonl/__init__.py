"""JSON Lines and JSON arrays, on the `row_groups.text_groups` base. Either format reads files of both kinds.

`lines` turns bytes into columns, and `structural_index` cuts out values that stay JSON. `inference` finds a
type for some values, and `lossless` checks that it changes none. `scanning` describes a file, and `reading`
serves it. `array_items` rewrites an array's items as lines, and `one_object` spots a table saved as one.
All are imported late, since importing pyarrow.json is slow.
"""

import codecs
import re
from collections.abc import Sequence

from batchwire_server.formats import (
    Detection,
    Format,
    OpenContext,
    Precedence,
    Reader,
    Shard,
    SourceFiles,
    extension_of,
)
from batchwire_server.formats.sidecars import is_writers_json, without_descriptions
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import inflated_head

ARRAY_START = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*\[(?!\0)")
_KEY = re.compile(r'"([^"]*)"\s*:')
_OBJECT = re.compile(rb'\s*\{\s*["}]')


class JsonlFormat(Format):
    name, title = "jsonl", "JSON Lines"
    detection = Detection(("jsonl", "ndjson"), ("json",), compressible=True, precedence=Precedence.LAST)
    scans = partitioned = True
    smaller_blocks = "decompress the files, or write smaller ones"

    def claims(self, name: str) -> bool:
        """Nobody compresses a config, so a compressed .json is data."""
        inner = extension_of(name, under_compression=True)
        return inner in self.detection.extensions or (inner == "json" and inner != extension_of(name))

    def recognises(self, head: bytes) -> bool:
        return any(
            _OBJECT.match(start.removeprefix(codecs.BOM_UTF8)) for start in (head, inflated_head(head))
        )

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        return [entry for entry in candidates if not is_writers_json(entry.base_name)] or candidates

    def ambiguity(self, shards: Sequence[Shard]) -> str | None:
        from batchwire_server.formats.jsonl.one_object import table_in_one_object

        return table_in_one_object(shards)

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        from batchwire_server.formats.jsonl.scanning import describe

        return describe(entry, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        from batchwire_server.formats.jsonl.reading import JsonlReader

        return JsonlReader(shards, context)


class JsonFormat(JsonlFormat):
    """Its files share their extension with JSON Lines, and are told from them by their first bytes."""

    name, title = "json", "JSON"
    detection = Detection(
        fallback_extensions=("json", "jsonl", "ndjson"), compressible=True, precedence=Precedence.LAST
    )

    def claims(self, name: str) -> bool:
        return False

    def recognises(self, head: bytes) -> bool:
        return False

    def prefers(self, head: bytes) -> bool:
        return bool(ARRAY_START.match(head))

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        def first_keys(entry: Entry) -> set[str]:
            head = context.storage.read_head(entry.file, 1 << 16)
            return set(
                _KEY.findall((inflated_head(head) or head).partition(b"}")[0].decode(errors="replace"))
            )

        return without_descriptions(candidates, first_keys)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        from batchwire_server.formats.jsonl.reading import JsonReader

        return JsonReader(shards, context)


JSONL, JSON = JsonlFormat(), JsonFormat()
