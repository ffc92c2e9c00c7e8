"""Keeps a reload of the config from showing in the middle of an opening."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits

T = TypeVar("T")


def datasets_asked(data: pb.Data) -> Sequence[pb.Dataset]:
    """Of a request that has not been checked yet, and so may be of any size."""
    return data.mix.datasets[: limits.MIX_SOURCES] or [data.dataset]


def maps_in(dataset: pb.Dataset) -> list[str]:
    ops = dataset.ops[: limits.OPS]
    return [op.arguments["f"].text for op in ops if op.name == "Map" and "f" in op.arguments]


def name_in(dataset: pb.Dataset) -> str:
    """The text that would be a named dataset's name. A name stands alone."""
    return dataset.sources[0] if len(dataset.sources) == 1 and not dataset.column_sources else ""


class Revisions:
    """Counts how often each named dataset and Map function has been redefined. The `Catalog` has one.

    The counts are part of a snapshot's key, so a reload outdates the cached snapshots that it concerns and
    no others. Threads that open datasets call it; the event loop must not, since it may have to wait.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def changing(self, names: Iterable[str]) -> Iterator[None]:
        """No opening begins or ends within it."""
        with self._lock:
            self._counts.update(names)
            yield

    def retrying(self, data: pb.Data, work: Callable[[tuple[int, ...]], T]) -> T:
        """Does `work` again, whatever came of it, if anything that `data` names was redefined meanwhile."""
        while True:
            before = self._of(data)
            try:
                result = work(before)
            except Exception:
                if self._of(data) == before:
                    raise
            else:
                if self._of(data) == before:
                    return result

    def _of(self, data: pb.Data) -> tuple[int, ...]:
        names = [name for dataset in datasets_asked(data) for name in (name_in(dataset), *maps_in(dataset))]
        with self._lock:
            return tuple(self._counts[name] for name in names)
