"""The stages of the Map op, which send rows to the user's function in worker processes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.columns.json_text import json_holds
from batchwire._shared.columns.to_numpy import to_numpy
from batchwire_server.base.hashing import derive
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, Destinations, RowContext, take_rows
from batchwire_server.formats.row_groups.types import has_json
from batchwire_server.ops.stage import OpInput, Stage, zoned_type
from batchwire_server.python.columns import WorkerColumns, probe, rank_info
from batchwire_server.python.pool import WorkerPool
from batchwire_server.python.process import Request
from batchwire_server.python.worker.serialization import BYTES, JSON, KEPT, TEXT, pack_batch, pack_inputs


class MapStage(Stage):
    """Sends each row to a worker. Its columns are those of the first row that the function returns."""

    random = True
    _fails = "Map's function fails on each of the first rows"

    def __init__(self, pool: WorkerPool, given: OpInput, progress: Progress) -> None:
        self.waits_for = frozenset([pool])
        self._inputs = {column.name: column for column in given.columns}
        found = probe(pool, progress, self._probe_requests(given))
        if isinstance(found, str):
            raise DataError(f"{self._fails}. On the very first: {found}")
        self._schema = WorkerColumns(pool, found, None) if found else None
        self.columns = given.columns
        if self._schema:  # Otherwise there are no rows to learn from, or to map.
            known = self._inputs | {
                name: _keeping_role(_keeping_zone(column, self._inputs.get(name)), self._inputs)
                for name, column in self._schema.columns.items()
            }
            self.writes = tuple(field.name for field in self._schema.fields)
            self.columns = tuple(known[name] for name in self.writes)

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        if (schema := self._schema) is None:
            if len(context.keys):
                raise DataError("Map's columns are unknown, as the dataset had no rows when it was opened.")
            return rows
        known = rows | self._map(schema, self._to_numpy(rows), context, out)
        return {column.name: known[column.name] for column in self.columns}

    def _map(self, schema: WorkerColumns, arrays: Rows, context: RowContext, out: Destinations) -> Rows:
        def make(start: int, stop: int) -> tuple[Any, Any]:
            entries, parts = pack_inputs({name: array[start:stop] for name, array in arrays.items()})
            keys = context.keys[start:stop].tolist()
            return ("map", (rank_info(context), schema.plain, keys, entries)), parts

        return schema.gather(len(context.keys), make, context.progress, out)

    def _to_numpy(self, rows: Rows) -> dict[str, np.ndarray]:
        return {name: to_numpy(column, rows[name]) for name, column in self._inputs.items()}

    def _probe_requests(self, given: OpInput) -> Iterator[tuple[Request, list[Any]]]:
        pack = pack_batch if self.batched else pack_inputs
        for rows, context in given.sample():
            arrays = self._to_numpy(rows)
            kinds = {
                name: _kind_if_handed_on(column)
                for name, column in self._inputs.items()
                if column.masked or (column.kind is not Kind.RAGGED and arrays[name].dtype.hasobject)
            }
            for place, key in enumerate(context.keys.tolist()):
                entries, parts = pack({name: array[place : place + 1] for name, array in arrays.items()})
                arguments = rank_info(context), key, entries, given.varying, kinds, self.batched
                yield ("probe_map", arguments), parts


class BatchedMapStage(MapStage):
    """Sends each batch whole to one worker. A copy of the first good row stands in for each bad one.

    So where a later op finds a row bad, the function is called again, with that copy in its place.
    """

    batched = True
    _fails = (
        "A batched Map's columns are learnt from a batch of one row, and its function fails on each tried"
    )

    def __init__(self, pool: WorkerPool, given: OpInput, progress: Progress) -> None:
        super().__init__(pool, given, progress)
        self._place = given.place
        self._filler = next((self._to_numpy(rows) for rows, first in given.sample() if len(first.keys)), {})

    def _map(self, schema: WorkerColumns, arrays: Rows, context: RowContext, out: Destinations) -> Rows:
        batch, count = context.batch, len(context.keys)
        key = derive(batch.key, self._place) if batch else int(context.keys[0])
        if batch is None or batch.rows == count:
            return self._call(schema, arrays, count, key, context, out)
        sources = np.full(batch.rows, count)
        sources[batch.places] = np.arange(count)
        filled = {}
        for name, array in arrays.items():
            join: Any = np.ma.concatenate if isinstance(array, np.ma.MaskedArray) else np.concatenate
            filled[name] = join([array, self._filler[name]])[sources]
        return take_rows(self._call(schema, filled, batch.rows, key, context, {}), batch.places)

    def _call(
        self,
        schema: WorkerColumns,
        arrays: Rows,
        count: int,
        key: int,
        context: RowContext,
        out: Destinations,
    ) -> Rows:
        entries, parts = pack_batch(arrays)
        request = "map_batch", (rank_info(context), schema.plain, key, entries, count)
        try:
            return schema.gather(
                count, lambda start, stop: (request, parts), context.progress, out, whole=True
            )
        except BadRows as error:
            if context.batch is None:  # one of the first rows, on opening
                raise
            raise DataError(f"A batched Map failed on a batch of {count} rows. {error}") from None


def _keeping_zone(made: Column, given: Column | None) -> Column:
    zoned = None if given is None else zoned_type(given)
    if zoned is None or made.kind is not Kind.DENSE or made.shape or made.dtype != f"M8[{zoned.unit}]":
        return made
    return dataclasses.replace(made, arrow_type=zoned)


def _keeping_role(made: Column, inputs: dict[str, Column]) -> Column:
    """A column keeps the role of the input of its name. A new one takes that of padded or packed inputs."""
    if (given := inputs.get(made.name)) and given.role:
        lengths = given.lengths if given.shape == made.shape else ""
        return dataclasses.replace(made, role=given.role, lengths=lengths, pads_left=given.pads_left)
    for other in inputs.values() if made.shape and not given else ():
        if other.role == "packed" or (other.role == "padded" and other.shape == made.shape):
            return dataclasses.replace(made, role=other.role, pads_left=other.pads_left)
    return made


def _kind_if_handed_on(column: Column) -> str:
    """The kind of a column that Map returns unchanged, whose first value may not show its type."""
    if column.arrow_type is not None and has_json(column.arrow_type) and json_holds(column.arrow_type):
        return JSON
    name = str(column.arrow_type).removeprefix("large_")
    return {"string": TEXT, "binary": BYTES}.get(name, KEPT)
