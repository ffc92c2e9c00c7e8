"""Scans of a dataset's sections on opening, and the caching of their results.

Results are kept in memory by section. For other processes they are kept by shard: in the disk cache, and in a
manifest that was written for the same scan.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Rows
from batchwire_server.base.limits import MIB
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.storage import Storage

_PART_BYTES = 1 * MIB  # small, as dozens of sections are scanned at once on S3
_VERSION = 1  # of every result's layout


def scan(
    reader: Reader, context: OpenContext, task: str, purpose: object, work: Callable[[int], bytes]
) -> list[bytes]:
    """The result of `work` on each section. That of an empty section is empty.

    `purpose` must hold all that the result depends on, besides the reader's columns and their values.
    """
    # A repr, unlike a hash, tells 1 from True.
    scan_key = hashlib.sha256(repr((_VERSION, reader.format, reader.columns, purpose)).encode()).hexdigest()
    storage, counts = context.storage, reader.layout.section_rows
    keys = [scan_key + reader.section_key(section, storage) for section in range(len(counts))]
    results = [
        context.memos.get(key) if rows else b"" for key, rows in zip(keys, counts.tolist(), strict=True)
    ]

    def shard_key(shard: slice, storage: Storage | None) -> str:
        sections = (reader.section_key(section, storage) for section in range(shard.start, shard.stop))
        return hashlib.sha256((scan_key + "".join(sections)).encode()).hexdigest()[:32]

    unsaved: list[slice] = []
    if storage.has_disk_cache or context.manifest_scans or context.indexing:
        for shard in map(slice, reader.first_sections[:-1].tolist(), reader.first_sections[1:].tolist()):
            if None in results[shard] or context.indexing:
                saved = context.manifest_scans.get(shard_key(shard, None))
                if saved := saved or storage.cache_get(shard_key(shard, storage)):
                    results[shard] = _unpacked(saved, counts[shard])
                if not saved or context.indexing:
                    unsaved.append(shard)

    def find(section: int) -> None:
        results[section] = result = work(section)
        context.memos.put(keys[section], result, 512 + len(result))

    missing = [section for section, result in enumerate(results) if result is None]
    context.progress.begin(task, len(missing))
    storage.parallel_map(find, missing, context.progress, remote=reader.layout.remote)
    found = [result or b"" for result in results]
    for shard in unsaved:
        packed = _packed(found[shard])
        if context.indexing:
            context.manifest_scans[shard_key(shard, None)] = packed
        else:
            storage.cache_put(shard_key(shard, storage), packed)
    return found


def remembered(context: OpenContext, purpose: object, given: np.ndarray, work: Callable[[], bytes]) -> bytes:
    """The result of long `work` that depends only on `purpose` and `given`, kept as a scan's is."""
    found = hashlib.sha256(repr((_VERSION, purpose)).encode())
    found.update(np.ascontiguousarray(given).data)
    key = found.hexdigest()[:32]
    if (result := context.manifest_scans.get(key)) is not None:
        return result
    if (result := context.memos.get(key) or context.storage.cache_get(key)) is None:
        context.storage.cache_put(key, result := work())
    context.memos.put(key, result, 512 + len(result))
    if context.indexing:
        context.manifest_scans[key] = result
    return result


def parts(reader: Reader, section: int, context: OpenContext) -> Iterator[Rows]:
    """Reads a whole section, and reports progress after each part."""
    for part in reader.read(section, 0, int(reader.layout.section_rows[section]), _PART_BYTES):
        context.progress.advance(0)
        yield part


def numbers_in(result: bytes | memoryview, dtype: str | np.dtype, count: int | None = None) -> np.ndarray:
    """A result as an array, once it is seen to have the right size."""
    width = np.dtype(dtype).itemsize
    if len(result) % width or count not in (None, len(result) // width):
        raise damaged()
    return np.frombuffer(result, dtype)


def damaged() -> DataError:
    return DataError("The counts in the dataset's manifest are damaged. Run `batchwire index` again.")


def _packed(results: Sequence[bytes]) -> bytes:
    return zlib.compress(np.array(list(map(len, results)), "<u8").tobytes() + b"".join(results), 1)


def _unpacked(data: bytes, counts: np.ndarray) -> list[bytes]:
    most = 64 * len(counts) + 16 * int(counts.sum())  # no result has more for a row
    try:
        data = zlib.decompressobj().decompress(data, most)
    except zlib.error:
        raise damaged() from None
    ends = (8 * len(counts) + numbers_in(data[: 8 * len(counts)], "<u8", len(counts)).cumsum()).tolist()
    if ends[-1] != len(data):
        raise damaged()
    return [data[start:end] for start, end in zip([8 * len(counts), *ends], ends, strict=False)]
