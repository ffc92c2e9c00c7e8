"""The three ways that one Read can travel. All carry the same messages."""

import contextlib
import hmac
import os
import queue
import socket
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np

from batchwire._shared.errors import Unavailable
from batchwire._shared.frames import (
    CHECKED_FRAME,
    FRAME,
    KEY_BYTES,
    SOCKET_PREFIX,
    check_message,
    checked_frame,
    decode_response,
    open_frame,
)
from batchwire._shared.wire import SERVICE
from batchwire._transport.channels import CONNECT_S, CancelWith, Endpoint
from batchwire._transport.direct import DIAL_S, Address, WrongReplica, addresses_of, first_to_answer
from batchwire._transport.forks import keep_from_children
from batchwire._transport.watchdog import CHECK_S, SILENCE_S, Watchdog
from batchwire.v1 import batchwire_pb2 as pb

_ENDED = "it closed the stream"
DAMAGED_PIECE = "a piece arrived damaged"
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_TIMEVAL = struct.Struct("ll")


class Link(ABC):
    """One connection of a Read. The feed's thread receives on it, and sends happen under the feed's lock."""

    transport: str
    _piece = memoryview(b"")

    @abstractmethod
    def send(self, request: pb.ReadRequest) -> None:
        """Never raises: a broken link shows itself in `receive`."""

    @abstractmethod
    def receive(self) -> tuple[pb.ReadResponse, list[int]]:
        """A response, and the descriptors that came with it."""

    def take_piece(self, room: np.ndarray) -> int:
        """Put the last response's piece, unchecked, at the start of `room`. Returns its size."""
        if (nbytes := len(self._piece)) > len(room):
            raise Unavailable(DAMAGED_PIECE)
        if nbytes:
            room[:nbytes] = np.frombuffer(self._piece, np.uint8)
        return nbytes

    @abstractmethod
    def cancel(self) -> None:
        """From any thread."""

    def _decode(self, message: bytes) -> pb.ReadResponse:
        response, self._piece = decode_response(message)
        return response


@contextlib.contextmanager
def open_link(
    endpoint: Endpoint, watchdog: Watchdog, cancel_with: CancelWith, *, shared_memory: bool, direct: bool
) -> Iterator[Link]:
    """The first that works of shared memory, the direct transport and gRPC."""
    shared_memory = shared_memory and sys.platform == "linux"
    direct = direct and not endpoint.tls  # a proxy may end the TLS for a server that offers it
    link: SocketLink | None = None
    with endpoint.channel(watchdog) as channel:
        offer = pb.AttachResponse()
        if shared_memory or direct:
            call = endpoint.start_unary(channel, "Attach", pb.AttachRequest(direct=direct), SILENCE_S)
            cancel_with(call.cancel)
            offer = call.result()
        if shared_memory:
            link = SharedMemoryLink.connect(offer, cancel_with)
        candidates = addresses_of(offer.direct, endpoint.target) if direct else []
        if not (link or candidates):
            yield from _until_done(GrpcLink(channel, endpoint), cancel_with)
            return
    # The channel is closed by now, so a fork need not disturb this stream, nor wait for the dialling.
    link = link or first_to_answer(
        candidates, lambda at: DirectLink.dial(at, offer.direct, watchdog, cancel_with)
    )
    if link:
        with link.socket:
            yield from _until_done(link, cancel_with)
    else:
        with endpoint.channel(watchdog) as channel:
            yield from _until_done(GrpcLink(channel, endpoint), cancel_with)


def _until_done(link: Link, cancel_with: CancelWith) -> Iterator[Link]:
    try:
        cancel_with(link.cancel)
        yield link
    finally:
        link.cancel()


class GrpcLink(Link):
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

    def receive(self) -> tuple[pb.ReadResponse, list[int]]:
        if (message := next(self._call, None)) is None:
            raise Unavailable(_ENDED)
        return self._decode(message), []

    def cancel(self) -> None:
        self._call.cancel()
        self._requests.put(None)


class SocketLink(Link):
    """A link outside gRPC, which a key from Attach opens. Subclasses say how messages are framed."""

    def __init__(self, family: socket.AddressFamily) -> None:
        self.socket, self._cancelled = keep_from_children(socket.socket(family)), False

    def send(self, request: pb.ReadRequest) -> None:
        try:
            self.socket.sendall(self._framed(request.SerializeToString()), _NO_SIGNAL)
        except OSError:
            # What the server has already sent, such as its reason for ending, can still be read.
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)

    def cancel(self) -> None:
        self._cancelled = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    @abstractmethod
    def _framed(self, message: bytes) -> bytes: ...

    def _present(self, key: bytes, proof: bytes, cancel_with: CancelWith) -> bool:
        """Whether what this has connected to is the process that gave out the key."""
        cancel_with(self.cancel)
        self.socket.settimeout(CONNECT_S)
        answer = b""
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(key, _NO_SIGNAL)
            while len(answer) < KEY_BYTES and (more := self.socket.recv(KEY_BYTES - len(answer))):
                answer += more
        return len(answer) == KEY_BYTES and hmac.compare_digest(answer, proof)


