"""Descriptions, columns and errors to and from their messages. Client and server both use it."""

from __future__ import annotations

import dataclasses
import datetime as dt
import decimal
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.checks import are_int64
from batchwire._shared.columns import Column, Kind, dtype_from_text, dtype_to_text
from batchwire._shared.data.choices import Choice, Listed, Slice, Split, Weighing
from batchwire._shared.data.dataset import (
    DEFAULT_MAX_BAD,
    ColumnSources,
    Dataset,
    Mix,
    Pack,
    PythonSource,
    Raw,
    choices_of,
    datasets_of,
    rules_of,
    source_names,
    weighing_of,
    weights_of,
)
from batchwire._shared.data.rules import LATEST_RULES, Rules
from batchwire._shared.data.shares import weight_units
from batchwire._shared.errors import (
    DataError,
    Denied,
    Error,
    LimitExceeded,
    NotFound,
    RanksDisagree,
    ServerFull,
    Unavailable,
    checking_request,
)
from batchwire._shared.finishing import FinishOnTrainer
from batchwire._shared.position import PlanGrain, Position, Remix, SourcePosition, short_hash
from batchwire._shared.spec import ReadSpec
from batchwire._shared.version import PROTOCOL, VERSION, require_protocol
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
    pb.FAILURE_KIND_RANKS: RanksDisagree,
    pb.FAILURE_KIND_INVALID: ValueError,
}


def error_of(failure: pb.Failure) -> Exception:
    return FAILURES.get(failure.kind, Error)(failure.message)


def raise_failure(failure: pb.Failure) -> NoReturn:
    """A server of another protocol may have misread the request, so its own complaint means nothing."""
    require_protocol("server", failure.protocol, failure.release)
    raise error_of(failure)


def data_to_message(data: Dataset | Mix, name_code: NameCode) -> pb.Data:
    datasets = [_dataset_to_message(dataset, name_code) for dataset in datasets_of(data)]
    if isinstance(data, Dataset):
        return pb.Data(dataset=datasets[0], protocol=PROTOCOL, release=VERSION)
    mix = pb.Mix(datasets=datasets, weights=weights_of(data), rows=data.rows, names=source_names(data))
    return pb.Data(mix=mix, protocol=PROTOCOL, release=VERSION)


@checking_request()
def data_from_message(message: pb.Data) -> Dataset | Mix:
    """The same constructors check a request as check the user's arguments."""
    require_protocol("client", message.protocol or PROTOCOL, message.release)
    try:
        if not message.HasField("mix"):
            return _dataset_from_message(message.dataset)
        datasets = map(_dataset_from_message, message.mix.datasets)
        pairs, names = list(zip(datasets, message.mix.weights, strict=True)), list(message.mix.names)
        if any(weighing_of(dataset) for dataset, _ in pairs) or len(set(names)) < len(names):
            raise ValueError("A mix's sources cannot share a name, or have weights for their rows.")
        return Mix(dict(zip(names, pairs, strict=True)) if names else pairs, rows=message.mix.rows or None)
    except (TypeError, ArithmeticError) as error:
        raise ValueError(f"The request is malformed: {error}") from error


@checking_request()
def rules_from(number: int) -> Rules:
    return Rules(number or LATEST_RULES)


def open_request(spec: ReadSpec, data: pb.Data) -> pb.OpenRequest:
    given = spec.shuffle
    shuffle = pb.Shuffle(block_rows=given.block_rows, window_rows=given.window_rows) if given else None
    return pb.OpenRequest(data=data, shuffle=shuffle)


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
        rules=spec.rules,
    )


def grain_of(plan: pb.Plan) -> PlanGrain | None:
    shuffle = plan.shuffle
    return (
        PlanGrain(shuffle.block_rows, shuffle.window_rows, shuffle.coarse)
        if plan.HasField("shuffle")
        else None
    )


def first_remix(data: Dataset | Mix, plan: pb.Plan) -> Remix | None:
    """For a named mix: its sources as they stand when a run begins."""
    if not (isinstance(data, Mix) and plan.sources):
        return None
    sources = zip(
        source_names(data), weight_units(weights_of(data)), plan.sources, datasets_of(data), strict=True
    )
    return Remix(
        tuple(
            SourcePosition(
                name,
                _with_given(own.fingerprint, dataset),
                own.rows,
                units,
                0,
                own.grain.block_rows,
                own.grain.window_rows,
                rules=int(rules_of(dataset)),
                contents=own.contents,
            )
            for name, units, own, dataset in sources
        )
    )


def _with_given(fingerprint: str, dataset: Dataset) -> str:
    given = getattr(dataset.source, "fingerprint", None)
    return short_hash([fingerprint, given]) if given else fingerprint


