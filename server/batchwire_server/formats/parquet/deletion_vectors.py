"""Delta's deletion vectors, each of which is the set of one file's deleted rows, as a Roaring bitmap.

The deltalake library says where a vector lies, but is not asked for its rows. It would open any path that the
log names, whatever the grant, and would expand all of a table's vectors at once, with no limit on their size.
"""

import base64
import bisect
import string
import struct
import uuid
import zlib
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from batchwire_server.base import limits
from batchwire_server.storage import File, Storage

_Z85_TO_BASE85 = str.maketrans(
    string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#",
    string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
)
_UUID_CHARACTERS = 20
_MAGIC, _COOKIE, _COOKIE_WITH_RUNS = 1681511377, 12346, 12347
_CONTAINER_ROWS, _MOST_LISTED = 1 << 16, 4096


class Descriptor(NamedTuple):
    """What the log says of one vector. Its methods raise `ValueError` for anything damaged."""

    storage_type: str
    """[i]nline, in a file that is named by a [u]uid, or at an absolute [p]ath."""
    text: str
    offset: int | None
    nbytes: int
    rows: int

    def path(self, root: str) -> str | None:
        """The file that holds it, for a table at `root`. None if it is inline."""
        if self.storage_type == "i":
            return None
        if self.storage_type == "p":
            path = unquote(self.text)
            if path.startswith("file:"):
                return "/" + path.removeprefix("file:").lstrip("/")
            return f"s3{path[3:]}" if path.startswith(("s3a://", "s3n://")) else path  # Hadoop's names for S3
        if self.storage_type != "u":
            raise ValueError("it is stored in a way that is not known")
        folder, name = (
            self.text[:-_UUID_CHARACTERS],
            uuid.UUID(bytes=_from_z85(self.text[-_UUID_CHARACTERS:])),
        )
        return f"{root}{folder}{'/' if folder else ''}deletion_vector_{name}.bin"

    def load(self, file: File | None, storage: Storage) -> str:
        """The vector as a shard's header keeps it. `file` is the one at its `path`."""
        if file is None:
            data = _from_z85(self.text)[: self.nbytes]
        else:
            what, advice = f"Bytes in a deletion vector of {file.uri!r}", "Compact the table with OPTIMIZE."
            limits.enforce(self.nbytes, limits.DELETION_VECTOR_BYTES, what, advice)
            # A file starts with its version, in one byte. A vector lies between its length and its checksum.
            framed = storage.read(file, self.offset or 1, max(self.nbytes, 0) + 8).tobytes()
            data = framed[4:-4]
            if framed[:4] + framed[-4:] != struct.pack(">II", len(data), zlib.crc32(data)):
                raise ValueError("its length or its checksum is wrong")
        text = base64.b64encode(data).decode()
        if DeletionVector(text).count != self.rows:
            raise ValueError("it does not have as many rows as the log says")
        return text


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_Z85_TO_BASE85))


class _Container(NamedTuple):
    """The deleted rows among 65,536 neighbours: as runs, as a list, or else as a bit for each row."""

    first_row: int
    deleted_before: int
    deleted: int
    has_runs: bool
    words: np.ndarray

    def mask(self) -> np.ndarray:
        if self.has_runs:
            starts = self.words[::2].astype(np.int64)
            edges = np.stack([starts, starts + self.words[1::2] + 1], 1).ravel()
            lengths = np.diff(edges, prepend=0, append=_CONTAINER_ROWS)
            mask = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        elif self.deleted <= _MOST_LISTED:
            mask = np.zeros(_CONTAINER_ROWS, bool)
            mask[self.words] = True
        else:
            mask = np.unpackbits(self.words.view(np.uint8), bitorder="little").view(bool)
        if np.count_nonzero(mask) != self.deleted:
            raise ValueError("its deletion vector does not have the rows that it counts")
        return mask


class DeletionVector:
    """It stays in its stored form, and only the rows asked about are expanded. Any thread may call it.

    It raises `ValueError` for anything damaged.
    """

    def __init__(self, text: str) -> None:
        """`text` is from `Descriptor.load`."""
        self._data, self._at = base64.b64decode(text), 0
        self._containers: list[_Container] = []
        self.count = 0
        if self._number("<u4") != _MAGIC:
            raise ValueError("it is not in Delta's portable format")
        for _ in range(self._number("<u8")):
            self._read_bitmap(first_row=self._number("<u4") << 32)
        self._first_rows = [container.first_row for container in self._containers]
        if self._first_rows != sorted(set(self._first_rows)):
            raise ValueError("its rows are not in order")

    def kept(self, start: int, stop: int) -> np.ndarray:
        """Which of these rows of the file are live."""
        kept = np.ones(stop - start, bool)
        first = bisect.bisect_right(self._first_rows, start - _CONTAINER_ROWS)
        for container in self._containers[first : bisect.bisect_left(self._first_rows, stop)]:
            deleted = container.mask()[max(start - container.first_row, 0) : stop - container.first_row]
            kept[max(container.first_row - start, 0) :][: len(deleted)] = ~deleted
        return kept

    def kept_before(self, row: int) -> int:
        """How many live rows lie below this one."""
        if not (number := bisect.bisect_left(self._first_rows, row)):
            return row
        last = self._containers[number - 1]
        return row - last.deleted_before - int(np.count_nonzero(last.mask()[: row - last.first_row]))

    def stored_row(self, live: int) -> int:
        """The file's number for the live row that has so many before it."""
        return bisect.bisect_right(range(live + self.count + 1), live, lo=live, key=self.kept_before) - 1

    def _read_bitmap(self, first_row: int) -> None:
        """One 32-bit bitmap, as RoaringFormatSpec describes it."""
        cookie = self._number("<u4")
        if cookie == _COOKIE:
            count = self._number("<u4")
            run_flags = np.zeros(min(count, _CONTAINER_ROWS), np.uint8)
        elif cookie & 0xFFFF == _COOKIE_WITH_RUNS:
            count = (cookie >> 16) + 1
            run_flags = np.unpackbits(self._numbers("u1", -(-count // 8)), count=count, bitorder="little")
        else:
            raise ValueError("it is not a Roaring bitmap")
        heads = self._numbers("<u2", 2 * count).reshape(-1, 2).tolist()
        if cookie == _COOKIE or count >= 4:
            self._numbers("<u4", count)  # the containers' offsets, which their sizes imply
        for (key, less_one), has_runs in zip(heads, run_flags.astype(bool).tolist(), strict=True):
            deleted = less_one + 1
            words = self._numbers("<u2", 2 * self._number("<u2") if has_runs else min(deleted, _MOST_LISTED))
            self._containers.append(_Container(first_row + (key << 16), self.count, deleted, has_runs, words))
            self.count += deleted

    def _numbers(self, dtype: str, count: int) -> np.ndarray:
        start, self._at = self._at, self._at + count * np.dtype(dtype).itemsize
        if self._at > len(self._data):
            raise ValueError("it is cut short")
        return np.frombuffer(self._data, dtype, count, start)

    def _number(self, dtype: str) -> int:
        return int(self._numbers(dtype, 1)[0])
