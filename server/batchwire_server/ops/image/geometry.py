"""Which part of each image to keep, by torchvision's rules."""

import math

import numpy as np

from batchwire_server.ops import draws

_TRIES = 10
_LEAST_AREA = 0.08
_HALF_LOG_RATIO = 0.14384103622589045  # ln(4/3) / 2
_FLIP, _TOP, _LEFT, _AREAS, _RATIOS = 0, 1, 2, 3, 3 + _TRIES  # the numbers of a row's draws


def flips(keys: np.ndarray) -> np.ndarray:
    return draws.uniform(keys, _FLIP) < 0.5


def shorter_side_to(side: int, sizes: np.ndarray) -> np.ndarray:
    """Rows of (height, width), scaled."""
    return sizes * side // sizes.min(axis=1, keepdims=True)


def boxes(crop: str | None, size: tuple[int, int] | None, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Rows of (top, left, height, width). "center" and "random" overrun an image smaller than `size`."""
    if crop is None:
        return np.hstack([np.zeros_like(sizes), sizes])
    if crop == "random_resized":
        kept, drawn = _random_sizes(sizes, keys)
    else:
        kept, drawn = np.broadcast_to(np.array(size), sizes.shape), np.full((len(sizes), 1), crop == "random")
    room = sizes - kept
    middle = room // 2
    if crop == "center":
        middle = np.where(room < 0, -(-room // 2), np.rint(room / 2).astype(np.int64))
    starts = draws.up_to(keys[:, np.newaxis], np.array([_TOP, _LEFT]), room)
    return np.hstack([np.where(drawn, starts, middle), kept])


def _random_sizes(sizes: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of ten tries that fits, else the largest box of an allowed ratio; and whether a try fit."""
    height, width = sizes[:, :1], sizes[:, 1:]
    keys, tries = keys[:, np.newaxis], np.arange(_TRIES)
    side = np.sqrt(height * width * (_LEAST_AREA + (1 - _LEAST_AREA) * draws.uniform(keys, _AREAS + tries)))
    stretch = _exp((2 * draws.uniform(keys, _RATIOS + tries) - 1) * _HALF_LOG_RATIO)
    tried = np.rint(np.stack([side / stretch, side * stretch], axis=2)).astype(np.int64)
    fits = ((tried > 0) & (tried <= sizes[:, np.newaxis])).all(axis=2)
    largest = np.minimum(sizes, np.rint(sizes[:, ::-1] * 4 / 3).astype(np.int64))
    drawn = fits.any(axis=1, keepdims=True)
    return np.where(drawn, tried[np.arange(len(sizes)), fits.argmax(axis=1)], largest), drawn


def _exp(x: np.ndarray) -> np.ndarray:
    """For small `x`. The last bit of `np.exp` depends on the processor, and replicas must agree."""
    total = np.zeros_like(x)
    for power in range(7, -1, -1):
        total = total * x + 1 / math.factorial(power)
    return total
