"""Bytes to rows. Nothing outside this package knows one format from another.

A `Format` recognises its files, describes each as a `Shard`, and opens shards as a `Reader`, which gives
their rows. Two bases do most of a new format's work: `row_groups` for files that decode to groups of Arrow
rows, and `indexed` for records at scanned offsets. docs/extending.md adds one step by step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol, runtime_checkable

from batchwire import Csv, Error, Raw
from batchwire_server.base.registry import Registry
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import Entry, File
from batchwire_server.storage.streams import COMPRESSED_EXTENSIONS

__all__ = [
    "FORMATS",
    "Detection",
    "Format",
    "OpenContext",
    "Precedence",
    "Reader",
    "Shard",
    "ShardsByColumn",
    "SourceFiles",
]

ShardsByColumn = Mapping[str, Sequence[Shard]]
"""For parallel arrays, each column's shards, paired. Any other dataset has one list, under the name ""."""


class Precedence(IntEnum):
    """Which format a folder of several is read as, once `skipped_files` is accepted.

    Among USUAL formats it is the first in `FORMATS`. Among LAST ones it is the one with far more files, or
    else with more bytes.
    """

    USUAL = 1
    LAST = 2
    """Files that often lie beside other data without being data."""


@dataclass
class SourceFiles:
    """All that the listing of one path, folder or glob has found, shards or not."""

    entries: Sequence[Entry]
    hidden: set[str] = field(default_factory=set)
    """Paths that were passed over for starting with _ or a dot."""
    glob: Sequence[str] = ()
    """The parts of the source that follow `root`."""
    nearby: Callable[[str], list[Entry]] = lambda path: []
    """The files of another path, folder or glob, such as a table's log. Empty if missing or forbidden."""
    until_ns: int | None = None
    """Set where the files are wanted as they were at an earlier time."""
    changed_ns: int = 0
    """When the choice of shards last changed, where that can be after the newest file."""

    @property
    def root(self) -> str:
        """The folder that the entries' names start from, with its slash."""
        return self.entries[0].root

    @property
    def is_folder(self) -> bool:
        """Whether the source is a folder, and not a file or a glob."""
        return not (self.entries[0].explicit or self.entries[0].wildcards)


def extension_of(name: str, *, under_compression: bool = False) -> str:
    """The last extension in lower case, or "". `under_compression` looks past one such as .gz."""
    _, *extensions = name.rpartition("/")[2].lower().split(".")
    if under_compression and extensions and extensions[-1] in COMPRESSED_EXTENSIONS:
        extensions.pop()
    return extensions[-1] if extensions else ""


@dataclass(frozen=True)
class Detection:
    """How a format's files are told from others. Extensions are in lower case, with no dot."""

    extensions: tuple[str, ...] = ()
    fallback_extensions: tuple[str, ...] = ()
    """Extensions that count only in a folder with no other data, such as json and csv."""
    companion_extensions: tuple[str, ...] = ()
    compressible: bool = False
    """Whether an extension such as .gz may follow its own."""
    precedence: Precedence = Precedence.USUAL
    detected: bool = True
    """False if it must be asked for by name."""
    variant_of: str | None = None
    """The format whose files it reads in another way. A variant is never detected."""


class Format(ABC):
    """One value of a dataset's `format`. It keeps no state, and any thread may call it.

    What only some formats can do is in the protocols below. Callers test for them with `isinstance`.
    """

    name: str
    """Fingerprints and manifests hold it, so it can never change."""
    title: str
    """What messages call its files."""
    detection = Detection()
    has_headers: bool = True
    """False if `describe` reads nothing. Each file is then one row."""
    scans: bool = False
    """Whether `describe` may read a whole file, so that its result is worth keeping on disk."""
    partitioned: bool = False
    """Whether folders such as `lang=en` give it columns."""
    smaller_blocks: str = "write smaller shards"
    """Advice for a weak shuffle, where a section can only be read whole."""

    def recognises(self, head: bytes) -> bool:
        """Whether a file that starts with this KiB is of this format. Asked only if its name is no help."""
        return False

    def prefers(self, head: bytes) -> bool:
        """Whether a file that starts so is its own, where another format has the same fallback extension."""
        return False

    def claims(self, name: str) -> bool:
        """Whether a file's extension says that it is of this format."""
        return extension_of(name, under_compression=self.detection.compressible) in self.detection.extensions

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        """Choose the shards from the files that seem to be of this format, by what else the folder holds."""
        return candidates

    def companions(self, entry: Entry, context: OpenContext) -> tuple[File, ...]:
        """The other files that define this one's rows, such as its index."""
        return ()

    def ambiguity(self, shards: Sequence[Shard]) -> str | None:
        """An error's message if these shards' rows could be read in two ways. Giving `format` settles it."""
        return None

    @abstractmethod
    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        """Read what `open` needs to know of one file. The result is cached, and stored in manifests."""

    @abstractmethod
    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        """Open a reader. The headers may come from a manifest, so check them before trusting them."""


@runtime_checkable
class Pairs(Protocol):
    """A format that can read parallel arrays, in which each column has its own files."""

    def open_paired(self, shards: ShardsByColumn, context: OpenContext) -> Reader:
        """Open parallel arrays."""


@runtime_checkable
class HasArguments(Protocol):
    """A format with arguments from the user, such as `Raw`'s dtype. Its `repr` shows them."""

    def for_manifest(self, shards: Sequence[Shard]) -> Format | None:
        """This format with the arguments in a manifest's headers. None if the user gave others."""


@runtime_checkable
class MayBeSamples(Protocol):
    """A format of arrays whose files could each be one row, which its variant NAME-files reads."""

    columns_align: bool
    """False if a file's arrays may differ in length, so that only a choice of them is sure to open."""

    def like_samples(self, shards: Sequence[Shard]) -> bool:
        """Whether each file seems to be one row."""


@runtime_checkable
class ChecksFiles(Protocol):
    def header_problems(self, shards: ShardsByColumn, context: OpenContext) -> list[Error]:
        """Read every file's header for `inspect`, in a format that reads none on opening."""


FORMATS: Registry[str, Format] = Registry(
    {
        "npy": "formats.numpy.npy:NPY",
        "npy-files": "formats.numpy.npy_files:NPY_FILES",
        "npz": "formats.numpy.npz:NPZ",
        "parquet": "formats.parquet:PARQUET",
        "recordio": "formats.recordio:RECORDIO",
        "insightface": "formats.recordio:INSIGHTFACE",
        "recordio-raw": "formats.recordio:RAW",
        "npz-files": "formats.numpy.npz_files:NPZ_FILES",
        "raw": "formats.numpy.headerless:HEADERLESS",
        "megatron": "formats.megatron:MEGATRON",  # before all that go by magic, which its tokens may spell
        "llmc": "formats.numpy.headerless:LLMC",
        "arrow": "formats.arrow:ARROW",
        "webdataset": "formats.webdataset:WEBDATASET",
        "tfrecord": "formats.tfrecord:TFRECORD",
        "jsonl": "formats.jsonl:JSONL",
        "json": "formats.jsonl:JSON",
        "csv": "formats.csv:CSV",
        "text": "formats.text:TEXT",
        "files": "formats.files:FILES",
    }
)


def format_for(option: str | Raw | Csv) -> Format:
    """What a dataset's `format` means."""
    if isinstance(option, Raw):
        from batchwire_server.formats.numpy.headerless import RawFormat

        return RawFormat(option)
    if isinstance(option, Csv):
        from batchwire_server.formats.csv import CsvFormat

        return CsvFormat(option)
    return FORMATS[option]
