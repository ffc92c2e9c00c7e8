"""Parquet shards. pyarrow decodes them, from bytes that `Storage` has read."""

from collections.abc import Sequence

from batchwire_server.formats.parquet.footer import describe
from batchwire_server.formats.parquet.reading import ParquetReader
from batchwire_server.formats.reader import OpenContext, Reader, Shard

__all__ = ["ParquetReader", "describe", "reader"]


def reader(shards: Sequence[Shard], format: str, context: OpenContext) -> Reader:
    return ParquetReader(shards, context)
