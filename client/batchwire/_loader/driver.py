"""What a loader and its iterators share: its cursor, and a session that suits this process and its ranks."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import TYPE_CHECKING

from batchwire._loader.cursor import BEGUN, PEEKED, Cursor
from batchwire._loader.options import Options
from batchwire._loader.sampler import SamplerEpoch, UserSampler, epoch_of, length_of
from batchwire._loader.saving.earlier_rules import under_rules
from batchwire._loader.saving.remixing import remixed
from batchwire._loader.saving.state import (
    MAX_EPOCH,
    Sampling,
    StateBasis,
    check_basis,
    check_remixable,
    check_sampler_epoch,
    check_sampler_length,
    check_sampler_start,
    check_sampling,
)
from batchwire._loader.stats import Stats
from batchwire._shared import checks as check
from batchwire._shared.bad_rows import BadRowCounter
from batchwire._shared.data.dataset import source_names
from batchwire._shared.errors import StateMismatch
from batchwire._shared.position import Position
from batchwire._shared.ranks import detect_ranks, unknown_rank

if TYPE_CHECKING:
    from batchwire._loader.session import Run, Session


class Driver:
    """Does the I/O that the cursor's moves need. One thread at a time uses it.

    Its collection, once the loader and all its iterators have gone, closes the session.

    Ranks may join after a loader's first use, as they do under Lightning. So until this process has been
    served a step, each use detects them again, and replaces a session that was opened for other ranks.
    """

    def __init__(
        self,
        options: Options,
        cwd: str,
        cursor: Cursor,
        loaded: tuple[StateBasis, Position] | None,
        sampler_epoch: SamplerEpoch | None = None,
    ) -> None:
        self.options, self.cursor, self.cwd = options, cursor, cwd
        self._loaded = loaded
        """The latest state loaded. Its shuffle sizes outlast its epoch, so each new session needs it."""
        self.stats, self.bad_rows = Stats(), BadRowCounter()
        self.sampler = None if options.batch_sampler is None else UserSampler(options, sampler_epoch)
        self.session: Session | None = None
        self._served_pid = 0
        self._closed = False
        self._close_session: Callable[[], object] = lambda: None
        """Set before the session has opened, so that another thread can end the wait for it."""

    def for_copy(self) -> tuple[Cursor, tuple[StateBasis, Position] | None]:
        """The `cursor` and `loaded` of a driver that resumes where this one stands, as if from its state."""
        session, loaded = self.session, self._loaded
        cursor = (
            self.cursor if session and session.run and self.cursor.phase is PEEKED else self.cursor.settled()
        )
        position = cursor.position
        if session and session.is_iterable:
            position = Position(position.epoch, finished=True) if position.step else position
        elif session and self._served_pid and not cursor.saved:
            loaded = self._basis(session, position), session.schedule.fix(Position(position.epoch))
        elif session and not loaded:  # the copy may find other ranks, so it is bound to the data alone
            loaded = session.basis, Position(position.epoch)
        if cursor.phase in (BEGUN, PEEKED):
            (cursor := Cursor()).load(position)
        return cursor, loaded

    @property
    def served(self) -> bool:
        """Whether this process has had a step, which settles its ranks. A forked child may be another."""
        return self._served_pid == os.getpid()

    def settle_ranks(self) -> None:
        self._served_pid = os.getpid()

    def known_ranks(self) -> tuple[int, int] | None:
        """The rank and the world size. None while the environment gives only the second."""
        rank, world_size = self.options.rank, self.options.world_size
        if rank is not None and world_size is not None:
            return rank, world_size
        return self.session.ranks if self.session and self.served else detect_ranks()

    def ranks(self) -> tuple[int, int]:
        """As `known_ranks`, with a guess that must never choose rows.

        The guess is one rank, as Lightning's first process finds before `fit`. Whatever a script works out
        from `len` by then, such as its number of steps, is thus the same on all ranks.
        """
        return self.known_ranks() or (0, 1)

    def open(self) -> Session:
        """This process's session. A forked child or a changed rank gets a new one, at the same position."""
        self._refuse_if_closed()
        previous, pid = self.session, os.getpid()
        if previous and previous.pid == pid and (self._served_pid == pid or previous.ranks == self.ranks()):
            return previous
        return self._replace_session(self.options, self._check_loaded)

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise RuntimeError(
                "The loader is closed. Make a new one, and load this one's state_dict() to go on."
            )

    def _replace_session(self, options: Options, accept: Callable[[Session], None]) -> Session:
        """The present session stays if the new one fails to open, or if `accept` raises."""
        from batchwire._loader.session import Session

        self.leave_run()
        previous, (rank, world_size) = self.session, self.ranks()
        session = Session(options, self.stats, self.sampler, rank=rank, world_size=world_size, cwd=self.cwd)
        close_previous, self._close_session = self._close_session, weakref.finalize(self, session.close)
        try:
            session.open(previous)
            accept(session)
        except BaseException:
            self._close_session()
            self._close_session = close_previous
            raise
        if previous and previous.pid == os.getpid():
            close_previous()
        self.session, self.options = session, options
        self.cursor.fit(session.schedule.adopt)
        return session

    def _check_loaded(self, session: Session) -> None:
        if self._loaded:
            check_basis(self._loaded[0], session.basis, self.options.data)
            session.schedule.adopt(self._loaded[1])

    def current(self) -> Session:
        """A session for the present ranks, to ask but not to read from. A closed loader still has one."""
        session = self.session
        return session if session and (self._closed or session.ranks == self.ranks()) else self.open()

    def close(self) -> None:
        self._closed = True
        self.leave_run()
        self._close_session()

    def leave_run(self) -> None:
        if self.session:
            self.session.leave_run()

    def set_epoch(self, epoch: int) -> None:
        self._prepare_to_move()
        self.cursor.set_epoch(epoch)
        if self.sampler:
            self.sampler.move_to(epoch, asked=True)

    def state(self) -> tuple[StateBasis, Position]:
        session, position = self.current(), self.cursor.position
        basis = self._basis(session, position)
        if sampling := basis.sampling:
            sampling = self._resumed(position) or replace(
                sampling, batches=length_of(self.options.batch_sampler)
            )
        return replace(basis, sampling=sampling), session.schedule.fix(position)

    def load(self, basis: StateBasis, position: Position, *, remix: bool) -> None:
        """With `remix`, the state may have had other weights and sources."""

        def accept(session: Session) -> None:
            state = _remixed(basis, position, session) if remix else (basis, position)
            self._stand_at(*state, session)

        self._refuse_if_closed()
        options, present = under_rules(self.options, basis, position), self.session and self.session.grain
        if options.batching and position.grain and position.grain != present:
            options = replace(options, saved_grain=astuple(position.grain))
        if options is self.options:
            accept(self.open())
        else:  # the state's rules win, and may give other rows
            self._replace_session(options, accept)

    def skip(self, steps: int) -> None:
        session = self.open()
        if self.known_ranks() is None:
            raise unknown_rank()
        before = self.cursor.settled().position
        position = session.schedule.skipping(before, steps)
        basis = self._basis(session, before) if position.epoch == before.epoch else session.basis
        check.integer("The epoch that skip reaches", position.epoch, most=MAX_EPOCH)
        self._stand_at(basis, position, session)

    def _stand_at(self, basis: StateBasis, position: Position, session: Session) -> None:
        now = session.basis
        check_basis(basis, now, session.options.data)
        if (saved := basis.sampling) and (sampling := now.sampling):
            if self._may_grow_to(saved.world_size, sampling.replicas):
                sampling = replace(sampling, world_size=saved.world_size)  # `begin` has the last word
            check_sampling(saved, sampling)
        session.schedule.adopt(position)
        self._loaded = basis, position
        self._prepare_to_move()
        self.cursor.load(position)
        self.cursor.fit(session.schedule.adopt)
        if self.sampler:
            self.sampler.move_to(self.cursor.position.epoch, asked=False)

    def _prepare_to_move(self) -> None:
        self.leave_run()
        if self.sampler:
            self.sampler.forget()
        if self.session and self.session.peers and self.session.pid == os.getpid():
            self.session.peers.withdraw()

    def begin(self, session: Session, position: Position, *, read_ahead: bool) -> Run:
        """A sampler that is to skip batches is checked, now that the ranks and its epoch are final."""
        if not (self.sampler and (saved := self._resumed(position))):
            return session.begin(position, read_ahead=read_ahead)
        check_sampling(saved, session.basis.sampling)
        check_sampler_epoch(saved, position, epoch_of(self.options.batch_sampler))
        check_sampler_length(saved, length_of(self.options.batch_sampler))
        run = session.begin(position, read_ahead=read_ahead)
        try:
            check_sampler_start(saved, self.sampler.start_of(position.epoch, session.ranks[0]))
        except StateMismatch:
            session.drop_feed()
            self.sampler.forget()
            raise
        return run

    def start(self) -> None:
        session = self.open()
        if (session.run is None or session.run.finished) and self.known_ranks():
            if self.sampler:
                self.sampler.move_to(self.cursor.next_loop.epoch, asked=False)
            session.prepare(self.cursor.next_loop)

    def _basis(self, session: Session, position: Position) -> StateBasis:
        """The session's, with what a resume from here would need to know of the sampler."""
        basis, sampler = session.basis, self.sampler
        if not (basis.sampling and sampler and position.consumed and not position.finished):
            return basis
        epoch, start = sampler.began_in(position.epoch), sampler.start_of(position.epoch, session.ranks[0])
        return replace(basis, sampling=replace(basis.sampling, epoch=epoch, start=start))

    def _resumed(self, position: Position) -> Sampling | None:
        """What the loaded state says of its sampler, if this is its position and lies within an epoch."""
        within = position == self.cursor.loaded and position.consumed > 0 and not position.finished
        return self._loaded[0].sampling if self._loaded and within else None

    def _may_grow_to(self, world_size: int, sampler_replicas: int | None) -> bool:
        """Whether there is a sign that this many ranks have yet to join."""
        if self.served or self.options.rank is not None:
            return False
        ranks = self.known_ranks()
        return ranks is None or (ranks == (0, 1) and sampler_replicas == world_size)


def _remixed(basis: StateBasis, position: Position, session: Session) -> tuple[StateBasis, Position]:
    """A state, as one of the session's mix. For other data it stays as it is."""
    now, data = session.basis, session.options.data
    if not (
        position.remix or source_names(data) or basis.fingerprint["weights"] != now.fingerprint["weights"]
    ):
        return basis, position
    check_remixable(basis, position, now, data)
    return now, remixed(position, basis.rows, session.schedule.beginning(), now.rows)
