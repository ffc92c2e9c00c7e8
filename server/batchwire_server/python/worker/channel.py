"""The link between the server and one worker: messages on a socket, and bulk bytes in shared memory.

Messages are marshalled, so they hold only plain values and reading one runs no code. A request and its
answer alternate, which is what makes it safe to use one mailbox in each direction over and over.
"""

import marshal
import mmap
import os
import select
import socket
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

POLL_S = 0.05
NO_MEMFD = -1
_HEADER = struct.Struct("<QQ")  # the sizes of the message and of its bulk


def new_memfd() -> int:
    try:
        return os.memfd_create("batchwire-worker")
    except (AttributeError, OSError):
        return NO_MEMFD


class Mailbox:
    """Bytes that both processes see or, with no memfd, that travel after the message."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.shared = fd != NO_MEMFD
        self._bytes = np.empty(0, np.uint8)

    def view(self, size: int) -> np.ndarray:
        """The first `size` bytes. Growing keeps what was written."""
        if size > len(self._bytes):
            room = max(size, 2 * len(self._bytes), 1 << 16)
            if self.shared:
                if (found := os.fstat(self.fd).st_size) < size:
                    os.ftruncate(self.fd, found := room)
                self._bytes = np.frombuffer(mmap.mmap(self.fd, found), np.uint8)
            else:
                self._bytes = np.concatenate([self._bytes, np.empty(room - len(self._bytes), np.uint8)])
        return self._bytes[:size]

    def close(self) -> None:
        if self.shared:
            os.close(self.fd)


class Channel:
    """Raises `OSError` or `EOFError` once the other side has gone."""

    def __init__(
        self, link: socket.socket, *, outbox: Mailbox, inbox: Mailbox, idle: Callable[[], None] | None = None
    ) -> None:
        """`idle` is called every so often during a wait, and may raise to end it."""
        self.link, self.outbox, self.inbox, self._idle = link, outbox, inbox, idle
        link.settimeout(POLL_S if idle else None)

    def send(self, message: Any, bulk: int = 0) -> None:
        """The first `bulk` bytes of `outbox` go with it."""
        body = marshal.dumps(message)
        self.write(_HEADER.pack(len(body), bulk) + body)
        if bulk and not self.outbox.shared:
            self.write(self.outbox.view(bulk).data)

    def receive(self) -> tuple[Any, np.ndarray]:
        """A message and its bulk, which is good until the next `send`."""
        size, bulk = _HEADER.unpack(self.read(bytearray(_HEADER.size)))
        message = marshal.loads(self.read(bytearray(size)))
        data = self.inbox.view(bulk)
        if not self.inbox.shared:
            self.read(data.data)
        return message, data

    def has_message(self) -> bool:
        poll = select.poll()
        poll.register(self.link, select.POLLIN)
        return bool(poll.poll(0))

    def write(self, data: bytes | memoryview) -> None:
        self._move(self.link.send, memoryview(data))

    def read(self, into: bytearray | memoryview) -> bytearray | memoryview:
        self._move(self.link.recv_into, memoryview(into))
        return into

    def close(self) -> None:
        self.link.close()
        self.outbox.close()
        self.inbox.close()

    def _move(self, call: Callable[[memoryview], int], rest: memoryview) -> None:
        while rest:
            try:
                moved = call(rest)
            except TimeoutError:
                assert self._idle
                self._idle()
                continue
            if not moved:
                raise EOFError
            rest = rest[moved:]
