"""The header of an .npy file. It is parsed, never evaluated, and pickled data is refused from it."""

import functools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwire import DataError, LimitExceeded
from batchwire_server.base import limits
from batchwire_server.formats.numpy.dtypes import (
    MAX_AXES,
    Pickled,
    convert,
    dtype_from_descr,
    native_dtype,
    sizes,
)

MAGIC = b"\x93NUMPY"
_PREFIX_BYTES = 12
_ESCAPE = r"""\\[\\'"nrt]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}"""
_TOKEN = re.compile(
    rf"""\s*+(?:(?P<mark>[][(){{}}:,]|True|False)|(?P<number>[0-9]{{1,19}})L?"""
    rf"""|u?(?P<text>'(?:[^'\\]|{_ESCAPE})*+'|"(?:[^"\\]|{_ESCAPE})*+"))"""
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class BadArray(DataError):
    """The bytes were read, and are not a sound array."""


@dataclass(frozen=True)
class NpyHeader:
    descr: Any
    """The dtype as the file spells it, with lists for tuples."""
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran: bool
    """Whether the bytes differ from C order, which takes at least two axes longer than 1."""
    start: int
    """Where the data begins."""

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_json(self) -> dict[str, Any]:
        return {"descr": self.descr, "shape": list(self.shape), "fortran": self.fortran, "start": self.start}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "NpyHeader":
        """Raises ValueError, TypeError or KeyError unless the value describes an array."""
        dtype, shape = _dtype(json.dumps(value["descr"])), sizes(value["shape"])
        (start,) = sizes([value["start"]])
        if dtype.subdtype or not isinstance(value["fortran"], bool) or len(shape) > MAX_AXES:
            raise ValueError("it does not describe an array")
        if math.prod(size or 1 for size in (*shape, native_dtype(dtype).itemsize)) >= 1 << 62:
            raise ValueError(f"no array has the shape {shape}")
        fortran = value["fortran"] and 0 not in (*shape, dtype.itemsize) and sum(n > 1 for n in shape) > 1
        return cls(value["descr"], dtype, shape, fortran, start)

    def view(self, data: np.ndarray) -> np.ndarray:
        """The array that these uint8 data bytes hold, as stored."""
        return np.ndarray(self.shape, self.dtype, data, order="F" if self.fortran else "C")


@functools.lru_cache(64)
def _dtype(descr: str) -> np.dtype:
    """Shards share one object, so that a dtype of thousands of fields is built and compared once."""
    return dtype_from_descr(json.loads(descr))


def header_bytes(buffer: Any, where: str) -> int:
    """How long the header is, from a file's first 12 bytes. `where` is the subject of any error."""
    prefix = bytes(buffer[:_PREFIX_BYTES])
    if not MAGIC.startswith(prefix[: len(MAGIC)]):
        raise BadArray(
            f"{where} is not in npy format. If it is an array with no header, as OLMo's token files are, "
            'give its dtype: format=Raw("uint16"). Otherwise check the file and `format`.'
        )
    if len(prefix) < _PREFIX_BYTES:
        raise BadArray(f"{where} is truncated: it has only {len(prefix)} bytes. Write or copy it again.")
    if prefix[6] not in (1, 2, 3) or prefix[7]:
        raise BadArray(f"{where} has npy version {prefix[6]}.{prefix[7]}; only 1.0, 2.0 and 3.0 are known.")
    end = 10 if prefix[6] == 1 else 12
    length = int.from_bytes(prefix[8:end], "little")
    limits.enforce(length, limits.NPY_HEADER_BYTES, f"{where} has header bytes", "Is it damaged?")
    return end + length


def parse_header(buffer: Any, where: str) -> NpyHeader:
    """The header at the start of `buffer`, which is bytes, a memoryview or a uint8 array."""
    length = header_bytes(buffer, where)
    if len(buffer) < length:
        raise BadArray(f"{where} is truncated inside its header. Write or copy it again.")
    try:
        return (_parse_common if length <= 4096 else _parse)(bytes(buffer[:length]))
    except Pickled:
        raise BadArray(
            f"{where} holds pickled Python objects (dtype object), which are never loaded. "
            "Save it again as numbers or fixed-width strings."
        ) from None
    except LimitExceeded as error:
        raise LimitExceeded(f"{where}: {error}") from None
    except (ValueError, TypeError) as error:
        raise BadArray(f"{where} has an npy header that cannot be read: {str(error)[:200]}.") from None


def check_size(header: NpyHeader, size: int, where: str) -> None:
    """Refuse a file that does not end where its array does."""
    expected = header.start + header.data_bytes
    if size < expected:
        raise BadArray(
            f"{where} is truncated: its header calls for {expected:,} bytes, but it has {size:,}. "
            "Write or copy it again."
        )
    if size > expected:
        raise BadArray(
            f"{where} has {size - expected:,} bytes of trailing data after its array, as when np.save "
            "appends several arrays to one file. Save each array to a file of its own."
        )


def load_npy(buffer: Any, where: str = "The cell") -> np.ndarray:
    """A whole .npy file's array: a new one, C-contiguous and in native byte order."""
    data = np.frombuffer(buffer, np.uint8)
    header = parse_header(data, where)
    check_size(header, len(data), where)
    dtype = native_dtype(header.dtype)
    size = math.prod(header.shape) * dtype.itemsize
    limits.enforce(size, limits.ROW_BYTES, f"{where} has bytes", "Save smaller samples.")
    return convert(header.view(data[header.start :]), np.empty(header.shape, dtype))


def _parse(raw: bytes) -> NpyHeader:
    value = _literal(raw[10 if raw[6] == 1 else 12 :].decode("utf-8" if raw[6] == 3 else "latin-1"))
    if not isinstance(value, dict) or set(value) != {"descr", "fortran_order", "shape"}:
        raise ValueError("it must have just the keys descr, fortran_order and shape")
    return NpyHeader.from_json({**value, "fortran": value["fortran_order"], "start": len(raw)})


_parse_common = functools.lru_cache(1024)(_parse)


def _literal(text: str) -> Any:
    """The part of Python's literals that headers use. Tuples become lists.

    `ast.literal_eval` would do, but it rejects Python 2's longs and can exhaust memory or the stack.
    """
    text, at = text.rstrip(" \t\r\n\0"), 0
    stack: list[tuple[str, list[Any]]] = [("", [])]  # each open bracket, and the items in it so far
    wants_value = True
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            raise ValueError(f"unexpected text at character {at:,}")
        at, mark = token.end(), token["mark"]
        bracket, items = stack[-1]
        after_key = bracket == "{" and len(items) % 2 == 1
        if mark == (":" if after_key else ",") and bracket and not wants_value:
            wants_value = True
        elif bracket and mark == _CLOSERS[bracket] and not after_key:
            stack.pop()
            stack[-1][1].append(dict(zip(items[::2], items[1::2], strict=True)) if bracket == "{" else items)
            wants_value = False
        elif not wants_value or (mark and mark in ")]}:,"):
            raise ValueError(f"unexpected text at character {token.start():,}")
        elif mark in _CLOSERS:
            stack.append((mark, []))
            limits.enforce(
                len(stack) // 2 - 1, limits.NESTING_DEPTH, "Levels of nesting", "Flatten the dtype."
            )
        else:
            items.append(_scalar(token))
            wants_value = False
    if len(stack) > 1 or wants_value:
        raise ValueError("it ends early")
    return stack[0][1][0]


def _scalar(token: re.Match[str]) -> bool | int | str:
    if token["text"]:
        return token["text"][1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    return int(token["number"]) if token["number"] else token["mark"] == "True"
