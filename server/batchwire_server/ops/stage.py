"""What an op is to the pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from batchwire._columns import Column, Rows
from batchwire_server.progress import Progress
from batchwire_server.rows import Destinations


@dataclass(frozen=True)
class Context:
    """Who a run of rows is for."""

    keys: np.ndarray
    """A uint64 for each row, from the seed, the epoch and the row's occurrence. All randomness is drawn
    from these. The pipeline gives each stage keys of its own."""
    progress: Progress
    epoch: int = 0
    rank: int = 0
    world_size: int = 1
    scratch: Callable[[int], AbstractContextManager[object]] = nullcontext
    """Waits until the budget has so many bytes to work in. What it yields is true if that was
    enough to be counted, and then none of it may be kept. Calls must not nest."""


class Stage(ABC):
    """An op, bound to its input's columns. Threads may call it at once."""

    columns: tuple[Column, ...]
    """All the columns after it."""
    per_step: bool = False
    """Whether steps must come one at a time, because a row's result depends on the others in its step, or
    its size cannot be told from its input's."""
    waits: frozenset[object] = frozenset()
    """The pools of worker processes that it waits for. With any, it needs no core of the server's."""

    @abstractmethod
    def apply(self, rows: Rows, context: Context, out: Destinations) -> Rows:
        """Raises `BadRows`, with all that it found, for rows that cannot be decoded. Never alters `rows`."""
