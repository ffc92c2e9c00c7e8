"""The process-wide state that users' code reads.

That is `worker_info()`, the global generators, and the rank and worker that torch and WebDataset see.
"""

import functools
import random
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from batchwire._shared.user_code import WorkerInfo, set_worker_info, worker_info
from batchwire_server.python.worker.global_shuffles import SHUFFLING, GlobalShuffles, is_ours
from batchwire_server.python.worker.sharing import Sharing, place_of, refusal
from batchwire_server.python.worker.values import BadValue


class ProcessState:
    """Sets that state. It is also an import hook, which patches each library when the user imports it."""

    def __init__(self) -> None:
        self._torch: Any = None
        self._key = self._shared_key = 0
        self._sharing = Sharing(None)
        self._takes_turns = self._wraps_shuffles = False
        self.shuffles: GlobalShuffles | None = None
        """The shuffles of the epoch that is being read, if its iterable splits its own items."""
        self.has_shuffled_alike = False
        self._patchers: dict[str, Callable[[Any], None]] = {
            "torch": self._patch_torch,
            "webdataset": self._patch_webdataset,
        }
        sys.meta_path.insert(0, self)
        for name in self._patchers.keys() & sys.modules.keys():
            self._patchers[name](sys.modules[name])

    def enter(self, info: WorkerInfo, shared_key: int, sharing: Sharing | None = None) -> None:
        """`shared_key` is the same in every worker. Only an iterable has a `sharing`."""
        set_worker_info(info)
        self._shared_key = shared_key
        if sharing:
            if not self._takes_turns and sharing.sharded is False:
                self._replace_entropy()
            self._sharing, self._takes_turns = sharing, sharing.sharded is False
        self._set_torch_worker_info()

    def seed(self, key: int, skip: Collection[str] = ()) -> None:
        """`skip` names modules whose generators are left alone."""
        self._key = key
        if "random" not in skip:
            random.seed(key)
        if "numpy.random" not in skip:
            np.random.seed(key >> 32)  # torch uses the low half, with the same algorithm
        if self._torch and "torch" not in skip:
            self._torch.default_generator.manual_seed(key)  # torch.manual_seed is a hundred times slower

    def save(self) -> tuple[Any, ...]:
        return (
            self._key,
            random.getstate(),
            np.random.get_state(),
            self._torch and self._torch.get_rng_state(),
        )

    def restore(self, state: tuple[Any, ...]) -> None:
        key, python, numpy, torch = state
        self.seed(key)
        random.setstate(python)
        np.random.set_state(numpy)
        if torch is not None:
            self._torch.set_rng_state(torch)

    def wrap_shuffles(self) -> None:
        """Wraps the global shuffling functions. Call it before an iterable's code can import them by name."""
        self._wraps_shuffles = True
        for module in filter(None, (random, np.random, self._torch)):
            self._wrap_shuffles_of(module)

    def _wrap_shuffles_of(self, module: ModuleType) -> None:
        def shuffling(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **options: Any) -> Any:
                replaces = name == "choice" and options.get("replace", all(arguments[2:3]))
                shuffles = None if replaces else self.shuffles
                key = shuffles.key_for(module.__name__, sys._getframe(1)) if shuffles else None
                if key is None:
                    return function(*arguments, **options)
                self.has_shuffled_alike, state = True, self.save()
                self.seed(key)
                try:
                    return function(*arguments, **options)
                finally:
                    self.restore(state)

            return call

        def seeding(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **options: Any) -> Any:
                if self.shuffles and not is_ours(sys._getframe(1)):
                    self.shuffles.seeded.add(module.__name__)
                return function(*arguments, **options)

            return call

        wrappers = dict.fromkeys(SHUFFLING[module.__name__], shuffling)
        wrappers["manual_seed" if module is self._torch else "seed"] = seeding
        for name, wrapper in wrappers.items():
            function = getattr(module, name)
            setattr(module, name, functools.wraps(function)(wrapper(name, function)))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._patchers:
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                state = self.save()  # the row that happens to import torch must draw what any other would
                execute(module)
                self._patchers[name](module)
                self.restore(state)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec

    def _patch_torch(self, torch: Any) -> None:
        self._torch = torch
        torch.set_num_threads(1)
        if self._wraps_shuffles:
            self._wrap_shuffles_of(torch)
        from torch.utils.data._utils.worker import WorkerInfo as TorchInfo

        process_state = self

        class WatchedInfo(TorchInfo):
            def __getattribute__(self, name: str) -> Any:
                if name == "num_workers":  # its `id` alone is often read just to make a seed
                    process_state._sharing.by_worker = True
                return super().__getattribute__(name)

        self._torch_info: Any = WatchedInfo
        self._set_torch_worker_info()

    def _set_torch_worker_info(self) -> None:
        if self._torch and (info := worker_info()):
            from torch.utils.data._utils import worker

            _, _, number, workers = self._place(info)
            seed = (self._shared_key >> 2) + number  # as in torch, `seed - id` is common to all workers
            worker._worker_info = self._torch_info(
                id=number, num_workers=workers, seed=seed, dataset=info.dataset
            )

    def _place(self, info: WorkerInfo) -> tuple[int, int, int, int]:
        """Where workers take turns, libraries are told that they read alone, or they would split again."""
        return (0, 1, 0, 1) if self._takes_turns else place_of(info)

    def _patch_webdataset(self, webdataset: Any) -> None:
        """WebDataset would take its rank from $RANK or a process group, and a worker may have neither."""
        try:
            original, pick = webdataset.utils.pytorch_worker_info, webdataset.filters.pick
        except AttributeError:  # a release that is laid out otherwise is left to itself
            return

        def pytorch_worker_info(group: Any = None) -> Any:
            if not (info := worker_info()):
                return original(group)
            caller, sharing = sys._getframe(1), self._sharing
            name, has_ranks = caller.f_code.co_name, place_of(info)[1] > 1
            if name == "single_node_only" and has_ranks and not self._takes_turns:
                raise BadValue(refusal("its ranks") + " Or give it nodesplitter=webdataset.split_by_node.")
            resampled = caller.f_back and caller.f_back.f_code.co_qualname == "ResampledShards.__iter__"
            by_worker = sharing.by_worker or name == "split_by_worker" or bool(resampled)
            own_ranks = original(group)[:2]  # this reads torch's `num_workers`, which then shows nothing
            sharing.by_worker = by_worker
            sharing.by_rank |= name == "split_by_node" or bool(resampled)
            place = self._place(info)
            return place if has_ranks else (*own_ranks, *place[2:])

        webdataset.utils.pytorch_worker_info = pytorch_worker_info
        # Its shuffles are seeded by the clock, and workers that take turns must shuffle alike.
        webdataset.filters.pick = lambda buffer, rng: pick(buffer, random if self._takes_turns else rng)

    @staticmethod
    def _replace_entropy() -> None:
        """Workers that take turns must make the same items, even from a generator made with no seed."""
        seed = random.Random.seed

        def seed_alike(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed(generator, random.getrandbits(128) if a is None else a, version)

        random.Random.seed = seed_alike  # type: ignore[method-assign, assignment]
        np.random.bit_generator.randbits = random.getrandbits  # type: ignore[attr-defined]
