"""A dataset of JSON Lines."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns.json_text import JSON
from batchwire_server.base import limits
from batchwire_server.formats.jsonl import inference, lossless
from batchwire_server.formats.jsonl.lines import BadLine, Lines, pieces
from batchwire_server.formats.jsonl.scanning import GROUP_BYTES, describe
from batchwire_server.formats.numpy.dtypes import sizes
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.rescanning import rescanned
from batchwire_server.formats.row_groups import types
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.header import schema_from_text, wrap_errors
from batchwire_server.formats.row_groups.reading import RowGroupReader
from batchwire_server.formats.row_groups.schema import StoredTypes, UnifiedSchema
from batchwire_server.storage.streams import CODECS, ByteStream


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


class JsonlReader(RowGroupReader):
    format, schema_class = "jsonl", JsonlSchema

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        shards = rescanned(shards, context, outdated=lambda s: _is_outdated(s, context), describe=describe)
        super().__init__(shards, context)
        self._starts = [_group_starts(shard) for shard in shards]
        self._types = {column.name: column.arrow_type for column in self.columns}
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

    def decode(self, shard: int, group: int, names: Sequence[str], part_bytes: int) -> Iterator[Arrays]:
        entry, compression = self.shards[shard].entry, self.shards[shard].header["compression"]
        schema = pa.schema([(name, self._types[name]) for name in names])
        if compression:
            stream, line = ByteStream(self.context.storage, entry, compression), 0
            groups = pieces(stream, min(part_bytes, GROUP_BYTES), entry.path)
        else:
            (start, line), (stop, _) = self._starts[shard][group : group + 2].tolist()
            groups = iter([Lines(self.context.storage.read(entry.file, start, stop - start).tobytes())])
        fields = inference.field_count(pa.struct(schema))
        for lines in (run for whole in groups for run in whole.narrowed(fields)):
            try:
                with wrap_errors("JSON Lines", entry.path):
                    part = lines.columns(schema)
            except BadLine as bad:
                raise DataError(f"Line {line + bad.number + 1:,} of {entry.path!r} {bad}.") from None
            line += lines.count
            if len(part[names[0]]):
                yield part


def _is_outdated(shard: Shard, context: OpenContext) -> bool:
    """Release 0.1 did not record which columns are irregular. That matters only for those with objects."""
    if "irregular" in shard.header:
        return False
    wanted = [f for f in schema_from_text(shard.header["schema"]) if f.name in (context.columns or [f.name])]
    return any(
        field.name in shard.header["problems"] or (types.has_struct(field.type) and not context.comparing)
        for field in wanted
    )


def _group_starts(shard: Shard) -> np.ndarray:
    """The byte and the line at which each group starts, and then the file's end."""
    header = shard.header
    if header["compression"]:
        if header["compression"] not in CODECS or len(header["rows"]) != 1:
            raise ValueError("its compression is not known")
        return np.empty((0, 2), np.int64)
    counts = np.array([sizes(header["sizes"]), sizes(header["lines"])], np.int64).T.reshape(
        len(header["rows"]), 2
    )
    if (
        counts[:, 0].sum() != shard.entry.file.size
        or not ((counts > 0) & (counts < 2 * limits.LINE_BYTES)).all()
    ):
        raise ValueError("its groups do not fit its file")
    return np.vstack([[0, 0], counts.cumsum(axis=0)])
