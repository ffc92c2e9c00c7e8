"""An MP3's true length, from its Xing header or else from its frames."""

import functools
import struct
from typing import NamedTuple

from batchwire_server.ops.media.formats import cut_short, require_bytes, untagged
from batchwire_server.ops.stage import BadCell

CYCLE_FRAMES = 4
"""libmpg123 adds up in an order that repeats this often. A start between would change samples' last bits."""

_KILOBITS = {  # by whether it is MPEG-1, and the layer
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # by version
_HAS_COUNTS = 3  # a Xing header's flags for its numbers of frames and of bytes
_ID3V1_BYTES = 128


class Frame(NamedTuple):
    size: int
    samples: int
    rate: int


@functools.lru_cache(1024)
def _frame(second: int, third: int) -> Frame | None:
    """What these two bytes of a frame's header say. None if they begin no frame that is read."""
    version, layer, bitrate, rate = second >> 3 & 3, 4 - (second >> 1 & 3), third >> 4, third >> 2 & 3
    if second < 0xE0 or version == 1 or layer not in (2, 3) or bitrate in (0, 15) or rate == 3:
        return None
    samples, rate = 576 if layer == 3 and version != 3 else 1152, _RATES[version][rate]
    size = samples * 125 * _KILOBITS[version == 3, layer][bitrate - 1] // rate + (third >> 1 & 1)
    return Frame(size, samples, rate)


def _frame_at(data: memoryview, at: int) -> Frame | None:
    return _frame(data[at + 1], data[at + 2]) if at + 4 <= len(data) and data[at] == 0xFF else None


def counted_length(data: memoryview) -> int | None:
    """The samples in its frames. None if a Xing header gives the length. Raises `BadCell` if it is cut."""
    if not (first := _frame_at(data, 0)):
        raise BadCell("holds an MP3 file that is damaged, or has a free bit rate.")
    head = bytes(data[:52]).ljust(52, b"\0")
    xing = max(head.find(tag, 4, 42) for tag in (b"Xing", b"Info"))
    flags, frames, size = struct.unpack_from(">III", head + bytes(4), xing + 4) if xing > 0 else (0, 0, 0)
    if flags & _HAS_COUNTS == _HAS_COUNTS and frames and size <= len(data) < size + first.size + _ID3V1_BYTES:
        require_bytes("MP3", data, frames * len(silent_frame(data)[0]))
        return None
    # Some writers count the tags among the bytes, so only the frames can say whether any are missing.
    found = _count_frames(data, first) - (xing > 0)
    declared = frames if flags & 1 else 0
    if found < declared - 1:  # Some count the header's own frame too.
        raise cut_short("MP3", f"it has {found:,} frames, and its header calls for {declared:,}")
    if declared and found > declared + 1:
        raise BadCell("holds several MP3 files end to end, of which only the first would be decoded.")
    return None if declared else found * first.samples


def _count_frames(data: memoryview, first: Frame) -> int:
    at = count = 0
    while at < len(data):
        if frame := _frame_at(data, at):
            if frame.rate != first.rate:
                raise BadCell("holds an MP3 file whose sample rate changes.")
            at, count = at + frame.size, count + 1
        elif len(rest := untagged(data[at:])) < len(data) - at:
            at = len(data) - len(rest)
        elif data[at : at + 3] == b"TAG" and at + _ID3V1_BYTES <= len(data):
            at += _ID3V1_BYTES
        elif data[at] == 0xFF and at + 4 > len(data):
            at += 4
        else:
            _refuse_further_frames(bytes(data[at : at + (1 << 16)]), first)
            break
    if at > len(data):
        raise cut_short("MP3", "its last frame is incomplete")
    return count


def _refuse_further_frames(rest: bytes, first: Frame) -> None:
    """What follows the last frame may be any kind of tag. If three frames follow in a row, it is damage."""
    view, start = memoryview(rest), -1
    while (start := rest.find(0xFF, start + 1)) >= 0:
        at, run = start, 0
        while (frame := _frame_at(view, at)) and frame.rate == first.rate:
            at, run = at + frame.size, run + 1
            if run == 3:
                raise BadCell("holds a damaged MP3 file: other bytes lie between its frames.")


def silent_frame(data: memoryview) -> tuple[bytes, int]:
    """The smallest frame that can stand before this file's, and its number of samples."""
    header = bytes([0xFF, data[1] | 1, data[2] & 0x0C | 0x10, data[3]])
    frame = _frame(header[1], header[2])
    assert frame
    return header.ljust(frame.size, b"\0"), frame.samples
