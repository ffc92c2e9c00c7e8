"""Finds a type for a column of CSV text that damages none of its values, and converts the text to it.

A scan notes which `Form`s the values have. Those of all the shards together then decide the type.
"""

import re
from contextlib import suppress
from enum import IntFlag, auto

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as t

_EXACT, _EXACT_DIGITS = 2.0**53, 15
_SAMPLE = 4


class Form(IntFlag):
    """How a value is written. Manifests hold these numbers, so they can never change."""

    EMPTY = auto()
    MISSING = auto()
    """A word such as NA, which is a null only in a column that is not text."""
    BOOL = auto()
    INTEGER = auto()
    LONG = auto()
    """An integer that fits 64 bits, but perhaps not a float."""
    DECIMAL = auto()
    POWER = auto()
    """Such as 1e5, which is as likely to be an id, unless it lies among decimals."""
    COMMA = auto()
    """A number with a decimal comma."""
    THOUSANDS = auto()
    """Such as 1,234, whose comma could be of either kind."""
    TEXT = auto()


NONE = Form(0)
NULLS = Form.EMPTY | Form.MISSING
_MISSING_WORDS = frozenset(["", *r"NA N/A n/a #N/A #NA <NA> NULL null None NaN nan -NaN -nan \N".split()])  # noqa: SIM905
_MISSING = pa.array(sorted(_MISSING_WORDS))
_WHOLE = "(?:0|[1-9][0-9]*)"
_GROUP_MARK = "[. \u00a0\u202f]"
_POWER = "(?:[eE][-+]?[0-9]+)"
_PATTERNS = {
    Form.INTEGER: f"-?{_WHOLE}",
    Form.DECIMAL: rf"-?(?:(?:{_WHOLE}\.[0-9]*|\.[0-9]+){_POWER}?|[1-9][eE][-+][0-9]+|[iI]nf|INF|[iI]nfinity)",
    Form.BOOL: "(?:[tT]rue|TRUE|[fF]alse|FALSE)",
    Form.POWER: f"-?{_WHOLE}{_POWER}",
    Form.THOUSANDS: "-?[1-9][0-9]{0,2},[0-9]{3}",
    Form.COMMA: f"-?(?:{_WHOLE}|[1-9][0-9]{{0,2}}(?:{_GROUP_MARK}[0-9]{{3}})+),[0-9]+{_POWER}?",
}
"""A value has the first form that it matches. So one with a plus sign or leading zeros is text."""
_ANY = re.compile("|".join(f"(?P<{form.name}>{pattern})" for form, pattern in _PATTERNS.items()))
_TIMESTAMP = re.compile(r"timestamp\[(\w+), tz=(.+)\]")


def form_of(value: str | None) -> Form:
    """The form of one value, without regard to its size."""
    if not value:
        return Form.EMPTY
    if (value := value.strip(" \t")) in _MISSING_WORDS:
        return Form.MISSING
    return Form[match.lastgroup or ""] if (match := _ANY.fullmatch(value)) else Form.TEXT


def forms_in(column: pa.Array) -> Form:
    """The forms of a column's values. Where there is text, no others but `EMPTY` are looked for."""
    found = Form.EMPTY if column.null_count else NONE
    values = column.drop_null() if found else column
    if not len(values):
        return found
    if any(form_of(value) is Form.TEXT for value in values[:_SAMPLE].to_pylist()):
        return found | Form.TEXT
    if plain := _plain_numbers(values):
        return found | plain
    values = pc.ascii_trim(values, " \t")
    if (missing := pc.is_in(values, _MISSING)).true_count:
        found, values = found | Form.MISSING, values.filter(pc.invert(missing))
    for form, pattern in _PATTERNS.items():
        if len(values) and (matches := pc.match_substring_regex(values, f"^{pattern}$")).true_count:
            found |= _sized(form, values.filter(matches))
            values = values.filter(pc.invert(matches))
    return found | Form.TEXT if len(values) else found


