"""Which part of each image to keep, by torchvision's rules."""

import functools
import math
from decimal import Context, Decimal
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchwire import ops
from batchwire_server.ops import draws

Box: TypeAlias = tuple[int, int, int, int]
"""Top, left, height and width."""

_TRIES = 10
_HALF_LOG_RATIO = 0.14384103622589045  # ln(4/3) / 2, for the default ratio
_FLIP, _TOP, _LEFT, _AREAS, _RATIOS = 0, 1, 2, 3, 3 + _TRIES  # the numbers of a row's draws


class ImagePlacement(NamedTuple):
    """What is done to one image, in order. Sizes are (height, width)."""

    turn: int
    """The EXIF orientation by which it is first turned upright."""
    stored: tuple[int, int]
    """Its size after that."""
    scaled: list[int]
    box: list[int]
    """Top, left, height and width, once it is scaled. A centre crop may overrun it."""
    size: tuple[int, int]
    """What the box is resized to."""
    flip: bool


def draws_box(op: ops.Image) -> bool:
    return op.crop in ("random", "random_resized")


def inside(box: list[int], size: list[int]) -> Box:
    """The part of a box that lies within an image. A crop overruns on both sides, or on neither."""
    return max(box[0], 0), max(box[1], 0), min(box[2], size[0]), min(box[3], size[1])


def on_black(pixels: np.ndarray, box: list[int]) -> np.ndarray:
    """The pixels `inside` a box, at its full size. As in torchvision, a centre crop's margins are black."""
    top, left, height, width = box
    if pixels.shape[:2] == (height, width):
        return pixels
    above, before = max(-top, 0), max(-left, 0)
    below, after = height - pixels.shape[0] - above, width - pixels.shape[1] - before
    return np.pad(pixels, [(above, below), (before, after), (0, 0)])


def flips(keys: np.ndarray) -> np.ndarray:
    return draws.uniform(keys, _FLIP) < 0.5


def shorter_side_to(side: int, sizes: np.ndarray) -> np.ndarray:
    """Rows of (height, width), scaled."""
    return sizes * side // sizes.min(axis=1, keepdims=True)


def boxes(op: ops.Image, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Rows of (top, left, height, width). "center" and "random" overrun an image smaller than `size`."""
    crop, size = op.crop, op.size
    if crop is None:
        return np.hstack([np.zeros_like(sizes), sizes])
    if crop == "random_resized":
        kept, drawn = _random_sizes(sizes, keys, op.scale, op.ratio)
    else:
        kept, drawn = np.broadcast_to(np.array(size), sizes.shape), np.full((len(sizes), 1), crop == "random")
    room = sizes - kept
    middle = room // 2
    if crop == "center":
        middle = np.where(room < 0, -(-room // 2), np.rint(room / 2).astype(np.int64))
    starts = draws.up_to(keys[:, np.newaxis], np.array([_TOP, _LEFT]), room)
    return np.hstack([np.where(drawn, starts, middle), kept])


def _random_sizes(
    sizes: np.ndarray, keys: np.ndarray, scale: Any, ratio: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The first of ten tries that fits, else the largest box of an allowed ratio; and whether a try fit."""
    height, width = sizes[:, :1], sizes[:, 1:]
    keys, tries = keys[:, np.newaxis], np.arange(_TRIES)
    side = np.sqrt(height * width * (scale[0] + (scale[1] - scale[0]) * draws.uniform(keys, _AREAS + tries)))
    middle, reach = _log_stretches(*ratio)
    stretch = _exp(middle + (2 * draws.uniform(keys, _RATIOS + tries) - 1) * reach, abs(middle) + reach)
    tried = np.rint(np.stack([side / stretch, side * stretch], axis=2)).astype(np.int64)
    fits = ((tried > 0) & (tried <= sizes[:, np.newaxis])).all(axis=2)
    largest = np.clip(np.rint(np.hstack([width / ratio[0], height * ratio[1]])).astype(np.int64), 1, sizes)
    drawn = fits.any(axis=1, keepdims=True)
    return np.where(drawn, tried[np.arange(len(sizes)), fits.argmax(axis=1)], largest), drawn


@functools.lru_cache(64)
def _log_stretches(least: float, most: float) -> tuple[float, float]:
    """The middle of the logarithms of the ratios' square roots, and how far they reach either side of it."""
    if (least, most) == ops.Image.ratio:
        return 0.0, _HALF_LOG_RATIO
    low, high = (float(Decimal(ratio).ln(Context())) for ratio in (least, most))  # the same on any machine
    return (low + high) / 4, (high - low) / 4


def _exp(x: np.ndarray, most: float) -> np.ndarray:
    """For `x` up to this size. The last bit of `np.exp` depends on the processor; replicas must agree."""
    if most > 0.15:  # the series is for small numbers
        root = _exp(x / 2, most / 2)
        return root * root
    total = np.zeros_like(x)
    for power in range(7, -1, -1):
        total = total * x + 1 / math.factorial(power)
    return total
