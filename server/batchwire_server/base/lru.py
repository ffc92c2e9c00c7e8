"""The one class behind the small caches: of listings, footers, scans and opened Python sources."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRU(Generic[T]):
    """Keeps the values used last, up to a total size of `capacity`. Threads may share one."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._items: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        """The newest value stays whatever its size, since it is about to be used."""
        with self._lock:
            if key in self._items:
                self._room += self._items.pop(key)[1]
            self._items[key] = value, size
            self._room -= size
            while self._room < 0 and len(self._items) > 1:
                self._room += self._items.popitem(last=False)[1][1]
