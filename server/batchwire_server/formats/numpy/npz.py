"""The npz format: a ZIP of .npy members, each of which is a column."""

import struct
import zipfile
from collections.abc import Sequence
from typing import Any

import xxhash

from batchwire import DataError, LimitExceeded
from batchwire._shared.columns import unknown_column
from batchwire_server.base import limits
from batchwire_server.formats import Detection, Format
from batchwire_server.formats.numpy.dtypes import sizes
from batchwire_server.formats.numpy.header import BadArray, NpyHeader, check_size, header_bytes, parse_header
from batchwire_server.formats.numpy.npy import DIGEST_BYTES, like_samples
from batchwire_server.formats.numpy.reading import ArrayReader
from batchwire_server.formats.numpy.schema import ArraySet, check_rows
from batchwire_server.formats.numpy.stored_array import Inflater, StoredArray
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import Entry, File, Storage
from batchwire_server.storage.streams import StoredFile

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_SPARSE = (
    "is a sparse matrix from SciPy, whose arrays are not its rows. Save it dense, or wrap an object that "
    "gives matrix[i].toarray() in Dataset.from_indexable."
)
_DEFLATE_RATIO = 1032  # the most that deflate can shrink anything


class _ZipSource(StoredFile):
    """A file for `zipfile` to read its directory from. It keeps the last read, to serve small ones from."""

    def __init__(self, storage: Storage, entry: Entry) -> None:
        super().__init__(storage, entry.file)
        self.file, self.path = entry.file, entry.path
        self._start, self._held = 0, b""

    def fetch(self, offset: int, length: int) -> bytes:
        """A range of the file, which is shorter if the file ends first."""
        size = self.file.size
        if not 0 <= offset <= size:
            return b""
        length = min(length, size - offset)
        if not self._start <= offset <= offset + length <= self._start + len(self._held):
            what = f"Bytes in the directory of {self.path!r}"
            limits.enforce(length, limits.NPZ_DIRECTORY_BYTES, what, "Is it damaged?")
            span = min(size, max(length, DIGEST_BYTES))
            start = min(offset, size - span)
            self._held, self._start = self._storage.read(self.file, start, span).tobytes(), start
        return self._held[offset - self._start : offset - self._start + length]

    def read(self, size: int = -1) -> bytes:
        data = self.fetch(self._position, self.file.size if size < 0 else size)
        self._position += len(data)
        return data


def _data_offset(archive: _ZipSource, info: zipfile.ZipInfo) -> int:
    """Where a member's data starts. Only its local header tells, as the directory's lengths may differ."""
    local = archive.fetch(info.header_offset, _LOCAL_HEADER.size)
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(local.ljust(_LOCAL_HEADER.size, b"\0"))
    name = archive.fetch(info.header_offset + _LOCAL_HEADER.size, name_bytes)
    offset = info.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
    named = name.decode("utf-8" if info.flag_bits & 0x800 else "cp437", "replace") == info.orig_filename
    if magic != b"PK\x03\x04" or not named or offset + info.compress_size > archive.file.size:
        raise DataError(
            f"Shard {archive.path!r} is damaged: member {info.orig_filename!r:.200} is not where its "
            "directory says. Write or copy it again."
        )
    return offset


def _member(archive: _ZipSource, info: zipfile.ZipInfo, offset: int) -> dict[str, Any]:
    """A `BadArray` from here has no subject, since the file may be elsewhere when its text is shown."""
    deflated = info.compress_type == zipfile.ZIP_DEFLATED
    if info.flag_bits & 1 or not (deflated or info.compress_type == zipfile.ZIP_STORED):
        raise BadArray("is encrypted, or compressed other than by deflate. Save it with np.savez.")
    if not deflated and info.compress_size != info.file_size:
        raise BadArray("has two different sizes in the archive's directory. Write or copy the file again.")

    def head(length: int) -> bytes:
        length = min(length, info.file_size)
        if not deflated:
            return archive.fetch(offset, length)
        return (
            Inflater(archive.fetch, offset, info.compress_size, "", fetch_bytes=2048).read(length).tobytes()
        )

    try:
        header = parse_header(head(header_bytes(head(12), "")), "")
        check_size(header, info.file_size, "")
    except LimitExceeded as error:
        raise LimitExceeded(f"{_where(archive.path, info.filename)}{error}") from None
    stored = info.compress_size if deflated else None
    return {**header.to_json(), "offset": offset, "deflated": stored, "crc": info.CRC}


def _where(path: str, name: str) -> str:
    return f"Column {name!r} of shard {path!r}"


