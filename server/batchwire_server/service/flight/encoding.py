"""The Arrow Flight messages that the server needs, and chunks in that form."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import BytesValue

from batchwire._shared.columns.chunks import ColumnGroups, added_columns, added_values
from batchwire._shared.columns.to_arrow import arrow_field, to_arrow
from batchwire._shared.frames import field_header
from batchwire._shared.spec import ReadSpec
from batchwire._shared.wire import columns_of
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits

MESSAGE_BYTES = 2 * limits.GIB - limits.MIB  # protobuf's own bound, less room for the header

_HEADER, _APP_METADATA, _BODY = 2, 3, 1000  # FlightData's field numbers
_COMMAND, _PATH = 2, 3  # FlightDescriptor's
_PATH_TYPE = b"\x08\x01"  # its field 1, set to PATH
_LENGTH_DELIMITED = 2


def descriptor_in(request: bytes) -> tuple[list[bytes], bytes]:
    """A FlightDescriptor's path and its command."""
    unknown: Any = UnknownFieldSet(Empty.FromString(request))  # the stubs do not let it be iterated
    fields = [f for f in unknown if f.wire_type == _LENGTH_DELIMITED]
    commands = [field.data for field in fields if field.field_number == _COMMAND]
    return [field.data for field in fields if field.field_number == _PATH], b"".join(commands[-1:])


def path_descriptor(name: str) -> bytes:
    return _PATH_TYPE + _field(_PATH, name.encode())


def schema_result(schema: pa.Schema) -> bytes:
    return _field(1, schema.serialize().to_pybytes())


def flight_info(descriptor: bytes, schema: pa.Schema, tickets: Sequence[bytes], rows: int) -> bytes:
    """Its endpoints name no location, which tells a client to use the connection that it has."""
    endpoints = (_field(3, _field(1, _field(1, ticket))) for ticket in tickets)
    totals = _integer(4, rows), _integer(5, -1)  # of records and of bytes; -1 is unknown
    return b"".join([schema_result(schema), _field(2, descriptor), *endpoints, *totals])


def _field(number: int, value: bytes) -> bytes:
    return field_header(number, len(value)) + value


def _integer(number: int, value: int) -> bytes:
    """It is spelt as a length would be, after a tag with no wire type."""
    return bytes([number << 3]) + field_header(number, value % 2**64)[1:]


def ticket_in(request: bytes) -> bytes:
    return BytesValue.FromString(request).value  # which has the same one field as Flight's Ticket


class FlightEncoder:
    """One for each call. It reads chunks as a loader does, and so gives the same batches."""

    def __init__(self, spec: ReadSpec, plan: pb.Plan, metadata: dict[str, str]) -> None:
        starved = spec.batching().needs_filler(spec.epoch_rows(plan.rows, spec.world_size or 1))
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
    parts = []
    for number, value in (_HEADER, message.metadata), (_APP_METADATA, app_metadata), (_BODY, body):
        if len(value):
            parts += [field_header(number, len(value)), value]
    return b"".join(parts)
