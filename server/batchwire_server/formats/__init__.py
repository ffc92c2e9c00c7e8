"""Bytes to rows. Nothing outside this package knows one format from another.

A `Format` recognises its files, describes each as a `Shard`, and opens shards as a `Reader`, which gives
their rows. Two bases do most of a new format's work: `row_groups` for files that decode to groups of Arrow
rows, and `indexed` for records at scanned offsets. docs/extending.md adds one step by step.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from batchwire import DataError, Error
from batchwire_server.base.registry import Registry
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import Entry, File

__all__ = ["FORMATS", "Format", "OpenContext", "Reader", "Shard", "ShardsByColumn"]

ShardsByColumn = Mapping[str, Sequence[Shard]]
"""For parallel arrays, each column's shards, paired. Any other dataset has one list, under the name ""."""


class Format(ABC):
    """One value of a dataset's `format`. It keeps no state, and any thread may call it."""

    name: str
    """Fingerprints and manifests hold it, so it can never change."""
    title: str
    """What messages call its files."""
    extensions: tuple[str, ...] = ()
    """In lower case, with no dot."""
    companion_extensions: tuple[str, ...] = ()
    variant_of: str | None = None
    """The format whose files it reads in another way. A variant is asked for by name, and never detected."""
    pairs: bool = False
    """Whether `open_paired` works."""
    has_headers: bool = True
    """False if `describe` reads nothing."""
    columns_align: bool = True
    """False if a file's columns may differ in length, so that only a choice of them is sure to open."""
    smaller_blocks: str = "write smaller shards"
    """Advice for a weak shuffle, where a section can only be read whole."""

    def recognises(self, head: bytes) -> bool:
        """Whether a file that starts with this KiB is of this format. Asked only if its name is no help."""
        return False

    def companions(self, entry: Entry, context: OpenContext) -> tuple[File, ...]:
        """The other files that define this one's rows, such as its index."""
        return ()

    @abstractmethod
    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        """Read what `open` needs to know of one file. The result is cached, and stored in manifests."""

    @abstractmethod
    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        """The shards' headers may come from a manifest, and so must be checked before they are trusted."""

    def open_paired(self, shards: ShardsByColumn, context: OpenContext) -> Reader:
        raise DataError(f"Files in {self.name} format cannot be parallel arrays.")

    def warnings(self, shards: ShardsByColumn, context: OpenContext, *, detected: bool) -> Iterable[str]:
        """Signs that a folder can be read, but probably not as its owner means."""
        return ()

    def header_problems(self, shards: ShardsByColumn, context: OpenContext) -> list[Error]:
        """For `inspect`, of a format with no `has_headers`: what only reading each file would show."""
        return []


FORMATS: Registry[str, Format] = Registry(
    {
        "npy": "formats.numpy.npy:NPY",
        "npy-files": "formats.numpy.npy_files:NPY_FILES",
        "npz": "formats.numpy.npz:NPZ",
        "parquet": "formats.parquet:PARQUET",
        "recordio": "formats.recordio:RECORDIO",
        "insightface": "formats.recordio:INSIGHTFACE",
        "recordio-raw": "formats.recordio:RAW",
    }
)
