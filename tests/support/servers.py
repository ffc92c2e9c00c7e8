"""`batchwire serve`, as a child process on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCHWIRE = str(Path(sys.executable).with_name("batchwire"))
LATER_BATCHWIRE = (
    sys.executable,
    "-c",
    "from batchwire._shared import version; version.VERSION, version.PROTOCOL = '9.9', 99\n"
    "from batchwire_server.cli import main; main()",
)
"""The same command, as a release of another protocol would answer."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=20):
    """Wait for a condition. The deadline only stops a hang: it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class ServerProcess:
    def __init__(self, *arguments, listen="127.0.0.1:0", env=None, prefix=(), command=(BATCHWIRE,)):
        """`env` adds variables, and `prefix` is a command to run it under, such as prlimit."""
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (it lives as long as this object)
        self.process = subprocess.Popen(
            [*prefix, *command, "serve", *(["--listen", listen] if listen else []), *map(str, arguments)],
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.pid = self.process.pid
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), f"the server did not start: {line}{self.log()}"
        self.address = line.removeprefix("listening on ").strip()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def terminate(self):
        self.process.terminate()
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