class SharedMemoryLink(SocketLink):
    transport = "shared_memory"

    @classmethod
    def connect(cls, offer: pb.AttachResponse, cancel_with: CancelWith) -> "SharedMemoryLink | None":
        """None if the server is on another host, or in another network namespace."""
        if not offer.socket.startswith(SOCKET_PREFIX):
            return None
        link = cls(socket.AF_UNIX)
        with contextlib.suppress(OSError):
            link.socket.settimeout(CONNECT_S)
            link.socket.connect(f"\0{offer.socket}")
            if link._present(offer.key, offer.proof, cancel_with):
                link.socket.settimeout(SILENCE_S)
                return link
        link.socket.close()
        return None

    def receive(self) -> tuple[pb.ReadResponse, list[int]]:
        fds: list[int] = []
        try:
            return self._decode(self._read(FRAME.unpack(self._read(FRAME.size, fds))[0], fds)), fds
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise

    def _framed(self, message: bytes) -> bytes:
        return FRAME.pack(len(message)) + message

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


class DirectLink(SocketLink):
    """Each piece follows its message, and the kernel copies it straight into the batch's buffer."""

    transport = "direct"

    def __init__(self, family: socket.AddressFamily, watchdog: Watchdog) -> None:
        super().__init__(family)
        self._watchdog, self._piece_bytes = watchdog, 0
        self._ahead, self._scratch = bytearray(), memoryview(bytearray(4096))

    @classmethod
    def dial(
        cls, address: Address, offer: pb.DirectOffer, watchdog: Watchdog, cancel_with: CancelWith
    ) -> "DirectLink":
        link = cls(socket.AF_INET6 if ":" in address[0] else socket.AF_INET, watchdog)
        try:
            cancel_with(link.cancel)
            link.socket.settimeout(DIAL_S)
            link.socket.connect(address)
            if not link._present(offer.key, offer.proof, cancel_with):
                raise WrongReplica
            link._tune()
        except BaseException:
            link.socket.close()
            if link._cancelled:  # which says nothing of the address
                raise Unavailable(_ENDED) from None
            raise
        return link

    def receive(self) -> tuple[pb.ReadResponse, list[int]]:
        nbytes, expected = open_frame(self._read(CHECKED_FRAME.size))
        response = pb.ReadResponse.FromString(check_message(self._read(nbytes), expected))
        self._piece_bytes = response.piece_bytes
        return response, []

    def take_piece(self, room: np.ndarray) -> int:
        if (nbytes := self._piece_bytes) > len(room):
            raise Unavailable(DAMAGED_PIECE)
        if filled := min(nbytes, len(self._ahead)):
            room.data[:filled] = self._read(filled)
        while filled < nbytes:
            filled += self._receive_into(room.data[filled:nbytes], socket.MSG_WAITALL)
            self._watchdog.on_data()
        return nbytes

    def _framed(self, message: bytes) -> bytes:
        return checked_frame(message)

    def _tune(self) -> None:
        """Sets timeouts in the kernel. With Python's own, each packet would need the trainer's GIL."""
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(None)
        for option, seconds in (socket.SO_RCVTIMEO, CHECK_S), (socket.SO_SNDTIMEO, SILENCE_S):
            self.socket.setsockopt(
                socket.SOL_SOCKET, option, _TIMEVAL.pack(*divmod(int(seconds * 1e6), 10**6))
            )

    def _read(self, nbytes: int) -> bytes:
        """Reads ahead, since each call on the socket means winning the GIL back from the trainer."""
        while len(self._ahead) < nbytes:
            self._ahead += self._scratch[: self._receive_into(self._scratch, 0)]
        found = bytes(self._ahead[:nbytes])
        del self._ahead[:nbytes]
        return found

    def _receive_into(self, room: memoryview, flags: int) -> int:
        """Silence is counted in timeouts, so time that this process spends suspended does not count."""
        for _ in range(int(SILENCE_S / CHECK_S)):
            with contextlib.suppress(BlockingIOError):
                if nbytes := self.socket.recv_into(room, 0, flags):
                    return nbytes
                raise Unavailable(_ENDED)
        raise TimeoutError(f"it does not answer (nothing came for {SILENCE_S:g} s)")
