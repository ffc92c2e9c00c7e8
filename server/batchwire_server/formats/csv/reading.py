"""A dataset of CSV files."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from batchwire import Csv, DataError
from batchwire._shared.columns import unknown_column
from batchwire_server.formats.csv import values
from batchwire_server.formats.csv.records import Dialect, Records, filled_rows
from batchwire_server.formats.csv.values import Form
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.header import schema_from_text, schema_to_text
from batchwire_server.formats.row_groups.text_groups import UTF8, TextGroupReader, text_of
from batchwire_server.storage.streams import ByteStream


class CsvReader(TextGroupReader):
    format, title = "csv", "CSV"

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        super().__init__(_typed(shards, context), context)

    def pieces(self, shard: Shard, stream: ByteStream, part_bytes: int) -> Iterator[bytes]:
        header = shard.header
        return Dialect(*header["dialect"]).pieces(
            text_of(shard, stream), shard.entry.path, header["start"][1]
        )

    def parse(self, shard: Shard, data: bytes, schema: pa.Schema) -> Iterator[tuple[Arrays, int]]:
        header, dialect = shard.header, Dialect(*shard.header["dialect"])
        places = _places(header["stored"])
        wanted = [places[name] for name in schema.names]
        columns = Records(data, dialect).columns(len(places), () if header["blanks"] else wanted)
        if header["blanks"]:
            filled = filled_rows(columns)
            columns = [
                columns[place] if filled is None else columns[place].filter(filled) for place in wanted
            ]
        semicolons = dialect.delimiter == ";"
        arrays = {
            field.name: values.converted(column, field.type, semicolons=semicolons)
            for field, column in zip(schema, columns, strict=True)
        }
        yield arrays, 0  # the scan has found any bad line, so none need be counted


@functools.lru_cache(64)
def _places(schema: str) -> dict[str, int]:
    return {name: place for place, name in enumerate(schema_from_text(schema).names)}


def _typed(shards: Sequence[Shard], context: OpenContext) -> list[Shard]:
    """The shards with the dataset's types in their schemas. Their schemas of text are kept as "stored"."""
    own_forms = [_forms_of(shard) for shard in shards]
    kinds = _types(shards, own_forms, context)
    text_of_schema = functools.cache(lambda names: schema_to_text(pa.schema([(n, kinds[n]) for n in names])))
    typed = []
    for shard, forms in zip(shards, own_forms, strict=True):
        if not any(shard.header["rows"]):  # such a file may lack even a header
            forms = dict.fromkeys(kinds, values.NONE)
        names = tuple(name for name in forms if name in kinds)
        nulls = "".join(_nulls(forms[name], kinds[name]) for name in names)
        changes = {"schema": text_of_schema(names), "nulls": nulls, "stored": shard.header["schema"]}
        typed.append(replace(shard, header=shard.header | changes))
    return typed


def _forms_of(shard: Shard) -> dict[str, Form]:
    """Each column's forms. Raises `ValueError` or `TypeError` for a header that no scan could have given."""
    header = shard.header
    Csv(delimiter=Dialect(*header["dialect"]).delimiter or "", encoding=header.get("encoding", UTF8))
    return dict(zip(_places(header["schema"]), map(Form, header["forms"]), strict=True))


def _nulls(forms: Form, kind: pa.DataType) -> str:
    nulls = Form.EMPTY if pa.types.is_string(kind) else values.NULLS
    return "a" if forms in nulls else "s" if forms & nulls else "n"


def _types(
    shards: Sequence[Shard], own_forms: Sequence[dict[str, Form]], context: OpenContext
) -> dict[str, pa.DataType]:
    """Each column's type. One with neither a name nor a value, as trailing delimiters make, is left out."""
    forms: dict[str, Form] = {}
    kept, without_semicolons = set[str](), set[str]()
    with_rows = any(any(shard.header["rows"]) for shard in shards)
    for shard, own in zip(shards, own_forms, strict=True):
        if with_rows and not any(shard.header["rows"]):
            continue
        unnamed = set(shard.header["unnamed"])
        for place, (name, found) in enumerate(own.items()):
            forms[name] = forms.get(name, values.NONE) | found
            if place not in unnamed or found not in Form.EMPTY:
                kept.add(name)
        if shard.header["dialect"][0] != ";":
            without_semicolons.update(own)
    given, path = Csv(**shards[0].header["options"]).types or {}, shards[0].entry.path
    for name in given.keys() - forms.keys():
        raise DataError(f"Check the names in `types`. {unknown_column(name, forms, repr(path))}")
    _refuse_unclear_numbers({n: forms[n] for n in forms if n not in without_semicolons}, path, context)
    return {
        name: values.type_named(given[name])
        if name in given
        else values.type_for(found, semicolons=name not in without_semicolons)
        for name, found in forms.items()
        if name in kept
    }


def _refuse_unclear_numbers(forms: dict[str, Form], path: str, context: OpenContext) -> None:
    """In files with semicolons, 1,234 and 1.234 may each be a thousand times what they seem."""
    numbers = {name: found & ~(values.NULLS | Form.INTEGER) for name, found in forms.items()}
    commas = any(found & Form.COMMA and not found & Form.TEXT for found in numbers.values())
    for name, found in numbers.items():
        if name not in (context.columns or [name]) or found & Form.TEXT:
            continue
        if found == Form.THOUSANDS or (commas and found & Form.DECIMAL):
            mark = "comma" if found == Form.THOUSANDS else "point"
            raise DataError(
                f"In column {name!r} of {path!r}, a {mark} may mark decimals or thousands. "
                f'For decimals, pass Csv(types={{"{name}": "float64"}}). Otherwise pass "string", or save it '
                f"without the {mark}s."
            )
