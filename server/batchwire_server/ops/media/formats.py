"""Tells the format of a sound or video file, and whether all of the file is there.

Decoders take many a cut file for a shorter one. So each format's own sizes are checked here, without
decoding, and before a decoder can allocate what a header claims. A file that is in none of these formats,
such as a playlist, never reaches a decoder.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from batchwire_server.ops.stage import BadCell

UNKNOWN_SIZE = 0xFFFFFFFF
"""What a program that writes to a pipe leaves in a field that it cannot go back to."""

_MP4_PARENTS = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf")
_MP4_COUNTS = {b"stsz": 8, b"stz2": 8, b"trun": 4}  # where each box has its number of samples
_MATROSKA_SEGMENT = 0x18538067
_OGG_FIRST, _OGG_LAST = 2, 4  # flags of a page
_MPEG_END, _MPEG_PACK = 0xB9, 0xBA
_TS_PACKET = 188


class MediaFormat(NamedTuple):
    title: str
    magic: bytes
    """A regular expression for its first bytes."""
    check: Callable[[memoryview], None] = lambda data: None
    demuxer: str | None = None
    """FFmpeg's name for it, if it can hold video."""


def cut_short(title: str, sign: str) -> BadCell:
    return BadCell(f"holds a truncated {title} file: {sign}.")


def require_bytes(title: str, data: memoryview, claimed: int) -> None:
    if claimed > len(data):
        raise cut_short(title, f"it has {len(data):,} bytes, and its headers call for {claimed:,}")


def chunks(data: memoryview, order: str) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and size of each chunk in a WAV or AIFF file. `order` is that of `struct`."""
    at = 12
    while at + 8 <= len(data):
        name, size = struct.unpack_from(order + "4sI", data, at)
        yield name, at + 8, size
        at += 8 + size + size % 2


def _check_aiff(data: memoryview) -> None:
    for name, start, size in chunks(data, ">"):
        if name == b"SSND":
            return require_bytes("AIFF", data, start + size)
    raise cut_short("AIFF", "it ends before its samples begin")


def _check_au(data: memoryview) -> None:
    start, size = struct.unpack_from(">II", data, 4)
    require_bytes("AU", data, start + (0 if size == UNKNOWN_SIZE else size))


def _check_sphere(data: memoryview) -> None:
    head = bytes(data[:1024])
    fields = re.findall(rb"\n(?:sample_count|sample_n_bytes|channel_count) -i (\d{1,18})", head)
    if len(fields) == 3 and b"embedded-" not in head:  # which marks compression
        count, width, channels = map(int, fields)
        require_bytes("SPHERE", data, len(head) + count * width * channels)


def _check_aac(data: memoryview) -> None:
    """Bare AAC is a run of frames, each of which gives its size. Tags may follow them."""
    at = 0
    while at < len(data) and data[at] == 0xFF:
        (bits,) = struct.unpack_from(">I", data, at + 2)
        if not (size := bits >> 5 & 0x1FFF):
            break
        at += size
    require_bytes("AAC", data, at)
    if at < len(data) and not bytes(data[at : at + 3]).startswith((b"TAG", b"APE", b"ID3")):
        raise BadCell("holds a damaged AAC file: other bytes lie between its frames.")


def ogg_pages(data: memoryview) -> Iterator[tuple[int, int, int]]:
    """Each page's flags, the count of samples that it brings its stream to, and the offset of its end."""
    at = 0
    while data[at : at + 4] == b"OggS":
        flags, samples, segments = struct.unpack_from("<5xBq12xB", data, at)
        at += 27 + segments + sum(data[at + 27 : at + 27 + segments])
        yield flags, samples, at


def _check_ogg(data: memoryview) -> None:
    """The last page must be whole, and say that it is the last. Tags may follow it."""
    ended = False
    for flags, _, end in ogg_pages(data):
        if ended and flags & _OGG_FIRST:
            raise BadCell("holds several Ogg files end to end, of which only the first would be decoded.")
        ended = bool(flags & _OGG_LAST) and end <= len(data)
    if not ended:
        raise cut_short("Ogg", "its last page is missing or incomplete")


def is_ogg_sound(data: memoryview) -> bool:
    """Whether an Ogg file begins with a stream of the two codecs that libsndfile reads."""
    return data[28:35] == b"\x01vorbis" or is_opus(data)


