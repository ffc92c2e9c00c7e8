"""What an Arrow type is, and which numpy dtype and shape its values have."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyarrow import types as t

Form = tuple[np.dtype, tuple[int, ...]]
"""The dtype and shape of one row. -1 marks an axis whose size varies."""

_NUMBERS: dict[int, Form] = {
    pa.from_numpy_dtype(dtype).id: (dtype, ())
    for dtype in map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
}


def is_tensor(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType)


def is_extension(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType)


def is_list(kind: pa.DataType) -> bool:
    """Of varying length."""
    return t.is_list(kind) or t.is_large_list(kind)


def is_any_list(kind: pa.DataType) -> bool:
    return is_list(kind) or t.is_fixed_size_list(kind)


def is_list_view(kind: pa.DataType) -> bool:
    return t.is_list_view(kind) or t.is_large_list_view(kind)


def is_text(kind: pa.DataType) -> bool:
    return t.is_string(kind) or t.is_large_string(kind) or t.is_string_view(kind)


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or t.is_fixed_size_binary(kind)


def tensor_axes(kind: pa.FixedShapeTensorType) -> list[int]:
    """The stored axes, in the order in which the user sees them."""
    return list(kind.permutation or range(len(kind.shape)))


def scalar_form(kind: pa.DataType) -> Form | None:
    """For bools, numbers and times."""
    if form := _NUMBERS.get(kind.id):
        return form
    if t.is_date(kind):
        return np.dtype("M8[D]" if t.is_date32(kind) else "M8[ms]"), ()
    if t.is_timestamp(kind) or t.is_duration(kind) or t.is_time(kind):
        return np.dtype(f"{'M' if t.is_timestamp(kind) else 'm'}8[{kind.unit}]"), ()
    return None


def numpy_form(kind: pa.DataType, scalar: Callable[[pa.DataType], Form | None] = scalar_form) -> Form | None:
    """None if its rows can only be Python objects. `scalar` says which values the lists may hold."""
    axes: tuple[int, ...]
    if t.is_dictionary(kind):
        axes = ()
    elif is_tensor(kind):
        axes = tuple(kind.shape[axis] for axis in tensor_axes(kind))
    elif is_any_list(kind):
        axes = (-1 if is_list(kind) else kind.list_size,)
    else:
        return scalar(kind)
    inner = numpy_form(kind.value_type, scalar)
    return inner and (inner[0], axes + inner[1])


def fixed_form(kind: pa.DataType) -> Form | None:
    """None unless all its rows fit one numpy array."""
    form = numpy_form(kind)
    return form if form and -1 not in form[1] else None
