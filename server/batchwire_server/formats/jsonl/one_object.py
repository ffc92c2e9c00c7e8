"""Files named .json whose one line is a whole table, and would pass for one row of JSON Lines."""

from collections.abc import Sequence

import pyarrow as pa

from batchwire._shared.columns.json_text import is_json
from batchwire_server.formats import Shard, extension_of
from batchwire_server.formats.jsonl.scanning import is_array
from batchwire_server.formats.row_groups.header import schema_from_text


def table_in_one_object(shards: Sequence[Shard]) -> str | None:
    """Find `{"data": [...]}`, or what pandas' `to_json` writes. Many objects of other shapes are rows."""
    if not all(map(_is_one_object, shards)):
        return None
    for shard in shards:
        kinds = schema_from_text(shard.header["schema"]).types
        nested = list(filter(_is_nested, kinds))
        if nested and (len(shards) == 1 or len(nested) == len(kinds) or any(map(_may_hold_rows, nested))):
            return (
                f"{shard.entry.path!r} holds one object, and the rows may be those inside it. If so, save "
                'them as an array of objects, as to_json(orient="records") does. If each file is one row, '
                'pass format="jsonl".'
            )
    return None


def _is_one_object(shard: Shard) -> bool:
    is_named_json = extension_of(shard.entry.name, under_compression=True) == "json"
    return is_named_json and sum(shard.header["rows"]) == 1 and not is_array(shard)


def _is_nested(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) or is_json(kind)


def _may_hold_rows(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return is_json(kind) or (is_list and _is_nested(kind.value_type))
