"""Draws a mix's steps many at a time, since a draw costs something for each dataset. It changes no row."""

import time

from batchwire_server.order import Draw, MixedRows, SpanSteps, Stepping

DATASET_ROWS, LEAST_ROWS, MOST_ROWS = 1024, 1 << 14, 1 << 18
ROW_BYTES = 80  # of the rows drawn, and of those being drawn
GROWTH = 4
PAUSE_S, DATASET_PAUSE_S = 0.02, 0.0003
"""The longest that drawing ahead should take. Tiny datasets, or many ranks, make a row slow to draw."""


class Pace:
    """How many rows to draw at once. It starts with none ahead, so that no first batch waits."""

    def __init__(self, datasets: int, epoch_rows: int) -> None:
        self.rows = 0
        self._most_rows = min(max(DATASET_ROWS * datasets, LEAST_ROWS), MOST_ROWS, epoch_rows)
        self._pause_s = PAUSE_S + DATASET_PAUSE_S * datasets
        self.most_bytes = ROW_BYTES * self._most_rows

    def note(self, rows: int, seconds: float) -> None:
        self.rows = min(int(rows * min(GROWTH, self._pause_s / max(seconds, 1e-6))), self._most_rows)


class StepsAhead:
    """The same steps as `steps`, cut from a longer draw that it keeps."""

    def __init__(self, steps: SpanSteps, stepping: Stepping, pace: Pace) -> None:
        self.count, self._steps, self._stepping, self._pace = steps.count, steps, stepping, pace
        self._first = self._stop = 0
        self._drawn = Draw([], [], [])

    def draw(self, first: int, count: int) -> Draw:
        step_rows, each = self._stepping.step_rows, self._stepping.batches_per_step
        if first < self._first or first + count > self._stop:
            # A multiple of `count`, since the next draws will most likely be of that size too.
            wanted = count * max(1, self._pace.rows // (count * step_rows))
            steps, began = min(wanted, self.count - first), time.thread_time()
            self._drawn = self._steps.draw(first, steps)
            self._first, self._stop = first, first + steps
            if first + steps < self.count or steps * step_rows > self._pace.rows:  # not cut short
                self._pace.note(steps * step_rows, time.thread_time() - began)
        mixed, at = self._drawn.by_dataset, first - self._first
        assert isinstance(mixed, MixedRows)
        start, stop = at * step_rows, (at + count) * step_rows  # only an epoch's last step is short
        return Draw(
            mixed.cut(slice(start, stop)),
            self._drawn.batch_rows[at * each : (at + count) * each],
            self._drawn.positions[at : at + count],
            [place - start for place in self._drawn.fillers] if first + count == self.count else [],
        )
