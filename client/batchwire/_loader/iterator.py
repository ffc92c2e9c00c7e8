"""A loop over a loader: one epoch, or several under `repeat`."""

from __future__ import annotations

from sys import is_finalizing
from typing import TYPE_CHECKING, Any

from batchwire._loader.rank_checks import check_ranks, check_ranks_unchanged
from batchwire._loader.tracker import Tracker
from batchwire._shared.position import Position
from batchwire._shared.ranks import detect_ranks, framework_ranks, refuse_dataloader_worker, unknown_rank

if TYPE_CHECKING:
    from batchwire._loader.peers.comparing import Peers
    from batchwire._loader.session import Run, Session
    from batchwire._loader.unpack import Step


class StepIterator:
    """After an error it can be asked again, and goes on from the last batch handed over."""

    def __init__(self, tracker: Tracker, *, repeats: bool, until: int | None) -> None:
        self._tracker, self._repeats, self._until = tracker, repeats, until
        self._turn: int | None = None
        self._started = self._exhausted = False
        self._handed_over = False
        self._compared: Run | None = None
        """The latest run whose start has been compared with the other ranks'."""
        self._awaits_ranks = tracker.options.rank is None
        """Whether a process group may yet appear, and make this process another rank."""

    def __iter__(self) -> StepIterator:
        return self

    def __next__(self) -> Any:
        tracker = self._tracker
        if self._exhausted:
            raise StopIteration
        if self._turn is None:
            self._turn = self._take_turn()
        elif self._turn != tracker.turn:
            raise RuntimeError(
                "This iterator has been superseded, by a newer one or by set_epoch or load_state_dict. "
                "A loader has one position: for two loops at once, make two loaders."
            )
        try:
            payload = self._step()
        except BaseException as error:
            tracker.leave_run()
            if isinstance(error, StopIteration):  # which would pass for the end of the epoch
                raise RuntimeError("The loader's collate_fn or sampler raised StopIteration.") from error
            raise
        if self._exhausted:
            tracker.cursor.confirm_loop()
            raise StopIteration
        return payload

    def __del__(self) -> None:
        """A `break` ends its stream."""
        if self._turn == self._tracker.turn and not self._exhausted and not is_finalizing():
            self._tracker.leave_run()

    def _take_turn(self) -> int:
        return self._tracker.start_loop(keep_run=False)

    def _step(self) -> Any:
        tracker, cursor = self._tracker, self._tracker.cursor
        while True:
            session = tracker.open()
            if (run := tracker.run) is None:
                position = cursor.position if self._started else cursor.next_loop()
                if self._until is not None and position.epoch >= self._until:
                    self._exhausted = True
                    return None
                run = tracker.run = self._begin(session, position)
            if self._awaits_ranks and (joined := framework_ranks()):
                check_ranks_unchanged(session.ranks, joined)
                self._awaits_ranks = False
            if step := run.peek():  # All that can fail comes before the step counts as handed over.
                if session.peers:
                    self._compare(session.peers, run)
                payload = self._payload(session, step)
            if not self._started:
                cursor.begin_epoch(run.origin)
                self._started = True
            if step:
                run.advance()
                tracker.stats.count_step(step.rows, step.fillers, step.nbytes)
                if cursor.may_be_peek:
                    tracker.settle_ranks()
                    cursor.count_step()
                    self._handed_over = True
                return payload
            tracker.run, self._started = None, False
            cursor.end_epoch()
            if session.peers and run.taken:
                session.peers.finish_epoch(run.origin.epoch)
            if not self._repeats:
                self._exhausted = True
                return None
            if self._until is None and not (run.taken or run.origin.step or run.origin.finished):
                raise ValueError(
                    "An epoch has no steps, so this loop would never give one. Is drop_last set?"
                )

    def _payload(self, session: Session, step: Step) -> Any:
        options, receive = self._tracker.options, session.output.receive
        if session.plan.fill_on_error:
            batch = step.batch
            self._tracker.bad_rows.count(batch.epoch, batch.step, batch._index, batch._source, step.bad)
        payload = receive(step.payload) if receive else step.payload
        return options.collate_fn(payload) if options.collate_fn else payload

    def _compare(self, peers: Peers, run: Run) -> None:
        if self._handed_over and run is not self._compared:
            self._compared = run
            peers.second_step(run.origin)
        peers.check(lambda: run.position)

    def _begin(self, session: Session, position: Position) -> Run:
        refuse_dataloader_worker()
        tracker = self._tracker
        if tracker.known_ranks() is None:
            raise unknown_rank()
        if tracker.options.rank is None:
            check_ranks_unchanged(session.ranks, detect_ranks())
        check_ranks(tracker.options, session.ranks)
        if self._repeats:
            tracker.tell_sampler(position.epoch)
            read_ahead = self._until is None or position.epoch + 1 < self._until
        else:
            tracker.follow_sampler(position.epoch)
            # A job that reads S3 once should not pay for the start of a second epoch.
            read_ahead = not session.plan.remote or tracker.stats.steps > 0 or position.epoch > 0
        left = tracker.cursor.position
        if (peers := session.meet_peers()) and left.epoch < position.epoch and not left.finished:
            peers.leave_epoch(left)
        return tracker.begin(session, position, read_ahead=read_ahead)


class CountedSteps(StepIterator):
    """So many steps, from the last one handed over. The stream stays open after them, for the next call."""

    def __init__(self, tracker: Tracker, count: int) -> None:
        super().__init__(tracker, repeats=True, until=None)
        self._left = count

    def __len__(self) -> int:
        return self._left

    def __next__(self) -> Any:
        if not self._left:
            raise StopIteration
        payload = super().__next__()
        self._left -= 1
        if not self._left:
            self._exhausted = True
            self._tracker.cursor.confirm_loop()
        return payload

    def _take_turn(self) -> int:
        turn = self._tracker.start_loop(keep_run=True)
        self._started = self._tracker.cursor.begun
        return turn
