"""Encoded images to pixels: JPEG through libjpeg-turbo, and the rest through Pillow."""

import io
import math
import re
import threading
from typing import Any, NamedTuple

import numpy as np
import xxhash

from batchwire._shared.errors import require
from batchwire_server.base import limits
from batchwire_server.base.kernel import compiled
from batchwire_server.ops.image import coded_size
from batchwire_server.ops.stage import BadCell

CHANNELS = {"RGB": 3, "BGR": 3, "RGBA": 4, "L": 1}

# Plain raster formats only: some of Pillow's others run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_KEPT_BYTES = 16 * limits.MIB  # of each thread's buffer
# Hashes of JPEGs that have been read to their end without complaint, so that later epochs can stop at the
# bottom of the crop. A slot that is taken over costs only time. Pages are allocated as they are touched.
_SOUND = np.zeros(1 << 22, np.uint64).data
# What libjpeg warns of in files whose pixels are whole.
_HARMLESS = re.compile("Invalid SOS parameters|unknown JFIF revision|Unknown Adobe color")
_EXTRA_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")


def _is_harmless(warning: str, data: memoryview) -> bool:
    extra = _EXTRA_BYTES.search(warning)
    if not extra:
        return bool(_HARMLESS.search(warning))
    if extra[2] == "d9":  # Bytes left over at the end show damage, unless they are plain padding.
        return bytes(data).rpartition(b"\xff\xd9")[0].endswith(bytes(max(int(extra[1]), 4)))
    return not "d0" <= extra[2] <= "d7"  # not before a restart marker, so between header segments


class ImageHeader(NamedTuple):
    height: int
    width: int
    colors: str | None
    """A JPEG's colour space. None for what Pillow is to decode."""


