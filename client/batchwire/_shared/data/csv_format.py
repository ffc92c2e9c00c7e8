"""The arguments of the CSV format."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwire._shared import checks as check

_TYPE = re.compile(
    r"string|bool|u?int(8|16|32|64)|float(32|64)|date32|timestamp\[(s|ms|us|ns)(, tz=[\w/:+-]+)?\]"
)
_SPELLINGS = {
    "str": "string",
    "object": "string",
    "large_string": "string",
    "int": "int64",
    "float": "float64",
    "double": "float64",
    "date": "date32",
    "date32[day]": "date32",
    "datetime64[D]": "date32",
    "datetime": "timestamp[us]",
    "timestamp": "timestamp[us]",
}


@dataclass(frozen=True, kw_only=True)
class Csv:
    """The format of CSV and TSV files: `Csv(delimiter=";", types={"day": "date32"})`.

    With no `delimiter`, each file's is found from its first lines. `skip_rows` counts the lines above the
    table. With `header=False` the columns are named "0", "1" and so on. `types` gives some columns a type,
    and the others' follow from all their values.
    """

    delimiter: str | None = None
    header: bool = True
    skip_rows: int = 0
    types: Mapping[str, Any] | None = field(default=None, hash=False)
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.delimiter is not None:
            mark = check.text("delimiter", self.delimiter)
            if len(mark) > 1 or not mark.isascii() or mark in '"\r\n\0':
                raise ValueError(f"delimiter must be one ASCII character, such as ';', not {mark!r}.")
        if not isinstance(self.types, Mapping | None):
            raise TypeError(f'types must be a dict, such as {{"zip": "string"}}, not {self.types!r}.')
        if not isinstance(self.header, bool | np.bool_):  # to pandas, header=0 means that there is one
            raise TypeError(f"header must be True or False, not {self.header!r}. See skip_rows too.")
        types = {check.text("Each key of types", name): kind for name, kind in (self.types or {}).items()}
        check.freeze(
            self,
            header=bool(self.header),
            skip_rows=check.integer("skip_rows", self.skip_rows),
            types={name: _type_name(name, types[name]) for name in sorted(types)} or None,
            encoding=_encoding_name(check.text("encoding", self.encoding)),
        )


def _type_name(column: str, kind: Any) -> str:
    """The one spelling of a type that is given by name, or as Python's, numpy's or Arrow's."""
    name = kind.__name__ if isinstance(kind, type) else str(kind)
    if name == "float" and not isinstance(kind, str | type):  # Arrow's name for its float32
        return "float32"
    name = _SPELLINGS.get(name, name.replace("datetime64", "timestamp"))
    if not _TYPE.fullmatch(name):
        raise ValueError(
            f'types[{column!r}] must be "string", "bool", an integer type such as "int64", "float32", '
            f'"float64", "date32", or a timestamp such as "timestamp[ms, tz=UTC]", not {kind!r}.'
        )
    return name


def _encoding_name(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ValueError(f'encoding must be a text encoding, such as "cp1252", not {encoding!r}.') from None
    return codecs.lookup(encoding).name.removesuffix("-sig")  # a byte order mark is always passed over
