"""What `Storage` needs of a place where files lie, and the schemes that name such places."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from batchwire_server.base.progress import Progress
from batchwire_server.base.registry import Registry
from batchwire_server.storage.files import Entry, File

if TYPE_CHECKING:
    from batchwire_server.storage.access import Access
    from batchwire_server.storage.remote.store import RemoteStore


class Store(ABC):
    """`Storage` owns one for the local disk and one for each scheme in use. Any thread may call it."""

    @abstractmethod
    def find(self, source: str, access: Access, progress: Progress, hidden: set[str]) -> list[Entry]:
        """The files of a path, folder or glob, in no order.

        The first paths that are passed over for starting with _ or a dot go into `hidden`.
        """

    @abstractmethod
    def folders(self, root: str) -> set[str]:
        """The names of the folders directly in this one, which ends with a slash. Empty ones count."""

    @abstractmethod
    def folder_changed_ns(self, path: str) -> int:
        """A time at which this folder existed, and which stays the same while the folder does."""

    @abstractmethod
    def stat(self, path: str, access: Access) -> File | None:
        """One literal path as it is now, or None if there is no such file."""

    @abstractmethod
    def read_ranges(self, files: Sequence[File], ranges: np.ndarray, out: np.ndarray) -> None:
        """As `Storage.read_ranges`: exactly the pinned versions' bytes, or an error."""

    def read_whole(
        self, uri: str, access: Access, allocate: Callable[[int], np.ndarray]
    ) -> np.ndarray | None:
        """A file as it is now, in the uint8 array that `allocate` gives for its size. None if there is none.

        A store that can do so in one request overrides this.
        """
        if (file := self.stat(uri, access)) is None:
            return None
        self.read_ranges([file], np.array([[0, 0, file.size, 0]], np.int64), out := allocate(file.size))
        return out


STORES: Registry[str, type[RemoteStore]] = Registry(
    {
        "s3": "storage.s3.store:S3Store",
        "gs": "storage.cloud.gcs:GcsStore",
        **dict.fromkeys(("az", "abfs", "abfss"), "storage.cloud.azure:AzureStore"),
        **dict.fromkeys(("http", "https"), "storage.web.plain:HttpStore"),
        "hf": "storage.web.hub:HubStore",
    }
)

HUB_URI = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/convert/[\w.-]+|refs/pr/[0-9]+|[^/]+))?((?:/.*)?)",
    re.ASCII | re.DOTALL,
)
"""Its groups are the repository, the revision if there is one, and the path with its first slash."""
_URL = re.compile(r"([^:/]+://)(?:[^/?#]*@)?([^?#]*)")
_SIGNATURE = re.compile(r"\?(?:.*[&-])?(?:sig|signature)=.*", re.IGNORECASE | re.DOTALL)


def scheme_of(path: str) -> str:
    """The scheme of a store's URI, such as "s3". Empty for a local path."""
    scheme, marked, _ = path.partition("://")
    return scheme if marked and scheme in STORES else ""


def is_remote(path: str) -> bool:
    return bool(scheme_of(path))


def is_uri(source: str) -> bool:
    """Whether a source is written as a URI, of any scheme."""
    return "://" in source


def check_scheme(source: str) -> str | None:
    """What is wrong with a URI whose scheme no store has."""
    if is_uri(source) and not (is_remote(source) or source.startswith("file://")):
        known = ", ".join(f"{scheme}://" for scheme in ("file", *STORES))
        return f"{without_secrets(source)!r} cannot be read: give a path, or a URI that starts with {known}."
    return None


def check_writable(uri: str) -> None:
    """Raise `ValueError` for a URI that `Storage.writing` does not take."""
    if is_uri(uri) and not (is_remote(uri) and STORES[scheme_of(uri)].writable):
        raise ValueError(
            f"{without_secrets(uri)!r} cannot be written to. Give a local path, or a URI on S3, GCS or Azure."
        )


def without_secrets(source: str) -> str:
    """A source as it may be shown or written down: with no password, query or signature."""
    if is_web(source) or (is_uri(source) and not is_remote(source)):
        return "".join(match.groups()) if (match := _URL.match(source)) else source
    return _SIGNATURE.sub("", source) if is_remote(source) else source


def is_web(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def top_folder(source: str) -> str:
    """A source's bucket, or the first part of its path."""
    return without_secrets(source).split("://", 1)[-1].lstrip("/").partition("/")[0]