def walk_span(position: Position) -> pb.Span:
    """Asks for the rest of the epoch, from a position whose lanes are fixed."""
    assert position.lanes
    shuffle = vars(position.grain) if position.grain else None
    walk = pb.Walk(
        position=position.consumed,
        lanes=position.lanes.count,
        lane_rows=position.lanes.rows,
        shuffle=shuffle,
        first_draw=position.first_draw,
    )
    if remix := position.remix:
        walk.remix.epoch, walk.remix.position = remix.epoch, remix.consumed
        for source in remix.sources:
            walk.remix.sources.add(
                rows=source.rows,
                grain={"block_rows": source.block_rows, "window_rows": source.window_rows},
                kept_lanes=source.kept_lanes,
                kept_grain={"block_rows": source.kept_block_rows, "window_rows": source.kept_window_rows},
            )
    return pb.Span(epoch=position.epoch, step=position.step, walk=walk)


OP_CLASSES = {
    name: kind
    for name, kind in vars(ops).items()
    if isinstance(kind, type) and issubclass(kind, ops.Op) and kind is not ops.Op and not name.startswith("_")
}


def op_named(name: str, arguments: dict[str, Any]) -> ops.Op:
    if name == FinishOnTrainer.__name__:
        return FinishOnTrainer(**arguments)
    if name not in OP_CLASSES:
        raise ValueError(f"There is no op {name!r}.")
    refuse_files(name, arguments)
    return OP_CLASSES[name](**arguments)


def refuse_files(op: str, arguments: dict[str, Any]) -> None:
    """An op's constructor may read a file that it is told of, which a server must not do for a caller."""
    tokenizer = arguments.get("tokenizer")
    if op == "Tokenize" and not (isinstance(tokenizer, str) and tokenizer.startswith("{")):
        raise ValueError(
            "Here a tokenizer must be given as its JSON, since the server opens no file for a caller."
        )


_JAGGED = {b"batchwire.jagged": b"true"}  # a field's metadata in a plan's Arrow schema


def describe_columns(plan: pb.Plan, columns: Sequence[Column]) -> pb.Plan:
    for c in columns:
        dtype = dtype_to_text(c.dtype) if c.kind is not Kind.ARROW else ""
        plan.columns.add(
            name=c.name,
            kind=c.kind,
            dtype=dtype,
            shape=c.shape,
            has_nulls=c.has_nulls,
            masked=c.masked,
            role=c.role,
            lengths=c.lengths,
            pads_left=c.pads_left,
            pad_token=c.pad_token,
            padding=None if c.padding is None else np.array(c.padding, c.dtype).tobytes(),
        )
    typed = [
        pa.field(column.name, column.arrow_type, metadata=_JAGGED if column.jagged else None)
        for column in columns
        if column.arrow_type is not None
    ]
    plan.arrow_schema = pa.schema(typed).serialize().to_pybytes()
    return plan


def columns_of(plan: pb.Plan) -> tuple[Column, ...]:
    schema = pa.ipc.read_schema(pa.py_buffer(plan.arrow_schema))
    types = {field.name: field.type for field in schema}
    jagged = {field.name for field in schema if field.metadata == _JAGGED}
    return tuple(
        Column(
            c.name,
            Kind(c.kind),
            dtype_from_text(c.dtype) if c.dtype else Column.dtype,
            tuple(c.shape),
            types.get(c.name),
            has_nulls=c.has_nulls,
            masked=c.masked,
            jagged=c.name in jagged,
            padding=np.frombuffer(c.padding, dtype_from_text(c.dtype))[0] if c.padding else None,
            role=c.role,
            lengths=c.lengths,
            pads_left=c.pads_left,
            pad_token=c.pad_token if c.HasField("pad_token") else None,
        )
        for c in plan.columns
    )


def _dataset_to_message(dataset: Dataset, name_code: NameCode) -> pb.Dataset:
    message = pb.Dataset(
        columns=dataset.columns,
        fill_on_error=dataset.on_error == "fill",
        null_missing_columns=dataset.missing_columns == "null",
        prune=dataset.prune,
        choices=map(_choice_to_message, choices_of(dataset)),
        classes=dataset.classes,
        max_bad=dataset.max_bad,
        accept=dataset.accept,
        rules=rules_of(dataset),
    )
    if isinstance(raw := dataset.format, Raw):
        message.format = "raw"
        message.raw.CopyFrom(
            pb.Raw(dtype=dtype_to_text(raw.dtype), shape=raw.shape, header_bytes=raw.header_bytes)
        )
    else:
        message.format = raw or ""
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
        message.pack.CopyFrom(_pack_to_message(dataset.pack))
    for op in dataset.ops:
        given = {field.name: getattr(op, field.name) for field in dataclasses.fields(op) if field.init}
        arguments = {name: _to_value(name_code(v) if callable(v) else v) for name, v in given.items()}
        message.ops.add(name=type(op).__name__, arguments=arguments)
    return message


