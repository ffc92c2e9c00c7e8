"""Tells a slow link from a frozen server, by the bytes that arrive on a channel's socket.

gRPC cannot. It shows only whole messages, one of which may take minutes, and its pings time out when their
answers queue behind that data. Linux counts each socket's bytes, so there we ask the kernel.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator

SILENCE_S = 6.0
"""A server that sends nothing for this long is taken to be frozen."""
CHECK_S = 0.25
HEARTBEAT_BYTES = 512
"""Between two checks, heartbeats and the answers to pings come to less than this."""

_HOUR_MS = 3_600_000
_BYTES_RECEIVED = struct.Struct("=128xQ")  # tcpi_bytes_received, in Linux's struct tcp_info
_USER_TIMEOUT = struct.Struct("=I")
_serials = itertools.count()


class Watchdog:
    """Follows the channel of one attempt at a call, from a thread of its own.

    gRPC does not say which socket a channel has. But it sets the socket's TCP_USER_TIMEOUT to the channel's
    keepalive timeout, so each channel is given a timeout of its own, `mark_ms`, to be found by. Should that
    fail, whole messages still count as signs of life.
    """

    def __init__(self, on_data: Callable[[], None]) -> None:
        """`on_data` is called while more than heartbeats are arriving."""
        self.on_data = on_data
        self.mark_ms = _HOUR_MS + next(_serials) % _HOUR_MS
        self.silent = False
        """Whether the channel was hung up on, for its silence."""
        self._messages = 0
        self._fd: int | None = None

    def heard_message(self) -> None:
        self._messages += 1

    @contextlib.contextmanager
    def running(self, hang_up: Callable[[], object]) -> Iterator[None]:
        ended = threading.Event()
        thread = threading.Thread(target=self._follow, args=(ended, hang_up), name="batchwire", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _follow(self, ended: threading.Event, hang_up: Callable[[], object]) -> None:
        """Silence is counted in checks, so time that this process spends suspended does not count."""
        nbytes = messages = quiet_checks = 0
        while not ended.wait(CHECK_S):
            new_bytes, new_messages = self._bytes_received() - nbytes, self._messages - messages
            nbytes, messages = nbytes + new_bytes, messages + new_messages
            if new_bytes > HEARTBEAT_BYTES:
                self.on_data()
            quiet_checks = 0 if new_bytes or new_messages else quiet_checks + 1
            if quiet_checks * CHECK_S >= SILENCE_S:
                self.silent = True
                hang_up()
                return

    def _bytes_received(self) -> int:
        if self._fd is None or not self._is_ours(self._fd):
            self._fd = next(filter(self._is_ours, _descriptors()), None)
        return 0 if self._fd is None else _tcp_option(self._fd, socket.TCP_INFO, _BYTES_RECEIVED)

    def _is_ours(self, fd: int) -> bool:
        return _tcp_option(fd, socket.TCP_USER_TIMEOUT, _USER_TIMEOUT) == self.mark_ms


def _descriptors() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        return []


def _tcp_option(fd: int, option: int, layout: struct.Struct) -> int:
    """0 unless `fd` is a TCP socket. Python's own socket objects would take the descriptor over."""
    value, length = ctypes.create_string_buffer(layout.size), ctypes.c_uint32(layout.size)
    _libc().getsockopt(fd, socket.IPPROTO_TCP, option, value, ctypes.byref(length))
    return layout.unpack(value)[0]


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Its calls keep the GIL: they never block, and winning it back from a busy trainer is slow."""
    return ctypes.PyDLL(None)
