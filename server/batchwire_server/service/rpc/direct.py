"""Reads over a plain TCP connection, which costs both sides far less for each byte than gRPC does.

A key is known only to the process that gave it out. So under `--processes`, the first one accepts every
connection, and passes each to the process that the start of its key names.
"""

import array
import asyncio
import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from batchwire._shared.frames import (
    CHECKED_FRAME,
    KEY_BYTES,
    check_message,
    checked_frame,
    checksum,
    open_frame,
)
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.service.auth.callers import Caller
from batchwire_server.service.rpc.calls import Calls, Piece
from batchwire_server.service.rpc.sockets import SocketLink, SocketReads

GONE_S = 120
"""A client whose host has vanished must not keep its window pinned for ever."""

_DAY_S = 86_400
_PROCESS_BYTES = 8  # of a key
_MORE = getattr(socket, "MSG_MORE", 0)


@dataclass(frozen=True)
class DirectPort:
    """Where `--direct-listen` is bound."""

    ip: str
    port: int
    listener: socket.socket | None = None
    """None in a secondary process of `--processes`."""


class DirectLink(SocketLink):
    """A `Link` over TCP. Each piece follows its message, straight from the segment.

    A thread of its own does the sending, so that copying into the kernel neither holds up the event loop nor
    confines all streams to one core.
    """

    transport = "direct"
    piece_bytes = 1 << 20  # so that it is still in the core's cache when the client checks it

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, GONE_S * 1000)
        self._sending = sock.dup()  # the thread's own, which cannot be closed under it
        self._sending.settimeout(_DAY_S)  # with none, the event loop's socket would block too
        self._thread = ThreadPoolExecutor(1, "direct")

    async def send(self, message: bytes, fd: int | None = None) -> None:
        await self._on_thread(self._sending.sendall, checked_frame(message))

    async def send_pieces(self, pieces: Sequence[Piece]) -> None:
        await self._on_thread(self._write_pieces, pieces)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which ends a send that is under way
        self._thread.submit(self._sending.close)
        self._thread.shutdown(wait=False)

    async def _read_message(self) -> bytes:
        nbytes, expected = open_frame(await self._read(CHECKED_FRAME.size))
        return check_message(await self._read(nbytes), expected)

    async def _on_thread(self, write: Callable[[Any], None], what: Any) -> None:
        def written() -> bool:
            """An error that crossed the future would be a cycle, and keep the stream's buffers."""
            try:
                write(what)
            except OSError:
                return False
            return True

        if not await self._loop.run_in_executor(self._thread, written):
            raise ConnectionResetError

    def _write_pieces(self, pieces: Sequence[Piece]) -> None:
        for response, piece in pieces:
            response.piece_bytes, response.checksum = len(piece), checksum(piece, response.sequence)
            self._sending.sendall(checked_frame(response.SerializeToString()), _MORE)
            self._sending.sendall(piece)


class Direct(SocketReads):
    """Serves this process's Reads on the direct port, if there is one."""

    def __init__(self, calls: Calls, port: DirectPort | None) -> None:
        super().__init__(calls, DirectLink)
        self._port, self._process = port, secrets.token_bytes(_PROCESS_BYTES)
        self._passing: socket.socket | None = None
        """Under `--processes`, the primary process sends connections from this, and the others receive."""

    def start(self, *, among_others: bool) -> None:
        if self._port is None:
            return
        if among_others:
            self._passing = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._passing.setblocking(False)
        if self._port.listener:
            self._spawn(self._accept(self._port.listener))
        elif self._passing:
            self._passing.bind(self._name_of(self._process))
            asyncio.get_running_loop().add_reader(self._passing, self._take_over, self._passing)

    def offer(self, caller: Caller) -> pb.DirectOffer | None:
        if self._port is None:
            return None
        key, proof = self._new_key(caller, self._process)
        ip = "" if ipaddress.ip_address(self._port.ip).is_unspecified else self._port.ip
        return pb.DirectOffer(ip=ip, port=self._port.port, key=key, proof=proof)

    async def stop(self) -> None:
        if self._passing:
            asyncio.get_running_loop().remove_reader(self._passing)
            self._passing.close()
        await super().stop()

    def _name_of(self, process: bytes) -> str:
        assert self._port
        return f"\0batchwire-direct-{self._port.port}-{process.hex()}"

    def _pass_on(self, sock: socket.socket, key: bytes) -> None:
        """Passes a connection to the process that gave out its key. If there is none, the connection ends."""
        if self._passing and self._port and self._port.listener:
            descriptor = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [sock.fileno()])
            self._passing.sendmsg([key], [descriptor], 0, self._name_of(key[:_PROCESS_BYTES]))

    def _take_over(self, passing: socket.socket) -> None:
        with contextlib.suppress(OSError):
            key, fds, _, _ = socket.recv_fds(passing, KEY_BYTES, 1)
            if key in self._offers and fds:
                sock = socket.socket(fileno=fds.pop())
                sock.set_inheritable(False)
                sock.setblocking(False)
                self._spawn(self._serve(sock, key))
            for fd in fds:
                os.close(fd)
