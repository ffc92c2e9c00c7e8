"""A table's column mapping, under which its files know each field by a key and not by its name.

The key is a fixed physical name, or a field id. So a field can be renamed or dropped, at any depth, with no
file being rewritten. The table's schema has each field's key in its metadata.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from batchwire_server.formats.row_groups import types

MODES = {"name": b"delta.columnMapping.physicalName", "id": b"delta.columnMapping.id"}
"""For each mode, the item of a field's metadata that holds its key in Delta's own schema."""
_KEY, _FIELD_ID = b"key", b"PARQUET:field_id"
_DROPPED = "\0"  # starts the name of a stored field that the table has dropped, so that none can ask for it


def keyed(schema: pa.Schema, mode: str) -> pa.Schema:
    """Delta's schema with no metadata but the keys, so that it has the same bytes in every process."""

    def field(own: pa.Field, *, named: bool) -> pa.Field:
        inner = [field(child, named=pa.types.is_struct(own.type)) for child in types.children(own.type)]
        metadata = {_KEY: own.metadata[MODES[mode]]} if named else None
        return pa.field(
            own.name, types.rebuilt(own.type, inner) if inner else own.type, own.nullable, metadata
        )

    return pa.schema([field(own, named=True) for own in schema])


class Renaming(NamedTuple):
    """What the table calls the fields of one file."""

    columns: dict[str, str]
    """By stored name."""
    nested: dict[str, pa.DataType]
    """For each column with structs in it, its stored type with the table's names for their fields."""

    @classmethod
    def of(cls, stored: pa.Schema, table: pa.Schema, mode: str) -> "Renaming":
        """`table` is from `keyed`. Raises `ValueError` if the file was not written under that mapping."""
        fields = _renamed(list(stored), list(table), mode)
        if all(field.name.startswith(_DROPPED) for field in fields) and set(stored.names) & set(table.names):
            raise ValueError("its columns do not have the physical names that its table's log gives them")
        return cls(
            {old: new.name for old, new in zip(stored.names, fields, strict=True)},
            {f.name: f.type for f in fields if f.name in table.names and types.has_struct(f.type)},
        )

    def schema(self, stored: pa.Schema) -> pa.Schema:
        """With the table's names for the columns, but not for the fields in them."""
        return pa.schema([field.with_name(self.columns.get(field.name, _DROPPED)) for field in stored])


def _renamed(stored: Sequence[pa.Field], table: Sequence[pa.Field], mode: str) -> list[pa.Field]:
    """The fields of one struct, or a file's columns."""
    keys = [(f.metadata or {}).get(_FIELD_ID) if mode == "id" else f.name.encode() for f in stored]
    if stored and not any(keys):
        raise ValueError("it has no field ids, by which its table maps its columns")
    by_key = {field.metadata[_KEY]: field for field in table}
    return [
        pa.field(by_key[key].name, _renamed_type(field.type, by_key[key].type, mode))
        if key in by_key
        else field.with_name(_DROPPED + field.name)
        for field, key in zip(stored, keys, strict=True)
    ]


def _renamed_type(stored: pa.DataType, table: pa.DataType, mode: str) -> pa.DataType:
    if not types.has_struct(stored):
        return stored
    ours, theirs = types.children(stored), types.children(table)
    if pa.types.is_struct(stored) and pa.types.is_struct(table):
        return pa.struct(_renamed(ours, theirs, mode))
    if pa.types.is_struct(stored) or pa.types.is_struct(table) or len(ours) != len(theirs):
        raise ValueError("a column is not nested as its table's schema says")
    pairs = zip(ours, theirs, strict=True)
    return types.rebuilt(stored, [a.with_type(_renamed_type(a.type, b.type, mode)) for a, b in pairs])
