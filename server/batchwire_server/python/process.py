"""One worker process, as the server sees it."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from batchwire import DataError
from batchwire._shared.children import start_child
from batchwire_server.python.channel import Channel, SharedBuffer, new_shared_file
from batchwire_server.python.worker import serialization

_THREAD_COUNTS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"
_EXIT_S = 0.3

Request = tuple[str, tuple[Any, ...]]
"""The name of a method of `Worker`, and its arguments."""


@dataclass(frozen=True)
class Code:
    """A user's object or function: either `pickled` or `target`."""

    kind: Literal["indexable", "iterable", "map"]
    pickled: bytes | None = field(default=None, repr=False)
    """From `user_code.dump_code`. It only ever comes over the embedded server's private pipe."""
    target: str | None = None
    """As in "package.module:attr". For a source, a class or factory is called with `arguments`, and an
    instance is used as it is. For Map, a class is called with them, and a function gets them too."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    worker_init: str | None = None
    """Names a function that each worker calls once, in the same form as `target`."""
    workers: int | None = None
    sharded: bool | None = None
    """As for `from_iterable`. Pickled code carries its own setting."""


class WorkerDied(Exception):
    """The process has gone. The message says how."""


class WorkerProcess:
    """One thread owns it, and must outlive it, because the kernel kills a worker when that thread ends."""

    def __init__(
        self, worker_id: int, workers: int, pickle_fd: int | None, *, watch: Callable[[bool], None]
    ) -> None:
        """Starts the process. During a wait, `watch` is told whether it has made progress, and may raise."""
        self._watch, self._interruptible = watch, False
        ours, theirs = socket.socketpair()
        requests, answers = SharedBuffer(new_shared_file()), SharedBuffer(new_shared_file())
        self._channel = Channel(ours, outbox=requests, inbox=answers, idle=self._idle)
        fds = [theirs.fileno(), requests.fd, answers.fd]
        environment = {
            "PYTHONHASHSEED": "0",  # workers must agree on the order of a set, as forked ones would
            **os.environ,
            **dict.fromkeys(_THREAD_COUNTS, "1"),
        }
        with theirs:
            try:
                self._child = start_child(
                    "batchwire_server.python.worker.main",
                    "main",
                    [os.getpid(), *fds, worker_id, workers],
                    pass_fds=fds if pickle_fd is None else [*fds, pickle_fd],
                    environment=environment,
                )
            except BaseException:
                self._channel.close()
                raise

    def load(self, code: Code, pickle_fd: int | None) -> tuple[int | None, str]:
        """Loads the code, and returns what `Worker.loaded` does. `pickle_fd` holds `code.pickled`."""
        arguments = pickle.dumps(dict(code.arguments))
        request = "load", (code.kind, pickle_fd, code.target, arguments, code.worker_init, code.sharded)
        return self.ask(request)[0]

    def ask(self, request: Request, parts: Sequence[Any] = ()) -> tuple[Any, np.ndarray]:
        """Returns the result and its bulk bytes, valid until the next call. If it raises, call `end`."""
        self._interruptible = False  # a "stop" must not be sent in the middle of the request
        bulk = serialization.append(self._channel.outbox, 0, parts) if parts else 0
        try:
            self._channel.send(request, bulk)
            self._interruptible = True
            while True:
                (status, result), data = self._channel.receive()
                if status == "failed":
                    raise DataError(result)
                if status == "done":
                    return result, data
                self._watch(True)
        except (EOFError, OSError):
            raise WorkerDied(self._how_it_ended()) from None

    def interrupt(self) -> None:
        """Asks the worker to answer as soon as its current row is done."""
        if self._interruptible:
            self._interruptible = False
            self._channel.send(("stop", ()))

    def check(self) -> None:
        if self._child.poll() is not None:
            raise WorkerDied(self._how_it_ended())

    def end(self, *, gently: bool = False) -> None:
        """`gently` leaves an idle worker a moment to run its exit handlers."""
        self._channel.close()
        if gently:
            self._wait_for_exit()
        with contextlib.suppress(OSError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    def _idle(self) -> None:
        self.check()  # its socket may live on in a child of its own
        self._watch(False)

    def _wait_for_exit(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_S)
        return self._child.returncode

    def _how_it_ended(self) -> str:
        status = self._wait_for_exit()
        if status is None:
            return "closed its link to the server"
        if status >= 0:
            return f"exited with status {status}"
        name = next((known.name for known in signal.Signals if known == -status), "?")
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"was killed by signal {-status} ({name}){hint}"
