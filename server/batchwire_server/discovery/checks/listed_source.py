"""The listing of one source as the checks see it, and helpers for its paths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from batchwire_server.discovery.detection import FilesByFormat
from batchwire_server.formats import SourceFiles
from batchwire_server.storage import Entry


@dataclass
class ListedSource:
    """One path, folder or glob, with its files divided into shards and others."""

    found: SourceFiles
    shards: list[Entry]
    others: FilesByFormat = field(default_factory=dict)
    """The files that are not of the dataset's format."""
    in_manifest: bool = False
    """Whether the shards come from a manifest, so that the glob which chose them is not known."""

    @property
    def root(self) -> str:
        return self.found.root

    @cached_property
    def names(self) -> list[str]:
        return [entry.name for entry in self.shards]

    @cached_property
    def text(self) -> str:
        """All the names in lower case. One search of this is far quicker than a search of each."""
        return "/".join(self.names).lower()

    def beside(self, base_name: str) -> list[Entry]:
        """The files of this name among those that are not shards."""
        if len(self.found.entries) == len(self.shards):
            return []
        entries = self.others.get(None, self.found.entries)
        return [entry for entry in entries if entry.name.endswith(base_name) and entry.base_name == base_name]

    @property
    def needs_checking(self) -> bool:
        """Whether a folder or a glob has chosen its shards. A file that is named is taken as meant."""
        return bool(self.shards) and not self.shards[0].explicit

    @property
    def logged(self) -> bool:
        """Whether a table's log chose the shards, so that their names and their neighbours do not matter."""
        return "table" in dict(self.shards[0].facts)


def folder_of(path: str) -> str:
    """The folder that a path lies in, with its slash."""
    return path[: path.rfind("/") + 1]


def folders_above(folder: str) -> Iterator[str]:
    """The parent folders, nearest first, as far as the top of a disk or a bucket."""
    while (folder := folder_of(folder[:-1])) and not folder.endswith("://"):
        yield folder


def is_partition(folder: str) -> bool:
    return "=" in folder[:-1].rpartition("/")[2]


def by_folder(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    folders: dict[str, list[Entry]] = {}
    for entry in entries:
        folders.setdefault(folder_of(entry.path), []).append(entry)
    return folders
