"""The Map op."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.columns.to_numpy import to_numpy
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, Destinations, RowContext
from batchwire_server.ops.stage import FirstRows, Stage, zoned_type
from batchwire_server.python.columns import PROBED_ROWS, WorkerColumns, ask, asker
from batchwire_server.python.pool import WorkerPool
from batchwire_server.python.worker.parcel import BYTES, KEPT, TEXT, pack_inputs


class MapStage(Stage):
    """Sends each row to a worker. Its columns are those of the first row that the function returns."""

    random = True

    def __init__(
        self,
        pool: WorkerPool,
        columns: tuple[Column, ...],
        sample: FirstRows,
        ragged: frozenset[str] | None,
        progress: Progress,
    ) -> None:
        self.waits_for = frozenset([pool])
        self._inputs = {column.name: column for column in columns}
        first = None
        for arrays, context, place in itertools.islice(self._sample_rows(sample), PROBED_ROWS):
            kinds = {
                name: _kind_if_handed_on(column)
                for name, column in self._inputs.items()
                if column.masked or (column.kind is not Kind.RAGGED and arrays[name].dtype.hasobject)
            }
            entries, parts = _pack(arrays, place, place + 1)
            arguments = asker(context), int(context.keys[place]), entries, (None, ragged), kinds
            found = ask(pool, progress, ("probe_map", arguments), parts)
            if not isinstance(found, str):
                self._table: WorkerColumns | None = WorkerColumns(pool, found, None)
                known = self._inputs | {
                    name: _keeping_zone(column, self._inputs.get(name))
                    for name, column in self._table.columns.items()
                }
                self.writes = tuple(field.name for field in self._table.fields)
                self.columns = tuple(known[name] for name in self.writes)
                return
            first = first or found
        if first:
            raise DataError(f"Map's function fails on each of the first rows. On the very first: {first}")
        self._table, self.columns = None, columns  # there are no rows to learn from, or to map

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        if (table := self._table) is None:
            if len(context.keys):
                raise DataError("Map's columns are unknown, as the dataset had no rows when it was opened.")
            return rows
        arrays = self._to_numpy(rows)

        def make(start: int, stop: int) -> tuple[Any, Any]:
            entries, parts = _pack(arrays, start, stop)
            return ("map", (asker(context), table.plain, context.keys[start:stop].tolist(), entries)), parts

        known = rows | table.gather(len(context.keys), make, context.progress, out)
        return {column.name: known[column.name] for column in self.columns}

    def shows(self, name: str, sample: FirstRows) -> str | None:
        """Only running a function tells what it does, so the first rows decide."""
        alike = list(self.columns)
        for rows, context in itertools.islice(sample(), PROBED_ROWS):
            with contextlib.suppress(BadRows):
                made, given = self.apply(rows, context, {}), _comparable(self._inputs[name], rows)
                alike = [column for column in alike if _comparable(column, made) == given]
            if not alike:
                return None
        names = [column.name for column in alike]
        return name if name in names else names[0]

    def _to_numpy(self, rows: Rows) -> dict[str, np.ndarray]:
        return {name: to_numpy(column, rows[name]) for name, column in self._inputs.items()}

    def _sample_rows(self, sample: FirstRows) -> Iterator[tuple[dict[str, np.ndarray], RowContext, int]]:
        for rows, context in sample():
            arrays = self._to_numpy(rows)
            for place in range(len(context.keys)):
                yield arrays, context, place


def _comparable(column: Column, rows: Rows) -> Any:
    """Python's own values, so that 1 equals 1.0 and NaN equals NaN."""

    def plain(value: Any) -> Any:
        value = value.tolist() if isinstance(value, np.ndarray) else value
        return list(map(plain, value)) if isinstance(value, list) else None if value != value else value

    return plain(to_numpy(dataclasses.replace(column, masked=True), rows[column.name]))


def _keeping_zone(made: Column, given: Column | None) -> Column:
    zoned = None if given is None else zoned_type(given)
    if zoned is None or made.kind is not Kind.DENSE or made.shape or made.dtype != f"M8[{zoned.unit}]":
        return made
    return dataclasses.replace(made, arrow_type=zoned)


def _pack(arrays: dict[str, np.ndarray], start: int, stop: int) -> tuple[list[Any], list[Any]]:
    return pack_inputs({name: array[start:stop] for name, array in arrays.items()})


def _kind_if_handed_on(column: Column) -> str:
    """For a first value that does not show its type, such as a null, or that only Arrow can hold."""
    name = str(column.arrow_type).removeprefix("large_")
    return {"string": TEXT, "binary": BYTES}.get(name, KEPT)
