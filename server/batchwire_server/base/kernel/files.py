"""Reads ranges of local files with `pread`. The files are never kept open."""

import itertools
import os
from collections.abc import Sequence

import numpy as np

from batchwire_server.base.kernel.compiled import native

_CHANGED = -1


class ReadFailed(Exception):
    """`errno` is None if the file ended early, or is no longer the pinned version."""

    def __init__(self, file: int, errno: int | None) -> None:
        super().__init__("the file has changed" if errno is None else os.strerror(errno))
        self.file, self.errno = file, errno


def fold_inode(found: os.stat_result) -> int:
    """A file's device and inode as one int64. native.c folds them the same way."""
    return (found.st_ino ^ found.st_dev << 32) & (1 << 63) - 1


def read_ranges(
    files: Sequence[bytes | int],
    stamps: Sequence[tuple[int, ...]],
    ranges: np.ndarray,
    out: np.ndarray,
    heads: np.ndarray | None = None,
) -> None:
    """Fill parts of the 1-D uint8 array `out` from files, or raise `ReadFailed`.

    `files` are paths, or descriptors of our own files. After reading, each path's size, mtime_ns and folded
    inode are compared with its entry in `stamps`. Descriptors need no stamps. Each row of `ranges` is
    (file, offset, length, offset in out).
    `heads` is (files, bytes) of uint8, and gets the first bytes of each file while that is open.
    """
    if heads is None:
        heads = np.empty((len(files), 0), np.uint8)
    elif len(heads) != len(files) or not np.bincount(ranges[:, 0], minlength=len(files)).all():
        raise IndexError("Each file needs a range, or its head would not be read.")
    if len(ranges) > 1:
        ranges = ranges[np.lexsort((ranges[:, 1], ranges[:, 0]))]
    read = native.read_ranges if native else _read_ranges
    if failure := read(
        tuple(files), np.array(stamps, np.int64), np.ascontiguousarray(ranges, np.int64), out, heads
    ):
        file, error = failure
        raise ReadFailed(file, None if error == _CHANGED else error)


def unchanged(paths: Sequence[bytes], stamps: Sequence[tuple[int, ...]]) -> bool:
    """Whether `read_ranges` would find these files as they were pinned. It skips that one's sorting."""
    read = native.read_ranges if native else _read_ranges
    ranges, nothing = np.zeros((len(paths), 4), np.int64), np.empty((len(paths), 0), np.uint8)
    ranges[:, 0] = range(len(paths))
    return not read(tuple(paths), np.array(stamps, np.int64), ranges, nothing.reshape(-1), nothing)


def _read_ranges(
    files: Sequence[bytes | int], stamps: np.ndarray, ranges: np.ndarray, out: np.ndarray, heads: np.ndarray
) -> tuple[int, int] | None:
    view = out.data
    for number, run in itertools.groupby(ranges.tolist(), lambda entry: entry[0]):
        file = files[number]
        try:
            fd = os.dup(file) if isinstance(file, int) else os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            return number, error.errno or _CHANGED
        try:
            parts = [(0, heads[number].data)]
            for _, offset, length, target in run:
                if not 0 <= target <= target + length <= len(view):
                    raise IndexError("A range lies outside its buffer.")
                parts.append((offset, view[target : target + length]))
            for offset, part in parts:
                while part:
                    if not (got := os.preadv(fd, [part], offset)):
                        return number, _CHANGED
                    offset, part = offset + got, part[got:]
            now = os.fstat(fd)
            stamp = [now.st_size, now.st_mtime_ns, fold_inode(now)]
            if isinstance(file, bytes) and stamp != stamps[number].tolist():
                return number, _CHANGED
        except OSError as error:
            return number, error.errno or _CHANGED
        finally:
            os.close(fd)
    return None
