"""A filter's conditions, bound to the types of their columns. Nulls and NaN follow pyarrow."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as t

from batchwire._shared.columns import Column, Rows
from batchwire._shared.dataset import Filter
from batchwire_server.formats.reader import Bounds
from batchwire_server.selection.comparing import Comparison
from batchwire_server.selection.fields import NamedField

_KERNELS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Predicate:
    def __init__(self, filter: Filter, columns: Sequence[Column], date_partitions: Collection[str]) -> None:
        self._fields = {name: NamedField(name, columns) for clause in filter for name, _, _ in clause}
        self._scales = {
            name: Comparison(field.column, holds_dates=name in date_partitions)
            for name, field in self._fields.items()
        }
        self._clauses = [[_Condition(self._scales[name], op, value) for name, op, value in c] for c in filter]

    def mask(self, rows: Rows) -> np.ndarray:
        """Which rows are kept. With no negation above the conditions, a null counts as false."""
        arrays = {
            name: scale.comparable(self._fields[name].values(rows)) for name, scale in self._scales.items()
        }
        return np.logical_or.reduce(
            [np.logical_and.reduce([c.mask(arrays[c.name]) for c in clause]) for clause in self._clauses]
        )

    def verdict(self, bounds: Mapping[str, Bounds]) -> bool | None:
        """True if every row within these bounds is kept, False if none is, and None if that takes a scan."""
        clauses = [[c.outcomes(bounds.get(c.name, Bounds())) for c in clause] for clause in self._clauses]
        if any(all(False not in outcomes for outcomes in clause) for clause in clauses):
            return True
        return False if all(any(True not in outcomes for outcomes in clause) for clause in clauses) else None


def filter_warnings(filter: Filter, *, rows: int, kept: int) -> list[str]:
    """The likely mistakes in a filter that has kept `kept` of `rows`."""
    found = [
        _comparison_warning(name, op, value)
        for clause in filter
        for name, op, value in clause
        if op in _KERNELS and (value is None or value != value)
    ]
    if rows and not kept and not found:
        return [
            f"The filter keeps none of the dataset's {rows:,} rows, so every epoch is empty. Check its "
            "values, their spelling and case, and that its conditions can hold together."
        ]
    return list(dict.fromkeys(found))


def _comparison_warning(name: str, op: str, value: Any) -> str:
    written, what = ("None", "nulls") if value is None else ('float("nan")', "NaNs")
    if op == "!=" and value is not None:
        effect = "drops no NaN, since NaN differs from everything, itself included"
    else:
        effect = f"holds for no row, as that comparison with {'None' if value is None else 'NaN'} never does"
    return (
        f'The filter condition ("{name}", "{op}", {written}) {effect}. To drop {what}, write '
        f'("{name}", "not in", [{written}]). To keep only them, write ("{name}", "in", [{written}]).'
    )


class _Condition:
    """After binding, the operator is a comparison with a value of the column's type, a set test, or one of
    "none" and "valid", which keep no rows and all but the nulls."""

    def __init__(self, scale: Comparison, op: str, value: Any) -> None:
        self.name, self._scale, self._op = scale.column.name, scale, op
        self._keeps_null = False
        if op in ("in", "not in"):
            pairs = [scale.neighbours(item) for item in value if item is not None]
            self._values = [low for low, high in pairs if _is_one(low, high)]
            self._keeps_null = (None in value) == (op == "in")
        elif value is None:
            self._op, self._values = "none", []
        else:
            low, high = scale.neighbours(value)
            self._values = [high if op in ("<", ">=") else low]
            if op in ("==", "!=") and not _is_one(low, high):
                self._op, self._values = "none" if op == "==" else "valid", []
            elif self._values[0] is None:  # the value is NaN, or lies beyond the type's range
                beyond = op in ("<", ">") and (low, high) != (None, None)
                self._op, self._values = "valid" if beyond else "none", []
        if t.is_null(scale.type):
            self._op, self._values = "none", []
        self._array = pa.array(self._values, scale.type)
        if t.is_floating(scale.type) and op in ("in", "not in") and 0 in self._values:
            self._array = pa.array([*self._values, 0.0, -0.0], scale.type)  # equal, though they hash apart

    def mask(self, array: pa.Array) -> np.ndarray:
        if self._op in ("none", "valid"):
            kept = pa.repeat(self._op == "valid", len(array))
        elif self._op in _KERNELS:
            kept = pc.call_function(_KERNELS[self._op], [array, self._array[0]]).fill_null(False)
        else:
            kept = pc.is_in(array, self._array)
            kept = kept if self._op == "in" else pc.invert(kept)
        if array.null_count:
            kept = pc.if_else(array.is_null(), self._keeps_null, kept)
        return kept.to_numpy(zero_copy_only=False)

    def outcomes(self, bounds: Bounds) -> set[bool]:
        """What the condition may give for a row within the bounds."""
        found = {self._keeps_null} if bounds.nulls else set()
        return found | self._outcomes_of_values(bounds.ends) if bounds.values else found

    def _outcomes_of_values(self, ends: pa.Array | None) -> set[bool]:
        if self._op in ("none", "valid"):
            return {self._op == "valid"}
        if ends is None:
            return {True, False}
        low, high = self._scale.comparable(ends).to_pylist()
        if not low <= high or any(value != value for value in self._values):  # NaN, in either
            return {True, False}
        wanted = self._op in ("==", "in")
        if self._op in _ORDERS:
            found = {_ORDERS[self._op](end, self._values[0]) for end in (low, high)}
        elif any(low <= value <= high for value in self._values):
            found = {wanted} if low == high else {True, False}
        else:
            found = {not wanted}
        if t.is_floating(self._scale.type):  # statistics leave NaN out, so there may always be one
            found.add(self._op in ("!=", "not in"))
        return found


def _is_one(low: Any, high: Any) -> bool:
    """Whether the column's type holds the value itself. Only floats hold NaN."""
    return low is not None and (low == high or low != low)
