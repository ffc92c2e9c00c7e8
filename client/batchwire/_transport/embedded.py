"""The private server: a child process that ends when its pipe to this one closes."""

import contextlib
import json
import os
import pickle
import secrets
import socket
import subprocess
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from batchwire._shared.children import start_child
from batchwire._shared.errors import Unavailable
from batchwire._shared.ranks import ranks_on_host
from batchwire._shared.server import Server
from batchwire._transport.channels import Endpoint
from batchwire._transport.forks import keep_from_children, no_forks

EXIT_WAIT_S = 1.2


class Code(NamedTuple):
    """A pickled source or function. The server passes it, unopened, to its workers."""

    name: str
    kind: str
    workers: int | None
    pickled: bytes


class Embedded:
    """One loader's server. `choose` starts it, from the thread of a call, and starts it again if it has died.

    The embedded servers of a host divide one allowance of memory. Each is told, over its pipe, whenever the
    number of ranks or of this process's running servers changes.
    """

    def __init__(self, code: Sequence[Code], *, cwd: str, upstream: Server, rank: int) -> None:
        """If `upstream` has an address, it is a finisher, which reads its rows from there."""
        self._code, self._cwd, self._upstream = code, cwd, upstream.address and (upstream, rank)
        self.name = ", ".join(upstream.address or ["the embedded server"])
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._endpoint: Endpoint | None = None
        self._closed = False
        self._world_size = 1
        self._starting = threading.Lock()
        self._lock = threading.RLock()  # the garbage collector may call `close` on a thread that holds it

    def choose(self) -> Endpoint:
        with self._starting:
            if not (self._endpoint and self._child and self._child[0].poll() is None):
                self._stop(wait_s=0)
                self._endpoint = self._start()
            endpoint = self._endpoint
        _share_out()  # The ranks may have joined since the last call.
        return endpoint

    def note_world_size(self, world_size: int) -> None:
        self._world_size = world_size

    def failed(self, endpoint: Endpoint, *, silent: bool) -> bool:
        if silent and endpoint is self._endpoint:
            self._stop(wait_s=0)
        return False

    def close(self) -> None:
        self._closed = True
        self._stop(wait_s=EXIT_WAIT_S)

    def _start(self) -> Endpoint:
        # Popen waits for a pipe to close, which a child forked meanwhile would hold open for its life.
        with no_forks(), self._lock:
            if self._closed:
                raise Unavailable("it has been closed")
            pipe, theirs = map(keep_from_children, socket.socketpair())
            with theirs:
                process = start_child(
                    "batchwire_server.service.process.embedded",
                    "main",
                    [theirs.fileno()],
                    pass_fds=[theirs.fileno()],
                    cwd=self._cwd if os.path.isdir(self._cwd) else None,
                )
            self._child = process, pipe
            _running.append(weakref.ref(self))
        token = secrets.token_hex(32)
        request = {"token": token, "parent": os.getpid(), "share": _share(), "upstream": self._upstream}
        with contextlib.suppress(OSError), pipe.makefile("rb") as replies:
            pipe.sendall(pickle.dumps(request | {"code": list(map(tuple, self._code))}))
            if address := replies.readline().decode().strip():
                return Endpoint(address, token=token)
        self._stop(wait_s=EXIT_WAIT_S)
        raise ChildProcessError(
            f"it could not start (exit status {process.returncode}; its error is printed above)"
        )

    def _stop(self, *, wait_s: float) -> None:
        with self._lock:
            child, self._child, self._endpoint = self._child, None, None
        if child:
            process, pipe = child
            with contextlib.suppress(OSError), pipe:
                pipe.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(wait_s)
            process.kill()
            process.wait()
            with contextlib.suppress(ValueError):  # in a forked child, which starts with none
                _running.remove(weakref.ref(self))
            _share_out()

    def _tell(self, share: dict[str, int]) -> None:
        """Never waits. A server that is still starting is told once it has started."""
        if (child := self._child) and self._endpoint:
            line = json.dumps(share).encode() + b"\n"
            with contextlib.suppress(OSError):
                child[1].send(line, socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0))


_running: list[weakref.ref[Embedded]] = []
os.register_at_fork(after_in_child=_running.clear)


def _servers() -> list[Embedded]:
    return [server for reference in _running.copy() if (server := reference())]


def _share() -> dict[str, int]:
    servers = _servers()
    world_size = max((server._world_size for server in servers), default=1)
    return {"ranks": ranks_on_host(world_size), "loaders": max(1, len(servers))}


def _share_out() -> None:
    """Tells each running server its share of memory, and does so again if that changes meanwhile.

    It takes no lock, since the garbage collector may call it.
    """
    told = None
    while _servers() and (share := _share()) != told:
        for server in _servers():
            server._tell(share)
        told = share
