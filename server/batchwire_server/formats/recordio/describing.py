"""Opening one .rec file: which records are its rows, and whether the file and its .idx agree.

Only a few records are looked at here. Every other one is checked when it is read.
"""

import struct
from typing import NamedTuple

import numpy as np
import xxhash

from batchwire import DataError
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.formats.indexed import RecordPlaces, fetch, rooms
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.recordio import framing
from batchwire_server.formats.recordio.framing import FRAME_BYTES, HEADER_BYTES, MAGIC_BYTES
from batchwire_server.formats.recordio.header import INSIGHTFACE, RAW, RECORDIO, RecordHeader
from batchwire_server.formats.recordio.index import NO_KEY, Index, find_index, read_index
from batchwire_server.formats.recordio.insightface import find_images
from batchwire_server.storage import Entry, File, Storage

UNLISTED = "unlisted"
NOTES = {
    "repeated keys": "has an .idx that gives one key to several records. All of them are read.",
    "repeated records": "has an .idx that lists some records more than once. Each is read once.",
    "unsure": "is read without an .idx: its store refused the request for one, as it does for a missing key "
    "when the caller may not list (on S3, s3:ListBucket).",
}

_SUSPECTS = 16
_SMALL_BYTES, _MODEST_BYTES = MIB, 64 * MIB
_SAMPLES = 8  # the layout's row size rests on them, so saved states do too
_HASHED_BYTES = 4 * KIB


class _Sample(NamedTuple):
    """What the first bytes of one sampled record show."""

    offset: int
    room: int
    size: int
    """Its bytes in the file. For a record of several parts, this is its room."""
    labels: int | None
    """The label count in its IRHeader, or None if it is too short to have one."""
    split: bool
    fault: str


