"""How coarse a shuffle is. Defaults come from the layout alone, so that replicas agree."""

from collections.abc import Sequence
from dataclasses import dataclass

from batchwire_server.base.layout import Layout
from batchwire_server.base.limits import GIB, KIB, MIB
from batchwire_server.base.sizes import format_size

LARGE_ROW_BYTES = 32 * KIB
"""From this size, reading local rows one by one costs no more than reading them in runs."""
WINDOW_BLOCKS = 8
MAX_WINDOW_BYTES = 2 * GIB


@dataclass(frozen=True)
class Grain:
    block_rows: int
    window_rows: int


def run_rows(layout: Layout, *, coarse: bool) -> int:
    """The rows that are worth reading together."""
    longest = max(1, int(layout.section_rows.max(initial=0)))
    if layout.sequential:
        return longest
    return max(1, min(longest, (4 * MIB if coarse else MIB) // layout.row_bytes))


def choose_grain(
    layout: Layout, *, coarse: bool, block_rows: int = 0, window_rows: int = 0, share: float = 1.0
) -> Grain:
    """Fill in whichever size is zero. The datasets of a mix each get their `share` of a window."""
    if not block_rows:
        single = not (coarse or layout.sequential) and layout.row_bytes >= LARGE_ROW_BYTES
        block_rows = 1 if single else run_rows(layout, coarse=coarse)
    if not window_rows:
        usual = int(usual_window_bytes(layout, coarse=coarse) * share)
        raised = min(WINDOW_BLOCKS * block_rows * layout.row_bytes, MAX_WINDOW_BYTES)
        window_rows = max(1, max(usual, raised) // layout.row_bytes)
    return Grain(block_rows, window_rows)


def usual_window_bytes(layout: Layout, *, coarse: bool) -> int:
    return GIB if coarse and not layout.sequential else 512 * MIB


def crowding(layouts: Sequence[Layout], grains: Sequence[Grain]) -> str | None:
    """A warning, if the windows of a mix together take far more memory than one dataset's would."""
    sizes = [
        min(grain.window_rows, layout.rows) * layout.row_bytes
        for layout, grain in zip(layouts, grains, strict=True)
        if grain.block_rows > 1 or layout.sequential  # else rows are read one by one, and nothing is kept
    ]
    usual = max(usual_window_bytes(layout, coarse=layout.remote) for layout in layouts)
    if sum(sizes) <= 1.5 * max([usual, *sizes]):
        return None
    return (
        f"The shuffle windows of this mix's {len(layouts):,} datasets take {format_size(sum(sizes))} "
        f"together for each rank, where one dataset's takes {format_size(usual)}: each has a window of its "
        f"own, by default of at least {WINDOW_BLOCKS} blocks. What does not fit the server's memory is "
        "spilled to disk. Raise --memory, lower Shuffle(window_rows=...), write smaller row groups, or join "
        "small datasets."
    )


def weakness(layout: Layout, grain: Grain) -> str | None:
    """A warning, if a batch would draw on too few blocks to be well mixed."""
    block_rows = min(grain.block_rows, int(layout.section_rows.max(initial=0)))
    if block_rows <= 1 or layout.rows <= grain.window_rows or grain.window_rows >= WINDOW_BLOCKS * block_rows:
        return None
    return (
        f"The shuffle is weak: a window of {grain.window_rows:,} rows holds only "
        f"{grain.window_rows / block_rows:.1f} blocks of {block_rows:,}, so sorted data stays partly sorted. "
        "Raise Shuffle(window_rows=...), or write smaller row groups."
    )
