"""Reads whole lines, within the limits on their size, and parses them into columns.

`json.loads` says what a line means. pyarrow is many times quicker and needs no GIL, but guesses types in its
own way. So it is only ever given the types, and whatever it refuses or might round goes to `json.loads`.
"""

import codecs
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from pyarrow import types as t

from batchwire._shared.columns.json_text import is_json
from batchwire_server.base import limits
from batchwire_server.formats.jsonl import inference
from batchwire_server.formats.jsonl.structural_index import StructuralIndex
from batchwire_server.formats.row_groups import arrays, types
from batchwire_server.formats.row_groups.text_groups import BadLine
from batchwire_server.storage.streams import ByteStream

_NEWLINE, _BRACE = b"\n{"
MOST_CELLS = 1 << 21
"""The most cells parsed at once. A line has one for each of the file's keys, even those that it lacks."""
LONG_BYTES = 4 * limits.MIB
"""A line that goes on for less than this, beyond the end of a piece, cannot pass a limit."""


def pieces(stream: ByteStream, piece_bytes: int, path: str) -> Iterator[bytes]:
    """The rest of the stream. A piece ends with the line that reaches `piece_bytes`."""
    while data := stream.read(piece_bytes):
        if not data.endswith(b"\n"):
            data += stream.readline(LONG_BYTES)
        if len(data) >= LONG_BYTES and not data.endswith(b"\n"):
            data += stream.read(_bytes_left(stream, data[data.rfind(b"\n") + 1 :], path))
        yield data


def _bytes_left(stream: ByteStream, head: bytes, path: str) -> int:
    """The length of the rest of the line that starts with `head`, within the limits. The stream stays put.

    `json.loads` makes an object of each value and holds the GIL until the line's end. So a line's cost in
    memory, and to other jobs, follows the number of its values as much as its bytes.
    """
    lookahead, counter, nbytes, data = stream.lookahead(), _ValueCounter(), 0, head
    while data:
        nbytes += len(data)
        advice = "Is it JSON Lines, with one object on each line?"
        limits.enforce(nbytes, limits.LINE_BYTES, f"Bytes in a line of {path!r}", advice)
        advice += " Store arrays so large as parquet or npy."
        limits.enforce(counter.add(data), limits.LINE_VALUES, f"Values in a line of {path!r}", advice)
        data = b"" if data.endswith(b"\n") else lookahead.readline(limits.MIB)
    return nbytes - len(head)


class _ValueCounter:
    """Counts the commas and the opening brackets that lie outside strings, of which each value has one."""

    def __init__(self) -> None:
        self._count, self._in_string, self._escape = 0, False, b""

    def add(self, data: bytes) -> int:
        """Takes the next bytes of the line, and returns the count so far."""
        if b"\\" in (data := self._escape + data):
            data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if data.endswith(b"\\") else b""
        stretches = data.split(b'"')
        outside = b"".join(stretches[self._in_string :: 2])
        self._in_string ^= len(stretches) % 2 == 0
        self._count += sum(map(outside.count, b",[{"))
        return self._count


