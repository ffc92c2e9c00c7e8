"""How well the default shuffle mixes a dataset. The figures come from drawing batches of the real order."""

from typing import Any

import numpy as np

from batchwire_server.base import limits
from batchwire_server.base.layout import Blocks, Layout
from batchwire_server.formats import Format
from batchwire_server.order.v1.epoch import EpochOrder
from batchwire_server.order.v1.grain import Grain, choose_grain, weakness

DRAWN_BATCHES = 8


def rate_shuffle(layout: Layout, format: Format, batch_size: int) -> dict[str, Any]:
    limits.enforce(batch_size, limits.STEP_ROWS, "Rows in one step", "Lower --batch-size.")
    return {
        "batch_size": batch_size,
        "applies": "s3" if layout.remote else "local",
        "local": _rate(layout, format, choose_grain(layout, coarse=False), batch_size),
        "s3": _rate(layout, format, choose_grain(layout, coarse=True), batch_size),
    }


def _rate(layout: Layout, format: Format, grain: Grain, batch_size: int) -> dict[str, Any]:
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
        "blocks_per_batch": round(ideal if full else _drawn(layout, grain, blocks, size), 1),
        "ideal_blocks_per_batch": round(ideal, 1),
        "advice": _advice(quality, layout, format, grain),
    }


def _drawn(layout: Layout, grain: Grain, blocks: Blocks, size: int) -> float:
    """The mean number of blocks in a batch, over some places spread through an epoch."""
    order = EpochOrder(layout, grain, key=0, lanes=1, lane_rows=layout.rows)
    steps = layout.rows // size
    count = max(1, min(DRAWN_BATCHES, steps, (1 << 20) // size))
    batches = (order.select(step * steps // count * size + np.arange(size))[0] for step in range(count))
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
