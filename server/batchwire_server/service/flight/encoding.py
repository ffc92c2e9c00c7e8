"""Chunks as Arrow Flight's messages."""

import itertools
import json

import numpy as np
import pyarrow as pa

from batchwire._shared.columns.chunks import ColumnGroups, added_columns, added_values
from batchwire._shared.columns.to_arrow import arrow_field, to_arrow
from batchwire._shared.frames import field_header
from batchwire._shared.wire import columns_of
from batchwire.v1 import batchwire_pb2 as pb
from batchwire.v1 import flight_pb2 as flight
from batchwire_server.base import limits
from batchwire_server.service.flight.tickets import Ticket

MESSAGE_BYTES = 2 * limits.GIB - limits.MIB  # protobuf's own bound, less room for the header


class FlightEncoder:
    """One for each call. It reads chunks as a loader does, and so gives the same batches."""

    def __init__(self, ticket: Ticket, plan: pb.Plan, metadata: dict[str, str]) -> None:
        spec, starved = ticket.spec, ticket.stepping(plan).needs_filler(ticket.epoch_size(plan))
        marks = spec.pad_last or plan.fill_on_error or (starved and plan.kind != pb.PLAN_KIND_ITERABLE)
        self._groups, self._added = (
            ColumnGroups(columns_of(plan)),
            added_columns(plan, meta=spec.meta_columns, marked=marks),
        )
        self._columns = [*self._groups.columns, *self._added]
        self.arrow_schema = pa.schema([arrow_field(column) for column in self._columns], metadata)

    def schema(self) -> bytes:
        return _flight_data(pa.ipc.read_message(self.arrow_schema.serialize()))

    def batches(self, chunk: pb.Chunk, body: np.ndarray) -> list[bytes]:
        """A message for each step, after any for its dictionaries. None of them refers to `body`."""
        values, index, source = self._groups.read(chunk, body)
        values |= added_values(self._added, index, source)
        batches = [
            pa.RecordBatch.from_arrays(
                [to_arrow(c, values[c.name][start:stop]) for c in self._columns], schema=self.arrow_schema
            )
            for start, stop in itertools.pairwise([0, *itertools.accumulate(chunk.batch_rows)])
        ]
        size = pa.MockOutputStream()
        self._write(batches, size)
        written = pa.allocate_buffer(size.size())
        self._write(batches, pa.FixedSizeBufferWriter(written))
        labels = (
            json.dumps({"epoch": chunk.epoch, "step": step}).encode() for step in itertools.count(chunk.step)
        )
        return [
            _flight_data(message, next(labels) if message.type == "record batch" else b"")
            for message in pa.ipc.MessageReader.open_stream(written)
            if message.type != "schema"
        ]

    def _write(self, batches: list[pa.RecordBatch], sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, self.arrow_schema) as writer:
            for batch in batches:
                writer.write_batch(batch)


def _flight_data(message: pa.ipc.Message, app_metadata: bytes = b"") -> bytes:
    body = message.body or b""
    limits.enforce(len(body), MESSAGE_BYTES, "Bytes in one Flight batch", "Lower batch_size.")
    head = flight.FlightData(data_header=message.metadata.to_pybytes(), app_metadata=app_metadata)
    # The body is appended as one more field, since setting it in the message would copy it twice more.
    tag = field_header(flight.FlightData.DATA_BODY_FIELD_NUMBER, len(body)) if len(body) else b""
    return b"".join([head.SerializeToString(), tag, body])
