"""Version 2 as the engine sees it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from batchwire._shared.data.shares import Rounds, weight_units
from batchwire._shared.errors import InvalidRequest
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.hashing import derive
from batchwire_server.base.layout import Layout
from batchwire_server.base.sizes import format_size
from batchwire_server.order import OrderInputs, SpanSteps, Stepping
from batchwire_server.order.v1.ahead import StepsAhead
from batchwire_server.order.v1.epoch import deal_by_lane
from batchwire_server.order.v1.grain import (
    MAX_WINDOW_BYTES,
    WINDOW_BLOCKS,
    Grain,
    choose_grain,
    usual_window_bytes,
)
from batchwire_server.order.v1.mixing import MixOrder, Passes
from batchwire_server.order.v1.order import MAX_DRAWS, TABLE_ROW_BYTES, OrderV1
from batchwire_server.order.v1.permutation import TABLE_BITS
from batchwire_server.order.v1.steps import WalkSteps
from batchwire_server.order.v2.passes import Pass


class OrderV2(OrderV1):
    """Each source goes on from its own count of rows, which the walk brings, with all its passes' sizes."""

    def resolve(self, shuffle: pb.Shuffle) -> tuple[pb.Shuffle, list[str]]:
        coarse = self._coarse(shuffle)
        resolved = pb.Shuffle(block_rows=shuffle.block_rows, window_rows=shuffle.window_rows, coarse=coarse)
        drawn = zip(self.layouts, self.source_grains(shuffle), self.weights or (), strict=True)
        return resolved, _warnings(
            [(layout, grain) for layout, grain, weight in drawn if weight], coarse=coarse
        )

    def source_grains(self, shuffle: pb.Shuffle) -> Sequence[pb.Shuffle]:
        """The sources share one window by their weights, but each gets at least a block."""
        coarse, units = self._coarse(shuffle), weight_units(self.weights or ())
        asked, total = min(shuffle.block_rows, limits.DATASET_ROWS), sum(units)
        blocks = [choose_grain(layout, coarse=coarse, block_rows=asked).block_rows for layout in self.layouts]
        sources = list(zip(self.layouts, blocks, units, strict=True))
        mean_block_bytes = sum(unit * block * layout.row_bytes for layout, block, unit in sources) // total
        window_bytes = max(
            min(WINDOW_BLOCKS * mean_block_bytes, MAX_WINDOW_BYTES),
            *(usual_window_bytes(layout, coarse=coarse) for layout in self.layouts),
        )
        window_rows = min(shuffle.window_rows, limits.DATASET_ROWS)
        return [
            pb.Shuffle(
                block_rows=block,
                window_rows=max(block, (window_rows or window_bytes // layout.row_bytes) * unit // total),
            )
            for layout, block, unit in sources
        ]

    def walk(self, span: pb.Span, stepping: Stepping, seed: int) -> SpanSteps:
        walk, remix, names = span.walk, span.walk.remix, self.inputs.names
        self._check(span)
        key = walk.lanes, walk.HasField("shuffle"), remix.SerializeToString()
        if self._passes is None or self._passes[0] != key:
            self._passes = key, _NamedPasses(self.layouts, self.inputs, walk, seed)
        # By name, so that the order of the dict changes nothing.
        by_name, units = sorted(range(len(names)), key=names.__getitem__), weight_units(self.weights or ())
        weights = [units[n] for n in by_name]
        if walk.HasField("first_draw"):
            rounds, epoch, offset = Rounds.endless(weights, lanes=walk.lanes), 0, walk.first_draw
        else:
            rounds = Rounds(
                weights, lanes=walk.lanes, rows=self.rows, epoch=remix.epoch, position=remix.position
            )
            epoch, offset = span.epoch, 0
        held = (
            min(source.grain.window_rows, layout.rows)
            for source, layout in zip(remix.sources, self.layouts, strict=True)
        )
        tables = sum(rows for rows in held if rows <= 1 << TABLE_BITS) * -(-walk.lanes // stepping.world_size)
        self.table_bytes = TABLE_ROW_BYTES * tables + self._pace.most_bytes
        dealer = _NamedMix(rounds, by_name, self._passes[1], walk, epoch=epoch, offset=offset)
        steps = WalkSteps(dealer, stepping, rows=self._end_of_mix(walk, stepping), position=walk.position)
        return StepsAhead(steps, stepping, self._pace)

    def _check(self, span: pb.Span) -> None:
        walk, remix = span.walk, span.walk.remix
        in_order = (remix.epoch, remix.position) <= (
            span.epoch,
            walk.position,
        ) and remix.position <= self.rows
        if not (self.inputs.names and len(remix.sources) == len(self.layouts) and in_order):
            raise InvalidRequest(
                "Order 2 needs a named mix, and a walk that says where each source stood before it."
            )
        for source in remix.sources:
            drawn = source.rows + max(walk.first_draw, (span.epoch - remix.epoch) * self.rows) + self.rows
            limits.enforce(
                drawn * len(self.layouts),
                MAX_DRAWS,
                "Rows drawn from a mix, times its sources",
                "Lower the epoch.",
            )
            limits.enforce(source.kept_lanes, limits.LANES, "Lanes", "Set lanes to fewer.")


class _NamedPasses(Passes):
    def __init__(self, layouts: Sequence[Layout], inputs: OrderInputs, walk: pb.Walk, seed: int) -> None:
        super().__init__(layouts, [], seed=seed, lanes=0)  # each pass has its own
        self._inputs, self._walk = inputs, walk

    def _order(self, source: int, number: int) -> Any:
        if (found := self._orders.get((source, number))) is None:
            layout, stood = self.layouts[source], self._walk.remix.sources[source]
            begun = stood.kept_lanes and number == stood.rows // layout.rows
            lanes, sizes = (stood.kept_lanes, stood.kept_grain) if begun else (self._walk.lanes, stood.grain)
            grain = Grain(
                *(min(max(rows, 1), limits.DATASET_ROWS) for rows in (sizes.block_rows, sizes.window_rows))
            )
            key, block_key = (
                derive(self._seed, number, xxhash.xxh3_64_intdigest(texts[source].encode()))
                for texts in (self._inputs.names, self._inputs.block_keys)
            )
            shuffled = grain if self._walk.HasField("shuffle") else None
            found = self._orders[source, number] = Pass(  # type: ignore[assignment]
                layout,
                shuffled,
                key=key,
                block_key=block_key,
                lanes=lanes,
                source=source,
                sources=len(self.layouts),
            )
        return found


class _NamedMix(MixOrder):
    """One epoch. A slot packs a source's number with its draws since the remix."""

    def __init__(
        self,
        rounds: Rounds,
        by_name: Sequence[int],
        passes: Passes,
        walk: pb.Walk,
        *,
        epoch: int,
        offset: int,
    ) -> None:
        """The epoch's first position is at `offset` in this `epoch` of the rounds."""
        self._rounds, self._by_name, self._passes = rounds, by_name, passes
        self._epoch, self._offset, self._lanes = epoch, offset, walk.lanes
        self._before = np.array([source.rows for source in walk.remix.sources], np.int64)
        self._sizes = np.array([layout.rows for layout in passes.layouts], np.int64)

    def _deal(self, position: int, count: int, width: int, share: range) -> np.ndarray:
        slots, lanes = np.empty(count, np.int64), np.empty(count, np.uint16)
        for place, places, before in self._rounds.assign(self._epoch, self._offset + position, count):
            source, counts = self._by_name[place], np.arange(before, before + len(places))
            slots[places] = counts * len(self._sizes) + source
            if self._lanes > 1:
                lanes[places] = (counts + self._before[source]) % self._lanes
        if self._lanes == 1:
            return slots.reshape(-1, width)[:, share.start : share.stop].ravel()
        return deal_by_lane(slots, lanes, width=width, share=share)


def _warnings(drawn: Sequence[tuple[Layout, pb.Shuffle]], *, coarse: bool) -> list[str]:
    blocked = [(layout, grain) for layout, grain in drawn if grain.block_rows > 1]
    nbytes = sum(min(grain.window_rows, layout.rows) * layout.row_bytes for layout, grain in blocked)
    least = sum(min(grain.block_rows, layout.rows) * layout.row_bytes for layout, grain in blocked)
    usual = max(usual_window_bytes(layout, coarse=coarse) for layout, _ in drawn)
    if least > 2 * max(usual, MAX_WINDOW_BYTES // 2):
        return [
            f"This mix's {len(drawn):,} sources each need a block at hand, which takes {format_size(nbytes)} "
            "for each rank. What does not fit the server's memory is spilled to disk. Raise --memory, write "
            "smaller row groups, or join small sources."
        ]
    partial = [grain for layout, grain in blocked if layout.rows > grain.window_rows]
    blocks = sum(grain.window_rows / grain.block_rows for _, grain in blocked)
    if partial and len(blocked) == len(drawn) and blocks < WINDOW_BLOCKS - 0.5:
        return [
            f"The shuffle is weak: the mix's windows together hold only {blocks:.1f} blocks, so sorted data "
            "stays partly sorted. Raise Shuffle(window_rows=...), or write smaller row groups."
        ]
    return []
