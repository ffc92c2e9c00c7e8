"""The datasets of a mix that are alike enough for their rows to be taken and transformed together."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from batchwire_server.base.layout import Layout
from batchwire_server.base.source import Hold, RowSource
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.ops import Pipeline


class Families:
    """A mix's datasets, by their stored columns and ops. Its `Snapshot` owns it, and it never changes.

    A *family* is an `OpenDataset` that stands for several. It numbers rows as if all the mix's datasets lay
    end to end.
    """

    def __init__(self, datasets: Sequence[OpenDataset]) -> None:
        sizes = [dataset.source.layout.rows for dataset in datasets]
        self.firsts = np.array([0, *itertools.accumulate(sizes[:-1])], np.int64)
        """The number that each dataset's row 0 has."""
        self.of: list[OpenDataset | None] = [None] * len(datasets)
        """Each dataset's family, if it has one."""
        alike: dict[object, list[int]] = {}
        for number, dataset in enumerate(datasets):
            # Fillers, workers and what ops keep are each dataset's own.
            if dataset.files and not (dataset.fill or dataset.waits_for or dataset.pipeline.keeps):
                key = (
                    dataset.source.columns,
                    repr(dataset.spec.ops),
                    dataset.spec.accept,
                    dataset.pipeline.private,
                )
                alike.setdefault(key, []).append(number)
        for numbers in alike.values():
            first = datasets[numbers[0]]
            if len(numbers) > 1 and (pipeline := _bind_unseen(first)):
                family = OpenDataset(first.spec, _EndToEnd(datasets, first, self.firsts.tolist()), pipeline)
                for number in numbers:
                    self.of[number] = family


class _NeedsRows(Exception):
    pass


def _bind_unseen(dataset: OpenDataset) -> Pipeline | None:
    """Its ops, bound afresh. None if they learn from a first row, which other datasets need not share."""

    def refuse() -> NoReturn:
        raise _NeedsRows

    try:
        return Pipeline(
            dataset.spec.ops,
            dataset.source.columns,
            refuse,
            accept=dataset.spec.accept,
            private=dataset.pipeline.private,
        )
    except _NeedsRows:
        return None


class _EndToEnd(RowSource):
    """Says where a family's rows lie. Its holds are made by joining those of its members."""

    def __init__(self, datasets: Sequence[OpenDataset], member: OpenDataset, firsts: list[int]) -> None:
        self._datasets, self._firsts, self.columns = datasets, firsts, member.source.columns
        sizes = np.diff([*firsts, firsts[-1] + datasets[-1].source.layout.rows])
        self.layout = Layout(sizes, member.source.layout.row_bytes)

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Hold:
        raise TypeError("A family's rows are held by its members.")

    def locate(self, row: int) -> str:
        number = bisect.bisect_right(self._firsts, row) - 1
        return self._datasets[number].source.locate(row - self._firsts[number])
