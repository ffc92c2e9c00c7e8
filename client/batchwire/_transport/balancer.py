"""Moves a running stream to a replica that has fewer streams.

Replicas do not know of each other, so each stream surveys them for itself. To move, it gives notice to its
own replica, has the new one make its next step while it still reads from the old, and only then reconnects.
Either replica refuses if other streams have moved meanwhile, and evened the loads.

Every move goes to a replica with at least two streams fewer, so no move is ever undone.
"""

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import grpc

from batchwire._shared.errors import Error, Unavailable
from batchwire._transport.channels import Endpoint, wait_for
from batchwire._transport.forks import Interrupted
from batchwire._transport.replicas import Replicas
from batchwire._transport.watchdog import Watchdog
from batchwire.v1 import batchwire_pb2 as pb

if TYPE_CHECKING:
    from batchwire._transport.feed import Feed

TICK_S = 3.0
"""A tick is about how often names are resolved. The times below are counted in ticks."""
LEAST_TICKS, MOST_TICKS = 3, 12
"""The ticks between surveys while loads are even. They grow with the load, to spare the replicas."""
RANKS_A_TICK, MOST_STRIDE = 128, 5
"""To spare the name server, a large job acts on every n-th tick, with n growing with its ranks."""
PATIENT_SURVEYS = 3
"""If the loads stay uneven and unchanged for so many, the streams that should move are not going to."""
RESTING_TICKS = 5
"""How long a stream stays where it is after a move."""
AVOID_TICKS = 100
"""How long a replica is avoided if it cannot serve this stream, as when it sees other files."""
ANSWER_S = 2.0
HANDOVER_S = 5.0
QUICK_S, MOST_ROUNDS = 0.25, 6
"""The new replica is asked again until it is ready within `QUICK_S`, up to `MOST_ROUNDS` times.

A fast job may otherwise be in another window by the time that the replica has loaded the first.
"""

_jitter = random.SystemRandom()  # not the trainer's own generator
_TRANSIENT = Unavailable, OSError, Interrupted


class Bounds(NamedTuple):
    """A stream may leave a replica whose load is above the first, for one whose load is below the second."""

    leave_above: int
    arrive_below: int


def fewest_moves(loads: Sequence[int]) -> Bounds:
    """Bounds by which the loads end within one of each other, with no stream moving twice.

    Streams above the mean, rounded up, must move in any case, so they go first. Likewise the replicas below
    the mean, rounded down, are the first to be filled.
    """
    low, high = sum(loads) // len(loads), -(-sum(loads) // len(loads))
    if min(loads) < low:
        return Bounds(high if max(loads) > high else low, low)
    return Bounds(high, high)


