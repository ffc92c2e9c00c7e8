"""`--processes`: more copies of this server on the same port, each with a GIL of its own.

The kernel deals connections among them. Like replicas they share nothing, and when one ends they all do.
"""

import asyncio
import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable
from multiprocessing.connection import Connection, Pipe

from batchwire import Unavailable
from batchwire._shared.children import start_child
from batchwire_server.config.loading import Config
from batchwire_server.service.process.metrics import Figures

REPORT_S = 0.5


log = logging.getLogger(__name__)


class Sibling:
    """The first process's hold on another. `reading` has its latest metrics."""

    def __init__(self, config: Config) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            fds = [theirs.fileno()]
            self.process = start_child("batchwire_server.cli.serve", "sibling", fds, pass_fds=fds)
        self._pipe.send(config)
        self.reading: Figures = {}

    def follow(self, stop: Callable[[], object]) -> None:
        """Returns once it is serving. `stop` is called if it is told to shut down."""
        if not self._hear():
            raise Unavailable(f"A server process could not start (exit code {self.process.wait()}).")
        threading.Thread(target=self._watch, args=(stop,), name="sibling", daemon=True).start()

    def _hear(self) -> bool:
        try:
            self.reading = self._pipe.recv()
        except (EOFError, OSError):
            return False
        return True

    def _watch(self, stop: Callable[[], object]) -> None:
        while self._hear():
            pass
        if code := self.process.wait():
            log.error("Server process %d ended with code %d, so the others end too.", self.process.pid, code)
            os._exit(1)
        stop()


@contextlib.asynccontextmanager
async def started(config: Config, stop: asyncio.Event) -> AsyncIterator[list[Sibling]]:
    """All the processes but this one. They drain when it does."""
    loop, siblings = asyncio.get_running_loop(), [Sibling(config) for _ in range(config.processes - 1)]

    async def end_with_this_one() -> None:
        try:
            await stop.wait()
        finally:
            for sibling in siblings:
                sibling.process.terminate()
        for sibling in siblings:
            await asyncio.to_thread(sibling.process.wait)

    ending = asyncio.create_task(end_with_this_one())
    try:
        for sibling in siblings:
            await asyncio.to_thread(sibling.follow, lambda: loop.call_soon_threadsafe(stop.set))
        yield siblings
    finally:
        stop.set()
        await ending


def report(pipe: Connection, serving: threading.Event, read: Callable[[], Figures]) -> None:
    """In a sibling: once `serving`, send metrics for as long as the first process lives. Then shut down."""

    def send() -> None:
        serving.wait()
        with contextlib.suppress(OSError):
            while True:
                pipe.send(read())
                time.sleep(REPORT_S)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=send, name="report", daemon=True).start()
