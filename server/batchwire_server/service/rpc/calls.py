"""Open, Read and the other long calls, whichever way their messages travel."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from batchwire import Unavailable
from batchwire._shared.errors import InvalidRequest
from batchwire._shared.frames import encode_response
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.base.tracebacks import detached
from batchwire_server.engine.datasets.revisions import datasets_asked, maps_in
from batchwire_server.engine.engine import Engine
from batchwire_server.engine.streaming.producers import produce
from batchwire_server.engine.streaming.stream import Outgoing, Stream
from batchwire_server.engine.warming import warm
from batchwire_server.service.auth.callers import Caller
from batchwire_server.service.replica.activity import Activity, title_of
from batchwire_server.service.replica.admission import Reservation
from batchwire_server.service.replica.registry import StreamRegistry
from batchwire_server.storage.stores import top_folder

HEARTBEAT, HEARTBEAT_S = object(), 0.5
MOVER_BYTES = 32

log = logging.getLogger(__name__)

Piece = tuple[pb.ReadResponse, memoryview]
"""Part of a body, and the message that it goes with."""


class Link(ABC):
    """The server's end of one Read's connection. One task sends on it, while another receives."""

    transport: str
    piece_bytes = 2 * limits.MIB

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
    """A call's queue of results from other threads. It gives `HEARTBEAT` if none comes for a while."""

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
        """Drops queued and later items, since an error among them would be a cycle through this object."""
        self._timer.cancel()
        self._queue = asyncio.Queue()

    def _arrive(self, item: Any) -> None:
        if not self._timer.cancelled():
            self._queue.put_nowait(item)

    def _beat(self) -> None:
        if self._queue.empty():
            self._queue.put_nowait(HEARTBEAT)
        self._timer = self._loop.call_later(HEARTBEAT_S, self._beat)


class OpenStream(NamedTuple):
    """A stream, as the call that owns it sees it."""

    stream: Stream
    inbox: Inbox
    activity: Activity

    def update(self, request: pb.ReadRequest) -> None:
        self.activity.heard(request)
        self.stream.update(request)


