"""One stored array, in an .npy file or inside an .npz, and how to stream its rows."""

import functools
import math
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwire import DataError, LimitExceeded
from batchwire_server.base import kernel, limits
from batchwire_server.formats.numpy.header import BadArray, NpyHeader
from batchwire_server.storage import File, Storage

_FETCH_BYTES = 8 * limits.MIB
_INFLATE_BYTES = 256 * limits.KIB
_SLAB_BYTES = 64 * limits.MIB
"""How much of a Fortran-ordered array is transposed at a time. Less would mean shorter reads."""
_RANGES = 1 << 18


class ChecksumError(DataError):
    """Some byte of an array is wrong, and nothing says which."""


@dataclass(frozen=True)
class StoredArray:
    """Where one array lies, and what its header says."""

    file: File
    where: str
    """The subject of error messages, such as "Shard 'a.npy'"."""
    header: NpyHeader
    offset: int = 0
    """Where its header, or its deflate stream, begins in the file."""
    deflated_bytes: int | None = None
    crc: int | None = None
    """The CRC-32 of the header and the data together, for a member of an .npz."""

    @property
    def rows(self) -> int:
        return self.header.shape[0]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.header.shape[1:]

    @property
    def stride(self) -> int:
        return math.prod(self.row_shape) * self.header.dtype.itemsize

    @property
    def start(self) -> int:
        return self.offset + self.header.start

    @property
    def sequential(self) -> bool:
        return self.header.fortran or self.deflated_bytes is not None

    def parts(self, storage: Storage, start: int, stop: int, step: int) -> Iterator[np.ndarray]:
        """Rows as stored, `step` at a time. Read whole, its checksum is checked before the last part."""
        if self.header.fortran:
            yield from self._fortran_parts(storage, start, stop, step)
            return
        stream = None
        if self.deflated_bytes is not None or (self.crc is not None and (start, stop) == (0, self.rows)):
            stream = ArrayBytes(storage, self)
            stream.copy(self.header.start + start * self.stride)
        for first in range(start, stop, step):
            rows = min(step, stop - first)
            if stream:
                data = stream.read(rows * self.stride)
            else:
                data = storage.read(self.file, self.start + first * self.stride, rows * self.stride)
            yield np.ndarray((rows, *self.row_shape), self.header.dtype, data)

    def _fortran_parts(self, storage: Storage, start: int, stop: int, step: int) -> Iterator[np.ndarray]:
        size, stream = self.header.data_bytes, ArrayBytes(storage, self)
        slab = step * max(1, _SLAB_BYTES // (step * self.stride))
        if self.rows <= slab:
            stream.copy(self.header.start)
            whole = self.header.view(stream.read(size))[start:stop]
            yield from (whole[first : first + step] for first in range(0, stop - start, step))
        elif self.file.remote or self.deflated_bytes is not None:
            # Every slab touches all of the array, so it is fetched once, to a file where seeking is cheap.
            try:
                with tempfile.TemporaryFile() as spill:
                    stream.copy(self.header.start + size, spill.write)
                    spill.flush()

                    def read(ranges: np.ndarray, out: np.ndarray) -> None:
                        kernel.read_ranges([spill.fileno()], [(0, 0)], ranges, out)

                    yield from self._slabs(read, self.header.start, range(start, stop, slab), step)
            except (OSError, kernel.ReadFailed) as error:
                raise LimitExceeded(
                    f"{self.where} is in Fortran order, and needs {size:,} bytes of temporary space "
                    f"({error}). Point TMPDIR at a larger disk, or save it with np.ascontiguousarray."
                ) from error
        else:
            if self.crc is not None:
                stream.copy(self.header.start + size)

            def read_in_place(ranges: np.ndarray, out: np.ndarray) -> None:
                storage.read_ranges([self.file], ranges, out)

            yield from self._slabs(read_in_place, self.start, range(start, stop, slab), step)

    def _slabs(
        self, read: Callable[[np.ndarray, np.ndarray], None], base: int, firsts: range, step: int
    ) -> Iterator[np.ndarray]:
        """In Fortran order, each of a row's values lies in a run of its own with those of the other rows."""
        item, values = self.header.dtype.itemsize, math.prod(self.row_shape)
        for first in firsts:
            rows = min(firsts.step, firsts.stop - first)
            data = np.empty(rows * self.stride, np.uint8)
            for value in range(0, values, _RANGES):
                runs = np.arange(value, min(values, value + _RANGES))
                ranges = np.zeros((len(runs), 4), np.int64)
                ranges[:, 1] = base + (runs * self.rows + first) * item
                ranges[:, 2] = rows * item
                ranges[:, 3] = runs * rows * item
                read(ranges, data)
            slab = np.ndarray((rows, *self.row_shape), self.header.dtype, data, order="F")
            yield from (slab[at : at + step] for at in range(0, rows, step))


class ArrayBytes:
    """An array's bytes from the start of its header. The read that reaches the end checks the checksum."""

    def __init__(self, storage: Storage, array: StoredArray) -> None:
        self._storage, self._array = storage, array
        self._at, self._crc = 0, 0
        self._inflater = None
        if array.deflated_bytes is not None:
            fetch = functools.partial(storage.read, array.file)
            self._inflater = Inflater(fetch, array.offset, array.deflated_bytes, array.where)

    def read(self, length: int) -> np.ndarray:
        array = self._array
        if self._inflater:
            data = self._inflater.read(length)
        else:
            data = self._storage.read(array.file, array.offset + self._at, length)
        self._at += length
        if array.crc is not None:
            self._crc = zlib.crc32(data.data, self._crc)
            if self._at == array.header.start + array.header.data_bytes and self._crc != array.crc:
                raise ChecksumError(f"{array.where} is damaged: its CRC is wrong. Write or copy it again.")
        return data

    def copy(self, length: int, write: Callable[[memoryview], object] = len) -> None:
        """Read `length` bytes in small pieces, and give them to `write`. By default they are dropped."""
        for at in range(0, length, _FETCH_BYTES):
            write(self.read(min(_FETCH_BYTES, length - at)).data)


class Inflater:
    """Inflates a range of a file, never producing more than is asked for."""

    def __init__(
        self,
        fetch: Callable[[int, int], Any],
        offset: int,
        length: int,
        where: str,
        fetch_bytes: int = _FETCH_BYTES,
    ) -> None:
        def pieces() -> Iterator[memoryview]:
            for at in range(0, length, fetch_bytes):
                fetched = memoryview(fetch(offset + at, min(fetch_bytes, length - at)))
                yield from (fetched[i : i + _INFLATE_BYTES] for i in range(0, len(fetched), _INFLATE_BYTES))

        self._pieces, self._where = pieces(), where
        self._zlib = zlib.decompressobj(-zlib.MAX_WBITS)

    def read(self, length: int) -> np.ndarray:
        out, at = np.empty(length, np.uint8), 0
        try:
            while at < length:
                most = min(length - at, limits.MIB)
                data = self._zlib.decompress(self._zlib.unconsumed_tail, most)
                if not data:
                    if self._zlib.eof or (piece := next(self._pieces, None)) is None:
                        raise zlib.error("the data ends early")
                    data = self._zlib.decompress(piece, most)
                out.data[at : at + len(data)] = data
                at += len(data)
        except zlib.error as error:
            raise BadArray(f"{self._where} is damaged: {error}. Write or copy it again.") from None
        return out
