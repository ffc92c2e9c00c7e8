"""Tells which files lie on a network mount: NFS, Lustre and their like, or a bucket mounted by FUSE."""

import functools
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from batchwire_server.storage.files import File

TABLE = "/proc/self/mountinfo"

_NETWORK = re.compile(r"nfs4?|lustre|cifs|smb3|ceph|gpfs|beegfs|wekafs|panfs|pvfs2|afs|quobyte|fuse(\..*)?")
_LOCAL_FUSE = re.compile(r"overlay|squash|union|merger|bindfs|crypt|encfs|fuse2fs|ntfs|exfat|lxcfs|shfs")


def marked(file: File, device: int) -> File:
    """The file, with what its mount implies."""
    if (made_up := _network_mount(device, int(time.monotonic()))) is None:
        return file
    if file.modified_ns not in made_up:
        return file._replace(mounted=True)
    # Every replica and manifest gets the same version. A ctime of the present makes each listing's file
    # look rewritten, so nothing that was learnt of it earlier is used again.
    return file._replace(
        mounted=True, version="0", modified_ns=0, made_up_ns=file.modified_ns, ctime_ns=time.time_ns()
    )


@functools.lru_cache(64)
def _network_mount(device: int, second: int) -> frozenset[int] | None:
    """None for any other device. Else the mtimes that would show that the mount keeps no dates.

    `second` makes the answer expire, since a device's number may go to another mount.
    """
    try:
        lines = os.fsdecode(Path(TABLE).read_bytes()).splitlines()
    except OSError:  # as on any system but Linux
        return None
    for line in lines:
        where, _, what = (half.split(" ") for half in line.partition(" - "))
        if where[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
            if not _NETWORK.fullmatch(what[0]) or _LOCAL_FUSE.search(what[0]):
                return None
            folder = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), where[4])
            return _made_up_times(folder) if what[0].startswith("fuse") else frozenset()
    return None


def _made_up_times(folder: str) -> frozenset[int]:
    """A FUSE mount that keeps no dates gives everything the start of 1970, or the moment of mounting."""
    with suppress(OSError):
        top = os.stat(folder)
        if top.st_atime_ns == top.st_mtime_ns == top.st_ctime_ns:
            return frozenset({0, top.st_mtime_ns})
    return frozenset({0})
