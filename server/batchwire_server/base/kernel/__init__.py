"""The loops that move every byte, or sort every row: compiled where the install had a compiler, else numpy.

Each writes all of its output or raises, so no caller can hand out a buffer that was never filled.
"""

from batchwire_server.base.kernel.compiled import native
from batchwire_server.base.kernel.files import ReadFailed, fold_inode, read_ranges
from batchwire_server.base.kernel.interleaved import InterleavedRows, as_bytes, copy_ranges, interleave
from batchwire_server.base.kernel.sorting import last_at_or_before, sort_hashes

__all__ = [
    "InterleavedRows",
    "ReadFailed",
    "as_bytes",
    "copy_ranges",
    "fold_inode",
    "interleave",
    "last_at_or_before",
    "native",
    "read_ranges",
    "sort_hashes",
]
