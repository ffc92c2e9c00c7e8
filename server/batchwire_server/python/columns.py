"""Turns workers' answers into the engine's columns and rows."""

import itertools
import marshal
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Rows, unknown_column
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, BadValueCause, Destinations, RowContext, destination
from batchwire_server.python.pool import Requester, Task, WorkerPool
from batchwire_server.python.process import Request
from batchwire_server.python.worker import nested, serialization
from batchwire_server.python.worker.serialization import DENSE, KEPT, NESTED, RAGGED, Field

PROBED_ROWS = 256
"""How many rows may fail before one shows what the columns are."""
_MESSAGE_BYTES = 8 * limits.MIB
_MESSAGE_S = 0.004  # work that is worth the round trip to a worker

MakeRequest = Callable[[int, int], tuple[Request, Sequence[Any]]]
"""Given the start and stop of some rows, it returns the request for them and its bulk bytes."""


class WorkerColumns:
    """The columns of a Python source or a Map, as its first row showed them. Later rows must match."""

    def __init__(
        self, pool: WorkerPool, found: tuple[list[Any], list[str]], selected: Sequence[str] | None
    ) -> None:
        """`found` is a worker's description of the row."""
        self.plain, names = found
        self.fields = [Field(*field) for field in self.plain]
        self.row_bytes = sum(field.row_bytes for field in self.fields)
        where = f"the rows of the {pool.title}"
        for name in selected or ():
            if all(field.name != name for field in self.fields):
                raise unknown_column(name, names, where)
        if not self.fields:
            raise DataError(f"There are no columns in {where}.")
        limits.enforce(len(self.fields), limits.COLUMNS, f"Columns in {where}", "Join them in arrays.")
        limits.enforce(self.row_bytes, limits.ROW_BYTES, f"Bytes in one of {where}", "Return smaller rows.")
        self.columns = {field.name: _column(field) for field in self.fields if field.kind != KEPT}
        self._nested = {field.name for field in self.fields if field.kind == NESTED}
        self._pool = pool
        self._row_s = math.inf

    def rows_per_message(self, rows: int, workers: int) -> int:
        return max(1, min(-(-rows // workers), _MESSAGE_BYTES // max(1, self.row_bytes)))

    def allocate(self, rows: int, out: Destinations) -> dict[str, np.ndarray]:
        return {
            name: destination(out, column, rows) if column.fixed else np.empty(rows, object)
            for name, column in self.columns.items()
        }

    def finish(self, arrays: dict[str, np.ndarray]) -> Rows:
        return {
            name: _values(self.columns[name], array, marshalled=name in self._nested)
            for name, array in arrays.items()
        }

    def gather(
        self, rows: int, make: MakeRequest, progress: Progress, out: Destinations, *, whole: bool = False
    ) -> Rows:
        """Has the workers make these rows, or one worker if `whole`. Each row has its own random key."""
        arrays, problems = self.allocate(rows, out), {}
        workers = max(1, int(min(self._pool.size, max(rows, 1) * self._row_s / _MESSAGE_S)))
        size = rows if whole else self.rows_per_message(rows, workers)

        def task(start: int, stop: int) -> Task:
            def deliver(result: Any, data: np.ndarray) -> int:
                shapes, bad, seconds = result
                count = stop - start
                for name, values in serialization.read(
                    data, self.fields, shapes, room=count, rows=count
                ).items():
                    arrays[name][start:stop] = values
                for place, (cause, bad_value) in bad.items():
                    problems[start + place] = BadValueCause(cause) if bad_value else cause
                self._row_s = max(seconds / count, 1e-6)
                return count

            request, parts = make(start, stop)
            return self._pool.submit(Task(owner, request, deliver, parts))

        with Requester(progress) as owner:  # Afterwards `out` is someone else's, so nothing may write to it.
            for each in [task(start, min(start + size, rows)) for start in range(0, rows, size)]:
                progress.advance(self._pool.wait(each))
        if problems:
            raise BadRows(dict(sorted(problems.items())))
        return self.finish(arrays)


def rank_info(context: RowContext) -> tuple[int, int, int]:
    """What a worker needs to answer `worker_info()`."""
    return context.rank, context.world_size, context.epoch


def probe(pool: WorkerPool, progress: Progress, requests: Iterable[tuple[Request, Sequence[Any]]]) -> Any:
    """A worker's description of the first row that loads. Else the first row's error, or None for no rows."""
    first_error = None
    for request, parts in itertools.islice(requests, PROBED_ROWS):
        with Requester(progress) as owner:
            found = pool.wait(pool.submit(Task(owner, request, parts=parts)))
        progress.advance(0)
        if not isinstance(found, str):
            return found
        first_error = first_error or found
    return first_error


def _column(field: Field) -> Column:
    if field.kind == DENSE:
        return Column(field.name, Kind.DENSE, field.dtype, field.shape)
    if field.kind == RAGGED:
        return Column(field.name, Kind.RAGGED, field.dtype, (-1,) * len(field.shape))
    return Column(field.name, Kind.ARROW, arrow_type=nested.arrow_type(field.form or (field.kind,)))


def _values(column: Column, array: np.ndarray, *, marshalled: bool) -> Any:
    if column.kind is not Kind.ARROW:
        return array
    import pyarrow as pa

    cells = [cell and marshal.loads(cell) for cell in array] if marshalled else array.tolist()
    values = pa.array(cells, column.arrow_type)
    if isinstance(values, pa.ChunkedArray):
        limits.enforce(values.nbytes, 2**31 - 2, f"Bytes of text in column {column.name!r}", "Return bytes.")
    return values
