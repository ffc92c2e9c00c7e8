"""Which way up an image is stored, and turning it upright.

An orientation is EXIF's number, from 1 to 8. 1 is upright, and stands for any that cannot be read. JPEGs are
parsed here, since opening one in Pillow would take as long as decoding a small one.
"""

import re
import struct
from typing import Any

import numpy as np

TAG = 274

_APP1, _START_OF_SCAN = 0xE1, 0xDA
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_INTEGERS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}  # by TIFF's number for the type
_PNG_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_PNG_KEYWORDS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


def of_jpeg(data: memoryview) -> int:
    """A JPEG's orientation. As in Pillow, XMP's counts where EXIF has none."""
    at, last, from_xmp = 2, len(data) - 4, None
    while at <= last and (marker := data[at + 1]) != _START_OF_SCAN:
        if data[at] != 0xFF or marker < 0xC0 or marker == 0xFF:
            at += 1  # padding, or stray bytes
            continue
        start, at = at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _APP1:
            body = data[start:at]
            if body[: len(_EXIF)] == _EXIF and (found := _in_exif(body[len(_EXIF) :])) is not None:
                return valid(found)
            if body[: len(_XMP)] == _XMP and (match := _XMP_ORIENTATION.search(body)):
                from_xmp = int(match[1])
    return 1 if from_xmp is None else valid(from_xmp)


def _in_exif(tiff: memoryview) -> int | None:
    """EXIF is laid out as a TIFF, and the tag is in its first directory."""
    order = "<" if tiff[:2] == b"II" else ">"
    try:
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == TAG and kind in _INTEGERS:
                return struct.unpack_from(order + _INTEGERS[kind], tiff, at + 8)[0]
    except struct.error:
        pass
    return None


def of_image(image: Any, data: memoryview | None = None) -> int:
    """The orientation of an image that Pillow has opened from `data`."""
    from PIL import Image

    # Pillow decodes a whole PNG to see whether metadata follows its pixels, so it is asked only if so.
    known = image.format == "PNG" and data is not None and not _has_late_metadata(data)
    try:
        return valid((Image.Image.getexif(image) if known else image.getexif()).get(TAG))
    except Exception:  # Pillow's parsers raise all kinds
        return 1


def _has_late_metadata(png: memoryview) -> bool:
    at, after_pixels = 8, False
    while at + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        after_pixels |= kind == b"IDAT"
        is_metadata = kind in _PNG_TEXT and bytes(png[at + 8 : at + 40]).startswith(_PNG_KEYWORDS)
        if after_pixels and (is_metadata or kind == b"eXIf"):
            return True
        at += 12 + length
    return False


def valid(found: Any) -> int:
    return int(found) if isinstance(found, int) and 1 <= found <= 8 else 1


def swaps_axes(turn: int) -> bool:
    return turn > 4


def turned(pixels: np.ndarray, turn: int) -> np.ndarray:
    """The pixels turned upright, given their orientation."""
    if turn == 1:
        return pixels
    pixels = pixels.swapaxes(0, 1) if swaps_axes(turn) else pixels
    down, across = -1 if turn in (3, 4, 7, 8) else 1, -1 if turn in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::down, ::across])
