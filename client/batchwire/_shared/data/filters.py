"""A filter: checking the one that a user gives, and what its comparisons with None and NaN mean."""

from typing import Any

from batchwire._shared import checks as check
from batchwire._shared.checks import literal
from batchwire._shared.data.rules import Rules
from batchwire._shared.errors import InvalidRequest

OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")

Condition = tuple[str, str, Any]
Filter = tuple[tuple[Condition, ...], ...]
"""A row is kept if, in any inner tuple, all the conditions hold."""


def meaning_of(filter: Filter, rules: Rules) -> Filter:
    """The filter with each comparison with None or NaN as the test that is meant.

    Under the rules of version 1 they compare as in pyarrow, where nothing equals None or NaN.
    """
    return (
        filter if rules is Rules.V1 else tuple(tuple(_meant(*each) for each in clause) for clause in filter)
    )


def _meant(column: str, operator: str, value: Any) -> Condition:
    if operator in ("in", "not in") or (value is not None and value == value):
        return column, operator, value
    if operator == "==":
        return column, "in", (value,)
    if operator == "!=":
        return column, "not in", (None,) if value is None else (None, value)
    raise InvalidRequest(
        f"The filter's condition ({column!r}, {operator!r}, {value}) can hold for no row. To test for "
        f'{"nulls" if value is None else "NaN"}, use "==" or "!=".'
    )


def checked_filter(given: Any) -> Filter | None:
    """pyarrow's form: a list of conditions that must all hold, or a list of such lists."""
    if given is None:
        return None
    form = 'filter must be a list of conditions such as [("lang", "==", "en")], or a list of such lists'

    def is_condition(item: Any) -> bool:
        return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], str)

    if not isinstance(given, list | tuple):
        raise TypeError(f"{form}, not {given!r}.")
    if not given:
        return None
    clauses = [given] if is_condition(given[0]) else given
    if not all(isinstance(c, list | tuple) and c and all(map(is_condition, c)) for c in clauses):
        raise ValueError(f"{form}, not {given!r}.")
    return tuple(tuple(_condition(*condition) for condition in clause) for clause in clauses)


def _condition(column: str, operator: Any, value: Any) -> Condition:
    operator = check.choice("A filter's operator", "==" if operator == "=" else operator, OPERATORS)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # a state names its filter, in every process alike
    value = literal(value)
    if isinstance(value, tuple) != (operator in ("in", "not in")):
        wanted = "one value" if isinstance(value, tuple) else "a list of values"
        raise TypeError(f"The filter's {operator!r} on {column!r} takes {wanted}, not {value!r}.")
    return column, operator, value
