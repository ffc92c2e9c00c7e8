"""The npy format: each file is a shard, whose first axis is its rows."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from batchwire import DataError
from batchwire_server.base.limits import MIB
from batchwire_server.formats import Detection, Format, ShardsByColumn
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
_SET_WORD = re.compile(r"(?<![a-z])(data|train|val|test|of|emb|embeddings|vectors)(?![a-z])", re.IGNORECASE)
_SOUND_WORD = re.compile(
    r"(?<![a-z])(clip|utt|utterance|audio|spec|spectrogram|(log)?mel(spec)?|mfcc|fbank)s?(?![a-z])",
    re.IGNORECASE,
)
_MEL_BINS = 80
_FREQUENCY_BINS = (13, 39, 40, _MEL_BINS, 129, 201, 257, 513, 1025)
"""Usual heights of a spectrogram, at which hardly anyone cuts shards."""
_DIGITS = re.compile(r"[0-9]+")


def read_header(storage: Storage, file: File, where: str) -> tuple[NpyHeader, bytes]:
    """A file's header, and its first bytes: the header's own, and at least `DIGEST_BYTES` if it has them."""
    head = storage.read_head(file, DIGEST_BYTES)
    if (length := min(file.size, header_bytes(head, where))) > len(head):
        head = storage.read_head(file, length)
    header = parse_header(head, where)
    check_size(header, file.size, where)
    return header, head


def array_of(shard: Shard) -> StoredArray:
    array = StoredArray(shard.entry.file, f"Shard {shard.entry.path!r}", NpyHeader.from_json(shard.header))
    check_size(array.header, array.file.size, array.where)  # a manifest may have said anything
    check_rows(array)
    return array


class NpyFormat(Format):
    name = title = "npy"
    detection, columns_align = Detection(("npy",)), True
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
    """Whether every file seems to be one sample. `arrays_of` gives the headers of a file's arrays.

    The more files there are, the weaker the sign that is enough. From 2 files it takes a colour image or a
    large cube. From `_SOME_FILES`, any image's shape or a square of floats will do, and in small files so
    will any square, a grey image or a name such as "sample". From `_MANY_FILES`, so will any small array but
    a table of integers. A structured dtype, or a word such as "shard" in a name, always means shards.
    """
    count = len({shard.entry.path for shard in shards})
    largest_arrays = []

    def plain_arrays(shard: Shard) -> list[dict[str, Any]]:
        return [array for array in arrays_of(shard) if isinstance(array["descr"], str)]

    for shard in shards:
        if _SHARD_WORD.search(shard.entry.base_name) or not (arrays := plain_arrays(shard)):
            return False
        largest_arrays.append(max(arrays, key=lambda array: math.prod(array["shape"])))

    def like_sample(shard: Shard, largest: dict[str, Any]) -> bool:
        name, arrays = shard.entry.base_name, plain_arrays(shard)
        if count < _SOME_FILES:
            return any(_is_photo(array) or _is_cube(array["shape"]) for array in arrays)
        if any(_like_image(array["shape"]) for array in arrays):
            return True
        shape, kind = largest["shape"], largest["descr"][1:]
        is_table = len(shape) == 2
        grey = is_table and kind == "u1" and 16 <= max(shape) < 2 * min(shape)
        # Many small arrays are embeddings or features, unless they are tables of integers, such as tokens.
        features = count >= _MANY_FILES and not (is_table and kind.startswith(("i", "u")))
        square = is_table and shape[0] == shape[1]
        hinted = square or grey or features or bool(_SAMPLE_WORD.search(name))
        return (square and kind.startswith("f")) or (hinted and shard.entry.file.size < _SMALL_BYTES)

    entries = [shard.entry for shard in shards]
    return count > 1 and (
        all(map(like_sample, shards, largest_arrays)) or _like_features(entries, largest_arrays)
    )


def _like_features(entries: Sequence[Entry], arrays: Sequence[dict[str, Any]]) -> bool:
    """Whether the files together show what none does alone: that each is a spectrogram or the like."""
    shapes = {tuple(array["shape"]) for array in arrays}
    heights = {shape[:1] for shape in shapes}
    if len(heights) == 1 and len(shapes) > 2:  # Shards differ in their first axis only, but for a misfit.
        return True
    if any(array["descr"][1] not in "fc" or len(array["shape"]) not in (1, 2) for array in arrays):
        return False
    if any(entry.file.size >= _SMALL_BYTES or _SET_WORD.search(entry.base_name) for entry in entries):
        return False
    shape = min(shapes)
    alike = len(shapes) == 1 and (shape[0] <= shape[-1] or shape[-1] == _MEL_BINS)  # a tall array is a table
    of_bins = alike and shape[0] in _FREQUENCY_BINS and shape[0] < shape[-1]
    named = all(_SOUND_WORD.search("/".join(entry.path.split("/")[-2:])) for entry in entries)
    # Names that differ in more than their numbers are those of classes or of things, and count no shards.
    patterns = {_DIGITS.sub("0", entry.name) for entry in entries if "=" not in entry.name}
    hinted = named or (alike and len(patterns) > 1)
    return (of_bins or hinted) if len(entries) >= _SOME_FILES else (of_bins and hinted)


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
