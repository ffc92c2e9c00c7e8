"""Dicts and lists inside a row, which become Arrow structs and lists of the first row's type.

A worker checks each value against that type, since pyarrow would silently drop a key or cut a number.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwire_server.python.worker.serialization import BYTES, JSON, TEXT
from batchwire_server.python.worker.values import BINARY, BadValue, as_array, as_bytes, convert, unknown_type

if TYPE_CHECKING:
    import pyarrow as pa

NestedType = tuple[Any, ...]
"""(TEXT,), (BYTES,), ("struct", forms by key), ("list", form), ("number", dtype name), or
("array", dtype name, the shape after the first axis)."""


def is_nested(value: Any) -> bool:
    """Whether it needs a struct or list type. A list of numbers does not, since it is an array."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, (str, *BINARY)) or is_nested(item) for item in value)
    return isinstance(value, Mapping)


def is_json_object(value: Any) -> bool:
    """Whether it is a dict, or a list with one inside, that holds only what `json.loads` could give."""
    classes, pending = set(), [value]
    while pending:
        classes.add(type(item := pending.pop()))
        if type(item) is dict and all(type(key) is str for key in item):
            pending += item.values()
        elif type(item) is list:
            pending += item
        elif type(item) not in (str, int, float, bool, type(None)):
            return False
    return dict in classes


def form_of(name: str, value: Any) -> NestedType:
    """The type that a first value implies. `name` is the column's, followed by the keys that lead here."""
    if isinstance(value, (str, *BINARY)):
        return (TEXT if isinstance(value, str) else BYTES,)
    if value is None or (isinstance(value, Mapping | list | tuple) and not value):
        raise unknown_type(name, value)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise BadValue(f"Column {name!r} is a dict whose keys are not all strings: {list(value)}.")
        return "struct", {"".join(key): form_of(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value[0], int | float | np.number | np.bool_):
        return "list", form_of(name, next((item for item in value if item is not None), None))
    array = as_array(name, value)
    if array.dtype.kind not in "biuf" or array.itemsize > 8 or array.dtype.isbuiltin == 2:
        raise BadValue(f"Column {name!r} is {array.dtype}, which must be a column of its own, not nested.")
    return ("array", array.dtype.name, array.shape[1:]) if array.ndim else ("number", array.dtype.name)


def checked(name: str, form: NestedType, value: Any) -> Any:
    """Checks `value` against `form`, and returns it in Python's own types, with text as UTF-8."""
    if value is None:
        return None
    match form:
        case ("struct", forms):
            if not (isinstance(value, Mapping) and value.keys() == forms.keys()):
                found = f"a dict of {list(value)}" if isinstance(value, Mapping) else type(value).__name__
                raise _differs(name, found, f"a dict of {list(forms)}")
            return {key: checked(f"{name}.{key}", its, value[key]) for key, its in forms.items()}
        case ("list", its):
            if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
                raise _differs(name, type(value).__name__, "a list")
            return [checked(name, its, item) for item in value]
        case ("number", dtype):
            if (array := as_array(name, value)).ndim:
                raise _differs(name, f"of shape {array.shape}", "one number")
        case ("array", dtype, rest):
            array = as_array(name, value)
            if array.shape != (0,) and (not array.ndim or array.shape[1:] != rest):
                raise _differs(name, f"of shape {array.shape}", str((-1, *rest)).replace("-1", "?"))
        case _:
            return as_bytes(name, value, text=form == (TEXT,))
    return convert(name, array, np.dtype(dtype)).tolist()


def as_json(name: str, value: Any) -> bytes:
    """Arrays become lists. `json` would also turn a key such as 1 into text, so that is refused first."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufO":
            return plain(value.tolist())
        if value is None or isinstance(value, str | int | float):
            return value
        raise BadValue(
            f"Column {name!r} is JSON, which cannot hold this {type(value).__name__}. "
            "Return text, numbers, bools, and lists of them or dicts whose keys are text."
        )

    return json.dumps(plain(value), ensure_ascii=False).encode(errors="backslashreplace")


def arrow_type(form: NestedType) -> pa.DataType:
    import pyarrow as pa

    match form:
        case ("struct", forms):
            return pa.struct({key: arrow_type(its) for key, its in forms.items()})
        case ("list", its):
            return pa.list_(arrow_type(its))
        case (kind,) if kind == JSON:
            return pa.json_()
        case ("number", dtype):
            return pa.from_numpy_dtype(np.dtype(dtype))
        case ("array", dtype, rest):
            kind = pa.from_numpy_dtype(np.dtype(dtype))
            for size in reversed(rest):
                kind = pa.list_(kind, size)
            return pa.list_(kind)
    return pa.string() if form == (TEXT,) else pa.large_binary()


def _differs(name: str, found: str, first: str) -> BadValue:
    return BadValue(
        f"Column {name!r} is {found}, but {first} in the first row. Return one form in every row."
    )
