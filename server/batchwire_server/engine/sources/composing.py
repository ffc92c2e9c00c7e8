"""The one place that chooses how a reader's rows are read. It changes only the speed, and never a batch."""

from collections.abc import Callable, Hashable, Sequence

from batchwire_server.base.source import Source
from batchwire_server.engine.sources.cached import LARGE_ROW_BYTES, SPARSE_SHARE, Cached, LoadingResources
from batchwire_server.engine.sources.mapped import Mapped
from batchwire_server.formats.capabilities import HasPlacement
from batchwire_server.selection.subsets import SubsetReader, SubsetSource
from batchwire_server.storage import File

WRAPPERS: list[Callable[[Source], Source]] = []
"""Further wrappers for every reader, from the inside out. One that has nothing to add returns its source."""


def source_for(
    reader: Source,
    files: Sequence[File],
    key: Hashable,
    loading: LoadingResources,
    below_cache: Callable[[Source], Source] = lambda reader: reader,
) -> Source:
    """Readers with equal `key`s have the same rows, and share cached blocks."""
    layout = reader.layout
    source = None if layout.remote else _mapped(reader, loading)
    if not source and not layout.remote and layout.random_access and layout.row_bytes >= LARGE_ROW_BYTES:
        source = reader  # Each row is read into its place. The page cache is all the cache that it needs.
    source = source or Cached(below_cache(reader), files, key, loading)
    for wrap in WRAPPERS:
        source = wrap(source)
    return source


def _mapped(reader: Source, loading: LoadingResources) -> Source | None:
    """A page costs more to map than to read, which only many rows of it or a later epoch can repay."""
    layout, budget_bytes = reader.layout, loading.cache.budget.total_bytes
    if isinstance(reader, SubsetReader):
        dense = layout.rows >= SPARSE_SHARE * reader.inner.layout.rows
        inner = _mapped(reader.inner, loading) if dense else None
        return inner and SubsetSource(inner, reader.subset)
    if layout.row_bytes >= LARGE_ROW_BYTES and layout.rows * layout.row_bytes > budget_bytes:
        return None
    placement = reader.placement() if isinstance(reader, HasPlacement) and layout.rows else None
    maps = loading.storage.maps(placement.files) if placement else None
    # Only mapping a file shows whether it lies on a network file system.
    if placement and maps and not maps.too_many and maps.admit([placement.first_file], {}, budget_bytes):
        return Mapped(reader, placement, maps, loading)
    return None
