"""The rules by which a loader moves from epoch to epoch."""

from __future__ import annotations

import copy
from collections.abc import Callable

from batchwire._shared.position import Position


class Cursor:
    """The position between iterators.

    - An iterator takes effect with its first step. If another took effect in this epoch, it begins the next.
    - A loaded position survives `set_epoch` of its own epoch, until an iterator takes effect.
    - Until then it is also kept as it was saved, since the ranks that it must fit may yet change.
    """

    # These have their defaults here because older pickles lack them.
    saved: Position | None = None
    _picked_since_load: int | None = None

    def __init__(self) -> None:
        self.position = Position()
        self.loaded: Position | None = None
        self.picked = False
        """Whether the caller has ever chosen the epoch."""
        self._started = False

    @property
    def started(self) -> bool:
        """Whether an iterator has taken effect in the position's epoch."""
        return self._started

    def upcoming(self) -> Position:
        """Where a new iterator would begin."""
        return Position(self.position.epoch + 1) if self._started else self.position

    def begin(self, position: Position) -> None:
        self.position, self._started = position, True
        self.saved = self.loaded = None

    def end_epoch(self) -> None:
        self._move(Position(self.position.epoch + 1))

    def set_epoch(self, epoch: int) -> None:
        self.picked, self._picked_since_load = True, epoch
        self._move(self.loaded if self.loaded and self.loaded.epoch == epoch else Position(epoch))

    def load(self, position: Position) -> None:
        self.saved, self.picked, self._picked_since_load = position, True, None
        self.fit(lambda saved: saved)

    def fit(self, adopt: Callable[[Position], Position]) -> None:
        """Stand as if the saved position, made fit by `adopt`, had been loaded in the first place."""
        if self.saved is None:
            return
        self.loaded = loaded = adopt(self.saved)
        self._move(Position(loaded.epoch + 1) if loaded.finished else loaded)
        if self._picked_since_load is not None:
            self.set_epoch(self._picked_since_load)

    def copy_at(self, position: Position) -> Cursor:
        """A cursor that resumes from `position`, which an iterator over this one has reached."""
        other = copy.copy(self)
        if self._started:
            other.load(position)
            other.picked = self.picked
        return other

    def _move(self, position: Position) -> None:
        self.position, self._started = position, False
