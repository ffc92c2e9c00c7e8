"""The entry point of a loader's private server. It is the same server, set up over a pipe from its parent."""

import contextlib
import json
import os
import secrets
import select
import socket
import sys
import threading
from pathlib import Path

from batchwire import Dataset
from batchwire._dataset import PythonSource
from batchwire_server import machine
from batchwire_server.engine.catalog import Catalog, Grant
from batchwire_server.engine.engine import Resources
from batchwire_server.service.auth import OneGrant
from batchwire_server.service.server import Settings, run
from batchwire_server.sizes import parse_size
from batchwire_server.storage import Access
from batchwire_server.workers import Code

PARENT_POLL_MS = 250


def main() -> None:
    pipe = socket.socket(fileno=int(sys.argv[1]))
    pipe.set_inheritable(False)
    catalog = Catalog()
    with pipe.makefile("rb") as requests:
        if not (line := requests.readline()).endswith(b"\n"):
            return
        request = json.loads(line)
        for item in request["code"]:
            name, kind, workers = item["name"], item["kind"], item["workers"]
            catalog.code.add(name, Code(kind, pickled=requests.read(item["pickled"]), workers=workers))
            if kind != "map":
                catalog.datasets[name] = Dataset(PythonSource(name, kind, workers))
    threading.Thread(target=_end_with_parent, args=(pipe, request["parent"], catalog), daemon=True).start()

    def announce(address: str) -> None:
        with contextlib.suppress(OSError):
            pipe.sendall(f"{address}\n".encode())

    # An abstract socket leaves nothing behind, however either side dies. The token keeps other users out.
    listen = f"unix-abstract:batchwire-{secrets.token_hex(16)}" if sys.platform == "linux" else "127.0.0.1:0"
    run(Settings(listen, catalog, OneGrant(Grant(Access()), request["token"]), _resources()), announce)
    os._exit(0)


def _resources() -> Resources:
    """It has no flags, so the environment stands in. By default the trainer keeps most of the machine."""
    ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = machine.memory_bytes() // 4 // max(1, int(ranks_here) if ranks_here.isdecimal() else 1)
    memory, cache_dir, cache_size, spill_size = (
        os.environ.get(f"BATCHWIRE_{name}") for name in ("MEMORY", "CACHE_DIR", "CACHE_SIZE", "SPILL_SIZE")
    )
    return Resources(
        memory_bytes=parse_size(memory) if memory else share,
        cache_dir=Path(cache_dir).expanduser() if cache_dir else None,
        cache_bytes=parse_size(cache_size) if cache_size else Resources.cache_bytes,
        spill_bytes=parse_size(spill_size) if spill_size else None,
    )


def _end_with_parent(pipe: socket.socket, parent: int, catalog: Catalog) -> None:
    closed = select.poll()
    closed.register(pipe, select.POLLIN)
    while not closed.poll(PARENT_POLL_MS) and os.getppid() == parent:
        pass
    try:
        catalog.code.close()
    finally:
        os._exit(0)
