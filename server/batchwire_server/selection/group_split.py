"""A split `by` a column: each value's hash decides the side of all the rows that have it.

Saved states rest on these hashes, and so do users' held-out sets. They can never change.
"""

import json
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import types as t

from batchwire import DataError
from batchwire._shared.columns.from_arrow import to_tensor
from batchwire._shared.columns.json_text import is_json
from batchwire._shared.data.choices import Split
from batchwire_server.base.hashing import derive, scramble
from batchwire_server.base.rows import BadRows
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.selection import scans
from batchwire_server.selection.arithmetic import share_edges
from batchwire_server.selection.comparing import Comparison
from batchwire_server.selection.fields import NamedField
from batchwire_server.selection.matches import Matches, packed_masks
from batchwire_server.selection.subsets import Subset

_NULL = 0x6E756C6C6E756C6C
_PLACES = 1 << 63
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,18}")


def side_of_split(
    probe: Reader, split: Split, earlier_splits: int, context: OpenContext, pairing: object
) -> Subset:
    assert split.by
    # In JSON Lines, one more line can turn a column of strings into JSON, which must move no row.
    field = NamedField(split.by, probe.columns, by_text=probe.format not in ("jsonl", "json"))
    key = derive(split.seed, earlier_splits)
    comparison = Comparison(field.column, user="A split")
    low, high = map(np.uint64, share_edges(split.shares, _PLACES)[split.part : split.part + 2])

    def match(section: int) -> bytes:
        parts = scans.parts(probe, section, context)
        places = (
            scramble(key, value_codes(comparison, field.values(part))) >> np.uint64(1) for part in parts
        )
        return packed_masks((low <= own) & (own < high) for own in places)

    try:
        return Matches(
            probe.layout, scans.scan(probe, context, "splitting rows", (split, key, pairing), match)
        )
    except BadRows as error:
        raise DataError(
            f"The split cannot read {split.by!r} in {probe.shards[0].entry.path!r}: {error}"
        ) from error


def value_codes(comparison: Comparison, values: np.ndarray | pa.Array) -> np.ndarray:
    """A uint64 for each value, which does not depend on the width or the unit that it is stored in.

    So 7, 7.0 and the text "7" have one code, and fall on the same side.
    """
    array = comparison.comparable(values)
    kind = array.type
    if t.is_null(kind):
        return np.full(len(array), _NULL, np.uint64)
    if t.is_large_binary(kind) or t.is_decimal(kind):
        code = _json_code if is_json(comparison.column.arrow_type) else _code
        encoded = array.dictionary_encode(null_encoding="encode")
        return np.array(list(map(code, encoded.dictionary.to_pylist())), np.uint64)[
            encoded.indices.to_numpy()
        ]
    numbers, nulls = to_tensor(array)
    if t.is_floating(kind):  # a whole number counts as the integer
        whole = (np.abs(numbers) < 2.0**63) & (numbers == np.floor(numbers))
        bits = np.where(np.isnan(numbers), np.nan, numbers).view(np.uint64)
        codes = np.where(whole, np.where(whole, numbers, 0).astype(np.int64).view(np.uint64), bits)
    else:
        nanoseconds = int(comparison.seconds * 10**9) if t.is_temporal(comparison.stored) else 1
        codes = numbers.astype(np.uint64) * np.uint64(max(nanoseconds, 1) % 2**64)
    return codes if nulls is None else np.where(nulls, np.uint64(_NULL), codes)


def _json_code(text: bytes | None) -> int:
    """The code that the value would have in a column of its own type."""
    value = text and json.loads(text)
    if isinstance(value, float) and not (abs(value) < 2.0**63 and value.is_integer()):
        return int(np.float64(value).view(np.uint64))
    if isinstance(value, int | float):
        return int(value) % 2**64
    return _code(value.encode(errors="surrogatepass") if isinstance(value, str) else text)


def _code(value: bytes | Decimal | None) -> int:
    if value is None:
        return _NULL
    if isinstance(value, Decimal):
        top, bottom = value.as_integer_ratio()
        return top % 2**64 if bottom == 1 else xxhash.xxh3_64_intdigest(f"{top}/{bottom}".encode())
    # A partition key's numbers become text when a word joins them, and must keep their sides.
    return int(value) % 2**64 if _INTEGER.fullmatch(value) else xxhash.xxh3_64_intdigest(value)
