"""A file, pinned to the version that was seen when its dataset was opened."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batchwire import DataError

if TYPE_CHECKING:
    from batchwire_server.storage.access import Access

_BLOB = re.compile(r"[0-9a-f]{30}[^/]*\Z")


@dataclass(frozen=True, slots=True)
class Route:
    """How a file on a web server is reached. It is never written down or shown, as it may hold a secret."""

    url: str = field(repr=False)
    access: "Access"
    """Where its redirects may lead."""


class File(NamedTuple):
    uri: str
    """An absolute path with links resolved, or a URI such as s3://bucket/key."""
    size: int
    version: str
    """In a store, its ETag or the like; on disk, the mtime in nanoseconds."""
    modified_ns: int = 0
    """When it was written, if a listing said. It tells a job's files from those added later."""
    inode: int = 0
    """On disk, its device and inode numbers folded into one, so that no other file can pass for it."""
    ctime_ns: int = 0
    mounted: bool = False
    """Whether it lies on a network mount."""
    made_up_ns: int | None = None
    """The mtime that its mount shows, if that mount keeps no dates."""
    route: Route | None = None

    @property
    def remote(self) -> bool:
        """Whether each read of it costs a round trip: it lies in a store, or on a network mount."""
        return self.mounted or self.uri[0] != "/"

    @property
    def undated(self) -> bool:
        return self.made_up_ns is not None

    @property
    def on_disk(self) -> bool:
        """Whether it has a path, and so links, an inode and an mtime. A file on a mount has."""
        return self.uri[0] == "/"


class Entry(NamedTuple):
    """A file as a listing found it."""

    file: File
    path: str
    """As the user would spell it, links unresolved. Extensions, partitions and companions go by this."""
    name: str
    """Relative to the folder, or to the glob's fixed part; a lone file's base name. Copies share it."""
    wildcards: tuple[str, ...] = ()
    """The text that each wildcard of the glob matched."""
    explicit: bool = False
    """The user named this very file, so it must not be skipped as a stray."""
    facts: tuple[tuple[str, str], ...] = ()
    """Items for its shard's header that the file does not hold, such as those from a table's log."""

    @property
    def root(self) -> str:
        """The folder that `name` starts from, with its slash."""
        return self.path.removesuffix(self.name)

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]


def is_blob(file: File) -> bool:
    """Whether it is named by a hash of its content, as in the caches of the Hub, DVC and git-annex.

    A dataset's files are links into such a cache, and two of them share a blob if they happen to be equal.
    """
    return bool(_BLOB.search(file.uri))


def changed(file: File, how: str) -> DataError:
    return DataError(
        f"{file.uri!r} has {how} since its dataset was opened. Restore it, or open the dataset again "
        "(and write its manifest again, if it has one)."
    )


def check_range(file: File, offset: int, length: int) -> None:
    if not 0 <= offset <= offset + length <= file.size:
        raise DataError(
            f"{file.uri!r} is truncated or damaged: it has {file.size:,} bytes, "
            f"but {length:,} are wanted from byte {offset:,}."
        )


def check_ranges(files: Sequence[File], ranges: np.ndarray) -> None:
    for number, offset, length, _ in ranges.tolist():
        check_range(files[number], offset, length)
