"""The row groups of a footer and the headers of pages, read from their Thrift compact encoding.

pyarrow has accessors for all this, but they abort the whole process on some damaged footers: the C++
exception is never caught. Its decoder has no such fault. Field numbers are those of parquet.thrift.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from batchwire_server.base.kernel.compiled import load

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_ROW_GROUPS, _CREATED_BY, _COLUMN_ORDERS = 4, 6, 7
_TYPE_ORDER = 1
DICTIONARY_ENCODINGS = {2, 8}

native = load("formats.parquet._thrift")


class ColumnChunk(NamedTuple):
    """One leaf column of one row group."""

    start: int
    stop: int
    data_start: int
    """After the dictionary, if the writer says where that ends."""
    values: int
    """Nulls and empty lists count."""
    uncompressed_bytes: int
    string_bytes: int
    """Of all its strings once decoded. 0 if the writer does not say."""
    encodings: tuple[int, ...]
    levels: tuple[int, ...]
    """How many values have each definition level. Empty if the writer does not say."""
    nulls: int | None
    low: bytes | None
    high: bytes | None
    ordered: bool
    """Whether `low` and `high` follow the type's own order. In old files they follow a signed one."""
    high_is_exact: bool
    codec: int
    page_index: tuple[int, int]
    """The offset and the size of its offset index. Zeros if it has none."""


class RowGroup(NamedTuple):
    rows: int
    chunks: list[ColumnChunk]


def row_groups(footer: bytes) -> list[RowGroup]:
    """Raises `ValueError` for anything amiss."""
    try:
        fields, _ = _struct(footer, 0, _row_group)
        groups: list[RowGroup] = fields[_ROW_GROUPS]
        orders = fields.get(_COLUMN_ORDERS, [])
        # fastparquet gives a categorical column the bounds of its categories, in their own order.
        by_category = fields.get(_CREATED_BY, b"").startswith(b"fastparquet")
        for chunks in (group.chunks for group in groups):
            for number, chunk in enumerate(chunks):
                known_order = number < len(orders) and _TYPE_ORDER in orders[number]
                categorical = by_category and not DICTIONARY_ENCODINGS.isdisjoint(chunk.encodings)
                if categorical or (chunk.ordered and not known_order):
                    chunks[number] = chunk._replace(low=None, high=None)
        return groups
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("its footer is damaged") from error


def page_header(data: Any, at: int) -> tuple[dict[int, Any], int]:
    """Its fields by number, and where it ends. `data` may be a memoryview."""
    return _value(data, at, _STRUCT)


def _row_group(fields: dict[int, Any]) -> RowGroup:
    return RowGroup(_count(fields[3]), list(map(_chunk, fields[1])))


def _chunk(fields: dict[int, Any]) -> ColumnChunk:
    if fields.get(1):
        raise ValueError("it only summarises other files. Give the folder that holds them")
    if 8 in fields:
        raise ValueError("it has encrypted columns. Decrypt it first")
    meta = fields[3]
    data_start, dictionary_start = _count(meta[9]), meta.get(11, 0)
    start = dictionary_start if 0 < dictionary_start < data_start else data_start
    statistics, sizes = meta.get(12, {}), meta.get(16, {})
    nulls, ordered = statistics.get(3), 5 in statistics
    return ColumnChunk(
        start,
        start + _count(meta[7]),
        data_start,
        _count(meta[5]),
        _count(meta[6]),
        _count(sizes.get(1, 0)),
        tuple(meta[2]),
        tuple(map(_count, sizes.get(3, ()))),
        nulls if type(nulls) is int and nulls >= 0 else None,
        statistics.get(6 if ordered else 2),
        statistics.get(5 if ordered else 1),
        ordered,
        statistics.get(7) is True,
        _count(meta[4]),
        (_count(fields.get(4, 0)), _count(fields.get(5, 0))),
    )


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("its footer is damaged: a size is negative, or no number")
    return value


def _struct(
    data: bytes, at: int, row_group: Callable[[dict[int, Any]], RowGroup] | None = None
) -> tuple[dict[int, Any], int]:
    """Its fields by number, and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while head := data[at]:
        kind = head & 15
        number, at = (number + (head >> 4), at + 1) if head > 15 else _value(data, at + 1, _I16)
        if kind <= _FALSE:
            fields[number] = kind == _TRUE
        elif kind == _LIST and number == _ROW_GROUPS:
            fields[number], at = _list(data, at, row_group)
        else:
            fields[number], at = _value(data, at, kind)
    return fields, at + 1


def _list(data: bytes, at: int, convert: Callable[[Any], Any] | None = None) -> tuple[list[Any], int]:
    """`convert` shrinks each item as it is read, which bounds the memory that a large footer takes."""
    size, kind = data[at] >> 4, data[at] & 15
    size, at = varint(data, at + 1) if size == 15 else (size, at + 1)
    items = []
    for _ in range(size):
        item, at = _value(data, at, kind)
        items.append(convert(item) if convert else item)
    return items, at


def _value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if kind == _STRUCT:
        return native.read_struct(data, at) if native else _struct(data, at)
    if _I16 <= kind <= _I64:
        value, at = (data[at], at + 1) if data[at] < 128 else varint(data, at)
        return value >> 1 ^ -(value & 1), at
    if kind == _BINARY:
        size, at = varint(data, at)
        return data[at : at + size], at + size
    if _TRUE <= kind <= _BYTE:
        return data[at], at + 1
    if kind == _DOUBLE:
        return struct.unpack("<d", bytes(data[at + n] for n in range(8)))[0], at + 8
    if kind in (_LIST, _SET):
        return _list(data, at)
    raise ValueError("its footer is damaged")


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while shift < 70:
        byte = data[at]
        at += 1
        if byte < 128:
            return value | byte << shift, at
        value |= (byte & 127) << shift
        shift += 7
    raise ValueError("its footer is damaged")
