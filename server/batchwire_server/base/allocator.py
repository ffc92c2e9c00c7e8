"""Keeps the allocators from holding on to memory that the budget counts as free, and fresh memory cheap."""

import contextlib
import ctypes
import gc
import mmap
import sys

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MADV_DONTNEED, _MADV_REMOVE, _MADV_NOHUGEPAGE, _MADV_POPULATE_WRITE = 4, 9, 15, 23
_ADVISED_BYTES = 256 << 10

_libc = ctypes.CDLL(None)


def tune() -> None:
    """Call it before any thread starts."""
    gc.set_threshold(20_000, 100)  # or listing many files would spend a third of its time collecting
    with contextlib.suppress(AttributeError):  # there is no glibc
        _libc.mallopt(_M_ARENA_MAX, 1)  # or each thread would keep the most that it ever used
        _libc.mallopt(_M_MMAP_THRESHOLD, 3 << 20)  # pieces and small blocks reuse pages; large ones go back
        _libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def trim() -> None:
    """Give freed pages back, since memory that is about to be mapped cannot reuse them."""
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(0)


def to_fill(nbytes: int) -> np.ndarray:
    """Unset bytes that are all about to be written. Their pages come in one call, not in a fault each."""
    return _advised(np.empty(nbytes, np.uint8), _MADV_POPULATE_WRITE)


def about_to_fill(array: np.ndarray) -> None:
    """As `to_fill`, for a buffer that may have been used before. Buffers grow at the end, so that tells."""
    if array.nbytes >= _ADVISED_BYTES and sys.platform == "linux":
        last = (array.ctypes.data + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE - mmap.PAGESIZE
        resident = ctypes.c_ubyte()
        _libc.mincore(ctypes.c_void_p(last), ctypes.c_size_t(1), ctypes.byref(resident))
        if not resident.value & 1:
            _advised(array, _MADV_POPULATE_WRITE)


def sparse(nbytes: int) -> np.ndarray:
    """Zeros of which only a little may be written. numpy's huge pages would make that cost 2 MiB."""
    return _advised(np.zeros(nbytes, np.uint8), _MADV_NOHUGEPAGE)


def discard(array: np.ndarray, *, shared: bool) -> None:
    """Give back the pages of bytes that nobody will read. Shared ones leave every process that maps them."""
    _advised(array, _MADV_REMOVE if shared else _MADV_DONTNEED)


def _advised(array: np.ndarray, advice: int) -> np.ndarray:
    if array.nbytes >= _ADVISED_BYTES and sys.platform == "linux":
        skip = -array.ctypes.data % mmap.PAGESIZE
        whole = (array.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE  # the last page may hold others' bytes
        start, length = ctypes.c_void_p(array.ctypes.data + skip), ctypes.c_size_t(whole)
        _libc.madvise(start, length, advice)  # an older kernel may refuse, which does no harm
    return array
