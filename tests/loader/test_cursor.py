"""Every transition of the position, against a model that only counts."""

import itertools

import pytest

from tests.support.internals import Position, cursor

EPOCH_STEPS = 2
ACTIONS = ("iter", "steps", "next", "stop", "set_epoch", "load")


class Model:
    """Keeps each loop's history, and works the position out from that."""

    def __init__(self):
        self.at, self.begun, self.before, self.taken = (0, 0), False, None, 0
        self.next = self.at

    def start(self, resumes):
        if self.before:
            self.at, self.begun = self.before
        self.before, self.taken = (self.at, self.begun), 0
        self.next = (self.at[0] + 1, 0) if self.begun and not resumes else self.at

    def advance(self):
        epoch, step = self.next
        ended = step == EPOCH_STEPS
        self.at = self.next = (epoch + 1, 0) if ended else (epoch, step + 1)
        self.begun, self.taken = not ended, self.taken + (not ended)
        if self.taken > 1 or (ended and self.taken):
            self.before = None

    def move(self, at):
        self.at, self.begun, self.before = at, False, None


def play(actions, seen):
    ours, model, looping = cursor.Cursor(), Model(), False
    for action in actions:
        phase, place = ours.phase, ours.upcoming
        if action in ("iter", "steps"):
            phase, event = ours.settled().phase, cursor.LOOP if action == "iter" else cursor.RESUME
            ours.start_loop(event)
            model.start(resumes=action == "steps")
        elif action in ("set_epoch", "load"):
            phase, event = ours.settled().phase, cursor.MOVE
            ours.set_epoch(7) if action == "set_epoch" else ours.load(Position(9, 1, 1))
            model.move((7, 0) if action == "set_epoch" else (9, 1))
        elif not looping:
            return
        elif action == "stop":
            event = cursor.END_LOOP
            ours.end_loop()
            model.before, model.begun = None, model.begun and phase is not cursor.STARTING
        elif place.step == EPOCH_STEPS:
            event = cursor.END_EPOCH
            ours.end_epoch()
            model.advance()
        else:
            event = cursor.STEP
            ours.step(place, place.step + 1, place.step + 1, finished=place.step + 1 == EPOCH_STEPS)
            model.advance()
        looping = action in ("iter", "steps", "next")
        seen.add((phase, event))
        assert ours.phase is cursor.TRANSITIONS[phase][event], actions
        assert (ours.position.epoch, ours.position.step) == model.at, actions


def test_every_transition_agrees_with_the_model():
    seen = set()
    for actions in itertools.product(ACTIONS[:4], repeat=6):
        play(actions, seen)
    for actions in itertools.product(ACTIONS, repeat=4):
        play(actions, seen)
    every = {(phase, event) for phase, events in cursor.TRANSITIONS.items() for event in events}
    # Only an epoch with no steps ends at these.
    assert every - seen == {(cursor.UNREAD, cursor.END_EPOCH), (cursor.LEAVING, cursor.END_EPOCH)}


@pytest.mark.parametrize("begun", [False, True])
def test_a_loop_passes_through_epochs_with_no_steps(begun):
    ours = cursor.Cursor()
    ours.start_loop(cursor.LOOP)
    for step in range(2 * begun):
        ours.step(Position(), step + 1, step + 1, finished=False)
    ours.start_loop(cursor.LOOP)
    ours.end_epoch()
    ours.end_loop()
    ours.end_epoch()
    assert (ours.phase, ours.position) == (cursor.UNREAD, Position(2 + begun))
