"""Converts what a user's code returns to the values of columns. No conversion may change a value."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwire._shared.columns import dtype_named

BINARY = (bytes, bytearray, memoryview)
_NUMBERS = (int, float, complex, np.generic)


class BadValue(Exception):
    """A row cannot be stored as it is. The message says why."""


def unknown_type(name: str, value: Any) -> BadValue:
    return BadValue(
        f"Column {name!r} is {value!r} in the first row, which does not show its type. "
        "Return an empty string, or an empty array with a dtype."
    )


def as_bytes(name: str, value: Any, *, text: bool) -> bytes:
    if not isinstance(value, str if text else BINARY):
        raise BadValue(
            f"Column {name!r} is of type {type(value).__name__}, but {'str' if text else 'bytes'} in the "
            "first row. Return the same type in every row."
        )
    try:
        return str.encode(value) if text else bytes(value)  # type: ignore[arg-type]
    except UnicodeError as error:
        raise BadValue(f"Column {name!r} is not valid Unicode ({error}). Return it as bytes.") from None


def as_array(name: str, value: Any) -> np.ndarray:
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, _NUMBERS):
        array = np.asarray(value)
    elif isinstance(value, list | tuple):
        array = _from_list(name, value)
    elif isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        array = _from_tensor(value)
    elif isinstance(value, (str, *BINARY)):
        raise BadValue(f"Column {name!r} has a value of type {type(value).__name__} where numbers belong.")
    elif value is None:
        raise BadValue(f"Column {name!r} has None where numbers belong. Return NaN, or a value such as -1.")
    elif "numpy.ma" in sys.modules and np.ma.is_masked(value):
        raise BadValue(f"Column {name!r} has masked values. Fill them, or return the mask as a column.")
    else:
        array = np.asarray(value)
    if array.dtype.hasobject:
        raise BadValue(
            f"Column {name!r} has a value of type {type(value).__name__} that cannot be stored. A value is "
            "an array, a tensor, an image, a number of up to 64 bits, a string, bytes, or a list or dict of "
            "them, and has the same type in every row."
        )
    return array


def _from_list(name: str, items: Sequence[Any]) -> np.ndarray:
    if not set(map(type, items)) <= {int, float, bool}:
        items = [as_array(name, item) for item in items]
    try:
        array = np.asarray(items)
    except (ValueError, TypeError):
        array = None
    if array is None or array.dtype.kind in "SU":
        raise BadValue(
            f"Column {name!r} is a list whose items are not numbers, or arrays of one shape. "
            "Return them as separate columns, in a tuple or a dict."
        )
    if array.dtype.kind in "fc" and array.dtype.itemsize >= 8 and (abs(array) >= 2**53).any():
        for item in items:  # numpy rounds big integers to put them beside floats
            convert(name, np.asarray(item), array.dtype)
    return array


def _from_tensor(tensor: Any) -> np.ndarray:
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat", "float8_")):
        return tensor.numpy(force=True)
    torch = sys.modules["torch"]
    bits = tensor.detach().resolve_neg().view(torch.int16 if name == "bfloat16" else torch.uint8)
    return bits.numpy(force=True).view(dtype_named(name))


def _is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__.startswith("ml_dtypes")


def convert(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype == dtype:
        return array
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if array.dtype.newbyteorder("=") == dtype:
        return array.astype(dtype)
    if (_is_number(array.dtype) and _is_number(dtype)) or (array.dtype.kind == dtype.kind != "V"):
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            result = array.astype(dtype)
            # Neither test is enough alone: -1 survives a trip through uint8, and comparing may round.
            same = (result == array) & (result.astype(array.dtype) == array)
            if (same | ((result != result) & (array != array))).all():
                return result
    found = f"the {array.dtype} value {array}" if array.ndim == 0 else f"{array.dtype} values"
    raise BadValue(
        f"Column {name!r} has {found}, which {dtype}, its type in the first row, cannot hold exactly. "
        "Return the same type in every row."
    )
