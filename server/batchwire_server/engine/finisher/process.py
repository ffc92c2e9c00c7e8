"""Where a finisher starts, and how it answers its parent. `batchwire._loader.code` is the other side.

Each byte on the control socket brings the descriptors of a new channel, which gets a thread. A request is
"open" or "finish", and its answer "done" or "failed". Before the answer may come any number of "alive" and,
on opening, requests for a "first row". The process ends when the control socket or the parent does.
"""

import contextlib
import logging
import os
import socket
import threading
from typing import Any

import numpy as np

from batchwire import Error
from batchwire._shared.children.channel import Channel, Mailbox
from batchwire._shared.data.dataset import as_dataset
from batchwire._shared.errors import InvalidRequest
from batchwire._shared.wire import FAILURES, data_from_message
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import allocator
from batchwire_server.base.progress import Cancelled, Progress
from batchwire_server.base.rows import RowContext
from batchwire_server.engine.finisher.finishing import Finishing
from batchwire_server.engine.finisher.received import FirstRow
from batchwire_server.engine.streaming.unfinished import read_unfinished
from batchwire_server.python import Code, CodeRegistry

POLL_S = 0.25

log = logging.getLogger(__name__)


def main(control_fd: int, parent: int) -> None:
    allocator.tune()
    control, process = socket.socket(fileno=control_fd), FinisherProcess()
    control.set_inheritable(False)
    control.settimeout(POLL_S)
    try:
        while os.getppid() == parent:
            process.report_progress()
            with contextlib.suppress(TimeoutError):
                if not (fds := socket.recv_fds(control, 1, 3)[1]):
                    break
                process.add_link(*fds)
    finally:
        try:
            process.code.close()
        finally:
            os._exit(0)


class FinisherProcess:
    """What the threads of a finisher share."""

    def __init__(self) -> None:
        self.code = CodeRegistry()
        self.finishing = Finishing(self.code, [], [])
        self.links: set[ParentLink] = set()

    def add_link(self, link_fd: int, inbox_fd: int, outbox_fd: int) -> None:
        for fd in link_fd, inbox_fd, outbox_fd:
            os.set_inheritable(fd, False)
        channel = Channel(socket.socket(fileno=link_fd), outbox=Mailbox(outbox_fd), inbox=Mailbox(inbox_fd))
        self.links.add(link := ParentLink(self, channel))
        threading.Thread(target=link.serve, name="link", daemon=True).start()

    def report_progress(self) -> None:
        for link in self.links.copy():
            link.report_progress()


class ParentLink:
    """Answers one channel's requests, on a thread of its own. Its outbox is the segment of each body."""

    def __init__(self, process: FinisherProcess, channel: Channel) -> None:
        self._process, self._channel = process, channel
        self._progress, self._reported = Progress(), 0
        self._working = False
        """While it is, the parent only listens, so anything from it is the channel's end."""
        self._lock = threading.Lock()
        self.array = np.empty(0, np.uint8)

    def serve(self) -> None:
        with contextlib.suppress(EOFError, OSError, Cancelled):
            while True:
                (method, *arguments), bulk = self._receive()
                self._send(*self._answer(method, arguments, bulk))
        with self._lock:
            self._working = False
            self._process.links.remove(self)
            self._channel.close()

    def report_progress(self) -> None:
        """From the main thread."""
        with self._lock, contextlib.suppress(OSError):
            if self._working and self._channel.has_message():
                self._progress.cancelled = True
            elif self._working and self._reported != self._progress.ticks:
                self._reported = self._progress.ticks
                self._channel.send(("alive",))

    def acquire(self, nbytes: int, working_bytes: int) -> "ParentLink":
        self.fit(self, nbytes)
        return self

    def fit(self, segment: "ParentLink", nbytes: int) -> None:
        self.array = self._channel.outbox.view(nbytes)

    def _answer(self, method: str, arguments: list[Any], bulk: np.ndarray) -> tuple[Any, int]:
        try:
            if method == "open":
                return ("done", self._open(*arguments).SerializeToString()), 0
            given, rank, world_size = pb.Chunk.FromString(arguments[0]), *arguments[1:]
            context = RowContext(np.empty(0, np.uint64), self._progress, given.epoch, rank, world_size)
            chunk = self._process.finishing.finish(given, bulk, context, self)
            return ("done", chunk.SerializeToString()), chunk.body_bytes
        except (Cancelled, EOFError):
            raise
        except Exception as error:
            return ("failed", _failure(error).SerializeToString()), 0

    def _open(
        self, code: list[Any], datasets: list[bytes], names: list[str], with_rows: list[int]
    ) -> pb.Plan:
        process = self._process
        for name, workers, pickled in code:
            process.code.add(name, Code("map", pickled=pickled, workers=workers))
        specs = [as_dataset(data_from_message(pb.Data.FromString(data))) for data in datasets]
        process.finishing = Finishing(process.code, specs, names)
        return process.finishing.open(with_rows, self._first_row, self._progress) if with_rows else pb.Plan()

    def _first_row(self, dataset: int, row: int) -> FirstRow:
        self._send(("first row", dataset, row), 0)
        (message,), body = self._receive()
        chunk = pb.Chunk.FromString(message)
        return FirstRow(read_unfinished(chunk, body.copy())[1][0], chunk.bad[0].cause if chunk.bad else "")

    def _receive(self) -> tuple[Any, np.ndarray]:
        received = self._channel.receive()
        self._working = True
        return received

    def _send(self, message: Any, bulk: int) -> None:
        with self._lock:
            self._working = False
            self._channel.send(message, bulk)


def _failure(error: Exception) -> pb.Failure:
    if not isinstance(error, Error | InvalidRequest):
        log.error("A finisher failed.", exc_info=error)
        return pb.Failure(
            message=f"The ops on this host failed with {error!r}. This is a fault in Batchwire."
        )
    kind = next((kind for kind, known in FAILURES.items() if isinstance(error, known)), None)
    return pb.Failure(kind=kind, message=str(error).encode(errors="backslashreplace").decode())
