"""How records lie in a .rec file.

A record is one or more parts. A part is the magic number, a word holding its kind and length, its bytes, and
padding to a multiple of 4. The writer starts a new part wherever the record holds the magic number at an
aligned offset, and leaves that number out. So an aligned magic number always starts a part.
"""

import struct
from array import array
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.formats.indexed import RecordPlaces, fetch
from batchwire_server.storage import File, Storage

N = TypeVar("N", int, np.ndarray)

MAGIC = 0xCED7230A
MAGIC_BYTES = MAGIC.to_bytes(4, "little")
FRAME_BYTES = 8
KIND_SHIFT, LENGTH_MASK = 29, (1 << 29) - 1
WHOLE, FIRST, MIDDLE, LAST = range(4)

HEADER_BYTES = 24
"""The size of a record's IRHeader: u32 label count, f32 label, u64 id, u64 id2. More labels may follow."""


_SCAN_BYTES = 16 * limits.MIB
_HOP_BYTES = 128 * limits.KIB  # on disk, records of this size are quicker to hop over than to read


class Damaged(Exception):
    """One record cannot be read. The text completes "the record at byte 40 ..."."""


class CutShort(Damaged):
    def __init__(self) -> None:
        super().__init__("runs past the end of the file")


class FetchedRecords(NamedTuple):
    """Records, or their heads, in one buffer. Each starts at a multiple of 4."""

    buffer: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    faults: dict[int, str]


def framed(length: N) -> N:
    """The bytes that a part of this length takes in the file."""
    return FRAME_BYTES + (length + 3 & ~3)


def read_heads(storage: Storage, places: RecordPlaces, length: int) -> FetchedRecords | None:
    """Just the first `length` bytes of each record, if every one is a single part that fills its room."""
    if places.rooms.min() < FRAME_BYTES + length:
        return None
    buffer, starts = fetch(storage, places, np.full(len(places.rooms), FRAME_BYTES + length))
    words = buffer.view("<u4").reshape(len(starts), -1)
    lengths = words[:, 1].astype(np.int64)
    plain = (words[:, 0] == MAGIC) & (lengths <= LENGTH_MASK) & (framed(lengths) == places.rooms)
    return FetchedRecords(buffer, starts + FRAME_BYTES, lengths, {}) if plain.all() else None


