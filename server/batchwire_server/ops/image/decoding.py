"""Encoded images to pixels: JPEG through libjpeg-turbo, and the rest through Pillow."""

import contextlib
import io
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from batchwire._shared.data.accept import how_to_accept
from batchwire._shared.errors import Error, require
from batchwire_server.base import limits
from batchwire_server.base.kernel import compiled
from batchwire_server.ops.image import benign_errors, coded_size, orientation, stored
from batchwire_server.ops.stage import BadCell

CHANNELS = {"RGB": 3, "BGR": 3, "RGBA": 4, "L": 1}

# Plain raster formats only: some of Pillow's others run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_PNG_MAGIC = b"\x89PNG"
KEPT_BYTES = 16 * limits.MIB  # of each thread's buffer
# Hashes of JPEGs that have been read to their end without complaint, so that later epochs can stop at the
# bottom of the crop. A slot that is taken over costs only time. Pages are allocated as they are touched.
_VALID = np.zeros(1 << 22, np.uint64).data


class ImageHeader(NamedTuple):
    height: int
    width: int
    colors: str | None
    """A JPEG's colour space. None for what Pillow is to decode."""
    turn: int = 1
    """The EXIF orientation that is to be applied. The height and width are those after it."""
    ids: bool = False
    """Whether the values will be a palette's ids."""
    channels: int = 4
    """The most channels that it may have."""


@contextlib.contextmanager
def _as_bad_cell(problem: str) -> Iterator[None]:
    """Turns any exception from a decoder into a `BadCell`, since decoders raise all kinds."""
    try:
        yield
    except Error:  # ours, as for a missing library
        raise
    except Exception as error:
        raise BadCell(f"{problem}: {error}") from None


