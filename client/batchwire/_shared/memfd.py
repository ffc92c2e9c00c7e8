"""Files that lie in memory and have no name, for two processes to map."""

import ctypes
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2  # Linux's values


def new_memfd(label: str) -> int:
    """Returns a new memfd's descriptor. Raises `AttributeError` on a system with none, such as macOS.

    conda's Pythons are built for an old glibc and lack `os.memfd_create`, so there the C library is called.
    """
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label, flags)
    if (fd := int(ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), flags))) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return fd
