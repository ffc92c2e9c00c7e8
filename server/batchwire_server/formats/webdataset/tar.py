"""The members of a tar, and the samples that they make.

Python's tarfile is not used: it takes a file that was cut between two members for a whole one, and is some
twenty times slower.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from batchwire_server.base import limits

BLOCK = 512
KEY = "__key__"
_ZEROS = bytes(BLOCK)
_FILES, _LINKS = b"0\x007", b"12"
_LONG_NAME, _LONG_LINK, _PAX, _SPARSE = b"LKxS"
_SYMBOLIC = ord("2")
_BARE = b"123456"  # the kinds that have no data, whatever size they state
_MOST_NOTE_BYTES = 4 * limits.MIB  # of all the long names and pax records of one member


class BadTar(Exception):
    """Its text continues a sentence whose subject is the tar."""


class TarSource(Protocol):
    position: int

    def read(self, length: int) -> bytes: ...

    def skip(self, length: int) -> bool: ...


class Member(NamedTuple):
    key: bytes
    extension: str
    """Empty if the member belongs to no sample."""
    first: int
    """Where its first header starts."""
    start: int
    """Where its data starts."""
    size: int
    path: bytes
    link: bytes | None = None
    """The path that it leads to, if it is a link."""
    symbolic: bool = False

    @property
    def stop(self) -> int:
        return self.start + self.size + -self.size % BLOCK

    @property
    def name(self) -> str:
        return self.path.decode(errors="backslashreplace")


class MemorySource:
    def __init__(self, data: memoryview) -> None:
        self._data, self.position = data, 0

    def read(self, length: int) -> bytes:
        data = bytes(self._data[self.position : self.position + length])
        self.position += len(data)
        return data

    def skip(self, length: int) -> bool:
        self.position += length
        return self.position <= len(self._data)


def is_header(block: bytes) -> bool:
    """Whether it has its own checksum, which is the sum of its bytes with that field taken as spaces."""
    try:
        stated = int(block[148:156].strip(b"\0 "), 8)
    except ValueError:
        return False
    # Adler-32 starts with such a sum, plus one. It is exact for up to 256 bytes.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:BLOCK]) & 0xFFFF) - 2
    return len(block) >= BLOCK and stated == total - sum(block[148:156]) + 8 * ord(" ")


def members(source: TarSource, *, whole: bool) -> Iterator[Member]:
    """A tar's files and links. With `whole`, the source must have an end marker.

    Each is yielded before its data is skipped, so one that is too large can be refused without inflating it.
    """
    first = source.position
    notes: dict[bytes, bytes] = {}
    while (block := source.read(BLOCK)) != _ZEROS:
        if len(block) < BLOCK:
            if whole or block:
                raise BadTar("is truncated: it has no end marker")
            return
        if not is_header(block):
            raise BadTar(f"is damaged or no tar: there is no header at byte {source.position - BLOCK:,}")
        kind, size = block[156], _number(block[124:136])
        if kind in (_LONG_NAME, _LONG_LINK, _PAX):
            too_long = source.position - first + size > _MOST_NOTE_BYTES
            if too_long or len(data := source.read(size + -size % BLOCK)) < size:
                raise BadTar(f"is truncated or damaged, in the header at byte {first:,}")
            field = b"path" if kind == _LONG_NAME else b"linkpath"
            notes |= _pax_records(data[:size]) if kind == _PAX else {field: data.partition(b"\0")[0]}
            continue
        if kind == _SPARSE or (notes and any(name.startswith(b"GNU.sparse") for name in notes)):
            raise BadTar("has a sparse member. Write it again without tar's --sparse")
        size = 0 if kind in _BARE else _decimal(notes[b"size"]) if b"size" in notes else size
        start, path = source.position, notes.get(b"path") or _name(block)
        if kind in _FILES:
            yield Member(*_split(path), first, start, size, path)
        elif kind in _LINKS:
            link = notes.get(b"linkpath") or block[157:257].partition(b"\0")[0]
            yield Member(*_split(path), first, start, size, path, link, kind == _SYMBOLIC)
        if not source.skip(size + -size % BLOCK):
            raise BadTar(f"is truncated, in the member at byte {first:,}")
        first, notes = source.position, {}
    if notes:
        raise BadTar(f"is damaged: the header at byte {first:,} has no member")


def _name(block: bytes) -> bytes:
    name = block[:100].partition(b"\0")[0]
    if block[345] and block[257:263] == b"ustar\0":  # GNU tar keeps times where POSIX has the prefix
        return block[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _split(path: bytes) -> tuple[bytes, str]:
    """A member's key and extension, as the webdataset library finds them. Empty if it is of no sample."""
    folder, slash, name = path.rpartition(b"/")
    stem, _, extension = name.partition(b".")
    top = path.partition(b"/")[0]
    if not (stem and extension) or (top.startswith(b"__") and top.endswith(b"__")):
        return b"", ""  # which includes the "._" files that macOS adds
    return folder + slash + stem, extension.decode(errors="backslashreplace").lower()


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for large sizes
        return int.from_bytes(field[1:])
    digits = field.strip(b"\0 ")
    if digits.strip(b"01234567"):
        raise BadTar("is damaged: a size is not a number")
    return int(digits or b"0", 8)


def _decimal(digits: bytes) -> int:
    if not (digits.isdigit() and len(digits) < 20):
        raise BadTar("is damaged: a pax record has a bad number")
    return int(digits)


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Parse pax records. Each is "LENGTH name=value" and a newline, where the length counts all of it."""
    records, at = {}, 0
    while at < len(data):
        space = data.find(b" ", at)
        end = at + _decimal(data[at:space])
        if not at < space < end <= len(data) or data[end - 1] != ord("\n"):
            raise BadTar("is damaged: a pax record does not have its length")
        name, _, value = data[space + 1 : end - 1].partition(b"=")
        records[name], at = value, end
    return records
