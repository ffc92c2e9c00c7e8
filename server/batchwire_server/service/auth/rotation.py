"""Noticing that secrets' files have changed."""

from collections.abc import Sequence

from batchwire_server.base import limits

POLL_S = 0.5
MAX_BYTES = 4 * limits.MIB

Contents = list[bytes | str]
"""Each file's bytes, or the reason that it cannot be read."""


class Watched:
    """Compares contents, by path, so it sees rewrites, renames and swapped links alike."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self.contents = self._seen = self.read()

    def changed(self) -> bool:
        """True once two looks in a row agree on new contents: a file caught mid-write is never taken."""
        before, self._seen = self._seen, self.read()
        if self._seen != before or self._seen == self.contents:
            return False
        self.contents = self._seen
        return True

    def read(self) -> Contents:
        return [_read(path) for path in self._paths]


def _read(path: str) -> bytes | str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        return f"{error.strerror}."
    return data if len(data) <= MAX_BYTES else "It is too large to be one."