def _plain_numbers(values: pa.Array) -> Form:
    """A quick answer for short integers and decimals with no exponent, or else `NONE`."""
    edges = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
    raw = np.frombuffer(values.buffers()[2], np.uint8, edges[-1])
    if raw.min() < ord("-") or raw.max() > ord("9"):
        return NONE
    firsts = edges[:-1] + (raw[edges[:-1]] == ord("-"))
    lengths = edges[1:] - firsts
    zeros = firsts[(raw.take(firsts, mode="clip") == ord("0")) & (lengths > 1)]
    if (raw[zeros + 1] != ord(".")).any():
        return NONE
    others = np.count_nonzero(raw[edges[0] :] < ord("0")) - np.count_nonzero(firsts != edges[:-1])
    if not others and lengths.min() > 0 and lengths.max() <= _EXACT_DIGITS:
        return Form.INTEGER
    with suppress(pa.ArrowInvalid):
        if np.abs(values.cast(pa.float64()).to_numpy()).max() < _EXACT:
            return Form.DECIMAL if others else Form.INTEGER
    return NONE


def _sized(form: Form, values: pa.Array) -> Form:
    """These values' form, or `TEXT` if one is too large or too small for its type."""
    if form is Form.BOOL:
        return form
    numbers = _with_points(values, True) if form in Form.COMMA | Form.THOUSANDS else values
    sizes = np.abs(numbers.cast(pa.float64()).to_numpy())
    if form is Form.INTEGER:
        with suppress(pa.ArrowInvalid):
            values.cast(pa.int64())
            return Form.LONG if sizes.max() >= _EXACT else form
        return Form.TEXT
    overflowed, rounded, vanished = "[0-9]", "^[^eEiI]*$", "^[^eE]*[1-9]"
    for extreme, damaged in (np.isinf(sizes), overflowed), (sizes >= _EXACT, rounded), (sizes == 0, vanished):
        if extreme.any() and pc.match_substring_regex(values.filter(extreme), damaged).true_count:
            return Form.TEXT
    return form


def type_for(forms: Form, *, semicolons: bool) -> pa.DataType:
    """A comma in a number counts as a decimal one only in files whose delimiter is a semicolon."""
    if not (present := forms & ~NULLS):
        return pa.string() if forms & Form.MISSING else pa.null()
    if present == Form.BOOL:
        return pa.bool_()
    if present in Form.INTEGER | Form.LONG:
        return pa.int64()
    if present & Form.DECIMAL and present in Form.INTEGER | Form.DECIMAL | Form.POWER:
        return pa.float64()
    if semicolons and present & Form.COMMA and present in Form.INTEGER | Form.COMMA | Form.THOUSANDS:
        return pa.float64()
    return pa.string()


def type_named(name: str) -> pa.DataType:
    """The type that `Csv` spells so."""
    zoned = _TIMESTAMP.fullmatch(name)
    return pa.timestamp(*zoned.groups()) if zoned else pa.type_for_alias(name)


def converted(column: pa.Array, kind: pa.DataType, *, semicolons: bool) -> pa.Array:
    """Raises `pa.ArrowInvalid` if a value does not fit."""
    if t.is_string(kind):
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    with suppress(pa.ArrowInvalid):
        values = column.cast(kind)
        if not t.is_floating(kind) or pc.is_finite(values).false_count == 0:
            return values
    column = pc.ascii_trim(column, " \t")
    column = pc.if_else(pc.is_in(column, _MISSING), None, column)
    if not t.is_floating(kind):
        with suppress(pa.ArrowInvalid):
            return column.cast(kind)
        return pc.replace_substring_regex(column, r"^\+?([-0-9]+)(?:\.0*)?$", r"\1").cast(kind)
    values = _with_points(column, semicolons).cast(kind)
    if pc.match_substring_regex(column.filter(pc.is_inf(values)), "[0-9]").true_count:
        raise pa.ArrowInvalid("a number is too large")
    return values


def _with_points(values: pa.Array, thousands_too: bool) -> pa.Array:
    """Decimal commas as points. A value such as 1,234 is left as it is, unless `thousands_too`."""
    if not pc.match_substring(values, ",").true_count:
        return values
    commas = pc.match_substring_regex(values, f"^{_PATTERNS[Form.COMMA]}$")
    if not thousands_too:
        commas = pc.and_not(commas, pc.match_substring_regex(values, f"^{_PATTERNS[Form.THOUSANDS]}$"))
    ungrouped = pc.replace_substring_regex(values, _GROUP_MARK, "")
    return pc.if_else(commas, pc.replace_substring(ungrouped, ",", "."), values)
