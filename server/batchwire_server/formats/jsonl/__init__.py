"""JSON Lines, on the `row_groups` base. A group is a run of lines, or all of a compressed file.

`lines` turns bytes into columns, and `kinds` finds the type that holds some values. `scanning` uses both to
describe a file, and `reading` to serve it. They are imported late, since pyarrow.json is slow to.
"""

import codecs
import re
from collections.abc import Sequence

from batchwire_server.formats import Format, OpenContext, Precedence, Reader, Shard, SourceFiles, extension_of
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import inflated_head

_OBJECT = re.compile(rb'\s*\{\s*["}]')
_TWO_LINES = re.compile(rb"\}\s*\n\{")
_NOTES = re.compile(
    r"(?:dataset_info|dataset_infos|features|state|stats|.*_stats|config|meta|metadata)\.json"
)


class JsonlFormat(Format):
    name, title = "jsonl", "JSON Lines"
    extensions, doubtful_extensions = ("jsonl", "ndjson"), ("json",)
    compressible = scans = partitioned = True
    precedence = Precedence.LAST
    smaller_blocks = "decompress the files, or write smaller ones"

    def claims(self, name: str) -> bool:
        """Nobody compresses a config, so a compressed .json is data."""
        inner = extension_of(name, under_compression=True)
        return inner in self.extensions or (inner == "json" and inner != extension_of(name))

    def recognises(self, head: bytes) -> bool:
        return any(
            _OBJECT.match(start.removeprefix(codecs.BOM_UTF8)) for start in (head, inflated_head(head))
        )

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        names = {entry.name for entry in candidates}
        others = [e for e in found.entries if extension_of(e.name) == "json" and e.name not in names]
        for entry in others[:8]:
            head = context.storage.read(entry.file, 0, min(entry.file.size, 1 << 16)).tobytes()
            named_alike = any(".json." in name for name in names) and not _NOTES.fullmatch(entry.base_name)
            if self.recognises(head) and (named_alike or _TWO_LINES.search(head)):
                found.warnings.append(
                    f"{entry.path!r} is skipped, since its neighbours are named as JSON Lines and it is not. "
                    "If it is a shard, rename it, or list the files."
                )
                break
        return [entry for entry in candidates if not _NOTES.fullmatch(entry.base_name)] or candidates

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        from batchwire_server.formats.jsonl.scanning import describe

        return describe(entry, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        from batchwire_server.formats.jsonl.reading import JsonlReader

        return JsonlReader(shards, context)


JSONL = JsonlFormat()
