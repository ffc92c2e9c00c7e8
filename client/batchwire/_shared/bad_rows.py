"""The limit on how many bad rows `on_error="fill"` passes over.

The reader counts them, since only it sees all of a job's steps, whichever replicas and streams they came on.
Each chunk describes its own bad rows, with the `max_bad` of their dataset.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from batchwire._shared.errors import DataError
from batchwire.v1 import batchwire_pb2 as pb

LEAST_BAD_ROWS = 20
"""Fewer than these say little about the rest of a dataset."""
MOST_CAUSES = 100


def bad_rows_by_step(chunk: pb.Chunk, batches_per_step: int) -> dict[int, list[pb.BadRows]]:
    by_step: dict[int, list[pb.BadRows]] = {}
    for group in chunk.bad:
        by_step.setdefault(chunk.step + group.batch // batches_per_step, []).append(group)
    return by_step


@dataclass
class _BadRows:
    """The bad rows of one dataset."""

    count: int = 0
    rows: set[int] = field(default_factory=set)
    """Their row numbers, until there are enough to judge by."""
    counts: Counter[int] = field(default_factory=Counter)
    examples: dict[int, str] = field(default_factory=dict)
    """`counts` and `examples` are keyed by the kind of cause."""

    def add(self, group: pb.BadRows) -> None:
        self.count += group.count
        if len(self.rows) < LEAST_BAD_ROWS:
            self.rows.update(group.rows)
        if group.cause and len(self.examples) < MOST_CAUSES:
            self.examples.setdefault(group.kind, f"{group.where}: {group.cause}")
        if group.kind in self.examples:
            self.counts[group.kind] += group.count

    def are_too_many(self, read: int, max_bad: float) -> bool:
        """The same few rows in every epoch are not enough, unless they are most of what is read."""
        enough = len(self.rows) >= LEAST_BAD_ROWS or (self.count >= LEAST_BAD_ROWS and 2 * self.count > read)
        return enough and self.count / read > max_bad


class BadRowCounter:
    """One rank's count of the rows that it has read, for each dataset. One thread at a time may use it."""

    def __init__(self) -> None:
        self._good = Counter[int]()
        self._bad = defaultdict[int, _BadRows](_BadRows)
        self._last: tuple[int, int] | None = None

    def count(
        self, epoch: int, step: int, index: np.ndarray, source: np.ndarray | None, bad: Sequence[pb.BadRows]
    ) -> None:
        """Count a step, and raise if it goes over a limit. One that is given again is not counted again."""
        if (epoch, step) != self._last:
            self._last = epoch, step
            if source is None:
                self._good[0] += int(np.count_nonzero(index >= 0))
            else:
                self._good.update(dict(enumerate(np.bincount(source[index >= 0]).tolist())))
            for group in bad:
                self._bad[group.source].add(group)
        for group in bad:
            found = self._bad[group.source]
            if found.are_too_many(read := found.count + self._good[group.source], group.max_bad):
                dataset = "" if source is None else f" from dataset {group.source} of the mix"
                causes = (
                    f" The commonest cause, in {count:,} of them, is that of {found.examples[kind]}"
                    for kind, count in found.counts.most_common(1)
                )
                raise DataError(
                    f"{found.count:,} of the {read:,} rows read{dataset} are bad, which is more than "
                    f"max_bad={group.max_bad:g} allows.{''.join(causes)}\n"
                    "Mend the data or the ops. If so many are expected, raise Dataset(max_bad=...)."
                )
