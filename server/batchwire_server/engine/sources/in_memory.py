"""One step's rows, as a source for the ops that they have yet to go through."""

from collections.abc import Callable

import numpy as np

from batchwire._shared.columns import Column, Rows
from batchwire_server.base.layout import Layout
from batchwire_server.base.rows import BadRows, Destinations, RowContext, take_rows
from batchwire_server.base.source import Source


class InMemory(Source):
    def __init__(
        self, columns: tuple[Column, ...], rows: Rows, numbers: np.ndarray, locate: Callable[[int], str]
    ) -> None:
        """`numbers` ascend, and are those of the `rows`. Any other row is bad."""
        self.columns, self._rows, self.numbers, self._locate = columns, rows, numbers, locate
        self.layout = Layout(numbers[-1:] + 1, row_bytes=1)

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        if len(lacking := np.flatnonzero(~np.isin(rows, self.numbers))):
            raise BadRows(dict.fromkeys(lacking.tolist(), "the server could not make it. Its log says why."))
        places = self.numbers.searchsorted(rows)
        if (np.diff(places) == 1).all():
            return {name: values[places[0] : places[-1] + 1] for name, values in self._rows.items()}
        return take_rows(self._rows, places)

    def locate(self, row: int) -> str:
        return self._locate(row)
