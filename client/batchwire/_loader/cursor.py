"""A loader's position between steps, and all the rules by which loops move it. It does no I/O.

An epoch is *unread* until a loop has taken a step in it, and *begun* from then on.

| event | from an unread position | from a begun one |
|---|---|---|
| A loop starts | It reads from there | It reads the next epoch; `steps` goes on from there |
| A loop reaches the epoch's end | | The next epoch, unread |
| `set_epoch(e)` | Epoch e, unread. A loaded position in e is kept | Epoch e, unread |
| A state is loaded | That position, unread. If it ended its epoch, the next epoch | The same |

A *peek* is a loop that is left after one step. Ranks need not all peek, so it must move nothing: it is undone
before whichever of those events comes next. Until then the position counts its step.
"""

from __future__ import annotations

import copy
from collections.abc import Callable

from batchwire._shared.position import Position

MOST_PEEKS = 100


class Cursor:
    """A loader's `Tracker` owns one, and tells it what the loops do."""

    # The defaults are here because the pickles of format 1 hold a cursor's attributes as they then were.
    position = Position()
    begun = False
    saved: Position | None = None
    """The state last loaded, until a loop takes a step. The ranks that it must fit may yet change."""
    loaded: Position | None = None
    """That state, as it fits the present ranks."""
    _picked_since_load: int | None = None
    _before_loop: Cursor | None = None
    """This cursor as the latest loop found it, for as long as that loop may yet prove a peek."""
    _steps = 0
    """Those of that loop."""
    _peeks = 0

    @property
    def may_be_peek(self) -> bool:
        return self._before_loop is not None

    def next_loop(self) -> Position:
        """Where a loop over this cursor, as it stands, begins."""
        return Position(self.position.epoch + 1) if self.begun else self.position

    def without_peek(self) -> Cursor:
        """This cursor as the next loop will find it, if the latest loop has been left."""
        return self._before_loop or self

    def start_loop(self) -> None:
        peeks = self._peeks + self._steps
        self.undo_peek()
        if peeks + 1 >= MOST_PEEKS:
            raise RuntimeError(
                f"{MOST_PEEKS} loops in a row have begun at the same position, because each was left after "
                "one step, which moves nothing. So next(iter(loader)) gives the same batch every time. To go "
                "on, keep one iterator: `batches = loader.repeat()`, and then `next(batches)`."
            )
        self._before_loop, self._peeks = copy.copy(self), peeks

    def begin_epoch(self, position: Position) -> None:
        self.position, self.begun = position, True
        self.saved = self.loaded = None

    def count_step(self) -> None:
        """It need be told only while the loop may be a peek."""
        self._steps += 1
        if self._steps > 1:
            self.confirm_loop()

    def confirm_loop(self) -> None:
        """The loop is no peek: it has taken a second step, or all that it had."""
        self._before_loop, self._steps, self._peeks = None, 0, 0

    def undo_peek(self) -> None:
        """A loop that failed before its first step is undone too."""
        if self._before_loop:
            self.__dict__ = vars(self._before_loop).copy()
        self.confirm_loop()

    def end_epoch(self) -> None:
        self._move(Position(self.position.epoch + 1))

    def set_epoch(self, epoch: int) -> None:
        self.undo_peek()
        self._pick(epoch)

    def load(self, position: Position) -> None:
        self.confirm_loop()
        self.saved, self._picked_since_load = position, None
        self.fit(lambda saved: saved)

    def fit(self, adopt: Callable[[Position], Position]) -> None:
        """Stand as if the saved position, made fit by `adopt`, had been loaded in the first place."""
        if self._before_loop:
            self._before_loop.fit(adopt)
        if self.saved is None:
            return
        self.loaded = loaded = adopt(self.saved)
        self._move(Position(loaded.epoch + 1) if loaded.finished else loaded)
        if self._picked_since_load is not None:
            self._pick(self._picked_since_load)

    def copy_at(self, position: Position) -> Cursor:
        """A cursor that resumes from `position`, which a loop over this one has reached."""
        other = copy.copy(self)
        other.confirm_loop()
        if self.begun:
            other.load(position)
        return other

    def _pick(self, epoch: int) -> None:
        self._picked_since_load = epoch
        self._move(self.loaded if self.loaded and self.loaded.epoch == epoch else Position(epoch))

    def _move(self, position: Position) -> None:
        self.position, self.begun = position, False
