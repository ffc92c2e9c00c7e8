"""The loader: in what order, and for whom."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from batchwire._loader import lookups
from batchwire._loader.cursor import Cursor
from batchwire._loader.driver import Driver
from batchwire._loader.iterator import CountedSteps, StepIterator
from batchwire._loader.options import Options
from batchwire._loader.saving import pickles
from batchwire._loader.saving.state import MAX_EPOCH, NO_STATE
from batchwire._loader.saving.state_format import decode_state, encode_state
from batchwire._shared import checks as check
from batchwire._shared.data.batching import Batching
from batchwire._shared.data.dataset import (
    Mix,
    PythonSource,
    as_dataset,
    choices_of,
    datasets_of,
    is_iterable,
    source_names,
)
from batchwire._shared.position import Position
from batchwire._shared.ranks import NOT_A_DATASET, refuse_dataloader_worker
from batchwire._shared.server import Server, choose_server
from batchwire._shared.spec import Shuffle, as_shuffle, sizing
from batchwire._shared.stepping import steps_in

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa


class Loader:
    """Iterates over one epoch of `data` at a time, in batches of `batch_size` rows for each rank.

    A `Batching` may take the place of that size. Nothing is opened until first use. docs/api.md describes
    every argument.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | Batching | None = 1,
        *,
        shuffle: bool | Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        pad_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        lanes: int | None = None,
        batch_sampler: Iterable[Any] | None = None,
        batches_per_step: int = 1,
        collate_fn: Callable[[Any], Any] | None = None,
        output: Literal["numpy", "arrow", "torch", "jax"] = "numpy",
        device: Any = None,
        pin_memory: bool = False,
        meta_columns: bool = False,
        prefetch: int = 4,
        remix: bool = False,
        server: Server | str | Sequence[str] | None = None,
    ) -> None:
        options = Options(
            data=data if isinstance(data, Mix) else as_dataset(data),
            **sizing(batch_size),
            shuffle=as_shuffle(shuffle),
            seed=seed,
            drop_last=drop_last,
            pad_last=pad_last,
            rank=rank,
            world_size=world_size,
            lanes=lanes,
            batch_sampler=batch_sampler,
            batches_per_step=batches_per_step,
            collate_fn=collate_fn,
            output=output,
            device=device,
            pin_memory=pin_memory,
            meta_columns=meta_columns,
            prefetch=prefetch,
            remix=remix,
            server=choose_server(server),
        )
        self._adopt(Driver(options, os.getcwd(), Cursor(), None))

    def __iter__(self) -> Iterator[Any]:
        return StepIterator(self._driver, repeats=False, until=None)

    def repeat(self, until: int | None = None) -> Iterator[Any]:
        """Iterate on to the start of epoch `until`, or for ever."""
        return StepIterator(self._driver, repeats=True, until=check.optional_integer("until", until))

    def steps(self, n: int) -> Iterator[Any]:
        """Iterate the next `n` steps after the last one handed over, across epochs."""
        return CountedSteps(self._driver, check.integer("n", n))

    def skip(self, n: int) -> None:
        """Move `n` steps on, across epochs, without reading them. The next loop goes on from there."""
        self._driver.skip(check.integer("n", n))

    def __repr__(self) -> str:
        return lookups.describe(self._driver)

    @property
    def num_rows(self) -> int:
        """The rows in an epoch, on all ranks together."""
        return self._rows()[0]

    @property
    def schema(self) -> pa.Schema:
        """That of a batch's `to_arrow()`."""
        return lookups.schema_of(self._driver)

    @property
    def classes(self) -> list[str] | None:
        """The classes' names, each at the place that is its number. None if the data has none."""
        return list(self._driver.current().plan.classes) or None

    def take(self, rows: Sequence[int] | np.ndarray) -> Any:
        """One batch of these row numbers, after the ops. It moves nothing."""
        return lookups.take(self._driver.open(), rows, self._driver.cursor.position.epoch)

    def locate(self, index: int, source: int | str | None = None) -> list[dict[str, Any]]:
        """The `shard` and stored `row` that a row came from: for a packed row, those of each document.

        A named dataset withholds a shard whose path would show a column that it hides, such as a partition.
        """
        return lookups.locate(self._driver.open(), index, source)

    def __len__(self) -> int:
        """The steps in one whole epoch."""
        options = self._driver.options
        if options.batch_sampler is not None:
            total, each = _length(options.batch_sampler, "batch_sampler"), options.batches_per_step
        elif options.batching:
            return self._driver.current().schedule.steps_left(Position())
        else:
            rank, world_size = self._driver.ranks()
            total, of_iterable = self._rows()
            each = options.step_rows * (1 if of_iterable else world_size)
            total = len(range(rank, total, world_size)) if of_iterable else total
        return steps_in(total, each, drop_last=options.drop_last)

    def __getitem__(self, row: object) -> NoReturn:
        raise TypeError(NOT_A_DATASET)

    def __bool__(self) -> bool:
        return True  # without opening anything, or needing a length

    def start(self) -> Loader:
        """Begin prefetching now, instead of at the first `next`. It moves nothing."""
        refuse_dataloader_worker()
        self._driver.start()
        return self

    @property
    def epoch(self) -> int:
        driver = self._driver
        if driver.session and driver.cursor.saved:
            driver.current()  # whether a loaded epoch has a step left can depend on the ranks
        return driver.cursor.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch that the next loop reads. A loaded position in that epoch is kept."""
        self._driver.set_epoch(check.integer("epoch", epoch, most=MAX_EPOCH))

    @property
    def sampler(self) -> _Sampler:
        """For code that calls `loader.sampler.set_epoch`."""
        return _Sampler(self)

    @property
    def batch_sampler(self) -> Iterable[Any] | None:
        """The one given. Lightning expects it of any validation loader that has a `sampler`."""
        return self._driver.options.batch_sampler

    @property
    def batch_size(self) -> int | None:
        return None if self._driver.options.sizes_vary else self._driver.options.batch_size

    @property
    def rows_per_step(self) -> int | None:
        """On this rank, in a whole step. None under a batch_sampler or a `Batching`, whose batches may
        differ."""
        return None if self._driver.options.sizes_vary else self._driver.options.step_rows

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over, as JSON. It is the same on every rank."""
        driver = self._driver
        if is_iterable(driver.options.data):
            raise TypeError(NO_STATE)
        return encode_state(*driver.state())

    def load_state_dict(self, state: Mapping[str, Any], *, remix: bool = False) -> None:
        """Resume from a state saved with any ranks and batch size. A batch_sampler's needs the same.

        With `remix`, here or on the loader, a named mix may have other weights and sources, and each name
        goes on where it stood.
        """
        if is_iterable(self._driver.options.data):
            raise TypeError(NO_STATE)
        remix = check.flag("remix", remix) or self._driver.options.remix
        self._driver.load(*decode_state(state), remix=remix)

    def stats(self) -> dict[str, Any]:
        """What has been delivered, how long the trainer has waited, and the slowest stage."""
        driver = self._driver
        report = driver.session.report() if driver.session else driver.stats.report({}, 0)
        return (
            report | {"sources": lookups.source_counts(driver)}
            if source_names(driver.options.data)
            else report
        )

    def close(self) -> None:
        """End the stream, and the embedded server with its workers. Batches handed over stay valid."""
        self._driver.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> bytes:
        """A pickle may be stored, so it holds no token. `copy`, `deepcopy` and multiprocessing pass it on."""
        return pickles.dumps(self._driver, with_token=False)

    def __copy__(self) -> Loader:
        rebuild, arguments = _with_token(self)
        return rebuild(*arguments)

    def __deepcopy__(self, memo: object) -> Loader:
        return self.__copy__()

    def __setstate__(self, state: bytes) -> None:
        import pickle

        # This is part of the caller's own unpickling of the loader.
        self._adopt(pickles.loader_from_plain(pickle.loads(state)))

    def _adopt(self, driver: Driver) -> None:
        self._driver = driver
        if isinstance(driver.options.server.token, str) or pickles.signed_url(driver.options.data):
            from multiprocessing.reduction import ForkingPickler

            ForkingPickler.register(type(self), _with_token)

    def _rows(self) -> tuple[int, bool]:
        """The rows in an epoch, and whether they are an iterable's."""
        driver = self._driver
        source = getattr(driver.options.data, "source", None)
        needs_no_server = not (driver.session or any(map(choices_of, datasets_of(driver.options.data))))
        if isinstance(source, PythonSource) and (source.kind == "iterable" or needs_no_server):
            return _length(source.obj, "iterable source"), source.kind == "iterable"
        session = driver.session or driver.open()
        if not session.plan.HasField("rows"):
            raise TypeError("This loader has no len, because its iterable source has none.")
        if driver.options.batching:
            return session.plan.rows, False
        return driver.options.epoch_rows(session.plan.rows, driver.ranks()[1]), session.is_iterable


def _with_token(loader: Loader) -> tuple[Callable[..., Loader], tuple[Any, ...]]:
    """How to make a copy that is not stored: in this process, or in a child that multiprocessing starts."""
    return _rebuilt, (type(loader), pickles.dumps(loader._driver, with_token=True))


def _rebuilt(kind: type[Loader], state: bytes) -> Loader:
    loader = kind.__new__(kind)
    loader.__setstate__(state)
    return loader


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch


def _length(obj: Any, what: str) -> int:
    if not isinstance(obj, Sized):
        raise TypeError(f"This loader has no len, because its {what} has none.")
    return len(obj)
