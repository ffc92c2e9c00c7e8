"""`batchwire warm`: has every replica read a dataset into its disk cache."""

import argparse
import sys
import time

from batchwire._shared.data_messages import data_to_message
from batchwire._transport.channels import Endpoint
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.cli import remote
from batchwire_server.cli.dataset_options import add_dataset_options, dataset_of
from batchwire_server.cli.terminal import counted, say, showing_progress


def configure(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    parser.add_argument(
        "--server", metavar="ADDR", help=f"a name or a list of replicas; default: {remote.DEFAULT}"
    )


def run(arguments: argparse.Namespace) -> int:
    request = pb.WarmRequest(data=data_to_message(dataset_of(arguments), str))
    server, began = remote.server_at(arguments.server), time.monotonic()
    reports: dict[Endpoint, pb.Progress] = {}

    def warm(endpoint: Endpoint) -> tuple[pb.Warmed, float]:
        def show(report: pb.Progress) -> None:
            """The bar follows the replica that is furthest behind."""
            progress.check()
            reports[endpoint] = report
            last = min(reports.copy().values(), key=lambda each: each.done / (each.total or float("inf")))
            progress.task, progress.done, progress.total = last.task, last.done, last.total

        try:
            warmed = remote.follow(endpoint, "Warm", request, "warmed", show, server.timeout_s)
        finally:
            reports.pop(endpoint, None)
        return warmed, time.monotonic() - began

    with showing_progress() as progress:
        results, problems = remote.on_each_replica(server, warm)
    for address, (warmed, seconds) in results.items():
        say(f"{address}: warmed {counted(warmed.rows, 'row')} in {seconds:.1f} s.")
        for warning in warmed.warnings:
            say(f"{address}: Warning: {warning}", sys.stderr)
    for problem in problems:
        say(f"batchwire warm: {problem}", sys.stderr)
    return 1 if problems else 0
