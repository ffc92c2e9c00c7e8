"""An object with `__len__` and `__getitem__`, as a source of rows."""

from typing import Any

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Rows
from batchwire_server.base import limits
from batchwire_server.base.layout import Layout
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.base.source import Source
from batchwire_server.python.columns import PROBED_ROWS, WorkerColumns, probe, rank_info
from batchwire_server.python.pool import WorkerPool


class IndexableSource(Source):
    """A source whose rows are made by worker processes, each time that they are taken."""

    def __init__(
        self,
        pool: WorkerPool,
        columns: tuple[str, ...] | None,
        ragged: frozenset[str] | None,
        progress: Progress,
    ) -> None:
        self._pool, self._selected = pool, columns is not None
        self.waits_for = frozenset([pool])
        rows = pool.length or 0
        limits.enforce(rows, limits.DATASET_ROWS, f"Rows in the {pool.title}", "Use from_iterable.")
        self.layout = Layout(np.array([rows], np.int64), row_bytes=1 << 15)  # which makes the shuffle global
        self.columns = ()
        found = probe(pool, progress, ((("probe_row", (row, (columns, ragged))), ()) for row in range(rows)))
        if isinstance(found, str):
            tried = min(rows, PROBED_ROWS)
            raise DataError(f"No row of the {pool.title} loads ({tried} tried). Row 0: {found}")
        if found:
            self._schema = WorkerColumns(pool, found, columns)
            self.columns = tuple(self._schema.columns.values())

    def locate(self, row: int) -> str:
        return f"row {row} of the {self._pool.title}"

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        assert context
        if not self.columns:
            return {}
        common = rank_info(context), self._schema.plain, self._selected

        def make(start: int, stop: int) -> tuple[Any, Any]:
            return ("take", (*common, context.keys[start:stop].tolist(), rows[start:stop].tolist())), ()

        return self._schema.gather(len(rows), make, context.progress, out)
