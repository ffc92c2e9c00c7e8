"""Columns of Arrow's JSON type, whose cells are text that stands for a value of any shape.

They are cached, sent and given as Arrow in that form, and parsed only on the way to Python.
"""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns.arrow_types import is_list

JSON = pa.json_()
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class NotJson(ValueError):
    """Its text continues a sentence whose subject is the column."""


def is_json(kind: pa.DataType | None) -> bool:
    return isinstance(kind, pa.JsonType)


def json_holds(kind: pa.DataType) -> bool:
    """Whether every value of this type comes back the same from JSON."""
    if t.is_struct(kind) or is_list(kind):
        return all(json_holds(kind.field(number).type) for number in range(kind.num_fields))
    scalars = pa.null(), pa.bool_(), pa.int64(), pa.uint64(), pa.float64(), pa.string(), pa.large_string()
    return is_json(kind) or kind in scalars


def dumped(value: Any) -> bytes | None:
    """One cell's text. Half of a surrogate pair, which UTF-8 cannot hold, is spelt as JSON's escape."""
    return None if value is None else _encode(value).encode(errors="backslashreplace")


def json_array(values: Iterable[Any]) -> pa.Array:
    return pa.ExtensionArray.from_storage(JSON, pa.array(list(map(dumped, values)), pa.string()))


def parsed(array: pa.Array) -> list[Any]:
    """Each cell's value. Raises `NotJson`."""
    try:
        return [None if text is None else json.loads(text) for text in array.storage.to_pylist()]
    except (ValueError, RecursionError):
        raise NotJson("has the type arrow.json, but holds text that is not JSON") from None
