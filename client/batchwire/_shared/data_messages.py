"""Converts a `Dataset` or a `Mix` to its protobuf message, and back."""

from __future__ import annotations

import dataclasses
import datetime as dt
import decimal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwire import ops
from batchwire._shared.checks import are_int64
from batchwire._shared.columns import dtype_from_text, dtype_to_text
from batchwire._shared.data.batching import Batching
from batchwire._shared.data.choices import Choice, Listed, Slice, Split, Weighing
from batchwire._shared.data.context import Context
from batchwire._shared.data.csv_format import Csv
from batchwire._shared.data.dataset import (
    DEFAULT_MAX_BAD,
    ColumnSources,
    Dataset,
    Mix,
    Pack,
    PythonSource,
    Raw,
    batched,
    batching_of,
    choices_of,
    datasets_of,
    rules_of,
    source_names,
    weighing_of,
    weights_of,
)
from batchwire._shared.data.rules import LATEST_RULES, Rules
from batchwire._shared.data.tokenizer_chat import is_template
from batchwire._shared.errors import (
    checking_request,
)
from batchwire._shared.finishing import FinishOnTrainer
from batchwire._shared.version import PROTOCOL, VERSION, require_protocol
from batchwire.v1 import batchwire_pb2 as pb

NameCode = Callable[[Any], str]
"""Gives the name under which the embedded server will know a Python source or function."""


OP_CLASSES = {
    name: kind
    for name, kind in vars(ops).items()
    if isinstance(kind, type) and issubclass(kind, ops.Op) and kind is not ops.Op and not name.startswith("_")
}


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
        if len({batching_of(dataset) for dataset, _ in pairs}) > 1:
            raise ValueError("A mix's sources must all have the same Batching.")
        mix = Mix(dict(zip(names, pairs, strict=True)) if names else pairs, rows=message.mix.rows or None)
        return batched(mix, batching) if (batching := batching_of(mix)) else mix
    except (TypeError, ArithmeticError) as error:
        raise ValueError(f"The request is malformed: {error}") from error


@checking_request()
def rules_from(number: int) -> Rules:
    return Rules(number or LATEST_RULES)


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
    if op in ("Tokenize", "Chat") and not (isinstance(tokenizer, str) and tokenizer.startswith("{")):
        raise ValueError(
            "Here a tokenizer must be given as its JSON, since the server opens no file for a caller."
        )
    if op == "Chat" and not (arguments.get("template") is None or is_template(arguments["template"])):
        raise ValueError(
            "Here a template must be given as its text, since the server opens no file for a caller."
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
        subset=dataset.subset,
        split_name=dataset.split_name,
    )
    if isinstance(format := dataset.format, Raw):
        message.format = "raw"
        message.raw.CopyFrom(
            pb.Raw(dtype=dtype_to_text(format.dtype), shape=format.shape, header_bytes=format.header_bytes)
        )
    elif isinstance(format, Csv):
        message.format = "csv"
        message.csv.CopyFrom(pb.Csv(**vars(format)))
    else:
        message.format = format or ""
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
    if context := dataset.context:
        columns = (pb.Offsets(column=name, offsets=own) for name, own in context.offsets.items())
        message.context.CopyFrom(pb.Context(columns=columns, by=context.by, repeat=context.edges == "repeat"))
    if batching := batching_of(dataset):
        message.batching.CopyFrom(pb.Batching(**vars(batching)))
    for op in dataset.ops:
        given = {field.name: getattr(op, field.name) for field in dataclasses.fields(op) if field.init}
        arguments = {name: _to_value(name_code(v) if callable(v) else v) for name, v in given.items()}
        message.ops.add(name=type(op).__name__, arguments=arguments)
    return message


def _dataset_from_message(message: pb.Dataset) -> Dataset:
    format: str | Raw | Csv | None = message.format or None
    if message.HasField("raw"):
        raw = message.raw
        header_bytes = raw.header_bytes if raw.HasField("header_bytes") else None
        format = Raw(dtype_from_text(raw.dtype), shape=list(raw.shape), header_bytes=header_bytes)
    elif message.HasField("csv"):
        csv = message.csv
        format = Csv(
            delimiter=csv.delimiter or None,
            header=csv.header or not csv.HasField("header"),
            skip_rows=csv.skip_rows,
            types=dict(csv.types),
            encoding=csv.encoding or "utf-8",
        )
    return Dataset(
        {c.column: list(c.sources) for c in message.column_sources} or list(message.sources),
        format=format,
        columns=list(message.columns) or None,
        filter=[
            [(c.column, c.operator, _from_value(c.value)) for c in each.conditions] for each in message.filter
        ],
        pack=_pack_from_message(message.pack) if message.HasField("pack") else None,
        context=_context_from_message(message.context) if message.HasField("context") else None,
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
        subset=message.subset or None,
        split_name=message.split_name or None,
        _choices=tuple(map(_choice_from_message, message.choices)),
        _rules=rules_from(message.rules),
        _batching=_batching_from_message(message.batching) if message.HasField("batching") else None,
    )


def _context_from_message(context: pb.Context) -> Context:
    offsets = {own.column: list(own.offsets) for own in context.columns}
    return Context(offsets, by=context.by or None, edges="repeat" if context.repeat else "drop")


def _batching_from_message(batching: pb.Batching) -> Batching:
    given = {field.name: value for field, value in batching.ListFields() if field.name != "same"}
    return Batching(**given, same=list(batching.same) or None)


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
