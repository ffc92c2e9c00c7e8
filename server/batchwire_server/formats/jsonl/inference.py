"""Infers an Arrow type for the values that `json.loads` gives, and converts values to that type.

The type has a field for every key that any object has, floats wherever any number is one, and Arrow's JSON
type wherever nothing else fits. So filters can use it, but it may change a value: see `lossless`.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns.json_text import JSON, dumped, is_json
from batchwire_server.base import limits
from batchwire_server.formats.row_groups import types

EXACT = 2.0**53
"""Below this, a float holds every integer."""
_SCALARS = {bool: pa.bool_(), str: pa.string(), float: pa.float64()}


def type_of(values: Sequence[Any], depth: int = 0) -> pa.DataType:
    if not (classes := set(map(type, values)) - {type(None)}):
        return pa.null()
    if classes == {int, float}:
        return pa.float64()
    if len(classes) > 1:
        return JSON
    if (only := classes.pop()) in _SCALARS:
        return _SCALARS[only]
    present = [value for value in values if value is not None]
    if only is int:
        least, most = min(present), max(present)
        if least >= -(2**63) and most < 2**63:
            return pa.int64()
        return pa.uint64() if least >= 0 and most < 2**64 else JSON
    if depth >= limits.NESTING_DEPTH:
        return JSON
    if only is list:
        return pa.list_(type_of(list(chain.from_iterable(present)), depth + 1))
    fields = by_key(present)
    if len(fields) > limits.JSON_FIELDS or not all(map(is_unicode, fields)):
        return JSON
    return pa.struct([(key, type_of(own, depth + 1)) for key, own in fields.items()])


def by_key(objects: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """The values under each key, which come in the order of their first use."""
    found: dict[str, list[Any]] = {}
    for each in objects:
        for key, value in each.items():
            found.setdefault(key, []).append(value)
    return found


def widened(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    """The type that has room for the values of both."""
    kind = _joined(a, b)
    return JSON if kind != a and field_count(kind) > limits.JSON_FIELDS else kind


def _joined(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if a == b:
        return a
    if t.is_list(a) and t.is_list(b):
        return pa.list_(_joined(a.value_type, b.value_type))
    if t.is_struct(a) and t.is_struct(b):
        fields = {field.name: field.type for field in a}
        fields |= {field.name: _joined(fields.get(field.name, pa.null()), field.type) for field in b}
        return pa.struct(fields.items())
    common = types.common(a, b, loosely=True)
    return JSON if common is None else common


def to_storage(value: Any, kind: pa.DataType) -> Any:
    """The value as `pa.array` takes it for this type's storage. Raises `ValueError` if that would round."""
    if is_json(kind):
        return dumped(value)
    if type(value) is int and t.is_floating(kind):
        if float(value) != value:
            raise ValueError("an integer lies among floats, which cannot hold it exactly")
        return float(value)
    if type(value) is list and t.is_list(kind):
        return [to_storage(item, kind.value_type) for item in value]
    if type(value) is dict and t.is_struct(kind):
        return {field.name: to_storage(value.get(field.name), field.type) for field in kind}
    return value


def is_unicode(key: str) -> bool:
    """Whether a key is valid Unicode. JSON's escapes can spell half of a surrogate pair, which is not."""
    return key.isascii() or key.encode(errors="replace").decode() == key


def field_count(kind: pa.DataType) -> int:
    """The number of a type's fields, at every depth."""
    return sum(1 + field_count(field.type) for field in types.children(kind))