def halfway(own: int, least: int) -> Bounds:
    """Looser bounds, for when the streams that should move cannot, as with iterables and Flight."""
    return Bounds(-(-(own + least) // 2), (own + least) // 2)


class Balancer:
    """Rebalances one feed, on a thread of its own. No fault here fails the stream."""

    def __init__(
        self,
        feed: "Feed[Any]",
        replicas: Replicas,
        closed: threading.Event,
        *,
        world_size: int,
        timeout_s: float,
    ) -> None:
        self._stride = min(1 + world_size // RANKS_A_TICK, MOST_STRIDE)
        self.mover, self._moves = os.urandom(16), 0
        self._feed, self._replicas, self._closed, self._timeout_s = feed, replicas, closed, timeout_s
        self._cancel: Callable[[], Any] = lambda: None
        self._tick = self._survey_at = self._rest_until = 0
        self._known: list[Endpoint] = []
        self._avoided_until: dict[Endpoint, int] = {}
        self._uneven: list[dict[Endpoint, int]] = []
        """The latest surveys in a row that found a reason to move."""
        self._thread = threading.Thread(target=self._run, name="batchwire", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self, wait_s: float) -> None:
        """Called once `closed` is set."""
        self._cancel()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(wait_s)

    def _run(self) -> None:
        while not self._closed.wait(TICK_S * _jitter.uniform(0.5, 1.5)):
            self._tick += 1
            with contextlib.suppress(*_TRANSIENT, ValueError, grpc.FutureCancelledError):
                self._consider_moving()

    def _consider_moving(self) -> None:
        if self._tick % self._stride and self._tick < self._survey_at:
            return
        before, self._known = self._known, self._replicas.resolve()
        own = self._feed.endpoint
        if own is None or self._known == [own] or (self._known == before and self._tick < self._survey_at):
            return
        loads = self._survey(own)
        self._survey_at = self._tick + min(max(loads.get(own, 0) // 3, LEAST_TICKS), MOST_TICKS)
        if own not in loads or loads[own] - min(loads.values()) < 2:
            self._uneven = []
            return
        self._survey_at = self._tick + 1
        self._uneven = [*self._uneven[-PATIENT_SURVEYS:], loads]
        # The first sight of it may be of a job whose ranks are still connecting, or ending.
        if len(self._uneven) < 2 or self._tick < self._rest_until:
            return
        stuck = self._uneven.count(loads) > PATIENT_SURVEYS
        bounds = halfway(loads[own], min(loads.values())) if stuck else fewest_moves(list(loads.values()))
        targets = [endpoint for endpoint, load in loads.items() if load < bounds.arrive_below]
        if targets and loads[own] > bounds.leave_above:
            self._move(own, _jitter.choice(targets), bounds)

    def _survey(self, own: Endpoint) -> dict[Endpoint, int]:
        """The load of each replica that answers. Empty if this stream's own does not know it."""
        answer = self._ask(own)
        if not (answer and answer.here):  # a proxy stands for several
            return {}
        loads, seen = {own: answer.load}, {answer.replica}
        for endpoint in self._known:
            wanted = endpoint != own and self._tick >= self._avoided_until.get(endpoint, 0)
            if wanted and (answer := self._ask(endpoint)) and answer.replica not in seen:
                loads[endpoint] = answer.load
                seen.add(answer.replica)
        return loads

    def _ask(self, endpoint: Endpoint, leave_above: int | None = None) -> pb.BalanceResponse | None:
        request = pb.BalanceRequest(mover=self.mover, leave_above=leave_above)
        if self._closed.is_set():
            return None
        with contextlib.suppress(Error, OSError), endpoint.channel() as channel:
            call = endpoint.start_unary(channel, "Balance", request, ANSWER_S)
            self._cancel_with(call.cancel)
            return call.result()
        return None

    def _move(self, own: Endpoint, target: Endpoint, bounds: Bounds) -> None:
        moves = self._moves
        try:
            if (notice := self._ask(own, bounds.leave_above)) and notice.leaving:
                self._hand_over(own, target, bounds.arrive_below)
        except _TRANSIENT:
            self._avoided_until[target] = self._tick + LEAST_TICKS
        except (Error, ValueError):
            self._avoided_until[target] = self._tick + AVOID_TICKS
        if self._moves == moves:
            self._ask(own)  # which takes the notice back
        else:
            self._uneven, self._rest_until = [], self._tick + RESTING_TICKS

    def _hand_over(self, own: Endpoint, target: Endpoint, arrive_below: int) -> None:
        watchdog, call = Watchdog(lambda: None), None
        with target.channel(watchdog) as channel:
            for _ in range(MOST_ROUNDS):
                request, began = self._feed.next_wanted(), time.monotonic()
                request.mover, request.arrive_below = self.mover, arrive_below
                latest = target.start_streaming(channel, "Prepare", request)
                self._cancel_with(latest.cancel)
                if not wait_for("ready", latest, lambda _: watchdog.heard_message(), self._timeout_s):
                    break  # The replica has declined.
                if call is not None:
                    call.cancel()
                call = latest
                if time.monotonic() - began < QUICK_S or self._feed.next_wanted().span == request.span:
                    break
            if call is None or self._feed.endpoint != own:
                return
            self._cancel_with(call.cancel)
            self._replicas.move_to(target)
            self._feed.reconnect()
            self._moves += 1
            # The call keeps the stream's place, and its window in memory, until the stream is there.
            deadline = time.monotonic() + HANDOVER_S
            for _ in call:
                watchdog.heard_message()
                if self._feed.endpoint == target:
                    return
                if time.monotonic() > deadline:  # it fell back, and must not keep coming to try again
                    self._avoided_until[target] = self._tick + AVOID_TICKS
                    return

    def _cancel_with(self, cancel: Callable[[], Any]) -> None:
        self._cancel = cancel
        if self._closed.is_set():
            cancel()
