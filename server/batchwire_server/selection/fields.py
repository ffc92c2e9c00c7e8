"""Names such as "meta.lang", which mean a field of a struct column unless a column is called just that."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import DataError, NotFound
from batchwire._shared.columns import Column, Kind, Rows, Values, unknown_column
from batchwire._shared.columns.from_arrow import plain
from batchwire._shared.columns.json_text import JSON, NotJson, is_json, json_array, parsed
from batchwire_server.formats import OpenContext, Reader


def stored_column(open_reader: Callable[[OpenContext], Reader], context: OpenContext, name: str) -> str:
    """The column that a name reads. If there is none, it is the name, and opening that will say so."""
    prefix = name
    while "." in name and prefix:
        with suppress(NotFound):
            open_reader(replace(context, columns=(prefix,), ragged=frozenset(), comparing=True))
            return prefix
        prefix = prefix.rpartition(".")[0]
    return name


class NamedField:
    """A column, or a field in one. Where a struct is null, so are its fields.

    A field of JSON is JSON too, and is null in each row that lacks it. With `by_text`, a name that
    ends at a whole cell of JSON gives the cell's text.
    """

    def __init__(self, name: str, columns: Sequence[Column], *, by_text: bool = False) -> None:
        roots = (column for column in columns if name == column.name or name.startswith(column.name + "."))
        if (root := max(roots, key=lambda column: len(column.name), default=None)) is None:
            raise unknown_column(name, [column.name for column in columns], "the rows")
        self._root, self._path = root.name, list[str]()
        self.column, rest = root, name[len(root.name) + 1 :]
        while rest and not is_json(self.column.arrow_type):
            fields = _fields_of(self.column)
            fitting = [field for field in fields if rest == field or rest.startswith(field + ".")]
            if not fitting:
                raise unknown_column(rest, fields, f"the fields of {self.column.name!r}")
            self._path.append(step := max(fitting, key=len))
            self.column = replace(fields[step], name=f"{self.column.name}.{step}")
            rest = rest[len(step) + 1 :]
        if by_text and not rest and is_json(self.column.arrow_type):
            self.column = replace(self.column, arrow_type=pa.large_string())
        self._in_json, self.holds_json = rest, is_json(self.column.arrow_type)
        if rest:
            self.column = Column(name, Kind.ARROW, arrow_type=JSON)

    def values(self, rows: Rows) -> Values:
        values = rows[self._root]
        for step in self._path:
            if isinstance(values, np.ndarray):
                values = np.ascontiguousarray(values[step])
            else:
                struct = plain(values)
                values = struct.flatten()[struct.type.get_field_index(step)]
        if not self.holds_json:
            return values
        try:
            return json_array(_at(value, self._in_json) for value in parsed(values))
        except NotJson as error:
            raise DataError(f"Column {self._root!r} {error}, so it cannot be compared. Rewrite it.") from None


def _at(value: Any, name: str) -> Any:
    """What a dotted name leads to. As among columns, a key may have dots of its own, and the longest wins."""
    while name:
        key = name if isinstance(value, dict) else ""
        while key and key not in value:
            key = key.rpartition(".")[0]
        if not key:
            return None
        value, name = value[key], name[len(key) + 1 :]
    return value


def _fields_of(column: Column) -> dict[str, Column]:
    kind, dtype = getattr(column.arrow_type, "storage_type", column.arrow_type), column.dtype
    if kind is not None and pa.types.is_struct(kind):
        return {field.name: Column(field.name, Kind.ARROW, arrow_type=field.type) for field in kind}
    names = dtype.names if column.kind is Kind.DENSE and not column.shape else None
    return {name: Column(name, Kind.DENSE, dtype[name].base, dtype[name].shape) for name in names or ()}