class ImageDecoder:
    """Raises `BadCell` for a truncated or corrupt image, and never fills in what is missing."""

    def __init__(self, mode: str, column: str) -> None:
        self._mode, self._column = mode, column
        self._jpeg = require("simplejpeg", extra="image", purpose="Image")
        self._pillow: Any = require("PIL.Image", extra="image", purpose="Image")
        vars(self._pillow)["MAX_IMAGE_PIXELS"] = None  # `header` applies our own limit
        self._box_decoder = compiled.load("ops.image._jpeg_box")  # it needs libjpeg-turbo's headers to build
        self._scratch = threading.local()

    def header(self, data: memoryview | None) -> ImageHeader:
        if data is None:
            raise BadCell("has no image bytes: it is null, or holds only a path, which is never opened.")
        try:
            header = (
                ImageHeader(*self._jpeg.decode_jpeg_header(data)[:3]) if data[:2] == b"\xff\xd8" else None
            )
        except (ValueError, KeyError):  # Pillow may know better, as of a rare subsampling.
            header = None
        if header is None:
            image = self._open(data)
            header = ImageHeader(image.height, image.width, None)
        if not (header.height > 0 and header.width > 0):
            raise BadCell("holds an image with no pixels.")
        self.check_pixels(header.height, header.width)
        if header.height * header.width > coded_size.ORDINARY_PIXELS_PER_BYTE * len(data):
            self._check_coded_size(data, header)
        return header

    def _check_coded_size(self, data: memoryview, header: ImageHeader) -> None:
        fits = coded_size.fits_jpeg(data) if header.colors else coded_size.fits(self._open(data), data)
        if not fits:
            raise BadCell(
                f"holds a damaged or truncated image: its header says {header.width} x {header.height} "
                f"pixels, which its {len(data):,} bytes cannot code."
            )

    def check_pixels(self, height: int, width: int) -> None:
        if height * width > limits.IMAGE_PIXELS:
            what = f"Pixels in a {width} x {height} image of column {self._column!r}"
            limits.enforce(height * width, limits.IMAGE_PIXELS, what, "Use smaller images.")

    def decode(self, data: memoryview, header: ImageHeader, box: tuple[int, int, int, int]) -> np.ndarray:
        """The pixels of `box` (top, left, height, width), as HWC. Valid until this thread's next call."""
        if (pixels := self._only_box(data, header, box)) is not None:
            return pixels
        top, left, height, width = box
        pixels = self._with_turbo(data, header) if header.colors else None
        if pixels is None:
            pixels = self._with_pillow(data)
        if pixels.shape[:2] != header[:2]:
            raise BadCell("holds an image whose size is not the one in its header.")
        return pixels[top : top + height, left : left + width]

    def drop_buffer(self) -> None:
        """This thread's, which is otherwise kept for its next image."""
        self._scratch.buffer = None

    def _buffer(self, size: int) -> np.ndarray:
        """Fresh memory would cost a page fault for every 4 KiB of each image."""
        buffer = getattr(self._scratch, "buffer", None)
        if buffer is None or len(buffer) < size:
            buffer = np.empty(size, np.uint8)
            if size <= _KEPT_BYTES:
                self._scratch.buffer = buffer
        return buffer

    def _only_box(
        self, data: memoryview, header: ImageHeader, box: tuple[int, int, int, int]
    ) -> np.ndarray | None:
        """The same pixels for less work, or None."""
        usual = ("Gray",) if self._mode == "L" else ("Gray", "YCbCr")
        if not self._box_decoder or header.colors not in usual:
            return None
        _, left, height, width = box
        shape = height + 1, (width + 95) // 32 * 32, CHANNELS[self._mode]  # with room for margins
        # libjpeg-turbo writes lines that are aligned to 16 bytes past the cache, and we read them next.
        lines = np.ndarray(shape, np.uint8, self._buffer(math.prod(shape) + 4), offset=4)
        space = "GRAY" if self._mode == "L" else self._mode
        digest = xxhash.xxh3_64_intdigest(data) | 1  # never 0, which is an empty slot
        slot = (digest >> 1) % len(_SOUND)
        first = self._box_decoder.decode(data, space, box, lines, lines.strides[0], _SOUND[slot] == digest)
        if first is None:
            return None
        _SOUND[slot] = digest
        return lines[:height, left - first : left - first + width]

    def _with_turbo(self, data: memoryview, header: ImageHeader) -> np.ndarray | None:
        space = self._mode
        if header.colors in ("CMYK", "YCCK"):
            space = "CMYK"
        elif space == "L":  # A JPEG's own luma differs from Pillow's gray where colours clip.
            space = "GRAY" if header.colors == "Gray" else "RGB"
        try:
            buffer = self._buffer(header.height * header.width * 4)
            pixels = self._jpeg.decode_jpeg(data, space, buffer=buffer)
        except ValueError as error:
            if _is_harmless(str(error), data):
                return None
            raise BadCell(f"holds a damaged JPEG: {error}") from None
        if space in (self._mode, "GRAY"):
            return pixels
        raw = "CMYK;I" if space == "CMYK" else space  # Adobe stores inks inverted
        return self._convert(self._pillow.frombytes(space, (header.width, header.height), pixels, "raw", raw))

    def _open(self, data: memoryview) -> Any:
        self._pillow.init()
        try:
            return self._pillow.open(
                io.BytesIO(data), formats=[f for f in _FORMATS if f in self._pillow.OPEN]
            )
        except Exception:  # Pillow's parsers raise all kinds
            raise BadCell(
                f"is not a readable image: it has {len(data)} bytes, and begins {bytes(data[:8])!r}."
            ) from None

    def _with_pillow(self, data: memoryview) -> np.ndarray:
        image = self._open(data)
        if image.mode in ("I", "F"):
            raise BadCell("holds an image of 32-bit samples, which have no one reading as uint8.")
        try:
            if image.format == "PNG":
                self._open(data).verify()  # Decoding alone skips the checksums.
            image.load()
            return self._convert(image)
        except Exception as error:
            raise BadCell(f"holds a damaged {image.format}: {error}") from None

    def _convert(self, image: Any) -> np.ndarray:
        if image.mode.startswith("I;16"):  # Pillow would clip at 255. Its 16-bit colour keeps the high byte.
            image = self._pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif "transparency" in image.info:
            image = image.convert("RGBA")
        mode = "RGB" if self._mode == "BGR" else self._mode
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        pixels = pixels.reshape(image.height, image.width, CHANNELS[mode])
        return np.ascontiguousarray(pixels[:, :, ::-1]) if self._mode == "BGR" else pixels
