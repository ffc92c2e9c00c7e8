"""The npy format: each file is a shard, whose first axis is its rows."""

from collections.abc import Sequence

import xxhash

from batchwire_server.formats.numpy.header import NpyHeader, check_size, header_bytes, parse_header
from batchwire_server.formats.numpy.reading import ArrayReader
from batchwire_server.formats.numpy.schema import FIELDS, ArraySet, check_rows
from batchwire_server.formats.numpy.stored_array import StoredArray
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import Entry, File, Storage

DIGEST_BYTES = 4096
"""Fingerprints rest on this, so it can never change."""


def read_header(storage: Storage, file: File, where: str) -> tuple[NpyHeader, bytes]:
    """A file's header, and its first bytes: the header's own, and at least `DIGEST_BYTES` if it has them."""
    head = storage.read(file, 0, min(file.size, DIGEST_BYTES))
    if (length := min(file.size, header_bytes(head, where))) > len(head):
        head = storage.read(file, 0, length)
    header = parse_header(head, where)
    check_size(header, file.size, where)
    return header, head.tobytes()


def describe(entry: Entry, format: str, context: OpenContext) -> Shard:
    where = f"Shard {entry.path!r}"
    header, head = read_header(context.storage, entry.file, where)
    check_rows(StoredArray(entry.file, where, header))
    return Shard(entry, header.to_json(), xxhash.xxh3_64_hexdigest(head))


def array_of(shard: Shard) -> StoredArray:
    array = StoredArray(shard.entry.file, f"Shard {shard.entry.path!r}", NpyHeader.from_json(shard.header))
    check_size(array.header, array.file.size, array.where)  # a manifest may have said anything
    check_rows(array)
    return array


def reader(shards: Sequence[Shard], format: str, context: OpenContext) -> Reader:
    return ArrayReader(
        format, [ArraySet((shard,), {FIELDS: array_of(shard)}) for shard in shards], describe, context
    )
