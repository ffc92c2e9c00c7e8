"""A stored file as a Python file, and as the bytes that it holds once decompressed."""

import gzip
import io
import zlib
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.progress import Progress
from batchwire_server.storage import long_windows
from batchwire_server.storage.files import Entry, File
from batchwire_server.storage.storage import Storage

COMPRESSED_EXTENSIONS = ("gz", "gzip", "zst", "zstd", "bz2")
_MAGIC = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_MAGIC |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}
CODECS = frozenset(_MAGIC.values())
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"  # after one byte. pzstd's files start with such a frame
_TAR_RECORD_BYTES = 10240
_GUNZIPPED_BYTES = 256 * KIB  # at a time
_FETCH_BYTES = 8 * MIB
_SHORT_LINE_BYTES = 64 * KIB
_REPORTED_BYTES = 4 * MIB  # of a stream, between two signs of life
_PIECE_BYTES = 64 * MIB  # of a long read, likewise


def compression_of(head: bytes) -> str | None:
    """pyarrow's name for the codec of a file that starts so."""
    if head[1:4] == _ZSTD_SKIPPABLE:
        return "zstd"
    return next((codec for magic, codec in _MAGIC.items() if head.startswith(magic)), None)


def inflated_head(head: bytes) -> bytes:
    """The first bytes inside a gzip or zlib stream that starts so. Empty if it is no such stream."""
    try:
        return zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(head, len(head))
    except zlib.error:
        return b""


def gunzipped(data: memoryview, what: str) -> bytearray:
    """The bytes inside a gzipped cell, up to the limit on a row. Raises `ValueError` if it is damaged."""
    found = bytearray()
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            while piece := stream.read(_GUNZIPPED_BYTES):
                limits.enforce(len(found) + len(piece), limits.ROW_BYTES, what, "Store smaller rows.")
                found += piece
    except (zlib.error, EOFError, OSError) as error:
        raise ValueError("a damaged gzip stream") from error
    return found


def read_with_progress(
    storage: Storage, file: File, offset: int, length: int, progress: Progress
) -> np.ndarray:
    """`Storage.read` for a range that may be long. It reports progress, so that the client keeps waiting."""
    if length <= _PIECE_BYTES:
        return storage.read(file, offset, length)
    data = np.empty(length, np.uint8)
    for at in range(0, length, _PIECE_BYTES):
        storage.read_ranges([file], np.array([[0, offset + at, min(_PIECE_BYTES, length - at), at]]), data)
        progress.advance(0)
    return data


def _may_be_padded(storage: Storage, file: File) -> bool:
    """bsdtar pads what it compresses into a pipe with zeros, to a whole record. pyarrow refuses those."""
    if not file.size or file.size % _TAR_RECORD_BYTES:
        return False
    return storage.read(file, 0, 1)[0] == 0x1F and storage.read(file, file.size - 1, 1)[0] == 0


class StoredFile(io.RawIOBase):
    """For libraries that want a file object. Each read goes to `Storage`, and gets the pinned version."""

    def __init__(self, storage: Storage, file: File) -> None:
        self._storage, self._file, self._position = storage, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError("a position before the start")
        self._position = position
        return position

    def read_buffer(self, length: int) -> memoryview:
        """Read without a copy. pyarrow looks for a method of this name."""
        length = max(0, min(length, self._file.size - self._position))
        data = self._storage.read(self._file, min(self._position, self._file.size), length)
        self._position += length
        return data.data

    def readinto(self, out: memoryview) -> int:  # type: ignore[override]
        data = self.read_buffer(len(out))
        out[: len(data)] = data
        return len(data)


class ByteStream:
    """A file's bytes from its start, decompressed if need be. One thread reads it, forwards."""

    def __init__(
        self, storage: Storage, entry: Entry, compression: str | None = None, progress: Progress | None = None
    ) -> None:
        self._storage, self._entry, self._progress = storage, entry, progress
        self._lookahead: ByteStream | None = None
        self._report_at, self._long_window = _REPORTED_BYTES, False
        self._path, self._size, self._compression = entry.path, entry.file.size, compression
        # A remote read costs a round trip, so it pays to fetch what a local scan would skip.
        ahead_bytes = _FETCH_BYTES if entry.file.remote else MIB if compression else 8 * KIB
        self._file = io.BufferedReader(StoredFile(storage, entry.file), max(1, min(ahead_bytes, self._size)))
        if compression:
            if compression == "gzip" and _may_be_padded(storage, entry.file):
                inner: Any = gzip.open(self._file)  # noqa: SIM115 (it holds no descriptor)
            else:
                inner = pa.CompressedInputStream(pa.PythonFile(self._file, "r"), compression)
            self._file = io.BufferedReader(inner, 256 * KIB)
        self.position = 0

    def read(self, length: int) -> bytes:
        """Read `length` bytes, or fewer at the end of the file."""
        return self._counted("read", length)

    def readline(self, most: int) -> bytes:
        if self._compression or self._entry.file.remote or most <= _SHORT_LINE_BYTES:
            return self._counted("readline", most)
        if (head := self.readline(_SHORT_LINE_BYTES)).endswith(b"\n"):
            return head
        # A local file's buffer is small, and each refill of it is a call to `Storage`.
        start, data = self.position, self.read(most - len(head))
        rest = data[: data.find(b"\n") + 1 or None]
        self.position = self._file.seek(start + len(rest))
        return head + rest

    def skip(self, length: int) -> bool:
        """Move on by `length` bytes. False if the end of the file comes first."""
        end = self.position + length
        if not self._compression:
            self.position = self._file.seek(min(end, self._size))
        while self.position < end and self.read(min(end - self.position, MIB)):
            pass
        return self.position == end

    def lookahead(self) -> "ByteStream":
        """A second stream at this position, to look ahead without keeping anything.

        It is the same one each time, so this stream must first have passed all that it has read.
        """
        self._lookahead = self._lookahead or ByteStream(
            self._storage, self._entry, self._compression, self._progress
        )
        self._lookahead.skip(self.position - self._lookahead.position)
        return self._lookahead

    def _with_long_window(self) -> None:
        """Start again with a decoder that allows it, and return to this position."""
        stored = io.BufferedReader(StoredFile(self._storage, self._entry.file), min(_FETCH_BYTES, self._size))
        inner: Any = long_windows.Decoder(stored, self._path, self._progress)
        self._file = io.BufferedReader(inner, 256 * KIB)
        self._long_window, position, self.position = True, self.position, 0
        self.skip(position)

    def _counted(self, method: str, most: int) -> bytes:
        try:
            read = getattr(self._file, method)
            data: bytes = read(most if self._compression else min(most, self._size - self.position))
        except (pa.ArrowException, OSError, EOFError, zlib.error) as error:
            if long_windows.TOO_LONG in str(error) and not self._long_window:
                self._with_long_window()
                return self._counted(method, most)
            raise DataError(
                f"{self._path!r} is truncated or damaged: its {self._compression} stream cannot be read "
                f"({str(error).strip()}). Write or copy it again."
            ) from error
        self.position += len(data)
        if self.position >= self._report_at and self._progress:
            self._report_at = self.position + _REPORTED_BYTES
            self._progress.advance(0)
        return data
