"""MXNet RecordIO: the formats `recordio`, `insightface` and `recordio-raw`."""

from collections.abc import Sequence

from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.formats.recordio.describing import describe
from batchwire_server.formats.recordio.index import companions
from batchwire_server.formats.recordio.reading import RecordioReader

__all__ = ["companions", "describe", "reader"]


def reader(shards: Sequence[Shard], format: str, context: OpenContext) -> Reader:
    return RecordioReader(shards, format, context)