class Calls:
    """The long calls in progress. The server owns one, and only the event loop calls it.

    The engine's threads answer through each call's `Inbox`. Draining and revoking end calls the same way.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.registry, self.draining = engine, StreamRegistry(), False
        self._inboxes: dict[Inbox, tuple[Caller, pb.Data]] = {}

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
        for inbox, (caller, data) in self._inboxes.items():
            if not caller.may_still_read(data):
                inbox.put(_revoked())

    async def open(
        self, request: pb.OpenRequest, caller: Caller, digest: str | None = None
    ) -> AsyncGenerator[pb.OpenResponse, None]:
        """With a `digest`, the plan is that of an earlier snapshot."""

        def work(progress: Progress) -> pb.Plan:
            earlier = digest or request.digest or None
            snapshot = self.engine.snapshots.open(
                request.data, caller.grant, progress, earlier, request.file_keys
            )
            return snapshot.answer(request, progress)

        with self._working(work, request.data, caller) as (inbox, progress):
            while (plan := await inbox.get()) is HEARTBEAT:
                yield pb.OpenResponse(progress=_report(progress))
        log.info("Opened %r (%s).", title_of(request.data), caller)
        yield pb.OpenResponse(plan=plan)

    async def warm(self, request: pb.WarmRequest, caller: Caller) -> AsyncGenerator[pb.WarmResponse, None]:
        work = functools.partial(warm, self.engine, request.data, caller.grant)
        async with self.registry.reserve(Reservation(caller.grant)):
            with self._working(work, request.data, caller) as (inbox, progress):
                while (warmed := await inbox.get()) is HEARTBEAT:
                    yield pb.WarmResponse(progress=_report(progress))
        log.info("Warmed %r (%s).", title_of(request.data), caller)
        yield pb.WarmResponse(warmed=warmed)

    async def balance(self, request: pb.BalanceRequest, caller: Caller) -> pb.BalanceResponse:
        if self.draining:
            raise _draining()
        leave_above = request.leave_above if request.HasField("leave_above") else None
        return await self.registry.balance(caller.grant, _mover(request.mover), leave_above)

    async def prepare(
        self, request: pb.PrepareRequest, caller: Caller
    ) -> AsyncGenerator[pb.PrepareResponse, None]:
        """Makes the step that a moving stream wants next, and keeps its window pinned until that is here."""
        start, ready = request.start, False
        if not request.mover:
            raise InvalidRequest("A Prepare needs the `mover` of the stream that is to arrive.")
        async with self.registry.reserve(
            Reservation(caller.grant, _mover(request.mover), request.arrive_below)
        ) as kept:
            if not kept or self.engine.streams + 2 > self.engine.max_streams:  # this call, and the Read
                return
            async with contextlib.aclosing(
                self.open(pb.OpenRequest(data=start.data, file_keys=start.file_keys), caller, start.digest)
            ) as opening:
                async for response in opening:
                    yield pb.PrepareResponse(progress=response.progress)
            with self._producing(start, caller, shared_memory=False) as (stream, inbox):
                if request.HasField("span"):
                    stream.update(pb.ReadRequest(spans=[request.span], credits=1))
                else:
                    inbox.put(None)
                while True:
                    ready |= await inbox.get() is not HEARTBEAT
                    yield (
                        pb.PrepareResponse(ready=True)
                        if ready
                        else pb.PrepareResponse(progress=_report(stream.progress))
                    )

    @contextlib.asynccontextmanager
    async def stream(
        self, start: pb.Start, caller: Caller, transport: str, mover: bytes = b""
    ) -> AsyncIterator[OpenStream]:
        async with self.registry.reserve(Reservation(caller.grant, _mover(mover))):
            shared_memory = transport == "shared_memory"
            with self._producing(start, caller, shared_memory=shared_memory) as (stream, inbox):
                activity = Activity(stream, start, caller, transport)
                log.info("Rank %d asks for %r (%s).", start.rank, title_of(start.data), caller)
                self.registry.activities.add(activity)
                try:
                    yield OpenStream(stream, inbox, activity)
                finally:
                    self.registry.activities.remove(activity)

    async def read(self, link: Link, caller: Caller) -> None:
        first = await link.receive()
        if first is None or not first.HasField("start"):
            raise InvalidRequest("The first request of a Read must have `start`.")
        async with self.stream(first.start, caller, link.transport, first.mover) as reading:
            stream, inbox, activity = reading
            listener = asyncio.create_task(_listen(link, first, reading))
            try:
                sequence = 0
                while (item := await inbox.get()) is not None:
                    if item is HEARTBEAT:
                        activity.sample()
                        await link.send(encode_response(pb.ReadResponse(progress=_report(stream.progress))))
                    else:
                        activity.sending(item.chunk)
                        sequence = await _send(link, stream, item, sequence)
            finally:
                listener.cancel()

    @contextlib.contextmanager
    def _producing(
        self, start: pb.Start, caller: Caller, *, shared_memory: bool
    ) -> Iterator[tuple[Stream, Inbox]]:
        with self._inbox(caller, start.data) as inbox:
            stream = Stream(self.engine, shared_memory=shared_memory, deliver=inbox.put)
            try:
                stream.start(lambda: produce(stream, start, caller.grant))
                yield stream, inbox
            finally:
                stream.close()

    @contextlib.contextmanager
    def _working(
        self, work: Callable[[Progress], object], data: pb.Data, caller: Caller
    ) -> Iterator[tuple[Inbox, Progress]]:
        """Has the opening pool put the result of `work` in the inbox."""
        progress = Progress()

        def task() -> None:
            try:
                inbox.put(work(progress))
            except Exception as error:
                inbox.put(detached(error))

        with self._inbox(caller, data) as inbox:
            self.engine.opening_pool.submit(progress, task, waits_for=_waited_for(data))
            try:
                yield inbox, progress
            except BaseException:
                progress.cancelled = True
                self.engine.opening_pool.withdraw(progress)
                raise

    @contextlib.contextmanager
    def _inbox(self, caller: Caller, data: pb.Data) -> Iterator[Inbox]:
        if self.draining:
            raise _draining()
        if not caller.may_still_read(data):
            raise _revoked()
        inbox = Inbox()
        self._inboxes[inbox] = caller, data
        try:
            yield inbox
        finally:
            del self._inboxes[inbox]
            inbox.close()


async def _listen(link: Link, first: pb.ReadRequest, reading: OpenStream) -> None:
    request: pb.ReadRequest | None = first
    try:
        while request is not None:
            reading.update(request)
            request = await link.receive()
        reading.stream.end_input()
    except Exception as error:
        reading.inbox.put(error)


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
    for dataset in datasets_asked(data):
        sources = dataset.column_sources[0].sources if dataset.column_sources else dataset.sources
        found |= {top_folder(source) for source in sources[:1]}
        found |= {f"Map {name}" for name in maps_in(dataset)}
    return frozenset(found)


def _mover(given: bytes) -> bytes:
    limits.enforce(len(given), MOVER_BYTES, "Bytes in `mover`", "Send 16 random ones.")
    return given


def _report(progress: Progress) -> pb.Progress:
    counts = {"done": progress.done, "total": progress.total, "ticks": progress.ticks}
    return pb.Progress(task=progress.task, problem=progress.problem, **counts)


def _revoked() -> Unavailable:
    """Not `Denied`: the client connects again, and carries on if it has a newer token by now."""
    return Unavailable("The token of this stream has been revoked.")


def _draining() -> Unavailable:
    return Unavailable("The server is shutting down.")