def describe(entry: Entry, format: str, context: OpenContext) -> Shard:
    storage, file = context.storage, entry.file
    start = storage.read_head(file, _HASHED_BYTES)
    index_file, sure = find_index(entry, context)
    index = read_index(index_file, context) if index_file else None
    if index_file and index:
        offsets = _indexed_offsets(index, index_file, file, start)
        notes = _repeats(index, len(offsets))
    else:
        offsets, notes = framing.scan(storage, file, context.progress), [] if sure else ["unsure"]

    room = rooms(offsets, file.size)
    samples = _sample(storage, file, offsets, room)
    if index_file:
        _check_agreement(storage, samples, index_file, file, start)
    gaps = any(sample.size < sample.room for sample in samples if not sample.fault)
    if index and _has_unlisted_records(storage, file, index, offsets, room):
        notes.append(UNLISTED)

    if format != RAW:
        images = find_images(context, file, offsets, room, index, forced=format == INSIGHTFACE)
        format = RECORDIO if images is None else INSIGHTFACE
        if images is not None:
            offsets, room = offsets[images], room[images]
            samples = _sample(storage, file, offsets, room)
    sound = [sample for sample in samples if not sample.fault]
    record_bytes, reach = int(room.sum()), 2 * max((sample.size for sample in sound), default=0) + 4 * KIB
    if gaps and sound:
        record_bytes = min(record_bytes, sum(sample.size for sample in sound) * len(offsets) // len(sound))
    labels = 0 if format == RAW else _first_labels(sound, file)
    header = RecordHeader(
        format, offsets, labels, record_bytes, reach if gaps else max(reach, 4 * MIB), notes
    )

    content_hash = xxhash.xxh3_128_hexdigest(start + offsets.astype("<i8").tobytes())
    return Shard(entry, header.to_json(), content_hash, (index_file,) if index_file else ())


def _indexed_offsets(index: Index, index_file: File, file: File, start: bytes) -> np.ndarray:
    """The offsets in file order, if records could start at all of them."""
    offsets = _distinct(index.offsets)
    if len(offsets) and offsets[-1] > file.size - FRAME_BYTES:
        fault = f"lies past the end of the file's {file.size:,} bytes, which may be truncated"
        raise _mismatch(index_file, file, start, offsets[-1], fault)
    if len(wrong := offsets[(offsets % 4 != 0) | (rooms(offsets, file.size) < FRAME_BYTES)]):
        raise _mismatch(index_file, file, start, wrong[0], "is not at a place where one can start")
    return offsets


def _has_unlisted_records(
    storage: Storage, file: File, index: Index, offsets: np.ndarray, room: np.ndarray
) -> bool:
    """Whether the file is seen to hold a record that its index does not list.

    Only reading every record's length could prove that it holds none. So in a large file the likeliest
    places are looked at, and the reader refuses any other gap when it comes to it.
    """
    if not len(offsets) or offsets[0]:
        return bool(file.size)
    order = index.keys.argsort(kind="stable")
    holes = order[np.flatnonzero(np.diff(index.keys[order]) > 1)]  # the lines whose next key is missing
    whole = file.size <= (_MODEST_BYTES if len(holes) and not file.remote else _SMALL_BYTES)
    rows = np.arange(len(offsets))
    if not whole and len(rows) > _SUSPECTS:
        roomiest = room.argpartition(-_SUSPECTS)[-_SUSPECTS:]
        before_holes = offsets.searchsorted(index.offsets[holes[:_SUSPECTS]])
        rows = _distinct(np.concatenate([_evenly_spaced(len(rows)), roomiest, before_holes]))
    if whole:
        words = storage.read(file, 0, file.size & ~3).view("<u4")[offsets // 4 + 1]
    else:
        places = RecordPlaces([file], np.zeros_like(rows), offsets[rows], room[rows])
        words = fetch(storage, places, np.full(len(rows), FRAME_BYTES))[0].view("<u4")[1::2]
    unfilled = rows[framing.framed(words.astype(np.int64)) != room[rows]].tolist()
    return any(framing.has_next_record(storage, file, int(offsets[row]), int(room[row])) for row in unfilled)


def _evenly_spaced(count: int) -> np.ndarray:
    """A few of the numbers below `count`: the first, the last, and some between them."""
    some = min(count, _SAMPLES)
    return np.arange(some) * (count - 1) // max(some - 1, 1)


def _repeats(index: Index, records: int) -> list[str]:
    notes = ["repeated records"] if records < len(index.offsets) else []
    counted = index.keys != NO_KEY
    keyed = len(_distinct(index.offsets[counted])) if notes else counted.sum()
    return [*notes, "repeated keys"] if len(_distinct(index.keys[counted])) < keyed else notes


def _distinct(numbers: np.ndarray) -> np.ndarray:
    numbers = np.sort(numbers)  # many times quicker than np.unique's hashing
    return numbers[np.diff(numbers, prepend=-1) != 0]


def _sample(storage: Storage, file: File, offsets: np.ndarray, room: np.ndarray) -> list[_Sample]:
    rows = _evenly_spaced(len(offsets))
    places = RecordPlaces([file], np.zeros_like(rows), offsets[rows], room[rows])
    spans = np.minimum(places.rooms, FRAME_BYTES + 4)
    buffer, starts = fetch(storage, places, spans)
    samples = []
    for offset, space, at, span in np.stack([places.offsets, places.rooms, starts, spans], 1).tolist():
        magic, word, labels = struct.unpack("<III", buffer[at : at + span].tobytes().ljust(12, b"\0"))
        kind, length = word >> framing.KIND_SHIFT, word & framing.LENGTH_MASK
        fault = framing.part_fault(magic, kind, inside=False)
        if not fault and framing.framed(length) > space:
            fault = "runs into the next record"
        size = framing.framed(length)
        if kind != framing.WHOLE:
            size, length = space, min(space - FRAME_BYTES, framing.LENGTH_MASK) if length else 0
        fits = HEADER_BYTES + 4 * labels <= length
        samples.append(_Sample(offset, space, size, labels if fits else None, kind != framing.WHOLE, fault))
    return samples


def _check_agreement(
    storage: Storage, samples: list[_Sample], index_file: File, file: File, start: bytes
) -> None:
    """Refuse an index that is stale or another file's. A bad record or two is left to `on_error`."""
    bad = [sample for sample in samples if sample.fault]
    if len(bad) > min(2, len(samples) // 2):
        raise _mismatch(index_file, file, start, bad[0].offset, bad[0].fault)
    if samples and (samples[-1].split or samples[-1].size > samples[-1].room):
        last = samples[-1]
        try:
            framing.read_record(storage, file, last.offset, last.room, np.empty(0, np.uint8))
        except framing.CutShort as fault:
            raise DataError(
                f"{file.uri!r} is truncated: the record at byte {last.offset:,} {fault}. Copy it again."
            ) from None
        except framing.Damaged:
            pass


def _mismatch(index_file: File, file: File, start: bytes, offset: int, fault: str) -> DataError:
    if not MAGIC_BYTES.startswith(start[:4]):
        return DataError(f"{file.uri!r} is not RecordIO: it does not start with that format's magic number.")
    return DataError(
        f"{index_file.uri!r} does not fit {file.uri!r}: the record that it lists at byte {offset:,} {fault}. "
        "If the .idx is stale, write it again, or remove it to read every record."
    )


def _first_labels(samples: list[_Sample], file: File) -> int:
    counts = [sample.labels for sample in samples if sample.labels is not None]
    if len(counts) * 2 < len(samples):
        raise DataError(
            f"The records of {file.uri!r} do not start with MXNet's header of label and id. "
            f"To read them as they are, pass format={RAW!r}."
        )
    return counts[0] if counts else 0
