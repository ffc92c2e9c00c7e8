"""A loader's position, and all the rules by which loops move it. It does no I/O.

The position is the place after the last step handed over. Each step comes with that place, from the server.

A *peek* is a loop that is left after one step. Ranks need not all peek, so it must move nothing: the next
loop, or `set_epoch`, first undoes it. Until then the position counts its step. A loop that fails before its
first step is undone in the same way. `TRANSITIONS` has the rest of the rules.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from enum import Enum

from batchwire._shared.position import Position

MOST_PEEKS = 100


class Phase(Enum):
    UNREAD = "No step has been taken since the position was set."
    BEGUN = "Steps of this epoch have been taken."
    STARTING = "A loop is about to take its first step, from the position."
    LEAVING = "A loop is about to take its first step, from the start of the next epoch."
    PEEKED = "A loop has taken one step."


class Event(Enum):
    LOOP = "`iter` or `repeat` starts a loop."
    RESUME = "`steps` starts a loop, which goes on from the position."
    STEP = "A step is handed over."
    END_EPOCH = "A loop finds that its epoch has no more steps."
    END_LOOP = "A loop has given all that it was to give."
    MOVE = "`set_epoch`, `skip` or a loaded state sets the position."


UNREAD, BEGUN, STARTING, LEAVING, PEEKED = Phase
LOOP, RESUME, STEP, END_EPOCH, END_LOOP, MOVE = Event

TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    UNREAD: {
        LOOP: STARTING,
        RESUME: STARTING,
        STEP: BEGUN,
        END_EPOCH: UNREAD,
        END_LOOP: UNREAD,
        MOVE: UNREAD,
    },
    BEGUN: {LOOP: LEAVING, RESUME: STARTING, STEP: BEGUN, END_EPOCH: UNREAD, END_LOOP: BEGUN, MOVE: UNREAD},
    # The others are provisional. They have no LOOP, RESUME or MOVE, since each of those undoes them first.
    STARTING: {STEP: PEEKED, END_EPOCH: STARTING, END_LOOP: UNREAD},
    LEAVING: {STEP: PEEKED, END_EPOCH: STARTING, END_LOOP: BEGUN},
    PEEKED: {STEP: BEGUN, END_EPOCH: UNREAD, END_LOOP: BEGUN},
}


class Cursor:
    """Each loader has one, which alone knows where it stands. Its iterators report what their loops do."""

    def __init__(self) -> None:
        self.phase = UNREAD
        self.turn = 0
        """Counts the events that supersede a running iterator."""
        self.saved: Position | None = None
        """The state last loaded, until a loop takes a step. The ranks that it must fit may yet change."""
        self.loaded: Position | None = None
        """That state, as it fits the present ranks."""
        self.picked_epoch: int | None = None
        """What `set_epoch` has asked for since then."""
        self._origin = Position()
        self._after: tuple[int, int, bool] | None = None
        """The `consumed`, `step` and `finished` that steps have reached. A whole position is slow to make."""
        self._before_loop: Cursor | None = None
        """This cursor as the latest loop found it, while the phase is provisional."""
        self._peeks = 0

    @property
    def position(self) -> Position:
        if self._after:
            consumed, step, finished = self._after
            return replace(self._origin, consumed=consumed, step=step, finished=finished)
        return self._origin

    @property
    def upcoming(self) -> Position:
        """Where the present loop's next step is read from."""
        return Position(self._origin.epoch + 1) if self.phase is LEAVING else self.position

    @property
    def next_loop(self) -> Position:
        """Where a new `iter` would read from."""
        settled = self.settled()
        return Position(settled.position.epoch + 1) if settled.phase is BEGUN else settled.position

    @property
    def may_be_peeking(self) -> bool:
        """Whether the step that comes next would be undone if the loop were then left."""
        return self.phase in (STARTING, LEAVING)

    def settled(self) -> Cursor:
        """This cursor as the next loop will find it, if the latest loop has been left."""
        return self._before_loop or self

    def start_loop(self, event: Event) -> None:
        peeks = self._peeks + (self.phase is PEEKED)
        self._undo()
        if peeks + 1 >= MOST_PEEKS:
            raise RuntimeError(
                f"{MOST_PEEKS} loops in a row have begun at the same position, because each was left after "
                "one step, which moves nothing. So next(iter(loader)) gives the same batch every time. To go "
                "on, keep one iterator: `batches = loader.repeat()`, and then `next(batches)`."
            )
        before = copy.copy(self)
        self._apply(event)
        self._before_loop, self._peeks = before, peeks

    def step(self, origin: Position, consumed: int, step: int, *, finished: bool) -> None:
        """`origin` is an earlier position in the step's epoch, with all that governs that epoch filled in."""
        self._origin, self._after = origin, (consumed, step, finished)
        if self.phase is not BEGUN:
            self.saved = self.loaded = None
            self._apply(STEP)

    def end_epoch(self) -> None:
        self._stand_at(Position(self.upcoming.epoch + 1))
        self.saved = self.loaded = None
        self._apply(END_EPOCH)

    def end_loop(self) -> None:
        self._apply(END_LOOP)

    def set_epoch(self, epoch: int) -> None:
        """A loaded position in that epoch is kept."""
        self._undo()
        self._apply(MOVE)
        self._pick(epoch)

    def load(self, position: Position) -> None:
        self._undo()
        self._apply(MOVE)
        self.saved, self.picked_epoch = position, None
        self.fit(lambda saved: saved)

    def fit(self, adopt: Callable[[Position], Position]) -> None:
        """Stand as if the saved position, made fit by `adopt`, had been loaded in the first place."""
        if self._before_loop:
            self._before_loop.fit(adopt)
        if self.saved:
            self.loaded = loaded = adopt(self.saved)
            self._stand_at(Position(loaded.epoch + 1) if loaded.finished else loaded)
            if self.picked_epoch is not None:
                self._pick(self.picked_epoch)

    def _apply(self, event: Event) -> None:
        self.phase = TRANSITIONS[self.phase][event]
        if self.phase in (UNREAD, BEGUN):
            self._before_loop, self._peeks = None, 0

    def _undo(self) -> None:
        self.__dict__ = vars(self.settled()) | {"turn": self.turn + 1, "_peeks": 0}

    def _pick(self, epoch: int) -> None:
        self.picked_epoch = epoch
        self._stand_at(self.loaded if self.loaded and self.loaded.epoch == epoch else Position(epoch))

    def _stand_at(self, position: Position) -> None:
        self._origin, self._after = position, None
