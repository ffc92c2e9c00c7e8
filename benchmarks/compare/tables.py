"""Prints the results as Markdown, for the README and docs/performance.md."""

from benchmarks.compare.cases import CASES, FIRST, LATER, PEERS, Run
from benchmarks.loaders import LOADERS


def rate(rows_per_s):
    """To three figures."""
    rounded = float(f"{rows_per_s:.3g}")
    for unit, suffix in (1e6, "M"), (1e3, "k"):
        if rounded >= unit:
            return f"{rounded / unit:#.3g}".rstrip(".") + suffix
    return f"{rounded:g}"


def times(ratio):
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.1f}"


def print_table(header, alignment, rows):
    """`alignment` has an `l` or an `r` for each column."""
    if rows:
        print(f"\n| {' | '.join(header)} |")
        print("|" + "".join({"l": "---|", "r": "--:|"}[side] for side in alignment))
        for row in rows:
            print(f"| {' | '.join(row)} |")


def print_headlines(results):
    for title, outcomes in results.headlines().items():
        rows = [
            [label, rate(outcome.ours), outcome.peer_label, rate(outcome.peer), times(outcome.ratio)]
            for label, outcome in outcomes.items()
        ]
        print_table((title, "Batchwire, rows/s", "best peer", "its rows/s", "ratio"), "lrlrr", rows)


def print_comparisons(results):
    def row(comparison, outcome):
        target = f"{comparison.target or ''}"
        if comparison.target and outcome.ratio < comparison.target:
            target += ", missed"
        rates = rate(outcome.ours), outcome.peer_label, rate(outcome.peer)
        return [comparison.label, *rates, times(outcome.ratio), target]

    rows = [
        row(comparison, outcome)
        for name, case in CASES.items()
        for comparison in case.comparisons
        if (outcome := results.outcome(name, comparison))
    ]
    print_table(("case", "Batchwire, rows/s", "peer", "its rows/s", "ratio", "target"), "lrlrrl", rows)


def print_rates(results, title, epoch, workloads):
    """Every loader's rate, on the cases that are named after their workloads."""
    names, rows = [name for name in workloads if results.rounds(name)], []
    for loader, entry in LOADERS.items():
        medians = [results.median(name, Run(loader, name), epoch) for name in names]
        if any(medians):
            rows.append([entry.label, *(rate(median) if median else "" for median in medians)])
    print_table([title, *(f"`{name}`" for name in names)], "l" + "r" * len(names), rows)


def print_tables(results):
    print_headlines(results)
    print_comparisons(results)
    print_rates(results, "rows/s in the first epoch", FIRST, [*PEERS, "parquet_images"])
    print_rates(results, "rows/s in later epochs", LATER, PEERS)
    began = sorted(case["began"] for case in results.cases.values())
    counts = sorted({len(case["rounds"]) for case in results.cases.values()})
    print(
        f"\nRounds in a median: {' or '.join(map(str, counts))}. Cases began from {began[0]} to {began[-1]}."
    )
