"""Checks our batches, times Batchwire and its peers in turn, and prints tables of the medians."""

import argparse
import contextlib
import signal
import sys
import time
from pathlib import Path

from benchmarks.compare.cases import CASES, FIRST, LATER
from benchmarks.compare.chart import draw_chart
from benchmarks.compare.results import RESULTS, Results
from benchmarks.compare.tables import print_tables, rate
from benchmarks.compare.verify import verify
from benchmarks.harness import DATA, on_s3, say, warm
from benchmarks.loaders import LOADERS, is_ours
from benchmarks.trial import TrialFailed, available, trial
from benchmarks.workloads import WORKLOADS

STEPS = "check", "time", "report"


def runs_of(case):
    """Each run that can be made and compared here, and whether its later epochs are wanted."""
    runs = {}
    for comparison in case.comparisons:
        peers = [peer for peer in comparison.peers if available(peer.loader)]
        if peers and available(comparison.ours.loader):
            for run in comparison.ours, *peers:
                runs[run] = runs.get(run) or comparison.epoch == LATER
    return runs


def setting_of(case):
    return on_s3(WORKLOADS[case.comparisons[0].ours.workload]) if case.s3 else contextlib.nullcontext()


def check_case(case):
    with setting_of(case):
        for run, later in runs_of(case).items():
            if is_ours(run.loader):
                verify(run, later=later)
                say(f"{case.name}: the batches of {run} are right.")


def time_round(case):
    """The runs take turns, so that a slow spell of the machine falls on all of them."""
    for folder in {WORKLOADS[run.workload].folder for run in runs_of(case)}:
        warm(folder)
    trials = {}
    for run, later in runs_of(case).items():
        figures = trial(*run, warmed=True, first_s=case.first_s, later_s=case.later_s if later else 0)
        rates = [rate(figures[epoch]) for epoch in (FIRST, LATER) if epoch in figures]
        say(f"{case.name}: {run}: {', then '.join(rates)}")
        trials[str(run)] = figures
    return trials


def time_case(case, count, results):
    began, rounds = time.strftime("%Y-%m-%d %H:%M"), []
    with setting_of(case):
        for _ in range(count):
            rounds.append(time_round(case))
            results.save(case.name, began, rounds)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--only", choices=STEPS, help="do one step. Timing ends with the report")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--resume", action="store_true", help="skip the cases whose rounds are all saved")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the raw trials")
    parser.add_argument("--chart", type=Path, default=DATA / "performance.png")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case is called {', '.join(sorted(unknown))}. Choose from {', '.join(CASES)}.")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    return arguments


def chosen_cases(arguments, results):
    if missing := [entry.label for loader, entry in LOADERS.items() if not available(loader)]:
        say(f"Not installed, and left out: {'; '.join(missing)}.")
    cases = [CASES[name] for name in arguments.cases or CASES if runs_of(CASES[name])]
    if arguments.resume:
        return [case for case in cases if len(results.rounds(case.name)) < arguments.rounds]
    return cases


def report(results, chart):
    if not results.cases:
        sys.exit(f"There are no results in {results.path}. Time a case first.")
    print_tables(results)
    if headlines := results.headlines():
        draw_chart(headlines, chart)
        say(f"The chart is in {chart}, and the raw trials in {results.path}.")


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers and their files go too
    results, failed = Results(arguments.results), []
    for case in [] if arguments.only == "report" else chosen_cases(arguments, results):
        if arguments.only != "time":
            check_case(case)
        if arguments.only != "check":
            try:
                time_case(case, arguments.rounds, results)
            except TrialFailed as error:  # the other cases are still worth having
                say(f"{case.name} failed:\n{error}")
                failed.append(case.name)
    if arguments.only != "check":
        report(results, arguments.chart)
    if failed:
        sys.exit(f"Failed, so any figures are older or have fewer rounds: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
