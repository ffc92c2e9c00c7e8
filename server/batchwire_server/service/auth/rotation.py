"""Noticing that the files of secrets, or of the config, have changed."""

import time
from collections.abc import Sequence

from batchwire_server.base import limits

POLL_S = 0.5
MAX_BYTES = 4 * limits.MIB

Contents = list[bytes | str]
"""Each file's bytes, or the reason that it cannot be read."""


class FileWatcher:
    """Polls files by path and compares their contents, so it sees rewrites, renames and swapped links."""

    def __init__(self, paths: Sequence[str], *, steady_s: float = 0, most_bytes: int = MAX_BYTES) -> None:
        self._paths, self._steady_s, self._most_bytes = paths, steady_s, most_bytes
        self.contents = self._seen = self.read()
        self._seen_since = time.monotonic()

    def changed(self) -> bool:
        """True once two reads, `steady_s` apart, agree on new contents: a file mid-write is never taken."""
        before, self._seen = self._seen, self.read()
        if self._seen != before:
            self._seen_since = time.monotonic()
            return False
        if self._seen == self.contents or time.monotonic() - self._seen_since < self._steady_s:
            return False
        self.contents = self._seen
        return True

    def read(self) -> Contents:
        return [_read(path, self._most_bytes) for path in self._paths]


def _read(path: str, most_bytes: int) -> bytes | str:
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        return f"{error.strerror}."
    return data if len(data) <= most_bytes else "It is too large to be one."
