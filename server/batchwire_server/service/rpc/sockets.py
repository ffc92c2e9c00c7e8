"""What the shared-memory socket and the direct port have in common: Reads outside gRPC, by one-time keys.

An authorised Attach gets a key and a proof. The client connects and sends the key, the server answers with
the proof, and then each side sends framed messages.
"""

import asyncio
import contextlib
import secrets
import socket
from abc import abstractmethod
from collections.abc import Coroutine
from typing import Any

from batchwire._shared.frames import KEY_BYTES, encode_response
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.service.auth.callers import Caller
from batchwire_server.service.rpc.calls import Calls, Link
from batchwire_server.service.rpc.failures import failure_of

HANDSHAKE_S = 10.0
"""How long a key lasts, and how long a connection may say nothing before its Read has begun."""


class SocketLink(Link):
    """A `Link` over a connected socket, which it does not own. Subclasses say how messages are framed."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._loop, self._received = sock, asyncio.get_running_loop(), bytearray()
        self._timeout_s: float | None = HANDSHAKE_S

    async def receive(self) -> pb.ReadRequest:
        message = await self._read_message()
        self._timeout_s = None  # a trainer may pause for as long as it likes
        return pb.ReadRequest.FromString(message)

    async def fail(self, failure: pb.Failure) -> None:
        """Closing with requests unread would reset the connection, and might lose this last message."""
        await self.send(encode_response(pb.ReadResponse(failure=failure)))
        self._socket.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(HANDSHAKE_S):
            while await self._loop.sock_recv(self._socket, 1 << 16):
                await asyncio.sleep(0)

    def close(self) -> None:
        """Called before the socket is closed."""

    @abstractmethod
    async def _read_message(self) -> bytes: ...

    async def _read(self, nbytes: int) -> bytes:
        limits.enforce(
            nbytes, limits.REQUEST_BYTES, "Bytes in a request", "Use a folder, a glob or a manifest."
        )
        while len(self._received) < nbytes:
            try:
                async with asyncio.timeout(self._timeout_s):
                    more = await self._loop.sock_recv(self._socket, 1 << 16)
            except OSError:  # it timed out, or the network broke
                more = b""
            if not more:
                raise ConnectionResetError
            self._received += more
        found = bytes(self._received[:nbytes])
        del self._received[:nbytes]
        return found


class SocketReads:
    """The keys given out for one listener, and the Reads that they began. Only the event loop calls it."""

    def __init__(self, calls: Calls, link_type: type[SocketLink]) -> None:
        self._calls, self._link_type = calls, link_type
        self._offers: dict[bytes, tuple[Caller, bytes]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _pass_on(self, sock: socket.socket, key: bytes) -> None:
        """Called for a key that is not known here, before the connection is closed."""

    def _new_key(self, caller: Caller, prefix: bytes = b"") -> tuple[bytes, bytes]:
        """A key that carries the caller's grant, and its proof."""
        key, proof = prefix + secrets.token_bytes(KEY_BYTES - len(prefix)), secrets.token_bytes(KEY_BYTES)
        self._offers[key] = caller, proof
        asyncio.get_running_loop().call_later(HANDSHAKE_S, self._offers.pop, key, None)
        return key, proof

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                try:
                    self._spawn(self._serve((await asyncio.get_running_loop().sock_accept(listener))[0]))
                except OSError:  # out of descriptors: the client falls back to gRPC
                    await asyncio.sleep(0.1)

    async def _serve(self, sock: socket.socket, key: bytes = b"") -> None:
        """`key` is given if another process has read it already."""
        loop = asyncio.get_running_loop()
        with sock, contextlib.suppress(OSError):
            async with asyncio.timeout(HANDSHAKE_S):
                while len(key) < KEY_BYTES:
                    if not (more := await loop.sock_recv(sock, KEY_BYTES - len(key))):
                        return
                    key += more
            if (offer := self._offers.pop(key, None)) is None:
                self._pass_on(sock, key)
                return
            caller, proof = offer
            with contextlib.closing(self._link_type(sock)) as link:
                await loop.sock_sendall(sock, proof)
                if failure := await self._read(link, caller):
                    await link.fail(failure)

    async def _read(self, link: SocketLink, caller: Caller) -> pb.Failure | None:
        try:
            await self._calls.read(link, caller)
        except ConnectionError:
            pass
        except Exception as error:
            return failure_of(error, caller)
        finally:
            # The cancelled listener must let go of the socket before it is read again, or closed.
            await asyncio.sleep(0)
        return None
