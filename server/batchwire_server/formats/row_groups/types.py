"""Which Arrow type a stored column is served as, and which type holds the values of two shards."""

import json
import math
import pickletools
from collections.abc import Iterator

import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns.arrow_types import (
    Form,
    is_any_list,
    is_extension,
    is_tensor,
    numpy_form,
    scalar_form,
)
from batchwire._shared.columns.json_text import is_json

_UNITS = ("s", "ms", "us", "ns")
_RAY_TENSORS = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")
_PICKLED_SIZES = ("BININT", "BININT1", "BININT2")
_PICKLED_TUPLE = ("PROTO", "FRAME", "MARK", "TUPLE", "EMPTY_TUPLE", "BINPUT", "MEMOIZE", "STOP")


def is_permuted(kind: pa.DataType) -> bool:
    return is_tensor(kind) and bool(kind.permutation) and kind.permutation != sorted(kind.permutation)


def children(kind: pa.DataType) -> list[pa.Field]:
    if is_extension(kind):
        return children(kind.storage_type)
    if t.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(number) for number in range(kind.num_fields)]


def _levels(fields: list[pa.Field]) -> Iterator[list[pa.Field]]:
    """These fields, then all their children, and so on. It does not recurse, so any depth is safe."""
    while fields:
        yield fields
        fields = [child for field in fields for child in children(field.type)]


def depth(kind: pa.DataType) -> int:
    return sum(1 for _ in _levels(children(kind)))


def has_json(kind: pa.DataType) -> bool:
    return is_json(kind) or any(has_json(field.type) for field in children(kind))


def has_struct(kind: pa.DataType) -> bool:
    return t.is_struct(kind) or any(has_struct(field.type) for field in children(kind))


def all_names(schema: pa.Schema) -> list[str]:
    """The names of the fields at every depth. Raises `UnicodeDecodeError` for one that is not UTF-8."""
    return [field.name for level in _levels(list(schema)) for field in level]


def repeats_a_name(kind: pa.DataType) -> bool:
    fields = children(kind)
    return len({field.name for field in fields}) < len(fields) or any(repeats_a_name(f.type) for f in fields)


def served(kind: pa.DataType) -> pa.DataType:
    """The same values, with no dictionary, view or permuted tensor at any depth."""
    if t.is_dictionary(kind):
        return served(kind.value_type)
    if t.is_string_view(kind):
        return pa.string()
    if t.is_binary_view(kind):
        return pa.binary()
    if is_permuted(kind):
        return pa.fixed_shape_tensor(
            served(kind.value_type),
            [kind.shape[axis] for axis in kind.permutation],
            dim_names=kind.dim_names and [kind.dim_names[axis] for axis in kind.permutation],
        )
    if is_json(kind):
        return pa.json_(served(kind.storage_type))
    if is_extension(kind):
        storage = served(kind.storage_type)
        return kind if storage == kind.storage_type else storage
    fields = [pa.field(field.name, served(field.type), field.nullable) for field in children(kind)]
    return rebuilt(kind, fields) if fields else kind


def rebuilt(kind: pa.DataType, fields: list[pa.Field]) -> pa.DataType:
    """A nested type like `kind`, with these `children`."""
    if t.is_struct(kind):
        return pa.struct(fields)
    if t.is_map(kind):
        return pa.map_(fields[0], fields[1], kind.keys_sorted)
    if t.is_fixed_size_list(kind):
        return pa.list_(fields[0], kind.list_size)
    return (
        pa.large_list(fields[0])
        if t.is_large_list(kind) or t.is_large_list_view(kind)
        else pa.list_(fields[0])
    )


def dense_form(kind: pa.DataType) -> Form | None:
    """The form of a served type whose values can be cached and sent as plain bytes."""

    def scalar(kind: pa.DataType) -> Form | None:
        return None if t.is_date(kind) or t.is_time(kind) else scalar_form(kind)

    form = numpy_form(kind, scalar)
    return form if form and all(size > 0 for size in form[1]) else None


def declared(field: pa.Field) -> pa.DataType:
    """A field's served type, with the shape that Ray's tensors keep in their metadata."""
    kind = served(field.type)
    shape = _ray_shape(field) if _is_ray_tensor(field) and is_any_list(kind) else None
    if not (shape and len(shape) > 1 and min(shape) > 0 and math.prod(shape) < 2**31):
        return kind
    return pa.fixed_shape_tensor(kind.value_type, shape) if scalar_form(kind.value_type) else kind


