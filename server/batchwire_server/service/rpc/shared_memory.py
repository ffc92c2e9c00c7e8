"""Reads over an abstract Unix socket, which can pass descriptors and leaves nothing behind.

Only a process in this network namespace can reach it, and only with a key from an authorised Attach.
"""

import asyncio
import contextlib
import os
import secrets
import socket

from batchwire._shared.frames import FRAME, SOCKET_PREFIX
from batchwire._shared.memfd import new_memfd
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.service.auth.callers import Caller
from batchwire_server.service.rpc.calls import Calls
from batchwire_server.service.rpc.sockets import SocketLink, SocketReads


class SharedMemoryLink(SocketLink):
    """A `Link` over the Unix socket. It sends a segment's descriptor in place of its bytes."""

    transport = "shared_memory"

    async def send(self, message: bytes, fd: int | None = None) -> None:
        frame = FRAME.pack(len(message)) + message
        while fd is not None:
            try:
                frame, fd = frame[socket.send_fds(self._socket, [frame], [fd]) :], None
            except BlockingIOError:
                await asyncio.sleep(0.01)
        if frame:
            await self._loop.sock_sendall(self._socket, frame)

    async def _read_message(self) -> bytes:
        (nbytes,) = FRAME.unpack(await self._read(FRAME.size))
        return await self._read(nbytes)


class SharedMemory(SocketReads):
    """Listens for loaders on this host, and serves their Reads on the event loop."""

    def __init__(self, calls: Calls) -> None:
        super().__init__(calls, SharedMemoryLink)
        self._name: str | None = None

    def start(self) -> None:
        """Does nothing where the system has no such sockets or memory: gRPC then carries the bytes."""
        name = SOCKET_PREFIX + secrets.token_hex(16)
        with contextlib.suppress(AttributeError, OSError):
            os.close(new_memfd("batchwire"))
            self._spawn(self._accept(socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=1024)))
            self._name = name

    def offer(self, caller: Caller) -> pb.AttachResponse:
        if self._name is None:
            return pb.AttachResponse()
        key, proof = self._new_key(caller)
        return pb.AttachResponse(socket=self._name, key=key, proof=proof)
