"""The forms in which a step is handed over. Each framework is imported only when it is asked for.

An `Output` does what it can on the feed's thread, ahead of use, and the rest on the trainer's. `torch`, with
`devices`, and `jax` each have one. `pytree` lets JAX take a numpy `Batch` as it is, and `accelerate` makes a
loader look like a DataLoader that Accelerate has prepared. `pandas` is `Batch.to_pandas`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from batchwire._shared.errors import DataError, Error

if TYPE_CHECKING:
    from batchwire._loader.batch import Batch
    from batchwire._loader.options import Options


class Output(NamedTuple):
    """Converts a session's steps, in stages. Each is None where there is nothing to do."""

    send: Callable[[Batch], Any] | None = None
    """Starts on a step, on any thread."""
    receive: Callable[[Any], Any] | None = None
    """Finishes what `send` returned, on the trainer's thread."""
    place: Callable[[Any], Any] | None = None
    """Moves what a `collate_fn` has made of that."""

    def finish(self, sent: Any, collate: Callable[[Any], Any] | None) -> Any:
        step = self.receive(sent) if self.receive else sent
        step = collate(step) if collate else step
        return self.place(step) if self.place else step


def output_for(options: Options, ranks: tuple[int, int], short_rows: Callable[[], int | None]) -> Output:
    """Call it on the trainer's thread. `short_rows` counts the next step on all ranks, if it is short."""
    if options.output == "torch":
        return _torch_output(options)
    if options.output == "jax":
        from batchwire._loader.outputs.jax import Placer

        placer = Placer(options, ranks, short_rows)
        return Output(placer.send, placer.receive)
    return Output((lambda batch: batch.to_arrow()) if options.output == "arrow" else None)


def _torch_output(options: Options) -> Output:
    import_framework("torch", "PyTorch")
    from batchwire._loader.batch import as_tuple
    from batchwire._loader.outputs.devices import DeviceMover
    from batchwire._loader.outputs.torch import to_torch

    def convert(batch: Batch) -> Any:
        return to_torch(batch._marked())

    mover = DeviceMover(options.device, pin=options.pin_memory)
    if not mover.moves:
        return Output(convert, dict)
    if options.collate_fn not in (None, as_tuple):
        return Output(convert, dict, mover.move)
    return Output(lambda batch: mover.send(convert(batch)), lambda sent: dict(mover.receive(sent)))


def import_framework(module: str, title: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{title.removeprefix('Py')} output needs {title}, which cannot be imported ({error}). "
            f"Install the {module!r} package, or use numpy output."
        ) from error


def without_masks(arrays: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each name and value. A masked array gives two: its values, and its mask as `NAME_is_null`."""
    for name, value in arrays.items():
        if not isinstance(value, np.ma.MaskedArray):
            yield name, value
        elif (nulls := f"{name}_is_null") in arrays:
            raise DataError(f"The nulls of column {name!r} need the name {nulls!r}. Rename that column.")
        else:
            yield name, value.data
            yield nulls, np.ma.getmaskarray(value)
