"""Each row's weight in a weighted shuffle, from a scan of one column."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import types as t

from batchwire import DataError
from batchwire._shared.data.choices import Weighing
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base import limits
from batchwire_server.base.rows import BadRows
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.selection import scans
from batchwire_server.selection.comparing import Comparison
from batchwire_server.selection.fields import NamedField
from batchwire_server.selection.group_split import value_codes


class RowWeights(NamedTuple):
    weights: np.ndarray
    groups: np.ndarray
    """Equal for the rows that have the same value."""
    hash: str


def row_weights(probe: Reader, weighing: Weighing, context: OpenContext, pairing: object) -> RowWeights:
    advice = "Weigh a part of it, or give each class a source in a named Mix."
    limits.enforce(probe.layout.rows, limits.WEIGHED_ROWS, "Rows in a weighted shuffle", advice)
    field = NamedField(weighing.column, probe.columns)
    comparison = Comparison(field.column, user="A weighted shuffle")
    kinds = t.is_integer, t.is_floating, t.is_decimal, t.is_boolean
    if not (weighing.balance or any(is_kind(comparison.stored) for is_kind in kinds)):
        raise InvalidRequest(
            f"Shuffle's weights must be numbers, but column {weighing.column!r} is "
            f"{field.column.describe()}. To draw equally from each of its values, pass "
            f"balance={weighing.column!r}."
        )

    def numbers(values: np.ndarray | pa.Array) -> np.ndarray:
        if weighing.balance:
            return value_codes(comparison, values)
        return comparison.comparable(values).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)

    def read(section: int) -> bytes:
        return b"".join(
            numbers(field.values(part)).tobytes() for part in scans.parts(probe, section, context)
        )

    try:
        data = b"".join(scans.scan(probe, context, "reading weights", (weighing, pairing), read))
    except BadRows as error:
        raise DataError(f"The weights cannot be read from {probe.shards[0].entry.path!r}: {error}") from error
    found = scans.numbers_in(data, "<u8" if weighing.balance else "<f8", probe.layout.rows)
    if weighing.balance:
        with context.progress.computing("counting values"):
            _, groups, counts = np.unique(found, return_inverse=True, return_counts=True)
        return RowWeights(1 / counts[groups], groups, xxhash.xxh3_64_hexdigest(data))
    if len(bad := np.flatnonzero(~(np.isfinite(found) & (found >= 0)))):
        value = "null or NaN" if np.isnan(found[bad[0]]) else found[bad[0]]
        raise DataError(
            f"The weight in column {weighing.column!r} of {probe.locate(int(bad[0]))} is {value}. Weights "
            f"must be finite and not negative: mend it, or leave the row out with a filter."
        )
    if len(found) and not found.any():
        raise DataError(
            f"The weights in column {weighing.column!r} of {probe.shards[0].entry.path!r} and the other "
            f"shards are all zero, so no row can be drawn."
        )
    return RowWeights(found, found, xxhash.xxh3_64_hexdigest(data))
