"""The npy format: each file is a shard, whose first axis is its rows."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from batchwire import DataError
from batchwire_server.base.limits import MIB
from batchwire_server.formats import Format, ShardsByColumn
from batchwire_server.formats.numpy.header import MAGIC, NpyHeader, check_size, header_bytes, parse_header
from batchwire_server.formats.numpy.reading import ArrayReader
from batchwire_server.formats.numpy.schema import FIELDS, ArraySet, check_rows
from batchwire_server.formats.numpy.stored_array import StoredArray
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import Entry, File, Storage

DIGEST_BYTES = 4096
"""Fingerprints rest on this, so it can never change."""
_SOME_FILES, _MANY_FILES = 10, 100
_SMALL_BYTES = 1 * MIB
_SHARD_WORD = re.compile(r"(?<![a-z])(shard|part|chunk|block|batch)(?![a-z])", re.IGNORECASE)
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

    def like_samples(self, shards: Sequence[Shard]) -> bool:
        return like_samples(shards, lambda shard: [shard.header])


NPY = NpyFormat()


def like_samples(shards: Sequence[Shard], arrays_of: Callable[[Shard], list[dict[str, Any]]]) -> bool:
    """Whether every file seems to be one sample. `arrays_of` gives the headers of a file's arrays."""
    count = len({shard.entry.path for shard in shards})

    def like_sample(shard: Shard) -> bool:
        name = shard.entry.base_name
        arrays = [array for array in arrays_of(shard) if isinstance(array["descr"], str)]
        if _SHARD_WORD.search(name) or not arrays:
            return False
        if count < _SOME_FILES:
            return any(_is_photo(array) or _is_cube(array["shape"]) for array in arrays)
        if any(_like_image(array["shape"]) for array in arrays):
            return True
        largest = max(arrays, key=lambda array: math.prod(array["shape"]))
        shape, kind = largest["shape"], largest["descr"][1:]
        is_table = len(shape) == 2
        grey = is_table and kind == "u1" and 16 <= max(shape) < 2 * min(shape)
        # Many small arrays are embeddings or features, unless they are tables of integers, such as tokens.
        features = count >= _MANY_FILES and not (is_table and kind.startswith(("i", "u")))
        square = is_table and shape[0] == shape[1]
        hinted = square or grey or features or bool(_SAMPLE_WORD.search(name))
        return (square and kind.startswith("f")) or (hinted and shard.entry.file.size < _SMALL_BYTES)

    return count > 1 and all(map(like_sample, shards))


def _is_photo(array: dict[str, Any]) -> bool:
    """Colour pixels are hardly ever rows, however few files there are."""
    shape = array["shape"]
    return array["descr"] == "|u1" and _like_image(shape) and shape[2] in (3, 4) and min(shape[:2]) >= 16


def _is_cube(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and min(shape) == max(shape) > 64


def _like_image(shape: Sequence[int]) -> bool:
    """With its channels first or last, or square with any number of them, as a volume is."""
    if len(shape) != 3:
        return False
    first, middle, last = shape
    channels_last = last in (1, 3, 4) and max(first, middle) <= 4 * min(first, middle)
    return channels_last or first in (1, 3) or first == middle
