"""`batchwire inspect`. It reads the files in this process, unless it is given a `--server` to ask.

`report` makes the report, or `served` does with a server, and `text` prints it. `reading` reads the rows,
with any `contexts`, and notes their `problems`. `encoded` recognises files in cells, `shuffle` rates the
shuffle, and `preview` draws images.
"""

import argparse
import json

from batchwire_server.cli.dataset_options import add_dataset_options, at_least, dataset_of
from batchwire_server.cli.inspect.report import examine
from batchwire_server.cli.inspect.text import lines
from batchwire_server.cli.terminal import say, showing_progress


def configure(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    add = parser.add_argument
    add("--verify", action="store_true", help="read every row, through the ops, and report each bad one")
    add("--preview", type=_png, metavar="OUT.png", help="draw a sample of the images, after the ops")
    add("--batch-size", type=at_least(1, int), default=256, metavar="N", help="to rate the shuffle for")
    add("--server", metavar="ADDR", help="ask this server, which knows its own names, paths and maps")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    dataset = dataset_of(arguments)
    if arguments.server and arguments.preview:
        arguments.refuse("--preview reads the files itself, so it cannot go with --server")
    with showing_progress() as progress:
        if arguments.server:
            from batchwire_server.cli.inspect.served import examine_served  # which loads gRPC

            report = examine_served(dataset, arguments.server, progress, verify=arguments.verify)
        else:
            report = examine(
                dataset,
                progress,
                batch_size=arguments.batch_size,
                verify=arguments.verify,
                preview=arguments.preview,
            )
    say(json.dumps(report, indent=2) if arguments.json else "\n".join(lines(report)))
    return 0 if report["ok"] else 1


def _png(name: str) -> str:
    if not name.lower().endswith(".png"):  # as in `--preview a.rec b.rec`, which must not replace a shard
        raise argparse.ArgumentTypeError(f"{name!r} must end in .png")
    return name
