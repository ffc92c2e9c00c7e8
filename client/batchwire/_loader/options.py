"""A loader's arguments, checked."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from batchwire._shared import checks as check
from batchwire._shared.data.dataset import Mix, PythonSource, datasets_of, is_iterable
from batchwire._shared.server import Server
from batchwire._shared.spec import ReadSpec
from batchwire.ops import Map

MAX_PREFETCH = 1024


@dataclass(frozen=True, kw_only=True)
class Options(ReadSpec):
    """Adds the arguments that only a loader has."""

    batch_sampler: Iterable[Any] | None
    collate_fn: Callable[[Any], Any] | None
    output: str
    device: Any
    prefetch: int
    server: Server
    pin_memory: bool = False
    remix: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check.choice("output", self.output, ("numpy", "arrow", "torch", "jax"))
        check.freeze(
            self, pin_memory=check.flag("pin_memory", self.pin_memory), remix=check.flag("remix", self.remix)
        )
        check.freeze(self, prefetch=check.integer("prefetch", self.prefetch, least=1, most=MAX_PREFETCH))
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise TypeError(f"collate_fn must be a function of a batch, not {self.collate_fn!r}.")
        if self.batch_sampler is not None:
            self._check_sampler()
        elif self.batch_size is None and self.batches_per_step > 1:
            raise ValueError("batch_size=None gives single rows, which batches_per_step cannot join.")
        if self.device is not None and self.output not in ("torch", "jax"):
            raise ValueError('device needs output="torch" or output="jax".')
        if self.pin_memory and (self.output != "torch" or self.device is not None):
            raise ValueError(
                'pin_memory needs output="torch" and no device. With a CUDA device, the loader pins by '
                "itself."
            )
        if self.server.address:
            self._check_suits_shared_server()
        if is_iterable(self.data):
            self.check_suits_iterable(sampled=self.batch_sampler is not None)

    @property
    def sizes_vary(self) -> bool:
        return self.batch_sampler is not None or self.batching is not None

    def _check_sampler(self) -> None:
        if not isinstance(self.batch_sampler, Iterable):
            raise TypeError(
                f"batch_sampler must yield lists of row numbers, and {self.batch_sampler!r} cannot."
            )
        if self.batch_size not in (1, None) or self.batching or self.shuffle or self.pad_last or self.lanes:
            raise ValueError(
                "batch_sampler chooses the rows, so it excludes batch_size, shuffle, pad_last and lanes."
            )
        if isinstance(self.data, Mix):
            raise ValueError("A Mix has no row numbers of its own, so it cannot take a batch_sampler.")

    def _check_suits_shared_server(self) -> None:
        for dataset in datasets_of(self.data):
            if isinstance(dataset.source, PythonSource):
                raise ValueError(
                    "Python objects go only to the embedded server. For a shared one, register the source "
                    "in its config and pass that name."
                )
            functions = [op.f for op in dataset.ops if isinstance(op, Map)]
            for before, after in itertools.pairwise(functions):
                if callable(before) and isinstance(after, str):
                    raise ValueError(
                        f"Map({after!r}) runs on the server, but follows a callable Map, from which on the "
                        "ops run on this host. Put it first, or pass its function."
                    )
