"""A loader's arguments, checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from batchwire._shared import checks as check
from batchwire._shared.dataset import Dataset, Mix, PythonSource, as_dataset, datasets_of, is_iterable
from batchwire._transport.server import Server, choose_server
from batchwire.ops import Map

MAX_RANKS = 1 << 16
MAX_PREFETCH = 1024


@dataclass(frozen=True, kw_only=True)
class Shuffle:
    """The grain of a shuffle: blocks of `block_rows` are permuted, then rows within each `window_rows`."""

    window_rows: int | None = None
    block_rows: int | None = None

    def __post_init__(self) -> None:
        for name in "window_rows", "block_rows":
            check.freeze(self, **{name: check.optional_integer(name, getattr(self, name), least=1)})


@dataclass(frozen=True, kw_only=True)
class Options:
    data: Dataset | Mix
    batch_size: int | None
    shuffle: Shuffle | None
    seed: int
    drop_last: bool
    pad_last: bool
    rank: int | None
    world_size: int | None
    lanes: int | None
    batch_sampler: Iterable[Any] | None
    batches_per_step: int
    collate_fn: Callable[[Any], Any] | None
    output: str
    device: Any
    meta_columns: bool
    prefetch: int
    server: Server

    @classmethod
    def checked(cls, *, data: Any, shuffle: Any, server: Any, **rest: Any) -> Options:
        if not isinstance(shuffle, Shuffle):
            shuffle = Shuffle() if shuffle is not None and check.flag("shuffle", shuffle) else None
        data = data if isinstance(data, Mix) else as_dataset(data)
        options = cls(data=data, shuffle=shuffle, server=choose_server(server), **rest)
        options._check_each()
        options._check_together()
        return options

    @property
    def step_rows(self) -> int:
        """On one rank."""
        return (self.batch_size or 1) * self.batches_per_step

    def _check_each(self) -> None:
        check.freeze(
            self,
            batch_size=check.optional_integer("batch_size", self.batch_size, least=1),
            seed=check.integer("seed", self.seed, most=2**64 - 1),
            drop_last=check.flag("drop_last", self.drop_last),
            pad_last=check.flag("pad_last", self.pad_last),
            rank=check.optional_integer("rank", self.rank),
            world_size=check.optional_integer("world_size", self.world_size, least=1, most=MAX_RANKS),
            lanes=check.optional_integer("lanes", self.lanes, least=1, most=MAX_RANKS),
            batches_per_step=check.integer("batches_per_step", self.batches_per_step, least=1, most=1 << 24),
            output=check.choice("output", self.output, ("numpy", "arrow", "torch")),
            meta_columns=check.flag("meta_columns", self.meta_columns),
            prefetch=check.integer("prefetch", self.prefetch, least=1, most=MAX_PREFETCH),
        )
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise TypeError(f"collate_fn must be a function of a batch, not {self.collate_fn!r}.")
        if self.batch_sampler is not None and not isinstance(self.batch_sampler, Iterable):
            raise TypeError(
                f"batch_sampler must yield lists of row numbers, and {self.batch_sampler!r} cannot."
            )

    def _check_together(self) -> None:
        sampled, datasets = self.batch_sampler is not None, datasets_of(self.data)
        has_code = any(
            isinstance(d.source, PythonSource) or any(isinstance(op, Map) and callable(op.f) for op in d.ops)
            for d in datasets
        )
        conflicts = {
            "drop_last drops the last step and pad_last fills it: choose one.": self.drop_last
            and self.pad_last,
            "Give both rank and world_size, or neither.": (self.rank is None) != (self.world_size is None),
            f"rank must be below world_size, but {self.rank} is not below {self.world_size}.": (
                (self.rank or 0) >= (self.world_size or 1)
            ),
            "batch_sampler chooses the rows, so it excludes batch_size, shuffle, pad_last and lanes.": sampled
            and (self.batch_size not in (1, None) or self.shuffle or self.pad_last or self.lanes),
            "A Mix has no row numbers of its own, so it cannot take a batch_sampler.": sampled
            and isinstance(self.data, Mix),
            "batch_size=None gives single rows, which batches_per_step cannot join.": not sampled
            and self.batch_size is None
            and self.batches_per_step > 1,
            'device needs output="torch".': self.device is not None and self.output != "torch",
            "Python objects go only to the embedded server. For a shared one, register the source or "
            "function in its config and pass that name.": has_code and self.server.address,
        }
        for message, found in conflicts.items():
            if found:
                raise ValueError(message)
        if is_iterable(self.data):
            self.check_suits_iterable()

    def check_suits_iterable(self) -> None:
        if self.shuffle or self.lanes or self.batch_sampler is not None:
            raise ValueError(
                "An iterable source has no row numbers, so it takes no shuffle, lanes or batch_sampler. "
                "Shuffle inside it, or use from_indexable."
            )
