"""Makes `os.fork` harmless.

A fork during a busy grpcio stream corrupts it silently. So every channel is closed before a fork, and
its user reconnects afterwards at the same position. Shared memory needs no pause, but a segment that
is held at a fork must never be written again, since the child may be reading it.
"""

import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import grpc

CLOSE_WAIT_S = 10.0
SETTLE_S = 0.5


class Interrupted(Exception):
    """The connection was closed on purpose: for a fork, or for a move."""


class _Guard:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.channels: set[grpc.Channel] = set()
        self.under_way: set[int] = set()
        """The threads that are forking. A count would go wrong if Ctrl-C cut a hook short."""


_guard = _Guard()
_private: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
_idle_channel: grpc.Channel | None = None
_count = 0


def mark() -> int:
    """Records the present moment, for `forked_since` to compare with."""
    return -1 if _guard.under_way else _count


def forked_since(earlier: int) -> bool:
    return earlier != _count


def keep_from_children(sock: socket.socket) -> socket.socket:
    """Closes this socket in forked children, whose copies would keep it open after this process died."""
    _private.add(sock)
    return sock


@contextmanager
def no_forks() -> Iterator[None]:
    """No thread forks within it."""
    with _guard.changed:
        _guard.changed.wait_for(lambda: not _guard.under_way)
        yield


@contextmanager
def guarded(connect: Callable[[], grpc.Channel]) -> Iterator[grpc.Channel]:
    global _idle_channel
    guard = _guard
    with no_forks():
        # gRPC shuts down in the background when its last channel goes, which a fork must not meet.
        _idle_channel = _idle_channel or grpc.insecure_channel("unix:/batchwire/unused")
        channel, before = connect(), _count
        guard.channels.add(channel)
    try:
        yield channel
    except Exception:
        if forked_since(before):
            raise Interrupted from None
        raise
    finally:
        channel.close()
        with guard.changed:
            guard.channels.discard(channel)
            guard.changed.notify_all()


def _before() -> None:
    global _count
    with _guard.changed:
        _guard.under_way.add(threading.get_ident())
        _count += 1
        for channel in _guard.channels:
            channel.close()
        _guard.changed.wait_for(lambda: not _guard.channels, CLOSE_WAIT_S)


def _in_parent() -> None:
    with _guard.changed:
        _guard.under_way.discard(threading.get_ident())
        _guard.changed.notify_all()


def _in_child() -> None:
    global _guard
    _guard = _Guard()
    for sock in list(_private):
        if (fd := sock.detach()) >= 0:
            os.close(fd)
    if _idle_channel:
        _let_grpc_settle()


def _let_grpc_settle() -> None:
    """gRPC starts threads in a child, and aborts it if its descriptors close before they are waiting on them.

    `subprocess` with a `preexec_fn` closes them all, and so does a daemon.
    """
    deadline, calm = time.monotonic() + SETTLE_S, 0
    with suppress(OSError):  # there is no /proc, or a thread has just ended
        while calm < 2 and time.monotonic() < deadline:
            others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
            calm = calm + 1 if all(map(_asleep, others)) else 0
            time.sleep(0 if calm else 0.0002)


def _asleep(thread: str) -> bool:
    with open(f"/proc/self/task/{thread}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2].startswith(b"S")


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
