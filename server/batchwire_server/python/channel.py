"""The link between the server and a worker: messages on a socket, and bulk bytes in shared memory.

Messages are marshalled, so they hold only plain values and reading one runs no code. Requests and answers
alternate, so one shared buffer in each direction can be used over and over.
"""

import marshal
import mmap
import os
import select
import socket
import struct
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwire._shared.memfd import new_memfd

POLL_S = 0.05
_HEADER = struct.Struct("<QQ")  # the sizes of the message and of its bulk


def new_shared_file() -> int:
    """A file with no name, for two processes to map. It lies in memory where the system has memfds."""
    try:
        return new_memfd("batchwire-worker")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


class SharedBuffer:
    """A buffer in shared memory, which grows as it is needed."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._bytes = np.empty(0, np.uint8)

    def view(self, size: int) -> np.ndarray:
        """The first `size` bytes. Growing keeps what was written."""
        if size > len(self._bytes):
            file_bytes = os.fstat(self.fd).st_size
            if file_bytes < size:
                file_bytes = max(size, 2 * len(self._bytes), 1 << 16)
                os.ftruncate(self.fd, file_bytes)
            self._bytes = np.frombuffer(mmap.mmap(self.fd, file_bytes), np.uint8)
        return self._bytes[:size]

    def close(self) -> None:
        os.close(self.fd)


class Channel:
    """One end of the link. It raises `OSError` or `EOFError` once the other side has gone."""

    def __init__(
        self,
        link: socket.socket,
        *,
        outbox: SharedBuffer,
        inbox: SharedBuffer,
        idle: Callable[[], None] | None = None,
    ) -> None:
        """`idle` is called every so often during a wait, and may raise to end it."""
        self.link, self.outbox, self.inbox, self._idle = link, outbox, inbox, idle
        link.settimeout(POLL_S if idle else None)

    def send(self, message: Any, bulk: int = 0) -> None:
        """Sends a message, along with the first `bulk` bytes of `outbox`."""
        body = marshal.dumps(message)
        self._transfer(self.link.send, memoryview(_HEADER.pack(len(body), bulk) + body))

    def receive(self) -> tuple[Any, np.ndarray]:
        """The next message and its bulk bytes, which stay valid until the next `send`."""
        size, bulk = _HEADER.unpack(self._read(_HEADER.size))
        return marshal.loads(self._read(size)), self.inbox.view(bulk)

    def has_message(self) -> bool:
        poll = select.poll()
        poll.register(self.link, select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        self.link.close()
        self.outbox.close()
        self.inbox.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        self._transfer(self.link.recv_into, memoryview(data))
        return data

    def _transfer(self, call: Callable[[memoryview], int], rest: memoryview) -> None:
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
