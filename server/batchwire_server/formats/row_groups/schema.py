"""One set of columns for all of a dataset's shards, from their headers alone."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, unknown_column
from batchwire._shared.columns.arrow_types import is_tensor
from batchwire._shared.columns.json_text import is_json
from batchwire._shared.data.rules import Rules
from batchwire_server.base import limits
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups import types
from batchwire_server.formats.row_groups.column_mapping import Renaming
from batchwire_server.formats.row_groups.header import PYARROW_ERRORS, schema_from_text, wrap_errors
from batchwire_server.formats.row_groups.partitions import Partitions, logged_values
from batchwire_server.storage import Entry


class _StoredType(NamedTuple):
    """The type in which some shards store a column, and whether it has nulls there."""

    type: pa.DataType
    nulls: str
    """A letter, as in a header's `nulls`, or [e]mpty for shards with no rows."""


StoredTypes = dict[_StoredType, int]
"""Each type in which a column is stored, with the number of a shard that stores it so."""


class _SchemaGroup:
    """The shards that share a schema and a pattern of nulls. Thousands of shards make only a few."""

    def __init__(self, stored: pa.Schema, nulls: str, table: pa.Schema | None, mapping: str) -> None:
        self.renaming = Renaming.of(stored, table, mapping) if mapping else None
        if self.renaming and table is not None:
            stored = self.renaming.schema(stored)
            table = pa.schema([(field.name, types.served(field.type)) for field in table])  # without the keys
        self.stored, self.nulls, self.table = stored, nulls, table
        self.shards: list[int] = []

    @property
    def names(self) -> list[str]:
        return (self.stored if self.table is None else self.table).names

    def find(self, name: str, path: str) -> _StoredType | None:
        places = self.stored.get_all_field_indices(name)
        if not places or (self.table is not None and name not in self.table.names):
            return None
        field = self.stored.field(places[0])
        what = f"Levels of nesting in column {name!r} of {path!r}"
        advice = "Flatten it, or leave it out of `columns`."
        limits.enforce(types.depth(field.type), limits.NESTING_DEPTH, what, advice)
        if len(places) > 1 or types.repeats_a_name(field.type):
            raise DataError(
                f"{path!r} uses one name twice for column {name!r}, or for fields in it. "
                f"Rewrite the shard with distinct names, or leave {name!r} out of `columns`."
            )
        kind = types.declared(field)
        if self.table is not None and not is_tensor(kind):
            kind = self.table.field(name).type
        return _StoredType(kind, self.nulls[places[0]])


