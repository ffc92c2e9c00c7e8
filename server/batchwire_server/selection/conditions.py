"""A filter's conditions, bound to the types of their columns. Here nulls and NaN follow pyarrow."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as t

from batchwire._shared.columns import Column, Rows
from batchwire._shared.data.filters import Filter
from batchwire_server.formats.capabilities import Bounds
from batchwire_server.selection.comparing import Comparison, is_exact
from batchwire_server.selection.fields import NamedField
from batchwire_server.selection.json_conditions import ORDERS, JsonCondition

_KERNELS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_MOST_HASHED = 1000


class Predicate:
    """A whole filter, bound to its columns. A row is kept if all the conditions of any clause hold."""

    def __init__(
        self,
        filter: Filter,
        columns: Sequence[Column],
        date_partitions: Collection[str],
        *,
        json_by_text: bool = False,
    ) -> None:
        self._fields = {
            name: NamedField(name, columns, by_text=json_by_text)
            for clause in filter
            for name, _, _ in clause
        }
        self.parses_json = any(field.holds_json for field in self._fields.values())
        self._comparisons = {
            name: Comparison(field.column, holds_dates=name in date_partitions)
            for name, field in self._fields.items()
        }
        self._clauses = [[self._bound(*condition) for condition in clause] for clause in filter]

    def _bound(self, name: str, op: str, value: Any) -> "_Condition | JsonCondition":
        if self._fields[name].holds_json:
            return JsonCondition(name, op, value)
        return _Condition(self._comparisons[name], op, value)

    def mask(self, rows: Rows) -> np.ndarray:
        """Which rows are kept. With no negation above the conditions, a null counts as false."""
        arrays = {
            name: comparison.comparable(self._fields[name].values(rows))
            for name, comparison in self._comparisons.items()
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


class _Condition:
    """One condition, bound to its column's type.

    Its operator is then a comparison with a value of that type, a set test, "none" to keep no rows, or
    "valid" to keep all but the nulls.
    """

    def __init__(self, comparison: Comparison, op: str, value: Any) -> None:
        self.name, self._comparison, self._op = comparison.column.name, comparison, op
        self._keeps_null = False
        if op in ("in", "not in"):
            self._values = comparison.representable([item for item in value if item is not None])
            self._keeps_null = (None in value) == (op == "in")
        elif value is None:
            self._op, self._values = "none", []
        else:
            low, high = comparison.neighbours(value)
            self._values = [high if op in ("<", ">=") else low]
            if op in ("==", "!=") and not is_exact(low, high):
                self._op, self._values = "none" if op == "==" else "valid", []
            elif self._values[0] is None:  # the value is NaN, or lies beyond the type's range
                beyond = op in ("<", ">") and (low, high) != (None, None)
                self._op, self._values = "valid" if beyond else "none", []
        if t.is_null(comparison.type):
            self._op, self._values = "none", []
        if t.is_floating(comparison.type) and op in ("in", "not in") and 0 in self._values:
            self._values = [*self._values, 0.0, -0.0]  # equal, though they hash apart
        self._array = pa.array(self._values, comparison.type)
        self._has_nan = t.is_floating(comparison.type) and pc.any(pc.is_nan(self._array)).as_py()
        self._integers = None
        if t.is_integer(comparison.type) and len(self._array) > _MOST_HASHED:
            self._integers = _IntegerSet(self._array.to_numpy())

    def mask(self, array: pa.Array) -> np.ndarray:
        if self._op in ("none", "valid"):
            kept = pa.repeat(self._op == "valid", len(array))
        elif self._op in _KERNELS:
            kept = pc.call_function(_KERNELS[self._op], [array, self._array[0]]).fill_null(False)
        else:
            kept = self._integers.has(array) if self._integers else pc.is_in(array, self._array)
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
        low, high = self._comparison.comparable(ends).to_pylist()
        if not low <= high or self._has_nan:  # NaN, in either
            return {True, False}
        wanted = self._op in ("==", "in")
        if self._op in ORDERS:
            found = {ORDERS[self._op](end, self._values[0]) for end in (low, high)}
        elif self._any_between(low, high):
            found = {wanted} if low == high else {True, False}
        else:
            found = {not wanted}
        if t.is_floating(self._comparison.type):  # statistics leave NaN out, so there may always be one
            found.add(self._op in ("!=", "not in"))
        return found

    def _any_between(self, low: Any, high: Any) -> bool:
        low, high = pa.array([low, high], self._comparison.type)
        return bool(
            pc.any(pc.and_(pc.greater_equal(self._array, low), pc.less_equal(self._array, high))).as_py()
        )


class _IntegerSet:
    """Tests membership of a long list, which `pc.is_in` would hash anew for every part that is read."""

    _SLOT_BITS = 23

    def __init__(self, values: np.ndarray) -> None:
        self._sorted, self._taken = np.sort(values), np.zeros(1 << self._SLOT_BITS, bool)
        self._taken[self._slots(values)] = True

    def has(self, array: pa.Array) -> pa.Array:
        values = array.fill_null(0).to_numpy()
        found = self._taken.take(self._slots(values))  # rules out most of the rest, before the slow search
        places = np.flatnonzero(found)
        places = places[values[places].argsort()]
        wanted = values[places]
        found[places] = self._sorted.take(self._sorted.searchsorted(wanted), mode="clip") == wanted
        return pa.array(found)

    def _slots(self, values: np.ndarray) -> np.ndarray:
        mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return (mixed >> np.uint64(64 - self._SLOT_BITS)).view(np.int64)
