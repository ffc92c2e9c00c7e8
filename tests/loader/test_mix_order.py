"""A mix's order, which is computed many steps and datasets at a time, against its definition row by row."""

import heapq
import random
from fractions import Fraction

import numpy as np
import pytest

from batchwire.v1 import batchwire_pb2 as pb
from tests.support.internals import (
    EpochOrder,
    Layout,
    OrderV1,
    Rules,
    Stepping,
    choose_grain,
    derive,
    scramble,
)


class PlainMix:
    def __init__(self, layouts, weights, walk, seed):
        self.layouts, self.walk, self.seed, self.passes = layouts, walk, seed, {}
        total = sum(map(Fraction, weights))
        self.weights = [max(1, round(Fraction(weight) / total * 2**32)) for weight in weights]
        heap = sorted((weight, number, number) for number, weight in enumerate(self.weights))
        while len(heap) > 1:
            (a, number, left), (b, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (a + b, number, (left, right, a, a + b)))
        self.tree = heap[0][2]

    def dataset_of(self, draw):
        """The dataset, and how many draws it has had."""
        node = self.tree
        while not isinstance(node, int):
            left, right, part, whole = node
            before, after = ((count * part + whole // 2) // whole for count in (draw, draw + 1))
            node, draw = (left, before) if after > before else (right, draw - before)
        return node, draw

    def lane(self, drawn):
        source, count = drawn
        return (~count if source % 2 else count) % self.walk.lanes

    def row(self, source, count):
        """The dataset, the row number and the occurrence."""
        layout, lanes, shuffle = self.layouts[source], self.walk.lanes, self.walk.shuffle
        number, position = divmod(count, layout.rows)
        if (source, number) not in self.passes:
            grain = self.walk.HasField("shuffle") and choose_grain(
                layout,
                coarse=False,
                block_rows=shuffle.block_rows,
                window_rows=shuffle.window_rows,
                share=self.weights[source] / sum(self.weights),
            )
            key, lane_rows = derive(self.seed, number, source), layout.rows // lanes
            self.passes[source, number] = EpochOrder(layout, grain, key=key, lanes=lanes, lane_rows=lane_rows)
        order = self.passes[source, number]
        (row,) = order.select(order.slots_at(np.array([position]))[0])[0].rows.tolist()
        return source, row, number * layout.rows + row

    def epoch(self, epoch, rows, stepping):
        """One rank's batches, with a filler's place marked by a fourth item."""
        ranks, rank, size = stepping.world_size, stepping.rank, stepping.batch_size
        if stepping.drop_last:
            stop = rows - (rows - self.walk.position) % (stepping.step_rows * ranks)
        else:
            stop = rows
        batches = []
        for start in range(self.walk.position, stop, size * ranks):
            draws = range(epoch * rows + start, epoch * rows + min(start + size * ranks, stop))
            by_lane = sorted(map(self.dataset_of, draws), key=self.lane)
            share = np.array_split(np.arange(len(draws)), ranks)[rank]
            batches.append([self.row(*by_lane[at]) for at in share] or [(*self.row(*by_lane[0]), "filler")])
        if stepping.pad_last and batches:
            flat = [row for batch in batches for row in batch]
            flat += [(*flat[-1][:3], "filler")] * (-len(flat) % stepping.step_rows)
            batches = [flat[at : at + size] for at in range(0, len(flat), size)]
        return batches


@pytest.mark.parametrize("seed", range(120))
def test_rows_keys_and_windows_are_those_of_the_definition(seed):
    chance = random.Random(seed)
    pick, between = chance.choice, chance.randint
    layouts = [
        Layout(np.array([between(1, pick([3, 40, 400])) for _ in range(between(1, 3))]), pick([8, 1 << 21]))
        for _ in range(pick([1, 2, 3, 7, 40]))
    ]
    weights = [pick([1.0, 1e-11, chance.uniform(0.01, 10)]) for _ in layouts]
    rows, ranks, last = between(1, 400), pick([1, 1, 2, 5]), pick(["keep", "drop", "pad"])
    stepping = Stepping(
        between(1, 9), pick([1, 3]), between(0, ranks - 1), ranks, last == "drop", last == "pad", Rules.V1
    )
    shuffle = pick([None, {}, {"block_rows": 1, "window_rows": 9}, {"block_rows": 3, "window_rows": 16}])
    walk = pb.Walk(lanes=pick([1, ranks, 6]), position=pick([0, between(0, rows - 1)]), shuffle=shuffle)
    order, plain = OrderV1(layouts, weights, rows), PlainMix(layouts, weights, walk, seed)
    first_epoch = pick([0, 2**61 // rows])
    for epoch in first_epoch, first_epoch + 1:
        steps = order.walk(pb.Span(epoch=epoch, walk=walk), stepping, seed)
        batches, at = [], 0
        while at < steps.count:
            if chance.random() < 0.3:  # as when a chunk proves too large
                steps.draw(at, between(1, steps.count - at))
            count = between(1, min(5, steps.count - at))
            draw = steps.draw(at, count)
            mixed = draw.by_dataset
            found = list(
                zip(*(a.tolist() for a in (mixed.sources, mixed.rows, mixed.occurrences)), strict=True)
            )
            keys = [scramble(derive(seed, epoch, source, 0), np.array([n]))[0] for source, _, n in found]
            assert order.keys(seed, epoch, mixed.sources, mixed.occurrences).tolist() == keys
            assert set(mixed.windows) == set(mixed.sources.tolist())
            for source, row, _ in found:
                ranges = [window.ranges() for window in mixed.windows[source]]
                assert any(((starts <= row) & (row < stops)).any() for starts, stops in ranges)
            for place in draw.fillers:
                found[place] += ("filler",)
            assert sum(draw.batch_rows) == len(found)
            batches += [[found.pop(0) for _ in range(size)] for size in draw.batch_rows]
            at += count
        assert batches == plain.epoch(epoch, rows, stepping)


def test_a_draw_of_more_than_is_dealt_at_once_is_the_same_as_many_small_ones():
    layouts, weights = [Layout(np.array([size]), 8) for size in (90_000, 70_001, 500_000)], [3.0, 1.0, 2.5]
    span, stepping = pb.Span(walk=pb.Walk(lanes=64, shuffle={})), Stepping(50, rank=9, world_size=64)
    whole, stepwise = (OrderV1(layouts, weights, 10**6).walk(span, stepping, 1) for _ in range(2))
    one_by_one = [stepwise.draw(step, 1).by_dataset.occurrences for step in range(stepwise.count)]
    assert whole.draw(0, whole.count).by_dataset.occurrences.tolist() == np.concatenate(one_by_one).tolist()
