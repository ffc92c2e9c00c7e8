"""Thumbnails of the cells that look like pictures. A batch does not know its ops, so this goes by shape.

Each is a PNG made here from pixels, so no stored byte reaches the browser. Arrays need only numpy. Encoded
files need Pillow, and without it are not drawn.
"""

import io
import struct
import warnings
import zlib
from typing import Any

import numpy as np

SIDE = 96
"""The longer side of every thumbnail, in pixels."""
MIN_SIDE = 8
"""A smaller array is more likely to be boxes or features."""
MAX_PIXELS = 50_000_000
"""Of a file that is decoded."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_COLOR_TYPES = {1: 0, 3: 2, 4: 6}  # PNG's, by the number of channels


def thumbnail(cell: Any) -> bytes | None:
    """The cell may be an image or a clip as an array, an image file's bytes, or the Hub's struct of those."""
    if isinstance(cell, dict):
        cell = cell["bytes"] if isinstance(cell.get("bytes"), bytes) else None
    if isinstance(cell, bytes):
        pixels = _decoded(cell)
    else:
        pixels = _channels_last(cell) if isinstance(cell, np.ndarray) else None
    return None if pixels is None else _png(_as_uint8(_resized(pixels)))


def _decoded(data: bytes) -> np.ndarray | None:
    try:
        from PIL import Image, ImageOps

        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_FORMATS) as file:
            file.draft(None, (SIDE, SIDE))  # a JPEG is then decoded at a fraction of its size
            if file.width * file.height > MAX_PIXELS:
                return None
            image: Any = ImageOps.exif_transpose(file)
            if image.mode[0] not in "IF":  # converting those would clip their values
                image = image.convert("RGBA" if image.has_transparency_data else "RGB")
                image.thumbnail((SIDE, SIDE))
            return np.atleast_3d(np.asarray(image))
    except Exception:  # no Pillow, no image, or a damaged one, for which decoders raise all kinds
        return None


def _channels_last(array: np.ndarray) -> np.ndarray | None:
    """As height, width and channels. Of a clip, the middle frame. None if it is no picture."""
    if not (array.size and np.can_cast(array.dtype, float, "same_kind")):
        return None
    if array.ndim == 2 and array.dtype == np.uint8:  # any other matrix is more likely to be features
        array = array[..., None]
    if array.ndim == 4:
        array = _middle_frame(array)
    if array.ndim == 3 and array.shape[2] not in _COLOR_TYPES:
        array = array.transpose(1, 2, 0)
    is_picture = array.ndim == 3 and array.shape[2] in _COLOR_TYPES and min(array.shape[:2]) >= MIN_SIDE
    return array if is_picture else None


def _middle_frame(clip: np.ndarray) -> np.ndarray:
    channels_first = clip.shape[0] == 3 and 3 not in (clip.shape[1], clip.shape[3])
    return clip[:, clip.shape[1] // 2] if channels_first else clip[len(clip) // 2]


def _resized(pixels: np.ndarray) -> np.ndarray:
    """By the nearest pixel, which reads no more of a large array than it shows."""
    scale = SIDE / max(pixels.shape[:2])
    rows, columns = (
        ((np.arange(max(1, round(size * scale))) + 0.5) / scale).astype(int).clip(max=size - 1)
        for size in pixels.shape[:2]
    )
    return pixels[np.ix_(rows, columns)]


def _as_uint8(pixels: np.ndarray) -> np.ndarray:
    """All but 8-bit colour is stretched from black to white, so that normalised images and masks show."""
    if pixels.dtype == np.uint8 and pixels.shape[2] > 1:
        return pixels
    values = np.nan_to_num(pixels.astype(float), posinf=0, neginf=0) / 2  # so that the range is finite
    if not (extent := np.ptp(values)):
        return pixels if pixels.dtype == np.uint8 else np.zeros(pixels.shape, np.uint8)
    return ((values - values.min()) / extent * 255).round().astype(np.uint8)


def _png(pixels: np.ndarray) -> bytes:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOR_TYPES[channels], 0, 0, 0)
    lines = b"".join(b"\0" + line.tobytes() for line in pixels)  # each begins with its filter: none
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(lines)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)
