"""The two ways that one Read can travel. Both carry the same messages."""

import contextlib
import hmac
import os
import queue
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import grpc
import numpy as np

from batchwire._shared.errors import Unavailable
from batchwire._shared.wire import FRAME, KEY_BYTES, SERVICE, SOCKET_PREFIX
from batchwire._transport.channels import CONNECT_S, Endpoint
from batchwire._transport.forks import keep_from_children
from batchwire._transport.watch import SILENCE_S, Watch
from batchwire.v1 import batchwire_pb2 as pb

_ENDED = "it closed the stream"

CancelWith = Callable[[Callable[[], Any]], None]
"""Is told, before each wait on the server, how another thread can end it."""


class Link(Protocol):
    """One connection of a Read. The feed's thread receives on it, and sends happen under the feed's lock."""

    transport: str

    def send(self, request: pb.ReadRequest) -> None:
        """Never raises: a broken link shows itself in `receive`."""

    def receive(self) -> tuple[bytes, list[int]]:
        """A ReadResponse, and the descriptors that came with it."""

    def cancel(self) -> None:
        """From any thread."""


@contextlib.contextmanager
def open_link(
    endpoint: Endpoint, watch: Watch, cancel_with: CancelWith, *, shared_memory: bool
) -> Iterator[Link]:
    link: Link | None = None
    with endpoint.channel(watch) as channel:
        if shared_memory and sys.platform == "linux":
            attach: Any = channel.unary_unary(
                f"/{SERVICE}/Attach", response_deserializer=pb.AttachResponse.FromString
            )
            offer = attach.future(b"", timeout=SILENCE_S, metadata=endpoint.metadata())
            cancel_with(offer.cancel)
            link = SocketLink.connect(offer.result(), cancel_with)
        if link is None:
            link = GrpcLink(channel, endpoint)
            try:
                cancel_with(link.cancel)
                yield link
            finally:
                link.cancel()
            return
    # The channel is closed by now, so a fork need not disturb this stream.
    assert isinstance(link, SocketLink)
    with link.socket:
        try:
            yield link
        finally:
            link.cancel()


class GrpcLink:
    transport = "grpc"

    def __init__(self, channel: grpc.Channel, endpoint: Endpoint) -> None:
        # glibc gives large blocks back to the kernel, and faults them in again, until it has freed one
        # larger still. grpcio allocates several for each piece, and this halves its CPU time.
        np.empty(30 << 20, np.uint8)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        read: Any = channel.stream_stream(f"/{SERVICE}/Read")
        self._call = read(iter(self._requests.get, None), metadata=endpoint.metadata())

    def send(self, request: pb.ReadRequest) -> None:
        self._requests.put(request.SerializeToString())

    def receive(self) -> tuple[bytes, list[int]]:
        if (message := next(self._call, None)) is None:
            raise Unavailable(_ENDED)
        return message, []

    def cancel(self) -> None:
        self._call.cancel()
        self._requests.put(None)


class SocketLink:
    transport = "shared_memory"

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock

    @classmethod
    def connect(cls, offer: pb.AttachResponse, cancel_with: CancelWith) -> "SocketLink | None":
        """None if the server is on another host, or in another network namespace."""
        if not offer.socket.startswith(SOCKET_PREFIX):
            return None
        link = cls(keep_from_children(socket.socket(socket.AF_UNIX)))
        with contextlib.suppress(OSError, Unavailable):
            link.socket.settimeout(CONNECT_S)
            link.socket.connect(f"\0{offer.socket}")
            cancel_with(link.cancel)
            link.socket.sendall(offer.key)
            if hmac.compare_digest(link._read(KEY_BYTES, []), offer.proof):
                link.socket.settimeout(SILENCE_S)
                return link
        link.socket.close()
        return None

    def send(self, request: pb.ReadRequest) -> None:
        message = request.SerializeToString()
        try:
            self.socket.sendall(FRAME.pack(len(message)) + message, socket.MSG_NOSIGNAL)
        except OSError:
            # What the server has already sent, such as its reason for ending, can still be read.
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)

    def receive(self) -> tuple[bytes, list[int]]:
        fds: list[int] = []
        try:
            return self._read(FRAME.unpack(self._read(FRAME.size, fds))[0], fds), fds
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise

    def cancel(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, nbytes: int, fds: list[int]) -> bytes:
        pieces = []
        while nbytes:
            piece, ancillary, _, _ = self.socket.recvmsg(
                nbytes, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
            )
            fds += [fd for _, _, data in ancillary for fd in memoryview(data).cast("i")]
            if not piece:
                raise Unavailable(_ENDED)
            pieces.append(piece)
            nbytes -= len(piece)
        return b"".join(pieces)
