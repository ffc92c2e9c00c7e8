"""A loop over a loader: one epoch, several under `repeat`, or so many `steps`."""

from __future__ import annotations

from sys import is_finalizing
from typing import TYPE_CHECKING, Any

from batchwire._loader.cursor import BEGUN, LOOP, RESUME
from batchwire._loader.driver import Driver
from batchwire._loader.rank_checks import check_ranks, check_ranks_unchanged
from batchwire._shared.position import Position
from batchwire._shared.ranks import detect_ranks, framework_ranks, refuse_dataloader_worker, unknown_rank

if TYPE_CHECKING:
    from batchwire._loader.session import Run, Session
    from batchwire._loader.unpack import Step


class StepIterator:
    """Hands steps over, and tells the cursor. After an error it can be asked again, and goes on."""

    _starts_by = LOOP

    def __init__(self, driver: Driver, *, repeats: bool, until: int | None) -> None:
        self._driver, self._cursor, self._repeats, self._until = driver, driver.cursor, repeats, until
        self._turn: int | None = None
        self._exhausted = False
        self._compared: Run | None = None
        """The latest run whose start has been compared with the other ranks'."""
        self._awaits_ranks = driver.options.rank is None
        """Whether a process group may yet appear, and make this process another rank."""

    def __iter__(self) -> StepIterator:
        return self

    def __next__(self) -> Any:
        cursor = self._cursor
        if self._exhausted:
            raise StopIteration
        if self._turn is None:
            if not (self._starts_by is RESUME and cursor.phase is BEGUN):  # which goes on with the same run
                self._driver.leave_run()
            cursor.start_loop(self._starts_by)
            self._turn = cursor.turn
        elif self._turn != cursor.turn:
            raise RuntimeError(
                "This iterator has been superseded, by a newer one or by set_epoch or load_state_dict. "
                "A loader has one position: for two loops at once, make two loaders."
            )
        try:
            payload = self._step()
        except BaseException as error:
            self._driver.leave_run()
            if isinstance(error, StopIteration):  # which would pass for the end of the epoch
                raise RuntimeError("The loader's collate_fn or sampler raised StopIteration.") from error
            raise
        if self._exhausted:
            cursor.end_loop()
            raise StopIteration
        return payload

    def __del__(self) -> None:
        """A `break` ends its stream."""
        if self._turn == self._cursor.turn and not self._exhausted and not is_finalizing():
            self._driver.leave_run()

    def _step(self) -> Any:
        driver, cursor = self._driver, self._cursor
        while not self._exhausted:
            session = driver.open()
            if (run := session.run) is None:
                if self._until is not None and cursor.upcoming.epoch >= self._until:
                    break
                run = self._begin(session, cursor.upcoming)
            if self._awaits_ranks and (joined := framework_ranks()):
                check_ranks_unchanged(session.ranks, joined)
                self._awaits_ranks = False
            if step := run.peek():
                return self._hand_over(session, run, step)
            driver.leave_run()
            cursor.end_epoch()
            if session.peers and (run.taken or run.origin.finished):
                session.peers.finish_epoch(run.origin.epoch)
            self._exhausted = not self._repeats
            if (
                self._repeats
                and self._until is None
                and not (run.taken or run.origin.step or run.origin.finished)
            ):
                raise ValueError(
                    "An epoch has no steps, so this loop would never give one. Is drop_last set?"
                )
        self._exhausted = True
        return None

    def _hand_over(self, session: Session, run: Run, step: Step) -> Any:
        """All that can fail comes before the step counts."""
        cursor = self._cursor
        if peers := session.peers:
            if run is not self._compared and not cursor.may_be_peeking:
                self._compared = run
                peers.second_step(run.origin)
            peers.check(lambda: cursor.upcoming)
        payload = self._payload(session, step)
        run.advance()
        cursor.step(run.origin, step.position, run.origin.step + run.taken, finished=run.finished)
        self._driver.stats.count_step(step.rows, step.fillers, step.nbytes)
        if run.taken == 1:
            self._driver.settle_ranks()
        return payload

    def _payload(self, session: Session, step: Step) -> Any:
        if session.plan.fill_on_error:
            batch = step.batch
            self._driver.bad_rows.count(batch.epoch, batch.step, batch._index, batch._source, step.bad)
        return session.output.finish(step.payload, session.options.collate_fn)

    def _begin(self, session: Session, position: Position) -> Run:
        refuse_dataloader_worker()
        driver = self._driver
        if driver.known_ranks() is None:
            raise unknown_rank()
        if driver.options.rank is None:
            check_ranks_unchanged(session.ranks, detect_ranks())
        check_ranks(driver.options, session.ranks)
        if driver.sampler and not driver.sampler.continues(position):
            driver.sampler.move_to(position.epoch, asked=self._repeats)
        if self._repeats:
            read_ahead = self._until is None or position.epoch + 1 < self._until
        else:  # A job that reads its data once should not pay for the start of a second epoch.
            read_ahead = not session.plan.remote or driver.stats.steps > 0 or position.epoch > 0
        left = self._cursor.position
        if (peers := session.meet_peers()) and left.epoch < position.epoch and not left.finished:
            peers.leave_epoch(left)
        return driver.begin(session, position, read_ahead=read_ahead)


class CountedSteps(StepIterator):
    """So many steps, from the last one handed over. The stream stays open after them, for the next call."""

    _starts_by = RESUME

    def __init__(self, driver: Driver, count: int) -> None:
        super().__init__(driver, repeats=True, until=None)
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
            self._cursor.end_loop()
        return payload
