"""The process-wide state that users' code reads: `worker_info()`, the global generators, and torch's."""

import random
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from batchwire._shared.user_code import WorkerInfo, set_worker_info, worker_info


class Surroundings:
    """Also an import hook, so that torch is set up whenever the user's code gets round to importing it."""

    def __init__(self) -> None:
        self._torch: Any = None
        self._key = self._shared_key = 0
        sys.meta_path.insert(0, self)
        if "torch" in sys.modules:
            self._adopt(sys.modules["torch"])

    def enter(self, info: WorkerInfo, shared_key: int) -> None:
        """`shared_key` is the same in every worker."""
        set_worker_info(info)
        self._shared_key = shared_key
        self._tell_torch()

    def seed(self, key: int) -> None:
        self._key = key
        random.seed(key)
        np.random.seed(key >> 32)  # torch uses the low half, with the same algorithm
        if self._torch:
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

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adopt(module: ModuleType) -> None:
                state = self.save()  # the row that happens to import torch must draw what any other would
                execute(module)
                self._adopt(module)
                self.restore(state)

            spec.loader.exec_module = execute_and_adopt  # type: ignore[method-assign]
        return spec

    def _adopt(self, torch: Any) -> None:
        self._torch = torch
        torch.set_num_threads(1)
        self._tell_torch()

    def _tell_torch(self) -> None:
        if self._torch and (info := worker_info()):
            from torch.utils.data._utils import worker

            seed = (self._shared_key >> 2) + info.id  # as in torch, `seed - id` is common to all workers
            worker._worker_info = worker.WorkerInfo(
                id=info.id, num_workers=info.num_workers, seed=seed, dataset=info.dataset
            )
