"""Arrays with no npy header: any that `Raw` describes, and llm.c's tokens. Rows are read as npy's are."""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from batchwire import DataError, Raw
from batchwire._shared.columns import dtype_from_text, dtype_to_text
from batchwire._shared.data.rules import Rules
from batchwire_server.formats import Detection, Format, SourceFiles, extension_of
from batchwire_server.formats.files import LFS_ADVICE, LFS_MAGIC
from batchwire_server.formats.numpy.dtypes import sizes
from batchwire_server.formats.numpy.header import MAGIC, NpyHeader
from batchwire_server.formats.numpy.npy import DIGEST_BYTES
from batchwire_server.formats.numpy.reading import ArrayReader
from batchwire_server.formats.numpy.schema import FIELDS, ArraySet, check_rows
from batchwire_server.formats.numpy.stored_array import StoredArray
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.formats.rescanning import rescanned
from batchwire_server.formats.sidecars import SIDECAR_EXTENSIONS
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import COMPRESSED_EXTENSIONS

_CONTAINER_EXTENSIONS = (
    *COMPRESSED_EXTENSIONS,
    "xz",
    "lz4",
    "zip",
    "npz",
    "tar",
    "parquet",
    "arrow",
    "pt",
    "safetensors",
)
_LLMC_HEADER = struct.Struct("<3i")  # magic, version, tokens
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_CHOICES = 20240522


def _shard(entry: Entry, raw: Raw, head: bytes) -> Shard:
    header = _header(raw)
    shard = Shard(entry, header, xxhash.xxh3_64_hexdigest(repr(header).encode() + head))
    stored_array(shard, raw)
    return shard


def _header(raw: Raw) -> dict[str, object]:
    return {"dtype": dtype_to_text(raw.dtype), "shape": list(raw.shape), "start": raw.header_bytes or 0}


def _raw_of(shard: Shard) -> Raw:
    header = shard.header
    return Raw(dtype_from_text(header["dtype"]), shape=sizes(header["shape"]), header_bytes=header["start"])


def stored_array(shard: Shard, raw: Raw) -> StoredArray:
    """All of a shard's file, as rows of this kind."""
    file, where = shard.entry.file, f"Shard {shard.entry.path!r}"
    row_bytes = raw.dtype.itemsize * math.prod(raw.shape)
    start = raw.header_bytes or 0
    rows, left = divmod(file.size - start, row_bytes)
    if rows < 0 or left:
        raise DataError(
            f"{where} has {file.size:,} bytes, which is not a header of {start:,} and a whole "
            f"number of rows of {row_bytes:,}. It is truncated, or does not have this dtype and shape."
        )
    header = NpyHeader(raw.dtype.str, raw.dtype, (rows, *raw.shape), False, start)
    check_rows(array := StoredArray(file, where, header))
    return array


def _open(format: Format, shards: Sequence[Shard], context: OpenContext) -> Reader:
    sections = [ArraySet((shard,), {FIELDS: stored_array(shard, _raw_of(shard))}) for shard in shards]
    return ArrayReader(format, sections, context)


class RawFormat(Format):
    """There is one for each `Raw`. The registry's has none, and only opens what manifests describe."""

    name, title, detection = "raw", "raw", Detection(detected=False)

    def __init__(self, raw: Raw | None = None) -> None:
        self._raw = raw

    def __repr__(self) -> str:
        return repr(self._raw)

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        by_extension: dict[str, list[Entry]] = {}
        for entry in candidates:
            extension = extension_of(entry.name, under_compression=True)
            by_extension.setdefault(extension.strip("0123456789-_"), []).append(entry)
        kinds = [
            entries for extension, entries in by_extension.items() if extension not in SIDECAR_EXTENSIONS
        ]
        first, *others = kinds or by_extension.values()
        if others:
            raise DataError(
                f"Raw can read any file, and {found.root!r} has several kinds, such as {first[0].name!r} and "
                f"{others[0][0].name!r}. Choose the shards with a glob."
            )
        return first

    def for_manifest(self, shards: Sequence[Shard]) -> Format | None:
        if self._raw is None:
            return RawFormat(_raw_of(shards[0]))
        return self if all(_header(self._raw).items() <= shard.header.items() for shard in shards) else None

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        assert self._raw
        if (head := context.storage.read_head(entry.file, DIGEST_BYTES)).startswith(LFS_MAGIC):
            raise DataError(f"{entry.path!r} {LFS_ADVICE}")
        problem = _misreading(entry, head, self._raw) if self._raw.header_bytes is None else ""
        try:
            shard = _shard(entry, self._raw, head)
        except DataError:
            _refuse(entry, problem)  # which is the likelier cause
            raise
        return replace(shard, header=shard.header | {"problem": problem})

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        raw = self._raw or _raw_of(shards[0])
        if context.rules != Rules.V1 and (self._raw is None or raw.header_bytes is None):
            without_header_bytes = RawFormat(replace(raw, header_bytes=None))
            for shard in rescanned(
                shards, context, outdated=_is_unchecked, describe=without_header_bytes.describe
            ):
                _refuse(shard.entry, shard.header.get("problem", ""))
        # The reader holds a manifest's headers against the files, and no problem counts from here on.
        cleared = [replace(shard, header=shard.header | {"problem": ""}) for shard in shards]
        return _open(RawFormat(replace(raw, header_bytes=raw.header_bytes or 0)), cleared, context)


