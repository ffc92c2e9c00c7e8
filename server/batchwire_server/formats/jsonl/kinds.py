"""The Arrow type that holds some of `json.loads`'s values, and those values as that type."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
from pyarrow import types as t

from batchwire_server.base import limits
from batchwire_server.formats.row_groups import types

_NAMES = {
    bool: "true or false",
    int: "numbers",
    float: "numbers",
    str: "text",
    list: "lists",
    dict: "objects",
}


class NoType(Exception):
    """Its text continues a sentence whose subject is the column."""


def type_of(values: Sequence[Any], depth: int = 0) -> pa.DataType:
    classes = set(map(type, values)) - {type(None)}
    if len(names := sorted({_NAMES[kind] for kind in classes})) > 1:
        raise NoType(f"has both {names[0]} and {names[1]} in one place, and no type holds both")
    if not classes or classes <= {bool, str}:
        return pa.null() if not classes else pa.bool_() if bool in classes else pa.string()
    if float in classes:
        return pa.float64()
    present = [value for value in values if value is not None]
    if int in classes:
        least, most = min(present), max(present)
        if least >= -(2**63) and most < 2**63:
            return pa.int64()
        if least >= 0 and most < 2**64:
            return pa.uint64()
        raise NoType(f"has integers from {_short(least)} to {_short(most)}, which do not fit in 64 bits")
    if depth >= limits.NESTING_DEPTH:
        raise NoType(f"is nested more than {limits.NESTING_DEPTH} levels deep")
    if list in classes:
        return pa.list_(type_of(list(chain.from_iterable(present)), depth + 1))
    fields = by_key(present)
    if len(fields) > limits.JSON_FIELDS:
        raise _too_wide()
    return pa.struct([(_checked(key), type_of(own, depth + 1)) for key, own in fields.items()])


def by_key(objects: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """The values under each key, which come in the order of their first use."""
    found: dict[str, list[Any]] = {}
    for each in objects:
        for key, value in each.items():
            found.setdefault(key, []).append(value)
    return found


def widened(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if (kind := types.common(a, b, loosely=True)) is None:
        raise NoType(f"is {a} in some lines and {b} in others, and no type holds both")
    if kind.num_fields and _field_count(kind) > limits.JSON_FIELDS:
        raise _too_wide()
    return kind


def exactly(value: Any, kind: pa.DataType) -> Any:
    """The value with its integers as floats where the type has floats. Raises `ValueError` if that rounds."""
    if type(value) is int and t.is_floating(kind):
        if float(value) != value:
            raise ValueError(f"the integer {_short(value)} lies among floats, which cannot hold it exactly")
        return float(value)
    if type(value) is list and t.is_list(kind):
        return [exactly(item, kind.value_type) for item in value]
    if type(value) is dict and t.is_struct(kind):
        return {field.name: exactly(value.get(field.name), field.type) for field in kind}
    return value


def _checked(key: str) -> str:
    try:
        return key.encode().decode()
    except UnicodeError:
        raise NoType(f"has the key {key!r}, which is not Unicode") from None


def _field_count(kind: pa.DataType) -> int:
    return sum(1 + _field_count(field.type) for field in types.children(kind))


def _too_wide() -> NoType:
    return NoType(f"has over {limits.JSON_FIELDS:,} different keys in it. Store such an object as text")


def _short(number: int) -> str:
    return str(number) if abs(number) < 10**30 else f"about 2^{number.bit_length()}"
