"""A filter's condition on JSON, whose values may be of another kind in every row."""

import json
import operator
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._shared.errors import InvalidRequest
from batchwire_server.formats.capabilities import Bounds

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NULL, _NAN, _NESTED = ("null", 0), ("nan", 0), ("nested", 0)


class JsonCondition:
    """A value of one kind, such as a number, is never equal to, below or above one of another kind."""

    def __init__(self, name: str, op: str, value: Any) -> None:
        values = value if op in ("in", "not in") else [value]
        if odd := [item for item in values if not isinstance(item, str | int | float | Decimal | None)]:
            raise InvalidRequest(
                f"The filter compares {name!r}, which is JSON, with a {type(odd[0]).__name__}. "
                "Give a string, a number or a bool."
            )
        self.name, self._op, self._keys = name, op, set(map(_key, values))

    def mask(self, texts: pa.Array) -> np.ndarray:
        encoded = texts.dictionary_encode(null_encoding="encode")
        kept = [self._keeps(_key(text and json.loads(text))) for text in encoded.dictionary.to_pylist()]
        return np.array(kept, bool)[encoded.indices.to_numpy()]

    def outcomes(self, bounds: Bounds) -> set[bool]:
        """The least and the greatest text say nothing of the values."""
        return {True, False}

    def _keeps(self, key: tuple[str, Any]) -> bool:
        if self._op in ORDERS:
            [(kind, limit)] = self._keys
            return key[0] == kind and key not in (_NULL, _NAN) and ORDERS[self._op](key[1], limit)
        if self._op == "!=" and key == _NULL:
            return False
        return (key in self._keys) == (self._op in ("==", "in"))


def _key(value: Any) -> tuple[str, Any]:
    """A value with its kind, since Python takes True for 1."""
    if value is None or isinstance(value, dict | list):
        return _NULL if value is None else _NESTED
    if value != value:
        return _NAN
    return "bool" if isinstance(value, bool) else "text" if isinstance(value, str) else "number", value
