"""Starts a Python process of our own: the embedded server, a secondary server process or a worker."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PATH_VARIABLE = "_BATCHWIRE_PATH"
_PROGRAM = (
    f"import importlib, os, sys; sys.path[:] = os.environ.pop('{_PATH_VARIABLE}').split('\\n'); "
    "module, function, *numbers = sys.argv[1:]; del sys.argv[1:]; "
    "getattr(importlib.import_module(module), function)(*map(int, numbers))"
)


def start_child(
    module: str,
    function: str,
    numbers: Sequence[int],
    *,
    pass_fds: Sequence[int],
    cwd: str | None = None,
    environment: Mapping[str, str] = os.environ,
) -> subprocess.Popen[bytes]:
    """Call `function(*numbers)` in a new interpreter, which finds modules where this one does.

    The child has a session of its own. So Ctrl-C reaches only its parent, and it shares one process group
    with its own children.
    """
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, module, function, *map(str, numbers)],
        stdin=subprocess.DEVNULL,
        env={**environment, _PATH_VARIABLE: "\n".join(map(os.path.abspath, sys.path))},
        pass_fds=pass_fds,
        cwd=cwd,
        start_new_session=True,
    )
