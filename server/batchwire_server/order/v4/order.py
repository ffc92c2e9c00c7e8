"""Version 4 as the engine sees it."""

import functools

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.limits import MIB
from batchwire_server.order import SortedRuns, SpanSteps, Stepping
from batchwire_server.order.v1.grain import run_rows
from batchwire_server.order.v1.order import OrderV1
from batchwire_server.order.v4.spreading import SpreadBlocks

RUN_BLOCKS = 8
"""The blocks that a class is cut into, where reading a block costs no more than its own bytes."""
MOST_VISITS = 4
"""Where a section can only be decoded whole, the most times that this is done in an epoch."""
LEAST_BLOCK_BYTES, MOST_BLOCKS = MIB, 1 << 22


class OrderV4(OrderV1):
    def resolve(self, shuffle: pb.Shuffle) -> tuple[pb.Shuffle, list[str]]:
        [layout], runs = self.layouts, self.inputs.sorted_runs
        usual = run_rows(layout, coarse=self._coarse(shuffle))
        if shuffle.block_rows or runs is None:
            return super().resolve(shuffle)
        size = max(
            runs.rows // RUN_BLOCKS, LEAST_BLOCK_BYTES // layout.row_bytes, layout.rows // MOST_BLOCKS, 2
        )
        if runs.page_rows:
            size = max(1, round(size / runs.page_rows)) * runs.page_rows
        elif visits := self._visits(runs):
            size = min(size, -(-usual // visits)) if visits > 1 and 2 * size <= runs.rows else usual
        sizes = pb.Shuffle(
            block_rows=min(size, usual), window_rows=shuffle.window_rows, coarse=self._coarse(shuffle)
        )
        return super().resolve(sizes)

    def walk(self, span: pb.Span, stepping: Stepping, seed: int) -> SpanSteps:
        [layout], runs = self.layouts, self.inputs.sorted_runs
        cut = runs and span.walk.shuffle.block_rows < layout.section_rows.max()
        visits = self._visits(runs) if runs and cut else 0
        self._shuffle_blocks = functools.partial(SpreadBlocks, layout, lanes=span.walk.lanes, visits=visits)
        return super().walk(span, stepping, seed)

    def _visits(self, runs: SortedRuns) -> int:
        """How often a section must be decoded for each class to come up `MOST_VISITS` times. 0: it need not
        be."""
        [layout] = self.layouts
        if runs.page_rows or not layout.sequential:
            return 0
        return min(-(-MOST_VISITS * int(layout.section_rows.max()) // runs.rows), MOST_VISITS)
