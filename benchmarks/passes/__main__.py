"""Checks our batches, times cold passes of Batchwire and its peer in turn, and prints their medians."""

import argparse
import statistics
from dataclasses import replace

from benchmarks.compare.tables import print_table, rate, times
from benchmarks.harness import child, evict, result_of, say
from benchmarks.passes.arguments import can_run, parse_arguments
from benchmarks.passes.cases import CASES, COLD_WORKLOADS
from benchmarks.passes.trial import stored
from benchmarks.passes.verify import verify

HEADER = "cold pass", "Batchwire, rows/s", "by hand", "ratio", "first batch, s", "by hand"


def measure(name, w, arguments):
    """Gives the case's line of the table. Runs take turns, so that a slow spell falls on both."""
    case = CASES[name]
    trials = {case.ours: [], case.peer: []}
    with stored(w, s3=case.s3) as files:
        for run in trials:
            if run.reader == "batchwire" and not arguments.no_check:
                verify(replace(w, memory=run.memory), s3=case.s3)
                say(f"{name}: the batches are right with --memory {run.memory}.")
        for run in [*trials] * arguments.rounds:
            evict(files)
            place = "s3" if case.s3 else "disk"
            trial = result_of(child("passes.trial", case.workload, arguments.scale, place, *run))
            trials[run].append(trial)
            who = "by hand" if run.reader == "hand" else f"Batchwire with {run.memory}"
            say(
                f"{name}, {who}: {rate(trial['rows_per_s'])} rows/s, "
                f"first batch in {trial['first_batch_s']:.2f} s, {trial['cpu_s']:.1f} CPU s"
            )

    def medians(figure):
        return [statistics.median(trial[figure] for trial in rounds) for rounds in trials.values()]

    ours, peers = medians("rows_per_s")
    waits = (f"{seconds:.2f}" for seconds in medians("first_batch_s"))
    return [case.label, rate(ours), rate(peers), times(ours / peers), *waits]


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
        print_table(HEADER, "lrrrrr", [lines[name] for name in chosen if name in lines])


if __name__ == "__main__":
    main()