def _misreading(entry: Entry, head: bytes, raw: Raw) -> str:
    """A sign that a file is not a bare array of this dtype, with the cure. Empty if there is none."""
    if head.startswith(MAGIC) and b"'descr'" in head:
        return "starts with an npy header, which Raw would serve as rows. Leave `format` out"
    if LLMC.recognises(head):
        return "starts with an llm.c header, which Raw would serve as rows. Leave `format` out"
    if (extension := extension_of(entry.name)) in _CONTAINER_EXTENSIONS:
        return f"is named as a .{extension} file, whose stored bytes Raw would serve as rows. Unpack it"
    if raw.dtype in (np.dtype("<u2"), np.dtype("<i2")) and not raw.shape and entry.file.size % 4 == 0:
        low, high = np.frombuffer(head, "<u2").reshape(-1, 2).T
        if len(low) >= 32 and high.max() < 4 and np.median(low) > 255:
            return (
                f'starts as 32-bit tokens do: as {raw.dtype}, every second value is tiny. Use Raw("uint32")'
            )
    return ""


def _refuse(entry: Entry, problem: str) -> None:
    if problem:
        raise DataError(
            f"{entry.path!r} {problem}, or give Raw its header_bytes. With header_bytes=0, all is data."
        )


def _is_unchecked(shard: Shard) -> bool:
    """Whether its header is from a manifest of release 0.1, and skips no bytes."""
    return "problem" not in shard.header and not shard.header["start"]


class LlmcFormat(Format):
    name, title = "llmc", "llm.c"

    def recognises(self, head: bytes) -> bool:
        if len(head) < _LLMC_HEADER.size:
            return False
        magic, version, _ = _LLMC_HEADER.unpack_from(head)
        return (magic, version) in _LLMC_DTYPES or magic == _LLMC_CHOICES

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        """A .bin whose header is damaged must not pass for a stray."""
        names = {entry.name for entry in candidates}
        return [entry for entry in found.entries if entry.name in names or extension_of(entry.name) == "bin"]

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        head = context.storage.read_head(entry.file, DIGEST_BYTES)
        magic, version, tokens = _LLMC_HEADER.unpack_from(head.ljust(_LLMC_HEADER.size, b"\0"))
        if magic == _LLMC_CHOICES:
            raise DataError(
                f"{entry.path!r} is one of llm.c's multiple-choice files, not a run of tokens. "
                "Leave it out with a glob."
            )
        if (magic, version) not in _LLMC_DTYPES:
            raise DataError(
                f"{entry.path!r} has no header of llm.c's that is known. "
                'If it has no header, give its dtype: format=Raw("uint16").'
            )
        raw = Raw(_LLMC_DTYPES[magic, version], header_bytes=_LLMC_HEADER_BYTES)
        if entry.file.size != (expected := _LLMC_HEADER_BYTES + tokens * raw.dtype.itemsize):
            raise DataError(
                f"{entry.path!r} is truncated or damaged: its header calls for {expected:,} bytes, but it "
                f"has {entry.file.size:,}. Write or copy it again."
            )
        return _shard(entry, raw, head)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return _open(self, shards, context)


HEADERLESS, LLMC = RawFormat(), LlmcFormat()
