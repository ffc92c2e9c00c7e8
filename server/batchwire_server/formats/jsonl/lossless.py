"""Whether a column's type gives back just what `json.loads` gave. If not, the column is served as JSON.

A struct would add a key that an object lacks, and a float field would turn 1 into 1.0. Inside an object,
a list of numbers would also turn a null into NaN, or round a large integer. Only a column's own value, and
the items of a list of numbers, may change from integers to floats.

The question is asked of Python's values, of the arrays that pyarrow parses, and of types that are widened.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns.from_arrow import list_elements, to_tensor
from batchwire._shared.columns.json_text import is_json
from batchwire_server.formats.jsonl.inference import EXACT

_BEFORE_OTHER_QUOTES, _LEADING, _ONLY_IN_FLOATS = (
    np.isin(np.arange(256), list(some)) for some in (b"\\ \t\r:,[{", b" -0123456789", b".eENI")
)


def holds_values(kind: pa.DataType, values: Sequence[Any], *, in_object: bool = False) -> bool:
    """Whether `kind`, which was inferred from these Python values, gives them back unchanged."""
    if not (t.is_list(kind) or t.is_struct(kind)):
        return not is_json(kind)
    present = [value for value in values if value is not None]
    if t.is_list(kind):
        items = list(chain.from_iterable(present))
        if in_object and _may_be_numbers(kind.value_type):
            rounds = t.is_floating(kind.value_type)
            return not any(
                item is None or (rounds and type(item) is int and abs(item) > EXACT) for item in items
            )
        return holds_values(kind.value_type, items, in_object=in_object)
    if set(map(len, present)) - {kind.num_fields}:
        return False
    for field in kind:
        own = [each[field.name] for each in present]
        if t.is_floating(field.type) and int in map(type, own):
            return False
        if not holds_values(field.type, own, in_object=True):
            return False
    return True


def holds_type(kind: pa.DataType, narrow: pa.DataType, *, in_object: bool = False) -> bool:
    """Whether `kind`, which was widened from `narrow`, gives back the values of `narrow` unchanged."""
    if kind == narrow or t.is_null(narrow):
        return True
    if t.is_list(kind):
        numbers = t.is_floating(kind.value_type) and t.is_integer(narrow.value_type)
        return numbers or holds_type(kind.value_type, narrow.value_type, in_object=in_object)
    if t.is_struct(kind):
        return kind.num_fields == narrow.num_fields and all(
            holds_type(kind.field(field.name).type, field.type, in_object=True) for field in narrow
        )
    return not (in_object or is_json(kind))


def holds_parsed(batch: pa.RecordBatch, text: bytes, irregular: Collection[str]) -> bool:
    """Whether pyarrow surely changed no value outside `irregular`. `batch` has all the keys of `text`.

    pyarrow's arrays do not tell a missing key from a null, or 1 from 1.0. Where they have either, the keys
    and the floats in the text are counted, which costs far less than `json.loads`.
    """
    counts = _Counts()
    for name in set(batch.schema.names).difference(irregular):
        counts.add(batch[name])
    if counts.lossy_list or not counts.ambiguous:
        return not counts.lossy_list
    whole = _Counts()
    whole.add(batch.to_struct_array())
    return (whole.keys, whole.floats) == _count_in_text(text)


@dataclass
class _Counts:
    """How many keys and floats the text must have, if the structs parsed from it have lost nothing."""

    keys: int = 0
    floats: int = 0
    """The keys that have a float."""
    ambiguous: bool = False
    lossy_list: bool = False

    def add(self, array: pa.Array, *, in_object: bool = False) -> None:
        if t.is_list(array.type):
            items = list_elements(array)[0]
            if in_object and _may_be_numbers(items.type):
                self.lossy_list |= bool(items.null_count or (np.abs(_floats(items)) >= EXACT).any())
            self.add(items, in_object=in_object)
        elif t.is_struct(array.type):
            for field in array.flatten():
                floats = _floats(field)
                self.keys += len(array) - array.null_count
                self.floats += len(floats)
                self.ambiguous |= field.null_count > array.null_count or (floats == np.floor(floats)).any()
                self.add(field, in_object=True)


def _count_in_text(text: bytes) -> tuple[int, int]:
    """The keys in some valid lines, and those that have a float. Odd spacing makes it miss some.

    It never counts too many: a quote that is not escaped, and cannot open a string, must close one.
    """
    raw = np.frombuffer(text, np.uint8)
    colons = np.flatnonzero(raw == ord(":"))
    places = colons[(raw[colons - 1] == ord('"')) & ~_BEFORE_OTHER_QUOTES[raw[colons - 2]]]
    keys, floats = len(places), 0
    while len(places):
        found = raw[places := places + 1]
        floats += int(np.count_nonzero(_ONLY_IN_FLOATS[found]))
        places = places[_LEADING[found]]
    return keys, floats


def _floats(array: pa.Array) -> np.ndarray:
    """The array's values that are not null, if they are floats. Otherwise it is empty."""
    if not t.is_floating(array.type):
        return np.empty(0)
    values, nulls = to_tensor(array)
    return values if nulls is None else values[~nulls]


def _may_be_numbers(kind: pa.DataType) -> bool:
    return t.is_null(kind) or t.is_integer(kind) or t.is_floating(kind)
