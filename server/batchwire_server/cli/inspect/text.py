"""Formats the report as lines of text."""

from collections.abc import Iterator
from typing import Any

from batchwire_server.base.sizes import format_size
from batchwire_server.cli.inspect.problems import PROBLEMS_KEPT
from batchwire_server.cli.terminal import AS_FLAGS, clipped, counted, printable, screen_width, table, wrapped

SHOWN_COLUMNS, SHOWN_CLASSES, SHOWN_PROBLEMS, NAME_WIDTH = 60, 10, 100, 32
_PLACES = {"local": "on disk", "s3": "remote"}


def lines(report: dict[str, Any]) -> Iterator[str]:
    warnings, problems = report["warnings"], [problem["message"] for problem in report["problems"]]
    sections = [
        _overview(report),
        _columns(report),
        _classes(report["classes"]),
        _sample(report),
        _suggestions(report["suggested_ops"]),
        _shuffle(report["shuffle"]),
        _listed("Warnings", warnings, len(warnings)),
        _listed("Problems", problems, report["problem_count"]),
        wrapped(AS_FLAGS) if warnings or problems else [],
    ]
    for section in filter(None, sections):
        yield from (*section, "")
    yield from _verdict(report)


def _overview(report: dict[str, Any]) -> list[str]:
    if not (shards := report["shards"]):
        return []
    if shards["bytes"] is None:  # a server was asked, which tells only the counts
        length = "not known" if report["rows"] is None else f"{report['rows']:,}"
        return table([("Rows", length), ("Shards", f"{shards['count']:,}")], indent="")
    rows = [
        ("Format", report["format"]),
        ("Rows", f"{report['rows']:,}, of about {format_size(report['row_bytes'])} each"),
        ("Shards", f"{shards['count']:,}, with {format_size(shards['bytes'])} in all"),
    ]
    if shards["smallest"]["bytes"] < shards["largest"]["bytes"]:
        for end in "smallest", "largest":
            rows.append((f"  {end}", f"{format_size(shards[end]['bytes'])}, {shards[end]['path']}"))
    if overlong := report["overlong_documents"]:
        rows.append(("Overlong", f"{counted(overlong, 'document')}, which the pack cuts or leaves out"))
    if report["accepted"]:
        rows.append(("Accepted", ", ".join(report["accepted"])))
    note = [] if report["opens"] else ["The dataset does not open. Without the shards at fault, it is:", ""]
    return note + table(rows, indent="")


def _columns(report: dict[str, Any]) -> list[str]:
    if not (columns := report["columns"]):
        return []
    rows = [
        (c["name"], c["type"] + " (ragged)" * c["ragged"] + " (has nulls)" * c["has_nulls"])
        for c in columns[:SHOWN_COLUMNS]
    ]
    rest = len(columns) - len(rows)
    return ["Columns", *table(rows), *[f"  ... and {rest:,} more, which --json lists."] * bool(rest)]


def _classes(names: list[str] | None) -> list[str]:
    if not names:
        return []
    rest = len(names) - SHOWN_CLASSES
    rows = [(str(number), name) for number, name in enumerate(names[:SHOWN_CLASSES])]
    return ["Classes", *table(rows), *[f"  ... and {rest:,} more, which --json lists."] * (rest > 0)]


def _sample(report: dict[str, Any]) -> list[str]:
    if not (sample := report["sample"]):
        return []
    names = list(sample[0]["values"])[:SHOWN_COLUMNS]
    labels = [clipped(printable(name), NAME_WIDTH) for name in names]
    each = max(10, (screen_width() - 2 - max(map(len, labels))) // len(sample) - 2)
    rows = [
        [label, *(clipped(printable(row["values"][name]), each) for row in sample)]
        for name, label in zip(names, labels, strict=True)
    ]
    return ["Sample", *table([["", *(f"row {row['index']}" for row in sample)], *rows])]


def _suggestions(listed: list[str] | None) -> list[str]:
    if not listed:
        return []
    return ["Ops that would decode these files", *(f"  ops.{printable(op)}" for op in listed[:SHOWN_COLUMNS])]


def _shuffle(shuffle: dict[str, Any] | None) -> list[str]:
    if not shuffle:
        return []
    rated = [shuffle[place] for place in _PLACES]
    advice = wrapped(shuffle[shuffle["applies"]]["advice"], "  ")
    if all(rating["quality"] == "full" for rating in rated):
        return ["Shuffle: full, on disk or remote", *advice]
    rows = [
        ["", *(name + " (as now)" * (place == shuffle["applies"]) for place, name in _PLACES.items())],
        ["quality", *(r["quality"] for r in rated)],
        ["rows in a block", *(f"{r['block_rows']:,}" for r in rated)],
        ["rows in a window", *("all" if r["quality"] == "full" else f"{r['window_rows']:,}" for r in rated)],
        ["blocks in a window", *(f"{r['blocks_per_window']:,.0f} of {r['blocks']:,}" for r in rated)],
        [
            f"blocks in a batch of {shuffle['batch_size']:,}",
            *(f"{r['blocks_per_batch']:,.0f}" for r in rated),
        ],
        ["  with a full shuffle", *(f"{r['ideal_blocks_per_batch']:,.0f}" for r in rated)],
    ]
    return ["Shuffle", *table(rows), *advice]


def _listed(title: str, messages: list[str], count: int) -> list[str]:
    if not count:
        return []
    shown = messages[:SHOWN_PROBLEMS]
    rest = [f"  ... and {count - len(shown):,} more. --json lists up to {PROBLEMS_KEPT:,}."] * (
        count > len(shown)
    )
    return [title, *(line for message in shown for line in wrapped(message, "  - ")), *rest]


def _verdict(report: dict[str, Any]) -> Iterator[str]:
    if preview := report["preview"]:
        images = counted(preview["images"], "image")
        yield f"Drew {images} of column {preview['column']!r} in {preview['path']!r}."
    if report["problems"]:
        found = f"Found {counted(report['problem_count'], 'problem')}."
    elif report["warnings"]:
        found = f"It opens, with {counted(len(report['warnings']), 'warning')} above."
    else:
        found = "No problems."
    if report["verified_rows"] is not None:
        rows = report["verified_rows"] if report["rows"] is None else report["rows"]
        yield f"{found} {report['verified_rows']:,} of {counted(rows, 'row')} read correctly."
        if report["suggested_ops"]:
            yield "The files in them were not decoded. To check those too, give the ops above with --op."
    elif report["rows"]:
        yield f"{found} Only headers and the first rows were read: --verify reads the rest."
    else:
        yield found