class ImageDecoder:
    """Raises `BadCell` for a truncated or corrupt image, and never fills in what is missing."""

    def __init__(self, mode: str, column: str, *, orient: bool, lossy: bool = False) -> None:
        """With `lossy`, it also converts the images of which `mode` keeps too little: see `stored.loss`."""
        self._mode, self._column, self._orient, self._lossy = mode, column, orient, lossy
        self._jpeg = require("simplejpeg", extra="image", purpose="Image")
        self._pillow: Any = require("PIL.Image", extra="image", purpose="Image")
        vars(self._pillow)["MAX_IMAGE_PIXELS"] = None  # `header` applies our own limit
        self._box_decoder = compiled.load("ops.image._jpeg_box")  # it needs libjpeg-turbo's headers to build
        self._scratch = threading.local()

    def header(self, data: memoryview | None) -> ImageHeader:
        if data is None:
            raise BadCell("has no image bytes: it is null, or holds only a path, which is never opened.")
        header, image = self._stored_header(data)
        if not (header.height > 0 and header.width > 0):
            raise BadCell("holds an image with no pixels.")
        self.check_pixels(header.height, header.width)
        if header.height * header.width > coded_size.ORDINARY_PIXELS_PER_BYTE * len(data):
            self._check_coded_size(data, header)
        if image and self._orient:  # after the checks, since finding a PNG's orientation may decode it
            header = header._replace(turn=orientation.of_image(image, data))
        if orientation.swaps_axes(header.turn):
            return header._replace(height=header.width, width=header.height)
        return header

    def _stored_header(self, data: memoryview) -> tuple[ImageHeader, Any]:
        """The header, and Pillow's image if one had to be opened. In that case `turn` is not yet set."""
        if data[:2] == b"\xff\xd8":
            # Pillow may know better, as of a rare subsampling.
            with contextlib.suppress(ValueError, KeyError):
                height, width, colors = self._jpeg.decode_jpeg_header(data)[:3]
                turn = orientation.of_jpeg(data) if self._orient else 1
                return ImageHeader(height, width, colors, turn), None
        if self._is_stored_tiff(data):
            with _as_bad_cell("holds a damaged TIFF"):
                tiff = stored.Tiff(data)
            self.check_pixels(tiff.height, tiff.width * -(-tiff.channels // 4))
            what = f"Bytes in a TIFF of column {self._column!r}, once decoded"
            limits.enforce(tiff.nbytes, limits.ROW_BYTES, what, "Use smaller images.")
            turn = tiff.orientation if self._orient else 1
            return ImageHeader(tiff.height, tiff.width, None, turn, tiff.palette, tiff.channels), None
        image = self._open(data)
        width, height = (image.tag_v2[256], image.tag_v2[257]) if image.format == "TIFF" else image.size
        ids = self._mode == "stored" and image.mode in ("P", "PA")
        return ImageHeader(height, width, None, ids=ids), image

    def _check_coded_size(self, data: memoryview, header: ImageHeader) -> None:
        try:
            fits = coded_size.fits_jpeg(data) if header.colors else coded_size.fits(self._open(data), data)
        except BadCell:  # a TIFF that only tifffile can read
            return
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
        if (pixels := self._decode_box(data, header, box)) is not None:
            return pixels
        top, left, height, width = box
        pixels = self._with_turbo(data, header) if header.colors else None
        if pixels is None:
            pixels = self._with_tifffile(data) if self._is_stored_tiff(data) else self._with_pillow(data)
        pixels = orientation.turned(pixels, header.turn)
        if pixels.shape[:2] != header[:2]:
            raise BadCell("holds an image whose size is not the one in its header.")
        return pixels[top : top + height, left : left + width]

    def drop_buffer(self) -> None:
        """Frees this thread's buffer, which is otherwise kept for its next image."""
        self._scratch.buffer = None

    def _buffer(self, size: int) -> np.ndarray:
        """This thread's buffer. It is reused, since fresh memory costs a page fault for every 4 KiB."""
        buffer = getattr(self._scratch, "buffer", None)
        if buffer is None or len(buffer) < size:
            buffer = np.empty(size, np.uint8)
            if size <= KEPT_BYTES:
                self._scratch.buffer = buffer
        return buffer

    def _decode_box(
        self, data: memoryview, header: ImageHeader, box: tuple[int, int, int, int]
    ) -> np.ndarray | None:
        """Decodes just the box of an ordinary JPEG, which is quicker. None if the whole must be decoded."""
        mode = self._jpeg_mode(header)
        usual = ("Gray",) if mode == "L" else ("Gray", "YCbCr")
        if not self._box_decoder or header.colors not in usual or header.turn != 1:
            return None
        _, left, height, width = box
        shape = height + 1, (width + 95) // 32 * 32, CHANNELS[mode]  # with room for margins
        # libjpeg-turbo writes lines that are aligned to 16 bytes past the cache, and we read them next.
        lines = np.ndarray(shape, np.uint8, self._buffer(math.prod(shape) + 4), offset=4)
        space = "GRAY" if mode == "L" else mode
        digest = xxhash.xxh3_64_intdigest(data) | 1  # never 0, which is an empty slot
        slot = (digest >> 1) % len(_VALID)
        first = self._box_decoder.decode(data, space, box, lines, lines.strides[0], _VALID[slot] == digest)
        if first is None:
            return None
        _VALID[slot] = digest
        return lines[:height, left - first : left - first + width]

    def _jpeg_mode(self, header: ImageHeader) -> str:
        if self._mode != "stored":
            return self._mode
        return "L" if header.colors == "Gray" else "RGB"

    def _with_turbo(self, data: memoryview, header: ImageHeader) -> np.ndarray | None:
        space = mode = self._jpeg_mode(header)
        if header.colors in ("CMYK", "YCCK"):
            space = "CMYK"
        elif space == "L":  # A JPEG's own luma differs from Pillow's gray where colours clip.
            space = "GRAY" if header.colors == "Gray" else "RGB"
        try:
            buffer = self._buffer(header.height * header.width * 4)
            pixels = self._jpeg.decode_jpeg(data, space, buffer=buffer)
        except ValueError as error:
            if benign_errors.is_harmless(str(error), data):
                return None
            raise BadCell(f"holds a damaged JPEG: {error}") from None
        if space in (mode, "GRAY"):
            return pixels
        raw = "CMYK;I" if space == "CMYK" else space  # Adobe stores inks inverted
        return self._convert(self._pillow.frombytes(space, pixels.shape[1::-1], pixels, "raw", raw))

    def _open(self, data: memoryview) -> Any:
        self._pillow.init()
        formats = [name for name in _FORMATS if name in self._pillow.OPEN]
        try:
            return self._pillow.open(io.BytesIO(data), formats=formats)
        except Exception as error:  # Pillow's parsers raise all kinds
            cause = (
                self._cause(data, formats)
                if isinstance(error, self._pillow.UnidentifiedImageError)
                else error
            )
        if data[:4] == _PNG_MAGIC and len(plain := benign_errors.without_metadata(data)) < len(data):
            return self._open(memoryview(plain))
        said = f" The decoder says: {str(cause).rstrip('.')}." if cause else ""
        advice = ' If it has many channels, use mode="stored".' if data[:4] in stored.TIFF_MAGIC else ""
        raise BadCell(
            f"is not a readable image: it has {len(data)} bytes, and begins "
            f"{bytes(data[:8])!r}.{said}{advice}"
        )

    def _cause(self, data: memoryview, formats: list[str]) -> Exception | None:
        """Why the format that recognised the first bytes failed, which Pillow's `open` does not say."""
        for factory, accept in map(self._pillow.OPEN.get, formats):
            try:
                if accept(bytes(data[:16])):
                    factory(io.BytesIO(data), "")
            except Exception as error:
                return error
        return None

    def _is_stored_tiff(self, data: memoryview) -> bool:
        return self._mode == "stored" and data[:4] in stored.TIFF_MAGIC

    def _with_tifffile(self, data: memoryview) -> np.ndarray:
        with _as_bad_cell("holds a TIFF that is damaged, or needs the imagecodecs package on the server"):
            return stored.Tiff(data).pixels(lambda: self._open(data))

    def _with_pillow(self, data: memoryview) -> np.ndarray:
        try:
            return self._load(data)
        except BadCell as problem:  # Text may also follow the pixels.
            if data[:4] != _PNG_MAGIC or "MAX_TEXT" not in str(problem):
                raise
        return self._load(memoryview(benign_errors.without_metadata(data)))

    def _load(self, data: memoryview) -> np.ndarray:
        image = self._open(data)
        if image.mode in ("I", "F") and self._mode != "stored":
            raise BadCell(
                'holds an image of 32-bit samples, which have no one reading as uint8. Use mode="stored".'
            )
        with _as_bad_cell(f"holds a damaged {image.format}"):
            if image.format == "PNG":
                self._open(data).verify()  # Decoding alone skips the checksums.
            if self._mode == "stored":
                return stored.from_pillow(image, data)
            turn = stored.turn_on_loading(image)
            if self._lossy or not (loss := stored.loss(image, data, self._mode)):
                return orientation.turned(self._convert(image), turn)
        raise BadCell(
            f'holds {loss} under mode={self._mode!r}. Use mode="stored" to keep its values, or name a mask '
            f"in its image's masks=. It can be converted all the same. {how_to_accept('lossy_images')}"
        )

    def _convert(self, image: Any) -> np.ndarray:
        if self._mode == "stored":
            return np.atleast_3d(np.asarray(image))
        image.load()
        if image.mode.startswith("I;16"):  # Pillow would clip at 255. Its 16-bit colour keeps the high byte.
            image = self._pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif "transparency" in image.info:
            image = image.convert("RGBA")
        mode = "RGB" if self._mode == "BGR" else self._mode
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        pixels = pixels.reshape(image.height, image.width, CHANNELS[mode])
        return np.ascontiguousarray(pixels[:, :, ::-1]) if self._mode == "BGR" else pixels
