"""Lets the sources of a mix that select from the same files share one read of them.

Each keeps only its own rows in its own blocks. On the way there, the stored rows pass through the block
cache, where the other sources find them for as long as there is room.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np

from batchwire._shared.columns import Rows
from batchwire._shared.data.choices import Slice
from batchwire_server.base.threads import FairPool
from batchwire_server.engine.cache.budget import Scratch
from batchwire_server.engine.cache.file_source import FileSource, LoadingResources
from batchwire_server.formats.marked_rows import read_marked
from batchwire_server.formats.reader import Bounds, Reader, runs
from batchwire_server.selection.choosing import arithmetic_subset
from batchwire_server.selection.subsets import SubsetReader
from batchwire_server.storage import Storage

_UNCOUNTED = Scratch(1 << 62)
"""Whoever reads has borrowed already, and must not wait for a second loan."""


class _OwnThread(FairPool):
    """The caller may be a loading thread itself, and so must not wait for one."""

    def submit(self, owner: object, task: Callable[[], None], *, waits_for: Hashable = None) -> None:
        task()


class SharedReader(SubsetReader):
    """All the rows of a reader."""

    def __init__(self, stored: Reader, loading: LoadingResources, purpose: object) -> None:
        """`purpose` holds whatever else the rows depend on, besides the shards and the columns."""
        super().__init__(stored, arithmetic_subset(Slice(), stored.layout, 0))
        sections = stored.first_sections[:-1].tolist()
        shards = [stored.section_key(section, loading.storage) for section in sections]
        self._key = hashlib.sha256(repr(("shared", stored.columns, purpose, shards)).encode()).digest()
        self._source, self._cache = FileSource(stored, [], self._key, loading), loading.cache
        self._source.scratch = _UNCOUNTED

    def statistics(self, section: int) -> Iterator[Mapping[str, Bounds]]:
        return self._inner.statistics(section)

    def section_key(self, section: int, storage: Storage | None) -> str:
        return self._inner.section_key(section, storage)

    def _parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        source, base = self._source, int(self.layout.section_starts[section])
        if start == stop or self.columns != source.columns:  # the second, if it has been narrowed
            yield from read_marked(self._inner, section, start, stop, part_bytes)
            return
        numbers = source.blocks.of_ranges(np.array([base + start]), np.array([base + stop]))
        firsts, lasts = np.clip(source.blocks.bounds(numbers), base + start, base + stop).tolist()
        for number, first, last in zip(numbers.tolist(), firsts, lasts, strict=True):
            yield from self._from_block(number, first, last, part_bytes)

    def _from_block(self, number: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        source, cache = self._source, self._cache
        sizes = source.block_bytes(*source.blocks.bounds(np.array([number]))).tolist()
        if cache.fits(self._key, [number], sizes, self):
            [block] = cache.pin(self._key, [number], sizes, source, _OwnThread(0, ""), self)
            try:
                block.done.wait()
                if block.parts is not None and not any(part.causes for part in block.parts):
                    gatherer, rows = source.gatherer(block.parts), np.arange(start, stop)
                    for run in runs(gatherer.sizes(rows) + source.groups.stride, part_bytes):
                        taken = gatherer.take(rows[run], {})
                        yield {column.name: taken[column.name] for column in self.columns}
                    return
            finally:
                cache.unpin([block])
        # There is no room, or there is a fault that a plain read will name.
        section = int(self.layout.section_of(np.asarray(start)))
        base = int(self.layout.section_starts[section])
        yield from read_marked(self._inner, section, start - base, stop - base, part_bytes)
