"""Hugging Face's `ClassLabel` columns, whose names each shard keeps in its schema's metadata.

Shards must agree on the numbering, unless the dataset fixes `classes`. Stored numbers are then changed as
they are decoded, so that filters, splits and weights see only the new ones.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns.arrow_types import is_any_list
from batchwire._shared.columns.from_arrow import list_elements
from batchwire._shared.data.rules import Rules
from batchwire._shared.position import short_hash
from batchwire_server.formats import Format
from batchwire_server.formats.classes import Classes, FieldPath, Numbering, clash, merged
from batchwire_server.formats.reader import CLASS_NAMES, OpenContext, Shard
from batchwire_server.formats.rescanning import rescanned
from batchwire_server.formats.row_groups.header import deflated, inflated

Numberings = dict[FieldPath, Numbering]
"""One shard's numberings."""
Tables = dict[FieldPath, np.ndarray]
"""For each of a shard's fields whose numbers change, the new number of each stored one."""


def class_header(schema: pa.Schema) -> dict[str, str]:
    """The header item that names a shard's classes. Its text is empty if the shard has no `ClassLabel`."""
    metadata = (schema.metadata or {}).get(b"huggingface", b"")
    if b"ClassLabel" not in metadata:
        return {CLASS_NAMES: ""}
    try:
        found = list(_labels_in(json.loads(metadata)["info"]["features"], pa.struct(schema), ()))
    except (ValueError, TypeError, LookupError, RecursionError):  # it is not as `datasets` writes it
        found = []
    return {CLASS_NAMES: deflated(json.dumps(found).encode()) if found else ""}


def _labels_in(feature: Any, kind: pa.DataType, path: FieldPath) -> Iterator[tuple[FieldPath, list[str]]]:
    """Each `ClassLabel` field and its names. Only integers count, as metadata outlives a cast."""
    while is_any_list(kind) or pa.types.is_dictionary(kind):
        kind = kind.value_type
    if isinstance(feature, list):
        yield from _labels_in(feature[0], kind, path)
    elif not isinstance(feature, dict):
        return
    elif feature.get("_type") == "ClassLabel":
        names = feature.get("names") or ()
        if names and pa.types.is_integer(kind):
            yield path, list(map(str, names))
    elif isinstance(feature.get("_type"), str):
        yield from _labels_in(feature.get("feature"), kind, path)
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from _labels_in(feature.get(field.name), field.type, (*path, field.name))


@functools.lru_cache(16)
def _parsed(text: str) -> Numberings:
    found = json.loads(inflated(text)) if text else ()
    return {tuple(map(str, path)): tuple(map(str, names)) for path, names in found}


class ClassLabels:
    """Checks that the shards number their classes alike, or maps their numbers to those of `classes`."""

    def __init__(
        self,
        format: Format,
        shards: Sequence[Shard],
        schemas: Sequence[pa.Schema],
        served: Sequence[str],
        context: OpenContext,
    ) -> None:
        """`schemas` are the shards' own. They must agree only on the columns that are `served`."""
        self._shards, self._texts = shards, _texts(format, shards, context)
        self._firsts: dict[str, int] = {}
        """Each distinct text, with a shard that has it. Thousands of shards have only a few."""
        self._counted = [n for n, shard in enumerate(shards) if any(shard.header["rows"])] or [0]
        for number in self._counted:
            self._firsts.setdefault(self._texts[number], number)
        by_field: dict[FieldPath, dict[str, Numbering]] = {}
        for text in self._firsts:
            for path, names in _parsed(text).items():
                by_field.setdefault(path, {})[text] = names
        self._tables: dict[str, Tables] = {}
        numberings, fixed = {}, _fields_to_fix(by_field, context.classes) if context.classes else []
        for path, stored in by_field.items():
            longest, conflict = merged(stored)
            if context.classes and path in fixed:
                numberings[path] = context.classes
                self._renumber(path, stored, context.classes, schemas)
            elif not (conflict and path[0] in served and context.rules > Rules.V1):
                numberings[path] = () if conflict else longest
            else:
                first, second, how = conflict
                raise DataError(clash(f"Shards {self._path(first)!r}", repr(self._path(second)), how, path))
        self._keys = {
            text: short_hash([[path, table.tolist()] for path, table in tables.items()])
            for text, tables in self._tables.items()
        }
        change = short_hash(list(map(self.key, range(len(shards))))) if self._tables else ""
        self.classes = Classes(numberings, change)

    def key(self, shard: int) -> str:
        """Empty if the shard's numbers are served as they are stored, and else a hash of the change."""
        return self._keys.get(self._texts[shard], "")

    def tables(self, shard: int) -> Tables:
        return self._tables.get(self._texts[shard], {})

    def _path(self, text: str) -> str:
        return self._shards[self._firsts[text]].entry.path

    def _renumber(
        self, path: FieldPath, stored: dict[str, Numbering], classes: Numbering, schemas: Sequence[pa.Schema]
    ) -> None:
        numbers, column = {name: number for number, name in enumerate(classes)}, ".".join(path)
        changing = {text: names for text, names in stored.items() if names != classes[: len(names)]}
        for text, names in changing.items():
            if len(set(names)) < len(names):
                raise DataError(
                    f"{self._path(text)!r} gives two classes of {column!r} one name, so `classes` cannot "
                    "tell them apart. Leave `classes` out, or rewrite the shard with distinct names."
                )
            self._tables.setdefault(text, {})[path] = np.array([numbers[name] for name in names], np.int64)
        for number in self._counted if changing else ():
            where = self._shards[number].entry.path
            unnamed = self._texts[number] not in stored and path[0] in schemas[number].names
            if unnamed or f"/{path[0]}=" in where:
                problem = "does not name its classes" if unnamed else "is in a partition by that column"
                raise DataError(
                    f"`classes` renumbers {column!r}, but {where!r} {problem}, so its numbers cannot be "
                    "changed. Leave `classes` out, or write the shard again with `datasets`."
                )


