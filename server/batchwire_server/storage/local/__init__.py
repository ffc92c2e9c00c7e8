"""The local disk, and network file systems mounted on it. Links are resolved before access is checked.

`listing` finds files, `mounts` tells those that lie across a network, and `reading` reads them. `maps` copies
rows from memory maps, helped by `page_cache`.
"""

from collections.abc import Sequence

import numpy as np

from batchwire_server.storage.files import File
from batchwire_server.storage.local import listing, reading
from batchwire_server.storage.remote.disk_cache import DiskCache
from batchwire_server.storage.remote.ranges import RangeReader
from batchwire_server.storage.stores import Store, top_folder


class LocalStore(Store):
    find = staticmethod(listing.find)
    folders = staticmethod(listing.folders)
    folder_changed_ns = staticmethod(listing.folder_changed_ns)
    stat = staticmethod(reading.stat)

    def read_ranges(self, files: Sequence[File], ranges: np.ndarray, out: np.ndarray) -> None:
        reading.read_ranges(files, ranges, out)


class MountStore(LocalStore):
    """Reads files on network mounts as objects are read: joined, side by side, and through the disk cache."""

    def __init__(self, cache: DiskCache | None) -> None:
        self._ranges = RangeReader(self, cache)

    def read_ranges(self, files: Sequence[File], ranges: np.ndarray, out: np.ndarray) -> None:
        self._ranges.read(files, ranges, out)

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        reading.read_ranges([file], np.array([[0, offset, len(out), 0]], np.int64), np.asarray(out))

    def bucket_of(self, file: File) -> str:
        return top_folder(file.uri)

    def cache_key(self, file: File) -> tuple[object, ...] | None:
        return None if file.undated else (file.ctime_ns, file.uri, file.size, file.version)
