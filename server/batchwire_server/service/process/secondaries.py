"""`--processes`: secondary copies of this server on the same port, each with a GIL of its own.

The kernel deals connections among them. They share no cache, and when one ends they all do. The primary
process counts the streams for them all, and passes reloaded configs on.
"""

import asyncio
import contextlib
import functools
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
from batchwire_server.service.replica.pipe_rpc import PipeRpc
from batchwire_server.service.replica.registry import StreamRegistry

REPORT_S = 0.5


log = logging.getLogger(__name__)


class Secondary:
    """The primary process's handle on a secondary. `figures` has its latest metrics."""

    def __init__(self, config: Config, registry: StreamRegistry, stop: Callable[[], object]) -> None:
        """`stop` is called if it is told to shut down."""
        pipe, theirs = Pipe()
        with theirs:
            fds = [theirs.fileno()]
            self.process = start_child("batchwire_server.cli.serve", "secondary", fds, pass_fds=fds)
        self.figures: Figures = {}
        self._stop, self._settled = stop, threading.Event()
        pipe.send(config)
        self.rpc = PipeRpc(pipe, {**registry.methods, "report": self._hear}, self._ended)

    def wait_until_serving(self) -> None:
        self._settled.wait()
        if not self.figures:
            raise Unavailable(f"A server process could not start (exit code {self.process.wait()}).")

    def _hear(self, figures: Figures) -> None:
        self.figures = figures
        self._settled.set()

    def _ended(self) -> None:
        self._settled.set()
        if not self.figures:
            return
        if code := self.process.wait():
            log.error("Server process %d ended with code %d, so the others end too.", self.process.pid, code)
            os._exit(1)
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._stop()


@contextlib.asynccontextmanager
async def started(
    config: Config, registry: StreamRegistry, stop: asyncio.Event
) -> AsyncIterator[list[Secondary]]:
    """Starts the secondaries, and gives them once they are serving. They drain when this process does."""
    stop_soon = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, stop.set)
    secondaries = [Secondary(config, registry, stop_soon) for _ in range(config.processes - 1)]
    registry.secondaries = [secondary.rpc for secondary in secondaries]

    async def end_with_this_one() -> None:
        try:
            await stop.wait()
        finally:
            for secondary in secondaries:
                secondary.process.terminate()
        for secondary in secondaries:
            await asyncio.to_thread(secondary.process.wait)

    ending = asyncio.create_task(end_with_this_one())
    try:
        for secondary in secondaries:
            try:
                await asyncio.to_thread(secondary.wait_until_serving)
            except Unavailable:
                if not stop.is_set():  # else it was told to end before it could start
                    raise
        yield secondaries
    finally:
        stop.set()
        await ending


def join(
    pipe: Connection,
    registry: StreamRegistry,
    reload: Callable[[Config], None],
    serving: threading.Event,
    read: Callable[[], Figures],
) -> None:
    """In a secondary: answers the primary, sends it metrics once `serving`, and shuts down when it ends."""
    methods = {**registry.methods, "reload": lambda config: asyncio.to_thread(reload, config)}
    primary = registry.primary = PipeRpc(pipe, methods, lambda: os.kill(os.getpid(), signal.SIGTERM))

    def send() -> None:
        serving.wait()
        with contextlib.suppress(Unavailable):
            while True:
                primary.call("report", read()).result()
                time.sleep(REPORT_S)

    threading.Thread(target=send, name="report", daemon=True).start()