def _array(file: File, where: str, member: dict[str, Any]) -> StoredArray:
    header, deflated = NpyHeader.from_json(member), member["deflated"]
    size = header.start + header.data_bytes
    offset, crc, stored = sizes([member["offset"], member["crc"], size if deflated is None else deflated])
    if offset + stored > file.size or size > stored * _DEFLATE_RATIO:
        raise DataError(f"{where} is truncated: the file is too small for it. Write or copy it again.")
    return StoredArray(file, where, header, offset, deflated, crc)


def _is_sparse(shard: Shard) -> bool:
    names = {member["name"] for member in shard.header["members"]}
    return {"data", "format", "shape"} <= names and bool(names & {"indptr", "row", "coords", "offsets"})


def _arrays_of(shard: Shard) -> list[dict[str, Any]]:
    return [member for member in shard.header["members"] if "shape" in member]


def _section(shard: Shard, wanted: Sequence[str] | None, *, first: bool) -> ArraySet:
    path = shard.entry.path
    members = {member["name"]: member for member in shard.header["members"]}
    if not members or not all(name and isinstance(name, str) and name.encode() for name in members):
        raise ValueError("members need names")
    if _is_sparse(shard) and not wanted:
        raise DataError(f"Shard {path!r} {_SPARSE}")
    for name in wanted or members:
        if name not in members and first:
            raise unknown_column(name, members, repr(path))
        if name not in members:
            raise DataError(
                f"Shard {path!r} lacks column {name!r}. Rewrite it, or leave that out of `columns`."
            )
        if "problem" in members[name]:
            others = " Or choose the other arrays with `columns`." if len(members) > 1 else ""
            raise DataError(f"{_where(path, name)} {members[name]['problem']}{others}")
    arrays = {
        n: _array(shard.entry.file, _where(path, n), m) for n, m in members.items() if "problem" not in m
    }
    lengths = {name: arrays[name].header.shape[:1] for name in wanted or members}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(
            f"{name!r} has {f'{n[0]:,}' if n else 'none (0-d)'}" for name, n in lengths.items()
        )
        raise DataError(
            f"The arrays of shard {path!r} differ in their number of rows: {listed}. "
            'Choose some of equal length with `columns`, or pass format="npz-files" if each file is one '
            "sample."
        )
    for name in lengths:
        check_rows(arrays[name])
    (length,) = set(lengths.values())
    return ArraySet(
        (shard,), {name: array for name, array in arrays.items() if array.header.shape[:1] == length}
    )


class NpzFormat(Format):
    name = title = "npz"
    detection, columns_align = Detection(("npz",)), False
    smaller_blocks = "write smaller files, or uncompressed ones in C order"

    def recognises(self, head: bytes) -> bool:
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return head.startswith(b"PK\x03\x04") and first_member.lower().endswith(b".npy")

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        """A member that cannot be read is described by its problem, which is raised only if it is chosen."""
        archive = _ZipSource(context.storage, entry)
        tail = archive.fetch(max(0, entry.file.size - DIGEST_BYTES), DIGEST_BYTES)
        try:
            with zipfile.ZipFile(archive) as opened:
                directory = opened.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
            raise DataError(
                f"Shard {entry.path!r} is truncated, damaged or not in npz format ({error}). "
                "Check the file and `format`."
            ) from None
        limits.enforce(
            len(directory), limits.COLUMNS, f"Members of {entry.path!r}", "Stack them into fewer arrays."
        )
        # zipfile stops early, and says nothing, where a damaged length swallows the entries after it.
        if any(b"PK\x01\x02" in info.comment for info in directory):
            raise DataError(f"Shard {entry.path!r} has a damaged directory. Write or copy it again.")
        members: dict[str, dict[str, Any]] = {}
        for info in directory:
            context.progress.advance(0)
            name = info.filename[:-4] if info.filename.lower().endswith(".npy") else info.filename
            offset = _data_offset(archive, info)  # of every member, or damage to a name could hide a column
            if name == info.filename or not name or name.startswith("__MACOSX/"):
                continue
            try:
                member = _member(archive, info, offset)
            except BadArray as error:
                member = {"problem": str(error).lstrip()}
            members[name] = {"problem": "is in the archive twice."} if name in members else member
        if not members:
            raise DataError(
                f"Shard {entry.path!r} is a ZIP archive with no .npy members, so it has no columns."
            )
        header = {"members": [{"name": name, **member} for name, member in members.items()]}
        return Shard(entry, header, xxhash.xxh3_64_hexdigest(tail))

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        sections = [_section(shard, context.columns, first=not number) for number, shard in enumerate(shards)]
        return ArrayReader(self, sections, context)

    def like_samples(self, shards: Sequence[Shard]) -> bool:
        return like_samples(shards, _arrays_of)


NPZ = NpzFormat()
