"""What the engine gathers from: files behind the block cache, or an indexable Python object."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from batchwire._shared.columns import Column, Rows
from batchwire_server.base.layout import Layout
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import Destinations, RowContext

Joiner: TypeAlias = Callable[[Sequence[Any], Sequence[int]], "Hold"]
"""Makes one hold of several, of sources with equal columns. It is also given the number that each source's
row 0 is to have, ascending. The result needs no `wait` or `release`, and serves until one of them goes."""


class Hold(ABC):
    """Keeps some rows within reach. Several threads may take from it at once."""

    waits_for: frozenset[object] = frozenset()
    """What `take` waits for, if that is the network, so that it needs no core of the server's."""

    def wait(self, rows: np.ndarray, progress: Progress) -> None:  # noqa: B027 (most need no waiting)
        """Return once `take` of these rows need not wait for storage."""

    def sizes(self, rows: np.ndarray) -> np.ndarray | int:
        """For the rows last waited for: about the bytes of their columns of no fixed size. 0 if not known."""
        return 0

    @abstractmethod
    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        """These row numbers, in this order. They may repeat."""

    def joiner(self) -> Joiner | None:
        """What joins it with other holds that name the same function, so that a mix needs only one `take`.

        It is asked after `wait`. None if it cannot be joined, or not yet.
        """
        return None

    def release(self) -> None:  # noqa: B027 (most keep nothing)
        """Let the rows go. Takes that are under way still finish."""


class RowSource(ABC):
    """Where one dataset's rows come from. All the streams that read it share it, and call it at once."""

    columns: tuple[Column, ...]
    layout: Layout
    waits_for: frozenset[object] = frozenset()
    """The pools of worker processes that `take` waits for. With any, it needs no core of the server's."""
    storage_share: float = 1.0
    """How much of a wait for its blocks is I/O. The rest is decoding."""

    @abstractmethod
    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Hold:
        """Begin loading these ranges of row numbers, those of the rows `first` before the others.

        Without `first` this is read-ahead, which may do nothing. Owners get equal turns at loading.
        """

    @abstractmethod
    def locate(self, row: int) -> str: ...
