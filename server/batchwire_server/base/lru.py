"""The one class behind the small caches: of listings, footers, scans and opened Python sources."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRU(Generic[T]):
    """Keeps the values used last, up to a total size of `capacity`. Threads may share one."""

    def __init__(self, capacity: int, *, least: int = 1) -> None:
        """The newest `least` values stay whatever their size, since they are about to be used."""
        self.capacity, self._least = capacity, least
        self._items: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._bulky: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self.size = self._bulky_size = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            for items in self._items, self._bulky:
                if key in items:
                    items.move_to_end(key)
                    return items[key][0]
            return None

    def put(self, key: Hashable, value: T, size: int, *, bulky: bool = False) -> None:
        """Bulky values have a claim to only a third of the room, so a run of them does not evict the rest."""
        with self._lock:
            own = self._bulky if bulky else self._items
            if key in own:
                self._count(own, -own.pop(key)[1])
            own[key] = value, size
            self._count(own, size)
            while self.size > self.capacity:
                turns = [self._bulky, self._items]
                if 3 * self._bulky_size <= self.capacity:
                    turns.reverse()
                if (items := next((each for each in turns if len(each) > self._least), None)) is None:
                    break
                self._count(items, -items.popitem(last=False)[1][1])

    def _count(self, items: object, size: int) -> None:
        self.size += size
        self._bulky_size += size if items is self._bulky else 0
