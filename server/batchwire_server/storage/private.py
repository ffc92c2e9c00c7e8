"""The files that a server never serves, whatever a caller is granted: its secrets, and its cache."""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchwire import Denied
from batchwire_server.base import kernel
from batchwire_server.storage.files import File

_FRESH_NS, _CLOCK_TICK_NS = 1_000_000_000, 20_000_000
_CREDENTIAL_VARIABLES = (
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_CONFIG_FILE",
    "AWS_CREDENTIAL_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "BOTO_CONFIG",
)
_USUAL = (
    *("~/.aws", "~/.aws/credentials", "~/.aws/config", "~/.boto", "/etc/boto.cfg"),
    *("/var/run/secrets/kubernetes.io", "/proc"),
)


class PrivateFiles:
    """Knows them by their inodes, so that no link gets round it. `Storage` has one, which any thread may
    call."""

    def __init__(self, paths: Callable[[], frozenset[str]]) -> None:
        """`paths` gives the server's files and folders, besides the usual credentials, as they now are."""
        self._paths = paths
        self._known = _Known(frozenset(), 0, frozenset(), ())

    def among(self, files: Sequence[File]) -> list[bool]:
        """Secrets rotate, so they are looked at again unless that was done lately, and after these were
        made."""
        known, paths, now_ns = self._known, self._paths(), time.time_ns()
        newest_ns = max((file.ctime_ns for file in files), default=0)
        if paths != known.paths or known.at_ns < max(now_ns - _FRESH_NS, newest_ns + _CLOCK_TICK_NS):
            known = self._known = _look(paths, now_ns)
        return [file.inode in known.inodes or file.uri.startswith(known.folders) for file in files]


class _Known(NamedTuple):
    paths: frozenset[str]
    at_ns: int
    inodes: frozenset[int]
    folders: tuple[str, ...]


def _look(paths: frozenset[str], now_ns: int) -> _Known:
    named = filter(None, map(os.environ.get, _CREDENTIAL_VARIABLES))
    inodes, folders = set(), []
    for path in map(os.path.expanduser, (*paths, *named, *_USUAL)):
        with contextlib.suppress(OSError):
            if stat.S_ISDIR((found := os.stat(path)).st_mode):
                folders.append(os.path.join(os.path.realpath(path), ""))
            else:
                inodes.add(kernel.fold_inode(found))
    return _Known(paths, now_ns, frozenset(inodes), tuple(folders))


def private(path: str) -> Denied:
    return Denied(f"{path!r} is among the server's own secrets, config and cache, which it never serves.")
