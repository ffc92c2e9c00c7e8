"""Version 1 as the engine sees it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from batchwire._shared.data.shares import Shares, whole_weights
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.hashing import derive, scramble
from batchwire_server.order import Order, SpanSteps, Stepping
from batchwire_server.order.v1.ahead import Pace, StepsAhead
from batchwire_server.order.v1.block_sequence import ShuffleBlocks, permuted
from batchwire_server.order.v1.epoch import EpochOrder, EqualWindows, table_rows
from batchwire_server.order.v1.grain import Grain, choose_grain, crowding, weakness
from batchwire_server.order.v1.mixing import MixOrder, Passes
from batchwire_server.order.v1.steps import PickedSteps, WalkSteps

MAX_DRAWS = 1 << 62
TABLE_ROW_BYTES = 28  # the tables of three windows, and two copies of the hashes of the one being made


class OrderV1(Order):
    """Blocks in a shuffled sequence, cut into lanes, and rows shuffled within each lane's windows."""

    _shuffle_blocks: ShuffleBlocks = staticmethod(permuted)
    _cut_lane: Callable[[int, int], EqualWindows] = EqualWindows
    _passes: tuple[object, Passes] | None = None
    """A mix's passes outlast epochs, and so must their windows. They are kept with the lanes and grains."""

    def resolve(self, shuffle: pb.Shuffle) -> tuple[pb.Shuffle, list[str]]:
        grains = self._grains(shuffle)
        sizes = shuffle if self.weights else grains[0]  # a mix's datasets each have their own, from `coarse`
        resolved = pb.Shuffle(
            block_rows=sizes.block_rows, window_rows=sizes.window_rows, coarse=self._coarse(shuffle)
        )
        warnings = [*map(weakness, self.layouts, grains), crowding(self.layouts, grains)]
        return resolved, list(dict.fromkeys(filter(None, warnings)))

    def walk(self, span: pb.Span, stepping: Stepping, seed: int) -> SpanSteps:
        walk = span.walk
        grains = self._grains(walk.shuffle) if walk.HasField("shuffle") else [None] * len(self.layouts)
        self.table_bytes = TABLE_ROW_BYTES * sum(
            table_rows(layout, grain, lanes=walk.lanes, world_size=stepping.world_size)
            for layout, grain in zip(self.layouts, grains, strict=True)
            if grain
        )
        if self.weights:
            first_draw = walk.first_draw if walk.HasField("first_draw") else span.epoch * self.rows
            end = self._end_of_mix(walk, stepping)
            limits.enforce(first_draw + end, MAX_DRAWS, "Rows drawn from a mix", "Lower the epoch.")
            if self._passes is None or self._passes[0] != (walk.lanes, grains):
                self._passes = (walk.lanes, grains), Passes(self.layouts, grains, seed=seed, lanes=walk.lanes)
            mix = MixOrder(self._shares, self._passes[1], first_draw=first_draw)
            self.table_bytes += self._pace.most_bytes
            steps = WalkSteps(mix, stepping, rows=end, position=walk.position)
            return StepsAhead(steps, stepping, self._pace)
        tail = self.rows - walk.lanes * walk.lane_rows
        limits.enforce(tail, limits.STEP_ROWS + limits.LANES, "Rows outside the lanes", "Raise lane_rows.")
        key = derive(seed, span.epoch)
        epoch = EpochOrder(
            self.layouts[0],
            grains[0],
            key=key,
            lanes=walk.lanes,
            lane_rows=walk.lane_rows,
            shuffle_blocks=self._shuffle_blocks,
            cut_lane=self._cut_lane,
        )
        return WalkSteps(epoch, stepping, rows=self.rows, position=walk.position)

    def picks(self, span: pb.Span, stepping: Stepping) -> SpanSteps:
        return PickedSteps(
            np.array(span.picks.rows, np.int64),
            list(span.picks.batch_rows),
            stepping,
            span.step,
            span.picks.position,
            span.picks.as_walked,
        )

    @staticmethod
    def keys(seed: int, epoch: int, source: int | np.ndarray, occurrences: np.ndarray) -> np.ndarray:
        if not isinstance(source, np.ndarray):
            return scramble(derive(seed, epoch, source, 0), occurrences)
        # The same, since `derive` takes in one more number n as `scramble` does n + 1.
        by_source = scramble(scramble(derive(seed, epoch), np.arange(source.max() + 1) + 1), 1)
        return scramble(by_source.take(source), occurrences)

    def _end_of_mix(self, walk: pb.Walk, stepping: Stepping) -> int:
        return stepping.end_of_mix(self.rows, walk.position) if walk.HasField("first_draw") else self.rows

    @cached_property
    def _shares(self) -> Shares:
        return Shares(self.weights or [1.0])

    @cached_property
    def _pace(self) -> Pace:
        return Pace(len(self.layouts), self.rows)

    @cached_property
    def _weight_shares(self) -> list[float]:
        weights = whole_weights(self.weights or [1.0])
        total = sum(weights)
        return [weight / total for weight in weights]

    def _grains(self, shuffle: pb.Shuffle) -> list[Grain]:
        coarse = self._coarse(shuffle)
        block_rows, window_rows = (
            min(n, limits.DATASET_ROWS) for n in (shuffle.block_rows, shuffle.window_rows)
        )
        return [
            choose_grain(layout, coarse=coarse, block_rows=block_rows, window_rows=window_rows, share=share)
            for layout, share in zip(self.layouts, self._weight_shares, strict=True)
        ]

    def _coarse(self, shuffle: pb.Shuffle) -> bool:
        return shuffle.coarse if shuffle.HasField("coarse") else any(layout.remote for layout in self.layouts)