def read_records(storage: Storage, places: RecordPlaces, spans: np.ndarray) -> FetchedRecords:
    """Read whole records. `spans` guess their sizes, and a guess that is too small costs another read."""
    buffer, starts = fetch(storage, places, spans)
    words = buffer.view("<u4")
    lengths = words[starts // 4 + 1].astype(np.int64)
    sizes = framed(lengths)
    # A length is believed only if the record then ends where another starts.
    followed = (sizes < spans) & (words.take((starts + sizes) // 4, mode="clip") == MAGIC)
    ends_well = followed | ((sizes == places.rooms) & (sizes == spans))
    plain = (words[starts // 4] == MAGIC) & (lengths >> KIND_SHIFT == WHOLE) & ends_well
    records = FetchedRecords(buffer, starts + FRAME_BYTES, lengths, {})
    if plain.all():
        return records

    pieces, end = [buffer], len(buffer)
    for row in np.flatnonzero(~plain).tolist():
        file, offset = places.files[places.numbers[row]], int(places.offsets[row])
        try:
            record = read_record(
                storage, file, offset, int(places.rooms[row]), buffer[starts[row] :][: spans[row]]
            )
        except Damaged as fault:
            record, records.faults[row] = b"", str(fault)
        records.starts[row], lengths[row] = end, len(record)
        pieces.append(np.frombuffer(record + bytes(-len(record) % 4), np.uint8))
        end += len(pieces[-1])
    return records._replace(buffer=np.concatenate(pieces))


def read_record(storage: Storage, file: File, offset: int, room: int, fetched: np.ndarray) -> bytes:
    """Any one record, with its parts rejoined. `fetched` is whatever has been read from its start."""
    window, window_at = fetched, 0

    def get(at: int, length: int) -> bytes:
        nonlocal window, window_at
        if at + length > room:
            raise CutShort() if offset + room == file.size else Damaged("runs into the next record")
        if at + length > window_at + len(window):
            window, window_at = storage.read(file, offset + at, min(length + _HOP_BYTES, room - at)), at
        return window[at - window_at :][:length].tobytes()

    if room > limits.RECORD_BYTES:
        _check_length(storage, file, offset, room)
    record, at = bytearray(), 0
    while True:
        magic, word = struct.unpack("<II", get(at, FRAME_BYTES))
        kind, length = word >> KIND_SHIFT, word & LENGTH_MASK
        if fault := part_fault(magic, kind, inside=at > 0):
            raise Damaged(fault)
        record += get(at + FRAME_BYTES, framed(length) - FRAME_BYTES)[:length]
        at += framed(length)
        if kind in (WHOLE, LAST):
            if at < room and not MAGIC_BYTES.startswith(get(at, min(4, room - at))):
                raise Damaged("does not end where another starts")
            return bytes(record)
        record += MAGIC_BYTES


def has_next_record(storage: Storage, file: File, offset: int, room: int) -> bool:
    """Whether a sound record lies here, and another starts after it within the same room."""
    return any(at and kind in (WHOLE, FIRST) for at, kind, _ in _parts(storage, file, offset, room))


def _check_length(storage: Storage, file: File, offset: int, room: int) -> None:
    """Refuse a record whose parts are together too long, before any of them is read."""
    total, what = 0, f"Bytes in the record at byte {offset:,} of {file.uri!r}"
    for at, kind, length in _parts(storage, file, offset, room):
        if at + framed(length) > room:
            return
        total += length + len(MAGIC_BYTES) * (at > 0)
        limits.enforce(total, limits.RECORD_BYTES, what, "Store smaller records.")
        if kind in (WHOLE, LAST):
            return


def _parts(storage: Storage, file: File, offset: int, room: int) -> Iterator[tuple[int, int, int]]:
    """Each part's distance from `offset`, kind and length, up to the first that is damaged."""
    at, inside = 0, False
    while at + FRAME_BYTES <= room:
        magic, word = struct.unpack("<II", storage.read(file, offset + at, FRAME_BYTES).data)
        kind, length = word >> KIND_SHIFT, word & LENGTH_MASK
        if part_fault(magic, kind, inside=inside):
            return
        yield at, kind, length
        at, inside = at + framed(length), kind in (FIRST, MIDDLE)


def part_fault(magic: int, kind: int, *, inside: bool) -> str:
    """What is wrong with a part that should start a record, or go on with one. "" if nothing is."""
    if inside:
        return "" if magic == MAGIC and kind in (MIDDLE, LAST) else "lacks one of its parts"
    if magic != MAGIC or kind > LAST:
        return "does not start with RecordIO's magic number"
    return "" if kind in (WHOLE, FIRST) else "starts in the middle of another record"


def scan(storage: Storage, file: File, progress: Progress) -> np.ndarray:
    """The offset of every record, for a file with no index."""
    offsets, at, inside, step = array("q"), 0, False, 0

    def damaged(fault: str) -> DataError:
        return DataError(
            f"{file.uri!r} is truncated, damaged or not RecordIO: record {len(offsets) - 1:,}, "
            f"at byte {offsets[-1]:,}, {fault}. Copy or write the file again."
        )

    while at + FRAME_BYTES <= file.size:
        wanted = FRAME_BYTES if step >= _HOP_BYTES and not file.remote else _SCAN_BYTES
        chunk = storage.read(file, at, min(wanted if at else _HOP_BYTES, file.size - at) & ~3)
        words, base, last = chunk.view("<u4").astype("I", copy=False).data, at, at + len(chunk) - FRAME_BYTES
        while at <= last:
            place = (at - base) >> 2
            magic, word = words[place], words[place + 1]
            if not inside:
                offsets.append(at)
            if inside or magic != MAGIC or word > LENGTH_MASK:
                if fault := part_fault(magic, word >> KIND_SHIFT, inside=inside):
                    raise damaged(fault)
                inside = word >> KIND_SHIFT != LAST
            step = FRAME_BYTES + ((word & LENGTH_MASK) + 3 & ~3)
            at += step
        progress.advance(0)
    if inside or at != file.size:
        if at < file.size and not inside:
            offsets.append(at)
        raise damaged(str(CutShort()))
    return np.array(offsets, np.int64)
