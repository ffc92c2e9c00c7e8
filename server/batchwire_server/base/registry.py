"""The tables through which formats, stores, ops and orders are found by name."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

K = TypeVar("K")
T = TypeVar("T")


class Registry(Mapping[K, T]):
    """A built-in entry is given as "module:name", and imported on first use so that a server starts quickly.

    Register further entries before the server starts. After that, any thread may read it.
    """

    def __init__(self, built_in: Mapping[K, str]) -> None:
        self._entries: dict[K, Any] = {key: f"batchwire_server.{target}" for key, target in built_in.items()}

    def register(self, key: K, entry: T) -> None:
        if key in self._entries:
            raise ValueError(f"{key!r} is registered already.")
        self._entries[key] = entry

    def __getitem__(self, key: K) -> T:
        if isinstance(entry := self._entries[key], str):
            entry = self._entries[key] = pkgutil.resolve_name(entry)
        return entry

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
