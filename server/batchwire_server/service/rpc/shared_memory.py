"""Reads over an abstract Unix socket, which can pass descriptors and leaves nothing behind.

Only a process in this network namespace can reach it, and only with a key from an authorised Attach.
"""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Coroutine
from typing import Any

from batchwire._shared.wire import FRAME, KEY_BYTES, SOCKET_PREFIX, encode_response
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.service.auth.callers import Caller
from batchwire_server.service.rpc.calls import Calls
from batchwire_server.service.rpc.failures import failure_of

KEY_LIFE_S = 10.0


class SocketLink:
    """A `Link` over the Unix socket. It sends a segment's descriptor in place of its bytes."""

    shared_memory = True

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._loop, self._received = sock, asyncio.get_running_loop(), bytearray()

    async def read(self, nbytes: int) -> bytes:
        while len(self._received) < nbytes:
            if not (more := await self._loop.sock_recv(self._socket, 1 << 16)):
                raise ConnectionResetError
            self._received += more
        found = bytes(self._received[:nbytes])
        del self._received[:nbytes]
        return found

    async def receive(self) -> pb.ReadRequest:
        (nbytes,) = FRAME.unpack(await self.read(FRAME.size))
        limits.enforce(
            nbytes, limits.REQUEST_BYTES, "Bytes in a request", "Use a folder, a glob or a manifest."
        )
        return pb.ReadRequest.FromString(await self.read(nbytes))

    async def send(self, message: bytes, fd: int | None = None) -> None:
        frame = FRAME.pack(len(message)) + message
        while fd is not None:
            try:
                frame, fd = frame[socket.send_fds(self._socket, [frame], [fd]) :], None
            except BlockingIOError:
                await asyncio.sleep(0.01)
        if frame:
            await self._loop.sock_sendall(self._socket, frame)


class SharedMemory:
    """Listens for loaders on this host, and serves their Reads on the event loop."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._name = calls, SOCKET_PREFIX + secrets.token_hex(16)
        self._offers: dict[bytes, tuple[Caller, bytes]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener: socket.socket | None = None

    def start(self) -> None:
        """Does nothing where the system has no such sockets or memory: gRPC then carries the bytes."""
        with contextlib.suppress(AttributeError, OSError):
            os.close(os.memfd_create("batchwire"))
            self._listener = socket.create_server(f"\0{self._name}", family=socket.AF_UNIX, backlog=1024)
            self._listener.setblocking(False)
            self._spawn(self._accept(self._listener))

    def offer(self, caller: Caller) -> pb.AttachResponse:
        if self._listener is None:
            return pb.AttachResponse()
        key, proof = secrets.token_bytes(KEY_BYTES), secrets.token_bytes(KEY_BYTES)
        self._offers[key] = caller, proof
        asyncio.get_running_loop().call_later(KEY_LIFE_S, self._offers.pop, key, None)
        return pb.AttachResponse(socket=self._name, key=key, proof=proof)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    self._spawn(self._serve((await asyncio.get_running_loop().sock_accept(listener))[0]))
                except OSError:  # out of descriptors: the client falls back to gRPC
                    await asyncio.sleep(0.1)

    async def _serve(self, sock: socket.socket) -> None:
        link = SocketLink(sock)
        with sock, contextlib.suppress(OSError):
            key = await asyncio.wait_for(link.read(KEY_BYTES), KEY_LIFE_S)
            if (offer := self._offers.pop(key, None)) is None:
                return
            caller, proof = offer
            await asyncio.get_running_loop().sock_sendall(sock, proof)
            try:
                await self._calls.read(link, caller)
            except ConnectionError:
                pass
            except Exception as error:
                await link.send(encode_response(pb.ReadResponse(failure=failure_of(error))))
            finally:
                # The cancelled listener must let go of the socket before it closes.
                await asyncio.sleep(0)
