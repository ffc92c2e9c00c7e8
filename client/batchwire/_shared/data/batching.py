"""`Batching`: batches whose sizes follow from their rows. The server's `order/v6` makes them."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from batchwire._shared import checks as check
from batchwire._shared.columns import SOURCE


@dataclass(frozen=True)
class Batching:
    """Takes the place of a batch size: `Batching(budget=16_384, length="input_ids")`.

    A batch has at most `rows`, and its rows times its longest `length` are at most `budget`. `length` names a
    stored column of lists or of numbers. The columns `same` have one value throughout a batch, and in a mix
    "_source" gives each step from one source.
    """

    rows: int | None = None
    _: KW_ONLY
    budget: float | None = None
    length: str | None = None
    same: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        check.freeze(
            self,
            rows=check.optional_integer("Batching's rows", self.rows, least=1, most=1 << 24),
            budget=None if self.budget is None else _budget(self.budget),
            length=None if self.length is None else check.text("length", self.length),
            same=None if self.same is None else tuple(sorted(check.names("same", self.same))),
        )
        if (self.budget is None) != (self.length is None):
            raise ValueError(
                'Batching needs both budget and length, as in Batching(budget=16_384, length="input_ids").'
            )
        if self.rows is None and self.budget is None:
            raise ValueError("Batching needs rows, or a budget and a length, to bound a batch.")


def grouping_columns(batching: Batching) -> list[str]:
    """The stored columns among `same`."""
    return [name for name in batching.same or () if name != SOURCE.name]


def scanned_columns(batching: Batching) -> list[str]:
    return [*filter(None, [batching.length]), *grouping_columns(batching)]


def _budget(given: float) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(f"budget must be a number, not {given!r}.")
    if not 0 < float(given) < math.inf:
        raise ValueError(f"budget must be positive and finite, not {given}.")
    return float(given)
