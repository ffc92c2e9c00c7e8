"""The forms in which a step is handed over. Each framework is imported only when its output is asked for.

An `Output` does what it can on the feed's thread, ahead of use, and the rest on the trainer's. `torch` and
`jax` each have one, and `pytree` lets JAX take a numpy `Batch` as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from batchwire._loader.batch import Batch
    from batchwire._loader.options import Options


class Output(NamedTuple):
    """A session has one, for all its feeds. Either half is None where there is nothing to do."""

    send: Callable[[Batch], Any] | None = None
    """Starts on a step, on any thread."""
    receive: Callable[[Any], Any] | None = None
    """Finishes what `send` returned, on the trainer's thread."""


def output_for(options: Options, ranks: tuple[int, int], short_rows: Callable[[], int | None]) -> Output:
    """Call it on the trainer's thread. `short_rows` counts the next step on all ranks, if it is short."""
    if options.output == "torch":
        from batchwire._loader.outputs.torch import DeviceMover

        mover = DeviceMover(options.device, pin=options.pin_memory)
        return Output(lambda batch: mover.send(batch._marked()), mover.receive)
    if options.output == "jax":
        from batchwire._loader.outputs.jax import Placer

        placer = Placer(options, ranks, short_rows)
        return Output(placer.send, placer.receive)
    return Output((lambda batch: batch.to_arrow()) if options.output == "arrow" else None)
