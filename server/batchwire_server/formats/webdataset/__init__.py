"""WebDataset, on the `indexed` base: a row is a run of a tar's members that share a key.

`tar` finds the members. Describing scans their headers once, and `reading` turns samples into columns.
"""

from array import array
from collections import Counter
from collections.abc import Sequence

import xxhash

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.formats import Format, OpenContext, Reader, Shard
from batchwire_server.formats.indexed import scanned_header
from batchwire_server.formats.webdataset import tar
from batchwire_server.formats.webdataset.reading import KEY, WebDatasetReader
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import ByteStream, compression_of, inflated_head

_HASHED_BYTES = 4 * limits.KIB
_MOST_PADDING = limits.MIB + 2 * tar.BLOCK  # tar's largest record


class WebDatasetFormat(Format):
    name, title, extensions = "webdataset", "tar", ("tar", "tgz")
    compressible = scans = True
    smaller_blocks = "decompress the tars"

    def recognises(self, head: bytes) -> bool:
        return any(
            block[257:262] == b"ustar" and tar.is_header(block) for block in (head, inflated_head(head))
        )

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        head = context.storage.read(entry.file, 0, min(entry.file.size, _HASHED_BYTES)).tobytes()
        compression = None if tar.is_header(head) else compression_of(head)
        stream, scan = ByteStream(context.storage, entry, compression), _Scan(entry)
        try:
            for number, member in enumerate(tar.members(stream, whole=True)):
                scan.add(member)
                if number % 256 == 0:
                    context.progress.advance(0)
            padding = stream.read(_MOST_PADDING + 1)
            if len(padding) > _MOST_PADDING or padding.strip(b"\0"):
                raise tar.BadTar("goes on after its end marker, so it is damaged, or is several tars joined")
        except tar.BadTar as error:
            raise DataError(f"{entry.path!r} {error}. Write or copy it again.") from None
        scan.end_sample()
        scan.names.update(head)
        header = scanned_header(scan.offsets, scan.end, compression)
        return Shard(entry, header | {"members": scan.counts, "notes": scan.notes}, scan.names.hexdigest())

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return WebDatasetReader(shards, context)


WEBDATASET = WebDatasetFormat()


class _Scan:
    """Groups one tar's members into samples."""

    def __init__(self, entry: Entry) -> None:
        self._path, self.offsets, self.end = entry.path, array("q"), 0
        self.counts: Counter[str] = Counter()
        """The samples that have each extension."""
        self.notes: dict[str, str] = {}
        """An example of each oddity, by the names that `reading` knows."""
        self.names = xxhash.xxh3_64()
        self._key, self._extensions = b"", set[str]()
        self._earlier: dict[bytes, frozenset[str]] = {}
        self._sets: dict[frozenset[str], frozenset[str]] = {}  # so that equal ones are one object

    def add(self, member: tar.Member) -> None:
        if member.is_link:
            self.notes.setdefault("link", _name(member.key, member.extension))
            return
        if member.key != self._key:
            self.end_sample()
            self._key = member.key
            self.offsets.append(member.first)
        if member.extension in self._extensions or member.extension == KEY:
            raise DataError(
                f"{self._path!r} has member {_name(member.key, member.extension)!r} twice in one sample. "
                "Write it again with a key of its own for each sample."
            )
        self._extensions.add(member.extension)
        self.counts[member.extension] += 1
        self.end = member.start + member.size + -member.size % tar.BLOCK
        self.names.update(b"%s %d " % (member.key, member.start))
        if len(self.counts) > limits.TAR_COLUMNS or self.end - self.offsets[-1] > limits.ROW_BYTES:
            self._refuse()

    def end_sample(self) -> None:
        extensions = frozenset(self._extensions)
        if (before := self._earlier.get(self._key)) and extensions and before.isdisjoint(extensions):
            self.notes.setdefault("scattered", _name(self._key, min(extensions)))
        self._earlier[self._key] = self._sets.setdefault(extensions, extensions)
        self._extensions.clear()

    def _refuse(self) -> None:
        advice = "An extension starts at a name's first dot, so write it again with no dots in the keys."
        limits.enforce(len(self.counts), limits.TAR_COLUMNS, f"Extensions in {self._path!r}", advice)
        what = f"Bytes in one sample of {self._path!r}"
        limits.enforce(
            self.end - self.offsets[-1], limits.ROW_BYTES, what, "Is it a tar of shards? Unpack it."
        )


def _name(key: bytes, extension: str) -> str:
    return f"{key.decode(errors='backslashreplace')}.{extension}"
