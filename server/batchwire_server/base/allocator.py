"""Keeps the allocators from holding on to memory that the budget counts as free, and fresh memory cheap."""

import contextlib
import ctypes
import gc
import mmap
import sys
import weakref

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MADV_DONTNEED, _MADV_REMOVE, _MADV_HUGEPAGE, _MADV_NOHUGEPAGE, _MADV_POPULATE_WRITE = 4, 9, 14, 15, 23
_ADVISED_BYTES = 256 << 10
_LARGE_BYTES = 3 << 20
"""Smaller buffers reuse the heap's pages. From this size each is mapped, so that it can go back when
freed."""
_LEAST_HEAP_SLACK = 32 << 20

_libc = ctypes.CDLL(None)


class _Recycler:
    """Keeps the last few large buffers that were freed, since fresh pages cost as much as filling them.

    In a pass over more data than fits, each block then takes the pages of the one evicted before it. The
    collector may call `_keep` on any thread at any moment, so a lock could deadlock. Instead a
    buffer belongs to whichever thread pops it from the dict.
    """

    def __init__(self) -> None:
        self.limit_bytes = 0
        self._kept: dict[int, np.ndarray] = {}  # by id, the oldest first

    def lend(self, nbytes: int) -> np.ndarray:
        grain = 1 << (nbytes.bit_length() - 5)  # so that sizes within a few percent are the same
        size = -(-nbytes // grain) * grain
        if (buffer := self._take(size)) is None:
            buffer = _advised(np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8), _MADV_HUGEPAGE)
            _advised(buffer[:nbytes], _MADV_POPULATE_WRITE)
        # Every view derives from this array, so the buffer comes back only when the last of them has gone.
        lent = np.frombuffer(buffer.data, np.uint8, nbytes)
        weakref.finalize(lent, self._keep, buffer)
        return lent

    def shrink(self) -> None:
        total = 0
        for key, kept in reversed(self._kept.copy().items()):
            if (total := total + len(kept)) > self.limit_bytes:
                self._kept.pop(key, None)

    def _take(self, size: int) -> np.ndarray | None:
        for key, kept in self._kept.copy().items():
            if len(kept) == size and self._kept.pop(key, None) is kept:  # another thread may have been first
                return kept
        return None

    def _keep(self, buffer: np.ndarray) -> None:
        if len(buffer) <= self.limit_bytes:
            self._kept[id(buffer)] = buffer
            self.shrink()


_recycler = _Recycler()


def tune() -> None:
    """Call it before any thread starts."""
    gc.set_threshold(20_000, 100)  # or listing many files would spend a third of its time collecting
    with contextlib.suppress(AttributeError):  # there is no glibc
        _libc.mallopt(_M_ARENA_MAX, 1)  # or each thread would keep the most that it ever used
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, _LEAST_HEAP_SLACK)


def keep_for_reuse(nbytes: int) -> None:
    """How much freed memory may wait to be used again, half as large buffers and half in the heap."""
    _recycler.limit_bytes = nbytes // 2
    _recycler.shrink()
    with contextlib.suppress(AttributeError):
        _libc.mallopt(_M_TRIM_THRESHOLD, max(nbytes // 2, _LEAST_HEAP_SLACK))
        # pyarrow's buffers for one row group can then be those of the one before.
        _libc.mallopt(_M_MMAP_THRESHOLD, max(nbytes // 4, _LARGE_BYTES))


def trim() -> None:
    """Give freed pages back, since memory that is about to be mapped cannot reuse them."""
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(0)


def to_fill(nbytes: int) -> np.ndarray:
    """Unset bytes that are all about to be written. Their pages come in one call, not in a fault each."""
    if nbytes >= _LARGE_BYTES:
        return _recycler.lend(int(nbytes))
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
        address = array.ctypes.data
        skip = -address % mmap.PAGESIZE
        whole = (array.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE  # the last page may hold others' bytes
        start, length = ctypes.c_void_p(address + skip), ctypes.c_size_t(whole)
        _libc.madvise(start, length, advice)  # an older kernel may refuse, which does no harm
    return array
