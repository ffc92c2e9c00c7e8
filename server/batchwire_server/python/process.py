"""One worker process, as the server sees it."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from batchwire import DataError
from batchwire_server.python.worker import parcel
from batchwire_server.python.worker.channel import NO_MEMFD, Channel, Mailbox, new_memfd

_START = (
    "import os, sys; numbers = map(int, sys.argv[2:]); del sys.argv[1:]; "
    "sys.path[:] = os.environ.pop('_BATCHWIRE_PATH').split('\\n'); "
    "from batchwire_server.python.worker.main import main; main(*numbers)"
)
_THREAD_COUNTS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"
_EXIT_S = 0.3


@dataclass(frozen=True)
class Code:
    """A user's object or function: either `pickled` or `target`."""

    kind: Literal["indexable", "iterable", "map"]
    pickled: bytes | None = field(default=None, repr=False)
    """From `batchwire._pickling.dump`. It only ever comes over the embedded server's private pipe."""
    target: str | None = None
    """As in "package.module:attr". For a source, a class or factory is called with `arguments`, and an
    instance is used as it is. For Map, a class is called with them, and a function gets them too."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    worker_init: str | None = None
    """A target too."""
    workers: int | None = None


class Died(Exception):
    """The process has gone. The message says how."""


class WorkerProcess:
    """Used by one thread, which must outlive it: the kernel kills a worker when that thread ends."""

    def __init__(self, worker_id: int, workers: int, *, watch: Callable[[bool], None]) -> None:
        """`watch` is called all through a wait, with whether the worker just showed life. It may raise."""
        self._watch = watch
        ours, theirs = socket.socketpair()
        requests, answers = Mailbox(new_memfd()), Mailbox(new_memfd())
        self._channel = Channel(ours, outbox=requests, inbox=answers, idle=self._idle)
        self._arguments = [os.getpid(), theirs.fileno(), requests.fd, answers.fd, worker_id, workers]
        self._theirs = theirs
        self._interruptible = False
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, code: Code, pickle_fd: int) -> tuple[int | None, str]:
        """Spawn it, load the code, and return as `Worker.loaded`. `pickle_fd` may hold `code.pickled`."""
        environment = {
            "PYTHONHASHSEED": "0",  # workers must agree on the order of a set, as forked ones would
            **os.environ,
            **dict.fromkeys(_THREAD_COUNTS, "1"),
            "_BATCHWIRE_PATH": "\n".join(sys.path),
        }
        with self._theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START, "batchwire-worker", *map(str, self._arguments)],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[fd for fd in (*self._arguments[1:4], pickle_fd) if fd != NO_MEMFD],
                start_new_session=True,  # out of reach of Ctrl-C, and in one group with its own children
            )
        pickled, arguments = code.pickled or b"", pickle.dumps(dict(code.arguments))
        request = "load", (code.kind, len(pickled), pickle_fd, code.target, arguments, code.worker_init)
        return self.ask(request, then=pickled if pickle_fd == NO_MEMFD else b"")[0]

    def ask(self, request: Any, parts: Sequence[Any] = (), *, then: bytes = b"") -> tuple[Any, np.ndarray]:
        """The result, and its bulk, which is good until the next call. After an exception, `end` it."""
        self._interruptible = False  # a word must not land in the middle of the request
        bulk = parcel.append(self._channel.outbox, 0, parts) if parts else 0
        try:
            self._channel.send(request, bulk)
            self._channel.write(then)
            self._interruptible = True
            while True:
                (status, result), data = self._channel.receive()
                if status == "failed":
                    raise DataError(result)
                if status == "done":
                    return result, data
                self._watch(True)
        except (EOFError, OSError):
            raise Died(self._epitaph()) from None

    def interrupt(self) -> None:
        """Ask it to answer as soon as the row in hand is done."""
        if self._interruptible:
            self._interruptible = False
            self._channel.send(("stop", ()))

    def check(self) -> None:
        if self._child and self._child.poll() is not None:
            raise Died(self._epitaph())

    def end(self, *, gently: bool = False) -> None:
        """`gently` leaves an idle worker a moment to run its exit handlers."""
        self._theirs.close()
        self._channel.close()
        if self._child:
            if gently:
                self._linger()
            with contextlib.suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()

    def _idle(self) -> None:
        self.check()  # its socket may live on in a child of its own
        self._watch(False)

    def _linger(self) -> int | None:
        assert self._child
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_S)
        return self._child.returncode

    def _epitaph(self) -> str:
        status = self._linger()
        if status is None:
            return "closed its link to the server"
        if status >= 0:
            return f"exited with status {status}"
        name = next((known.name for known in signal.Signals if known == -status), "?")
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"was killed by signal {-status} ({name}){hint}"
