"""The npy-files format: each file is one row. Opening reads only the first file's header."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from batchwire import DataError, Error, LimitExceeded
from batchwire._shared.columns import Column, Kind, Rows
from batchwire_server.base import limits
from batchwire_server.base.kernel import as_bytes
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, Destinations, RowContext, destination, runs
from batchwire_server.formats import Detection, ShardsByColumn
from batchwire_server.formats.capabilities import TakeRegion
from batchwire_server.formats.files import (
    PATH,
    PATH_BYTES,
    FileColumn,
    FilePerRowFormat,
    FilePerRowReader,
    paths_of,
)
from batchwire_server.formats.numpy.dtypes import common_dtype, convert, has_text, invalid_text, native_dtype
from batchwire_server.formats.numpy.header import NpyHeader, load_npy
from batchwire_server.formats.numpy.npy import read_header
from batchwire_server.formats.numpy.regions import RegionReader
from batchwire_server.formats.placement import read_rows
from batchwire_server.formats.reader import OpenContext, Reader, Shard, chosen_columns
from batchwire_server.storage import File

_FILE_BYTES = limits.ROW_BYTES + limits.NPY_HEADER_BYTES
_LOAD_BYTES = 64 * limits.MIB
_PRECHECK_FILES, _PRECHECK_BYTES = 100_000, 128 * limits.KIB
"""Crop reads only its region if opening has seen that all the headers agree. It looks only where the files
are local, number at most `_PRECHECK_FILES`, and all have one size of at least `_PRECHECK_BYTES`."""


class NpyFilesFormat(FilePerRowFormat):
    name, title, detection = "npy-files", "npy", Detection(variant_of="npy")

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return NpyFilesReader({"data": shards}, context, with_paths=True)

    def open_paired(self, shards: ShardsByColumn, context: OpenContext) -> Reader:
        return NpyFilesReader(shards, context, with_paths=False)

    def header_problems(self, shards: ShardsByColumn, context: OpenContext) -> list[Error]:
        """Read every header, and compare it with the first that can be read."""
        found: list[Error] = []
        for name, files in shards.items():
            for first in range(len(files)):
                try:
                    samples = NpyFileColumn(name or "data", files[first : first + 1], context)
                except Error as error:
                    found.append(error)
                    continue
                context.progress.begin("reading headers", len(files) - first)
                errors = context.storage.parallel_map(
                    samples.problem, files[first:], context.progress, remote=samples.remote
                )
                found += filter(None, errors)
                break
        return found


NPY_FILES = NpyFilesFormat()


def mismatch(
    column: Column, dtype: np.dtype, shape: tuple[int, ...], first_shape: tuple[int, ...], first_path: str
) -> str | None:
    """What keeps a sample of this dtype and shape out of the column that the first sample defined."""
    dense, common = column.kind is Kind.DENSE, common_dtype(column.dtype, dtype)
    expected: object
    if common is None:
        found, expected, advice = f"dtype {dtype}", column.dtype, "Save every sample with one dtype."
    elif len(shape) != len(column.shape):
        found, expected = f"shape {shape}", first_shape
        advice = "Ragged, Pad and Crop take samples of different sizes, but with the same number of axes."
    elif dense and shape != column.shape:
        found, expected = f"shape {shape}", column.shape
        advice = "For samples that differ in shape, add one of the ops Ragged, Pad and Crop."
    elif dense and common != column.dtype:
        found, expected, advice = f"dtype {dtype}", column.dtype, "For wider strings, add the op Ragged."
    else:
        return None
    return (
        f"column {column.name!r} has {found}, but the first sample, {first_path!r}, has {expected}. {advice}"
    )


class NpyFileColumn(FileColumn):
    """One column's files. The first says what the others should hold."""

    def __init__(self, name: str, shards: Sequence[Shard], context: OpenContext) -> None:
        super().__init__(shards, context)
        self._one_size = bool((self.sizes == self.sizes[0]).all())
        self.header, head = self._read_header(shards[0])
        self._head = np.frombuffer(head[: self.header.start], np.uint8)
        dtype, shape = native_dtype(self.header.dtype), self.header.shape
        self.column = Column(name, Kind.DENSE, dtype, shape)
        where = f"Bytes in sample {shards[0].entry.path!r}"
        limits.enforce(self.column.row_bytes, limits.ROW_BYTES, where, 'If it is a shard, pass format="npy".')
        covered = context.ragged is None or name in context.ragged
        if covered and not (name in context.cropped and self._all_headers_equal(context.progress)):
            self.column = Column(name, Kind.RAGGED, dtype, (-1,) * len(shape))
        self._exact = dtype == self.header.dtype and not self.header.fortran

    def _read_header(self, shard: Shard) -> tuple[NpyHeader, bytes]:
        return read_header(self._storage, shard.entry.file, f"Sample {shard.entry.path!r}")

    def _all_headers_equal(self, progress: Progress) -> bool:
        """Whether every file has the first's header. False too if finding out would cost much."""
        count, size = len(self.files), self.sizes[0]
        if self.remote or count > _PRECHECK_FILES or size < _PRECHECK_BYTES or not self._one_size:
            return False
        progress.begin("reading headers", count)
        for start in range(0, count, 256):
            rows = np.arange(start, min(count, start + 256))
            if self._other_headers(*self._find(rows)).any():
                return False
            progress.advance(len(rows))
        return True

    def take(self, rows: np.ndarray, out: Destinations, causes: dict[int, str]) -> np.ndarray:
        """The column's values for these rows. What is wrong with a bad row is added to `causes`."""
        dense = self.column.kind is Kind.DENSE
        values = destination(out, self.column, len(rows)) if dense else np.empty(len(rows), object)
        others = self._take_same_header(rows, values) if dense else np.arange(len(rows))
        for place, sample in self._load(rows, others, causes):
            if dense:
                convert(sample, values[place, ...])
            else:
                values[place] = sample
        if has_text(self.column.dtype):
            for place in set(range(len(rows))) - set(causes):
                if invalid_text(values[place : place + 1] if dense else values[place][None]).any():
                    causes[place] = f"column {self.column.name!r} holds a string that is not Unicode."
        return values

    def _take_same_header(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Fill the rows whose files have the same header as the first. Return the places of the others."""
        header, size = self.header, int(self.sizes[0])
        alike = self.sizes[rows] == size
        whole = alike.all()
        files, numbers = self._find(rows if whole else rows[alike])
        if whole and self._exact and values.nbytes and not self.remote:
            heads = np.empty((len(files), len(self._head)), np.uint8)
            self._storage.read_samples(files, heads, as_bytes(values))
            return np.flatnonzero((heads != self._head).any(axis=1))
        data = read_rows(self._storage, files, numbers, 0, np.empty((len(files), size), np.uint8))
        if header.data_bytes and len(files):
            strides = (size, *header.view(data[0, header.start :]).strides)
            stored = np.ndarray((len(files), *header.shape), header.dtype, data, header.start, strides)
            if whole:
                convert(stored, values)
            else:
                values[alike] = convert(stored, destination({}, self.column, len(files)))
        elif values.nbytes:  # strings of no width
            return np.arange(len(rows))
        alike[alike] = (data[:, : header.start] == self._head).all(axis=1)
        return np.flatnonzero(~alike)

    def _other_headers(self, files: Sequence[File], numbers: np.ndarray) -> np.ndarray:
        heads = read_rows(self._storage, files, numbers, 0, np.empty((len(files), len(self._head)), np.uint8))
        return (heads != self._head).any(axis=1)

    def _load(
        self, rows: np.ndarray, places: np.ndarray, causes: dict[int, str]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each of these places in `rows`, with its file's array. A bad one goes into `causes` instead."""
        for run in runs(self.sizes[rows[places]], _LOAD_BYTES):
            own = rows[places[run]]
            files, numbers = self._find(own)
            sizes = self.sizes[own]
            what = f"Bytes in sample {self.shards[own[sizes.argmax()]].entry.path!r}"
            limits.enforce(int(sizes.max()), _FILE_BYTES, what, "Save smaller samples.")
            ends = sizes.cumsum()
            data = np.empty(ends[-1], np.uint8)
            self._storage.read_ranges(files, np.stack([numbers, 0 * sizes, sizes, ends - sizes], 1), data)
            for place, row, start, end in np.stack([places[run], own, ends - sizes, ends], 1).tolist():
                where = f"column {self.column.name!r} (file {self.shards[row].entry.name!r})"
                try:
                    sample = load_npy(data[start:end], where)
                except (DataError, LimitExceeded) as error:
                    causes[place] = str(error)
                    continue
                if cause := self._mismatch(sample.dtype, sample.shape):
                    causes[place] = cause
                else:
                    yield place, sample

    def _mismatch(self, dtype: np.dtype, shape: tuple[int, ...]) -> str | None:
        return mismatch(self.column, dtype, shape, self.header.shape, self.shards[0].entry.path)

    def problem(self, shard: Shard) -> Error | None:
        """What `take` would find wrong with a file's header."""
        try:
            header, _ = self._read_header(shard)
        except Error as error:
            return error
        cause = self._mismatch(native_dtype(header.dtype), header.shape)
        return DataError(f"Sample {shard.entry.path!r}: {cause}") if cause else None

    def region(self, shape: Sequence[int]) -> RegionReader | None:
        header = self.header
        if (
            not (self.column.fixed and self._one_size)
            or header.fortran
            or not header.shape
            or has_text(header.dtype)
        ):
            return None
        return RegionReader(header.dtype, header.shape, shape, remote=self.remote)

    def take_region(self, region: RegionReader, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        files, numbers = self._find(rows)
        values = region.read(self._storage, files, numbers, np.full(len(rows), self.header.start), starts)
        (others,) = np.nonzero(self._other_headers(files, numbers))
        causes: dict[int, str] = {}
        for place, sample in self._load(rows, others, causes):
            values[place] = sample[tuple(map(slice, starts[place], starts[place] + values.shape[1:]))]
        if causes:
            raise BadRows(causes)
        return values


class NpyFilesReader(FilePerRowReader):
    """Reads one file for each row, and checks its header then."""

    format, noun = "npy-files", "sample"

    def __init__(
        self, groups: Mapping[str, Sequence[Shard]], context: OpenContext, *, with_paths: bool
    ) -> None:
        """`groups` holds each column's files, already paired."""
        self._samples = {name: NpyFileColumn(name, shards, context) for name, shards in groups.items()}
        every = list(self._samples.values())
        # Paths are left out, since a copy elsewhere must have the same order.
        super().__init__(every, sum(int(samples.sizes.mean()) - samples.header.start for samples in every))
        known = [samples.column for samples in every] + ([PATH] if with_paths else [])
        self.columns = chosen_columns(known, context, f"samples such as {self.shards[0].entry.path!r}")

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._ragged_ends[stops] - self._ragged_ends[starts] + PATH_BYTES * (stops - starts)

    @cached_property
    def _ragged_ends(self) -> np.ndarray:
        ragged = (self._samples[column.name].sizes for column in self.columns if column.kind is Kind.RAGGED)
        return np.append(0, sum(ragged, np.zeros(self.layout.rows, np.int64)).cumsum())

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        if len(rows) and rows.min() < 0:
            raise IndexError("A row number lies outside the dataset.")
        taken: Rows = {}
        causes: dict[int, str] = {}
        for column in self.columns:
            if column is PATH:
                taken[column.name] = paths_of(self.shards, rows)
            else:
                taken[column.name] = self._samples[column.name].take(rows, out, causes)
        if causes:
            raise BadRows(dict(sorted(causes.items())))
        return taken

    def region(self, column: str, shape: Sequence[int]) -> TakeRegion | None:
        region = self._samples[column].region(shape) if column in self._samples else None
        return partial(self._samples[column].take_region, region) if region and region.saves else None
