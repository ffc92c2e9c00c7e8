"""The base of every store that is reached over a network."""

import random
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from batchwire import NotFound, Unavailable
from batchwire_server.base import counters, limits
from batchwire_server.base.progress import Progress
from batchwire_server.storage.access import Access, Forbidden, denied
from batchwire_server.storage.files import Entry, File
from batchwire_server.storage.globs import MOST_HIDDEN, Glob, first_wildcard
from batchwire_server.storage.remote.disk_cache import DiskCache
from batchwire_server.storage.remote.ranges import RangeReader
from batchwire_server.storage.stores import Store

T = TypeVar("T")

ATTEMPTS = 10
GIVE_UP_S = 40  # under the client's default patience, so that it hears the reason
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 2.0
UNKNOWN_SIZE = -1
_HADOOP_MARKER = "_$folder$"
_FOLDER_MARKERS = ("/", _HADOOP_MARKER)  # the first is the console's
_FEW_FOLDERS = 8

_jitter = random.Random()


class RemoteStore(Store):
    """A subclass makes single requests: `head`, `pages` and `read_into`. It may wrap each in `retrying`."""

    writable = False
    """Whether it has `upload`."""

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
        """Pages of the objects whose URIs start with `prefix`, and of folders, in no order.

        With `deep` there are no folders, and without it none of the objects in them. An object that is
        listed without its size has `UNKNOWN_SIZE`.
        """

    @abstractmethod
    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        """Fill `out`, which is not empty. Raises `files.changed` unless the object still has that version."""

    def upload(self, path: str, uri: str) -> None:
        """Make a local file the object at `uri`, all at once."""
        raise NotImplementedError

    def pin_sources(self, sources: Sequence[str], access: Access) -> list[str]:
        """One opening's sources, with any name that moves, such as a branch's, fixed to its present place."""
        return list(sources)

    def admit(self, file: File, access: Access) -> File:
        """A manifest's file, ready for this caller to read. Every read checks its version."""
        access.check(file.uri)
        return file

    def bucket_of(self, file: File) -> str:
        return self.split(file.uri)[0]

    def cache_key(self, file: File) -> tuple[object, ...] | None:
        return (self.endpoint, file.uri, file.size, file.version) if file.version else None

    def split(self, uri: str) -> tuple[str, str]:
        """The URI of the bucket, and the key in it."""
        scheme, _, path = uri.partition("://")
        bucket, _, key = path.partition("/")
        return f"{scheme}://{bucket}", key

    def lists_partial_names(self, folder: str) -> bool:
        """Whether a prefix given to `pages` may end in the middle of a name."""
        return True

    def find(self, source: str, access: Access, progress: Progress, hidden: set[str]) -> list[Entry]:
        bucket, key = self.split(source)
        parts = key.removesuffix("/").split("/") if key else []
        plain = first_wildcard(parts)
        roots = {count: "/".join([bucket, *parts[:count]]) for count in range(len(parts), plain - 1, -1)}
        if not access.allows(roots[len(parts)]):
            raise denied(source)

        lone = []
        if parts and not source.endswith("/"):
            try:
                if file := self.head(source):
                    lone = [Entry(file, source, parts[-1], explicit=True)]
            except Forbidden:
                pass  # a missing key answers so too, and the listing will tell
            if lone and lone[0].file.size:  # an empty object may only mark a folder
                return lone

        # A folder that exists is meant as it is spelled, whatever characters its name holds.
        for count, root in roots.items():
            if not access.allows(root):
                raise denied(source)
            try:
                if count == plain or any(files for files, _ in self.pages(root + "/", deep=True, size=1)):
                    glob = Glob(parts[count:] + [""] * (count < len(parts) and source.endswith("/")))
                    return self._list(root + "/", glob, progress, hidden) or lone
            except Forbidden:
                if lone:
                    return lone
                if count == plain:
                    raise
        raise NotFound(f"{source!r} does not exist.")

    def folders(self, root: str) -> set[str]:
        """A store shows a folder that has any object under it, or a marker."""
        found = set()
        for files, below in self.pages(root, deep=False):
            marked = [*below, *(file.uri for file in files if file.uri.endswith(_FOLDER_MARKERS))]
            found |= {uri[:-1] if uri.endswith("/") else uri.removesuffix(_HADOOP_MARKER) for uri in marked}
        return {path[len(root) :] for path in found} - {""}

    def folder_changed_ns(self, path: str) -> int:
        """When the folder's first object was written."""
        pages = self.pages(path + "/", deep=True, size=1)
        return next((files[0].modified_ns for files, _ in pages if files), 0)

    def stat(self, path: str, access: Access) -> File | None:
        access.check(path)
        return self.head(path)

    def read_ranges(self, files: Sequence[File], ranges: np.ndarray, out: np.ndarray) -> None:
        self._ranges.read(files, ranges, out)

    def _list(self, root: str, glob: Glob, progress: Progress, hidden: set[str]) -> list[Entry]:
        entries: list[Entry] = []

        def gather(prefix: str, *, deep: bool) -> list[str]:
            """Add the matches under a prefix. Unless `deep`, return the folders that may hold more."""
            wanted = []
            for files, folders in self.pages(prefix, deep=deep):
                wanted += [folder for folder in folders if glob.step(glob.start, folder[len(root) : -1])]
                for file in files:
                    name, states = file.uri[len(root) :], glob.start
                    for depth, part in enumerate(parts := name.split("/"), 1):
                        before, states = states, glob.step(states, part)
                        if before and not states and len(hidden) < MOST_HIDDEN and glob.hides(before, part):
                            hidden.add(root + "/".join(parts[:depth]))
                    wildcards = glob.matched(states)
                    if wildcards is not None and not file.uri.endswith(_FOLDER_MARKERS):
                        entries.append(Entry(file, file.uri, name, wildcards))
                progress.advance(0)
                limits.enforce(len(entries), limits.SHARDS, f"Objects in {root!r}", "Use larger shards.")
            return wanted

        # Looking at one level first keeps `*.npy` from listing the millions of keys in a folder beside them.
        start = root + glob.lead if self.lists_partial_names(root) else root
        folders = gather(start, deep=not glob.parts or glob.parts[0] == "**")
        if len(folders) > _FEW_FOLDERS:
            entries.clear()
            folders = [start]
        for folder in folders:
            gather(folder, deep=True)
        return [
            self._sized(entry, progress) if entry.file.size == UNKNOWN_SIZE else entry for entry in entries
        ]

    def _sized(self, entry: Entry, progress: Progress) -> Entry:
        if (file := self.head(entry.file.uri)) is None:
            raise NotFound(f"{entry.file.uri!r} was listed, but does not exist. Open the dataset again.")
        progress.advance(0)
        return entry._replace(file=file._replace(modified_ns=entry.file.modified_ns))


