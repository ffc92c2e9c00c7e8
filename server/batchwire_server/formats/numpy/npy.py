"""The npy format: each file is a shard, whose first axis is its rows."""

import re
from collections.abc import Iterator, Sequence

import xxhash

from batchwire import DataError
from batchwire_server.base.limits import MIB
from batchwire_server.formats import Format, Precedence, ShardsByColumn
from batchwire_server.formats.numpy.header import MAGIC, NpyHeader, check_size, header_bytes, parse_header
from batchwire_server.formats.numpy.reading import ArrayReader
from batchwire_server.formats.numpy.schema import FIELDS, ArraySet, check_rows
from batchwire_server.formats.numpy.stored_array import StoredArray
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import Entry, File, Storage

DIGEST_BYTES = 4096
"""Fingerprints rest on this, so it can never change."""
SOME_FILES, _MANY_FILES = 10, 100
_SMALL_BYTES = 1 * MIB
SHARD_WORD = re.compile(r"(?<![a-z])(shard|part|chunk|block|batch)(?![a-z])", re.IGNORECASE)
_SAMPLE_WORD = re.compile(r"(?<![a-z])(sample|example|item|image|img|frame)(?![a-z])", re.IGNORECASE)


def read_header(storage: Storage, file: File, where: str) -> tuple[NpyHeader, bytes]:
    """A file's header, and its first bytes: the header's own, and at least `DIGEST_BYTES` if it has them."""
    head = storage.read(file, 0, min(file.size, DIGEST_BYTES))
    if (length := min(file.size, header_bytes(head, where))) > len(head):
        head = storage.read(file, 0, length)
    header = parse_header(head, where)
    check_size(header, file.size, where)
    return header, head.tobytes()


def array_of(shard: Shard) -> StoredArray:
    array = StoredArray(shard.entry.file, f"Shard {shard.entry.path!r}", NpyHeader.from_json(shard.header))
    check_size(array.header, array.file.size, array.where)  # a manifest may have said anything
    check_rows(array)
    return array


class NpyFormat(Format):
    name = title = "npy"
    extensions = ("npy",)
    precedence = Precedence.FIRST
    pairs = True
    smaller_blocks = "save the arrays in C order"

    def recognises(self, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        where = f"Shard {entry.path!r}"
        header, head = read_header(context.storage, entry.file, where)
        check_rows(StoredArray(entry.file, where, header))
        return Shard(entry, header.to_json(), xxhash.xxh3_64_hexdigest(head))

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return ArrayReader(self, [ArraySet((shard,), {FIELDS: array_of(shard)}) for shard in shards], context)

    def open_paired(self, shards: ShardsByColumn, context: OpenContext) -> Reader:
        sections = []
        for partners in zip(*shards.values(), strict=True):
            arrays = {column: array_of(shard) for column, shard in zip(shards, partners, strict=True)}
            if len({array.rows for array in arrays.values()}) > 1:
                listed = ", ".join(
                    f"{shard.entry.path!r} (column {column!r}) has {array.rows:,}"
                    for shard, (column, array) in zip(partners, arrays.items(), strict=True)
                )
                raise DataError(
                    f"Paired files differ in their number of rows: {listed}. Rewrite them with equal "
                    "lengths, "
                    'or pass format="npy-files" if each file is one sample.'
                )
            sections.append(ArraySet(partners, arrays))
        return ArrayReader(self, sections, context)

    def warnings(self, shards: ShardsByColumn, context: OpenContext, *, detected: bool) -> Iterator[str]:
        if detected and all(map(_like_samples, shards.values())):
            yield (
                f"Files such as {next(iter(shards.values()))[0].entry.path!r} look like one sample each, "
                'but are read as shards whose first axis is their rows. Pass format="npy-files" if each is a '
                'sample, or format="npy" if this is right.'
            )


NPY = NpyFormat()


def _like_samples(shards: Sequence[Shard]) -> bool:
    def like_sample(shard: Shard) -> bool:
        name, shape = shard.entry.name.rpartition("/")[2], shard.header["shape"]
        if SHARD_WORD.search(name) or not isinstance(shard.header["descr"], str):
            return False
        if like_image(shape):
            return True
        square = len(shape) == 2 and shape[0] == shape[1]
        hinted = square or len(shards) >= _MANY_FILES or bool(_SAMPLE_WORD.search(name))
        return hinted and shard.entry.file.size < _SMALL_BYTES

    return len(shards) >= SOME_FILES and not shards[0].entry.explicit and all(map(like_sample, shards))


def like_image(shape: Sequence[int]) -> bool:
    """With its channels first or last, or square with any number of them, as a volume is."""
    if len(shape) != 3:
        return False
    first, middle, last = shape
    channels_last = last in (1, 3, 4) and max(first, middle) <= 4 * min(first, middle)
    return channels_last or first in (1, 3) or first == middle
