"""How a filter's values compare with a column.

The comparison is exact: a value that the column's type cannot hold is replaced by its two neighbours in
that type, and is never rounded.
"""

import datetime as dt
import math
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns import Column, Kind, Values
from batchwire._shared.errors import InvalidRequest

_SECONDS: dict[str, Fraction | int] = {"W": 604_800, "D": 86_400, "h": 3600, "m": 60, "s": 1}
_SECONDS |= {f"{prefix}s": Fraction(1, 1000**power) for power, prefix in enumerate("munpfa", 1)}
_EPOCH = dt.datetime(1970, 1, 1)


class Comparison:
    """Maps a column, and the values it is compared with, to bools, integers, doubles, decimals or bytes."""

    def __init__(self, column: Column, *, holds_dates: bool = False, user: str = "The filter") -> None:
        """`holds_dates` says that a column of text has only ISO dates, which sort as the dates do."""
        self.column, self.zoned, self._holds_dates = column, False, holds_dates
        self.seconds: Fraction | int = 1  # in one unit of a time
        kind = column.arrow_type
        if column.kind is Kind.RAGGED or column.shape:
            kind = None
        elif kind is None:
            kind = self._type_of(column.dtype)
        while isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        if kind is None or kind.num_fields or t.is_interval(kind):
            raise InvalidRequest(
                f"{user} cannot compare column {column.name!r}, which is {column.describe()}. "
                "It needs one number, string, bool or time a row."
            )
        self.stored = self.type = kind
        if t.is_temporal(kind):
            self.type, self.zoned = pa.int64(), bool(getattr(kind, "tz", None))
            if column.arrow_type is not None:
                unit = "D" if t.is_date32(kind) else "ms" if t.is_date64(kind) else kind.unit
                self.seconds = _SECONDS[unit]
        elif t.is_floating(kind):
            self.type = pa.float64()
        elif t.is_decimal(kind) and kind.bit_width < 128:
            self.type = pa.decimal128(kind.precision, kind.scale)
        elif not (t.is_integer(kind) or t.is_boolean(kind) or t.is_decimal(kind) or t.is_null(kind)):
            self.type = pa.large_binary()  # UTF-8 sorts as its bytes do

    def _type_of(self, dtype: np.dtype) -> pa.DataType | None:
        if dtype.kind in "Mm":
            unit, count = np.datetime_data(dtype)
            if dtype.kind == "M" and unit in "YM":
                unit, count = "D", 1
            if unit not in _SECONDS:
                return None
            self.seconds = _SECONDS[unit] * count
            return pa.timestamp("s") if dtype.kind == "M" else pa.duration("s")
        if dtype.kind in "US":
            return pa.large_binary()
        return pa.from_numpy_dtype(dtype) if dtype.kind in "biuf" and dtype.itemsize <= 8 else None

    def comparable(self, values: Values) -> pa.Array:
        if isinstance(values, np.ndarray):
            if values.dtype.kind in "Mm":
                if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in "YM":
                    values = values.astype("M8[D]")
                nulls = np.isnat(values) if self.column.arrow_type is None else None
                return pa.array(values.view(np.int64), mask=nulls)
            if values.dtype.kind == "U":  # pyarrow's own conversion stops at a NUL
                return pa.array([text.encode(errors="surrogatepass") for text in values.tolist()], self.type)
            values = pa.array(values.tolist(), self.type) if values.dtype.kind == "S" else pa.array(values)
        while isinstance(values, pa.ExtensionArray):
            values = values.storage
        if t.is_temporal(values.type):
            values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
        return values.cast(self.type)

    def representable(self, values: list[Any]) -> list[Any]:
        """Those of the values that a cell can equal, as values of `type`."""
        kinds = set(map(type, values))
        if kinds == {int} and t.is_integer(self.stored):
            ends = np.iinfo(str(self.stored))
            if ends.min <= min(values) and max(values) <= ends.max:
                return values
        if kinds == {str} and self.type == pa.large_binary():
            return [value.encode(errors="surrogatepass") for value in values]
        return [low for low, high in map(self.neighbours, values) if is_exact(low, high)]

    def neighbours(self, value: Any) -> tuple[Any, Any]:
        """The nearest values of `type` at or below, and at or above. None where there is none."""
        kind = self.stored
        if self._holds_dates and type(value) is dt.date:
            value = value.isoformat()
        elif t.is_date(kind) and isinstance(value, str):
            with suppress(ValueError):
                value = dt.date.fromisoformat(value)
        is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
        if t.is_null(kind) or (t.is_boolean(kind) and isinstance(value, bool)):
            return value, value
        if self.type == pa.large_binary() and isinstance(value, str | bytes):
            value = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            return value, value
        if is_number and t.is_floating(kind):
            return _doubles_around(value)
        if is_number and t.is_decimal(kind):
            most = 10**kind.precision - 1
            exact = _exact(Decimal(repr(value)) if isinstance(value, float) else value)  # 1.1 means 1.10
            ends = _integers_around(exact * Fraction(10) ** kind.scale, -most, most)
            low, high = (None if end is None else Decimal(f"{end}e{-kind.scale}") for end in ends)
            return low, high
        if is_number and t.is_integer(kind):
            least = -(2 ** (kind.bit_width - 1)) if t.is_signed_integer(kind) else 0
            return _integers_around(_exact(value), least, least + 2**kind.bit_width - 1)
        if (span := self._span(value)) is not None:
            seconds = Fraction(span // dt.timedelta(microseconds=1), 10**6)
            return _integers_around(seconds / self.seconds, -(2**63), 2**63 - 1)
        hint = " Give a datetime with a time zone." if self.zoned else ""
        raise InvalidRequest(
            f"The filter compares column {self.column.name!r}, which is {self.column.describe()}, "
            f"with the {type(value).__name__} {value!r}.{hint or ' Give a value of the same kind.'}"
        )

    def _span(self, value: Any) -> dt.timedelta | None:
        """How far a time lies from the column's zero, if it is of the column's kind."""
        kind = self.stored
        if t.is_duration(kind) and isinstance(value, dt.timedelta):
            return value
        if t.is_time(kind) and isinstance(value, dt.time) and value.tzinfo is None:
            return dt.datetime.combine(_EPOCH, value) - _EPOCH
        if (t.is_timestamp(kind) or t.is_date(kind)) and isinstance(value, dt.date):
            moment = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
            if (moment.utcoffset() is not None) == self.zoned:
                return moment - _EPOCH.replace(tzinfo=dt.UTC if self.zoned else None)
        return None


def is_exact(low: Any, high: Any) -> bool:
    """Whether the type can hold a value with these neighbours exactly. Only floats hold NaN."""
    return low is not None and (low == high or low != low)


def _exact(value: float | Decimal) -> Fraction | float:
    """A fraction, or else NaN or an infinity. Past any column's range or precision, only the sign matters."""
    if isinstance(value, Decimal) and value.is_nan():
        return math.nan
    near = float(value)
    if not abs(near) < 1e300:
        return near * math.inf
    if value and abs(near) < 1e-300:
        return Fraction(1 if value > 0 else -1, 10**300)
    return Fraction(value)


def _integers_around(value: Fraction | float, least: int, most: int) -> tuple[int | None, int | None]:
    if value != value:
        return None, None
    if value > most:
        return most, None
    return (None, least) if value < least else (math.floor(value), math.ceil(value))


def _doubles_around(value: float | Decimal) -> tuple[float, float]:
    if isinstance(value, Decimal) and value.is_nan():
        return math.nan, math.nan
    near = float(value)
    if near < value:
        return near, math.nextafter(near, math.inf)
    return (math.nextafter(near, -math.inf), near) if near > value else (near, near)
