"""The child process that runs a shared server's rows through the ops that stay on this host.

`batchwire_server.engine.finisher` is its side. Each thread that has work for it opens a channel of its own.
"""

import contextlib
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchwire._shared.children import start_child
from batchwire._shared.children.channel import POLL_S, Channel, Mailbox, new_shared_file
from batchwire._shared.errors import DataError, Unavailable
from batchwire._shared.wire import error_of
from batchwire._transport.embedded import EXIT_WAIT_S, Code
from batchwire._transport.forks import held_off, keep_from_children
from batchwire.v1 import batchwire_pb2 as pb

ATTEMPTS = 3
"""A process that dies is replaced, until so many in a row have."""
MOVED_ON = "The loader was closed, or moved on, during this wait."

Packet = tuple[pb.Chunk, np.ndarray]
"""A chunk and its body."""
FirstRow = Callable[[int, int], Packet]
"""Fetches a row from the server, given its dataset's number and its own."""


class FinisherLink:
    """One thread's channel to a finisher. It raises `OSError` or `EOFError` if that has died."""

    def __init__(self, control: socket.socket, timeout_s: float, given_up: Callable[[], bool]) -> None:
        ours, theirs = map(keep_from_children, socket.socketpair())
        outbox, inbox = Mailbox(new_shared_file()), Mailbox(new_shared_file())
        self._channel = Channel(ours, outbox=outbox, inbox=inbox, idle=self._idle)
        self._timeout_s, self._given_up, self._idle_polls = timeout_s, given_up, 0
        try:
            with theirs:
                socket.send_fds(control, [b"+"], [theirs.fileno(), outbox.fd, inbox.fd])
        except OSError:
            self.close()
            raise

    def ask(self, request: tuple[Any, ...], bulk: np.ndarray | None = None) -> tuple[Any, np.ndarray]:
        """The answer, and its bulk, which is good until the next call."""
        if bulk is not None:
            self._channel.outbox.view(len(bulk))[:] = bulk
        self._channel.send(request, 0 if bulk is None else len(bulk))
        while True:
            self._idle_polls = 0
            answer, data = self._channel.receive()
            if answer[0] == "failed":
                raise error_of(pb.Failure.FromString(answer[1]))
            if answer[0] != "alive":
                return answer, data
            self._idle()

    def close(self) -> None:
        """The finisher then drops whatever it was doing for this link."""
        self._channel.close()

    def _idle(self) -> None:
        """Silence is counted in polls, so that time spent suspended is not held against the Map."""
        if self._given_up():
            raise RuntimeError(MOVED_ON)
        self._idle_polls += 1
        if self._idle_polls * POLL_S > self._timeout_s:
            raise Unavailable(
                f"No progress from the Map workers on this host for {self._timeout_s:g} s. "
                "Check that the function is not stuck, or raise Server(timeout_s=...)."
            )


class Finisher:
    """A session has one if its server is shared and it has Map functions. Any thread may ask it for a link.

    The process starts with the first link, and again if it has died.
    """

    def __init__(
        self,
        rest: Sequence[pb.Dataset],
        names: Sequence[str],
        code: Sequence[Code],
        first_rows: Callable[[], contextlib.AbstractContextManager[FirstRow]],
        *,
        cwd: str,
        timeout_s: float,
    ) -> None:
        """`rest` has the ops that are left of each dataset. `names` names the datasets, in a named mix."""
        self._rest, self._names, self._code, self._first_rows = rest, names, code, first_rows
        self._cwd, self._timeout_s = cwd, timeout_s
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._bound = self._closed = False
        self._starting = threading.Lock()
        self._columns: pb.Plan | None = None
        self._fetched: dict[tuple[int, int], Packet] = {}
        """First rows, kept so that binding again takes no second stream."""
        self._with_rows: list[int] = []
        """The datasets whose first rows can be asked for."""

    def complete(self, plan: pb.Plan) -> pb.Plan:
        """The server's plan, with the columns that the rest of the ops make."""
        self.resume(plan)
        for _ in range(ATTEMPTS):
            with contextlib.suppress(OSError, EOFError):
                self.link(lambda: False).close()
                break
        else:
            raise self.died()
        assert self._columns is not None
        plan.MergeFrom(self._columns)
        return plan

    def resume(self, plan: pb.Plan, earlier: "Finisher | None" = None) -> None:
        """Go on from a plan, which an earlier session's finisher may have completed."""
        if earlier:
            self._fetched = dict(earlier._fetched)
        sizes = [source.rows for source in plan.sources] or [plan.rows] * len(self._rest)
        if plan.kind != pb.PLAN_KIND_ITERABLE:
            self._with_rows = [number for number, rows in enumerate(sizes) if rows]
        if plan.columns:
            self._columns = pb.Plan(columns=plan.columns, arrow_schema=plan.arrow_schema)

    def link(self, given_up: Callable[[], bool]) -> FinisherLink:
        with self._starting:
            running = self._bound and self._child and self._child[0].poll() is None
            control = self._child[1] if running and self._child else self._start()
            link = FinisherLink(control, self._timeout_s, lambda: self._closed or given_up())
            try:
                if not running:
                    self._bind(link)
            except BaseException:
                link.close()
                raise
            return link

    def died(self) -> Unavailable:
        return Unavailable(
            "The process that runs the ops from Map on has died, perhaps for lack of memory. "
            "If it had an error, that is printed above."
        )

    def close(self) -> None:
        self._closed = True
        self._stop(EXIT_WAIT_S)

    def _start(self) -> socket.socket:
        self._stop(0)
        with held_off():  # as for the embedded server
            if self._closed:
                raise RuntimeError("The loader is closed.")
            control, theirs = map(keep_from_children, socket.socketpair())
            with theirs:
                process = start_child(
                    "batchwire_server.engine.finisher.process",
                    "main",
                    [theirs.fileno(), os.getpid()],
                    pass_fds=[theirs.fileno()],
                    cwd=self._cwd if os.path.isdir(self._cwd) else None,
                )
            self._child, self._bound = (process, control), False
        return control

    def _bind(self, link: FinisherLink) -> None:
        code = [(item.name, item.workers, item.pickled) for item in self._code]
        rest = [pb.Data(dataset=dataset).SerializeToString() for dataset in self._rest]
        answer, _ = link.ask(("open", code, rest, list(self._names), self._with_rows))
        with self._first_rows() as first_row:
            while answer[0] == "first row":
                if (wanted := answer[1:]) not in self._fetched:
                    self._fetched[wanted] = first_row(*wanted)
                chunk, body = self._fetched[wanted]
                answer, _ = link.ask((chunk.SerializeToString(),), body)
        found, before = pb.Plan.FromString(answer[1]), self._columns
        if before and (found.columns, found.arrow_schema) != (before.columns, before.arrow_schema):
            raise DataError("Map's function gives other columns than it did when the dataset was opened.")
        self._columns, self._bound = found, True

    def _stop(self, wait_s: float) -> None:
        child, self._child = self._child, None
        if child:
            process, control = child
            with contextlib.suppress(OSError), control:
                control.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(wait_s)
            process.kill()
            process.wait()
