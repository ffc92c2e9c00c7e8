"""A dataset of JSON Lines, or of JSON arrays."""

import functools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns.json_text import JSON
from batchwire_server.formats.jsonl import inference, lossless
from batchwire_server.formats.jsonl.array_items import Items, item_pieces
from batchwire_server.formats.jsonl.lines import Lines, pieces
from batchwire_server.formats.jsonl.scanning import describe, is_array
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.rescanning import rescanned
from batchwire_server.formats.row_groups import types
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.header import schema_from_text
from batchwire_server.formats.row_groups.schema import StoredTypes, UnifiedSchema
from batchwire_server.formats.row_groups.text_groups import GROUP_BYTES, TextGroupReader, text_of
from batchwire_server.storage.streams import ByteStream


class JsonlSchema(UnifiedSchema):
    """Each shard has whatever keys its own lines happen to have, so the shards are expected to differ."""

    schemaless = True

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        self._irregular = {name for shard in shards for name in shard.header.get("irregular", ())}
        super().__init__(shards, context)

    def _unified(self, name: str, found: StoredTypes) -> pa.DataType:
        if name in self._partitions.keys and any(name in own for own in self.constants):
            return super()._unified(name, found)
        stored = [each.type for each in found]
        kind = functools.reduce(inference.widened, stored)
        regular = name not in self._irregular and all(lossless.holds_type(kind, own) for own in stored)
        return kind if regular or self._context.comparing else JSON


class JsonlReader(TextGroupReader):
    format, title, schema_class = "jsonl", "JSON Lines", JsonlSchema

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        shards = rescanned(shards, context, outdated=lambda s: _is_outdated(s, context), describe=describe)
        super().__init__(shards, context)
        self._refuse_unrelated()

    def _refuse_unrelated(self) -> None:
        """Refuse a file that shares no key with the largest, such as a config. Its rows would be all null."""
        largest = max(range(len(self.shards)), key=lambda shard: self.shards[shard].entry.file.size)
        usual = set(self.schema.stored[largest].names)
        for shard, schema in zip(self.shards, self.schema.stored, strict=True):
            if (
                schema.names
                and usual.isdisjoint(schema.names)
                and not (shard.entry.explicit or shard.from_manifest)
            ):
                self.context.refuse(
                    "stray_shards",
                    f"{shard.entry.path!r} shares no key with {self.shards[largest].entry.path!r}, yet its "
                    "lines would be rows too. If it is not data, use a glob that leaves it out.",
                )

    def pieces(self, shard: Shard, stream: ByteStream, part_bytes: int) -> Iterator[bytes]:
        if is_array(shard):
            return item_pieces(text_of(shard, stream), shard.entry.path)
        return pieces(stream, min(part_bytes, GROUP_BYTES), shard.entry.path)

    def parse(self, shard: Shard, data: bytes, schema: pa.Schema) -> Iterator[tuple[Arrays, int]]:
        whole = Items(data, shard.entry.path).lines() if is_array(shard) else Lines(data)
        for lines in whole.narrowed(inference.field_count(pa.struct(schema))):
            yield lines.columns(schema), lines.count

    def noun(self, shard: Shard) -> str:
        return "Item" if is_array(shard) else "Line"


class JsonReader(JsonlReader):
    format, title = "json", "JSON"

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        super().__init__(shards, context)
        if all(shard.header["rows"] == [1] and not is_array(shard) for shard in shards):
            raise DataError(
                f"{shards[0].entry.path!r} holds one object, not an array. Save its rows as an array of "
                'objects, as to_json(orient="records") does. If the object is one row, pass format="jsonl".'
            )


def _is_outdated(shard: Shard, context: OpenContext) -> bool:
    """Release 0.1 did not record which columns are irregular. That matters only for those with objects."""
    if "irregular" in shard.header:
        return False
    wanted = [f for f in schema_from_text(shard.header["schema"]) if f.name in (context.columns or [f.name])]
    return any(
        field.name in shard.header["problems"] or (types.has_struct(field.type) and not context.comparing)
        for field in wanted
    )
