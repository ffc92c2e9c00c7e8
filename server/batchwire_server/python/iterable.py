"""An object with `__iter__`, as a stream of rows.

Workers take turns to give one row each, and one that has run out loses its turn. So the order depends
on neither timing nor the batch size, and an epoch has a single remainder.
"""

import itertools
import threading
from collections import deque
from typing import Any

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Column, Rows
from batchwire_server.base import limits
from batchwire_server.base.rows import RowContext
from batchwire_server.python.columns import WorkerColumns, rank_info
from batchwire_server.python.pool import Requester, Task, WorkerPool
from batchwire_server.python.worker import serialization

_REQUESTS_AHEAD = 2
_epoch_numbers = itertools.count()


class IterableSource:
    """A Python iterable and its workers. Each stream reads its own `epoch` from them."""

    def __init__(
        self, pool: WorkerPool, columns: tuple[str, ...] | None, ragged: frozenset[str] | None
    ) -> None:
        self.pool, self.length, self.wanted = pool, pool.length, (columns, ragged)
        self.schema: WorkerColumns | None = None
        """The columns, which the first row of the first epoch fixes."""
        self._lock = threading.Lock()

    def epoch(self, context: RowContext, rows_per_take: int) -> "IterableEpoch":
        """Nothing is read until its first `take`. The caller must `close` it.

        The context's first key is the rank's own, and its last is the same on every rank.
        """
        return IterableEpoch(self, context, rows_per_take)

    def learn(self, found: Any) -> WorkerColumns:
        with self._lock:
            self.schema = self.schema or WorkerColumns(self.pool, found, self.wanted[0])
            return self.schema


class WorkerRows:
    """The rows that one worker gives in one epoch. It keeps a few requests ahead of the reader."""

    def __init__(
        self, pool: WorkerPool, owner: Requester, worker: int, schema: WorkerColumns, request: Any
    ) -> None:
        self._pool, self._owner, self._worker, self._schema = pool, owner, worker, schema
        self._request, self._room = request, request[1][-1]
        self._tasks = deque(self._pull() for _ in range(_REQUESTS_AHEAD))
        self._arrays: dict[str, np.ndarray] = {}
        self._at = self._rows = 0
        self._problem: str | None = None

    def ready(self) -> int:
        """Wait for more rows if need be, and say how many are at hand. 0 is the end."""
        if self._at == self._rows and self._tasks:
            self._arrays, self._rows, self._problem = self._pool.wait(self._tasks.popleft())
            self._at = 0
            if self._rows == self._room:
                self._tasks.append(self._pull())
            else:
                self._tasks.clear()
            self._owner.progress.advance(self._rows)
        if self._at == self._rows and self._problem:
            raise DataError(f"In worker {self._worker} of the {self._pool.title}: {self._problem}")
        return self._rows - self._at

    def copy_into(self, rows: int, into: dict[str, np.ndarray], places: slice) -> None:
        for name, values in self._arrays.items():
            into[name][places] = values[self._at : self._at + rows]
        self._at += rows

    def _pull(self) -> Task:
        fields, room = self._schema.fields, self._room

        def deliver(result: Any, data: np.ndarray) -> Any:
            rows, shapes, problem = result
            arrays = serialization.read(data, fields, shapes, room=room, rows=rows)
            return {name: values.copy() for name, values in arrays.items()}, rows, problem

        return self._pool.submit(Task(self._owner, self._request, deliver), self._worker)


class IterableEpoch:
    """One stream's pass over an iterable. One thread at a time may `take`, and any thread may `close`."""

    def __init__(self, stream: IterableSource, context: RowContext, rows_per_take: int) -> None:
        self._stream, self._pool, self._context, self._size = stream, stream.pool, context, rows_per_take
        self._number = next(_epoch_numbers)
        self._owner = Requester(context.progress)
        self._turns: deque[WorkerRows] | None = None

    def take(self) -> tuple[tuple[Column, ...], Rows] | None:
        """The next `rows_per_take` rows, in new arrays. The last take may be short, and then comes None."""
        try:
            if self._turns is None:
                self._turns = self._begin()
            taken = self._next(self._turns) if self._turns else None
        except BaseException:
            self.close()
            raise
        if not self._turns:
            self.close()
        return taken

    def close(self) -> None:
        if not self._owner.abandoned:
            self._owner.abandon()
            self._pool.submit_to_all(self._owner, ("end", (self._number,)))

    def _begin(self) -> deque[WorkerRows]:
        pool, context, stream = self._pool, self._context, self._stream
        own_key, common_key = int(context.keys[0]), int(context.keys[-1])
        request = "begin", (self._number, rank_info(context), own_key, common_key, stream.wanted)
        tasks = pool.submit_to_all(self._owner, request)
        schema = stream.schema
        for worker, task in enumerate(tasks):
            found = pool.wait(task)
            context.progress.advance(0)
            if schema is None and isinstance(found, str):
                raise DataError(f"In worker {worker} of the {pool.title}: {found}")
            if schema is None and found:
                schema = stream.learn(found)
        if schema is None:
            return deque()
        limits.enforce_step_bytes(self._size * schema.row_bytes)
        room = schema.rows_per_message(self._size, pool.size)
        pull = "pull", (self._number, schema.plain, stream.wanted[0] is not None, room)
        return deque(WorkerRows(pool, self._owner, worker, schema, pull) for worker in range(pool.size))

    def _next(self, turns: deque[WorkerRows]) -> tuple[tuple[Column, ...], Rows] | None:
        schema = self._stream.schema
        assert schema
        arrays, filled = schema.allocate(self._size, {}), 0
        while turns and filled < self._size:
            rounds = (self._size - filled) // len(turns)
            if rounds and (rounds := min(rounds, *(share.ready() for share in turns))):
                stop = filled + rounds * len(turns)
                for turn, share in enumerate(turns):
                    share.copy_into(rounds, arrays, slice(filled + turn, stop, len(turns)))
                filled = stop
            elif turns[0].ready():
                turns[0].copy_into(1, arrays, slice(filled, filled + 1))
                turns.rotate(-1)
                filled += 1
            else:
                turns.popleft()
        if not filled:
            return None
        rows = schema.finish({name: array[:filled] for name, array in arrays.items()})
        return tuple(schema.columns.values()), rows
