"""Pixels as a file stores them, and what converting them to 8-bit colours would lose.

Pillow has no modes for 16-bit colour or for a TIFF's further channels. OpenCV reads the first, and tifffile
the second.
"""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from batchwire._shared.errors import require
from batchwire_server.ops.image import orientation

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE_TYPE, _BITS, _SAMPLES, _EXTRA_SAMPLES = 254, 258, 277, 338  # TIFF's tags
_TWELVE_BITS = 1 << 12
_THUMBNAIL_OR_MASK = 0b101
_PNG_CHANNELS = {2: [2, 1, 0], 4: [0, 3], 6: [2, 1, 0, 3]}  # by colour type, among OpenCV's BGRA
_SPREAD_GRAYS = {"L;2": 85, "L;4": 17}  # Pillow multiplies values of fewer bits by these


def turn_on_loading(image: Any) -> int:
    """The turn that undoes Pillow's, which turns a TIFF upright on loading. Call it before `load`."""
    turn = orientation.of_image(image) if image.format == "TIFF" else 1
    return {6: 8, 8: 6}.get(turn, turn)


def loss(image: Any, data: memoryview, mode: str) -> str | None:
    """What `mode` would leave out of an image that Pillow has opened, worded to follow "holds"."""
    if image.format == "TIFF" and (_has_pages(image) or _has_further_samples(image, mode)):
        return "a TIFF with further channels or pages, which would be left out"
    if _is_16_bit(image, data) and _is_dark(image, data):
        return "a 16-bit image that uses 12 bits or fewer, whose high 8 would be black or nearly so"
    return None


def from_pillow(image: Any, data: memoryview) -> np.ndarray:
    """The stored pixels in HWC layout, for any format but TIFF."""
    if _is_16_bit(image, data) and not image.mode.startswith("I;16"):
        cv2: Any = require("cv2", extra="image", purpose="Image")
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise ValueError("OpenCV cannot decode it")
        pixels = np.atleast_3d(pixels)
        return pixels[:, :, _PNG_CHANNELS[data[25]]] if image.format == "PNG" else pixels[:, :, ::-1]
    spread = _SPREAD_GRAYS.get(str(image.tile[0][3]), 1) if image.tile else 1
    return _native(image) if spread == 1 else _native(image) // spread


class Tiff:
    """A TIFF whose channels are the samples of each page that is as large as its first."""

    def __init__(self, data: memoryview) -> None:
        tifffile: Any = require("tifffile", extra="image", purpose="Image, for the stored values of a TIFF,")
        pages = tifffile.TiffFile(io.BytesIO(data)).pages
        first = pages[0]
        self.height, self.width = first.imagelength, first.imagewidth
        self.palette = first.photometric == tifffile.PHOTOMETRIC.PALETTE
        self.orientation = orientation.valid(first.tags.valueof(orientation.TAG))
        self._pages = {
            number: page
            for number, page in enumerate(_each_once(pages))
            if not number
            or (not page.subfiletype & _THUMBNAIL_OR_MASK and page.shaped[2:4] == first.shaped[2:4])
        }
        self.channels = sum(page.samplesperpixel * page.imagedepth for page in self._pages.values())
        self.nbytes = sum(map(_decoded_bytes, self._pages.values()))

    def pixels(self, open_in_pillow: Callable[[], Any]) -> np.ndarray:
        planes = []
        for number, page in self._pages.items():
            try:
                stored = page.asarray(squeeze=False, maxworkers=1)
                planes.append(np.moveaxis(stored, (2, 3), (0, 1)).reshape(self.height, self.width, -1))
            except (ValueError, KeyError, ImportError) as error:  # By itself it lacks LZW and JPEG.
                planes.append(self._with_pillow(open_in_pillow, number, error))
        pixels = np.dstack(planes)
        return pixels.astype(np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("="), copy=False)

    def _with_pillow(self, open_in_pillow: Callable[[], Any], number: int, problem: Exception) -> np.ndarray:
        page = self._pages[number]
        try:
            image = open_in_pillow()
            image.seek(number)
            turn = turn_on_loading(image)
            image.load()
            pixels = orientation.turned(_native(image), turn)
        except Exception:
            raise problem from None
        inverted, partial = not page.photometric, pixels.shape[2] != page.samplesperpixel
        if inverted or partial or page.bitspersample not in (1, 8 * page.dtype.itemsize):
            raise problem
        if pixels.itemsize < page.dtype.itemsize:
            raise problem
        return pixels.astype(page.dtype)


def _each_once(pages: Iterable[Any]) -> Iterator[Any]:
    """Each page says where the next lies, and tifffile would follow a circle of them for ever."""
    seen = set()
    for page in pages:
        if page.offset in seen:
            raise ValueError("its pages lead in a circle")
        seen.add(page.offset)
        yield page.aspage()


def _decoded_bytes(page: Any) -> int:
    """A tile is decoded whole, even where it is larger than its image."""
    tile = math.prod(map(int, (page.tilelength, page.tilewidth, page.tiledepth, page.shaped[-1])))
    return max(math.prod(page.shaped), tile) * (page.dtype.itemsize if page.dtype else 1)


def _native(image: Any) -> np.ndarray:
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.dtype == bool:  # whose bytes Pillow sets to 255
        return np.minimum(pixels.view(np.uint8), 1)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _is_16_bit(image: Any, data: memoryview) -> bool:
    match image.format:
        case "PNG":
            return data[24] == 16
        case "TIFF":
            return max(image.tag_v2.get(_BITS, (1,))) > 8
        case "PPM" if image.mode == "RGB":
            return image.tile[0][0] != "raw" and image.tile[0][3][-1] > 255
        case "JPEG2000" if image.mode == "RGB":
            size_marker = bytes(data).find(b"\xff\x4f\xff\x51")
            return size_marker >= 0 and data[size_marker + 42] == 15  # the first channel's bits, less one
    return image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")


def _is_dark(image: Any, data: memoryview) -> bool:
    """Whether a 16-bit image uses 12 bits or fewer. One that is all black does not count."""
    image.load()
    pixels = np.atleast_3d(np.asarray(image))[:, :, :3]  # without alpha
    if pixels.dtype == np.uint8:  # Of colours, Pillow has only the high bytes, which it may have rounded up.
        if pixels.max() > _TWELVE_BITS >> 8:
            return False
        cv2: Any = require("cv2", extra="image", purpose="Image")
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    return pixels is None or 0 < pixels.max() < _TWELVE_BITS


def _has_further_samples(image: Any, mode: str) -> bool:
    """Pillow takes a fourth sample for alpha even where the file does not say so. It may be infrared."""
    if image.tag_v2.get(_SAMPLES, 1) > len(image.getbands()):
        return True
    guessed = image.mode == "RGBA" != mode and _EXTRA_SAMPLES not in image.tag_v2
    return guessed and image.getextrema()[3] != (255, 255)


def _has_pages(image: Any) -> bool:
    """Whether any later page of a TIFF is like its first, and so no thumbnail."""
    if not image.is_animated:
        return False
    size = image.size
    try:
        for number in range(1, image.n_frames):
            image.seek(number)
            if image.size == size and not image.tag_v2.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                return True
    except Exception:  # a page of a kind that Pillow lacks
        return True
    finally:
        image.seek(0)
    return False
