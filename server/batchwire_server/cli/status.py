"""`batchwire status`: who reads what, on every replica, and what holds each stream back."""

import argparse
import json
import sys
import time
from collections import Counter
from typing import Any

from batchwire import Server, Unavailable
from batchwire._shared.stages import ADVICE
from batchwire._transport.channels import Endpoint
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.cli import remote
from batchwire_server.cli.terminal import counted, printable, say, table, wrapped

ANSWER_S = 5.0
WATCH_S = 2.0
DATASET_WIDTH = 40
_CLEAR = "\x1b[H\x1b[2J"
_HEADINGS = "dataset grant peer rank epoch step transport rows/s waiting slowest replica"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", nargs="?", metavar="ADDR", help=f"a name or a list of replicas; default: {remote.DEFAULT}")
    add("--json", action="store_true", help="print one JSON object")
    add("--watch", action="store_true", help=f"print it again every {WATCH_S:g} s, until Ctrl-C")


def run(arguments: argparse.Namespace) -> int:
    server = remote.server_at(arguments.address)
    while True:
        report = survey(server)
        if not (report["replicas"] or arguments.watch):
            raise Unavailable("\n".join(report["problems"]))
        if arguments.json:
            say(json.dumps(report, indent=None if arguments.watch else 2))
        else:
            if arguments.watch:
                sys.stdout.write(_CLEAR if sys.stdout.isatty() else "\n")
            say("\n".join(_lines(report)))
        if not arguments.watch:
            return 1 if report["problems"] else 0
        time.sleep(WATCH_S)


def survey(server: Server) -> dict[str, Any]:
    """The JSON object that docs/cli.md describes. Its keys are public."""
    answers, problems = remote.on_each_replica(server, _list_streams)
    addresses = {answer.replica: address for address, answer in answers.items()}  # one may have several
    keys = [field.name for field in pb.StreamStatus.DESCRIPTOR.fields]
    streams = [
        {key: getattr(stream, key) for key in keys} | {"replica": address}
        for address in addresses.values()
        for stream in answers[address].streams
    ]
    streams.sort(key=lambda s: (s["grant"], s["dataset"], s["world_size"], s["rank"], s["peer"]))
    replicas = [
        {"address": address, "streams": len(answers[address].streams)} for address in addresses.values()
    ]
    return {"streams": streams, "replicas": replicas, "problems": list(problems)}


def _list_streams(endpoint: Endpoint) -> pb.ListStreamsResponse:
    with endpoint.channel() as channel:
        return endpoint.start_unary(channel, "ListStreams", pb.ListStreamsRequest(), ANSWER_S).result()


def _lines(report: dict[str, Any]) -> list[str]:
    streams, replicas = report["streams"], report["replicas"]
    lines = [*table([_HEADINGS.upper().split(), *map(_row, streams)], indent=""), ""] if streams else []
    spread = ", ".join(f"{replica['streams']:,} on {replica['address']}" for replica in replicas)
    total = f"{counted(len(streams), 'stream')} on {counted(len(replicas), 'replica')}"
    lines += wrapped(f"{total}: {spread}." if len(replicas) > 1 else f"{total}.")
    for stage, count in Counter(stream["slowest_stage"] for stream in streams).most_common():
        if stage != "trainer":
            lines += wrapped(f"{counted(count, 'stream')} held back by {stage}. {ADVICE[stage]}")
    return lines + [line for problem in report["problems"] for line in wrapped(problem, "Not shown: ")]


def _row(stream: dict[str, Any]) -> list[str]:
    dataset = printable(stream["dataset"])
    if len(dataset) > DATASET_WIDTH:  # the end of a path says most
        dataset = dataset[:10] + "..." + dataset[13 - DATASET_WIDTH :]
    return [
        dataset,
        stream["grant"],
        stream["peer"],
        f"{stream['rank']}/{stream['world_size']}",
        f"{stream['epoch']:,}",
        f"{stream['step']:,}",
        stream["transport"],
        f"{stream['rows_per_s']:,.0f}",
        f"{stream['wait_share']:.0%}",
        stream["slowest_stage"],
        stream["replica"],
    ]
