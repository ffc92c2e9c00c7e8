"""Passes over a dataset's sections on opening, and the cache that spares repeating them."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from batchwire._shared.columns import Rows
from batchwire_server.base.layout import Layout
from batchwire_server.base.limits import MIB
from batchwire_server.formats.reader import OpenContext, Reader

T = TypeVar("T")

_PART_BYTES = 1 * MIB  # small, as dozens of sections are scanned at once on S3


def section_keys(reader: Reader, purpose: object) -> Callable[[int], Hashable]:
    """Cache keys for a reader's sections: equal for the same pinned bytes, columns and `purpose`."""
    # A repr, unlike a hash, tells 1 from True.
    question = hashlib.sha256(repr((reader.format, reader.columns, purpose)).encode()).digest()
    return lambda section: (question, reader.section_key(section))


def scan(
    layout: Layout, context: OpenContext, task: str, key: Callable[[int], Hashable], work: Callable[[int], T]
) -> list[T | None]:
    """`work` on each section whose `key` is not in the cache. An empty section gives None."""

    def cached(section: int) -> T | None:
        if not layout.section_rows[section]:
            return None
        if (result := context.memos.get(name := key(section))) is None:
            result = work(section)
            context.memos.put(name, result, 512 + getattr(result, "nbytes", 0))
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
