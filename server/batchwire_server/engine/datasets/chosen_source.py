"""The rows of a Python source that a split or a selection keeps."""

import numpy as np

from batchwire import Dataset
from batchwire._shared.columns import Rows
from batchwire._shared.data.choices import Split, Weighing, Where
from batchwire._shared.data.dataset import choices_of
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.base.source import Hold, RowSource
from batchwire_server.selection.narrowing import Narrowing
from batchwire_server.selection.splitting import NamedShards
from batchwire_server.selection.subsets import Subset


def chosen_rows(source: RowSource, spec: Dataset) -> RowSource:
    rows = source.layout.rows
    narrowing = Narrowing(source.layout, lambda: NamedShards.of([""], np.array([0, rows])))
    for choice in choices_of(spec):
        if isinstance(choice, Where | Weighing) or (isinstance(choice, Split) and choice.by):
            raise InvalidRequest(
                "A filter, weights and a split `by` a column apply to files, not to a Python source."
            )
        narrowing.subsets.append(subset := narrowing.subset_for(choice))
        source = ChosenSource(source, subset)
        narrowing.splits += isinstance(choice, Split)
    return source


class ChosenSource(RowSource, Hold):
    """Such a source keeps nothing, so this is its own hold."""

    def __init__(self, whole: RowSource, subset: Subset) -> None:
        self.whole, self._subset = whole, subset
        self.columns, self.layout, self.waits_for = whole.columns, subset.layout, whole.waits_for

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Hold:
        return self

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        rows = self._subset.rows(rows)
        return self.whole.hold(rows, rows + 1, owner=self, first=rows).take(rows, context, out)

    def locate(self, row: int) -> str:
        return self.whole.locate(int(self._subset.rows(np.array([row]))[0]))

    def stored_row(self, row: int) -> int:
        row = int(self._subset.rows(np.array([row]))[0])
        return self.whole.stored_row(row) if isinstance(self.whole, ChosenSource) else row
