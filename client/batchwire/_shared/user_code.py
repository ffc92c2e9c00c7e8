"""Users' Python objects: how they are pickled for worker processes, and what they can learn there."""

import contextlib
import io
import itertools
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MAX_WORKERS = 1024


@dataclass(frozen=True)
class WorkerInfo:
    """Worker `id` of `num_workers` is reading `epoch` for `rank`. `dataset` is its copy of the object."""

    id: int
    num_workers: int
    rank: int
    world_size: int
    epoch: int
    dataset: Any = field(repr=False)


_current: WorkerInfo | None = None


def worker_info() -> WorkerInfo | None:
    """Who is asking, inside a Python source or a `Map` function. Anywhere else it is None."""
    return _current


def set_worker_info(info: WorkerInfo) -> None:
    global _current
    _current = info


_ALIGNMENT = 64


def dump_code(
    obj: Any, worker_init: Callable[[int], None] | None = None, sharded: bool | None = None
) -> bytes:
    """Whatever the main script defines goes by value, so that no worker has to run the script.

    Arrays and tensors lie outside the pickle, aligned, so that workers can share one copy of them.
    """
    import cloudpickle

    torch = sys.modules.get("torch")

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if torch and type(value) is torch.Tensor and not vars(value):
                with contextlib.suppress(TypeError, RuntimeError):  # numpy cannot stand in for every tensor
                    return _as_tensor, (value.numpy(),)
            return super().reducer_override(value)

    body = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        Pickler(body, protocol=5, buffer_callback=buffers.append).dump((obj, worker_init, sharded))
    except Exception as error:
        name = getattr(obj, "__qualname__", type(obj).__qualname__)
        also = "" if worker_init is None else " or its worker_init"
        raise TypeError(
            f"{name}{also} cannot be pickled for the worker processes ({type(error).__name__}: {error}). "
            "Create files, locks, connections and generators at first use, or leave them out in __getstate__."
        ) from error
    parts = [body.getbuffer(), *(buffer.raw() for buffer in buffers)]
    path = [os.path.abspath(entry) if entry == "" else str(entry) for entry in sys.path]
    head = pickle.dumps((path, sys.argv, os.getcwd(), sys.getrecursionlimit(), [len(part) for part in parts]))
    parts.insert(0, memoryview(len(head).to_bytes(8, "little") + head))
    return b"".join(itertools.chain.from_iterable((part, bytes(-len(part) % _ALIGNMENT)) for part in parts))


def _as_tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


def load_code(data: memoryview) -> tuple[Any, Callable[[int], None] | None, bool | None]:
    """Take on the parent's surroundings, and rebuild what it dumped. Arrays are views of `data`."""
    end = 8 + int.from_bytes(data[:8], "little")
    path, sys.argv, folder, recursion_limit, sizes = pickle.loads(data[8:end])
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    sys.setrecursionlimit(recursion_limit)
    with contextlib.suppress(OSError):
        os.chdir(folder)
    parts = []
    for size in sizes:
        start = end + -end % _ALIGNMENT
        end = start + size
        parts.append(data[start:end])
    return pickle.loads(parts[0], buffers=parts[1:])
