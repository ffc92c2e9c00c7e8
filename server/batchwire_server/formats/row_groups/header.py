"""What a shard of row groups stores in its header, so that a dataset's columns follow from headers alone."""

import base64
import functools
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from batchwire import DataError
from batchwire_server.base import limits

PYARROW_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError)
_VALUES = re.compile(r"""(?<!\w)(?:b?['"].*['"]|[-+]?\d[\w.+-]*)""", re.DOTALL)


def without_values(message: str) -> str:
    """A library's message without its numbers and quotations, which may be cells that an op is to hide."""
    return _VALUES.sub("_", message)


@contextmanager
def wrap_errors(format: str, path: str, column: str | None = None) -> Iterator[None]:
    """Turn pyarrow's errors into ours. A plain `ValueError` is taken for our own, which quotes no cell."""
    try:
        yield
    except PYARROW_ERRORS as error:
        what = repr(path) if column is None else f"Column {column!r} of {path!r}"
        cause = str(error) if type(error) is ValueError else without_values(str(error))
        if isinstance(error, UnicodeDecodeError):
            cause = f"it has a name or a text that is not {error.encoding}"
        raise DataError(f"{what} cannot be read as {format}: {cause.strip().rstrip('.')}.") from error


def group_header(
    schema: pa.Schema, rows: Sequence[int], nbytes: int, nulls: str | None = None
) -> dict[str, Any]:
    """`rows` counts each group's. `nbytes` estimates them all, decoded: saved states rest on it.

    `nulls` has a letter a column: it is known to have [n]one, [s]ome or [a]ll, or that is [u]nknown.

    A format may add "problems", which says by column why that cannot be read. The shard of a managed table
    also has the "table" schema, which counts instead of its own, and the values of its "partition". It may
    have the mode of the table's column "mapping", and a vector of its "deleted" rows.
    """
    text = schema_to_text(schema)
    return {"schema": text, "rows": list(rows), "bytes": nbytes, "nulls": nulls or "u" * len(schema)}


def schema_to_text(schema: pa.Schema) -> str:
    return deflated(schema.serialize().to_pybytes())


def schema_from_text(text: str) -> pa.Schema:
    try:
        return pa.ipc.read_schema(pa.py_buffer(inflated(text)))
    except EOFError as error:
        raise ValueError(str(error)) from error


@functools.lru_cache(16)
def deflated(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def inflated(text: str) -> bytes:
    try:
        return zlib.decompressobj().decompress(base64.b64decode(text), limits.PARQUET_FOOTER_BYTES)
    except zlib.error as error:
        raise ValueError(str(error)) from error
