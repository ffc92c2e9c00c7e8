"""Moves a step's tensors to a device: to CUDA through one pinned buffer, in one copy."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch

from batchwire._loader.outputs.torch import resolve_device

ALIGNMENT = 256
"""Of each tensor in the buffer, in bytes. CUDA's kernels may count on as much."""


class Pending(NamedTuple):
    """A step on its way. It may be dropped at any time."""

    step: Any
    buffer: torch.Tensor | None = None
    """The device memory that its tensors share."""
    copied: torch.cuda.Event | None = None


class DeviceMover:
    """Build it on the trainer's thread, whose device a bare "cuda" means."""

    def __init__(self, device: Any, *, pin: bool = False) -> None:
        self._device = resolve_device(device)
        self._pin_for: int | None = None
        """The GPU whose context pins, so that each rank does not make one on the first GPU."""
        if pin and torch.cuda.is_available():
            self._pin_for = torch.cuda.current_device()
        elif pin:
            warnings.warn("pin_memory=True has no effect, since torch finds no CUDA device.", stacklevel=2)
        is_cuda = self._device is not None and self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if is_cuda else None
        self.moves = self._device is not None or self._pin_for is not None

    def send(self, step: Any) -> Pending:
        """Start on a step of CPU tensors, from any thread."""
        if self._pin_for is not None:
            with torch.cuda.device(self._pin_for):
                return Pending(packed(step, pin=True)[0])
        if self._stream is None:  # other backends, such as mps, are not safe to call from a second thread
            return Pending(step)
        # The rows have been read once they are pinned, so their lease may end then. Torch's pool of pinned
        # buffers notes the copy, and reuses a buffer only once that has finished.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return Pending(*packed(step, pin=True, device=self._device), self._stream.record_event())

    def receive(self, pending: Pending) -> Any:
        """Finish a step, on the trainer's thread. With CUDA, only its stream waits for the copy."""
        if pending.copied is not None and pending.buffer is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(pending.copied)
            pending.buffer.record_stream(stream)  # or, once freed, the next copy could overwrite it in use
        elif self._device is not None:
            return moved(pending.step, self._device)
        return pending.step

    def move(self, step: Any) -> Any:
        """Both halves at once, for what a `collate_fn` made. It may hold tensors that `send` passes over."""
        step = self.receive(self.send(step))
        if self._device is None:
            return step
        if not isinstance(step, torch.Tensor | Mapping) and callable(getattr(step, "to", None)):
            return step.to(self._device)  # a class of the user's own, such as a batch of graphs
        return moved(step, self._device)


def moved(step: Any, device: torch.device) -> Any:
    """Tensor by tensor."""
    return _mapped(step, lambda tensor: tensor.to(device))


def packed(step: Any, *, pin: bool, device: torch.device | None = None) -> tuple[Any, torch.Tensor]:
    """The step with its plain CPU tensors in one buffer, and that buffer."""
    tensors: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if _is_plain(tensor):
            tensors.append(tensor)
        return tensor

    _mapped(step, note)
    *starts, size = itertools.accumulate((-(-t.nbytes // ALIGNMENT) * ALIGNMENT for t in tensors), initial=0)
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin)
    for tensor, start in zip(tensors, starts, strict=True):
        # torch's own copy would start a thread on every core, and limiting those would limit the trainer too.
        ctypes.memmove(buffer.data_ptr() + start, tensor.data_ptr(), tensor.nbytes)
    if device is not None:
        buffer = buffer.to(device, non_blocking=True)
    storage, start_of = buffer.untyped_storage(), dict(zip(map(id, tensors), starts, strict=True))

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in start_of:
            return tensor
        # Views would share a version counter, and autograd would take a change to one for a change to all.
        own = torch.empty(0, dtype=tensor.dtype, device=buffer.device)
        return own.set_(storage, start_of[id(tensor)] // tensor.itemsize, tensor.shape)

    return _mapped(step, placed), buffer


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes, type and shape say all about it."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    flags = tensor.requires_grad, tensor.is_quantized, tensor.is_nested, tensor.is_conj(), tensor.is_neg()
    return not any(flags) and tensor.is_contiguous()


def _mapped(value: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy in which `move` has replaced every tensor, at any depth."""
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, Mapping):
        items = {key: _mapped(item, move) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        (same_kind := copy.copy(value)).update(items)
        return same_kind
    if isinstance(value, list | tuple):
        cells: Sequence[Any] = value if _all_text(value) else [_mapped(item, move) for item in value]
        return type(value)(*cells) if hasattr(value, "_fields") else type(value)(cells)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _mapped(getattr(value, field.name), move))
    return value


def _all_text(cells: Sequence[Any]) -> bool:
    """A column of text is a long list, and this is some 20 times as quick as visiting each cell."""
    return set(map(type, cells)) <= {str, bytes, type(None)}
