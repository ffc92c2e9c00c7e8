"""`batchwire serve`: loads the config, sets up the log, and runs or checks a shared server."""

import argparse
import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NoReturn

from batchwire import Error
from batchwire_server.base import temporary
from batchwire_server.cli.terminal import counted, say, showing_progress
from batchwire_server.config.options import OPTIONS
from batchwire_server.service.process import logs

if TYPE_CHECKING:
    from batchwire_server.config.loading import Config

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "datasets", nargs="*", metavar="NAME=PATH", help="name a file, folder, glob, manifest or URI"
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file; flags override it, or add to it")
    parser.add_argument(
        "--watch-config", action="store_true", help="reload datasets and grants when it changes, as on SIGHUP"
    )
    parser.add_argument("--check", action="store_true", help="open every dataset and map, report, and exit")
    for key, option in OPTIONS.items():
        flag, kind = f"--{key.replace('_', '-')}", option.kinds[0]
        if kind is bool:
            parser.add_argument(flag, action="store_const", const=True, help=option.help)
        elif kind is list:
            parser.add_argument(flag, action="append", metavar=option.metavar, help=option.help)
        else:
            parser.add_argument(flag, type=kind, metavar=option.metavar, help=option.help)


def run(arguments: argparse.Namespace) -> NoReturn:
    hangup = threading.Event()
    if not arguments.check:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # until there is something to drain
        signal.signal(signal.SIGHUP, lambda *_: hangup.set())
    if arguments.watch_config and not arguments.config:
        raise ValueError("--watch-config needs a --config to watch.")
    from batchwire_server.config.loading import load

    config = load(arguments.config, {key: getattr(arguments, key) for key in OPTIONS}, arguments.datasets)

    def serve() -> int:
        from batchwire_server.service.process import standalone

        announce = functools.partial(print, sep="\n", flush=True)
        standalone.run(config, lambda lines: announce(*lines), hangup, watch=arguments.watch_config)
        return 0

    _exit_after(config, functools.partial(_check, config) if arguments.check else serve)


def secondary(pipe_fd: int) -> NoReturn:
    """The entry point of each secondary process of `--processes`, which the primary sets up over a pipe."""
    signal.signal(signal.SIGHUP, lambda *_: None)  # the primary process reloads for them all
    pipe = Connection(pipe_fd)
    os.set_inheritable(pipe.fileno(), False)
    config = pipe.recv()

    def serve() -> int:
        from batchwire_server.service.process import standalone

        standalone.run_secondary(config, pipe)
        return 0

    _exit_after(config, serve, logs_errors=True)


def _check(config: "Config") -> int:
    from batchwire_server.service.process import standalone

    problems = 0
    with showing_progress() as progress:
        for works, line in standalone.check(config, progress):
            say(line, sys.stdout if works else sys.stderr)
            problems += not works
    say(f"Found {counted(problems, 'problem')}." if problems else "No problems.")
    return 1 if problems else 0


def _exit_after(config: "Config", work: Callable[[], int], *, logs_errors: bool = False) -> NoReturn:
    """`work` imports the server itself, since the log must be set up before gRPC is loaded."""
    logs.configure(config.log_format, config.log_level)
    try:
        status = work()
    except (Error, ValueError, OSError) as error:
        if config.log_format != "json" and not logs_errors:
            raise
        log.error("%s", error)
        status = 1
    temporary.remove_all()
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)  # an ordinary exit would wait for threads, and one may be stuck in a read
