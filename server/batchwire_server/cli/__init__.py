"""The `batchwire` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`.

They share `dataset_options` for a dataset's flags, `terminal` for output, and `remote` for calling servers.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import batchwire
from batchwire_server.cli.terminal import AS_FLAGS, say

COMMANDS = {
    "serve": "serve datasets to loaders",
    "health": "exit with 0 if a server is serving",
    "status": "show who reads what from a server's replicas, and what holds each stream back",
    "warm": "fill the disk caches of a server's replicas before a job starts",
    "inspect": "describe a dataset, rate its shuffle and list its problems",
    "index": "write a manifest, which freezes a dataset's list of shards",
    "tokenize": "write each shard's text as token ids, in parquet",
    "bench": "measure a loader on your data, and name the slowest stage",
    "demo": "make a small dataset, serve it, read it back and check it",
}


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from batchwire_server.base.kernel.compiled import slow_path

        say(f"batchwire {batchwire.__version__}")
        if slow_path():
            say(f"This install is on a slow path: {slow_path()}")
        parser.exit()


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    parser = argparse.ArgumentParser(prog="batchwire", description="Serves shuffled training batches.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version, and any slow path")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        if name in words[:1]:  # only the chosen one is imported
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
    arguments = parser.parse_args(words)
    try:
        return module.run(arguments) or 0
    except BrokenPipeError:  # as under `| head`; Python would complain again as it flushed on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (batchwire.Error, ValueError, OSError) as error:
        say(f"batchwire {arguments.command}: {error}", sys.stderr)
        if "sources" in arguments and isinstance(error, batchwire.DataError):
            say(AS_FLAGS, sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
