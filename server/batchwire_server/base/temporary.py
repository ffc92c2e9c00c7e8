"""Temporary folders that do not outlast a server, which ends without waiting for its threads."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

_in_use: set[str] = set()


@contextlib.contextmanager
def folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="batchwire-", ignore_cleanup_errors=True) as path:
        _in_use.add(path)
        try:
            yield path
        finally:
            _in_use.discard(path)


def remove_all() -> None:
    """For a process that is about to end."""
    for path in _in_use.copy():
        with contextlib.suppress(OSError):  # Once it is moved, no thread can add to it.
            shutil.rmtree(shutil.move(path, path + "-ended"), ignore_errors=True)
