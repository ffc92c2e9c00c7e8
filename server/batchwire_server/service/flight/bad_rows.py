"""`max_bad` for Flight clients, which do not count bad rows as a loader does."""

import hashlib

import numpy as np

from batchwire._shared.bad_rows import BadRowCounter, bad_rows_by_step
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.lru import LRU
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.service.flight.tickets import Ticket

MOST_COUNTERS = 4096


class BadRowCounters:
    """Carries a rank's count on from one ticket to the next. Only the event loop uses it."""

    def __init__(self) -> None:
        self._recent = LRU[BadRowCounter](MOST_COUNTERS)

    def of(self, grant: Grant, start: pb.Start, ticket: Ticket) -> BadRowCounter:
        """A ticket for the very first step begins a job, and so counts afresh."""
        key = grant, hashlib.sha256(start.SerializeToString(deterministic=True)).digest()
        earlier = self._recent.get(key) if ticket.epoch or ticket.step else None
        self._recent.put(key, counter := earlier or BadRowCounter(), 1)
        return counter


def count_chunk(counter: BadRowCounter, chunk: pb.Chunk, body: np.ndarray, batches_per_step: int) -> None:
    only_rows = pb.Chunk(batch_rows=chunk.batch_rows, index=chunk.index, source=chunk.source)
    _, index, source = ColumnGroups(()).read(only_rows, body)
    bad, edges = bad_rows_by_step(chunk, batches_per_step), np.cumsum([0, *chunk.batch_rows])
    for step, at in enumerate(range(0, len(chunk.batch_rows), batches_per_step), chunk.step):
        rows = slice(edges[at], edges[min(at + batches_per_step, len(chunk.batch_rows))])
        counter.count(
            chunk.epoch, step, index[rows], None if source is None else source[rows], bad.get(step, ())
        )