class UnifiedSchema:
    """The columns of a dataset, each with a type that holds every shard's values."""

    schemaless = False
    """Whether a shard's columns follow from its rows, so that one which it lacks is null."""

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        self._shards, self._context = shards, context
        self._schema_groups = _schema_groups(shards)
        self._partitions = Partitions(list(map(_partitioned_entry, shards)))
        self.constants: list[dict[str, pa.Scalar]] = [{} for _ in shards]
        """Each shard's partition values, and its nulls for columns that it lacks. Where the file stores a
        key too, the file counts."""
        self.stored: list[pa.Schema] = [None] * len(shards)
        self.renamings: dict[int, Renaming] = {}
        """For the shards of a table with column mapping. Their `stored` schemas have the columns renamed."""
        for group in self._schema_groups:
            for shard in group.shards:
                self.stored[shard] = group.stored
            if group.renaming:
                self.renamings |= dict.fromkeys(group.shards, group.renaming)

        in_files = [name for group in self._schema_groups for name in group.names]
        known = dict.fromkeys([*in_files, *self._partitions.keys])
        names = context.columns or list(dict.fromkeys([*in_files, *self._partitions.default_keys]))
        for name in names:
            if name not in known:
                raise unknown_column(name, known, repr(self._path(0)))
        if not names and (not self.schemaless or any(any(shard.header["rows"]) for shard in shards)):
            raise DataError(f"{self._path(0)!r} has no columns.")
        self._refuse_problems(names)
        self.columns = tuple(map(self._column, names))
        self.date_partitions = frozenset(self._partitions.dates.difference(in_files))
        flat = {
            f"Column {field.name!r} holds Ray tensors whose pickled shape cannot be read. Its rows "
            f"are flat: give them their shape in a Map, or in the trainer."
            for group in self._schema_groups
            for field in group.stored
            if types.loses_shape(field) and field.name in names
        }
        self.warnings = sorted(flat)

    def _refuse_problems(self, names: Sequence[str]) -> None:
        for shard in self._shards:
            for name, problem in shard.header.get("problems", {}).items():
                if name in names:
                    raise DataError(
                        f"Column {name!r} of {shard.entry.path!r} {problem}. "
                        f"Rewrite the shard, or leave {name!r} out of `columns`."
                    )

    def _path(self, shard: int) -> str:
        return self._shards[shard].entry.path

    def _column(self, name: str) -> Column:
        found = self._stored_types(name)
        kind = self._unified(name, found)
        if (
            is_json(kind)
            and self._context.comparing
            and self._context.rules == Rules.V1
            and not self.schemaless
        ):
            kind = kind.storage_type  # whose text was compared
        nulls = {"a" if pa.types.is_null(s.type) and s.nulls != "e" else s.nulls for s in found}
        dense = types.dense_form(kind)
        if dense and nulls <= {"n", "e"}:
            column = Column(name, Kind.DENSE, *dense, arrow_type=kind)
            what = f"Bytes in a row of column {name!r} of {self._path(0)!r}"
            limits.enforce(column.row_bytes, limits.ROW_BYTES, what, "Store smaller rows.")
            return column
        # Statistics count an empty list, or a struct's null field, as a null.
        counted = bool(dense) or not types.children(kind)
        return Column(name, Kind.ARROW, arrow_type=kind, has_nulls=counted and bool(nulls & {"s", "a"}))

    def _stored_types(self, name: str) -> StoredTypes:
        found: StoredTypes = {}
        lacking = []
        values = self._partitions.values(name) if name in self._partitions.keys else {}
        nulls_allowed = self.schemaless or self._context.null_missing
        for group in self._schema_groups:
            if stored := group.find(name, self._path(group.shards[0])):
                found.setdefault(stored, group.shards[0])
                continue
            for shard in group.shards:
                if group.table is not None and name in group.table.names:  # a partition, or added since
                    logged = logged_values(self._shards[shard].header["partition"], group.table)
                    value = logged.get(name, pa.scalar(None, group.table.field(name).type))
                elif shard in values or nulls_allowed:
                    value = values.get(shard, pa.scalar(None))
                else:
                    lacking.append(shard)
                    continue
                self.constants[shard][name] = value
                nulls = "n" if value.is_valid else "a" if any(self._shards[shard].header["rows"]) else "e"
                found.setdefault(_StoredType(value.type, nulls), shard)
        if lacking:
            raise DataError(
                f"Shard {self._path(min(lacking))!r} has no column {name!r}, but "
                f"{self._path(min(found.values()))!r} has. Add it, leave {name!r} out of `columns`, or pass "
                'missing_columns="null".'
            )
        return found

    def _unified(self, name: str, found: StoredTypes) -> pa.DataType:
        # A writer has to guess the type of a column with no values, so that guess binds nobody.
        binding = [s for s in found if s.nulls != "e" and (s.nulls != "a" or types.children(s.type))]
        first, *waiting = binding or found
        kind, loosely = first.type, name in self._context.cast
        while waiting:  # two types may fit only once a third has widened them
            incompatible = []
            for stored in waiting:
                if (wider := types.common(kind, stored.type, loosely=loosely)) is not None:
                    kind = wider
                elif binding:
                    incompatible.append(stored)
            if len(incompatible) == len(waiting):
                odd = incompatible[0]
                other = next((s for s in binding if types.common(s.type, odd.type) is None), first)
                numbers = types.common(odd.type, other.type, loosely=True) == pa.float64()
                advice = f"Add ops.Cast({name!r}, 'float64'), rewrite" if numbers else "Rewrite"
                raise DataError(
                    f"Shard {self._path(found[odd])!r} stores column {name!r} as {odd.type}, but "
                    f"{self._path(found[other])!r} stores it as {other.type}, and neither type holds the "
                    f"other exactly. {advice} one of them, or leave {name!r} out of `columns`."
                )
            waiting = incompatible
        return kind


def _partitioned_entry(shard: Shard) -> Entry:
    """The folders inside a table with column mapping may bear any of a column's past or physical names."""
    entry = shard.entry
    if "mapping" not in shard.header:
        return entry
    return entry._replace(path=entry.root + entry.base_name, name=entry.base_name)


def _schema_groups(shards: Sequence[Shard]) -> list[_SchemaGroup]:
    schemas: dict[str, pa.Schema] = {}
    groups: dict[tuple[str, str, str, str], _SchemaGroup] = {}
    for number, shard in enumerate(shards):
        try:
            text, nulls, rows, size = (shard.header[key] for key in ("schema", "nulls", "rows", "bytes"))
            for each in filter(None, (text, table := shard.header.get("table", ""))):
                if each not in schemas:
                    schemas[each] = schema_from_text(each)
            counts_fit = all(type(count) is int and count >= 0 for count in [*rows, size])
            if (
                not counts_fit
                or type(rows) is not list
                or len(nulls) != len(schemas[text])
                or nulls.strip("nsau")
            ):
                raise ValueError("its counts do not fit its schema")
        except (*PYARROW_ERRORS, KeyError, TypeError, AttributeError) as error:
            raise DataError(
                f"The manifest's record of {shard.entry.path!r} is damaged ({error}). "
                "Run `batchwire index` again."
            ) from error
        key = text, nulls if any(rows) else "e" * len(nulls), table, shard.header.get("mapping", "")
        if key not in groups:
            with wrap_errors("part of a table", shard.entry.path):
                groups[key] = _SchemaGroup(schemas[text], key[1], schemas.get(table), key[3])
        groups[key].shards.append(number)
    return list(groups.values())
