"""A dataset's options as plain values. Config files and Flight tickets spell them alike."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchwire import Context, Csv, Dataset, Pack, Raw, ops
from batchwire._shared.data.choices import Choice, Listed, Slice, Split
from batchwire._shared.data.dataset import DEFAULT_MAX_BAD
from batchwire._shared.data_messages import OP_CLASSES, refuse_files
from batchwire_server.config.options import absolute, location
from batchwire_server.config.tables import ConfigTable, at, suggest

OPTIONS = (
    "subset",
    "split_name",
    "format",
    "columns",
    "filter",
    "pack",
    "context",
    "ops",
    "on_error",
    "max_bad",
    "missing_columns",
    "prune",
    "choose",
    "classes",
    "accept",
)


def dataset_of(table: ConfigTable, source: Any, *, folder: str | None) -> Dataset:
    """`folder` is the config's. A caller has none, and may not have the server read a tokenizer's file."""
    pack, format = table.get("pack", dict), table.get("format", str, dict)
    context = table.get("context", dict)
    options = {
        "format": _format(format, table.name("format")) if isinstance(format, dict) else format,
        "columns": table.strings("columns") if table.get("columns", list) is not None else None,
        "filter": table.get("filter", list),
        "pack": None if pack is None else built(Pack, pack, table.name("pack")),
        "context": None if context is None else built(Context, context, table.name("context")),
        "ops": [
            _op(values, f"{table.name('ops')}[{number}]", folder)
            for number, values in enumerate(table.get("ops", list, default=[]))
        ],
        "on_error": table.get("on_error", str, default="raise"),
        "missing_columns": table.get("missing_columns", str, default="error"),
        "prune": table.get("prune", bool, default=False),
        "max_bad": table.get("max_bad", float, int, default=DEFAULT_MAX_BAD),
        "subset": table.get("subset", str),
        "split_name": table.get("split_name", str),
        "classes": table.get("classes", list),
        "accept": table.strings("accept"),
        "_choices": tuple(
            _choice(values, f"{table.name('choose')}[{number}]")
            for number, values in enumerate(table.get("choose", list, default=[]))
        ),
    }
    with at(table.where):
        return Dataset(source, **options)


def source_of(table: ConfigTable, place: Callable[[str], str] = str) -> Any:
    """A path, a list of them, or a table of either for parallel arrays. `place` is applied to each path."""

    def paths(holder: ConfigTable, key: str) -> list[str]:
        given = holder.need(key, str, list)
        listed = [given] if isinstance(given, str) else holder.strings(key)
        with at(holder.name(key)):
            return [place(path) for path in listed]

    source = table.need("source", str, list, dict)
    if isinstance(source, dict):
        columns = ConfigTable(source, table.name("source"), source)
        return {column: paths(columns, column) for column in source}
    return paths(table, "source")


def _format(values: dict[str, Any], where: str) -> Raw | Csv:
    """A format's arguments, whose keys show which it is."""
    is_raw = any(field.name in values for field in dataclasses.fields(Raw))
    return built(Raw if is_raw else Csv, values, where)


def _choice(values: Any, where: str) -> Choice:
    """A part of a split, some rows, or a slice, by the keys that it has."""
    table = ConfigTable(values, where, values)
    if "rows" not in values:
        return built(Split if "shares" in values else Slice, values, where)
    ConfigTable(values, where, ["rows"])
    with at(where):
        return Listed.of(table.need("rows", list))


def _op(values: Any, where: str, folder: str | None) -> ops.Op:
    name = ConfigTable(values, where, values).need("op", str)
    if name not in OP_CLASSES:
        raise ValueError(f"{where}: There is no op {name!r}. {suggest(name, OP_CLASSES)}")
    if folder is None:
        with at(where):
            refuse_files(name, values)
    elif isinstance(given := values.get("tokenizer"), str) and not given.startswith("{"):
        path = absolute(given, folder)
        if given.endswith(".json") or os.path.exists(path):  # else it is a name on the Hub
            values = values | {"tokenizer": Path(path)}
    elif name == "Read" and isinstance(root := values.get("root"), str):
        values = values | {"root": location(root, folder)}
    template = values.get("template")
    if folder and isinstance(template, str) and os.path.isfile(path := os.path.join(folder, template)):
        values = values | {"template": Path(path)}
    return built(OP_CLASSES[name], {key: value for key, value in values.items() if key != "op"}, where)


def built(kind: Any, values: dict[str, Any], where: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    ConfigTable(values, where, fields)
    for name, field in fields.items():
        if name not in values and field.default is dataclasses.MISSING:
            raise ValueError(f"{where}.{name} is missing.")
    with at(where):
        return kind(**values)
