"""Reading files on disk, and saying why it failed."""

import errno
import os
import sys
from collections.abc import Callable, Sequence
from stat import S_ISLNK, S_ISREG

import numpy as np

from batchwire import DataError, Denied, Error, NotFound, Unavailable
from batchwire_server.base import counters, kernel
from batchwire_server.base.kernel.files import unchanged
from batchwire_server.storage.access import Access, denied
from batchwire_server.storage.files import File, changed, check_ranges
from batchwire_server.storage.local import mounts

MISSING = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_REPLACED = (errno.EISDIR, errno.ESPIPE, errno.ENXIO, errno.ESTALE)  # by a folder, a pipe, a socket; on NFS
_ENCODING = sys.getfilesystemencoding()


def read_ranges(
    files: Sequence[File], ranges: np.ndarray, out: np.ndarray, heads: np.ndarray | None = None
) -> None:
    try:
        kernel.read_ranges(*_pins(files), ranges, out, heads)
    except kernel.ReadFailed as error:
        check_ranges(files, ranges)  # only now, as a read that succeeds was within its file
        failed = files[error.file]
        if error.errno is None and _with_current_inode(failed) != failed:
            read_ranges([_with_current_inode(file) for file in files], ranges, out, heads)
            return
        raise _read_failure(failed, error.errno) from None
    counters.add("local_bytes", int(ranges[:, 2].sum()) + (0 if heads is None else heads.nbytes))


def verify(files: Sequence[File]) -> None:
    if not unchanged(*_pins(files)):
        ranges = np.zeros((len(files), 4), np.int64)
        ranges[:, 0] = range(len(files))
        read_ranges(files, ranges, np.empty(0, np.uint8))  # which says how


def _pins(files: Sequence[File]) -> tuple[list[bytes], list[tuple[int, int, int]]]:
    paths = [file.uri.encode(_ENCODING, "surrogateescape") for file in files]
    return paths, [(file.size, file.made_up_ns or file.modified_ns, file.inode) for file in files]


def _with_current_inode(file: File) -> File:
    """The same file with its present inode, on mounts whose numbers do not last (FUSE, SMB, remounted NFS).

    A file that was swapped in cannot pass: it is behind a link, or has another ctime, which nobody can set.
    """
    try:
        now = pin(file.uri, os.lstat(file.uri))
    except OSError:
        return file
    if now.undated and file.undated:  # its times change when it is mounted again
        now, file = now._replace(ctime_ns=file.ctime_ns), file._replace(made_up_ns=now.made_up_ns)
    same = now._replace(inode=file.inode) == file and real_path(file.uri) == file.uri
    return now if same else file


def stat(path: str, access: Access, real_folder: Callable[[str], str] | None = None) -> File | None:
    """One path as it is now. Resolving is slow, so a caller with many can give a cached `real_folder`."""
    folder, name = os.path.split(path)
    real = os.path.join((real_folder or real_path)(folder), name)
    found = status(real, path) if access.allows(real) else None
    if found is None:
        if not access.allows(real := real_path(path)):
            raise denied(path)
        if (found := status(real, path)) is None and os.path.islink(path):
            raise dangling(path)
    return pin(real, found) if found and S_ISREG(found.st_mode) else None


def real_path(path: str) -> str:
    """The path without links or `..`, whether or not it exists."""
    # Past a loop of links, realpath follows no more of them, so one pass could leave a link in its answer.
    seen = set()
    while path not in seen:
        seen.add(path)
        path = os.path.realpath(path)
    return path


def status(real: str, path: str) -> os.stat_result | None:
    try:
        found = os.lstat(real)
        return None if S_ISLNK(found.st_mode) else found  # a loop of links, or one just swapped in
    except OSError as error:
        if error.errno in MISSING:
            return None
        raise failure(path, error.errno) from None


def pin(real: str, found: os.stat_result) -> File:
    inode = kernel.fold_inode(found)
    file = File(real, found.st_size, str(found.st_mtime_ns), found.st_mtime_ns, inode, found.st_ctime_ns)
    return mounts.marked(file, found.st_dev)


class DanglingLink(NotFound):
    """A link is there, but what it leads to is not."""


def dangling(path: str) -> NotFound:
    return DanglingLink(
        f"{path!r} is a link to something that does not exist. Restore that, or remove the link."
    )


def failure(path: str, number: int | None) -> Error:
    """The error for a fault that says nothing about the file's contents."""
    reason = os.strerror(number or errno.EIO)
    if number in (errno.EACCES, errno.EPERM):
        return Denied(f"The server's user (uid {os.geteuid()}) may not read {path!r}: {reason}.")
    advice = " Raise the server's limit on open files (ulimit -n)." if number == errno.EMFILE else ""
    return Unavailable(f"The server could not read {path!r}: {reason}.{advice}")


def _read_failure(file: File, number: int | None) -> Error:
    if number in MISSING:
        return changed(file, "been deleted or moved")
    if number in _REPLACED:
        return changed(file, "been replaced")
    if number is not None:
        return failure(file.uri, number)
    try:
        now = os.stat(file.uri)
    except OSError:
        return changed(file, "changed")
    if now.st_size < file.size:
        return changed(file, f"changed (truncated from {file.size:,} to {now.st_size:,} bytes)")
    if kernel.fold_inode(now) != file.inode:
        return changed(file, "changed (another file has taken its place)")
    if (now.st_size, now.st_mtime_ns) == (file.size, file.modified_ns):
        return DataError(f"{file.uri!r} gave fewer bytes than its size of {file.size:,} promises.")
    return changed(file, "changed")
