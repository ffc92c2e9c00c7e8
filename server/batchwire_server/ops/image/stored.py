"""Pixels as a file stores them, and what converting them to 8-bit colours would lose.

Pillow has no modes for 16-bit colour or for a TIFF's further channels. OpenCV reads the first, and tifffile
the second.
"""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchwire._shared.errors import require

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE_TYPE, _BITS, _ORIENTATION, _SAMPLES = 254, 258, 274, 277  # TIFF's tags
_THUMBNAIL_OR_MASK = 0b101
_PNG_CHANNELS = {2: [2, 1, 0], 4: [0, 3], 6: [2, 1, 0, 3]}  # by colour type, among OpenCV's BGRA
_SPREAD_GRAYS = {"L;2": 85, "L;4": 17}  # Pillow multiplies values of fewer bits by these


def orientation(image: Any) -> int:
    """EXIF's number, from 1 to 8. One that cannot be read is 1, which is upright."""
    try:
        found = image.getexif().get(_ORIENTATION)
    except Exception:  # Pillow's parsers raise all kinds
        return 1
    return found if type(found) is int and 1 <= found <= 8 else 1


def turned(pixels: np.ndarray, turn: int) -> np.ndarray:
    """Upright, given their `orientation`."""
    if turn == 1:
        return pixels
    pixels = pixels.swapaxes(0, 1) if turn > 4 else pixels
    down, across = -1 if turn in (3, 4, 7, 8) else 1, -1 if turn in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::down, ::across])


def load_unturned(image: Any, read: Callable[[Any], np.ndarray]) -> np.ndarray:
    """Pillow turns a TIFF upright as it loads it, and no other format, so that is undone."""
    turn = orientation(image) if image.format == "TIFF" else 1
    image.load()
    return turned(read(image), {6: 8, 8: 6}.get(turn, turn))


def losses(image: Any, data: memoryview) -> Iterator[str]:
    """Of an image that Pillow has opened but not loaded. Each is worded to follow "holds"."""
    if image.mode in ("P", "PA"):
        yield "palette images, whose ids become colours"
    if _is_deep(image, data):
        yield "images of 16 bits a sample, of which only the high 8 are kept"
    if image.format == "TIFF" and (
        image.tag_v2.get(_SAMPLES, 1) > len(image.getbands()) or _has_pages(image)
    ):
        yield "TIFFs with further channels or pages, which are left out"


def from_pillow(image: Any, data: memoryview) -> np.ndarray:
    """HWC, of any format but TIFF."""
    if _is_deep(image, data) and not image.mode.startswith("I;16"):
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
        turn = first.tags.valueof(_ORIENTATION, 1)
        self.orientation = int(turn) if turn in range(1, 9) else 1
        self._pages = {
            number: page
            for number, page in enumerate(page.aspage() for page in pages)
            if not number
            or (not page.subfiletype & _THUMBNAIL_OR_MASK and page.shaped[2:4] == first.shaped[2:4])
        }
        self.channels = sum(page.samplesperpixel * page.imagedepth for page in self._pages.values())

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
            pixels = load_unturned(image, _native)
        except Exception:
            raise problem from None
        inverted, partial = not page.photometric, pixels.shape[2] != page.samplesperpixel
        if inverted or partial or page.bitspersample not in (1, 8 * page.dtype.itemsize):
            raise problem
        if pixels.itemsize < page.dtype.itemsize:
            raise problem
        return pixels.astype(page.dtype)


def _native(image: Any) -> np.ndarray:
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.dtype == bool:  # whose bytes Pillow sets to 255
        return np.minimum(pixels.view(np.uint8), 1)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _is_deep(image: Any, data: memoryview) -> bool:
    match image.format:
        case "PNG":
            return data[24] == 16
        case "TIFF":
            return max(image.tag_v2.get(_BITS, (1,))) > 8
        case "PPM" if image.mode == "RGB":
            return image.tile[0][0] != "raw" and image.tile[0][3][-1] > 255
    return image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")


def _has_pages(image: Any) -> bool:
    """Whether a TIFF's second page is like its first, and so no thumbnail."""
    if not image.is_animated:
        return False
    size = image.size
    try:
        image.seek(1)
        return image.size == size and not image.tag_v2.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK
    except Exception:
        return True
    finally:
        image.seek(0)
