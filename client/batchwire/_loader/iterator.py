"""A loop over a loader: one epoch, or several under `repeat`."""

from __future__ import annotations

import warnings
from sys import is_finalizing
from typing import TYPE_CHECKING, Any

from batchwire._loader.batch import as_tuple
from batchwire._loader.options import Options
from batchwire._loader.sampler import replicas_of
from batchwire._loader.tracker import Tracker
from batchwire._shared.data.dataset import Mix
from batchwire._shared.position import Position
from batchwire._shared.ranks import (
    framework_ranks,
    in_dataloader_worker,
    launched_tasks,
    own_torch,
    refuse_dataloader_workers,
    sharded_by_accelerate,
    unknown_rank,
)

if TYPE_CHECKING:
    from batchwire._loader.session import Run, Session
    from batchwire._loader.unpack import Step

_COPIED = (
    "A DataLoader's worker is iterating a copy of this loader. Unless that worker persists, each epoch will "
    "have the same order. Call loader.set_epoch before each epoch, or iterate the loader directly."
)
_SHARDED_TWICE = (
    "This loader gives each rank its own rows, and Accelerate is sharding them again, so most rows will "
    "never be trained on. Do not wrap it in a DataLoader: use batchwire.hf.prepare(accelerator, loader), or "
    "batchwire.hf.Trainer."
)


class StepIterator:
    """After an error it can be asked again, and goes on from the last batch handed over."""

    def __init__(self, tracker: Tracker, *, repeats: bool, until: int | None) -> None:
        self._tracker, self._repeats, self._until = tracker, repeats, until
        self._turn: int | None = None
        self._started = self._exhausted = False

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
            raise StopIteration
        return payload

    def __del__(self) -> None:
        """A `break` ends its stream."""
        if self._turn == self._tracker.turn and not self._exhausted and not is_finalizing():
            self._tracker.leave_run()

    def _take_turn(self) -> int:
        return self._tracker.supersede()

    def _step(self) -> Any:
        tracker, cursor = self._tracker, self._tracker.cursor
        while True:
            session = tracker.open()
            if (run := tracker.run) is None:
                position = cursor.position if self._started else cursor.upcoming()
                if self._until is not None and position.epoch >= self._until:
                    self._exhausted = True
                    return None
                run = tracker.run = self._begin(session, position)
            if step := run.peek():  # All that can fail comes before the step counts as handed over.
                payload = self._payload(session, step)
            if not self._started:
                cursor.begin(run.origin)
                self._started = True
                if step:
                    tracker.settle_ranks()
            if step:
                run.advance()
                tracker.stats.count_step(step.rows, step.fillers, step.nbytes)
                return payload
            tracker.run, self._started = None, False
            cursor.end_epoch()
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
        if options.collate_fn:
            payload = options.collate_fn(payload)
        if step.fillers and not (step.rows or options.pad_last or session.plan.fill_on_error):
            warnings.warn(_filler_warning(options), stacklevel=4)
        return payload

    def _begin(self, session: Session, position: Position) -> Run:
        refuse_dataloader_workers()
        tracker = self._tracker
        if tracker.known_ranks() is None:
            raise unknown_rank()
        self._warn_of_repeated_rows(session)
        if self._repeats:
            tracker.tell_sampler(position.epoch)
            read_ahead = self._until is None or position.epoch + 1 < self._until
        else:
            tracker.follow_sampler(position.epoch)
            # A job that reads S3 once should not pay for the start of a second epoch.
            read_ahead = not session.plan.remote or tracker.stats.steps > 0 or position.epoch > 0
        tracker.check_resume(session, position)
        if session.ranks[1] > 1 and not (session.is_iterable or session.compared) and (torch := own_torch()):
            from batchwire._loader.peers import compare_with_peers

            session.compared = True
            compare_with_peers(torch, tracker.options, session.basis, session.description_bytes)
        return session.begin(position, read_ahead=read_ahead)

    def _warn_of_repeated_rows(self, session: Session) -> None:
        tracker, options = self._tracker, self._tracker.options
        if options.shuffle and not (self._repeats or tracker.cursor.picked) and in_dataloader_worker():
            warnings.warn(_COPIED, stacklevel=5)
        if session.ranks[1] > 1 and sharded_by_accelerate():
            warnings.warn(_SHARDED_TWICE, stacklevel=5)
        if options.rank is not None:
            return
        rank, world_size = session.ranks
        if (now := framework_ranks()) and now != session.ranks:
            warnings.warn(
                f"This loader reads as rank {rank} of {world_size}, which it found at its first step, but "
                f"this process is now rank {now[0]} of {now[1]}. Ranks may get the same rows. Take batches "
                "only once the ranks have joined, or pass rank and world_size.",
                stacklevel=5,
            )
        alone = world_size == 1 and (replicas_of(options.batch_sampler) or 1) == 1
        if alone and not tracker.served and (tasks := launched_tasks()):
            warnings.warn(
                f"{tasks}, but this loader found only one rank, so each task will read every row. To share "
                "the rows, initialise torch.distributed or JAX before the first step, set $RANK and "
                "$WORLD_SIZE, or pass rank and world_size. If each task should read them all, pass rank=0 "
                "and world_size=1.",
                stacklevel=5,
            )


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
        self._exhausted = not self._left
        return payload

    def _take_turn(self) -> int:
        self._started = self._tracker.cursor.started
        return self._tracker.take_over()


def _filler_warning(options: Options) -> str:
    """Only a numpy `Batch` has `valid`. The other forms need a column, and a tuple needs its place."""
    if options.collate_fn is as_tuple:
        place = -2 if isinstance(options.data, Mix) else -1
        mark = f"batch[{place}], the tuple's _valid"
    elif options.output == "numpy":
        mark = "batch.valid"
    else:
        mark = 'batch["_valid"]'
    if options.meta_columns or mark == "batch.valid":
        advice = f"Weigh the loss by {mark}, which is False on a filler"
    else:
        added = "_index, _valid and _source" if isinstance(options.data, Mix) else "_index and _valid"
        advice = f"Nothing marks it here. Pass meta_columns=True to add {added}, and weigh the loss by {mark}"
    return (
        "The epoch's last step has fewer rows than there are ranks, so this rank got one filler, a copy of "
        f"a real row, to stay level. {advice}; or set drop_last=True to leave that step out."
    )
