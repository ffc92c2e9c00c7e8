"""Checks our batches, times cold passes of Batchwire and its best peer in turn, and prints their medians."""

import argparse
import sys
import time
from dataclasses import replace

from benchmarks.compare.results import RESULTS, Results
from benchmarks.compare.tables import print_table, rate, times
from benchmarks.harness import child, evict, result_of, say
from benchmarks.passes.arguments import can_run, parse_arguments
from benchmarks.passes.cases import CASES, COLD_WORKLOADS
from benchmarks.passes.trial import stored
from benchmarks.passes.verify import verify
from benchmarks.trial import available, interpreter

HEADER = "cold pass", "Batchwire, rows/s", "best peer", "its rows/s", "ratio", "first batch, s", "the peer's"


def measure(name, w, arguments):
    """Gives the case's line of the table. Runs take turns, so that a slow spell falls on both."""
    case, began = CASES[name], time.strftime("%Y-%m-%d %H:%M")

    def timed(run):
        evict(files)
        python = sys.executable if run.reader == "hand" else interpreter(run.reader)[0]
        place = "s3" if case.s3 else "disk"
        trial = result_of(child("passes.trial", case.workload, arguments.scale, place, *run, python=python))
        say(
            f"{name}, {run.label}: {rate(trial['rows_per_s'])} rows/s, "
            f"first batch in {trial['first_batch_s']:.2f} s, {trial['cpu_s']:.1f} CPU s"
        )
        return trial

    with stored(w, s3=case.s3) as files:
        for run in case.ours, *case.peers:
            if run.reader == "batchwire" and not arguments.no_check:
                verify(replace(w, memory=run.memory), s3=case.s3)
                say(f"{name}: the batches are right with --memory {run.memory}.")
        # The first peer runs in every round. So does any other that wins a heat, which may be by luck.
        peers = [run for run in case.peers if run.reader == "hand" or available(run.reader)]
        winner = max(peers, key=lambda run: timed(run)["rows_per_s"]) if peers[1:] else peers[0]
        runs = dict.fromkeys([case.ours, peers[0], winner])
        rounds = [{run.label: timed(run) for run in runs} for _ in range(arguments.rounds)]

    results = Results(RESULTS)
    results.save(f"pass-{name}", began, rounds)
    rates, waits = results.cold_pass(name), results.cold_pass(name, "first_batch_s")
    figures = rate(rates.ours), rates.peer_label, rate(rates.peer), times(rates.ratio)
    return [case.label, *figures, f"{waits.ours:.2f}", f"{waits.peer:.2f}"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.passes", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--no-check", action="store_true", help="leave out the untimed pass")
    arguments = parse_arguments(parser)
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case is called {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}.")
    chosen = [name for name in arguments.cases or CASES if can_run(name, s3=CASES[name].s3)]
    lines = {}
    try:
        for workload in dict.fromkeys(CASES[name].workload for name in chosen):
            w = COLD_WORKLOADS[workload].scaled(arguments.scale)
            with w.written(keep=arguments.keep):
                for name in chosen:
                    if CASES[name].workload == workload:
                        lines[name] = measure(name, w, arguments)
    finally:  # the cases before a failure are still worth having
        print_table(HEADER, "lrlrrrr", [lines[name] for name in chosen if name in lines])


if __name__ == "__main__":
    main()
