"""Decoding one block within the budget.

A block is some ranges of one section's rows, and as a rule just one. A wide table is decoded in *bands* of a
few columns each.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from batchwire._shared.columns import Rows
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire_server.base.limits import MIB
from batchwire_server.base.rows import cut_rows, runs
from batchwire_server.base.source import Source, counted, stored_bytes
from batchwire_server.engine.cache.budget import Budget
from batchwire_server.engine.cache.parts import Gatherer, Part
from batchwire_server.formats.capabilities import (
    Columnar,
    ColumnCost,
    NumberedParts,
    ReadsPages,
)
from batchwire_server.formats.reader import PAGE_BYTES, PARTS_FETCHED

SCRATCH_PARTS = 3  # stored bytes, decoded columns and packed records
LEAST_BAND_BYTES = 16 * MIB  # however small the budget


class BlockRows(NamedTuple):
    """Where a block's rows are stored."""

    reader: Source
    section: int
    starts: np.ndarray
    stops: np.ndarray
    """Ascending, and counted from the section's start."""
    costs: dict[str, ColumnCost]
    """Empty unless the reader can tell."""


def scratch_bytes(block: BlockRows, budget: Budget) -> int:
    """The memory that `decode` takes meanwhile."""
    reader, section, start, stop = block.reader, block.section, block.starts[0], block.stops[-1]
    part_bytes, base = budget.part_bytes, reader.layout.section_starts[section]
    block_bytes = int(stored_bytes(reader, np.array([base + start]), np.array([base + stop]))[0])
    if not reader.layout.sequential:
        if block_bytes > part_bytes:  # and so may one row be
            rows = base + np.arange(start, stop)
            part_bytes = max(part_bytes, int(stored_bytes(reader, rows, rows + 1).max()))
        return SCRATCH_PARTS * min(block_bytes, part_bytes)
    if costs := block.costs:
        block_bytes = sum(cost.decoded_bytes for cost in costs.values())
        pages = max(sum(costs[name].held_bytes for name in band) for band in _bands(costs, budget))
    else:
        pages = min(block_bytes, PAGE_BYTES * len(reader.columns))
    return SCRATCH_PARTS * min(block_bytes, part_bytes) + min(block_bytes, PARTS_FETCHED * part_bytes) + pages


def decode(block: BlockRows, budget: Budget, spill: Callable[[Part], Part]) -> NumberedParts:
    """Raises unless the parts hold exactly the block's rows."""
    reader, section, starts, stops, _ = block
    base, start, stop = int(reader.layout.section_starts[section]), int(starts[0]), int(stops[-1])
    parts, left = None, int((stops - starts).sum())
    if reader.layout.sequential:
        start, stop = 0, int(reader.layout.section_rows[section])
        if left < stop and isinstance(reader, ReadsPages):
            parts = reader.read_pages(section, starts, stops, budget.part_bytes)
    if parts is None:
        whole = counted(reader, _read(block, start, stop, budget, spill), base + start, base + stop)
        parts = ((first - base, rows) for first, rows in whole)
    ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))
    for first, rows in parts:
        end = first + len(rows[reader.columns[0].name])
        for start, stop in ranges:
            start, stop = max(start, first), min(stop, end)
            if start < stop:
                left -= stop - start
                yield (
                    start,
                    rows if stop - start == end - first else cut_rows(rows, start - first, stop - first),
                )
        del rows  # before the next part is decoded
    if left:
        raise IndexError("A reader's pages do not cover the rows asked for.")


def _read(
    block: BlockRows, start: int, stop: int, budget: Budget, spill: Callable[[Part], Part]
) -> Iterator[Rows]:
    """As `Source.read_parts`. Each band is decoded to disk in turn, and they are then read back side by
    side."""
    reader, section = block.reader, block.section
    if len(bands := _bands(block.costs, budget)) == 1:
        yield from reader.read_parts(section, start, stop, budget.part_bytes)
        return
    assert isinstance(reader, Columnar)
    gatherers, numbers = [], np.arange(stop)
    for band in map(reader.narrowed, bands):
        groups, parts, at = ColumnGroups(band.columns), [], 0
        for rows in band.read(section, 0, stop, budget.part_bytes):
            parts.append(spill(Part.pack(groups, rows, at)))
            at += parts[-1].count
        gatherers.append(Gatherer(groups, parts))
    sizes = sum(
        (each.sizes(numbers) for each in gatherers), np.full(stop, ColumnGroups(reader.columns).stride)
    )
    for run in runs(sizes, budget.part_bytes):
        yield {name: values for each in gatherers for name, values in each.take(numbers[run], {}).items()}


def _bands(costs: dict[str, ColumnCost], budget: Budget) -> list[list[str]]:
    """The columns to decode together: all of them, unless their decoders would take too much memory."""
    names, held = list(costs), [cost.held_bytes for cost in costs.values()]
    if sum(held) - max(held, default=0) <= max(budget.total_bytes // 3, 2 * LEAST_BAND_BYTES):
        return [names]
    return [names[run] for run in runs(np.array(held), max(budget.total_bytes // 8, LEAST_BAND_BYTES))]
