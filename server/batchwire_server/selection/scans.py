"""Passes over a dataset's sections on opening, and the cache that spares repeating them."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from batchwire._shared.columns import Rows
from batchwire_server.base.layout import Layout
from batchwire_server.base.limits import MIB
from batchwire_server.base.lru import LRU
from batchwire_server.formats.parquet import ParquetReader
from batchwire_server.formats.reader import OpenContext, Reader

T = TypeVar("T")

_PART_BYTES = 1 * MIB  # small, as dozens of sections are scanned at once on S3
_results: LRU[Any] = LRU(256 * MIB)


def identities(reader: Reader, purpose: object) -> Callable[[int], Hashable]:
    """Cache keys for a plain reader's sections: equal for the same pinned bytes, columns and `purpose`."""
    question = _digest((reader.format, reader.columns, purpose))  # a repr, unlike a hash, tells 1 from True
    if isinstance(reader, ParquetReader):
        return lambda section: (question, reader.identity(section))
    dataset = _digest([(shard.entry, shard.companions) for shard in reader.shards])
    return lambda section: (question, dataset, section)


def scan(
    layout: Layout, context: OpenContext, task: str, key: Callable[[int], Hashable], work: Callable[[int], T]
) -> list[T | None]:
    """`work` on each section whose `key` is not in the cache. An empty section gives None."""

    def cached(section: int) -> T | None:
        if not layout.section_rows[section]:
            return None
        if (result := _results.get(name := key(section))) is None:
            result = work(section)
            _results.put(name, result, 512 + getattr(result, "nbytes", 0))
        return result

    context.progress.begin(task, len(layout.section_rows))
    return context.storage.each(
        cached, range(len(layout.section_rows)), context.progress, remote=layout.remote
    )


def parts(reader: Reader, section: int, context: OpenContext) -> Iterator[Rows]:
    """A whole section, with signs of life along the way."""
    for part in reader.read(section, 0, int(reader.layout.section_rows[section]), _PART_BYTES):
        context.progress.advance(0)
        yield part


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()
