"""Order version 5, for data whose windows take long to load. Golden tests hold it still.

A first batch needs all of its window. So a run begins with a small one, and the next ones double until they
have the usual size. The rest, with every epoch but the first, is version 1.
"""

import functools

import numpy as np

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.order import SpanSteps, Stepping
from batchwire_server.order.v1.epoch import EqualWindows
from batchwire_server.order.v1.grain import WINDOW_BLOCKS
from batchwire_server.order.v1.order import OrderV1

FIRST_SHARE = 8
"""The usual window is at most this many times larger than the first."""


class GrowingWindows(EqualWindows):
    """Cuts a lane's first window in pieces, of which none has fewer than `least_rows`."""

    def __init__(self, lane_rows: int, most_rows: int, *, least_rows: int) -> None:
        super().__init__(lane_rows, most_rows)
        whole, self._starts = super().start(1), [0]
        edge = max(whole // FIRST_SHARE, least_rows, 1)
        while edge + max(least_rows, edge // 2) <= whole:
            self._starts.append(edge)
            edge *= 2
        self._more = len(self._starts) - 1
        self.count += self._more

    def of(self, offsets: np.ndarray) -> np.ndarray:
        return super().of(offsets) + np.searchsorted(self._starts, offsets, "right") - 1

    def start(self, number: int) -> int:
        return self._starts[number] if number <= self._more else super().start(number - self._more)


class OrderV5(OrderV1):
    def walk(self, span: pb.Span, stepping: Stepping, seed: int) -> SpanSteps:
        growing = functools.partial(GrowingWindows, least_rows=WINDOW_BLOCKS * span.walk.shuffle.block_rows)
        self._cut_lane = EqualWindows if span.epoch else growing
        return super().walk(span, stepping, seed)
