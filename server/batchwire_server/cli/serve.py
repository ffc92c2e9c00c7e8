"""`batchwire serve`."""

import argparse
import logging
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NoReturn

from batchwire import Error
from batchwire_server.config.options import OPTIONS
from batchwire_server.service.process import logs

if TYPE_CHECKING:
    from batchwire_server.config.loading import Config

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "datasets", nargs="*", metavar="NAME=PATH", help="name a file, folder, glob, manifest or s3:// URI"
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file; flags override it, or add to it")
    for key, option in OPTIONS.items():
        flag, kind = f"--{key.replace('_', '-')}", option.kinds[0]
        if kind is bool:
            parser.add_argument(flag, action="store_const", const=True, help=option.help)
        elif kind is list:
            parser.add_argument(flag, action="append", metavar=option.metavar, help=option.help)
        else:
            parser.add_argument(flag, type=kind, metavar=option.metavar, help=option.help)


def run(arguments: argparse.Namespace) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # until there is something to drain
    from batchwire_server.config.loading import load

    _serve(load(arguments.config, vars(arguments), arguments.datasets), None)


def sibling(pipe_fd: int) -> NoReturn:
    """The entry point of each further process of `--processes`, which the first sets up over a pipe."""
    pipe = Connection(pipe_fd)
    os.set_inheritable(pipe.fileno(), False)
    _serve(pipe.recv(), pipe)


def _serve(config: "Config", first_process: Connection | None) -> NoReturn:
    logs.configure(config.log_format, config.log_level)  # before gRPC is loaded
    from batchwire_server.service.process import standalone

    status = 0
    try:
        if first_process:
            standalone.run_sibling(config, first_process)
        else:
            standalone.run(config, lambda lines: print(*lines, sep="\n", flush=True))
    except (Error, ValueError, OSError) as error:
        if config.log_format != "json" and not first_process:
            raise
        log.error("%s", error)
        status = 1
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)  # an ordinary exit would wait for threads, and one may be stuck in a read
