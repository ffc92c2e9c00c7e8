"""Array: cells that each hold a whole .npy or .npz file, as Petastorm writes them, gzipped or not."""

import contextlib
import gzip
import io
import zipfile
import zlib
from typing import Any

import numpy as np

from batchwire import DataError, ops
from batchwire._shared.columns import Kind
from batchwire_server.base import limits
from batchwire_server.base.rows import BadRows
from batchwire_server.formats.numpy.header import load_npy, parse_header
from batchwire_server.ops import column_values
from batchwire_server.ops.stage import (
    BadCell,
    Binder,
    ColumnStage,
    OpInput,
    allocate,
    each,
    each_cell,
    retyped,
)

_ZIP, _GZIP = b"PK\3\4", b"\x1f\x8b\x08"


def array(op: ops.Array, given: OpInput) -> ColumnStage:
    column = given.column(op.column)
    name, files = column.name, column_values.files(given, column)

    def load_all(values: Any, out: np.ndarray | None = None) -> np.ndarray:
        return each_cell(name, files(values), lambda data: _load(data, name))

    first = given.first(name, load_all)
    if first is None:
        for rows, _ in given.sample():
            try:
                load_all(rows[name])
            except BadRows as error:
                raise given.refuse(column, f"none of its first rows holds an array: {error}") from None
        # With only nulls to go by there is no type, which an object array can do without.
        return ColumnStage(given, retyped(column, Kind.RAGGED, np.dtype("V0"), (-1,)), load_all)
    dtype, shape = first.dtype, first.shape
    if given.may_vary(name) or dtype.kind in "SU":
        stage = ColumnStage(given, retyped(column, Kind.RAGGED, dtype, [-1] * len(shape)), load_all)
        heads = (data[:4] for rows, _ in given.sample() for data in files(rows[name]) if data is not None)
        stage.per_step = bytes(next(heads, b"")).startswith((_ZIP, _GZIP))  # which may inflate to any size
        return stage

    def load_dense(values: Any, out: np.ndarray | None) -> np.ndarray:
        cells = files(values)
        result = allocate(name, (len(cells), *shape), dtype, out)

        def store(row: int) -> None:
            cell = None if (data := cells[row]) is None else _load(data, name)
            result[row] = column_values.check_cell(cell, dtype, shape)

        each(name, range(len(cells)), store)
        return result

    return ColumnStage(given, retyped(column, Kind.DENSE, dtype, shape), load_dense)


def _load(data: memoryview, name: str) -> np.ndarray:
    if data[:3] == _GZIP:
        data = memoryview(_gunzipped(data, name))
    if data[:4] == _ZIP:
        data = memoryview(_only_member(data, name))
    if data[:6] != b"\x93NUMPY":
        raise BadCell(f"begins {bytes(data[:8])!r}, so it is neither .npy nor .npz. Is it for Image?")
    try:
        return load_npy(data, f"A cell of column {name!r}")
    except DataError as error:
        raise BadCell(f"holds an unreadable array: {error}") from None


def _check_size(nbytes: int, name: str) -> None:
    what = f"Bytes in a decompressed cell of column {name!r}"
    limits.enforce(nbytes, limits.ROW_BYTES, what, "Store smaller arrays.")


def _gunzipped(data: memoryview, name: str) -> bytearray:
    found = bytearray()
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            found += stream.read(limits.MIB)
            stated = _stated_bytes(found) if len(found) == limits.MIB else len(found)
            _check_size(stated or 0, name)
            while (stated is None or len(found) <= stated) and (piece := stream.read(limits.MIB)):
                found += piece
                _check_size(len(found), name)
    except (zlib.error, EOFError, OSError) as error:
        raise BadCell(f"holds a damaged gzip stream: {error}") from None
    return found


def _stated_bytes(head: bytearray) -> int | None:
    """The size of the file that starts with `head`. None for an .npz, and 0 if it is no array."""
    with contextlib.suppress(DataError):
        header = parse_header(head, "A cell")
        return header.start + header.data_bytes
    return None if head.startswith(_ZIP) else 0


def _only_member(data: memoryview, name: str) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if len(members) != 1:
                raise BadCell(f"holds an .npz of {len(members)} arrays, and Array takes one.")
            (member,) = members
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise BadCell("holds an .npz that is compressed in a way that numpy does not write.")
            _check_size(member.file_size, name)
            with archive.open(member) as stream:
                # A bound stops a member that inflates past its stated size. Its end checks the CRC.
                return stream.read(member.file_size + 1)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        OverflowError,
        RuntimeError,
        ValueError,
    ) as error:
        raise BadCell(f"holds a damaged .npz: {error}") from None


BINDER = Binder(array, varying=lambda op, after: after - {op.column})
