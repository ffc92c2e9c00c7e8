"""What one loader compares with the other ranks' loaders, and when.

- At its first step: its files and settings, with loaders of the same dataset as written.
- At the second step of its first loop: the same, with loaders that name other datasets, as when each rank is
  given its own list of files.
- At the second step of an epoch: where it began, and whether another rank has left that epoch early.

A rank may peek by itself, which is why the last two wait for a second step.

The ranks' runs, each of which reads all or part of one epoch, are matched by their numbers. `set_epoch` and a
loaded state *withdraw* the runs that were left since an epoch last ended, whose numbers are then used again.
So a rank may also look at several steps by itself, if it moves the loader afterwards.
"""

from __future__ import annotations

import json
import os
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from batchwire._loader.options import Options
from batchwire._loader.peers.store import Store
from batchwire._loader.saving.state import StateBasis
from batchwire._shared.data.dataset import Mix
from batchwire._shared.errors import RanksDisagree
from batchwire._shared.position import Position, short_hash

STORE_WAIT_S = 0.5
"""How long a step lets the store take. A slower store's answer stops a later step."""

Note = dict[str, str]
"""What ranks must agree on. Each value is worded to follow "with" in the error."""

_ALONE = "A loader that is not shared among the ranks should have rank=0 and world_size=1."
_SAME_FILES = (
    "Give every rank the whole dataset, since the loader shares the rows out. If a folder is still growing, "
    "read it through a manifest from `batchwire index`."
)
_SAME_SETTINGS = "Give every rank the same arguments, load the same state on all, and set the same epoch."

_counts: Counter[str] = Counter()
"""How many notes this process has left under each key."""


