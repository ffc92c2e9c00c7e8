"""Reads a dataset in its stored order, through its ops, going on past whatever is damaged."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchwire import DataError, Error, ops
from batchwire._shared.columns import Rows
from batchwire_server.base.hashing import scramble
from batchwire_server.base.limits import MIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import RowContext, take_rows, without_bad_rows
from batchwire_server.base.source import Source, read_counted
from batchwire_server.cli.inspect.problems import Problems
from batchwire_server.engine.datasets.open_dataset import SAMPLE_ROWS
from batchwire_server.ops import FileScope, Pipeline
from batchwire_server.storage import Storage

VERIFY_BYTES, SAMPLE_BYTES = 16 * MIB, MIB
VARYING_ROWS = 64
"""How many rows go through ops together when the size of the result is not known, as with images."""


class NumberedRows(NamedTuple):
    numbers: np.ndarray
    rows: Rows

    def only(self, places: np.ndarray) -> "NumberedRows":
        return NumberedRows(self.numbers[places], take_rows(self.rows, places))


class Inspector:
    """The engine's reader and pipeline, without its cache. What would end a job is noted as a problem."""

    def __init__(
        self,
        reader: Source,
        listed: Sequence[ops.Op],
        progress: Progress,
        problems: Problems,
        accept: Sequence[str] = (),
        scope: FileScope | None = None,
    ) -> None:
        self.reader, self.ops, self._progress, self._problems = reader, listed, progress, problems
        self._pipeline = Pipeline(listed, reader.columns, self._sample, accept=accept, scope=scope)
        self.columns, self.accept, self._scope = self._pipeline.columns, accept, scope
        fixed = sum(column.row_bytes for column in self.columns if column.fixed)
        self._rows_at_once = max(1, VERIFY_BYTES // max(1, fixed))
        if any(
            isinstance(op, ops.Image | ops.Audio | ops.Video | ops.Array | ops.Pad | ops.Read)
            for op in listed
        ):
            self._rows_at_once = min(self._rows_at_once, VARYING_ROWS)

    def with_op(self, op: ops.Op) -> "Inspector":
        """An inspector that tries one more op. Its errors are not reported as problems of the dataset."""
        return Inspector(self.reader, [*self.ops, op], self._progress, Problems(), self.accept, self._scope)

    def first(self, count: int) -> list[NumberedRows]:
        """The first good rows, one to a run."""
        return list(itertools.islice(filter(None, map(self._apply, self._singly())), count))

    def spread(self, count: int) -> list[NumberedRows]:
        """Good rows from all over the dataset, one to a run. In sorted data the first are all alike."""
        layout = self.reader.layout
        numbers = np.unique(np.arange(count) * layout.rows // count)[: layout.rows]
        sections = layout.section_of(numbers)
        found: list[NumberedRows | None] = []
        for section in np.unique(sections).tolist():
            found += map(self._apply, self._picked(section, numbers[sections == section]))
        return list(filter(None, found)) or self.first(count)

    def _picked(self, section: int, numbers: np.ndarray) -> Iterator[NumberedRows]:
        runs: Iterator[NumberedRows] = self._stored(section, SAMPLE_BYTES)
        if self.reader.layout.random_access:
            runs = filter(None, [self._good_rows(numbers, functools.partial(self._take, numbers))])
        for run in runs:
            yield from (
                run.only(np.array([place])) for place in np.flatnonzero(np.isin(run.numbers, numbers))
            )
            if run.numbers[-1] >= numbers[-1]:
                return

    def verify(self, storage: Storage) -> int:
        """Read everything. Returns the number of good rows."""
        layout = self.reader.layout

        def check(section: int) -> int:
            good = 0
            with self._problems.noting():
                for run in self._stored(section, VERIFY_BYTES):
                    for piece in self._pieces(run):
                        made = self._apply(piece)
                        good += len(made.numbers) if made else 0
                        self._progress.advance(len(piece.numbers))
            return good

        self._progress.begin("verifying rows", layout.rows)
        # Few threads even for a remote store, as each holds a part.
        return sum(
            storage.parallel_map(
                check, np.flatnonzero(layout.section_rows).tolist(), Progress(), remote=False
            )
        )

    def _pieces(self, run: NumberedRows) -> Iterator[NumberedRows]:
        count, each = len(run.numbers), self._rows_at_once
        if count <= each or not self.ops:
            return iter([run])
        return (run.only(np.arange(at, min(at + each, count))) for at in range(0, count, each))

    def _singly(self) -> Iterator[NumberedRows]:
        sections = np.flatnonzero(self.reader.layout.section_rows)[:SAMPLE_ROWS].tolist()
        runs = (run for section in sections for run in self._stored(section, SAMPLE_BYTES))
        singles = (run.only(np.array([place])) for run in runs for place in range(len(run.numbers)))
        return itertools.islice(singles, SAMPLE_ROWS)

    def _sample(self) -> Iterator[tuple[Rows, RowContext]]:
        return ((run.rows, self._context(run.numbers)) for run in self._singly())

    def _context(self, numbers: np.ndarray) -> RowContext:
        return RowContext(scramble(0, numbers), self._progress)

    def _apply(self, run: NumberedRows) -> NumberedRows | None:
        def make(places: np.ndarray) -> Rows:
            kept = run if len(places) == len(run.numbers) else run.only(places)
            return self._pipeline.apply(kept.rows, self._context(kept.numbers), {})

        return self._good_rows(run.numbers, make)

    def _stored(self, section: int, part_bytes: int) -> Iterator[NumberedRows]:
        """One section's rows before the ops. It is asked for whole, as only then is a CRC checked."""
        reader = self.reader
        start, stop = reader.layout.section_starts[section : section + 2].tolist()
        at = start
        try:
            for at, rows in read_counted(reader, section, start, stop, part_bytes):
                numbers = at + np.arange(len(rows[reader.columns[0].name]))
                at += len(numbers)
                yield NumberedRows(numbers, rows)
        except Error as error:
            separable = reader.layout.random_access and isinstance(error, DataError)
            if not (separable and (yield from self._one_by_one(at, stop, part_bytes))):
                self._problems.add(error)

    def _one_by_one(self, start: int, stop: int, part_bytes: int) -> Generator[NumberedRows, None, bool]:
        """Yields the good rows, and returns whether it found out which were bad."""
        each, found = max(1, part_bytes // self.reader.layout.row_bytes), False
        for at in range(start, stop, each):
            numbers = np.arange(at, min(at + each, stop))
            try:
                run = self._good_rows(numbers, functools.partial(self._take, numbers))
            except Error:
                return False
            found = found or not run or len(run.numbers) < len(numbers)
            if run:
                yield run
        return found

    def _take(self, numbers: np.ndarray, places: np.ndarray) -> Rows:
        return self.reader.take(numbers[places], {})

    def _good_rows(self, numbers: np.ndarray, make: Callable[[np.ndarray], Rows]) -> NumberedRows | None:
        def report(place: int, cause: str) -> None:
            self._problems.add(DataError(f"Cannot use {self.reader.locate(int(numbers[place]))}: {cause}"))

        rows, places = without_bad_rows(len(numbers), make, report)
        return NumberedRows(numbers[places], rows) if rows else None
