"""How an iterable's items are shared among the workers of all the ranks, so that each comes once.

With `sharded=False` every worker makes all the items, and keeps every n-th. Otherwise the iterable must pick
its own share. By default it must show that it does, by reading `worker_info()` before its first item.
"""

import copy
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwire._shared.user_code import WorkerInfo
from batchwire_server.python.worker.values import BadValue

_MOST_INDEX_BYTES = 1 << 26  # a larger array is data, which is not worth a copy in every worker


@dataclass
class Sharing:
    """What one worker knows of how an iterable splits its items, for one rank.

    It lasts from epoch to epoch, since the iterable may remember its share and not ask again.
    """

    sharded: bool | None
    by_worker: bool = False
    by_rank: bool = False
    """Whether the iterable has shown that it splits its items so."""

    def watched(self, info: WorkerInfo) -> WorkerInfo:
        """A copy of `info` that records which of its fields the iterable reads."""
        watched = _WatchedInfo(**vars(info))
        vars(watched)["_sharing"] = self
        return watched

    def share(self, items: Iterator[Any], info: WorkerInfo) -> Iterator[Any]:
        """This worker's items. Ranks take turns first, as `len(loader)` assumes, and then their workers."""
        if self.sharded is not False or not is_shared(info):
            return items
        rank, world_size, worker, workers = place_of(info)
        return itertools.islice(items, worker * world_size + rank, None, workers * world_size)

    def check(self, info: WorkerInfo, library_objects: Sequence[Any]) -> None:
        """Refuses an iterable that has given its first item with no sign of splitting its items.

        `library_objects` are the iterables of libraries that it is made of.
        """
        rank, world_size, _, workers = place_of(info)
        hub = [vars(each).get("_distributed") for each in library_objects if _is_hub_stream(each)]
        splits = {(each.rank, each.world_size) if each else (0, 1) for each in hub}
        if self.sharded is False and world_size > 1 and splits - {(0, 1)}:
            raise BadValue(
                "split_dataset_by_node has already given this rank its share, so sharded=False would lose "
                "items. Leave `sharded` out, or pass sharded=True."
            )
        by_rank = self.by_rank or splits == {(rank, world_size)}
        unsplit = [f"its {world_size} ranks"] * (world_size > 1 and not by_rank)
        unsplit += [f"the {workers} workers of a rank"] * (workers > 1 and not self.by_worker)
        if self.sharded is None and unsplit:
            advice = " Or use split_dataset_by_node, with the loader's rank and world size." * bool(hub)
            raise BadValue(refusal(" or ".join(unsplit)) + advice)


class OriginalOrders:
    """Undoes an iterable's shuffling of its own lists in place.

    An epoch's order would otherwise depend on how many epochs a worker has begun, which differs between ranks
    after a peek, or on a shared server.
    """

    def __init__(self) -> None:
        self._first: dict[str, Any] = {}

    @property
    def is_empty(self) -> bool:
        return not self._first

    def restore(self, source: Any) -> None:
        """Each epoch gets copies, since another may still be reading what the iterable holds."""
        attributes = getattr(source, "__dict__", {})
        for name, value in list(attributes.items()):
            is_vector = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iuUS"
            if type(value) is list or (is_vector and value.nbytes <= _MOST_INDEX_BYTES):
                first: Any = self._first.get(name)
                if type(first) is type(value) and np.array_equal(_contents(first), _contents(value)):
                    attributes[name] = copy.copy(first)
                else:
                    self._first[name] = copy.copy(value)


def _contents(items: list[Any] | np.ndarray) -> np.ndarray:
    return np.sort(np.fromiter(map(id, items), np.uint64) if isinstance(items, list) else items)


def refusal(among: str) -> str:
    return (
        f"Nothing shows that the iterable splits its items among {among}, so each might give them all. It "
        "has not read that from worker_info() by its first item. If it does split itself, pass sharded=True. "
        "To have Batchwire give each worker of each rank every n-th item, pass sharded=False."
    )


def place_of(info: WorkerInfo) -> tuple[int, int, int, int]:
    """Rank, world size, worker and workers, read so that `_WatchedInfo` does not record it."""
    fields = vars(info)
    return fields["rank"], fields["world_size"], fields["id"], fields["num_workers"]


def is_shared(info: WorkerInfo) -> bool:
    return place_of(info)[1::2] != (1, 1)


class _WatchedInfo(WorkerInfo):
    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "num_workers"):
            vars(self)["_sharing"].by_worker = True
        elif name in ("rank", "world_size"):
            vars(self)["_sharing"].by_rank = True
        return super().__getattribute__(name)

    def __reduce__(self) -> Any:
        return WorkerInfo, (self.id, self.num_workers, self.rank, self.world_size, self.epoch, self.dataset)


def _is_hub_stream(value: Any) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and isinstance(value, module.IterableDataset)
