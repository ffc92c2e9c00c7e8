"""The entry point of a loader's private server. It is the same server, set up over a pipe from its parent."""

import contextlib
import json
import os
import pickle
import secrets
import select
import socket
import sys
import threading
from pathlib import Path

from batchwire import Dataset
from batchwire._shared.data.dataset import PythonSource
from batchwire_server.base import allocator, limits, machine, temporary
from batchwire_server.base.sizes import parse_size
from batchwire_server.engine.datasets.catalog import Catalog, Grant
from batchwire_server.engine.engine import Engine, Resources
from batchwire_server.python.process import Code
from batchwire_server.service.auth.callers import SingleToken
from batchwire_server.service.process.server import ServerParts, Settings, run
from batchwire_server.storage import Access

PARENT_POLL_MS = 250
LEAST_BYTES = 64 * limits.MIB
"""However many loaders a rank has, each gets this much, if the rank's whole share is as large."""


def main(pipe_fd: int) -> None:
    pipe = socket.socket(fileno=pipe_fd)
    pipe.set_inheritable(False)
    catalog = Catalog(runs_callers_templates=True)
    with pipe.makefile("rb") as requests:
        try:
            request = pickle.load(requests)  # The pipe is private to the parent.
        except (EOFError, pickle.UnpicklingError):
            return
    for name, kind, workers, pickled in request["code"]:
        catalog.code.add(name, Code(kind, pickled=pickled, workers=workers))
        if kind != "map":
            catalog.datasets[name] = Dataset(PythonSource(name, kind, workers))
    engines: list[Engine] = []  # empty until it has started
    threading.Thread(
        target=_follow_parent, args=(pipe, request["parent"], catalog, engines), daemon=True
    ).start()

    def note_engine(parts: ServerParts) -> contextlib.nullcontext[None]:
        engines.append(engine := parts.calls.engine)
        if request["upstream"]:
            from batchwire_server.engine.upstream import Upstream  # which only a finisher need load

            engine.snapshots = Upstream(catalog.code, *request["upstream"])
        return contextlib.nullcontext()

    def announce(address: str) -> None:
        with contextlib.suppress(OSError):
            pipe.sendall(f"{address}\n".encode())

    # An abstract socket leaves nothing behind, however either side dies. The token keeps other users out.
    listen = f"unix-abstract:batchwire-{secrets.token_hex(16)}" if sys.platform == "linux" else "127.0.0.1:0"
    authenticator, resources = SingleToken(Grant(Access()), request["token"]), _resources(request["share"])
    run(Settings(listen, catalog, authenticator, resources, additions=note_engine), announce)
    temporary.remove_all()
    os._exit(0)


def _resources(share: dict[str, int]) -> Resources:
    """The embedded server has no flags, so its limits come from environment variables."""
    cache_dir, cache_size, spill_size = (
        os.environ.get(f"BATCHWIRE_{name}") for name in ("CACHE_DIR", "CACHE_SIZE", "SPILL_SIZE")
    )
    return Resources(
        memory_bytes=_memory_bytes(**share),
        cache_dir=Path(cache_dir).expanduser() if cache_dir else None,
        cache_bytes=parse_size(cache_size) if cache_size else Resources.cache_bytes,
        spill_bytes=parse_size(spill_size) if spill_size else None,
    )


def _memory_bytes(ranks: int, loaders: int) -> int:
    """By default the trainers keep three quarters of the machine."""
    if given := os.environ.get("BATCHWIRE_MEMORY"):
        return parse_size(given)
    for_rank = machine.memory_bytes() // 4 // ranks
    return max(for_rank // loaders, min(for_rank, LEAST_BYTES))


def _follow_parent(pipe: socket.socket, parent: int, catalog: Catalog, engines: list[Engine]) -> None:
    """Take each new share of memory that the parent sends, and end when it or its pipe does."""
    readable, unread = select.poll(), b""
    readable.register(pipe, select.POLLIN)
    try:
        while os.getppid() == parent:
            if not readable.poll(PARENT_POLL_MS):
                continue
            if not (more := pipe.recv(1 << 16)):
                break
            *lines, unread = (unread + more).split(b"\n")
            if lines:
                _resize(engines[0], _memory_bytes(**json.loads(lines[-1])))
    finally:
        try:
            catalog.code.close()
        finally:
            temporary.remove_all()
            os._exit(0)


def _resize(engine: Engine, memory_bytes: int) -> None:
    if memory_bytes != engine.budget.total_bytes:
        engine.budget.resize(memory_bytes)
        engine.cache.make_room()
        allocator.trim()
