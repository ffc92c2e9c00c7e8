"""Descriptions, columns and errors to and from their messages. Client and server both use it."""

from __future__ import annotations

import dataclasses
import datetime as dt
import decimal
import struct
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import xxhash

from batchwire import ops
from batchwire._shared.columns import Column, Kind, dtype_from_text, dtype_to_text
from batchwire._shared.dataset import ColumnSources, Dataset, Mix, Pack, PythonSource
from batchwire._shared.errors import (
    DataError,
    Denied,
    Error,
    LimitExceeded,
    NotFound,
    ServerFull,
    Unavailable,
    checking_request,
)
from batchwire._shared.position import PlanGrain, Position
from batchwire._shared.spec import ReadSpec
from batchwire.v1 import batchwire_pb2 as pb

SERVICE = "batchwire.v1.LoaderService"
PIECE_BYTES = 2 << 20
HEARTBEAT_S = 0.5

NameCode = Callable[[Any], str]
"""Gives the name under which the embedded server will know a Python source or function."""

FAILURES: dict[pb.FailureKind, type[Exception]] = {
    pb.FAILURE_KIND_NOT_FOUND: NotFound,
    pb.FAILURE_KIND_DATA: DataError,
    pb.FAILURE_KIND_DENIED: Denied,
    pb.FAILURE_KIND_FULL: ServerFull,  # before its base class
    pb.FAILURE_KIND_LIMIT: LimitExceeded,
    pb.FAILURE_KIND_UNAVAILABLE: Unavailable,
    pb.FAILURE_KIND_INVALID: ValueError,
}


def error_from_failure(failure: pb.Failure) -> Exception:
    return FAILURES.get(failure.kind, Error)(failure.message)


def data_to_message(data: Dataset | Mix, name_code: NameCode) -> pb.Data:
    if isinstance(data, Dataset):
        return pb.Data(dataset=_dataset_to_message(data, name_code))
    datasets = [_dataset_to_message(dataset, name_code) for dataset, _ in data.sources]
    return pb.Data(mix=pb.Mix(datasets=datasets, weights=[w for _, w in data.sources], rows=data.rows or 0))


@checking_request()
def data_from_message(message: pb.Data) -> Dataset | Mix:
    """The same constructors check a request as check the user's arguments."""
    try:
        if not message.HasField("mix"):
            return _dataset_from_message(message.dataset)
        datasets = map(_dataset_from_message, message.mix.datasets)
        return Mix(list(zip(datasets, message.mix.weights, strict=True)), rows=message.mix.rows or None)
    except (TypeError, ArithmeticError) as error:
        raise ValueError(f"The request is malformed: {error}") from error


def open_request(spec: ReadSpec, data: pb.Data) -> pb.OpenRequest:
    return pb.OpenRequest(data=data, shuffle=vars(spec.shuffle) if spec.shuffle else None)


def start_message(
    spec: ReadSpec, data: pb.Data, digest: str, order_version: int, *, ranks: tuple[int, int]
) -> pb.Start:
    return pb.Start(
        data=data,
        digest=digest,
        order_version=order_version,
        seed=spec.seed,
        rank=ranks[0],
        world_size=ranks[1],
        batch_size=spec.batch_size or 1,
        batches_per_step=spec.batches_per_step,
        last_step=pb.LAST_STEP_DROP if spec.drop_last else pb.LAST_STEP_PAD if spec.pad_last else None,
    )


def grain_of(plan: pb.Plan) -> PlanGrain | None:
    shuffle = plan.shuffle
    return (
        PlanGrain(shuffle.block_rows, shuffle.window_rows, shuffle.coarse)
        if plan.HasField("shuffle")
        else None
    )


def walk_span(position: Position) -> pb.Span:
    """Asks for the rest of the epoch, from a position whose lanes are fixed."""
    assert position.lanes
    shuffle = vars(position.grain) if position.grain else None
    walk = pb.Walk(
        position=position.consumed, lanes=position.lanes.count, lane_rows=position.lanes.rows, shuffle=shuffle
    )
    return pb.Span(epoch=position.epoch, step=position.step, walk=walk)


OP_CLASSES = {
    name: kind
    for name, kind in vars(ops).items()
    if isinstance(kind, type) and issubclass(kind, ops.Op) and kind is not ops.Op and not name.startswith("_")
}


def op_named(name: str, arguments: dict[str, Any]) -> ops.Op:
    if name not in OP_CLASSES:
        raise ValueError(
            f"There is no op {name!r}. If the client is newer than the server, upgrade the server."
        )
    return OP_CLASSES[name](**arguments)


def describe_columns(plan: pb.Plan, columns: Sequence[Column]) -> pb.Plan:
    for c in columns:
        dtype = dtype_to_text(c.dtype) if c.kind is not Kind.ARROW else ""
        plan.columns.add(
            name=c.name, kind=c.kind, dtype=dtype, shape=c.shape, has_nulls=c.has_nulls, masked=c.masked
        )
    typed = [(column.name, column.arrow_type) for column in columns if column.arrow_type is not None]
    plan.arrow_schema = pa.schema(typed).serialize().to_pybytes()
    return plan


def columns_of(plan: pb.Plan) -> tuple[Column, ...]:
    types = {field.name: field.type for field in pa.ipc.read_schema(pa.py_buffer(plan.arrow_schema))}
    return tuple(
        Column(
            c.name,
            Kind(c.kind),
            dtype_from_text(c.dtype) if c.dtype else Column.dtype,
            tuple(c.shape),
            types.get(c.name),
            has_nulls=c.has_nulls,
            masked=c.masked,
        )
        for c in plan.columns
    )


