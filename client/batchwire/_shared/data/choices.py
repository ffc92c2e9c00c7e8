"""What `Dataset.split` and `Dataset.select` record. These choices are made in order, after any filter."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwire._shared import checks as check

MAX_PARTS = 10_000


@dataclass(frozen=True)
class Split:
    """One part of a split."""

    shares: Sequence[float]
    part: int
    seed: int = 0
    by: str | None = None
    exact: bool = field(default=False, repr=False)
    """It is left out of the repr, by which manifests know the scans that they hold."""

    def __post_init__(self) -> None:
        shares = checked_shares(self.shares)
        check.freeze(
            self,
            shares=shares,
            part=check.integer("part", self.part, most=len(shares) - 1),
            seed=check.integer("seed", self.seed, most=2**64 - 1),
            by=None if self.by is None else check.text("by", self.by),
            exact=check.flag("exact", self.exact),
        )
        if self.by and self.exact:
            raise ValueError("A split `by` a column keeps its values together, so its sizes cannot be exact.")

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A split that was pickled with no `exact` drew by that rule, and must keep its sides."""
        vars(self).update({"exact": not fields["by"]} | fields)


@dataclass(frozen=True)
class Slice:
    start: int | None = None
    stop: int | None = None
    step: int | None = None

    def __post_init__(self) -> None:
        for name in "start", "stop", "step":
            number = check.optional_integer(
                f"The slice's {name}", getattr(self, name), least=-check.MAX_INTEGER
            )
            check.freeze(self, **{name: number})
        if self.step is not None and self.step < 1:
            raise ValueError(
                f"select keeps the rows in their order, so a slice's step cannot be {self.step}."
            )


@dataclass(frozen=True)
class Listed:
    """Increasing row numbers."""

    data: bytes = field(repr=False)
    """As little-endian int64, so that millions are small and can be hashed."""

    @classmethod
    def of(cls, rows: Any) -> "Listed":
        found = np.asarray(rows)
        if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
            advice = " For a mask, pass numpy.flatnonzero(mask)." if found.dtype.kind == "b" else ""
            raise TypeError(f"select takes a slice or a list of row numbers, not {rows!r:.80}.{advice}")
        found = found.astype("<i8")
        if len(negative := np.flatnonzero(found < 0)):
            raise ValueError(
                f"select's rows[{negative[0]}] is {found[negative[0]]}, but rows are numbered from 0."
            )
        if len(falls := np.flatnonzero(np.diff(found) <= 0)):
            at = int(falls[0]) + 1
            how = "repeats" if found[at] == found[at - 1] else "is below"
            raise ValueError(
                f"select takes increasing row numbers, but rows[{at}], {found[at]}, {how} the one before it. "
                "Pass numpy.unique(rows). For an order of your own, use a batch_sampler."
            )
        return cls(found.tobytes())

    @property
    def rows(self) -> np.ndarray:
        return np.frombuffer(self.data, "<i8")


@dataclass(frozen=True)
class Where:
    """A caller's filter on a named dataset, which must come after the choices that its operator made."""

    filter: Any


@dataclass(frozen=True)
class Weighing:
    """What a weighted `Shuffle` adds to its dataset, as the last choice."""

    column: str
    balance: bool


Choice = Split | Slice | Listed | Where | Weighing


def selection_of(rows: Any) -> Slice | Listed:
    if isinstance(rows, range) and len(rows) > 1_000_000 and rows.start >= 0:  # too many to list
        return Slice(rows.start, rows.stop, rows.step)
    return Slice(rows.start, rows.stop, rows.step) if isinstance(rows, slice) else Listed.of(rows)


def checked_shares(shares: Any) -> tuple[float, ...]:
    if not isinstance(shares, list | tuple | np.ndarray):
        raise TypeError(f"split takes a list of shares, such as [0.99, 0.01], not {shares!r}.")
    check.integer("The number of shares", len(shares), least=1, most=MAX_PARTS)
    for place, share in enumerate(shares):
        if isinstance(share, bool) or not isinstance(share, numbers.Real):
            raise TypeError(f"shares[{place}] must be a number, not {share!r}.")
        if not 0 <= float(share) < math.inf:
            raise ValueError(f"shares[{place}] must be finite and not negative, but is {share}.")
    if not any(shares):
        raise ValueError(f"The shares are all zero: {list(shares)}. At least one must be positive.")
    return tuple(map(float, shares))
