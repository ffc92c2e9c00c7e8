"""Stored numpy dtypes, and the native ones that they are delivered as."""

import functools
import math
import re
from typing import Any

import numpy as np

from batchwire_server.base import limits

MAX_AXES = 32
# numpy's own parser takes far more, and a unit such as M8[0s] makes it divide by zero.
_TIME_UNIT = r"\[(?:[1-9][0-9]{0,8})?(?:[YMWDhms]|[munpfa]s)\]"
_SCALAR = re.compile(rf"[<>|=]?(?:[?bBhHiIlLqQefdFD]|[biufcSUVO][0-9]{{0,10}}|[Mm]8(?:{_TIME_UNIT})?)")
_NAMED = re.compile(r"bool|(?:u?int|float|complex)[0-9]{1,3}")
_LAST_CODE_POINT = 0x10FFFF


class Pickled(ValueError):
    """The dtype holds Python objects, so the data is a pickle."""


def sizes(value: Any) -> tuple[int, ...]:
    """An untrusted list of counts, as a tuple. Raises `ValueError` if it is anything else."""
    if not isinstance(value, list) or not all(type(size) is int and 0 <= size < 1 << 63 for size in value):
        raise ValueError(f"{value!r:.60} is not a list of sizes")
    return tuple(value)


def dtype_from_descr(descr: Any, depth: int = 0) -> np.dtype:
    """numpy's `descr_to_dtype` for untrusted input, with lists for tuples. Titles are dropped."""
    limits.enforce(depth, limits.NESTING_DEPTH, "Levels of nesting", "Flatten the dtype.")
    if isinstance(descr, str):
        return _scalar(descr)
    if not isinstance(descr, list):
        raise ValueError(f"{descr!r:.60} is not a dtype")
    if len(descr) == 2 and isinstance(descr[1], list) and all(isinstance(size, int) for size in descr[1]):
        return _subarray(dtype_from_descr(descr[0], depth + 1), sizes(descr[1]))
    names, formats, offsets, offset = [], [], [], 0
    for field in descr:
        if not isinstance(field, list) or len(field) not in (2, 3):
            raise ValueError(f"{field!r:.60} is not a field")
        name = field[0][1] if isinstance(field[0], list) and len(field[0]) == 2 else field[0]
        if not isinstance(name, str):
            raise ValueError(f"{name!r:.60} is not a field's name")
        name.encode()  # a lone surrogate could not be sent
        dtype = dtype_from_descr(field[1], depth + 1)
        if len(field) == 3:
            dtype = _subarray(dtype, sizes(field[2] if isinstance(field[2], list) else [field[2]]))
        if name or dtype.kind != "V" or dtype.names is not None:  # else it is padding
            names.append(name)
            formats.append(dtype)
            offsets.append(offset)
        offset += dtype.itemsize
    limits.enforce(len(names), limits.COLUMNS, "Fields", "Store them as one array.")
    _bound(sum(native_dtype(dtype).itemsize for dtype in formats))
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": _bound(offset)})


def _scalar(text: str) -> np.dtype:
    if not (_SCALAR.fullmatch(text) or _NAMED.fullmatch(text)):
        raise ValueError(f"{text!r:.60} is not a dtype")
    kind, width = text.lstrip("<>|=")[0], text.lstrip("<>|=")[1:]
    if kind == "O":
        raise Pickled
    if kind in "SUV":
        _bound(int(width or 0) * (4 if kind == "U" else 1))
    # ml_dtypes saves float8_e5m2 as '<f1', which numpy lacks. Like bfloat16, it is raw bytes until named.
    return np.dtype("V1" if (kind, width) == ("f", "1") else text)


def _subarray(dtype: np.dtype, shape: tuple[int, ...]) -> np.dtype:
    shape, base = shape + dtype.shape, dtype.base
    if len(shape) >= MAX_AXES:
        raise ValueError("a field has too many axes")
    _bound(math.prod(size or 1 for size in (*shape, max(base.itemsize, native_dtype(base).itemsize))))
    return np.dtype((base, shape)) if shape else base


def _bound(size: int) -> int:
    limits.enforce(size, limits.ROW_BYTES, "Bytes in one value", "Store smaller values.")
    return size


@functools.lru_cache(1024)
def native_dtype(dtype: np.dtype) -> np.dtype:
    """In this machine's byte order, and with no padding between fields."""
    if dtype.subdtype:
        return np.dtype((native_dtype(dtype.base), dtype.shape))
    if dtype.names is not None:
        return _struct(dtype.names, [native_dtype(dtype[name]) for name in dtype.names])
    if dtype.kind in "SU" and not dtype.itemsize:  # numpy cannot allocate strings of no width
        return np.dtype(f"{dtype.kind}1")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def common_dtype(a: np.dtype, b: np.dtype) -> np.dtype | None:
    """The dtype that holds two native ones, if they differ at most in the width of strings."""
    if a == b:
        return a
    if a.subdtype and b.subdtype and a.shape == b.shape:
        base = common_dtype(a.base, b.base)
        return None if base is None else _subarray(base, a.shape)
    if a.names is not None and a.names == b.names:
        fields = [common_dtype(a[name], b[name]) for name in a.names]
        known = [field for field in fields if field is not None]
        _bound(sum(field.itemsize for field in known))
        return _struct(a.names, known) if len(known) == len(fields) else None
    if a.kind == b.kind and a.kind in "SU":
        return a if a.itemsize > b.itemsize else b
    return None


def _struct(names: tuple[str, ...], formats: list[np.dtype]) -> np.dtype:
    return np.dtype({"names": list(names), "formats": formats})


def convert(stored: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Fill `target`, whose dtype is the stored one made native, and perhaps with wider strings."""
    if target.dtype.names is not None:
        for name in target.dtype.names:
            convert(stored[name], target[name])
    elif not stored.dtype.itemsize:
        target[...] = np.zeros((), target.dtype)
    elif stored.dtype.kind in "Mm":  # numpy does not swap the bytes of times that have no unit
        target.view(np.int64)[...] = stored.view(np.dtype(np.int64).newbyteorder(stored.dtype.byteorder))
    else:
        target[...] = stored
    return target


@functools.lru_cache(1024)
def has_text(dtype: np.dtype) -> bool:
    return dtype.base.kind == "U" or any(has_text(dtype.base[name]) for name in dtype.base.names or ())


def invalid_text(values: np.ndarray) -> np.ndarray:
    """Which rows of a native array hold a code point that Unicode lacks. Python has no such strings."""
    bad: Any = np.zeros(len(values), bool)
    if values.size and values.dtype.kind == "U":
        points = np.ascontiguousarray(values).view(np.uint32).reshape(len(values), -1)
        if points.max() > _LAST_CODE_POINT:
            bad = (points > _LAST_CODE_POINT).any(axis=1)
    for name in values.dtype.names or ():
        if has_text(values.dtype[name]):
            bad |= invalid_text(values[name])
    return bad