def loses_shape(field: pa.Field) -> bool:
    """Whether it holds tensors whose shape is recorded in a way that cannot be read."""
    return _is_ray_tensor(field) and _ray_shape(field) is None


def _is_ray_tensor(field: pa.Field) -> bool:
    return (field.metadata or {}).get(b"ARROW:extension:name") in _RAY_TENSORS


def _ray_shape(field: pa.Field) -> list[int] | None:
    """A Ray tensor's shape. Some releases pickle it, and such a pickle's opcodes are listed, never run."""
    recorded = field.metadata.get(b"ARROW:extension:metadata", b"")
    try:
        if recorded.startswith(b"["):
            shape = json.loads(recorded)
        else:
            codes = [
                code for code in pickletools.genops(recorded) if not code[0].name.startswith(_PICKLED_TUPLE)
            ]
            shape = [value if code.name in _PICKLED_SIZES else None for code, value, _ in codes]
    except (ValueError, RecursionError):
        return None
    return shape if all(type(size) is int for size in shape) else None


def common(a: pa.DataType, b: pa.DataType, *, loosely: bool = False) -> pa.DataType | None:
    """A type that holds every value of two served types exactly, or None.

    `loosely` also joins the fields of structs, and numbers of any kinds. Each value is then checked as it is
    converted.
    """
    if a == b or _holds(a, b):
        return a
    if _holds(b, a):
        return b
    if is_tensor(a) and is_tensor(b) and (a.shape, a.dim_names) == (b.shape, b.dim_names):
        values = common(a.value_type, b.value_type, loosely=loosely)
        return None if values is None else pa.fixed_shape_tensor(values, a.shape, dim_names=a.dim_names)
    if loosely and all(t.is_integer(kind) or t.is_floating(kind) for kind in (a, b)):
        if t.is_floating(a) or t.is_floating(b):
            return pa.float64()
        return pa.uint64() if pa.uint64() in (a, b) else pa.int64()

    if loosely and t.is_struct(a) and t.is_struct(b):
        names = dict.fromkeys([*a.names, *b.names])
        outer, pairs = a, [(_field_or_null(a, name), _field_or_null(b, name)) for name in names]
    elif t.is_struct(a) and t.is_struct(b) and sorted(a.names) == sorted(b.names):
        outer, pairs = a, [(field, b.field(field.name)) for field in a]
    elif t.is_map(a) and t.is_map(b):
        outer, pairs = b if a.keys_sorted else a, list(zip(children(a), children(b), strict=True))
    elif is_any_list(a) and is_any_list(b):
        if t.is_fixed_size_list(a) and t.is_fixed_size_list(b) and a.list_size != b.list_size:
            return None
        outer = b if t.is_fixed_size_list(a) or t.is_large_list(b) else a
        pairs = [(a.value_field, b.value_field)]
    else:
        return None
    fields = []
    for left, right in pairs:
        if (kind := common(left.type, right.type, loosely=loosely)) is None:
            return None
        fields.append(pa.field(left.name, kind, left.nullable or right.nullable))
    return rebuilt(outer, fields)


def _field_or_null(struct: pa.StructType, name: str) -> pa.Field:
    return struct.field(name) if struct.get_field_index(name) >= 0 else pa.field(name, pa.null())


def _holds(wide: pa.DataType, narrow: pa.DataType) -> bool:
    if t.is_null(narrow):
        return True
    if t.is_integer(narrow) and t.is_integer(wide):
        return wide.bit_width > narrow.bit_width and (
            t.is_signed_integer(wide) or t.is_unsigned_integer(narrow)
        )
    if (t.is_integer(narrow) or t.is_floating(narrow)) and t.is_floating(wide):
        return wide.bit_width > narrow.bit_width
    if t.is_decimal(narrow) and t.is_decimal(wide):
        return wide.scale >= narrow.scale and wide.precision - wide.scale >= narrow.precision - narrow.scale
    # A finer unit has a shorter range, so the cast checks each value.
    if any(same(wide) and same(narrow) for same in (t.is_timestamp, t.is_duration, t.is_time)):
        same_zone = getattr(wide, "tz", None) == getattr(narrow, "tz", None)
        return same_zone and _UNITS.index(wide.unit) > _UNITS.index(narrow.unit)
    if is_json(wide) and is_json(narrow):
        return _holds(wide.storage_type, narrow.storage_type)
    if t.is_fixed_size_binary(narrow):
        return wide in (pa.binary(), pa.large_binary())
    return (wide, narrow) in ((pa.large_string(), pa.string()), (pa.large_binary(), pa.binary()))
