"""Batches as torch tensors. torch is imported at first use."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwire._loader.outputs import import_framework, without_masks
from batchwire._shared.errors import DataError

if TYPE_CHECKING:
    import torch

import_torch = partial(import_framework, "torch", "PyTorch")
_LEFT_ALONE = {str, bytes, type(None)}
_TORCH_TYPES = {np.dtype(letter).type for letter in "?bBhHiIlLefdFD"}


def to_torch(arrays: Mapping[str, Any], device: Any = None) -> dict[str, Any]:
    """On the CPU, each tensor shares the memory of its array and keeps it alive.

    A masked array becomes two entries: its values, and `NAME_is_null`.
    """
    target = resolve_device(device)
    tensors = {
        name: _convert(name, np.array(value) if isinstance(value, np.generic) else value)
        for name, value in without_masks(arrays)
    }
    if target is None:
        return tensors
    from batchwire._loader.outputs.devices import moved

    return dict(moved(tensors, target))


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


def _convert(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject or value.dtype.kind in "US":
            return _convert(name, value.tolist())
        if value.dtype.names is not None:
            return {field: _convert(name, value[field].copy()) for field in value.dtype.names}
        return _tensor(name, value)
    if type(value) is list and (cells := _plain_cells(value)) is not None:
        return cells
    if type(value) in (list, tuple):
        return type(value)([_convert(name, item) for item in value])
    if type(value) is dict:
        return {key: _convert(name, item) for key, item in value.items()}
    return value


def _plain_cells(cells: list[Any]) -> list[Any] | None:
    """Converts a list of text, or of arrays that torch takes as they are, without a Python call for each."""
    import torch

    kinds = set(map(type, cells))
    if kinds <= _LEFT_ALONE:
        return list(cells)
    if kinds != {np.ndarray} or not set(map(attrgetter("dtype.type"), cells)) <= _TORCH_TYPES:
        return None
    if not all(map(attrgetter("flags.carray"), cells)):  # writable, contiguous and aligned
        return None
    return list(map(torch.from_numpy, cells))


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
