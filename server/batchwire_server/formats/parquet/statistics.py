"""What a row group's statistics prove about a column. When in doubt, they prove nothing."""

import numpy as np
import pyarrow as pa
from pyarrow import types as t

from batchwire._shared.columns import Column
from batchwire._shared.columns.arrow_types import is_any_list
from batchwire_server.formats.capabilities import Bounds
from batchwire_server.formats.parquet.footer import Footer, null_count
from batchwire_server.formats.parquet.thrift import ColumnChunk
from batchwire_server.formats.row_groups import arrays, types

_UNCUT_BYTES = 16  # no writer truncates its statistics to fewer
_DTYPES = {"BOOLEAN": "?", "INT32": "<i4", "INT64": "<i8", "FLOAT": "<f4", "DOUBLE": "<f8"}


def of_chunk(footer: Footer, group: int, column: Column) -> Bounds:
    """For a column that is not nested."""
    leaf, stored = footer.leaves[column.name][0], types.served(footer.schema.field(column.name).type)
    chunk = footer.groups[group].chunks[leaf.number]
    nulls = null_count(leaf, chunk)
    if nulls == footer.rows[group] or t.is_null(stored):
        return Bounds(values=False)
    try:
        return Bounds(_ends(chunk, leaf.physical, stored, column.arrow_type), nulls=nulls != 0)
    except pa.ArrowException:  # they do not fit the type
        return Bounds(nulls=nulls != 0)


def _ends(chunk: ColumnChunk, physical: str, stored: pa.DataType, target: pa.DataType) -> pa.Array | None:
    low, high = chunk.low, chunk.high
    is_text = stored in (pa.string(), pa.large_string())
    is_bytes = is_text or stored in (pa.binary(), pa.large_binary())
    if not isinstance(low, bytes) or not isinstance(high, bytes):
        return None
    if not chunk.ordered and (is_bytes or t.is_unsigned_integer(stored)):
        return None
    if is_bytes:
        # A maximum may be cut short, and not every writer then rounds it up. No byte of UTF-8 is 0xff.
        if len(high) >= _UNCUT_BYTES and not chunk.high_is_exact:
            return pa.array([low, high + b"\xff"], pa.binary()) if is_text else None
        return pa.array([low, high], pa.binary())
    dtype = np.dtype(_DTYPES.get(physical, "V0"))
    if not dtype.itemsize == len(low) == len(high) > 0:
        return None
    raw = pa.array(np.frombuffer(low + high, dtype))
    if t.is_integer(stored) and stored.bit_width < raw.type.bit_width:
        return arrays.conform(raw.cast(stored), target)
    if t.is_primitive(stored) and stored.bit_width == raw.type.bit_width:
        return arrays.conform(raw.view(stored), target)
    return None


def elements(footer: Footer, group: int, name: str) -> int | None:
    """How many elements a list of numbers has in all, if the footer shows that, and that none is null."""
    kind, leaf = types.served(footer.schema.field(name).type), footer.leaves[name][0]
    chunk = footer.groups[group].chunks[leaf.number]
    levels = chunk.levels  # ..., empty lists, null elements if there can be any, and real elements
    if not is_any_list(kind) or len(levels) < 2 or sum(levels) != chunk.values:
        return None
    return None if kind.value_field.nullable and levels[-2] else levels[-1]
