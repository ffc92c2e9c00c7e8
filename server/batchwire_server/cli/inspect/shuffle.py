"""How well the default shuffle mixes a dataset. The figures come from drawing batches of the real order."""

from typing import Any

import numpy as np

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.layout import Blocks, Layout
from batchwire_server.formats import Format
from batchwire_server.order import (
    NEW_JOBS,
    ORDERS,
    Order,
    OrderInputs,
    SortedRuns,
    Stepping,
    plain_order_name,
)
from batchwire_server.order.v1.grain import Grain, weakness

DRAWN_BATCHES = 8
SORTED = "The rows are sorted by class, so the blocks are small, and each class is spread over the epoch."


def rate_shuffle(layout: Layout, format: Format, runs: SortedRuns | None, batch_size: int) -> dict[str, Any]:
    limits.enforce(batch_size, limits.STEP_ROWS, "Rows in one step", "Lower --batch-size.")
    return {
        "batch_size": batch_size,
        "applies": "s3" if layout.remote else "local",
        "local": _rate(layout, format, runs, batch_size, coarse=False),
        "s3": _rate(layout, format, runs, batch_size, coarse=True),
    }


def _rate(
    layout: Layout, format: Format, runs: SortedRuns | None, batch_size: int, *, coarse: bool
) -> dict[str, Any]:
    version = NEW_JOBS[plain_order_name(layout, pb.Shuffle(coarse=coarse), lambda: runs)]
    order = ORDERS[version]([layout], None, layout.rows, OrderInputs(sorted_runs=runs))
    shuffle, _ = order.resolve(pb.Shuffle(coarse=coarse))
    grain = Grain(shuffle.block_rows, shuffle.window_rows)
    blocks, size = Blocks(layout, grain.block_rows), min(batch_size, layout.rows)
    full = grain.block_rows == 1 or layout.rows <= grain.window_rows
    windows = 1 if full else -(-layout.rows // grain.window_rows)  # the order makes them equal
    ideal = _ideal(layout, blocks, size)
    quality = "full" if full else "weak" if weakness(layout, grain) else "windowed"
    return {
        "quality": quality,
        "block_rows": grain.block_rows,
        "window_rows": grain.window_rows,
        "blocks": blocks.count,
        "blocks_per_window": round(blocks.count / windows, 1),
        "blocks_per_batch": round(ideal if full else _drawn(order, shuffle, blocks, size), 1),
        "ideal_blocks_per_batch": round(ideal, 1),
        "advice": SORTED if version == NEW_JOBS["sorted"] else _advice(quality, layout, format, grain),
    }


def _drawn(order: Order, shuffle: pb.Shuffle, blocks: Blocks, size: int) -> float:
    """The mean number of blocks in a batch, over some places spread through an epoch."""
    walk = pb.Walk(shuffle=shuffle, lanes=1, lane_rows=order.rows)
    steps = order.walk(pb.Span(epoch=1, walk=walk), Stepping(size, rank=0, world_size=1), seed=0)
    whole = order.rows // size
    count = max(1, min(DRAWN_BATCHES, whole, (1 << 20) // size))
    draws = (steps.draw(step * whole // count, 1).by_dataset for step in range(count))
    batches = (draw[0] for draw in draws if isinstance(draw, list))
    return float(np.mean([len(np.unique(blocks.of_rows(batch.rows))) for batch in batches]))


def _ideal(layout: Layout, blocks: Blocks, size: int) -> float:
    """The same for rows drawn evenly from the whole dataset: each block's chance of a hit, summed."""

    def hit(rows: np.ndarray) -> np.ndarray:
        return 1 - (1 - np.maximum(rows, size) / layout.rows) ** np.minimum(rows, size)

    _, lacking = blocks.short()
    return float(
        hit(np.array(blocks.size)) * (blocks.count - len(lacking)) + hit(blocks.size - lacking).sum()
    )


def _advice(quality: str, layout: Layout, format: Format, grain: Grain) -> str:
    if quality == "full":
        return "Any row can land in any batch. Nothing to change."
    wider = f"Shuffle(window_rows={4 * grain.window_rows:_})"
    if layout.sequential:
        remedy = f"{format.smaller_blocks}, or give the server the memory for {wider}"
    else:
        finer = f"Shuffle(block_rows={max(1, grain.block_rows // 8):_})"
        remedy = f"use {finer}, which makes smaller reads, or {wider}, which takes more memory"
    if quality == "weak":
        return f"A window holds few blocks, so sorted data stays partly sorted. To mix better, {remedy}."
    return f"Enough, unless the rows of a block are much alike (as when sorted by class). If so, {remedy}."
