"""The body of a chunk whose rows a finisher will go on with. See `batchwire._shared.finishing`."""

from collections.abc import Sequence

import numpy as np

from batchwire._shared.columns import Column, Rows
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.engine.streaming.body import Body, PlacedRows
from batchwire_server.engine.streaming.chunk_build import RowTask
from batchwire_server.engine.streaming.segments import Segment, Segments


class UnfinishedBody(Body):
    """It has no columns, since a mix's datasets may yet differ in theirs. Instead it has each row's key, and
    an ordinary body for each set of columns. A bad row is in none of those.
    """

    def __init__(self, tasks: Sequence[RowTask], rows: int, segments: Segments, segment: Segment) -> None:
        super().__init__(ColumnGroups(()), rows, segments, segment)
        self._keys = np.zeros(rows, np.uint64)
        for task in tasks:
            self._keys[task.places] = task.context.keys

    def finish(
        self, shares: Sequence[PlacedRows], index: np.ndarray, source: np.ndarray | None, chunk: pb.Chunk
    ) -> None:
        self._append(self._keys, chunk.keys)
        super().finish([], index, source, chunk)
        alike: dict[int, list[tuple[np.ndarray, Sequence[Column], Rows]]] = {}
        for places, columns, rows in shares:
            if rows:
                alike.setdefault(id(columns), []).append((np.arange(self._rows)[places], columns, rows))
        for own in alike.values():
            every, columns = np.sort(np.concatenate([places for places, _, _ in own])), own[0][1]
            body = Body(ColumnGroups(columns), len(every), self._segments, self.segment, chunk.body_bytes)
            moved = [(every.searchsorted(places), rows) for places, _, rows in own]
            share = chunk.shares.add(source=0 if source is None else source[every[0]])
            share.rows.batch_rows.append(len(every))
            body.finish(
                [(at, columns, body.place(at, rows, {})) for at, rows in moved], every, None, share.rows
            )
            chunk.body_bytes = share.rows.body_bytes
