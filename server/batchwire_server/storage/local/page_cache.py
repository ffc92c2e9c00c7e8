"""Asking what the page cache holds, and filling it. Both are hints: they check nothing, and never fail.

Each row of `extents` is (file, offset, length).
"""

import contextlib
import itertools
import os
import random
from collections.abc import Generator, Sequence

import numpy as np

from batchwire_server.base.kernel import fold_inode
from batchwire_server.base.limits import KIB
from batchwire_server.storage.files import File

PROBES = 24
_ADVISED_BYTES = 512 * KIB  # Linux cuts longer advice down to the disk's largest request

_random = random.Random()


def is_cold(files: Sequence[File], extents: np.ndarray) -> bool:
    """Whether a sample of these bytes finds any that would have to come from the disk.

    `mincore` would not do, since it tells nothing of files that the server may not write. A probe sets its
    own page loading, so each looks in a new place.

    A Python that cannot ask takes the bytes to be cached, so its first epoch from a cold disk is slower.
    """
    if not hasattr(os, "RWF_NOWAIT"):  # as in conda's Pythons, which are built for an old glibc
        return False
    sample = extents[sorted(_random.sample(range(len(extents)), min(PROBES, len(extents))))]
    byte = bytearray(1)
    with contextlib.closing(_opened(files, sample)) as opened:
        for fd, offset, length in opened:
            try:
                os.preadv(fd, [byte], offset + int(_random.random() * length), os.RWF_NOWAIT)
            except BlockingIOError:
                return True
            except OSError:  # such as tmpfs, which cannot say and is never cold
                continue
    return False


def load(files: Sequence[File], extents: np.ndarray) -> None:
    """Ask the disk for these bytes. It waits only when the disk's queue is full."""
    with contextlib.closing(_opened(files, extents)) as opened, contextlib.suppress(OSError):
        for fd, offset, length in opened:
            for at in range(0, length, _ADVISED_BYTES):
                os.posix_fadvise(fd, offset + at, min(_ADVISED_BYTES, length - at), os.POSIX_FADV_WILLNEED)


def _opened(files: Sequence[File], extents: np.ndarray) -> Generator[tuple[int, int, int], None, None]:
    """Each extent, with a descriptor in place of its file. Files that have been replaced are left out."""
    for number, run in itertools.groupby(extents.tolist(), lambda extent: extent[0]):
        try:
            fd = os.open(files[number].uri, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            continue
        try:
            if fold_inode(os.fstat(fd)) == files[number].inode:
                yield from ((fd, offset, length) for _, offset, length in run)
        finally:
            os.close(fd)
