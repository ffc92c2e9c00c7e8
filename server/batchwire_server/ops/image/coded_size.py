"""Whether a file has enough bytes to code an image of the size that its header gives.

A decoder takes its memory by the header's word, so one damaged header can cost gigabytes. Comparing the
header with the file's length finds that first. Each bound follows from the format, not from what encoders
usually do, so no valid image falls short of it.

Some codings have no bound, as a few bytes can stand for any area: arithmetic JPEG, WebP, AVIF, JPEG 2000,
run-length BMP, and the empty screen round a GIF's frame. Those always fit.
"""

import math
from typing import Any

ORDINARY_PIXELS_PER_BYTE = 64
"""An image no denser than this is not worth checking: it costs little more than its own bytes."""

# The most bytes that one coded byte can give.
_DEFLATE = 1032  # a match of 258 bytes takes at least 2 bits
_LZW = 2731  # a code of 12 bits gives at most 4,096 values, and shorter codes give fewer for each bit
_TIFF_COMPRESSIONS = {1: 1, 5: 3641, 8: _DEFLATE, 32946: _DEFLATE, 32773: 64}
"""None, LZW (at worst 4,096 bytes for 9 bits), deflate under its two numbers, and PackBits."""

_JPEG_BLOCK_BITS = {0xC0: 2, 0xC1: 2, 0xC2: 1, 0xC3: 1}
"""By frame marker. A sequential block has a DC code and an AC code, each of at least a bit. A progressive
one has only the DC code, since one run can end the AC bands of thousands. Lossless has a code a sample."""
_JPEG_START_OF_SCAN = 0xDA
_PNG_CHANNELS = {2: 3, 4: 2, 6: 4}  # by colour type; the others have one


def fits_jpeg(data: memoryview) -> bool:
    """Whether what follows a JPEG's headers could code its blocks."""
    least_bits, at = 0, 2
    while at + 4 <= len(data):
        marker = data[at + 1]
        if data[at] != 0xFF or marker in (0x00, 0x01, 0xFF) or 0xD0 <= marker <= 0xD9:
            at += 1  # padding, stray bytes, or a marker with no segment
            continue
        if marker == _JPEG_START_OF_SCAN:
            break
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if marker in _JPEG_BLOCK_BITS:
            least_bits = _JPEG_BLOCK_BITS[marker] * _jpeg_blocks(data[at + 4 : end])
        at = end
    return 8 * (len(data) - at) >= least_bits


def fits(image: Any, data: memoryview) -> bool:
    """Whether `data` could code `image`, which Pillow has opened from it but not loaded."""
    pixels = image.height * image.width
    match image.format:
        case "JPEG" | "MPO":
            return fits_jpeg(data)
        case "PNG":
            bits = data[24] * _PNG_CHANNELS.get(data[25], 1) if data[12:16] == b"IHDR" else 1
            return pixels * bits <= 8 * _DEFLATE * len(data)
        case "GIF" if image.tile:
            left, top, right, bottom = image.tile[0][1]
            return (right - left) * (bottom - top) <= _LZW * len(data)
        case "BMP" | "PPM" if image.tile and image.tile[0][0] != "bmp_rle":
            return pixels <= 8 * len(data)
        case "TIFF":
            return _fits_tiff(image.tag_v2, pixels, len(data))
    return True


def _jpeg_blocks(frame: memoryview) -> int:
    """The 8 x 8 blocks of all components, each at its own subsampling."""
    height, width = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
    factors = [divmod(byte, 16) for byte in frame[7::3]]
    widest = max([1, *(across for across, _ in factors)])
    tallest = max([1, *(down for _, down in factors)])
    return sum(
        math.ceil(width * across / widest / 8) * math.ceil(height * down / tallest / 8)
        for across, down in factors
    )


def _fits_tiff(tags: Any, pixels: int, file_bytes: int) -> bool:
    from PIL import TiffImagePlugin as tiff

    expansion = _TIFF_COMPRESSIONS.get(tags.get(tiff.COMPRESSION, 1))
    lengths = tags.get(tiff.STRIPBYTECOUNTS) or tags.get(tiff.TILEBYTECOUNTS)
    if not (expansion and isinstance(lengths, tuple) and all(isinstance(n, int) and n > 0 for n in lengths)):
        return True  # A sparse file gives its empty strips no bytes at all.
    # Strips may share their bytes, and some writers understate their lengths.
    coded_bytes = max(file_bytes, sum(min(length, file_bytes) for length in lengths))
    depths = tags.get(tiff.BITSPERSAMPLE)
    bits = depths[0] if depths and isinstance(depths[0], int) else 1  # Later channels may be subsampled.
    return pixels * bits <= 8 * expansion * coded_bytes
