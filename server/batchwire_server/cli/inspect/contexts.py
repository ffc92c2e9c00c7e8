"""Rows with their `Context`. Neighbours are gathered from the engine's cache, so this needs an engine."""

from collections.abc import Iterator

import numpy as np

from batchwire import Dataset
from batchwire._shared.columns import Rows
from batchwire_server.base.limits import GIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.base.source import Wrapper
from batchwire_server.engine.datasets.catalog import Catalog
from batchwire_server.engine.datasets.open_dataset import OpenFiles, held
from batchwire_server.engine.datasets.opener import source_of
from batchwire_server.engine.engine import Engine, Resources, default_memory_bytes

_MEMORY_BYTES = 2 * GIB  # at most, as no row is read twice


class ContextRows(Wrapper):
    """It holds whatever it is asked for, so it can be read as a reader is."""

    def __init__(self, dataset: Dataset, files: OpenFiles, progress: Progress) -> None:
        engine = Engine(Catalog(), Resources(min(default_memory_bytes(), _MEMORY_BYTES)))
        super().__init__(source_of(dataset, files, engine.loading))
        self._progress = progress

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        with held(self.inner, rows, rows + 1, self._progress):
            return self.inner.take(rows, out, context)

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        first = self.layout.section_starts[section : section + 1]
        with held(self.inner, first + start, first + stop, self._progress):  # or each part might load it anew
            yield from super().read_parts(section, start, stop, part_bytes)
