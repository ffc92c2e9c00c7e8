"""A `Dataset` on the command line. Values are spelt as in Python, and parsed but never run."""

import argparse
import ast
import datetime as dt
import difflib
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from batchwire import Batching, Context, Csv, Dataset, Pack, Raw, ops
from batchwire._shared.data.accept import REFUSALS
from batchwire._shared.data.choices import Listed, Slice, Split
from batchwire._shared.data.dataset import FORMATS

Makers = Mapping[str, Callable[..., Any]]

_VALUES: Makers = {
    "date": dt.date,
    "datetime": dt.datetime,
    "time": dt.time,
    "timedelta": dt.timedelta,
    "Decimal": Decimal,
    "float": float,
}
_CHOICES: Makers = {"Split": Split, "Slice": Slice, "Rows": Listed.of}
_OPS: Makers = {name: getattr(ops, name) for name in ops.__all__ if name != "Op"}


def add_dataset_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="a file, folder, glob, URI or manifest")
    group = parser.add_argument_group("dataset options")
    group.add_argument(
        "--format",
        type=_format,
        help=f"""one of {", ".join(FORMATS)}, or 'Raw("uint16")' or 'Csv(skip_rows=1)'""",
    )
    group.add_argument(
        "--columns", action="extend", type=lambda text: text.split(","), metavar="A,B", help="read only these"
    )
    group.add_argument(
        "--column",
        action="append",
        default=[],
        type=_column,
        metavar="NAME=GLOB",
        help="one of several parallel arrays, in place of SOURCE; repeatable",
    )
    add_filter_option(group)
    group.add_argument(
        "--prune", action="store_true", help="do not open the partitions that --filter rules out"
    )
    group.add_argument(
        "--missing-columns",
        choices=("error", "null"),
        default="error",
        help="what a shard that lacks a column gives",
    )
    group.add_argument(
        "--choose",
        action="append",
        default=[],
        type=_parser("Split([0.9, 0.1], part=0)", Split | Slice | Listed, _CHOICES),
        help="such as 'Split([0.9, 0.1], part=0)', 'Slice(0, 1000)' or 'Rows([3, 7])'; repeatable",
    )
    group.add_argument(
        "--pack",
        type=_parser('Pack("tokens", 2048)', Pack, {"Pack": Pack}),
        help="""such as 'Pack("tokens", 2048)'""",
    )
    group.add_argument(
        "--context",
        type=_parser(
            'Context({"action": range(16)}, by="episode")', Context, {"Context": Context, "range": range}
        ),
        help="""such as 'Context({"action": range(16)}, by="episode")'""",
    )
    group.add_argument(
        "--batching",
        type=_parser('Batching(budget=16384, length="input_ids")', Batching, {"Batching": Batching}),
        help="""such as 'Batching(budget=16384, length="input_ids")'""",
    )
    group.add_argument(
        "--op",
        action="append",
        default=[],
        type=_parser('Image("data", size=224)', ops.Op, _OPS),
        help="""such as 'Image("data", size=224)'; repeatable, and run in order""",
    )
    group.add_argument(
        "--classes", type=lambda text: text.split(","), metavar="A,B", help="the classes, numbered from 0"
    )
    add_split_options(group)
    add_accept_option(group)
    parser.set_defaults(refuse=parser.error)


def add_split_options(group: argparse._ActionsContainer) -> None:
    group.add_argument("--subset", metavar="NAME", help="a config of a Hugging Face repository")
    group.add_argument("--split-name", metavar="NAME", help="one of its splits, such as train")


def add_filter_option(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--filter",
        type=_parser('[("lang", "==", "en")]', list | tuple, {}),
        help="""such as '[("lang", "==", "en")]'""",
    )


def add_accept_option(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--accept",
        action="extend",
        default=[],
        type=lambda text: text.split(","),
        metavar="NAME",
        help=f"lift a refusal: {', '.join(REFUSALS)}; repeatable",
    )


def dataset_of(arguments: argparse.Namespace) -> Dataset:
    if bool(arguments.sources) == bool(arguments.column):
        arguments.refuse("give either SOURCE, or --column NAME=GLOB for each of several parallel arrays")
    parallel: dict[str, list[str]] = {}
    for name, source in arguments.column:
        parallel.setdefault(name, []).append(source)
    try:
        return Dataset(
            parallel or arguments.sources,
            subset=arguments.subset,
            split_name=arguments.split_name,
            format=arguments.format,
            columns=arguments.columns,
            filter=arguments.filter,
            pack=arguments.pack,
            context=arguments.context,
            _batching=arguments.batching,
            ops=arguments.op,
            missing_columns=arguments.missing_columns,
            prune=arguments.prune,
            classes=arguments.classes,
            accept=arguments.accept,
            _choices=tuple(arguments.choose),
        )
    except (TypeError, ValueError) as error:
        arguments.refuse(str(error))
        raise


def at_least(least: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argparse type for a finite number."""

    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and at least {least}, not {text!r}")
        return value

    return number


def _format(text: str) -> str | Raw | Csv:
    example = 'Csv(delimiter=";")' if "csv" in text.lower() else 'Raw("uint16")'
    return _parser(example, Raw | Csv, {"Raw": Raw, "Csv": Csv})(text) if "(" in text else text


def _column(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not (name and source):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=GLOB. To choose columns, use --columns.")
    return name, source


def _parser(example: str, kind: Any, makers: Makers) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = _value(ast.parse(text.strip(), mode="eval").body, {**makers, **_VALUES})
        except (SyntaxError, RecursionError, MemoryError):
            value = None
        except (TypeError, ValueError, ArithmeticError) as error:
            raise argparse.ArgumentTypeError(f"in {text!r}: {error}") from None
        if not isinstance(value, kind):
            raise argparse.ArgumentTypeError(
                f"{text!r} cannot be read. Write it like '{example}', with both kinds of quotes."
            )
        return value

    return parse


def _value(node: ast.expr, makers: Makers) -> Any:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("ops"), name), arguments, keywords):
            if name not in makers:
                close = difflib.get_close_matches(name, makers, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"These are known: {', '.join(makers)}."
                raise ValueError(f"there is no {name} here. {hint}")
            named = {str(keyword.arg): _value(keyword.value, makers) for keyword in keywords}
            return makers[name](*(_value(argument, makers) for argument in arguments), **named)
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_value(item, makers) for item in items]
        case ast.Dict(keys, items) if None not in keys:
            return {
                _value(key, makers): _value(item, makers)
                for key, item in zip(keys, items, strict=True)
                if key
            }
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise SyntaxError from None
