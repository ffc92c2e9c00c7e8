"""The npz-files format: each file is one row, with a column for each array. Opening reads only the first."""

import io
import zipfile
import zlib
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from batchwire import DataError, LimitExceeded
from batchwire._shared.columns import Column, Kind, Rows
from batchwire_server.base import limits
from batchwire_server.base.rows import BadRows, Destinations, RowContext, destination
from batchwire_server.formats import Detection
from batchwire_server.formats.files import PATH, FileColumn, FilePerRowFormat, FilePerRowReader, paths_of
from batchwire_server.formats.numpy.dtypes import convert, has_text, invalid_text
from batchwire_server.formats.numpy.header import load_npy
from batchwire_server.formats.numpy.npy_files import mismatch
from batchwire_server.formats.reader import OpenContext, Reader, Shard, chosen_columns

_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    RuntimeError,
    ValueError,
    OSError,
    OverflowError,
)


class NpzFilesFormat(FilePerRowFormat):
    name, title, detection = "npz-files", "npz", Detection(variant_of="npz")

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return NpzFilesReader(shards, context)


NPZ_FILES = NpzFilesFormat()


class NpzFilesReader(FilePerRowReader):
    """Reads one .npz for each row. The first file says which arrays the others should hold."""

    format = "npz-files"

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        self._files, self._every_array = FileColumn(shards, context), context.columns is None
        self._files.check_sizes()
        super().__init__([self._files])
        path = shards[0].entry.path
        try:
            first = _arrays(self._files.read(np.array([0]))[0], context.columns)
        except (DataError, LimitExceeded) as error:
            raise type(error)(f"Sample {path!r}: {error}") from None
        self._shapes = {name: array.shape for name, array in first.items() if array is not None}
        known = [_column(name, array, context) for name, array in first.items()]
        self.columns = chosen_columns(known if PATH.name in first else [*known, PATH], context, repr(path))

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        arrays = [column for column in self.columns if column is not PATH]
        taken: Rows = {
            c.name: destination(out, c, len(rows)) if c.fixed else np.empty(len(rows), object) for c in arrays
        }
        causes = {}
        for place, cell in enumerate(self._files.read(rows) if arrays else ()):
            try:
                self._fill(taken, place, _arrays(cell, None if self._every_array else taken), arrays)
            except (DataError, LimitExceeded) as error:
                causes[place] = str(error)
        if causes:
            raise BadRows(causes)
        return {c.name: paths_of(self.shards, rows) if c is PATH else taken[c.name] for c in self.columns}

    def _fill(
        self, taken: Rows, place: int, found: dict[str, np.ndarray | None], columns: Sequence[Column]
    ) -> None:
        first = self.shards[0].entry.path
        if self._every_array and (extra := found.keys() - taken.keys()):
            raise DataError(f"it has an array {min(extra)!r}, and {first!r} has not. Choose the `columns`.")
        for column in columns:
            if (array := found.get(column.name)) is None:
                raise DataError(f"it has no array {column.name!r}, and {first!r} has. Choose the `columns`.")
            if cause := mismatch(column, array.dtype, array.shape, self._shapes[column.name], first):
                raise DataError(cause)
            if has_text(array.dtype) and invalid_text(array[None]).any():
                raise DataError(f"column {column.name!r} holds a string that is not Unicode.")
            if column.fixed:
                convert(array, taken[column.name][place, ...])
            else:
                taken[column.name][place] = array


def _column(name: str, array: np.ndarray | None, context: OpenContext) -> Column:
    if array is None:  # it is not wanted
        return Column(name, Kind.DENSE)
    if context.ragged is None or name in context.ragged:
        return Column(name, Kind.RAGGED, array.dtype, (-1,) * array.ndim)
    return Column(name, Kind.DENSE, array.dtype, array.shape)


def _inflated(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    """A member's bytes, up to its stated size. zipfile can keep to such a limit only for deflate."""
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(f"its member {info.filename!r} is compressed other than by deflate. Use np.savez.")
    with archive.open(info) as stream:
        return stream.read(info.file_size + 1)  # reaching its end checks the CRC


def _arrays(cell: pa.Scalar, wanted: Collection[str] | None) -> dict[str, np.ndarray | None]:
    """Every array of one file, with None for those not wanted. zipfile checks the CRC of each."""
    found: dict[str, np.ndarray | None] = {}
    chosen: dict[str, zipfile.ZipInfo] = {}
    try:
        with zipfile.ZipFile(io.BytesIO(cell.as_buffer())) as archive:
            for info in archive.infolist():
                name, where = info.filename[:-4], f"column {info.filename[:-4]!r}"
                if not (name and info.filename.lower().endswith(".npy")) or name.startswith("__MACOSX/"):
                    continue
                if name in found:
                    raise DataError(f"{where} is in the archive twice.")
                found[name] = None
                if wanted is None or name in wanted:
                    chosen[name] = info
            size = sum(info.file_size for info in chosen.values())
            if size > limits.ROW_BYTES + limits.NPY_HEADER_BYTES:
                limits.enforce(size, limits.ROW_BYTES, "Bytes in its arrays", "Save smaller samples.")
            for name, info in chosen.items():
                found[name] = load_npy(_inflated(archive, info), f"column {name!r}")
    except _ZIP_ERRORS as error:
        raise DataError(f"it is truncated, damaged or not in npz format ({error}).") from None
    return found
