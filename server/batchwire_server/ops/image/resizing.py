"""Pixels at another size, as Pillow or, without antialiasing, OpenCV makes them."""

from typing import Any

import numpy as np

from batchwire import ops
from batchwire._shared.errors import require
from batchwire_server.base.kernel import compiled


def nearest(stored: int, wanted: int) -> np.ndarray:
    """For each pixel of a resized axis, the one under its centre. Adding up steps rounds as Pillow does."""
    steps = np.full(wanted, stored / wanted)
    steps[0] /= 2
    return np.minimum(steps.cumsum().astype(np.int64), stored - 1)


class Resizer:
    """One op's way of resizing. Threads may call it at once."""

    def __init__(self, op: ops.Image) -> None:
        self._op = op
        self._pillow: Any = require("PIL.Image", extra="image", purpose="Image")
        self._cv2: Any = require("cv2", extra="image", purpose="Image")
        self._cv2.setNumThreads(0)  # The server's own threads already fill the cores.
        self._bicubic = op.interpolation == "bicubic"
        self._kernel = compiled.load("ops.image._resample")
        self._pillow_picks_axis = int(self._pillow.__version__.partition(".")[0]) >= 13

    def write(self, pixels: np.ndarray, target: np.ndarray, *, flip: bool, planar: bool) -> None:
        """Fills `target` with 8-bit pixels in HWC layout, at its size. If it is `planar`, its own is CHW."""
        height, width = target.shape[1:] if planar else target.shape[:2]
        if pixels.shape[:2] != (height, width):
            pixels = self.resize(pixels, height, width, None if planar or flip else target)
        if flip:
            pixels = self._cv2.flip(pixels, 1, None if planar else target).reshape(pixels.shape)
        if planar:
            self._cv2.split(pixels, list(target))
        elif not np.may_share_memory(pixels, target):
            target[...] = pixels

    def resize(
        self, pixels: np.ndarray, height: int, width: int, out: np.ndarray | None = None, *, ids: bool = False
    ) -> np.ndarray:
        """Resizes pixels in HWC layout. The result may be `out`. A palette's `ids` are never blended."""
        if ids or self._op.interpolation == "nearest":
            return pixels.take(nearest(pixels.shape[0], height), 0).take(nearest(pixels.shape[1], width), 1)
        if self._op.mode != "stored":
            return self._filtered(pixels, height, width, out)
        # What the channels mean is not known, so none is taken for alpha.
        planes = np.split(
            pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), pixels.shape[2], 2
        )
        resized = np.dstack([self._filtered(np.ascontiguousarray(plane), height, width) for plane in planes])
        if pixels.dtype.kind in "iu" and pixels.dtype != np.uint8:
            resized = np.rint(resized.astype(float)).clip(
                np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max
            )
        return resized.astype(pixels.dtype, copy=False)

    def _filtered(
        self, pixels: np.ndarray, height: int, width: int, out: np.ndarray | None = None
    ) -> np.ndarray:
        channels, shrinks = pixels.shape[2], height < pixels.shape[0] or width < pixels.shape[1]
        # On the way up the two libraries' bilinear filters agree, except that Pillow weighs colours by alpha.
        if self._op.antialias and (shrinks or channels == 4 or self._bicubic):
            if (resized := self._with_kernel(pixels, height, width, out)) is not None:
                return resized
            image = self._pillow.fromarray(np.ascontiguousarray(pixels[:, :, 0] if channels == 1 else pixels))
            how = self._pillow.Resampling.BICUBIC if self._bicubic else self._pillow.Resampling.BILINEAR
            resized = np.asarray(image.resize((width, height), how))
        else:
            how = self._cv2.INTER_CUBIC if self._bicubic else self._cv2.INTER_LINEAR
            resized = self._cv2.resize(pixels, (width, height), out, interpolation=how)
        return resized.reshape(height, width, channels)

    def _with_kernel(
        self, pixels: np.ndarray, height: int, width: int, out: np.ndarray | None
    ) -> np.ndarray | None:
        """Pillow's very values, several times as quickly. None where the kernel cannot give them."""
        # Values are rounded after each axis, so the axes must be taken in Pillow's order. Its releases differ
        # over very tall images, which are left to it.
        if not self._kernel or pixels.shape[0] > 100 * pixels.shape[1]:
            return None
        lost_height, lost_width = pixels.shape[0] - height, pixels.shape[1] - width
        down_first = self._pillow_picks_axis and lost_height > max(0, 2 * lost_width)
        out = np.empty((height, width, pixels.shape[2]), pixels.dtype) if out is None else out
        return out if self._kernel.resize(pixels, out, self._bicubic, down_first) else None
