"""Calls between the primary process of `--processes` and a secondary, over their private pipe."""

import asyncio
import contextlib
import inspect
import itertools
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from batchwire import Unavailable

_ENDED = "Another process of the server has ended."


class _Request(NamedTuple):
    number: int
    method: str
    arguments: tuple[Any, ...]


class _Response(NamedTuple):
    number: int
    result: Any
    failed: bool = False


class PipeRpc:
    """One end of the pipe. Make it on the event loop, where its `methods` begin in the order called.

    Any thread may call it. It has a thread for each direction, so a frozen peer blocks nobody.
    """

    def __init__(
        self, pipe: Connection, methods: Mapping[str, Callable[..., Any]], on_end: Callable[[], object]
    ) -> None:
        self._pipe, self._methods, self._on_end = pipe, methods, on_end
        self._loop, self._numbers = asyncio.get_running_loop(), itertools.count()
        self._outbox: queue.SimpleQueue[_Request | _Response] = queue.SimpleQueue()
        self._waiting: dict[int, Future[Any]] = {}
        self._ended = False
        for work in self._send, self._receive:
            threading.Thread(target=work, name="pipe", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        number = next(self._numbers)
        future = self._waiting[number] = Future[Any]()
        self._outbox.put(_Request(number, method, arguments))
        if self._ended:
            self._settle(_Response(number, Unavailable(_ENDED), failed=True))
        return future

    async def ask(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.call(method, *arguments))

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._pipe.send(self._outbox.get())

    def _receive(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if isinstance(message := self._pipe.recv(), _Response):
                    self._settle(message)
                elif not self._loop.is_closed():
                    asyncio.run_coroutine_threadsafe(self._answer(message), self._loop)
        self._ended = True
        for number in list(self._waiting):
            self._settle(_Response(number, Unavailable(_ENDED), failed=True))
        self._on_end()

    async def _answer(self, request: _Request) -> None:
        try:
            result = self._methods[request.method](*request.arguments)
            self._outbox.put(
                _Response(request.number, await result if inspect.isawaitable(result) else result)
            )
        except Exception as error:
            self._outbox.put(_Response(request.number, error, failed=True))

    def _settle(self, response: _Response) -> None:
        if future := self._waiting.pop(response.number, None):
            with contextlib.suppress(InvalidStateError):  # its caller has given up
                (future.set_exception if response.failed else future.set_result)(response.result)
