"""A shared server's unfinished rows, as a source for the ops that are left."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind, Rows
from batchwire_server.base.layout import Layout
from batchwire_server.base.rows import BadRows, Destinations, RowContext, take_rows
from batchwire_server.base.source import Hold, RowSource
from batchwire_server.engine.streaming.unfinished import UnfinishedRows

_BAD = "the server could not make it. Its log says why."


class _AtHand(RowSource, Hold):
    """Its rows need no loading, so it is its own hold."""

    def hold(
        self, starts: np.ndarray, stops: np.ndarray, *, owner: object, first: np.ndarray | None = None
    ) -> Hold:
        return self


class ChunkRows(_AtHand):
    """One dataset's rows in one chunk. Its row numbers are places in that chunk."""

    def __init__(self, received: UnfinishedRows, index: np.ndarray, *, mixed: bool) -> None:
        self.columns, self._shares, self._index = received.columns, received.shares, index
        self.layout = Layout(np.array([len(index)]), row_bytes=1)
        self._name = f"dataset {received.number} of the mix" if mixed else "the dataset"
        self._share_of, self._within = np.full(len(index), -1), np.zeros(len(index), np.int64)
        for number, (places, _) in enumerate(self._shares):
            self._share_of[places], self._within[places] = number, np.arange(len(places))

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        shares = self._share_of[rows]
        if shares.min() < 0:
            raise BadRows(dict.fromkeys(np.flatnonzero(shares < 0).tolist(), _BAD))
        runs = np.split(rows, np.flatnonzero(np.diff(shares)) + 1)
        pieces = [_picked(self._shares[self._share_of[run[0]]][1], self._within[run]) for run in runs]
        if len(pieces) == 1:
            return pieces[0]
        return {c.name: _joined(c, [piece[c.name] for piece in pieces]) for c in self.columns}

    def locate(self, row: int) -> str:
        return (
            f"row {self._index[row]} of {self._name}"
            if self._index[row] >= 0
            else f"a filler of {self._name}"
        )


class FirstRow(NamedTuple):
    rows: UnfinishedRows
    cause: str
    """Why it is bad, if it is."""


class FirstRowsSource(_AtHand):
    """A dataset's first rows, one at a time, for ops to learn their types from and for its filler."""

    def __init__(self, fetch: Callable[[int], FirstRow]) -> None:
        self._fetch, self._fetched = fetch, {0: fetch(0)}
        self.first = self._fetched[0].rows
        self.columns, self.layout = (
            self.first.columns,
            Layout(np.array([self.first.dataset_rows]), row_bytes=1),
        )

    def take(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Rows:
        (row,) = rows.tolist()
        if row not in self._fetched:
            self._fetched[row] = self._fetch(row)
        if not (shares := self._fetched[row].rows.shares):
            raise BadRows({0: self._fetched[row].cause})
        return dict(shares[0][1])

    def locate(self, row: int) -> str:
        return f"row {row}"


def _picked(rows: Rows, places: np.ndarray) -> Rows:
    first, count = int(places[0]), len(places)
    if places[-1] - first + 1 == count:  # They ascend, so these are neighbours.
        return {name: values[first : first + count] for name, values in rows.items()}
    return take_rows(rows, places)


def _joined(column: Column, pieces: list[np.ndarray]) -> np.ndarray:
    if column.kind is Kind.ARROW:
        return pa.concat_arrays(pieces)
    if column.kind is Kind.RAGGED or column.fixed:
        return np.concatenate(pieces)
    shape = np.max([piece.shape[1:] for piece in pieces], axis=0)  # each share was padded to its own longest
    joined, at = np.full((sum(map(len, pieces)), *shape), column.padding, column.dtype), 0
    for piece in pieces:
        box = (
            slice(most - n, None) if column.pads_left else slice(n)
            for most, n in zip(shape, piece.shape[1:], strict=True)
        )
        joined[(slice(at, at + len(piece)), *box)] = piece
        at += len(piece)
    return joined
