"""Rows of Arrow columns with each row's cells side by side, so that a shuffled read touches one place a row.

It needs the compiled module. Without that, callers keep their columns in Arrow.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns.arrow_types import is_extension
from batchwire_server.base import limits
from batchwire_server.base.allocator import to_fill
from batchwire_server.base.kernel.compiled import load

native = load("base.kernel._varying")

PLACE = np.dtype([("start", np.uint32), ("length", np.uint32)])
"""Where a row lies among the bytes that it was packed with."""

# The kinds of node and the fields of one, as in varying.c.
_NOTHING, _RAW, _FIXED, _BITS, _LIST, _FIXED_LIST, _STRUCT = range(7)
_KIND, _WIDTH, _SPAN, _VALIDITY, _DATA, _OFFSET, _LENGTH, _FILLED, _NULLS = range(9)
_UNBOUNDED = 1 << 62


class RowCodec:
    """Packs and unpacks the rows of one schema. It never changes, so any thread may call it."""

    def __init__(self, schema: pa.Schema) -> None:
        """Raises `NotImplementedError` for a type that it cannot pack."""
        self._schema, self._types = schema, schema.types
        forms = [form for kind in self._types for form in _forms(kind)]
        self._nodes = np.zeros((len(forms), _NULLS + 1), np.int64)
        self._nodes[:, :_VALIDITY] = forms

    def pack(self, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """The rows' bytes, and each one's `PLACE` among them."""
        assert native
        if batch.schema.types != self._types:
            raise TypeError(f"Rows of {self._schema} came as {batch.schema}.")
        batch.validate()  # that the buffers are long enough. The loop checks the offsets in them.
        nodes, places = self._nodes.copy(), np.empty(len(batch), PLACE)
        nodes[:, _VALIDITY:_FILLED] = [source for array in batch.columns for source in _sources(array)]
        size = native.pack(nodes, places, bytearray())
        limits.enforce(size, 2**32 - 1, "Bytes in rows that are decoded together", "Store smaller rows.")
        packed = to_fill(max(size, 0))
        if size < 0 or native.pack(nodes, places, packed) != size:
            raise ValueError("A list's offsets lie outside its values.")
        return packed, places

    def unpack(self, addresses: np.ndarray, lengths: np.ndarray) -> list[pa.Array]:
        """The columns of the rows that lie at these addresses, which the caller keeps alive meanwhile."""
        nodes = self._nodes.copy()
        nodes[:, _LENGTH] = _UNBOUNDED
        _run(nodes, addresses, lengths)  # with no buffers, it counts
        nodes[:, _LENGTH], nodes[:, _FILLED] = nodes[:, _FILLED], 0
        narrow = np.flatnonzero((nodes[:, _KIND] == _LIST) & (nodes[:, _WIDTH] == 4))
        longest = int(nodes[narrow + 1, _LENGTH].max(initial=0))
        limits.enforce(longest, 2**31 - 1, "Bytes or elements in one column of a step", "Lower batch_size.")
        targets = [_target(node) for node in nodes.tolist()]
        nodes[:, _VALIDITY:_OFFSET] = [[_address(buffer) for buffer in buffers] for _, _, buffers in targets]
        _run(nodes, addresses, lengths)
        if (nodes[:, _FILLED] != nodes[:, _LENGTH]).any():
            raise ValueError("Packed rows changed while they were read.")
        remaining = iter(targets)
        return [_array(kind, remaining) for kind in self._types]


def codec_for(schema: pa.Schema) -> RowCodec | None:
    """None without the compiled module, or if a column is a union, a dictionary or a view."""
    try:
        return RowCodec(schema) if native and len(schema) else None
    except NotImplementedError:
        return None


def _is_bytes(kind: pa.DataType) -> bool:
    return t.is_string(kind) or t.is_binary(kind) or t.is_large_string(kind) or t.is_large_binary(kind)


def _forms(kind: pa.DataType) -> list[tuple[int, int, int]]:
    """The kind, width and span of a type's node, and then of its descendants'."""
    if is_extension(kind):
        return _forms(kind.storage_type)
    below = [form for number in range(kind.num_fields) for form in _forms(kind.field(number).type)]
    if _is_bytes(kind):
        form, below = (_LIST, 4 if t.is_string(kind) or t.is_binary(kind) else 8), [(_RAW, 1, 1)]
    elif t.is_list(kind) or t.is_map(kind) or t.is_large_list(kind):
        form = _LIST, 8 if t.is_large_list(kind) else 4
    elif t.is_fixed_size_list(kind):
        form = _FIXED_LIST, kind.list_size
    elif t.is_struct(kind):
        form = _STRUCT, 0
    elif t.is_null(kind) or t.is_boolean(kind):
        form = _NOTHING if t.is_null(kind) else _BITS, 0
    elif t.is_primitive(kind) or t.is_decimal(kind) or t.is_fixed_size_binary(kind):
        form = _FIXED, kind.byte_width
    else:
        raise NotImplementedError(str(kind))
    return [(*form, 1 + len(below)), *below]


def _address(buffer: pa.Buffer | None) -> int:
    return 0 if buffer is None else buffer.address


def _sources(array: pa.Array) -> Iterator[tuple[int, int, int, int]]:
    """The validity, data, offset and length of an array's node, and then of its descendants'."""
    while is_extension(array.type):
        array = array.storage
    kind, buffers = array.type, array.buffers()
    data = buffers[1] if kind.num_buffers > 1 else None
    yield _address(buffers[0]) if array.null_count else 0, _address(data), array.offset, len(array)
    if _is_bytes(kind):
        yield 0, _address(buffers[2]), 0, 0 if buffers[2] is None else buffers[2].size
    elif t.is_struct(kind):
        for number in range(kind.num_fields):
            yield from _sources(array.field(number))
    elif kind.num_fields:
        yield from _sources(array.values)


_Target = tuple[int, int, list[pa.Buffer | None]]
"""A node's length, its count of nulls, and its buffers for validity and data."""


def _target(node: list[int]) -> _Target:
    kind, width, length, nulls = node[_KIND], node[_WIDTH], node[_LENGTH], node[_NULLS]
    validity, data = pa.py_buffer(np.full((length + 7) // 8, 255, np.uint8)) if nulls else None, None
    if kind == _BITS:
        data = np.zeros((length + 7) // 8, np.uint8)
    elif kind == _LIST:
        data = np.empty(length + 1, f"i{width}")
        data[0] = 0
    elif kind in (_RAW, _FIXED):
        data = to_fill(length * width)
    return length, nulls, [validity, None if data is None else pa.py_buffer(data)]


def _run(nodes: np.ndarray, addresses: np.ndarray, lengths: np.ndarray) -> None:
    assert native
    if not native.unpack(nodes, *(np.ascontiguousarray(each, np.int64) for each in (addresses, lengths))):
        raise ValueError("A packed row is damaged.")


def _array(kind: pa.DataType, targets: Iterator[_Target]) -> pa.Array:
    if is_extension(kind):
        return pa.ExtensionArray.from_storage(kind, _array(kind.storage_type, targets))
    length, nulls, buffers = next(targets)
    if t.is_null(kind):
        return pa.nulls(length)
    if _is_bytes(kind):
        return pa.Array.from_buffers(kind, length, [*buffers, next(targets)[2][1]], nulls)
    children = [_array(kind.field(number).type, targets) for number in range(kind.num_fields)]
    return pa.Array.from_buffers(kind, length, buffers[: kind.num_buffers], nulls, children=children)
