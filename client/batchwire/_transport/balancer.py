"""Moves a running stream to a replica that has fewer.

Replicas do not know of each other, so each stream looks at them for itself. To move, it gives notice to its
own replica, has the new one make its next step while it still reads from the old, and only then reconnects.
Either replica refuses if others have moved meanwhile, and evened the loads.
"""

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from batchwire._shared.errors import Error, Unavailable
from batchwire._shared.wire import SERVICE, raise_failure
from batchwire._transport.channels import Endpoint
from batchwire._transport.evening import Bounds, fewest_moves, halfway
from batchwire._transport.forks import Interrupted
from batchwire._transport.replicas import Replicas
from batchwire._transport.watch import Watch
from batchwire.v1 import batchwire_pb2 as pb

TICK_S = 3.0
"""About how often names are resolved. The times below count these."""
LEAST_TICKS, MOST_TICKS = 3, 12
"""Between surveys while nothing is amiss. More with more load, so that no replica is asked too often."""
RANKS_A_TICK, MOST_STRIDE = 128, 5
"""The ranks of a larger job than the first skip ticks, up to the second, to spare the name server."""
PATIENT_SURVEYS = 3
"""If the loads stay uneven and unchanged for so many, the streams that should move are not going to."""
RESTING_TICKS = 5
"""After a move."""
SHUN_TICKS = 100
"""For a replica that cannot serve this stream, as when it sees other files."""
ANSWER_S = 2.0
HANDOVER_S = 5.0
QUICK_S, MOST_ROUNDS = 0.25, 6
"""A fast job may be in another window by the time the new replica is ready. So that is asked again, for where
the stream then stands, until it answers within the first or has been asked the second number of times."""

_jitter = random.SystemRandom()  # not the trainer's own generator
_PASSING = Unavailable, OSError, Interrupted


class Movable(Protocol):
    """What a balancer needs of its feed."""

    @property
    def endpoint(self) -> Endpoint | None:
        """The replica that it has heard from on its present connection."""

    def next_wanted(self) -> pb.PrepareRequest: ...

    def reconnect(self) -> None: ...


class Balancer:
    """A feed that can move has one. It works on a thread of its own, and no fault here fails a stream."""

    def __init__(
        self, feed: Movable, replicas: Replicas, closed: threading.Event, *, world_size: int, timeout_s: float
    ) -> None:
        self._stride = min(1 + world_size // RANKS_A_TICK, MOST_STRIDE)
        self.mover, self._moves = os.urandom(16), 0
        self._feed, self._replicas, self._closed, self._timeout_s = feed, replicas, closed, timeout_s
        self._cancel: Callable[[], Any] = lambda: None
        self._tick = self._survey_at = self._rest_until = 0
        self._known: list[Endpoint] = []
        self._shunned_until: dict[Endpoint, int] = {}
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
            with contextlib.suppress(*_PASSING, ValueError, grpc.FutureCancelledError):
                self._look()

    def _look(self) -> None:
        if self._tick % self._stride and self._tick < self._survey_at:
            return
        before, self._known = self._known, self._replicas.look()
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
            wanted = endpoint != own and self._tick >= self._shunned_until.get(endpoint, 0)
            if wanted and (answer := self._ask(endpoint)) and answer.replica not in seen:
                loads[endpoint] = answer.load
                seen.add(answer.replica)
        return loads

    def _ask(self, endpoint: Endpoint, leave_above: int | None = None) -> pb.BalanceResponse | None:
        request = pb.BalanceRequest(mover=self.mover, leave_above=leave_above).SerializeToString()
        if self._closed.is_set():
            return None
        with contextlib.suppress(Error, OSError), endpoint.channel(Watch(lambda: None)) as channel:
            balance: Any = channel.unary_unary(
                f"/{SERVICE}/Balance", response_deserializer=pb.BalanceResponse.FromString
            )
            call = balance.future(request, timeout=ANSWER_S, metadata=endpoint.metadata())
            self._cancel_with(call.cancel)
            return call.result()
        return None

    def _move(self, own: Endpoint, target: Endpoint, bounds: Bounds) -> None:
        moves = self._moves
        try:
            if (notice := self._ask(own, bounds.leave_above)) and notice.leaving:
                self._hand_over(own, target, bounds.arrive_below)
        except _PASSING:
            self._shunned_until[target] = self._tick + LEAST_TICKS
        except (Error, ValueError):
            self._shunned_until[target] = self._tick + SHUN_TICKS
        if self._moves == moves:
            self._ask(own)  # which takes the notice back
        else:
            self._uneven, self._rest_until = [], self._tick + RESTING_TICKS

    def _hand_over(self, own: Endpoint, target: Endpoint, arrive_below: int) -> None:
        watch, call = Watch(lambda: None), None
        with target.channel(watch) as channel:
            prepare: Any = channel.unary_stream(
                f"/{SERVICE}/Prepare", response_deserializer=pb.PrepareResponse.FromString
            )
            for _ in range(MOST_ROUNDS):
                request, began = self._feed.next_wanted(), time.monotonic()
                request.mover, request.arrive_below = self.mover, arrive_below
                latest = prepare(request.SerializeToString(), metadata=target.metadata())
                self._cancel_with(latest.cancel)
                if not self._becomes_ready(latest, watch):
                    break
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
                watch.heard_message()
                if self._feed.endpoint == target:
                    return
                if time.monotonic() > deadline:  # it fell back, and must not keep coming to try again
                    self._shunned_until[target] = self._tick + SHUN_TICKS
                    return

    def _becomes_ready(self, call: Any, watch: Watch) -> bool:
        """False if the replica declines."""
        ticks, moved_at = 0, time.monotonic()
        for response in call:
            watch.heard_message()
            if response.HasField("failure"):
                raise_failure(response.failure)
            if response.ready:
                return True
            if response.progress.ticks != ticks:
                ticks, moved_at = response.progress.ticks, time.monotonic()
            elif time.monotonic() - moved_at > self._timeout_s:
                raise TimeoutError
        return False

    def _cancel_with(self, cancel: Callable[[], Any]) -> None:
        self._cancel = cancel
        if self._closed.is_set():
            cancel()