def _dataset_to_message(dataset: Dataset, name_code: NameCode) -> pb.Dataset:
    message = pb.Dataset(
        format=dataset.format, columns=dataset.columns, fill_on_error=dataset.on_error == "fill"
    )
    if isinstance(dataset.source, PythonSource):
        message.sources.append(name_code(dataset.source))
    elif isinstance(dataset.source, ColumnSources):
        for column, sources in dataset.source.columns:
            message.column_sources.add(column=column, sources=sources)
    else:
        message.sources.extend(dataset.source)
    for clause in dataset.filter or ():
        message.filter.add(
            conditions=[pb.Condition(column=c, operator=o, value=_to_value(v)) for c, o, v in clause]
        )
    if dataset.pack:
        message.pack.CopyFrom(pb.Pack(**dataclasses.asdict(dataset.pack)))
    for op in dataset.ops:
        given = {field.name: getattr(op, field.name) for field in dataclasses.fields(op) if field.init}
        arguments = {name: _to_value(name_code(v) if callable(v) else v) for name, v in given.items()}
        message.ops.add(name=type(op).__name__, arguments=arguments)
    return message


def _dataset_from_message(message: pb.Dataset) -> Dataset:
    pack = message.pack
    separator = pack.separator if pack.HasField("separator") else None
    return Dataset(
        {c.column: list(c.sources) for c in message.column_sources} or list(message.sources),
        format=message.format or None,
        columns=list(message.columns) or None,
        filter=[
            [(c.column, c.operator, _from_value(c.value)) for c in each.conditions] for each in message.filter
        ],
        pack=Pack(pack.column, pack.length, stride=pack.stride or None, separator=separator)
        if message.HasField("pack")
        else None,
        ops=[
            op_named(op.name, {name: _from_value(v) for name, v in op.arguments.items()})
            for op in message.ops
        ],
        on_error="fill" if message.fill_on_error else "raise",
    )


def _to_value(value: Any) -> pb.Value:
    match value:
        case None:
            return pb.Value()
        case bool():
            return pb.Value(boolean=value)
        case int():
            return pb.Value(integer=value) if value < 2**63 else pb.Value(unsigned=value)
        case float():
            return pb.Value(real=value)
        case str():
            return pb.Value(text=value)
        case bytes():
            return pb.Value(binary=value)
        case dt.datetime():
            return pb.Value(datetime=value.isoformat())
        case dt.date():
            return pb.Value(date=value.isoformat())
        case dt.time():
            return pb.Value(time=value.isoformat())
        case dt.timedelta():
            return pb.Value(duration_us=value // dt.timedelta(microseconds=1))
        case decimal.Decimal():
            return pb.Value(decimal=str(value))
    return pb.Value(list=pb.ValueList(values=map(_to_value, value)))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "list": lambda items: tuple(map(_from_value, items.values)),
    "date": dt.date.fromisoformat,
    "datetime": dt.datetime.fromisoformat,
    "time": dt.time.fromisoformat,
    "duration_us": lambda us: dt.timedelta(microseconds=us),
    "decimal": decimal.Decimal,
}


def _from_value(value: pb.Value) -> Any:
    if (kind := value.WhichOneof("kind")) is None:
        return None
    return _PARSERS.get(kind, lambda plain: plain)(getattr(value, kind))


FRAME = struct.Struct("<I")
"""On the Unix socket, each message follows its length."""
CHECKED_FRAME = struct.Struct("<IIQ")
"""On the direct port, each message follows its length, the length's complement and its own XXH3-64."""
SOCKET_PREFIX = "batchwire-"
KEY_BYTES = 32

_ONES = 0xFFFF_FFFF
_DAMAGED = "a message arrived damaged"
_PIECE_FIELD, _PIECE_TAG = 1, 0x0A  # ReadResponse.piece, and the first byte of its header


def checksum(piece: memoryview, sequence: int) -> int:
    return xxhash.xxh3_64_intdigest(piece, sequence)


def checked_frame(message: bytes) -> bytes:
    head = CHECKED_FRAME.pack(len(message), len(message) ^ _ONES, xxhash.xxh3_64_intdigest(message))
    return head + message


def open_frame(head: bytes) -> tuple[int, int]:
    """The length of the message that follows, and its hash. A wrong length would be waited for in vain."""
    nbytes, complement, expected = CHECKED_FRAME.unpack(head)
    if nbytes ^ complement != _ONES:
        raise Unavailable(_DAMAGED)
    return nbytes, expected


def check_message(message: bytes, expected: int) -> bytes:
    if xxhash.xxh3_64_intdigest(message) != expected:
        raise Unavailable(_DAMAGED)
    return message


def encode_response(response: pb.ReadResponse, piece: memoryview | None = None) -> bytes:
    """The same bytes as protobuf would write with `piece` set, for one copy of it instead of three."""
    if not piece:
        return response.SerializeToString()
    response.checksum = checksum(piece, response.sequence)
    return b"".join((field_header(_PIECE_FIELD, len(piece)), piece, response.SerializeToString()))


def field_header(field: int, length: int) -> bytes:
    """What protobuf writes before the bytes of a field: two varints."""
    digits = bytearray()
    for number in field << 3 | 2, length:
        while number > 0x7F:
            digits.append(number & 0x7F | 0x80)
            number >>= 7
        digits.append(number)
    return bytes(digits)


def decode_response(message: bytes) -> tuple[pb.ReadResponse, memoryview]:
    """A response, and its piece as a view of `message`."""
    if not message or message[0] != _PIECE_TAG:
        response = pb.ReadResponse.FromString(message)
        return response, memoryview(response.piece)
    length, at = 0, 1
    for at, byte in enumerate(message[1:6], 2):
        length |= (byte & 0x7F) << 7 * (at - 2)
        if byte < 0x80:
            break
    return pb.ReadResponse.FromString(message[at + length :]), memoryview(message)[at : at + length]
