"""The key-value store that a process group's ranks share: torch.distributed's, or else JAX's.

Neither framework offers a public way to it. No job should fail for want of a check, so a store that cannot be
found counts as none.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Protocol

from batchwire._shared.ranks import joined_torch, owns_group


class Store(Protocol):
    """A key is written once. No call waits for another rank."""

    def claim(self, key: str, value: str) -> str:
        """Set the key unless it is set, and give its value."""

    def get(self, key: str) -> str | None: ...


def group_store() -> Store | None:
    with contextlib.suppress(Exception):
        if owns_group() and (torch := joined_torch()):
            return _TorchStore(torch.distributed_c10d._get_default_store())
        if owns_group() and (client := sys.modules["jax._src.distributed"].global_state.client):
            return _JaxStore(client)
    return None


class _TorchStore:
    def __init__(self, store: Any) -> None:
        self._store = store

    def claim(self, key: str, value: str) -> str:
        return self._store.compare_set(key, "", value).decode()

    def get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None


class _JaxStore:
    """JAX raises a RuntimeError for a key that is set twice, and for one that is absent."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def claim(self, key: str, value: str) -> str:
        with contextlib.suppress(RuntimeError):
            self._client.key_value_set(key, value)
        return self._client.key_value_try_get(key)

    def get(self, key: str) -> str | None:
        with contextlib.suppress(RuntimeError):
            return self._client.key_value_try_get(key)
        return None
