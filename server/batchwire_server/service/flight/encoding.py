"""The two Arrow Flight messages that DoGet needs, and chunks in that form."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
from google.protobuf.wrappers_pb2 import BytesValue

from batchwire._loader.batch import VALID
from batchwire._loader.options import Options
from batchwire._loader.unpack import INDEX, SOURCE, Unpacker
from batchwire._shared.columns.to_arrow import arrow_field
from batchwire._shared.wire import columns_of
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits

MESSAGE_BYTES = 2 * limits.GIB - limits.MIB  # protobuf's own bound, less room for the header

_HEADER, _APP_METADATA, _BODY = 2, 3, 1000  # FlightData's field numbers


def ticket_in(request: bytes) -> bytes:
    return BytesValue.FromString(request).value  # which has the same one field as Flight's Ticket


class FlightEncoder:
    """Batches go through the client's own unpacking, so they are the ones that a loader gives."""

    def __init__(self, options: Options, plan: pb.Plan, metadata: dict[str, str]) -> None:
        # A rank left with no row in the last step gets a filler. A Flight client has only `_valid` to go by.
        ranks = options.world_size or 1
        starved = not options.drop_last and 0 < plan.rows % (options.step_rows * ranks) < ranks
        marks = options.pad_last or plan.fill_on_error or (starved and plan.kind != pb.PLAN_KIND_ITERABLE)
        self._unpacker = Unpacker(replace(options, pad_last=marks), plan, None)
        meta = [VALID] if marks else []
        if options.meta_columns:
            meta = [INDEX, VALID, SOURCE] if plan.kind == pb.PLAN_KIND_MIX else [INDEX, VALID]
        self._schema = pa.schema([arrow_field(column) for column in (*columns_of(plan), *meta)], metadata)

    def schema(self) -> bytes:
        return _flight_data(pa.ipc.read_message(self._schema.serialize()))

    def batches(self, chunk: pb.Chunk, body: np.ndarray) -> list[bytes]:
        """A message for each step, after any for its dictionaries. None of them refers to `body`."""
        steps = [step.payload for step in self._unpacker.steps(chunk, body, copy=False)]
        batches = [step.to_arrow() for step in steps]
        size = pa.MockOutputStream()
        self._write(batches, size)
        written = pa.allocate_buffer(size.size())
        self._write(batches, pa.FixedSizeBufferWriter(written))
        labels = (json.dumps({"epoch": step.epoch, "step": step.step}).encode() for step in steps)
        return [
            _flight_data(message, next(labels) if message.type == "record batch" else b"")
            for message in pa.ipc.MessageReader.open_stream(written)
            if message.type != "schema"
        ]

    def _write(self, batches: list[pa.RecordBatch], sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, self._schema) as writer:
            for batch in batches:
                writer.write_batch(batch)


def _flight_data(message: pa.ipc.Message, app_metadata: bytes = b"") -> bytes:
    body = message.body or b""
    limits.enforce(len(body), MESSAGE_BYTES, "Bytes in one Flight batch", "Lower batch_size.")
    parts = []
    for number, value in (_HEADER, message.metadata), (_APP_METADATA, app_metadata), (_BODY, body):
        if len(value):
            parts += [_varint(number << 3 | 2), _varint(len(value)), value]
    return b"".join(parts)


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)
