"""Tells a job's files from those added since, with no paths.

A job's reconnect may reach a replica that has never seen it, and whose listing has further files. A loader
brings a short hash of each of its files, which picks them out. A Flight ticket has room for only a few
hundred bytes, so there the files that are newer than all of the job's are left out.

Either way a few further files may be left: their hashes collide, or they bear old dates, as S3's multipart
uploads do. An invertible Bloom filter finds those. Each file's key is XORed into three cells, so the
difference between the job's cells and the listing's holds the further files alone, and these can be peeled
out one by one.

A `FileSet` only proposes files. What it proposes is served only if it has the job's `Identity`.
"""

import base64
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from batchwire_server.discovery.listing import Listing

_TABLES, _CELLS = 3, 16
"""Enough to find about 20 further files."""
_PACKED = struct.Struct(f"<q{_TABLES * _CELLS * 4}s")


@dataclass(frozen=True)
class FileSet:
    """A summary of a set of files, by which it can be picked out of a larger set."""

    newest_ns: int
    cells: bytes
    file_keys: bytes = field(default=b"", repr=False)
    """The low four bytes of each file's key. They are too many for `str`, and travel beside it."""

    @classmethod
    def of(cls, listings: Sequence[Listing]) -> "FileSet":
        times = [entry.file.modified_ns for listing in listings for _, entry in listing.places()]
        times += [listing.changed_ns for listing in listings]
        keys = _keys(listings)
        return cls(max(times, default=0), _tabulate(keys).tobytes(), keys.astype("<u4").tobytes())

    @classmethod
    def parse(cls, text: str, file_keys: bytes) -> "FileSet":
        """Raises `ValueError` unless the text is from `str`."""
        if len(packed := base64.urlsafe_b64decode(text)) != _PACKED.size or len(file_keys) % 4:
            raise ValueError("It has the wrong length.")
        newest_ns, cells = _PACKED.unpack(packed)
        return cls(newest_ns, cells, file_keys)

    def __str__(self) -> str:
        return base64.urlsafe_b64encode(_PACKED.pack(self.newest_ns, self.cells)).decode()

    def recognise(self, listings: Sequence[Listing]) -> list[Listing] | None:
        """The listings without the files added since, or None if they cannot be told or some are missing."""
        # A hard link that was added since may have taken the place of the job's own path to that file.
        every_path = [listing.with_duplicates or listing for listing in listings]
        return (
            self._peel(listings) if every_path == listings else self._peel(listings) or self._peel(every_path)
        )

    def _peel(self, listings: Sequence[Listing]) -> list[Listing] | None:
        keys = _keys(listings)
        if self.file_keys:
            kept = np.isin(keys.astype("<u4"), np.frombuffer(self.file_keys, "<u4"))
        else:  # the listings have left out the newer files
            kept = np.ones(len(keys), bool)
        ours = np.frombuffer(self.cells, "<u4").reshape(_TABLES, _CELLS)
        while (difference := ours ^ _tabulate(keys[kept])).any():
            alone_in_a_cell = (difference[_cells_of(keys)] == keys.astype(np.uint32)).any(axis=0)
            if not (kept & alone_in_a_cell).any():
                return None
            kept &= ~alone_in_a_cell
        flags = iter(kept.tolist())
        return [listing.only(flags) for listing in listings]


def _keys(listings: Sequence[Listing]) -> np.ndarray:
    """A uint64 for each file, which a copy with the same name, size and version shares."""
    texts = (
        f"{number}/{label}/{entry.name}/{entry.file.size}/{entry.file.version}"
        for number, listing in enumerate(listings)
        for label, entry in listing.places()
    )
    return np.fromiter((xxhash.xxh3_64_intdigest(t.encode(errors="surrogatepass")) for t in texts), np.uint64)


def _cells_of(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cell of each key in each table, of shape (tables, keys). A key's high bytes choose it."""
    tables = np.arange(_TABLES, dtype=np.uint64)[:, None]
    return tables, (keys >> (32 + 8 * tables)) % _CELLS


def _tabulate(keys: np.ndarray) -> np.ndarray:
    cells = np.zeros((_TABLES, _CELLS), "<u4")
    np.bitwise_xor.at(cells, _cells_of(keys), keys.astype(np.uint32))
    return cells
