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
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "AZURE_FEDERATED_TOKEN_FILE",
)
_DEFAULT_PATHS = (
    *("~/.aws", "~/.aws/credentials", "~/.aws/config", "~/.boto", "/etc/boto.cfg"),
    *("/var/run/secrets/kubernetes.io", "/proc"),
)


class PrivateFiles:
    """Recognises private files by inode, so that no link hides one. Any thread may call `Storage`'s."""

    def __init__(self, paths: Callable[[], frozenset[str]]) -> None:
        """`paths` gives the server's files and folders, besides the usual credentials, as they now are."""
        self._paths = paths
        self._known = _Snapshot(frozenset(), 0, frozenset(), ())

    def among(self, files: Sequence[File]) -> list[bool]:
        """Whether each file is private.

        Secrets rotate, so their inodes are looked up again if the last lookup is stale, or older than a file.
        """
        known, paths, now_ns = self._known, self._paths(), time.time_ns()
        newest_ns = max((file.ctime_ns for file in files), default=0)
        if paths != known.paths or known.at_ns < max(now_ns - _FRESH_NS, newest_ns + _CLOCK_TICK_NS):
            known = self._known = _stat_paths(paths, now_ns)
        return [file.inode in known.inodes or file.uri.startswith(known.folders) for file in files]


class _Snapshot(NamedTuple):
    paths: frozenset[str]
    at_ns: int
    inodes: frozenset[int]
    folders: tuple[str, ...]


def _stat_paths(paths: frozenset[str], now_ns: int) -> _Snapshot:
    named = filter(None, map(os.environ.get, _CREDENTIAL_VARIABLES))
    hub_tokens = hub_token_path(), os.path.join(os.path.dirname(hub_token_path()), "stored_tokens")
    logins = gcloud_folder(), azure_folder(), *hub_tokens
    inodes, folders = set(), []
    for path in map(os.path.expanduser, (*paths, *named, *logins, *_DEFAULT_PATHS)):
        with contextlib.suppress(OSError):
            if stat.S_ISDIR((found := os.stat(path)).st_mode):
                folders.append(os.path.join(os.path.realpath(path), ""))
            else:
                inodes.add(kernel.fold_inode(found))
    return _Snapshot(paths, now_ns, frozenset(inodes), tuple(folders))


def gcloud_folder() -> str:
    return os.path.expanduser(os.environ.get("CLOUDSDK_CONFIG") or "~/.config/gcloud")


def azure_folder() -> str:
    return os.path.expanduser(os.environ.get("AZURE_CONFIG_DIR") or "~/.azure")


def hub_token_path() -> str:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return os.path.expandvars(os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or f"{home}/token"))


def private(path: str) -> Denied:
    return Denied(f"{path!r} is among the server's own secrets, config and cache, which it never serves.")
