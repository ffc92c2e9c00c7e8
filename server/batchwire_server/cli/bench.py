"""`batchwire bench`: how fast a loader goes on the user's own data, and what holds it back."""

import argparse
import dataclasses
import json
import sys
import time
import warnings
from typing import Any

from batchwire import DataError, Loader
from batchwire._shared.server import choose_server, with_credentials
from batchwire._shared.stages import ADVICE, slowest_stage
from batchwire_server.cli.dataset_options import add_dataset_options, at_least, dataset_of
from batchwire_server.cli.terminal import counted, say, table, wrapped

FEW_STEPS = 4
TRANSPORTS = {"grpc": "gRPC", "shared_memory": "shared memory", "direct": "the direct transport"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    add = parser.add_argument
    add("--batch-size", type=at_least(1, int), default=256, metavar="N", help="default: 256")
    add("--seconds", type=at_least(0, float), default=10, metavar="S", help="how long to read; default: 10")
    add(
        "--step-ms", type=at_least(0, float), default=0, metavar="MS", help="act as a trainer with such steps"
    )
    add("--no-shuffle", action="store_true", help="read in the stored order")
    add("--server", metavar="ADDR", help="default: $BATCHWIRE_SERVER, else a private server")
    add("--no-shared-memory", action="store_true", help="use the network, even on one host")
    add("--no-direct", action="store_true", help="use gRPC, even if the server has a direct port")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    dataset = dataset_of(arguments)
    server = dataclasses.replace(
        with_credentials(arguments.server) if arguments.server else choose_server(None),
        shared_memory=not arguments.no_shared_memory,
        direct=not arguments.no_direct,
    )
    shuffle = not arguments.no_shuffle
    with (
        Loader(
            dataset,
            arguments.batching or arguments.batch_size,
            shuffle=shuffle,
            rank=0,
            world_size=1,
            server=server,
        ) as loader,
        warnings.catch_warnings(),
    ):
        warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", sys.stderr)
        result = measure(loader, seconds=arguments.seconds, step_s=arguments.step_ms / 1000)
    say(json.dumps(result, indent=2) if arguments.json else "\n".join(_lines(result, arguments.step_ms)))


def measure(loader: Loader, *, seconds: float, step_s: float = 0.0) -> dict[str, Any]:
    """The clock starts once the first batch is here, so start-up is no part of the rates or the stages."""
    opened = time.perf_counter()
    if not (epoch_steps := len(loader)):
        raise DataError("The dataset has no rows, so there is nothing to measure.")
    batches = loader.repeat()
    next(batches)
    first, began = loader.stats(), time.perf_counter()
    while True:
        if step_s:
            time.sleep(step_s)
        next(batches)
        if (elapsed := time.perf_counter() - began) >= seconds:
            break
    last = loader.stats()
    rows, steps, nbytes, wait_s = (last[key] - first[key] for key in ("rows", "steps", "bytes", "wait_s"))
    stage_s = {stage: spent - first["stage_s"][stage] for stage, spent in last["stage_s"].items()}
    if not any(stage_s.values()):  # every batch read was made along with the first
        stage_s = last["stage_s"]
    slowest = slowest_stage(stage_s, wait_s=wait_s, elapsed_s=elapsed, transport=last["transport"])
    about_install = last["advice"].removeprefix(ADVICE[last["slowest_stage"]])
    return {
        "rows_per_s": rows / elapsed,
        "mb_per_s": nbytes / elapsed / 1e6,
        "first_batch_s": began - opened,
        "elapsed_s": elapsed,
        "wait_s": wait_s,
        "rows": rows,
        "steps": steps,
        "bytes": nbytes,
        "epochs": steps / epoch_steps,
        "steps_per_epoch": epoch_steps,
        "transport": last["transport"],
        "stage_s": stage_s,
        "slowest_stage": slowest,
        "advice": ADVICE[slowest] + about_install,
    }


def _lines(result: dict[str, Any], step_ms: float) -> list[str]:
    elapsed, busy = result["elapsed_s"], sum(result["stage_s"].values()) or 1
    shares = ", ".join(f"{stage} {seconds / busy:.0%}" for stage, seconds in result["stage_s"].items())
    slowest = result["slowest_stage"]
    rows = [
        ("Speed", f"{result['rows_per_s']:,.0f} rows/s, {result['mb_per_s']:,.1f} MB/s"),
        ("First batch", f"after {result['first_batch_s']:.2f} s"),
        (
            "Read",
            f"{counted(result['rows'], 'row')} ({result['epochs']:,.2f} epochs) in {elapsed:.1f} s, "
            f"over {TRANSPORTS[result['transport']]}",
        ),
        ("Waiting", f"{result['wait_s'] / elapsed:.0%} of the time"),
        ("Server's time", shares),
        ("Slowest stage", slowest + (" (this loop)" if slowest == "trainer" and not step_ms else "")),
    ]
    notes = [result["advice"]]
    if result["steps_per_epoch"] <= FEW_STEPS:
        notes.append("An epoch has so few batches that this mostly measures the cost of starting one.")
    elif result["epochs"] >= 2:
        notes.append("Epochs after the first may come from the cache, so a larger dataset can be slower.")
    return [*table(rows, indent=""), "", *(line for note in notes for line in wrapped(note))]
