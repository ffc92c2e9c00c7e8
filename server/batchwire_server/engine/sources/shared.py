"""Lets the sources of a mix that select from the same files share one read of them.

Each keeps only its own rows in its own blocks. On the way there, the stored rows pass through the block
cache, where the other sources find them for as long as there is room.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from batchwire._shared.columns import Rows
from batchwire._shared.data.choices import Slice
from batchwire_server.base.rows import runs
from batchwire_server.base.source import stored_bytes
from batchwire_server.base.threads import FairPool
from batchwire_server.engine.cache.budget import Scratch
from batchwire_server.engine.cache.parts import Gatherer
from batchwire_server.engine.sources.cached import Cached, LoadingResources
from batchwire_server.formats.reader import Reader
from batchwire_server.selection.arithmetic import arithmetic_subset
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
        shards = [
            stored.section_key(section, loading.storage) for section in stored.first_sections[:-1].tolist()
        ]
        key = hashlib.sha256(repr(("shared", stored.columns, purpose, shards)).encode()).digest()
        self._cached, self._cache = Cached(stored, [], key, loading), loading.cache
        self._cached.scratch = _UNCOUNTED

    def section_key(self, section: int, storage: Storage | None) -> str:
        return self.inner.section_key(section, storage)

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        blocks, base = self._cached.blocks, int(self.layout.section_starts[section])
        if start < stop:
            numbers = blocks.of_ranges(np.array([base + start]), np.array([base + stop]))
            firsts, lasts = (np.clip(blocks.bounds(numbers), base + start, base + stop) - base).tolist()
            for number, first, last in zip(numbers.tolist(), firsts, lasts, strict=True):
                yield from self._from_block(number, section, first, last, part_bytes)

    def _from_block(
        self, number: int, section: int, start: int, stop: int, part_bytes: int
    ) -> Iterator[Rows]:
        cached, cache = self._cached, self._cache
        wanted = (
            cached.key,
            [number],
            stored_bytes(self.inner, *cached.blocks.bounds(np.array([number]))).tolist(),
        )
        if cache.fits(*wanted, self):
            [block] = cache.pin(*wanted, cached, _OwnThread(0, ""), self)
            try:
                block.done.wait()
                if block.parts is not None and not any(part.causes for part in block.parts):
                    gatherer = Gatherer(cached.groups, block.parts, cache.budget.total_bytes)
                    rows = self.layout.section_starts[section] + np.arange(start, stop)
                    for run in runs(gatherer.sizes(rows) + cached.groups.stride, part_bytes):
                        taken = gatherer.take(rows[run], {})
                        yield {column.name: taken[column.name] for column in self.columns}
                    return
            finally:
                cache.unpin([block])
        # There is no room, or there is a fault that a plain read will name.
        yield from self.inner.read_parts(section, start, stop, part_bytes)
