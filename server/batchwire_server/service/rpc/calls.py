"""Open and Read, whichever way their messages travel."""

import asyncio
import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any

from batchwire import Unavailable
from batchwire._shared.errors import InvalidRequest
from batchwire._shared.wire import HEARTBEAT_S, PIECE_BYTES, encode_response
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.base.tracebacks import detached
from batchwire_server.engine.engine import Engine
from batchwire_server.engine.streaming.producers import produce
from batchwire_server.engine.streaming.stream import Outgoing, Stream
from batchwire_server.service.auth.callers import Caller
from batchwire_server.storage.stores import top_folder

HEARTBEAT = object()

Piece = tuple[pb.ReadResponse, memoryview]
"""Part of a body, and the message that it goes with."""


class Link(ABC):
    """The server's end of one Read's connection. One task sends on it, while another receives."""

    shared_memory = False
    piece_bytes = PIECE_BYTES

    @abstractmethod
    async def receive(self) -> pb.ReadRequest | None:
        """None once the client will send no more, but is still listening."""

    @abstractmethod
    async def send(self, message: bytes, fd: int | None = None) -> None: ...

    async def send_pieces(self, pieces: Sequence[Piece]) -> None:
        """One whole body, whose segment may be written again once this returns."""
        for response, piece in pieces:
            await self.send(encode_response(response, piece))


class Inbox:
    """What a call has to say next: a result from some thread, or a heartbeat if there is none for a while."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Any] = asyncio.Queue()
        self._timer = self._loop.call_later(HEARTBEAT_S, self._beat)

    def put(self, item: Any) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._arrive, item)

    async def get(self) -> Any:
        if isinstance(item := await self._queue.get(), Exception):
            try:
                raise item
            finally:
                del item  # or it and this frame would be a cycle, which keeps the stream's buffers
        return item

    def close(self) -> None:
        """Drops what is unsaid, now and later: an error among it would be a cycle through this object."""
        self._timer.cancel()
        self._queue = asyncio.Queue()

    def _arrive(self, item: Any) -> None:
        if not self._timer.cancelled():
            self._queue.put_nowait(item)

    def _beat(self) -> None:
        if self._queue.empty():
            self._queue.put_nowait(HEARTBEAT)
        self._timer = self._loop.call_later(HEARTBEAT_S, self._beat)


class Calls:
    """The Opens and Reads in progress. The server owns one, and only the event loop calls it.

    The engine's threads answer through each call's `Inbox`. Draining and revoking end calls the same way.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.draining = engine, False
        self._inboxes: dict[Inbox, Caller] = {}

    @property
    def active(self) -> int:
        return len(self._inboxes)

    def drain(self) -> None:
        """Send every client on to another replica. The server keeps no position to hand over."""
        self.draining = True
        for inbox in self._inboxes:
            inbox.put(_draining())

    def recheck(self) -> None:
        """End the calls whose credentials no longer hold."""
        for inbox, caller in self._inboxes.items():
            if not caller.current():
                inbox.put(_revoked())

    async def open(
        self, request: pb.OpenRequest, caller: Caller, digest: str | None = None
    ) -> AsyncGenerator[pb.OpenResponse, None]:
        """With a `digest`, the plan is that of an earlier snapshot."""
        progress = Progress()

        def work() -> None:
            try:
                snapshot = self.engine.snapshots.open(
                    request.data, caller.grant, progress, digest or request.digest or None
                )
                inbox.put(snapshot.answer(request))
            except Exception as error:
                inbox.put(detached(error))

        with self._inbox(caller) as inbox:
            self.engine.opening_pool.submit(progress, work, waits_for=_waited_for(request.data))
            try:
                while (plan := await inbox.get()) is HEARTBEAT:
                    yield pb.OpenResponse(progress=_report(progress))
            except BaseException:
                progress.cancelled = True
                self.engine.opening_pool.withdraw(progress)
                raise
        yield pb.OpenResponse(plan=plan)

    @contextlib.contextmanager
    def stream(
        self, start: pb.Start, caller: Caller, *, shared_memory: bool
    ) -> Iterator[tuple[Stream, Inbox]]:
        with self._inbox(caller) as inbox:
            stream = Stream(self.engine, shared_memory=shared_memory, deliver=inbox.put)
            try:
                stream.start(lambda: produce(stream, start, caller.grant))
                yield stream, inbox
            finally:
                stream.close()

    async def read(self, link: Link, caller: Caller) -> None:
        first = await link.receive()
        if first is None or not first.HasField("start"):
            raise InvalidRequest("The first request of a Read must have `start`.")
        with self.stream(first.start, caller, shared_memory=link.shared_memory) as (stream, inbox):
            listener = asyncio.create_task(_listen(link, first, stream, inbox.put))
            try:
                sequence = 0
                while (item := await inbox.get()) is not None:
                    if item is HEARTBEAT:
                        await link.send(encode_response(pb.ReadResponse(progress=_report(stream.progress))))
                    else:
                        sequence = await _send(link, stream, item, sequence)
            finally:
                listener.cancel()

    @contextlib.contextmanager
    def _inbox(self, caller: Caller) -> Iterator[Inbox]:
        if self.draining:
            raise _draining()
        if not caller.current():
            raise _revoked()
        inbox = Inbox()
        self._inboxes[inbox] = caller
        try:
            yield inbox
        finally:
            del self._inboxes[inbox]
            inbox.close()


