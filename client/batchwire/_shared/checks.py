"""Argument checks, so that a bad call fails where it is made."""

import datetime as dt
import numbers
import operator
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

MAX_INTEGER = 2**63 - 1


def integer(name: str, value: Any, *, least: int = 0, most: int = MAX_INTEGER) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}.")
    return number


def optional_integer(name: str, value: Any, *, least: int = 0, most: int = MAX_INTEGER) -> int | None:
    return None if value is None else integer(name, value, least=least, most=most)


def flag(name: str, value: Any) -> bool:
    if isinstance(value, str | float) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number from 0 to 1, not {value!r}.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a share from 0 to 1, not {value}.")
    return float(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    if not value:
        raise ValueError(f"{name} must not be empty.")
    return value


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if not any(value == option for option in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def names(name: str, value: Any) -> tuple[str, ...]:
    """One column name or several, as a tuple with no repeats."""
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list of column names, not {value!r}.")
    found = tuple(text(f"Each of {name}", item) for item in value)
    if not found:
        raise ValueError(f"{name} must name at least one column.")
    if len(set(found)) < len(found):
        raise ValueError(f"{name} names a column twice: {list(found)}.")
    return found


def freeze(instance: object, **fields: Any) -> None:
    """Store checked values on a frozen dataclass."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)


MAX_DEPTH = 8


def literal(value: Any, depth: int = 0) -> Any:
    """`value` as something hashable that crosses the wire unchanged. Lists become tuples."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        coarse = value.astype(f"{value.dtype.char}8[us]")
        if coarse != value:
            raise ValueError(f"{value!r} cannot be sent: times are limited to whole microseconds.")
        value = value if np.datetime_data(value.dtype)[0] == "D" else coarse
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        if depth >= MAX_DEPTH:
            raise ValueError(f"Lists may nest {MAX_DEPTH} deep at most.")
        if are_int64(value) or set(map(type, value)) == {str}:  # as long lists of ids are
            return tuple(value)
        return tuple(literal(item, depth + 1) for item in value)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError(f"{value} does not fit in 64 bits.")
    if isinstance(value, Decimal) and value.is_snan():
        raise ValueError("A signalling NaN cannot be compared or stored. Use float('nan').")
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):  # pandas
        raise ValueError(f"{value!r} cannot be sent: times are limited to whole microseconds.")
    if value is None or isinstance(
        value, int | float | str | bytes | dt.date | dt.time | dt.timedelta | Decimal
    ):
        return value
    raise TypeError(f"Expected a number, string, bytes, time, decimal or list of them, not {value!r}.")


def are_int64(values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {int} and min(values) >= -(2**63) and max(values) < 2**63
