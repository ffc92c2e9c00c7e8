"""Batches as JAX arrays, placed ahead of use on one device or across a sharding."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwire._loader.batch import Batch
from batchwire._loader.options import Options
from batchwire._loader.outputs import import_framework, without_masks
from batchwire._loader.outputs.pytree import refuse_narrowing
from batchwire._shared.columns import Kind, jagged_names
from batchwire._shared.errors import DataError

_FILL_OR_DROP = (
    'Pass pad_last=True to fill it, and weigh the loss by batch["_valid"]; or drop_last=True to leave it out.'
)


class Placer:
    """Puts batches on JAX's devices. Build it on the trainer's thread, whose JAX settings it keeps."""

    def __init__(
        self, options: Options, ranks: tuple[int, int], short_rows: Callable[[], int | None]
    ) -> None:
        self._jax = jax = import_framework("jax", "JAX")
        self._options, self._world_size, self._short_rows = options, ranks[1], short_rows
        self._x64 = bool(jax.config.jax_enable_x64)
        self._target = self._resolve(
            jax.config.jax_default_device if options.device is None else options.device
        )
        self._sharded = isinstance(self._target, jax.sharding.Sharding) and len(self._target.device_set) > 1
        self._global = self._sharded and not self._target.is_fully_addressable
        """Whether each array is made of all the processes' batches."""
        if self._global and options.batching:
            raise ValueError(
                "Under Batching the ranks' batches differ in size, so they cannot be parts of a global "
                "array. Give the loader a batch size, or a device of this process."
            )

    def send(self, batch: Batch) -> dict[str, Any] | Exception:
        """An error waits for its step's turn, since the steps before it in its chunk are sound."""
        with_x64 = getattr(self._jax, "enable_x64", contextlib.nullcontext)
        try:
            with with_x64(self._x64):
                return self._place(batch)
        except (ValueError, DataError) as error:
            return error

    def receive(self, placed: dict[str, Any] | Exception) -> dict[str, Any]:
        if self._global:
            self._check_ranks_are_even()
        if isinstance(placed, Exception):
            raise placed
        return dict(placed)

    def _resolve(self, device: Any) -> Any:
        jax = self._jax
        if device is None or isinstance(device, jax.Device | jax.sharding.Sharding):
            return device
        if not isinstance(device, str):
            raise TypeError(
                f'With output="jax", device must be a jax.Device, a Sharding or a platform such as "gpu", '
                f"not {device!r}."
            )
        try:
            return jax.local_devices(backend=device)[0]
        except RuntimeError as error:
            raise ValueError(f"JAX cannot use device={device!r}: {error}") from error

    def _check_ranks_are_even(self) -> None:
        """A rank cannot tell from its own batch that another's is shorter, and all must stop together."""
        left = self._short_rows()
        if left is not None and left % self._world_size and not self._options.pad_last:
            raise ValueError(
                f"A step at the epoch's end has {left} rows, which {self._world_size} ranks cannot share "
                f"evenly, so it cannot be sharded. {_FILL_OR_DROP}"
            )

    def _place(self, batch: Batch) -> dict[str, Any]:
        arrays = {name: self._fitted(name, value) for name, value in without_masks(batch._marked())}
        if not self._sharded:
            placed = self._jax.device_put(arrays, self._target)
            return {name: placed[name] for name in arrays}  # JAX sorts a dict's keys
        columns = batch._form.columns.values()
        if self._global:
            for column in columns:
                if column.jagged or (column.kind is Kind.DENSE and not column.fixed):
                    raise ValueError(
                        f"The size of column {column.name!r} differs from rank to rank, so it cannot be part "
                        "of a global array. Use Pad with a length."
                    )
        whole = {name for column in columns if column.jagged for name in jagged_names(column.name)}
        return {
            name: self._replicate(array) if name in whole else self._shard(name, array, batch.num_rows)
            for name, array in arrays.items()
        }

    def _fitted(self, name: str, value: Any) -> np.ndarray:
        """The array in a dtype that JAX has. It raises if JAX would change the values."""
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            raise DataError(
                f"Column {name!r} holds text, objects or rows of varying shape, and a JAX array cannot. "
                "Make numbers of it with an op such as Pad, Hash or Lookup, or leave it out of `columns`."
            )
        if value.dtype.kind in "Mm":
            value = value.view(np.int64)
        dtype = value.dtype
        if dtype.type is np.void or dtype.char in "gG":
            raise DataError(
                f"Column {name!r} holds {dtype}, which JAX lacks. Use ops.Cast or ops.Reinterpret."
            )
        if not self._x64:
            refuse_narrowing(name, value)
        return value

    def _replicate(self, array: np.ndarray) -> Any:
        """For a jagged column, whose arrays do not run over the rows."""
        sharding = self._jax.sharding
        if not isinstance(self._target, sharding.NamedSharding):
            raise ValueError("A Jagged column is replicated on a mesh, so device must be a NamedSharding.")
        return self._jax.device_put(
            array, sharding.NamedSharding(self._target.mesh, sharding.PartitionSpec())
        )

    def _shard(self, name: str, array: np.ndarray, rows: int) -> Any:
        shape = array.shape
        if self._global and shape:
            shape = (shape[0] * self._world_size, *shape[1:])
        try:
            self._target.shard_shape(shape)
        except (ValueError, IndexError, AssertionError) as error:
            short = rows < self._options.step_rows
            advice = (
                f"It is the epoch's last. {_FILL_OR_DROP}" if short else "Change batch_size, or the sharding."
            )
            raise ValueError(
                f"Column {name!r} has the shape {shape} in this step, which cannot be sharded as "
                f"{self._target}. {advice}"
            ) from error
        if not self._global:
            return self._jax.device_put(array, self._target)
        self._check_share(shape, rows)
        return self._jax.make_array_from_process_local_data(self._target, array, shape)

    def _check_share(self, shape: tuple[int, ...], rows: int) -> None:
        """JAX takes it on trust that processes which hold the same part of an array give the same values."""
        indices = self._target.addressable_devices_indices_map(shape).values()
        held = sum(map(len, {range(shape[0])[index[0]] for index in indices})) if shape else 0
        if self._world_size > 1 and held != rows:
            raise ValueError(
                f"The loader gives this process {rows} rows as one of {self._world_size} ranks, but the "
                f"sharding puts {held} rows on its devices. Shard the first axis across the ranks, or pass "
                "the rank and world_size of the mesh's data axis, so that processes which hold the same "
                "rows read the same."
            )
