"""The Python code that this server may run, by name."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from batchwire import NotFound, Unavailable, ops
from batchwire_server.base.lru import LRU
from batchwire_server.base.progress import Progress
from batchwire_server.ops.stage import OpInput
from batchwire_server.python.indexable import IndexableSource
from batchwire_server.python.iterable import IterableSource
from batchwire_server.python.map import BatchedMapStage, MapStage
from batchwire_server.python.pool import WorkerPool
from batchwire_server.python.process import Code

_CLOSE_S = 1.0
_MOST_OPENED = 256


class CodeRegistry:
    """A name's workers start when it is first opened, and serve all its streams and epochs from then on."""

    def __init__(self) -> None:
        self._pools: dict[str, WorkerPool] = {}
        self._opened: LRU[Any] = LRU(_MOST_OPENED)
        self._lock = threading.Lock()
        self._closed = False

    def add(self, name: str, code: Code) -> None:
        """Adding the same code again changes nothing. Other code takes the name over."""
        if (code.pickled is None) == (code.target is None):
            raise ValueError(f"The code for {name!r} needs either a pickle or a target.")
        with self._lock:
            old = self._pools.get(name)
            if old and old.code == code:
                return
            self._pools[name] = WorkerPool(name, code)
        _close([old] if old else [])

    def get(self, name: str) -> Code | None:
        pool = self._pools.get(name)
        return pool.code if pool else None

    def close(self) -> None:
        with self._lock:
            self._closed = True
        _close(self._pools.values())

    def indexable(
        self, name: str, columns: tuple[str, ...] | None, ragged: frozenset[str] | None, progress: Progress
    ) -> IndexableSource:
        """`ragged` names the columns whose rows may differ in shape. None means every array."""
        pool = self._open(name, "indexable", progress)
        return self._once((pool, columns, ragged), lambda: IndexableSource(pool, columns, ragged, progress))

    def iterable(
        self, name: str, columns: tuple[str, ...] | None, ragged: frozenset[str] | None, progress: Progress
    ) -> IterableSource:
        pool = self._open(name, "iterable", progress)
        return self._once((pool, columns, ragged), lambda: IterableSource(pool, columns, ragged))

    def bind_map(self, op: ops.Map, given: OpInput, progress: Progress) -> MapStage:
        assert isinstance(op.f, str)
        return (BatchedMapStage if op.batched else MapStage)(
            self._open(op.f, "map", progress), given, progress
        )

    def identify(self, name: str, kind: str, progress: Progress) -> str:
        """A text that is equal on replicas with the same code. Pickles are private, so they are left out."""
        pool = self._open(name, kind, progress)
        code = pool.code
        workers = pool.size if kind == "iterable" else None  # only an iterable's rows depend on it
        parts = [code.target, code.arguments, code.worker_init, workers, pool.source_hash]
        return json.dumps(parts + ["in turns"] * (code.sharded is False), sort_keys=True, default=repr)

    def _open(self, name: str, kind: str, progress: Progress) -> WorkerPool:
        if self._closed:
            raise Unavailable("The server is stopping.")
        pool = self._pools.get(name)
        if pool is None or pool.code.kind != kind:
            what = "Map function" if kind == "map" else f"Python {kind}"
            raise NotFound(f"This server has no {what} named {name!r}. Its config names those it may run.")
        pool.open(progress)
        return pool

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Remember what was opened, so that its columns stay as they were first seen."""
        made = self._opened.get(key) or make()
        with self._lock:
            first = self._opened.get(key) or made  # Another thread may have been quicker.
            self._opened.put(key, first, size=1)
        return first


def _close(pools: Iterable[WorkerPool]) -> None:
    pools, deadline = list(pools), time.monotonic() + _CLOSE_S
    for pool in pools:
        pool.stop()
    for pool in pools:
        pool.join(deadline)
