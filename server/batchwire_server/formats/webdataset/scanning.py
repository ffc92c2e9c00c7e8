"""Describes a tar: where its runs of members with one key lie, and whether each of them is a sample."""

from array import array
from collections import Counter

import xxhash

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.formats.indexed import scanned_header
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.webdataset import tar
from batchwire_server.formats.webdataset.regrouping import regroup
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import ByteStream, compression_of

_HASHED_BYTES = 4 * limits.KIB
_USUAL_RECORD, _LARGEST_ODD_RECORD = 20, 2048
_RECORDS = (_USUAL_RECORD, 10, 126, *(2**power for power in range(16)))
"""A writer pads its tar to a whole record. These are the sizes in use, in blocks: the blocking factors."""


def describe(entry: Entry, context: OpenContext) -> Shard:
    """The header may have "regrouped" samples, to serve instead of the runs, or a "problem" to raise."""
    head = context.storage.read_head(entry.file, _HASHED_BYTES)
    compression = None if tar.is_header(head) else compression_of(head)
    stream, scan = ByteStream(context.storage, entry, compression, context.progress), _Scan(entry)
    try:
        for number, member in enumerate(tar.members(stream, whole=True)):
            scan.add(member)
            if number % 256 == 0:
                context.progress.advance(0)
        marker = stream.position - tar.BLOCK
        while padding := stream.read(limits.MIB):
            if padding.count(0) < len(padding):
                raise tar.BadTar("goes on after its end marker, so it is damaged, or is several tars joined")
    except tar.BadTar as error:
        raise DataError(f"{entry.path!r} {error}. Write or copy it again.") from None
    scan.end_run()
    scan.names.update(head)
    header = scanned_header(scan.offsets, scan.end, compression) | {"members": scan.counts, "problem": ""}
    if not is_padding(marker, stream.position, gnu=head[257:263] == b"ustar "):
        header["problem"] = (
            f"ends in {stream.position - marker:,} zero bytes, which is more padding than any usual blocking "
            "factor gives. A copy or download that stopped early leaves that, and has lost samples. Copy it "
            "again, or if it is whole, write it again without tar's -b"
        )
    elif scan.runs_are_not_samples:
        try:
            again = ByteStream(context.storage, entry, compression, context.progress)
            header["regrouped"] = regroup(tar.members(again, whole=True), context.progress)
        except tar.BadTar as error:
            header["problem"] = str(error)
    return Shard(entry, header, scan.names.hexdigest())


def is_padding(start: int, size: int, *, gnu: bool = False) -> bool:
    """Whether a writer would have put zeros from `start` to the end. `gnu` says that it had GNU's format.

    Any run of zeros is padding to some record, if only one as large as the file. So only the usual sizes
    count, unless the file's own size shows that GNU tar was given another.
    """
    blocks, padding = size // tar.BLOCK, (size - start) // tar.BLOCK - 2
    if padding <= 0 or (gnu and blocks % _USUAL_RECORD and padding < _LARGEST_ODD_RECORD):
        return True
    return any(padding < n and blocks % n == 0 for n in _RECORDS)


class _Scan:
    """Finds one tar's runs of files that share a key."""

    def __init__(self, entry: Entry) -> None:
        self._path, self.offsets, self.end = entry.path, array("q"), 0
        self.counts: Counter[str] = Counter()
        """The runs that have each extension."""
        self.runs_are_not_samples = False
        self.names = xxhash.xxh3_64()
        self._key, self._extensions = b"", set[str]()
        self._earlier: dict[bytes, frozenset[str]] = {}
        self._sets: dict[frozenset[str], frozenset[str]] = {}  # so that equal ones are one object

    def add(self, member: tar.Member) -> None:
        if (longest := max(len(member.path), len(member.link or b""))) > limits.PATH_CHARACTERS:
            what = f"Bytes in the name of the member at byte {member.first:,} of {self._path!r}"
            limits.enforce(longest, limits.PATH_CHARACTERS, what, "Write it again with shorter keys.")
        if not member.extension:
            return
        if member.link is not None:
            self.runs_are_not_samples = True
            return
        if member.key != self._key:
            self.end_run()
            self._key = member.key
            self.offsets.append(member.first)
        if member.extension in self._extensions or member.extension == tar.KEY:
            raise DataError(
                f"{self._path!r} has member {member.name!r} twice in one sample. "
                "Write it again with a key of its own for each sample."
            )
        self._extensions.add(member.extension)
        self.counts[member.extension] += 1
        self.end = member.stop
        self.names.update(b"%s %d " % (member.key, member.start))
        if len(self.counts) > limits.TAR_COLUMNS or self.end - self.offsets[-1] > limits.ROW_BYTES:
            self._refuse()

    def end_run(self) -> None:
        extensions = frozenset(self._extensions)
        if self._earlier.setdefault(self._key, self._sets.setdefault(extensions, extensions)) != extensions:
            self.runs_are_not_samples = True
        self._extensions.clear()

    def _refuse(self) -> None:
        advice = "An extension starts at a name's first dot, so write it again with no dots in the keys."
        limits.enforce(len(self.counts), limits.TAR_COLUMNS, f"Extensions in {self._path!r}", advice)
        what = f"Bytes in one sample of {self._path!r}"
        limits.enforce(
            self.end - self.offsets[-1], limits.ROW_BYTES, what, "Is it a tar of shards? Unpack it."
        )