def is_opus(data: memoryview) -> bool:
    return data[28:36] == b"OpusHead"


def _boxes(data: memoryview, at: int, stop: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each MP4 box between two offsets, and where its contents start and stop."""
    while at + 8 <= stop:
        (size, name), start = struct.unpack_from(">I4s", data, at), at + 8
        if size == 1:
            (size,), start = struct.unpack_from(">Q", data, start), start + 8
        end = at + size if size else stop
        if end < start:
            return
        yield name, start, end
        at = end


def _check_mp4(data: memoryview) -> None:
    last, end, waiting = b"", 0, []
    for name, start, end in _boxes(data, 0, len(data)):
        if name in (b"moov", b"moof", b"mdat"):  # Some cameras put bytes of their own after the last box.
            require_bytes("MP4", data, end)
            last = name
            waiting.append((name, start, end))
    names = {name for name, _, _ in waiting}
    if last == b"moof" or b"moov" not in names or (b"moof" in names and 0 < len(data) - end < 8):
        raise cut_short("MP4", "its index or its last samples are missing")
    samples = 0
    while waiting:
        name, start, end = waiting.pop()
        if name in _MP4_PARENTS:
            waiting += _boxes(data, start, min(end, len(data)))
        elif name in (b"stts", b"ctts"):
            (entries,) = struct.unpack_from(">I", data, start + 4)
            _require_samples(data, int(np.frombuffer(data, ">u4", 2 * entries, start + 8)[::2].sum()))
        elif name in _MP4_COUNTS:
            samples += struct.unpack_from(">I", data, start + _MP4_COUNTS[name])[0]
        elif name == b"cmov":
            raise BadCell("holds a QuickTime file with a compressed index, which is not read.")
    _require_samples(data, samples)


def _require_samples(data: memoryview, samples: int) -> None:
    """FFmpeg allocates an entry for each. Only old QuickTime sound has more than one to a byte."""
    if samples > 8 * len(data):
        raise BadCell(f"holds a damaged MP4 file: {len(data):,} bytes cannot hold {samples:,} samples.")


def _check_matroska(data: memoryview) -> None:
    """A recorder cannot know the segment's size, nor perhaps a cluster's. Then their parts are followed."""
    at = 0
    while at < len(data):
        name_bytes = 9 - data[at].bit_length()
        require_bytes("Matroska", data, at + name_bytes + 1)
        size_bytes = 9 - data[at + name_bytes].bit_length()
        name, start = int.from_bytes(data[at : at + name_bytes]), at + name_bytes + size_bytes
        unknown = (1 << 7 * size_bytes) - 1
        size = int.from_bytes(data[start - size_bytes : start]) & unknown
        at = start if size == unknown else start + size
        require_bytes("Matroska", data, at)
        if name == _MATROSKA_SEGMENT and size not in (0, unknown):
            return


def _check_avi(data: memoryview) -> None:
    at = 0
    while data[at : at + 4] == b"RIFF":  # A large file is several.
        (size,) = struct.unpack_from("<I", data, at + 4)
        if size in (0, UNKNOWN_SIZE):
            return
        require_bytes("AVI", data, at + 8 + size)
        at += 8 + size + size % 2


def _check_flv(data: memoryview) -> None:
    """Each tag is followed by its size. The first may give the file's, which shows a cut between two."""
    if found := re.search(rb"\0\x08filesize\0(.{8})", data[:4096], re.DOTALL):
        require_bytes("FLV", data, int(np.nan_to_num(struct.unpack(">d", found[1])[0])))
    start = len(data) - 4 - int.from_bytes(data[-4:])
    if start < 0 or int.from_bytes(data[start + 1 : start + 4]) + 15 != len(data) - start:
        raise cut_short("FLV", "its last tag is incomplete")


def _check_asf(data: memoryview) -> None:
    (header,) = struct.unpack_from("<Q", data, 16)
    require_bytes("WMV", data, header + 24)
    require_bytes("WMV", data, header + struct.unpack_from("<Q", data, header + 16)[0])


def _check_mpeg(data: memoryview) -> None:
    at = 0
    while data[at : at + 3] == b"\0\0\1":
        (code,) = struct.unpack_from("B", data, at + 3)
        if code == _MPEG_END:
            at += 4
        elif code == _MPEG_PACK:  # whose size depends on the version
            version, stuffing = struct.unpack_from("B8xB", data, at + 4)
            at += 14 + (stuffing & 7) if version >> 6 == 1 else 12
        else:
            at += 6 + struct.unpack_from(">H", data, at + 4)[0]
    require_bytes("MPEG", data, at)


def _check_ts(data: memoryview) -> None:
    packet = _TS_PACKET if data[0] == data[_TS_PACKET] == ord("G") else _TS_PACKET + 4
    if len(data) % packet:
        raise cut_short("MPEG-TS", "its last packet is incomplete")


def may_end_within_a_frame(format: MediaFormat, data: memoryview) -> bool:
    """Whether only decoding can tell. In MPEG-TS a frame's last packet is padded, unless it just fits."""
    if format is not TS:
        return format.demuxer == "mpeg"
    packet = data[-_TS_PACKET:]
    has_field, size = packet[3] & 0x20, min(packet[4], _TS_PACKET - 5)
    return not (has_field and (size <= 1 or packet[3 + size : 5 + size] == b"\xff\xff"))


WAV = MediaFormat("WAV", rb"(?:RIFF|RF64)....WAVE")
FLAC = MediaFormat("FLAC", rb"fLaC")
MP3 = MediaFormat("MP3", rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]")
AAC = MediaFormat("AAC", rb"\xff[\xf0\xf1\xf8\xf9]", _check_aac)
OGG = MediaFormat("Ogg", rb"OggS", _check_ogg, "ogg")
MP4 = MediaFormat("MP4", rb"....(?:ftyp|moov|mdat|wide|free|skip)", _check_mp4, "mov")
TS = MediaFormat("MPEG-TS", rb"G.{187}G.{187}G|....G.{191}G.{191}G", _check_ts, "mpegts")
FORMATS = (
    WAV,
    FLAC,
    OGG,
    MP4,
    MediaFormat("AIFF", rb"FORM....AIF[FC]", _check_aiff),
    MediaFormat("AU", rb"\.snd", _check_au),
    MediaFormat("SPHERE", rb"NIST_1A\n", _check_sphere),
    MediaFormat("Matroska", rb"\x1a\x45\xdf\xa3", _check_matroska, "matroska"),
    MediaFormat("AVI", rb"RIFF....AVI ", _check_avi, "avi"),
    MediaFormat("FLV", rb"FLV\x01", _check_flv, "flv"),
    MediaFormat("WMV", rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", _check_asf, "asf"),
    MediaFormat("MPEG", rb"\0\0\x01\xba", _check_mpeg, "mpeg"),
    TS,
    MP3,
    AAC,
)
_MAGIC = re.compile(b"|".join(b"(%b)" % format.magic for format in FORMATS), re.DOTALL)
_ZEROS = re.compile(rb"\0*")


def untagged(data: memoryview) -> memoryview:
    """Without the ID3 tags that may stand before any sound, or the zeros that some taggers leave after."""
    while data[:3] == b"ID3" and len(data) >= 10:
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(reversed(data[6:10])))
        data = data[10 + size + (10 if data[5] & 0x10 else 0) :]
        if (zeros := _ZEROS.match(data)) and data[zeros.end() : zeros.end() + 1] == b"\xff":
            data = data[zeros.end() :]
    return data


def format_of(data: memoryview) -> MediaFormat | None:
    found = _MAGIC.match(untagged(data))
    return FORMATS[found.lastindex - 1] if found and found.lastindex else None


def checked(data: memoryview | None, noun: str) -> tuple[MediaFormat, memoryview]:
    """A cell's format, and its bytes for a decoder. Raises `BadCell` unless they look like a whole file."""
    if data is None:
        raise BadCell(f"has no {noun} bytes: it is null, or holds only a path, which is never opened.")
    if not (format := format_of(data)):
        raise BadCell(
            f"is not a readable {noun} file: it has {len(data):,} bytes, and begins {bytes(data[:8])!r}."
        )
    try:
        format.check(data := untagged(data))
    except (struct.error, ValueError):
        raise cut_short(format.title, "it ends within a header") from None
    return format, data
