"""Finds the samples in a WAV file, whose sizes a program that wrote it to a pipe could not fill in."""

import struct
from typing import NamedTuple

from batchwire_server.ops.media.formats import UNKNOWN_SIZE, chunks, cut_short, require_bytes
from batchwire_server.ops.stage import BadCell

_EXTENSIBLE = 0xFFFE
_DTYPES = {(1, 16): "<i2", (1, 32): "<i4", (3, 32): "<f4"}  # by tag and bits
# What sox, GStreamer, LAME and arecord write for a size that they do not know.
_PLACEHOLDERS = (0x7FFFF000, 0x7FFF0000, 0x7FFFFFFF, 0x80000000)


class Wav(NamedTuple):
    rate: int
    channels: int
    dtype: str | None
    """None unless numpy can read the samples as they are."""
    description: memoryview
    """The contents of its `fmt ` chunk."""
    samples: memoryview
    sized: bool
    """Whether its header gives the size of the samples."""

    def with_sizes(self) -> bytes:
        """A file of these samples that any decoder reads to its end."""
        fmt = struct.pack("<4sI", b"fmt ", len(self.description)) + self.description
        head = b"WAVE" + fmt + bytes(len(fmt) % 2) + struct.pack("<4sI", b"data", len(self.samples))
        return b"".join([b"RIFF", struct.pack("<I", len(head) + len(self.samples)), head, self.samples])


def parse(data: memoryview) -> Wav:
    found: dict[bytes, memoryview] = {}
    for name, start, size in chunks(data, "<"):
        if name == b"data":
            break
        found[name] = data[start : start + size]
    else:
        raise cut_short("WAV", "it ends before its samples begin")
    if len(description := found.get(b"fmt ", data[:0])) < 16:
        raise BadCell("holds a damaged WAV file, which does not say how its samples are stored.")
    tag, channels, rate, _, block, bits = struct.unpack_from("<HHIIHH", description)
    if tag == _EXTENSIBLE:
        tag = int.from_bytes(description[24:26], "little")
    if not (channels and block):
        raise BadCell("holds a damaged WAV file, whose samples have no size.")
    if size == UNKNOWN_SIZE and b"ds64" in found:
        size = int.from_bytes(found[b"ds64"][8:16], "little")
    if not (sized := _is_real(size, data, start, block)):
        size = len(data) - start
        if size % block > (size % 2 == 0 and block % 2):  # An odd size is padded by a byte.
            raise cut_short("WAV", "it ends within a sample")
    require_bytes("WAV", data, start + size)
    dtype = _DTYPES.get((tag, bits)) if block * 8 == channels * bits else None
    return Wav(rate, channels, dtype, description, data[start : start + size], sized)


def _is_real(size: int, data: memoryview, start: int, block: int) -> bool:
    whole = int.from_bytes(data[4:8], "little") + 8
    if not size:  # There may be no samples, and then other chunks.
        return whole == len(data) and data[start : start + 4] in (b"LIST", b"id3 ", b"ID3 ")
    if start + size <= len(data):
        return True
    is_placeholder = any(size in (each, each - each % block) for each in _PLACEHOLDERS) and whole > len(data)
    return not (is_placeholder or size == UNKNOWN_SIZE)