def _dataset_from_message(message: pb.Dataset) -> Dataset:
    format: str | Raw | None = message.format or None
    if message.HasField("raw"):
        raw = message.raw
        header_bytes = raw.header_bytes if raw.HasField("header_bytes") else None
        format = Raw(dtype_from_text(raw.dtype), shape=list(raw.shape), header_bytes=header_bytes)
    return Dataset(
        {c.column: list(c.sources) for c in message.column_sources} or list(message.sources),
        format=format,
        columns=list(message.columns) or None,
        filter=[
            [(c.column, c.operator, _from_value(c.value)) for c in each.conditions] for each in message.filter
        ],
        pack=_pack_from_message(message.pack) if message.HasField("pack") else None,
        ops=[
            op_named(op.name, {name: _from_value(v) for name, v in op.arguments.items()})
            for op in message.ops
        ],
        on_error="fill" if message.fill_on_error else "raise",
        missing_columns="null" if message.null_missing_columns else "error",
        prune=message.prune,
        classes=list(message.classes) or None,
        max_bad=message.max_bad if message.HasField("max_bad") else DEFAULT_MAX_BAD,
        accept=list(message.accept),
        _choices=tuple(map(_choice_from_message, message.choices)),
        _rules=rules_from(message.rules),
    )


def _choice_to_message(choice: Choice) -> pb.Choice:
    if isinstance(choice, Weighing):
        return pb.Choice(weighing=vars(choice))
    if isinstance(choice, Listed):
        return pb.Choice(listed=pb.RowList(steps=np.diff(choice.rows, prepend=0).tolist()))
    return pb.Choice(split=vars(choice)) if isinstance(choice, Split) else pb.Choice(slice=vars(choice))


def _choice_from_message(choice: pb.Choice) -> Choice:
    if choice.HasField("weighing"):
        return Weighing(choice.weighing.column, choice.weighing.balance)
    if choice.HasField("listed"):
        return Listed.of(np.array(choice.listed.steps[:], np.uint64).cumsum())
    if choice.HasField("slice"):
        return Slice(**{field.name: value for field, value in choice.slice.ListFields()})
    split = choice.split
    return Split(list(split.shares), split.part, split.seed, split.by or None, split.exact)


def _pack_to_message(pack: Pack) -> pb.Pack:
    def by_column(tokens: Any) -> dict[str, pb.Value]:
        return {name: _to_value(token) for name, token in tokens.items()} if isinstance(tokens, dict) else {}

    return pb.Pack(
        column=pack.columns[0],
        other_columns=pack.columns[1:],
        length=pack.length,
        stride=pack.stride,
        separator=pack.separator if isinstance(pack.separator, int) else None,
        separators=by_column(pack.separator),
        whole=not pack.split,
        pad=pack.pad if isinstance(pack.pad, int) else None,
        pads=by_column(pack.pad),
        overlong=None if pack.overlong == "error" else pack.overlong,
        remainder=pack.remainder,
        positions=pack.positions,
        segments=pack.segments,
    )


def _pack_from_message(pack: pb.Pack) -> Pack:
    def by_column(tokens: Mapping[str, pb.Value]) -> dict[str, Any] | None:
        return {name: _from_value(token) for name, token in sorted(tokens.items())} or None

    choices: dict[str, Any] = {"overlong": pack.overlong or "error", "remainder": pack.remainder or None}
    return Pack(
        [pack.column, *pack.other_columns],
        pack.length,
        stride=pack.stride or None,
        separator=pack.separator if pack.HasField("separator") else by_column(pack.separators),
        split=not pack.whole,
        pad=pack.pad if pack.HasField("pad") else by_column(pack.pads),
        positions=pack.positions or None,
        segments=pack.segments or None,
        **choices,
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
    return pb.Value(
        list=_integer_list(value) if are_int64(value) else pb.ValueList(values=map(_to_value, value))
    )


def _integer_list(values: Sequence[int]) -> pb.ValueList:
    """Parsed from its bytes, since making a message for each of a million ids takes seconds."""
    signed = np.array(values, np.int64)
    zigzag = ((signed << 1) ^ (signed >> 63)).view(np.uint64)
    items = np.empty((len(values), 13), np.uint8)
    items[:, :3] = 0x0A, 11, 0x10  # ValueList.values, its length, and Value.integer
    for place in range(10):  # a varint may be longer than it needs
        items[:, 3 + place] = (zigzag >> np.uint64(7 * place)).astype(np.uint8) & 0x7F | 0x80 * (place < 9)
    return pb.ValueList.FromString(items.tobytes())


def _from_list(items: pb.ValueList) -> tuple[Any, ...]:
    # Any other kind of value gives 0.
    return tuple([item.integer or _from_value(item) for item in items.values])


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "list": _from_list,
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