class Lines:
    """Some whole lines of a file, which are parsed together."""

    def __init__(self, data: bytes) -> None:
        self.data, raw = data, np.frombuffer(data, np.uint8)
        starts = np.append(0, np.flatnonzero(raw[:-1] == _NEWLINE) + 1)
        self.count = len(starts)
        """The number of lines, including blank ones."""
        self._objects = int(np.count_nonzero(raw[starts] == _BRACE))
        ends = np.append(starts[1:], len(data))
        others = (data[starts[line] : ends[line]] for line in np.flatnonzero(raw[starts] != _BRACE))
        self._usual = not any(line.strip(b" \t\r\n") for line in others)

    def narrowed(self, columns: int) -> Iterator["Lines"]:
        """The same lines, in runs that make no more than `MOST_CELLS` cells. Nested fields count too."""
        if self.count <= (most := max(1, MOST_CELLS // columns)):
            yield self
            return
        starts = np.flatnonzero(np.frombuffer(self.data, np.uint8)[:-1] == _NEWLINE)[most - 1 :: most] + 1
        for start, stop in pairwise([0, *starts.tolist(), len(self.data)]):
            yield Lines(self.data[start:stop])

    def objects(self, most: int = -1) -> dict[int, dict[str, Any]]:
        """Each line's object from `json.loads`, by line number. `most` limits the lines that are parsed."""
        found = {}
        for number, line in enumerate(self.data.split(b"\n", most)[: most if most >= 0 else None]):
            # Joining files leaves byte order marks in the middle.
            if not (line := line.removeprefix(codecs.BOM_UTF8)).strip(b" \t\r"):
                continue
            try:
                found[number] = json.loads(line.decode())
            except UnicodeDecodeError:
                raise BadLine(number, "is not UTF-8. Save the file as UTF-8") from None
            except (ValueError, RecursionError) as error:
                raise BadLine(number, f"is not JSON ({_cause(error)}). {self.advice(line)}") from None
            if type(found[number]) is not dict:
                raise BadLine(number, f"is not a JSON object. {self.advice(line)}")
        return found

    @staticmethod
    def advice(line: bytes) -> str:
        """What to do about a line that holds no object."""
        if line.lstrip().startswith(b"[") or line.strip() == b"{":
            return "The file seems to be one JSON document. Save its rows as an array of objects"
        if b"}\r{" in line:
            return "Its lines end in carriage returns alone. End them with line feeds"
        if line.lstrip().startswith((b"#", b"//", b"```")):
            return "JSON has no comments or fences, so remove that line"
        if b"\0" in line:
            return "If the file is UTF-16, save it as UTF-8"
        return "The file may be truncated or damaged. Mend or remove that line"

    def parsed(self, schema: pa.Schema, *, whole: bool) -> pa.RecordBatch | None:
        """Parse with pyarrow, and return None if it cannot. With `whole`, a key outside `schema` fails."""
        if not (self._usual and self._objects and len(schema)):
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(self.data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(self.data) + 1),
                pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error" if whole else "ignore"),
            )
            table.validate(full=True)
        except pa.ArrowException:
            return None
        return table.combine_chunks().to_batches()[0] if len(table) == self._objects else None

    def columns(self, schema: pa.Schema) -> dict[str, pa.Array]:
        """The columns of lines that the scan has already checked. Raises `BadLine`."""
        typed = [field for field in schema if not types.has_json(field.type)]
        batch = self.parsed(pa.schema([(field.name, _storage(field.type)) for field in typed]), whole=False)
        found = {}
        if batch is not None and not any(map(_may_be_rounded, batch.columns)):
            found = {field.name: arrays.conform(batch[field.name], field.type) for field in typed}
        if whole := [field.name for field in schema if is_json(field.type)]:
            found |= StructuralIndex(self.data).texts(whole)
        objects = self.objects() if len(found) < len(schema) else {}
        return {f.name: found[f.name] if f.name in found else _column(objects, f) for f in schema}


def _column(objects: dict[int, dict[str, Any]], field: pa.Field) -> pa.Array:
    def convert(values: list[dict[str, Any]]) -> pa.Array:
        cells = [inference.to_storage(each.get(field.name), field.type) for each in values]
        return arrays.conform(pa.array(cells, _storage(field.type)), field.type)

    errors = (pa.ArrowException, ValueError, OverflowError, TypeError)
    try:
        return convert(list(objects.values()))
    except errors:
        for number, each in objects.items():
            try:
                convert([each])
            except errors as error:
                problem = f"does not fit column {field.name!r}, which is {field.type}"
                raise BadLine(number, f"{problem}: {_conversion_problem(error)}") from None
        raise


def _conversion_problem(error: Exception) -> str:
    """Why a value could not be converted. pyarrow's own text is left out, as it quotes the value."""
    if isinstance(error, UnicodeError):
        return "it holds half of a surrogate pair"
    return str(error) if type(error) is ValueError else "it holds a value that this type has no room for"


def _storage(kind: pa.DataType) -> pa.DataType:
    """The type in which pyarrow can build these values. It gets lists of nulls wrong, so those are bools."""
    if t.is_list(kind):
        return pa.list_(_storage(kind.value_type))
    if t.is_struct(kind):
        return pa.struct([(field.name, _storage(field.type)) for field in kind])
    return pa.bool_() if t.is_null(kind) else kind.storage_type if is_json(kind) else kind


def _may_be_rounded(column: pa.Array) -> bool:
    floats = (leaf for leaf in arrays.leaves(column) if t.is_floating(leaf.type))
    return any((np.abs(leaf.to_numpy(zero_copy_only=False)) >= inference.EXACT).any() for leaf in floats)


def _cause(error: Exception) -> str:
    return (
        f"{error.msg}, at character {error.colno:,}"
        if isinstance(error, json.JSONDecodeError)
        else str(error)[:80]
    )
