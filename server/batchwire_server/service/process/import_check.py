"""The child process in which `checking` tries users' modules. It imports next to nothing itself."""

import contextlib
import os
import pkgutil
import threading
import time
from multiprocessing.connection import Connection


def main(server: int, pipe_fd: int) -> None:
    """Answers each target with what is wrong with it, or with nothing."""
    pipe = Connection(pipe_fd)
    os.set_inheritable(pipe_fd, False)
    os.dup2(2, 1)  # the server's own output is for its addresses
    threading.Thread(target=_end_with, args=(server,), daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        while True:
            target, problem = pipe.recv_bytes().decode(), ""
            try:
                pkgutil.resolve_name(target)
            except BaseException as error:
                problem = repr(error)
            pipe.send_bytes(problem.encode(errors="backslashreplace"))
    os._exit(0)


def _end_with(server: int) -> None:
    """An import that hangs must not outlive the server."""
    while os.getppid() == server:
        time.sleep(0.1)
    os._exit(1)
