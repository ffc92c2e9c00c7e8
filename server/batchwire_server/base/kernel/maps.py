"""Mapped files. Only the compiled module touches their bytes, since a truncated file raises SIGBUS there."""

import enum
import weakref

import numpy as np

from batchwire_server.base.kernel.compiled import load

_mapped = load("base.kernel._mapped")

CAN_MAP = _mapped is not None
"""It takes Linux, and the compiled module."""


class CopyOutcome(enum.IntEnum):
    COPIED = 0
    UNMAPPED = 1
    """Some row lies in a file that has not been added."""
    CHANGED = 2
    """Some file is no longer the pinned version, or its disk failed."""


class MapTable:
    """Numbered files, some of them mapped. It keeps no descriptors.

    One thread at a time may `add`, while any number `copy`. Nothing is unmapped until the table is
    collected, so no copy can lose its map.
    """

    def __init__(self, files: int) -> None:
        assert _mapped
        self._module = _mapped
        self._table = np.zeros((files, 6), np.int64)  # a row is a `Map` of mapped.c
        self._paths: dict[int, bytes] = {}  # which the table points into
        weakref.finalize(self, _mapped.unmap_all, self._table).atexit = False

    def __contains__(self, number: int) -> bool:
        return number in self._paths

    def add(self, number: int, path: bytes, stamp: tuple[int, int, int]) -> bool:
        """Map a file. False unless it has this size, mtime_ns and folded inode, and lies on a local disk."""
        address, path_address, file_system = self._module.map_file(path, *stamp)
        if address:
            self._table[number, 1:] = *stamp, path_address, file_system
            self._table[number, 0] = address  # last, since other threads go by it
            self._paths[number] = path
        return bool(address)

    def copy(self, sections: np.ndarray, rows: np.ndarray, out: np.ndarray) -> CopyOutcome:
        """Fill the C-contiguous `out` with these rows, and then compare their files with their stamps.

        Each row of the int64 `sections` is (first row, row after the last, file, offset, stride), ascending.
        Unless the outcome is COPIED, nothing in `out` may be used.
        """
        rows = np.ascontiguousarray(rows, np.int64)
        return CopyOutcome(self._module.copy_rows(self._table, sections, rows, out))
