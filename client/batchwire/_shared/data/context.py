"""`Context`: each row with its neighbours. The server's `engine/sources/contexts.py` gathers them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from batchwire._shared import checks as check

MAX_OFFSET, MAX_OFFSETS = 1 << 20, 1 << 16


@dataclass(frozen=True)
class Context:
    """Gives columns a new first axis, of the stored rows at these offsets: `Context({"action": range(16)})`.

    A context never crosses a change in the column `by`. With `edges="drop"` a row whose context is incomplete
    is left out. "repeat" keeps it, repeats the nearest row, and adds a bool `COLUMN_real`.
    """

    offsets: Mapping[str, Sequence[int]] = field(hash=False)
    _: KW_ONLY
    by: str | None = None
    edges: Literal["drop", "repeat"] = "drop"

    def __post_init__(self) -> None:
        if not isinstance(self.offsets, Mapping):
            raise TypeError(
                f'Context takes a dict from columns to offsets, such as {{"state": [-1, 0]}}, not '
                f"{self.offsets!r:.80}."
            )
        check.choice("edges", self.edges, ("drop", "repeat"))
        names = sorted(check.names("Context's offsets", list(self.offsets)))
        check.freeze(
            self,
            offsets={name: _offsets(name, self.offsets[name]) for name in names},
            by=None if self.by is None else check.text("by", self.by),
        )


def reach_of(context: Context) -> tuple[int, int]:
    """How many rows before a row, and how many after it, its context spans."""
    every = [0, *(offset for own in context.offsets.values() for offset in own)]
    return -min(every), max(every)


def _offsets(name: str, given: Any) -> tuple[int, ...]:
    if not isinstance(given, list | tuple | range | np.ndarray):
        raise TypeError(f"The offsets of {name!r} must be a list or range of rows, not {given!r:.80}.")
    check.integer(f"The number of offsets of {name!r}", len(given), least=1, most=MAX_OFFSETS)
    what = f"Each offset of {name!r}, which counts rows,"
    return tuple(check.integer(what, offset, least=-MAX_OFFSET, most=MAX_OFFSET) for offset in given)
