"""Batches as torch tensors, on the CPU or copied ahead to a device. torch is imported at first use."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwire._loader.outputs import import_framework, without_masks
from batchwire._shared.errors import DataError

if TYPE_CHECKING:
    import torch

Move = Callable[["torch.Tensor"], "torch.Tensor"]

import_torch = partial(import_framework, "torch", "PyTorch")
_LEFT_ALONE = {str, bytes, type(None)}
_TORCH_TYPES = {np.dtype(letter).type for letter in "?bBhHiIlLefdFD"}


def to_torch(arrays: Mapping[str, Any], device: Any = None) -> dict[str, Any]:
    """On the CPU, each tensor shares the memory of its array and keeps it alive.

    A masked array becomes two entries: its values, and `NAME_is_null`.
    """
    target = resolve_device(device)
    return to_tensors(arrays, None if target is None else lambda tensor: tensor.to(target))


def resolve_device(device: Any) -> torch.device | None:
    """None for the CPU. A bare "cuda" becomes the calling thread's current device."""
    torch = import_torch()
    if device is None:
        return None
    try:
        # Asking for a tensor also finds devices that are well spelled but absent, and fills in the index.
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each, by backend
        reason = str(error).partition("\n")[0]
        raise ValueError(f"torch cannot use device={device!r}: {reason}") from error
    return None if found.type == "cpu" else found


def to_tensors(arrays: Mapping[str, Any], move: Move | None) -> dict[str, Any]:
    """`move` is applied to every tensor, at any depth."""
    import_torch()
    return {
        name: _convert(name, np.array(value) if isinstance(value, np.generic) else value, move)
        for name, value in without_masks(arrays)
    }


def _convert(name: str, value: Any, move: Move | None) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject or value.dtype.kind in "US":
            return _convert(name, value.tolist(), move)
        if value.dtype.names is not None:
            return {field: _convert(name, value[field].copy(), move) for field in value.dtype.names}
        tensor = _tensor(name, value)
        return tensor if move is None else move(tensor)
    if type(value) is list and (cells := _plain_cells(value, move)) is not None:
        return cells
    if type(value) in (list, tuple):
        return type(value)([_convert(name, item, move) for item in value])
    if type(value) is dict:
        return {key: _convert(name, item, move) for key, item in value.items()}
    return value


def _plain_cells(cells: list[Any], move: Move | None) -> list[Any] | None:
    """Converts a list of text, or of arrays that torch takes as they are, without a Python call for each."""
    import torch

    kinds = set(map(type, cells))
    if kinds <= _LEFT_ALONE:
        return list(cells)
    if kinds != {np.ndarray} or not set(map(attrgetter("dtype.type"), cells)) <= _TORCH_TYPES:
        return None
    if not all(map(attrgetter("flags.carray"), cells)):  # writable, contiguous and aligned
        return None
    tensors = map(torch.from_numpy, cells)
    return list(tensors if move is None else map(move, tensors))


def _tensor(name: str, array: np.ndarray) -> torch.Tensor:
    import torch

    if not (array.flags.writeable and array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    dtype = array.dtype
    if dtype.type.__module__.startswith("ml_dtypes"):
        if dtype.name.startswith(("bfloat16", "float8_")) and hasattr(torch, dtype.name):
            return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
        return torch.from_numpy(array.astype(np.float32, casting="safe"))
    if dtype.kind in "Mm":
        return torch.from_numpy(array.view(np.int64))
    if dtype.kind == "V":
        return torch.from_numpy(np.ndarray((*array.shape, dtype.itemsize), np.uint8, array))
    if dtype.char in "gG":
        raise DataError(f"Column {name!r} holds {dtype}, which torch lacks. Narrow it with ops.Cast.")
    # numpy has two names for uint64, and torch knows only one of them.
    return torch.from_numpy(array.view(np.uint64) if dtype.char == "Q" else array)


@dataclass(frozen=True)
class Pending:
    """A step on its way. It may be dropped at any time."""

    columns: Mapping[str, Any]
    copies: list[torch.Tensor] = field(default_factory=list)
    """The CUDA tensors among `columns`, at any depth."""
    copied: torch.cuda.Event | None = None


class DeviceMover:
    """Copies batches to a device. Build it on the trainer's thread, whose device a bare "cuda" means."""

    def __init__(self, device: Any, *, pin: bool = False) -> None:
        self._torch = import_torch()
        self._device = resolve_device(device)
        self._pin_for: int | None = None
        """The GPU whose context pins, so that each rank does not make one on the first GPU."""
        if pin and self._torch.cuda.is_available():
            self._pin_for = self._torch.cuda.current_device()
        elif pin:
            warnings.warn("pin_memory=True has no effect, since torch finds no CUDA device.", stacklevel=2)
        is_cuda = self._device is not None and self._device.type == "cuda"
        self._stream = self._torch.cuda.Stream(self._device) if is_cuda else None

    def send(self, arrays: Mapping[str, Any]) -> Pending:
        """Start on a step, from any thread."""
        if self._pin_for is not None:
            with self._torch.cuda.device(self._pin_for):
                return Pending(to_tensors(arrays, self._pinned))
        if self._device is None:
            return Pending(to_tensors(arrays, None))
        if self._stream is None:
            return Pending(arrays)  # other backends, such as mps, are not safe to call from a second thread
        copies = []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            # The source has been read once it is pinned, so the lease may end then. Torch's pool of
            # pinned buffers notes the copy below, and reuses a buffer only once that copy has finished.
            copies.append(self._pinned(tensor).to(self._device, non_blocking=True))
            return copies[-1]

        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
            columns = to_tensors(arrays, copy)
            return Pending(columns, copies, self._stream.record_event())

    def receive(self, pending: Pending) -> dict[str, Any]:
        """Finish a step, on the trainer's thread. With CUDA, only its stream waits for the copy."""
        if pending.copied is not None:
            stream = self._torch.cuda.current_stream(self._device)
            stream.wait_event(pending.copied)
            for tensor in pending.copies:
                tensor.record_stream(stream)  # or, once freed, the next copy could overwrite it while in use
        elif self._device is not None:
            return to_torch(pending.columns, self._device)
        return dict(pending.columns)

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy in pinned memory.

        torch's own copy would start a thread on every core, and limiting those would limit the trainer too.
        """
        source = tensor.contiguous()
        pinned: torch.Tensor = self._torch.empty(
            source.shape, dtype=source.dtype, device="cpu", pin_memory=True
        )
        ctypes.memmove(pinned.data_ptr(), source.data_ptr(), source.nbytes)
        return pinned
