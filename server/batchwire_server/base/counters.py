"""Running totals for the whole process. The metrics endpoint reads them."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

Key = str | tuple[str, ...]
"""A name, or a name followed by the values of its labels."""

_totals: dict[Key, float] = Counter()  # type: ignore[assignment]
_lock = threading.Lock()
_thread = threading.local()


def add(name: Key, amount: float = 1) -> None:
    with _lock:
        _totals[name] += amount


def totals() -> dict[Key, float]:
    with _lock:
        return dict(_totals)


@contextmanager
def waiting_for_storage() -> Iterator[None]:
    """Mark the calling thread's time as I/O, which is how storage is told from decoding."""
    before, start = storage_seconds(), time.perf_counter()
    try:
        yield
    finally:
        _thread.storage_s = before + time.perf_counter() - start  # so nesting counts once


def count_storage_seconds(seconds: float) -> None:
    """For a wait of the calling thread's, of which only so much was for I/O."""
    _thread.storage_s = storage_seconds() + seconds


def storage_seconds() -> float:
    """All that the calling thread has spent in `waiting_for_storage`."""
    return getattr(_thread, "storage_s", 0.0)
