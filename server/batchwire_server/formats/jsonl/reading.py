"""A dataset of JSON Lines."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.formats.jsonl.lines import BadLine, Lines, pieces
from batchwire_server.formats.jsonl.scanning import GROUP_BYTES
from batchwire_server.formats.numpy.dtypes import sizes
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.header import blaming
from batchwire_server.formats.row_groups.reading import RowGroupReader
from batchwire_server.storage.streams import CODECS, ByteStream


class JsonlReader(RowGroupReader):
    format, schemaless = "jsonl", True

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        super().__init__(shards, context)
        self._starts = [_group_starts(shard) for shard in shards]
        self.warnings = [*self.warnings, *self._strangers()]

    def _strangers(self) -> Iterator[str]:
        largest = max(range(len(self.shards)), key=lambda shard: self.shards[shard].entry.file.size)
        usual = set(self.schema.stored[largest].names)
        for shard, schema in zip(self.shards, self.schema.stored, strict=True):
            if schema.names and usual.isdisjoint(schema.names):
                yield (
                    f"{shard.entry.path!r} shares no key with {self.shards[largest].entry.path!r}, yet its "
                    "lines are rows too. If it is not data, use a glob that leaves it out."
                )
                return

    def decode(self, shard: int, group: int, names: Sequence[str], part_bytes: int) -> Iterator[Arrays]:
        entry, compression = self.shards[shard].entry, self.shards[shard].header["compression"]
        schema = pa.schema([self.schema.stored[shard].field(name) for name in names])
        if compression:
            stream, line = ByteStream(self.context.storage, entry, compression), 0
            groups = pieces(stream, min(part_bytes, GROUP_BYTES), entry.path)
        else:
            (start, line), (stop, _) = self._starts[shard][group : group + 2].tolist()
            groups = iter([Lines(self.context.storage.read(entry.file, start, stop - start).tobytes())])
        for lines in groups:
            try:
                with blaming("JSON Lines", entry.path):
                    part = lines.columns(schema)
            except BadLine as bad:
                raise DataError(f"Line {line + bad.number + 1:,} of {entry.path!r} {bad}.") from None
            line += lines.count
            if len(part[names[0]]):
                yield part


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