class Peers:
    """Compares one loader with the other ranks' in its process group. The trainer's thread calls it."""

    def __init__(
        self, store: Store, options: Options, basis: StateBasis, *, group: tuple[int, int], world_size: int
    ) -> None:
        """`group` is this process's rank in the group and the group's size, which the loader's may not be."""
        self._store, self._rank, self._options, self._basis = store, group[0], options, basis
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives its workers
        # A job's training and validation loaders may share a dataset, so each kind is counted apart.
        self._kind = f"batchwire/{short_hash([basis.shuffle, basis.batch_sampler, world_size, restart])}"
        self._spans_group = world_size == group[1] and not basis.batch_sampler
        self._epochs_differ = (basis.shuffle or isinstance(options.data, Mix)) and not basis.batch_sampler
        self._note: Note = {}
        self._dataset = self._loader = ""
        """The keys of its dataset and, from its first second step, of this loader."""
        self._runs = self._settled = 0
        """How many runs stand, and how many of those can no longer be withdrawn."""
        self._turn = 0
        """Counts withdrawals and ends of epochs. A withdrawal names the turn whose notes it takes back."""
        self._slots: Counter[int] = Counter()
        """For each run's number, how many of the notes left under it this rank has gone past."""
        self._left: set[tuple[int, int]] = set()
        """The epochs that this rank has left early since one last ended, with the rows then consumed."""
        self._left_by: tuple[int, int, int] | None = None
        """A rank that has left the present epoch early, the epoch, and the rows that were then consumed."""
        self._answers: list[Future[str | None]] = []

    def first_step(self, description: bytes, own: Position) -> None:
        """`own` has the lanes and the grain that this loader's own arguments give."""
        options, basis = self._options, self._basis
        extras = {"batches_per_step": options.batches_per_step > 1, "drop_last": options.drop_last}
        self._note = {
            "files": f"{basis.rows:,} rows (fingerprint {short_hash([basis.fingerprint, basis.given])})",
            "seed": f"seed={options.seed}",
            "batch": f"batch_size={options.batching or options.batch_size or 1}"
            + "".join(f" and {name}={getattr(options, name)}" for name, given in extras.items() if given),
            "grain": _spelt_grain(own),
        }
        self._dataset = f"{self._kind}/{short_hash(description.hex())}"
        key = f"{self._dataset}/{options.rules}"
        self._ask(partial(self._match, key, _count(key), self._note))

    def second_step(self, origin: Position) -> None:
        """Called at the second step of a loop that began at `origin`, and as each later epoch begins."""
        if not self._loader:
            key = f"{self._dataset}/{short_hash([self._note[part] for part in ('seed', 'batch')])}"
            self._loader = f"{key}/loader/{_count(key)}"
            self._compare_with_other_datasets()
        self._left_by = None
        self._runs += 1
        if self._epochs_differ or (self._runs, self._turn) == (1, 0):
            self._ask(partial(self._compare_start, self._runs, self._turn, origin))

    def check(self, position: Callable[[], Position]) -> None:
        """Before each step. Raises ValueError, now and at every later step, if a disagreement is known."""
        if self._answers:
            self._answers = [answer for answer in self._answers if not answer.done() or answer.result()]
            for answer in self._answers:
                if answer.done() and (problem := answer.result()):
                    raise RanksDisagree(problem)
        if left_by := self._left_by:
            rank, epoch, consumed = left_by
            if (now := position()).epoch == epoch and now.consumed >= consumed:
                raise RanksDisagree(_left_early(rank, epoch, consumed))

    def finish_epoch(self, epoch: int) -> None:
        if self._loader and self._epochs_differ:
            self._ask(partial(self._tell, f"{self._loader}/{self._runs}/finished/{epoch}", str(self._rank)))
        self._settled, self._turn, self._left_by = self._runs, self._turn + 1, None
        self._left.clear()

    def leave_epoch(self, position: Position) -> None:
        """A new loop has moved on to the next epoch, from the middle of this one."""

        def tell(key: str, turn: int) -> str | None:
            note = json.dumps([self._rank, turn, position.consumed])
            first, _, consumed = json.loads(self._store.claim(f"{key}/left/{position.epoch}", note))
            if first != self._rank and consumed == position.consumed:  # Whoever ended it did so after a move.
                return None
            finished = self._store.get(f"{key}/finished/{position.epoch}")
            return finished and _left_early(self._rank, position.epoch, position.consumed)

        if self._loader and self._epochs_differ:
            self._left.add((position.epoch, position.consumed))
            self._ask(partial(tell, f"{self._loader}/{self._runs}", self._turn))

    def withdraw(self) -> None:
        """The user has moved the loader, so the loops that were left no longer say where this rank stands."""
        if self._runs > self._settled:
            self._ask(partial(self._tell, self._withdrawal(self._rank, self._turn), "1"))
            self._runs, self._turn, self._left_by = self._settled, self._turn + 1, None

    def _withdrawal(self, rank: int, turn: int) -> str:
        return f"{self._loader}/withdrawn/{rank}/{turn}"

    def _compare_with_other_datasets(self) -> None:
        if not self._spans_group:
            return
        if _count(self._kind) == 1:
            self._ask(partial(self._match, f"{self._kind}/first", 1, self._note))
        else:  # for a rank that is behind, and begins with this one
            self._ask(partial(self._leave, f"{self._kind}/first", self._note))
        key, files = f"{self._kind}/files", self._note["files"]
        if _count(f"{key}/{files}") == 1:
            self._ask(partial(self._match, key, _count(key), {"files": files}))

    def _ask(self, question: Callable[[], str | None]) -> None:
        """Runs a comparison on another thread, since a store may hang. It returns any error's message."""
        answer: Future[str | None] = Future()

        def ask() -> None:
            try:
                answer.set_result(question())
            except Exception:  # a store that has gone, or that lacks a method
                answer.set_result(None)

        threading.Thread(target=ask, name="batchwire-peers", daemon=True).start()
        if all(earlier.done() for earlier in self._answers):  # else the store is slow, and not worth a wait
            wait([answer], STORE_WAIT_S)
        self._answers.append(answer)

    def _tell(self, key: str, value: str) -> None:
        self._store.claim(key, value)

    def _leave(self, key: str, note: Note) -> None:
        self._tell(f"{key}/rank/{self._rank}/{short_hash(note)}", "1")

    def _match(self, key: str, number: int, note: Note) -> str | None:
        """Leave this rank's nth note under a key.

        A rank may have several loaders, and may be ahead of the others. So the note is compared only with
        ranks that have left n notes too, and any one of theirs may match. To keep to a few requests on any
        number of ranks, it looks at just two: the first to leave an nth note, and the first to differ.
        """
        store, digest, signed = self._store, short_hash(note), json.dumps([self._rank, note])
        self._leave(key, note)

        def disagreement(entry: str | None) -> str | None:
            other, theirs = json.loads(entry or signed)
            if theirs == note or store.get(f"{key}/rank/{other}/{digest}"):
                return None
            return _describe(self._rank, note, other, theirs)

        if problem := disagreement(store.claim(f"{key}/first/{number}", signed)):
            self._tell(f"{key}/odd/{number}", signed)
            return problem
        return disagreement(store.get(f"{key}/odd/{number}"))

    def _compare_start(self, run: int, turn: int, origin: Position) -> str | None:
        store, key = self._store, f"{self._loader}/{run}"
        if left := store.get(f"{key}/left/{origin.epoch}"):
            other, their_turn, consumed = json.loads(left)
            if (origin.epoch, consumed) not in self._left and not store.get(
                self._withdrawal(other, their_turn)
            ):
                self._left_by = other, origin.epoch, consumed
        drawn = f" (draw {origin.first_draw + origin.consumed:,})" if origin.first_draw else ""
        note = {
            "place": f"epoch {origin.epoch}, from step {origin.step}{drawn}",
            "grain": _spelt_grain(origin),
        }
        signed = json.dumps([self._rank, turn, note])
        while True:  # It ends at the latest where this rank's own note is the first.
            self._slots[run] += 1
            other, their_turn, theirs = json.loads(store.claim(f"{key}/start/{self._slots[run]}", signed))
            if theirs == note:
                return None
            if not store.get(self._withdrawal(other, their_turn)):
                return _describe(self._rank, note, other, theirs)


def _count(key: str) -> int:
    _counts[key] += 1
    return _counts[key]


def _spelt_grain(position: Position) -> str:
    lanes = f"lanes={position.lanes.count}" if position.lanes else "no lanes"
    if not (grain := position.grain):
        return lanes
    remote = (
        " (those of remote data)" if grain.coarse and not (grain.block_rows and grain.window_rows) else ""
    )
    return f"block_rows={grain.block_rows}, window_rows={grain.window_rows}{remote} and {lanes}"


def _describe(rank: int, mine: Note, other: int, theirs: Note) -> str:
    parts = [part for part in mine if mine[part] != theirs[part]]
    here, there = (", ".join(note[part] for part in parts) for note in (mine, theirs))
    return (
        f"Ranks disagree: rank {rank} reads with {here}, and rank {other} with {there}. Rows would be "
        f"repeated or lost. {_SAME_FILES if 'files' in parts else _SAME_SETTINGS} {_ALONE}"
    )


def _left_early(rank: int, epoch: int, consumed: int) -> str:
    return (
        f"Ranks disagree: rank {rank} left epoch {epoch} after {consumed:,} rows and began the next, while "
        "another rank read on in it. Rows would be repeated or lost. Leave a loop at the same step on every "
        f"rank, or call set_epoch on all of them before the next. {_ALONE}"
    )
