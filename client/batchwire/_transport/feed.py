"""One Read that outlives its connections: the spans asked for, and the chunks prefetched."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from batchwire._shared.errors import Unavailable
from batchwire._shared.frames import checksum
from batchwire._shared.server import Server
from batchwire._shared.wire import raise_failure
from batchwire._transport.balancer import Balancer
from batchwire._transport.buffers import Leases
from batchwire._transport.calls import JOIN_S, Call
from batchwire._transport.channels import Endpoint
from batchwire._transport.forks import Interrupted
from batchwire._transport.links import DAMAGED_PIECE, Link, open_link
from batchwire._transport.replicas import Endpoints, Replicas
from batchwire._transport.watchdog import Watchdog
from batchwire.v1 import batchwire_pb2 as pb

T = TypeVar("T")

SPARE_LEASES = 4
"""The trainer may keep this many buffers beyond those prefetched. After that, batches are copied."""


class Feed(Call[tuple[pb.Chunk, T]]):
    """The client's side of one Read. A `Session` owns it.

    The trainer's thread submits spans and takes chunks, each of which frees a credit. The feed's own thread
    receives, checks and unpacks them. After a fault it connects again, and asks for the rest from the
    last position that it received. A `Balancer` may have it do the same with no fault, to move it to another
    replica.
    """

    def __init__(
        self,
        endpoints: Endpoints,
        start: pb.Start,
        unpack: Callable[[pb.Chunk, np.ndarray, bool], T],
        server: Server,
        *,
        prefetch: int,
        resumable: bool,
    ) -> None:
        """`unpack` is given each chunk, its body, and whether its result must not refer to that body."""
        super().__init__(endpoints, timeout_s := server.timeout_s)
        endpoints.note_world_size(start.world_size)
        self._start, self._unpack, self._prefetch, self._resumable = start, unpack, prefetch, resumable
        shared = isinstance(endpoints, Replicas)  # the embedded server has no port
        self._shared_memory = server.shared_memory or (bool(server.address) and not shared)
        self._direct = server.direct and shared
        self._spans: deque[pb.Span] = deque()  # each moves on as its steps are received
        self._queued = 0
        self._connection: tuple[Link, Leases] | None = None
        self._lock = threading.Lock()
        self._unpacking = threading.Lock()
        """Held while the feed's thread is in torch or JAX, where it would abort a process that is ending."""
        self.transport: str | None = None
        self.stage_s: Mapping[str, float] = {}
        self.endpoint: Endpoint | None = None
        """The replica that it has heard from on its present connection."""
        self._upstream_failures = 0
        self._moving = False
        self._balancer: Balancer | None = None
        if resumable and isinstance(endpoints, Replicas) and endpoints.may_be_several:
            self._balancer = Balancer(
                self, endpoints, self._closed, world_size=start.world_size, timeout_s=timeout_s
            )

    @property
    def reconnects(self) -> int:
        return self.failures + self._upstream_failures

    def start(self) -> None:
        super().start()
        if self._balancer:
            self._balancer.start()

    def close(self) -> None:
        super().close()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            with self._unpacking:
                pass
        if balancer := self._balancer:
            self._balancer = None  # it refers back to this feed
            balancer.close(JOIN_S)

    def next_wanted(self) -> pb.PrepareRequest:
        with self._lock:
            return pb.PrepareRequest(start=self._start, span=self._spans[0] if self._spans else None)

    def reconnect(self) -> None:
        """From any thread. It counts as no failure."""
        with self._lock:
            if self._connection:
                self._moving = True
                self._connection[0].cancel()

    def submit(self, span: pb.Span) -> None:
        with self._lock:
            self._spans.append(span)
            if self._connection:
                self._connection[0].send(pb.ReadRequest(spans=[span]))

    def take(
        self, show: Callable[[pb.Progress], None] | None = None, trainer_wait_s: float | None = None
    ) -> tuple[pb.Chunk, T, float]:
        """The next chunk, what it unpacked to, and the seconds that it took to arrive.

        A finisher's own wait need hold nobody up, so it gives its trainer's, for the server's metrics.
        """
        began = time.perf_counter() if self._results.empty() else None
        chunk, unpacked = self.result(show)
        wait_s = 0.0 if began is None else time.perf_counter() - began
        total_s = wait_s if trainer_wait_s is None else trainer_wait_s
        with self._lock:
            self._queued -= 1
            if self._connection:
                link, leases = self._connection
                released, retired = leases.returns()
                report = pb.ReadRequest(
                    credits=1, released=released, retired=retired, wait_s=min(wait_s, total_s)
                )
                report.finishing_wait_s = total_s - report.wait_s
                link.send(report)
        return chunk, unpacked, wait_s

    def _attempt(self, endpoint: Endpoint, watchdog: Watchdog) -> None:
        if not self._resumable and self._spans and self._spans[0].step:
            self._results.put(
                Unavailable(
                    f"The stream from {self._endpoints.name} was broken off ({self._problem or 'a fork'}), "
                    "and an iterable source cannot go on from the middle of an epoch. Start a new loop."
                )
            )
            return
        try:
            self._read(endpoint, watchdog)
        except (Unavailable, OSError):
            if self._moving:
                raise Interrupted from None
            raise
        finally:
            self._moving = False

    def _read(self, endpoint: Endpoint, watchdog: Watchdog) -> None:
        mover = balancer.mover if (balancer := self._balancer) else b""
        with open_link(
            endpoint, watchdog, self._cancel_with, shared_memory=self._shared_memory, direct=self._direct
        ) as link:
            leases = Leases()
            try:
                with self._lock:
                    self._connection, self.transport = (link, leases), link.transport
                    credits = self._prefetch - self._queued
                    link.send(
                        pb.ReadRequest(start=self._start, spans=self._spans, credits=credits, mover=mover)
                    )
                self._receive(endpoint, link, leases, watchdog)
            except DecodeError as error:
                raise Unavailable(f"a message arrived damaged: {error}") from None
            finally:
                with self._lock:
                    self._connection, self._cancel, self.endpoint = None, lambda: None, None

    def _receive(self, endpoint: Endpoint, link: Link, leases: Leases, watchdog: Watchdog) -> None:
        """A body reaches the trainer only once every byte of it has arrived, in sequence and checked."""
        sequence, filled, chunk, body = 0, 0, pb.Chunk(), None
        while True:
            response, fds = link.receive()
            watchdog.heard_message()
            kind = response.WhichOneof("kind")
            if kind == "failure":
                raise_failure(response.failure)
            self.endpoint = endpoint
            if kind == "progress":
                self._heard(response.progress)
                continue
            if response.sequence != sequence or (kind == "chunk") != (body is None):
                raise Unavailable("a message arrived out of sequence")
            if body is None:
                chunk = response.chunk
                body = self._lease(chunk, leases, fds)
                filled = len(body) if chunk.segment else 0
            if nbytes := link.take_piece(body[filled:]):
                if checksum(body.data[filled : filled + nbytes], sequence) != response.checksum:
                    raise Unavailable(DAMAGED_PIECE)
                filled += nbytes
                self._data_arrives()
            sequence += 1
            if filled == len(body):
                self._deliver(chunk, body, copy=leases.held > self._prefetch + SPARE_LEASES)
                body = None

    def _lease(self, chunk: pb.Chunk, leases: Leases, fds: list[int]) -> np.ndarray:
        with self._lock:
            leases.collect()
            if not chunk.segment:
                return leases.of_own(chunk.body_bytes) if chunk.body_bytes else np.empty(0, np.uint8)
            try:
                for fd in fds:
                    leases.map(chunk.segment, fd)
                return leases.of_segment(chunk.segment, chunk.body_bytes)
            except (OSError, KeyError, ValueError) as error:  # out of maps or descriptors
                self._shared_memory = False
                raise Unavailable(f"shared memory could not be mapped: {error!r}") from None
            finally:
                for fd in fds:
                    os.close(fd)

    def _deliver(self, chunk: pb.Chunk, body: np.ndarray, *, copy: bool) -> None:
        span = self._spans[0] if self._spans else None
        if span is None or (chunk.epoch, chunk.step) != (span.epoch, span.step):
            raise Unavailable("a chunk arrived for the wrong step")
        with self._unpacking:
            if self._closed.is_set():
                raise Interrupted
            unpacked = self._unpack(chunk, body, copy)
        with self._lock:
            self._start.job = ""  # a rank that is under way is never turned away
            self._queued += 1
            if chunk.last:
                self._spans.popleft()
            else:
                span.step += len(chunk.positions)
                if span.HasField("walk"):
                    span.walk.position = chunk.positions[-1]
        self.stage_s = chunk.stage_s or self.stage_s
        self.transport = chunk.upstream_transport or self.transport
        self._upstream_failures = chunk.upstream_reconnects
        self._give((chunk, unpacked))
