"""The base of every store that is reached over a network."""

import random
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from batchwire import Unavailable
from batchwire_server.base.progress import Progress
from batchwire_server.storage.access import Access
from batchwire_server.storage.files import Entry, File
from batchwire_server.storage.remote import listing
from batchwire_server.storage.remote.disk_cache import DiskCache
from batchwire_server.storage.remote.ranges import RangeReader
from batchwire_server.storage.stores import Store

T = TypeVar("T")

ATTEMPTS = 10
GIVE_UP_S = 40  # under the client's default patience, so that it hears the reason
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 2.0

_jitter = random.Random()


class RemoteStore(Store):
    """A subclass makes single requests: `head`, `pages` and `read_into`. It may wrap each in `retrying`."""

    def __init__(self, cache: DiskCache | None) -> None:
        self._ranges = RangeReader(self, cache)

    @property
    def endpoint(self) -> str:
        """Tells two services with the same URIs apart, in the disk cache."""
        return ""

    @abstractmethod
    def head(self, uri: str) -> File | None:
        """One object, or None if there is none."""

    @abstractmethod
    def pages(self, prefix: str, *, deep: bool, size: int = 1000) -> Iterator[tuple[list[File], list[str]]]:
        """The objects whose URIs start with `prefix`, in no order. Unless `deep`, folders stand for what they
        hold.

        One that is listed without its size has `listing.UNKNOWN_SIZE`.
        """

    @abstractmethod
    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        """Fill `out`, which is not empty. Raises `files.changed` unless the object still has that version."""

    def split(self, uri: str) -> tuple[str, str]:
        """The URI of the bucket, and the key in it."""
        scheme, _, path = uri.partition("://")
        bucket, _, key = path.partition("/")
        return f"{scheme}://{bucket}", key

    def lists_partial_names(self, folder: str) -> bool:
        """Whether a prefix given to `pages` may end in the middle of a name."""
        return True

    def find(self, source: str, access: Access, progress: Progress, hidden: set[str]) -> list[Entry]:
        return listing.find(self, source, access, progress, hidden)

    def folders(self, root: str) -> set[str]:
        return listing.folders(self, root)

    def folder_changed_ns(self, path: str) -> int:
        return listing.folder_changed_ns(self, path)

    def stat(self, path: str, access: Access) -> File | None:
        access.check(path)
        return self.head(path)

    def read_ranges(self, files: Sequence[File], ranges: np.ndarray, out: np.ndarray) -> None:
        self._ranges.read(files, ranges, out)


class PassingFault(Unavailable):
    """A request failed in a way that another try may not."""


def retrying(request: Callable[[int], T]) -> T:
    """Calls `request` with the number of its try, after growing pauses, for as long as its faults pass."""
    deadline = time.monotonic() + GIVE_UP_S
    attempt = 0
    while True:
        try:
            return request(attempt)
        except PassingFault:
            if attempt + 1 >= ATTEMPTS or time.monotonic() > deadline:
                raise
        time.sleep(_jitter.uniform(0, min(FIRST_PAUSE_S * 2**attempt, LONGEST_PAUSE_S)))
        attempt += 1
