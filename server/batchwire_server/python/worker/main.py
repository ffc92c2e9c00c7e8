"""Where a worker process starts, and how it is tied to the server's life."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def main(server: int, link_fd: int, inbox_fd: int, outbox_fd: int, worker_id: int, workers: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _end_with(server)
    from batchwire_server.python.channel import Channel, SharedBuffer
    from batchwire_server.python.worker.worker import Worker

    for fd in link_fd, inbox_fd, outbox_fd:
        os.set_inheritable(fd, False)
    for stream in sys.stdout, sys.stderr:
        if stream:  # a worker may be killed at any moment, with no chance to flush
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    link = socket.socket(fileno=link_fd)
    os.register_at_fork(after_in_child=link.close)  # a user's child must never answer in the worker's place
    worker = Worker(
        Channel(link, outbox=SharedBuffer(outbox_fd), inbox=SharedBuffer(inbox_fd)), worker_id, workers
    )
    with contextlib.suppress(EOFError, OSError):
        worker.serve()


def _end_with(server: int) -> None:
    """Ends this process when the server ends. A signal does it where possible, as that needs no GIL."""

    def watch() -> None:
        while os.getppid() == server:
            time.sleep(0.1)
        os._exit(1)

    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    if not prctl or prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        threading.Thread(target=watch, daemon=True).start()
    if os.getppid() != server:
        os._exit(1)
