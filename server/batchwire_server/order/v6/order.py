"""Version 6 as the engine sees it."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import xxhash

from batchwire._shared.data.shares import weight_units
from batchwire._shared.errors import InvalidRequest
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.hashing import derive
from batchwire_server.order import SpanSteps, Stepping
from batchwire_server.order.v1.grain import Grain, choose_grain
from batchwire_server.order.v1.order import OrderV1
from batchwire_server.order.v2.order import OrderV2
from batchwire_server.order.v2.passes import Pass
from batchwire_server.order.v4.order import OrderV4
from batchwire_server.order.v6.dealing import PoolDealer
from batchwire_server.order.v6.pools import Pools
from batchwire_server.order.v6.steps import BatchSteps, MixedBatchSteps

MIXED_SHARE = 1 / 8
"""Of a window, for a pool of a mix's source. It cannot go by the weights, since a remix changes those."""
KEPT_WINDOWS = 3
ROW_BYTES = 16  # of a row's place in a dealt pool, and of the sorting


class OrderV6(OrderV1):
    _walked: tuple[object, list[PoolDealer], OrderV2 | None] | None = None
    """What outlasts an epoch, with the shuffle and the seed that it was made for."""

    def resolve(self, shuffle: pb.Shuffle) -> tuple[pb.Shuffle, list[str]]:
        if self.weights:
            sizes = pb.Shuffle(block_rows=shuffle.block_rows, window_rows=shuffle.window_rows)
            sizes.coarse = self._coarse(shuffle)
            return sizes, []
        # Sorted data gets its small blocks, unless each would cost the decoding of a whole section.
        if (runs := self.inputs.sorted_runs) and (runs.page_rows or not self.layouts[0].sequential):
            return OrderV4(self.layouts, None, self.rows, self.inputs).resolve(shuffle)
        return super().resolve(shuffle)

    def batches(self, shuffle: pb.Shuffle | None) -> tuple[int, list[int]]:
        """The batches in an epoch, and those of each dataset. `shuffle` has been resolved."""
        counts = [pools.layout.rows for pools in self._pools(shuffle)]
        if not self.weights or self.rows == sum(layout.rows for layout in self.layouts):
            return sum(counts), counts
        units = weight_units(self.weights)
        drawn = zip(units, self.layouts, counts, strict=True)
        mean_rows = sum(Fraction(unit * layout.rows, count) for unit, layout, count in drawn if unit) / sum(
            units
        )
        return max(1, round(self.rows / mean_rows)), counts

    def source_grains(self, shuffle: pb.Shuffle) -> Sequence[pb.Shuffle]:
        if not self.weights:
            return ()
        batches, rows = sum(self.batches(shuffle)[1]), sum(layout.rows for layout in self.layouts)
        window = shuffle.window_rows and max(1, shuffle.window_rows * batches // rows)
        return self._mix(shuffle).source_grains(pb.Shuffle(window_rows=window, coarse=self._coarse(shuffle)))

    def step_rows(self, stepping: Stepping) -> int:
        return (
            max(dealer.pools.mean_rows for dealer in self._walked[1]) if self._walked else stepping.step_rows
        )

    def walk(self, span: pb.Span, stepping: Stepping, seed: int) -> SpanSteps:
        walk, ranks = span.walk, stepping.world_size
        shuffle = walk.shuffle if walk.HasField("shuffle") else None
        if stepping.step_rows > 1 or stepping.pad_last or walk.position > self.batches(shuffle)[0]:
            raise InvalidRequest(
                "Order 6 needs a batch_size of 1, no padding, and a position among its batches."
            )
        if self._walked is None or self._walked[0] != (shuffle, seed):
            dealers = self._dealers(shuffle, seed, lanes=-(-walk.lanes // ranks))
            self._walked = (shuffle, seed), dealers, self._mix(shuffle) if self.weights else None
        _, dealers, mix = self._walked
        if mix:
            if (
                walk.lanes != ranks
                or not walk.HasField("first_draw")
                or (walk.first_draw + walk.position) % ranks
            ):
                raise InvalidRequest(
                    "A mix in order 6 needs a lane for each rank, and a position between rounds."
                )
            source_rows = [layout.rows for layout in self.layouts]
            return MixedBatchSteps(mix.walk(span, stepping, seed), dealers, source_rows)
        pools, key = dealers[0].pools, derive(seed, span.epoch)
        grain = (
            Grain(max(2, pools.layout.rows), pools.window_batches) if shuffle else None
        )  # a block is a pool
        epoch = Pass(
            pools.layout, grain, key=key, block_key=derive(key, 0), lanes=walk.lanes, source=0, sources=1
        )
        return BatchSteps(
            dealers[0], epoch, stepping, number=span.epoch, lanes=walk.lanes, position=walk.position
        )

    def _pools(self, shuffle: pb.Shuffle | None) -> list[Pools]:
        if not self.inputs.batch_keys:
            raise InvalidRequest("Order 6 needs data with a Batching.")
        given, share = shuffle or pb.Shuffle(), MIXED_SHARE if self.weights else 1.0
        block_rows, window_rows = (min(n, limits.DATASET_ROWS) for n in (given.block_rows, given.window_rows))
        found = []
        for keys, layout in zip(self.inputs.batch_keys, self.layouts, strict=True):
            grain = choose_grain(
                layout, coarse=given.coarse, block_rows=block_rows, window_rows=window_rows, share=share
            )
            found.append(keys.pools(layout, grain, self.inputs.progress, shuffled=shuffle is not None))
        return found

    def _mix(self, shuffle: pb.Shuffle | None) -> OrderV2:
        """The order of a mix whose rows are these sources' batches."""
        layouts = [pools.layout for pools in self._pools(shuffle)]
        return OrderV2(layouts, self.weights, self.batches(shuffle)[0], replace(self.inputs, batch_keys=()))

    def _dealers(self, shuffle: pb.Shuffle | None, seed: int, *, lanes: int) -> list[PoolDealer]:
        """`lanes` are those that this rank reads."""
        dealers, self.table_bytes = [], 0
        every = zip(self._pools(shuffle), self.inputs.names or [""], self._weight_shares, strict=True)
        for source, (pools, name, share) in enumerate(every):
            window = int(pools.window_batches * share / (MIXED_SHARE if self.weights else 1))
            held = lanes * (window + int(pools.layout.section_rows.max(initial=0)))
            kept_rows = KEPT_WINDOWS * min(held, pools.layout.rows) * (pools.mean_rows + 1)
            key = derive(seed, xxhash.xxh3_64_intdigest(name.encode()))
            dealers.append(PoolDealer(pools, key, source=source, kept_rows=kept_rows))
            self.table_bytes += ROW_BYTES * kept_rows
        return dealers
