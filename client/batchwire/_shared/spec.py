"""Which rows to read, in what order and for whom: what a loader and a Flight ticket both say."""

from dataclasses import dataclass
from typing import Any

from batchwire._shared import checks as check
from batchwire._shared.data.batching import Batching
from batchwire._shared.data.choices import Weighing
from batchwire._shared.data.dataset import Dataset, Mix, batched, weighed
from batchwire._shared.data.rules import LATEST_RULES, Rules
from batchwire._shared.stepping import Stepping

MAX_RANKS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Shuffle:
    """The grain of a shuffle: blocks of `block_rows` are permuted, then rows within each `window_rows`.

    `weights` names a column, in proportion to which rows are drawn. `balance` names a column, and draws
    equally from each of its values.
    """

    window_rows: int | None = None
    block_rows: int | None = None
    weights: str | None = None
    balance: str | None = None

    def __post_init__(self) -> None:
        for name in "window_rows", "block_rows":
            check.freeze(self, **{name: check.optional_integer(name, getattr(self, name), least=1)})
        for name in "weights", "balance":
            if (column := getattr(self, name)) is not None and not (isinstance(column, str) and column):
                raise TypeError(f"Shuffle's {name} must be the name of a column, not {column!r:.80}.")
        if self.weights and self.balance:
            raise ValueError("Shuffle takes weights or balance, not both.")


@dataclass(frozen=True, kw_only=True)
class ReadSpec:
    """The fields are `Loader`'s arguments of the same names, and are checked as it is made."""

    data: Dataset | Mix
    batch_size: int | None = 1
    batching: Batching | None = None
    """If one was given in place of `batch_size`. That is then 1, and positions count batches."""
    shuffle: Shuffle | None = None
    seed: int = 0
    drop_last: bool = False
    pad_last: bool = False
    rank: int | None = None
    world_size: int | None = None
    lanes: int | None = None
    batches_per_step: int = 1
    meta_columns: bool = False
    rules: Rules = LATEST_RULES
    """The rules for the job's steps. Only a loaded state or pickle changes them."""
    saved_grain: tuple[int, int, bool] | None = None
    """A loaded state's `PlanGrain`. Under a `Batching` it decides which batches there are, so it is kept."""

    def __post_init__(self) -> None:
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
            meta_columns=check.flag("meta_columns", self.meta_columns),
        )
        if self.shuffle and (column := self.shuffle.weights or self.shuffle.balance):
            check.freeze(self, data=weighed(self.data, Weighing(column, balance=bool(self.shuffle.balance))))
        if self.batching:
            self._check_suits_batching()
            check.freeze(self, data=batched(self.data, self.batching))
        if self.drop_last and self.pad_last:
            raise ValueError("drop_last drops the last step and pad_last fills it: choose one.")
        if (self.rank is None) != (self.world_size is None):
            raise ValueError("Give both rank and world_size, or neither.")
        if (self.rank or 0) >= (self.world_size or 1):
            raise ValueError(
                f"rank must be below world_size, but {self.rank} is not below {self.world_size}."
            )

    def _check_suits_batching(self) -> None:
        if self.pad_last:
            raise ValueError("Batching's batches have no one size to fill up to, so leave pad_last out.")
        if self.batches_per_step > 1:
            raise ValueError(
                "Joined batches would not keep to their Batching, so leave batches_per_step out. Raise the "
                "budget, or accumulate gradients over several steps."
            )
        if self.lanes and isinstance(self.data, Mix):
            raise ValueError("A mix under Batching has one lane for each rank, so leave lanes out.")

    @property
    def step_rows(self) -> int:
        """The rows in a whole step on one rank."""
        return (self.batch_size or 1) * self.batches_per_step

    def stepping(self, ranks: tuple[int, int] | None = None) -> Stepping:
        """For this rank and world size, or else for those that were given."""
        rank, world_size = ranks or (self.rank or 0, self.world_size or 1)
        return Stepping(
            batch_size=self.batch_size or 1,
            batches_per_step=self.batches_per_step,
            rank=rank,
            world_size=world_size,
            drop_last=self.drop_last,
            pad_last=self.pad_last,
            rules=self.rules,
        )

    def epoch_rows(self, rows: int, world_size: int) -> int:
        """The rows in a whole epoch, of data that has `rows`."""
        return self.stepping((0, world_size)).end_of_mix(rows, 0) if self.endless else rows

    @property
    def endless(self) -> bool:
        """Whether the draws are one sequence, which epochs cut only between whole steps."""
        return isinstance(self.data, Mix) and self.rules > Rules.V1

    def check_suits_iterable(self, *, sampled: bool = False) -> None:
        if self.shuffle or self.lanes or sampled:
            raise ValueError(
                "An iterable source has no row numbers, so it takes no shuffle, lanes or batch_sampler. "
                "Shuffle inside it, or use from_indexable."
            )


def sizing(given: Batching | int | None) -> dict[str, Any]:
    """The fields that a `batch_size` argument stands for."""
    return {"batching": given} if isinstance(given, Batching) else {"batch_size": given}


def as_shuffle(given: Shuffle | bool | None) -> Shuffle | None:
    if isinstance(given, Shuffle):
        return given
    return Shuffle() if given is not None and check.flag("shuffle", given) else None
