"""From the arrays that pyarrow decodes to the values that are served."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns.arrow_types import is_bytes, is_extension, is_text
from batchwire._shared.columns.from_arrow import list_elements
from batchwire_server.base import limits
from batchwire_server.formats.row_groups.types import children, has_struct, is_permuted

Arrays = dict[str, pa.Array]
"""Some rows of a group, by column, in the types that the file stores."""


def conform(array: pa.Array, target: pa.DataType, renamed: pa.DataType | None = None) -> pa.Array:
    """The same values as `target`, which is the array's served type or a `common` one.

    Structs' fields are matched by name. `renamed` is the array's type with the names to match them by.
    """
    kind = array.type
    if kind == target and renamed is None:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if t.is_dictionary(kind):
        return conform(array.dictionary, target).take(array.indices)
    if is_extension(kind):
        return conform(_unpermuted(array) if is_permuted(kind) else array.storage, target)
    if is_extension(target):
        return pa.ExtensionArray.from_storage(target, conform(array, target.storage_type))

    def conform_child(child: pa.Array, number: int, wanted: pa.DataType) -> pa.Array:
        inner = None if renamed is None else children(renamed)[number].type
        return conform(child, wanted, inner if inner is not None and has_struct(inner) else None)

    if t.is_struct(kind):
        numbers = [(kind if renamed is None else renamed).get_field_index(field.name) for field in target]
        fields = [
            conform_child(array.field(n), n, field.type) if n >= 0 else pa.nulls(len(array), field.type)
            for n, field in zip(numbers, target, strict=True)
        ]
        return _nested(array, target, fields)
    if not kind.num_fields or (t.is_fixed_size_list(target) and not t.is_fixed_size_list(kind)):
        return array.cast(target)  # which checks each value, or each list's length
    values, offsets = list_elements(array)
    if t.is_map(kind):  # writers name the key and the value as they like
        entries = target.field(0).type
        pair = [conform_child(values.field(n), n, entries.field(n).type) for n in (0, 1)]
        values = _nested(values, entries, pair)
    else:
        values = conform_child(values, 0, target.value_type)
    if t.is_fixed_size_list(target):
        return _nested(array, target, [values])
    offsets = pa.array(offsets, pa.int64() if t.is_large_list(target) else pa.int32())
    return _nested(array, target, [values], offsets.buffers()[1])


def _nested(like: pa.Array, kind: pa.DataType, children: list[pa.Array], *buffers: pa.Buffer) -> pa.Array:
    """An array with the length and the nulls of `like`."""
    validity = like.is_valid().buffers()[1] if like.null_count else None
    return pa.Array.from_buffers(kind, len(like), [validity, *buffers], like.null_count, children=children)


def _unpermuted(tensors: pa.Array) -> pa.Array:
    """The storage of the logical view. pyarrow's own `to_numpy_ndarray` gets its values wrong."""
    kind, storage = tensors.type, tensors.storage
    size = math.prod(kind.shape)
    within = np.arange(size).reshape(kind.shape).transpose(kind.permutation).reshape(-1)
    places = np.add.outer(np.arange(len(storage)) * size, within).reshape(-1)
    return _nested(storage, storage.type, [list_elements(storage)[0].take(places)])


def leaves(array: pa.Array) -> Iterator[pa.Array]:
    if is_extension(array.type):
        yield from leaves(array.storage)
    elif t.is_struct(array.type):
        for child in array.flatten():
            yield from leaves(child)
    elif array.type.num_fields:
        yield from leaves(list_elements(array)[0])
    else:
        yield array


def expanded_bytes(array: pa.Array) -> int:
    """About the array's size once its dictionaries are replaced by their values."""
    total = 0
    for leaf in leaves(array):
        if t.is_dictionary(leaf.type) and (is_text(leaf.type.value_type) or is_bytes(leaf.type.value_type)):
            import pyarrow.compute as pc  # slow to import, and numbers never need it

            lengths = pc.binary_length(leaf.dictionary.cast(pa.large_binary())).take(leaf.indices)
            total += 4 * len(leaf) + (pc.sum(lengths).as_py() or 0)
        elif t.is_string_view(leaf.type) or t.is_binary_view(leaf.type):
            total += _viewed_bytes(leaf)
        else:
            total += leaf.nbytes
    return total


def _viewed_bytes(views: pa.Array) -> int:
    """The size of string views once expanded. Each view takes four words, and starts with its length."""
    if not len(views):
        return 0
    lengths = np.frombuffer(views.buffers()[1], np.int32, 4 * len(views), 16 * views.offset)[::4]
    return 8 * len(views) + int(np.maximum(lengths, 0).sum(dtype=np.int64))


def check_text(array: pa.Array) -> None:
    """Raise unless the strings are UTF-8, which pyarrow does not check when it decodes them."""
    for leaf in leaves(array) if _may_hold_text(array.type) else ():
        if t.is_string(leaf.type) or t.is_large_string(leaf.type):
            leaf.validate(full=True)


def _may_hold_text(kind: pa.DataType) -> bool:
    below = (_may_hold_text(kind.field(number).type) for number in range(kind.num_fields))
    return any(below) if kind.num_fields else not t.is_primitive(kind)


def check_int96(in_ns: pa.Array, in_ms: pa.Array) -> None:
    """Raise if an INT96 timestamp has overflowed. That is silent in nanoseconds, but not possible in ms."""
    for fine, coarse in zip(leaves(in_ns), leaves(in_ms), strict=True):
        if t.is_timestamp(fine.type) and fine.type != coarse.type:
            ns, ms = (leaf.view(pa.int64()).fill_null(0).to_numpy() for leaf in (fine, coarse))
            if (ns // 1_000_000 != ms).any():
                raise ValueError(
                    "it holds an INT96 timestamp outside the years 1677 to 2262, which nanoseconds cannot "
                    "represent. Rewrite it (in Spark, with spark.sql.parquet.outputTimestampType="
                    "TIMESTAMP_MICROS), or leave it out of `columns`"
                )


def cut(part: Arrays, part_bytes: int, path: str) -> Iterator[Arrays]:
    """Halve some rows until each piece fits. The pieces are copies, so keeping one does not keep all."""
    rows, size = len(next(iter(part.values()))), sum(map(expanded_bytes, part.values()))
    if rows == 1 or size <= part_bytes:
        limits.enforce(
            size // max(rows, 1), limits.ROW_BYTES, f"Bytes in a row of {path!r}", "Store smaller rows."
        )
        yield {name: pa.concat_arrays([array]) for name, array in part.items()}
        return
    for half in slice(0, rows // 2), slice(rows // 2, rows):
        yield from cut({name: array[half] for name, array in part.items()}, part_bytes, path)
