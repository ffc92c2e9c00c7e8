"""JSON Lines, on the `row_groups` base. A group is a run of lines, or all of a compressed file.

`lines` turns bytes into columns, and `structural_index` cuts out values that stay JSON. `inference` finds a
type for some values, and `lossless` checks that it changes none. `scanning` describes a file, and `reading`
serves it. All are imported late, since importing pyarrow.json is slow.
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
from batchwire_server.formats.sidecars import is_writers_json
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import inflated_head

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

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        from batchwire_server.formats.jsonl.scanning import describe

        return describe(entry, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        from batchwire_server.formats.jsonl.reading import JsonlReader

        return JsonlReader(shards, context)


JSONL = JsonlFormat()
