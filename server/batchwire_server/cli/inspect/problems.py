"""Collects the errors that `inspect` finds, so that it can go on past them."""

import contextlib
import threading
from collections.abc import Iterator

from batchwire import Error
from batchwire._shared.errors import InvalidRequest

PROBLEMS_KEPT = 1000


class Problems:
    """All are counted, but only the first are kept. Threads may share it."""

    def __init__(self) -> None:
        self.kept: dict[str, Exception] = {}
        self.count = 0
        self._lock = threading.Lock()

    def add(self, error: Exception) -> None:
        with self._lock:
            if str(error) not in self.kept:
                self.count += 1
                if len(self.kept) < PROBLEMS_KEPT:
                    self.kept[str(error)] = error.with_traceback(None)  # which would keep rows alive

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Go on after a failure. An `InvalidRequest` is an op or a filter that does not suit the data."""
        try:
            yield
        except (Error, InvalidRequest) as error:
            self.add(error)