async def _listen(
    link: Link, first: pb.ReadRequest, stream: Stream, fail: Callable[[Exception], None]
) -> None:
    request: pb.ReadRequest | None = first
    try:
        while request is not None:
            stream.update(request)
            request = await link.receive()
        stream.end_input()
    except Exception as error:
        fail(error)


async def _send(link: Link, stream: Stream, outgoing: Outgoing, sequence: int) -> int:
    """Returns the next sequence number."""
    began, segment = time.perf_counter(), outgoing.segment
    response = pb.ReadResponse(sequence=sequence, chunk=outgoing.chunk)
    if segment is None:
        await link.send(encode_response(response))
        return sequence + 1
    if segment.shared:
        response.chunk.segment = segment.number
        fd = None if segment.announced else segment.fd
        segment.announced = True
        await link.send(encode_response(response), fd)
        return sequence + 1
    body = segment.array.data[: outgoing.chunk.body_bytes]
    count = math.ceil(len(body) / link.piece_bytes)
    piece_bytes = math.ceil(len(body) / count)  # all equal, since a small one costs as much
    pieces = []
    for at in range(0, len(body), piece_bytes):
        pieces.append((response, body[at : at + piece_bytes]))
        sequence += 1
        response = pb.ReadResponse(sequence=sequence)
    await link.send_pieces(pieces)
    stream.update(pb.ReadRequest(released=[segment.number]))  # which wakes a producer short of memory
    stream.count_seconds(network=time.perf_counter() - began)
    return sequence


def _waited_for(data: pb.Data) -> frozenset[str]:
    """What opening this could hang on: its Map functions, and each dataset's name, bucket or top folder."""
    found = set()
    for dataset in data.mix.datasets[: limits.MIX_SOURCES] or [data.dataset]:
        sources = dataset.column_sources[0].sources if dataset.column_sources else dataset.sources
        found |= {top_folder(source) for source in sources[:1]}
        maps = (op for op in dataset.ops[: limits.OPS] if op.name == "Map" and "f" in op.arguments)
        found |= {f"Map {op.arguments['f'].text}" for op in maps}
    return frozenset(found)


def _report(progress: Progress) -> pb.Progress:
    return pb.Progress(task=progress.task, done=progress.done, total=progress.total, ticks=progress.ticks)


def _revoked() -> Unavailable:
    """Not `Denied`: the client connects again, and carries on if it has a newer token by now."""
    return Unavailable("The token of this stream has been revoked.")


def _draining() -> Unavailable:
    return Unavailable("The server is shutting down.")