class TransientError(Unavailable):
    """A request failed in a way that another try may not."""

    wait_s = 0.0
    """How long the store has asked to be left alone."""


def failed_often(who: str, uri: str, attempt: int, fault: str, wait_s: float = 0.0) -> TransientError:
    """What to raise after a fault that may pass. It is worded for the try that turns out to be the last."""
    wait = f" It asks for a pause of {wait_s:.0f} s." if wait_s else ""
    error = TransientError(f"{who} failed {attempt + 1} times on {uri!r}. The last fault was: {fault}.{wait}")
    error.wait_s = wait_s
    return error


def retrying(request: Callable[[int], T]) -> T:
    """Call `request` with the number of its try. After a `TransientError`, back off and try again."""
    deadline = time.monotonic() + GIVE_UP_S
    attempt = 0
    while True:
        counters.add("s3_requests")
        counters.add("s3_retries", attempt > 0)
        try:
            return request(attempt)
        except TransientError as error:
            if attempt + 1 >= ATTEMPTS or (left_s := deadline - time.monotonic()) < 0:
                raise
            asked_s = min(error.wait_s, left_s)
        time.sleep(asked_s + _jitter.uniform(0, min(FIRST_PAUSE_S * 2**attempt, LONGEST_PAUSE_S)))
        attempt += 1
