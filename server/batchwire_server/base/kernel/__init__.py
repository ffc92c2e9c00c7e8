"""The loops that move every byte: compiled where the install had a compiler, else numpy.

Each writes all of its output or raises, so no caller can hand out a buffer that was never filled.
"""

from batchwire_server.base.kernel.compiled import native
from batchwire_server.base.kernel.files import ReadFailed, fold_inode, read_ranges
from batchwire_server.base.kernel.interleaved import InterleavedRows, as_bytes, interleave

__all__ = ["InterleavedRows", "ReadFailed", "as_bytes", "fold_inode", "interleave", "native", "read_ranges"]