def _texts(format: Format, shards: Sequence[Shard], context: OpenContext) -> list[str]:
    """Each header's classes. Release 0.1 stored none, so its manifests and cached headers need the files."""

    def read(some: Sequence[Shard]) -> list[str]:
        some = rescanned(
            some, context, outdated=lambda s: CLASS_NAMES not in s.header, describe=format.describe
        )
        return [str(shard.header[CLASS_NAMES]) for shard in some]

    if context.classes or any(read(shards[:1])):  # so that data with no classes pays for one header only
        return read(shards)
    return [str(shard.header.get(CLASS_NAMES, "")) for shard in shards]


def _fields_to_fix(by_field: Mapping[FieldPath, dict[str, Numbering]], classes: Numbering) -> list[FieldPath]:
    """The fields that `classes` applies to: those with exactly these classes, or else with no others."""
    given = set(classes)
    held = {path: set[str]().union(*stored.values()) for path, stored in by_field.items()}
    fixed = [path for path in held if held[path] == given] or [path for path in held if held[path] <= given]
    if held and not fixed:
        nearest = max(held, key=lambda path: len(held[path] & given))
        raise DataError(
            f"Column {'.'.join(nearest)!r} has the class {min(held[nearest] - given)!r}, which `classes` "
            "does not name. Add it. To leave its rows out, use a filter."
        )
    return fixed


def renumbered(array: pa.Array, fields: Sequence[str], table: np.ndarray) -> pa.Array:
    """Map the labels, which `fields` lead to, through `table`. Nulls and negative numbers stay."""
    kind = array.type
    validity = array.is_valid().buffers()[1] if array.null_count else None
    if is_any_list(kind):
        elements, bounds = list_elements(array)
        buffers = [validity]
        if not pa.types.is_fixed_size_list(kind):
            buffers.append(pa.py_buffer(bounds.astype("i8" if pa.types.is_large_list(kind) else "i4")))
        children = [renumbered(elements, fields, table)]
        return pa.Array.from_buffers(kind, len(array), buffers, children=children)
    if fields:
        children = [
            renumbered(child, fields[1:], table) if field.name == fields[0] else child
            for field, child in zip(kind, array.flatten(), strict=True)
        ]
        return pa.Array.from_buffers(kind, len(array), [validity], children=children)
    stored = array.cast(pa.int64()).fill_null(-1).to_numpy()
    if stored.max(initial=-1) >= len(table):
        raise ValueError(f"it holds a number that none of its {len(table):,} classes has")
    numbers = np.where(stored < 0, stored, table[np.maximum(stored, 0)])
    return pa.Array.from_buffers(pa.int64(), len(array), [validity, pa.py_buffer(numbers)]).cast(kind)
