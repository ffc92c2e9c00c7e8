"""Finds what is wrong with a config's sources and code before a client does.

A server looks only for what is missing, which is quick. `serve --check` opens everything.
"""

import asyncio
import contextlib
import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.connection import Pipe

from batchwire import Error
from batchwire._shared.children import start_child
from batchwire._shared.errors import InvalidRequest
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import machine
from batchwire_server.base.progress import Cancelled, Progress
from batchwire_server.base.sizes import format_size
from batchwire_server.config.loading import Config
from batchwire_server.engine.engine import Engine
from batchwire_server.python.process import Code
from batchwire_server.storage import Access, Storage, is_remote

CHECKING_S = 5.0
IMPORT_S = 120.0
LOOKS = 20
"""A listing stops after this many folders or pages, since its source exists and may be very large."""

log = logging.getLogger(__name__)


class _ShortListing(Progress):
    def check(self) -> None:
        if self.ticks > LOOKS:
            raise Cancelled


def warn_of_mistakes(config: Config) -> None:
    if not (config.datasets or config.allow or config.tokens):
        log.warning("Nothing can be opened. Name a dataset with NAME=PATH, or add --allow PREFIX.")
    if config.allow and config.tokens and not config.token_file:
        log.warning("No token gets the --allow prefixes. Put `allow` in its [tokens.NAME] table.")
    if config.memory and config.memory >= (available := machine.memory_bytes()):
        log.warning(
            "--memory leaves nothing of the %s that this process may use, so it may be killed. Lower it.",
            format_size(available),
        )


async def report_what_is_missing(config: Config) -> None:
    """Logs missing sources and code, and lets the server start all the same. It waits only briefly."""

    def report() -> None:
        warn_of_sources(config.paths())
        for problem in import_problems(config.code):
            log.error("%s", problem)

    thread = threading.Thread(target=report, name="checking", daemon=True)
    thread.start()
    await asyncio.to_thread(thread.join, CHECKING_S)


def warn_of_sources(paths: Iterable[tuple[str, str]]) -> None:
    """Takes each dataset's name with a path. They are only warned of, since a volume may be filled later.

    Remote ones are looked for in the background, since a store may take long to answer.
    """
    storage, remote = Storage(), []

    def look(some: Iterable[tuple[str, str]]) -> None:
        for name, path in some:
            try:
                looks = _ShortListing()
                storage.find(storage.resolve([path], Access(), looks)[0], Access(), looks)
            except Cancelled:
                pass
            except Error as error:
                log.warning("Dataset %r cannot be read yet: %s", name, error)

    for name, path in paths:
        if is_remote(path):
            remote.append((name, path))
        elif not (os.path.lexists(path) or re.search(r"[*?[{]", path)):
            log.warning("Dataset %r is at %r, which does not exist.", name, path)
        else:
            look([(name, path)])
    if remote:
        threading.Thread(target=look, args=(remote,), name="sources", daemon=True).start()


def import_problems(code: Mapping[str, Code]) -> list[str]:
    """Imports each target in a child process, since users' code never runs in the server's own."""
    targets = [(name, t) for name, each in code.items() for t in (each.target, each.worker_init) if t]
    if not targets:
        return []
    problems: list[str] = []
    ours, theirs = Pipe()
    with theirs:
        fds = [theirs.fileno()]
        child = start_child(
            "batchwire_server.service.process.import_check", "main", [os.getpid(), *fds], pass_fds=fds
        )
    with ours, contextlib.ExitStack() as stack:
        stack.callback(child.wait)
        stack.callback(child.kill)
        for name, target in targets:
            try:
                ours.send_bytes(target.encode())
                if not ours.poll(IMPORT_S):
                    raise TimeoutError
                problem = ours.recv_bytes().decode()
            except (EOFError, OSError):
                return [*problems, f"Importing {target!r}, the code of {name!r}, crashed or never ended."]
            if problem:
                problems.append(f"The code of {name!r}, {target!r}, cannot be imported: {problem}.")
    return problems


def open_everything(config: Config, engine: Engine, progress: Progress) -> Iterator[tuple[bool, str]]:
    """Whether each Map function and dataset works, and a line about it."""
    for name, code in config.code.items():
        if code.kind == "map":
            try:
                engine.catalog.code.identify(name, "map", progress)
                yield True, f"Map {name!r} loads."
            except Error as error:
                yield False, f"Map {name!r} does not load: {error}"
    operator = replace(config.default_grant, access=Access())  # who is told every cause
    for name in config.datasets:
        try:
            data = pb.Data(dataset=pb.Dataset(sources=[name]))
            plan = engine.snapshots.open(data, operator, progress).answer(pb.OpenRequest(), progress)
        except (Error, InvalidRequest) as error:
            yield False, f"Dataset {name!r} does not open: {error}"
            continue
        yield (
            True,
            f"Dataset {name!r} opens" + (f", with {plan.rows:,} rows." if plan.HasField("rows") else "."),
        )
        yield from ((True, f"Warning for dataset {name!r}: {warning}") for warning in plan.warnings)
