"""One dataset, ready to give rows: its source, its ops, and what it does about bad rows."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchwire import DataError, Dataset
from batchwire._shared.columns import Rows
from batchwire._shared.finishing import FinishOnTrainer
from batchwire._shared.stages import Seconds
from batchwire_server.base import counters
from batchwire_server.base.hashing import scramble
from batchwire_server.base.limits import KIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import (
    BadRows,
    BadValueCause,
    Destinations,
    RowContext,
    kind_of,
    without_bad_rows,
)
from batchwire_server.base.source import Origin, Source
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.engine.sources.cropped import Cropped
from batchwire_server.formats import Reader
from batchwire_server.formats.classes import FieldPath, Numbering
from batchwire_server.formats.indexed import IndexedReader
from batchwire_server.ops import Pipeline, redacting
from batchwire_server.order.v3.row_shares import RowShares
from batchwire_server.order.v6.pools import BatchKeys
from batchwire_server.selection import Selection

SAMPLE_ROWS = 1000
"""How far into a dataset to look for a row that can be decoded."""
_TO_FILL = '\nTo pass over such rows, set on_error="fill".'

log = logging.getLogger(__name__)


class Fault(NamedTuple):
    """Why one row is bad."""

    where: str
    cause: str


@dataclass
class Transformed:
    """Rows after their ops. Each bad row's place is in `bad`, and is missing from `rows`."""

    rows: Rows | None
    bad: dict[int, Fault]
    seconds: Seconds


@contextlib.contextmanager
def held(source: Source, starts: np.ndarray, stops: np.ndarray, progress: Progress) -> Iterator[None]:
    """Within it, each row of `starts` can be taken."""
    release = source.hold(starts, stops, owner=progress, first=starts)
    try:
        source.wait(starts, progress)
        yield
    finally:
        if release:
            release()


def hold_first_rows(source: Source, progress: Progress) -> Iterator[tuple[np.ndarray, RowContext]]:
    """The dataset's first rows, one at a time, each ready to take."""
    for row in np.arange(min(SAMPLE_ROWS, source.layout.rows))[:, None]:
        with held(source, row, row + 1, progress):
            yield row, RowContext(scramble(0, row), progress)


def first_rows_of(source: Source, progress: Progress) -> Callable[[], Iterator[tuple[Rows, RowContext]]]:
    """For ops that learn their output's types from a row."""

    def sample() -> Iterator[tuple[Rows, RowContext]]:
        for row, context in hold_first_rows(source, progress):
            try:
                yield source.take(row, {}, context), context
            except BadRows:
                continue

    return sample


@dataclass(frozen=True)
class OpenFiles:
    """A dataset's shards, and the reader of the rows that it selects from them."""

    inventory: Inventory
    selection: Selection
    fingerprint: str
    """Of the data. It is the same for a copy elsewhere, and whatever `columns`, `filter` and `pack` are."""
    row_shares: RowShares | None = None
    weights_hash: str | None = None
    """Both are for a weighted shuffle."""
    batch_keys: BatchKeys | None = None

    @property
    def reader(self) -> Reader:
        return self.selection.reader

    @property
    def nbytes(self) -> int:
        """A rough count of what it keeps: headers, what was scanned, and the places of records and of
        documents."""
        stored = self.selection.stored
        indexed = isinstance(stored, IndexedReader) or (self.reader is not stored and not stored.layout.flat)
        weights = self.row_shares.nbytes if self.row_shares else 0
        episodes = 0 if self.selection.episodes is None else 4 * self.selection.episodes.nbytes
        scanned = weights + episodes + (self.batch_keys.nbytes if self.batch_keys else 0)
        return KIB * len(stored.shards) + (16 * stored.layout.rows if indexed else 0) + scanned


class OpenDataset:
    """One dataset of a snapshot. All the streams that read it share it, and their threads call it at once."""

    def __init__(
        self, spec: Dataset, source: Source, pipeline: Pipeline, files: OpenFiles | None = None
    ) -> None:
        """`files` is None unless the rows come from this server's storage."""
        self.spec, self.source, self.pipeline, self.files = spec, source, pipeline, files
        self._cropped = cropped = isinstance(source, Cropped)
        self.unfinished = isinstance(spec.ops and spec.ops[-1], FinishOnTrainer)
        """Whether a finisher goes on with its rows, and so makes the fillers."""
        self.row_shares, self.weights_hash = (files.row_shares, files.weights_hash) if files else (None, None)
        self.fill = spec.on_error == "fill"
        self.columns = pipeline.columns
        self.waits_for = source.waits_for | pipeline.waits_for
        in_place = {*pipeline.passthrough, *(pipeline.region.columns if cropped and pipeline.region else ())}
        self._varying = not all(column.fixed for column in source.columns)
        self._staged_bytes = sum(c.row_bytes for c in source.columns if c.fixed and c.name not in in_place)
        """Of a row's fixed columns that are taken whole for ops to work on, and not straight into a body."""
        self._filler: Rows | None = {} if self.unfinished else None
        self.offered: Collection[str] | None = None
        """The only stored columns that a caller may see, if the operator has said."""
        self.contents = ""
        """A hash of a sample of its files' bytes."""
        self.classes: dict[FieldPath, Numbering] = {}
        """The numberings of the labels that a caller may see."""

    def taken_bytes(self, rows: np.ndarray) -> np.ndarray | int:
        """About the memory that each of these held rows takes on its way to a body."""
        sizes = self.source.sizes(rows, rows + 1) if self._varying else None
        staged = self._staged_bytes + self.pipeline.read_bytes
        return staged if sizes is None else sizes + staged

    def take_and_transform(self, rows: np.ndarray, context: RowContext, out: Destinations) -> Transformed:
        seconds, bad = Seconds(), {}

        def attempt(places: np.ndarray) -> Rows:
            if len(places) == len(rows):
                return self._run(rows, context, out, seconds)
            return self._run(rows[places], context.only(places), {}, seconds)

        def report(place: int, cause: str) -> None:
            bad[place] = self._reported(Fault(self.source.locate(int(rows[place])), cause))

        made, _ = without_bad_rows(len(rows), attempt, report)
        return Transformed(made, bad, seconds)

    def filler(self, progress: Progress) -> Rows:
        """What stands in for a bad row: always the first good one, so that every replica agrees."""
        if self._filler is None:
            causes = []
            for row, context in hold_first_rows(self.source, progress):
                try:
                    self._filler = self._run(row, context, {}, Seconds())
                    break
                except BadRows as error:
                    causes.append(str(error))
            else:
                ((kind, _),) = Counter(map(kind_of, causes)).most_common(1)
                cause = next(cause for cause in causes if kind_of(cause) == kind)
                raise DataError(
                    f"The first {len(causes):,} rows, from {self.source.locate(0)} on, are all bad, so none "
                    f"can serve as a filler, whatever max_bad is. The commonest cause: {cause}"
                )
        return self._filler

    def origins(self, row: int) -> list[Origin]:
        origins = (self.files.reader if self.files else self.source).origins(row)
        return [origin._replace(shard="") if self._tells(origin.shard) else origin for origin in origins]

    def _tells(self, path: str) -> bool:
        """Whether a shard's path shows a column that is not offered: a file's own, or a partition's."""
        if not self.files:
            return False
        keys = [folder.partition("=")[0] for folder in path.split("/")[:-1] if "=" in folder]
        shown = ["path"] if self.files.reader.layout.file_per_row else keys
        return self.offered is not None and not set(shown) <= set(self.offered)

    def over(self, source: Source) -> "OpenDataset":
        """The same ops and filler, for the next step of an iterable or of a finisher."""
        dataset = OpenDataset(self.spec, source, self.pipeline)
        dataset._filler = self._filler
        return dataset

    def _run(self, rows: np.ndarray, context: RowContext, out: Destinations, seconds: Seconds) -> Rows:
        began, storage_before = time.perf_counter(), counters.storage_seconds()
        in_place = {name: out[final] for name, final in self.pipeline.passthrough.items() if final in out}
        with redacting(bool(self.pipeline.private and self.source.waits_for)):  # a Python source's code
            taken = self.source.take(rows, in_place, context)
        read, storage_s = time.perf_counter(), counters.storage_seconds() - storage_before
        result = self.pipeline.apply(taken, context, out, cropped=self._cropped)
        files_s = counters.storage_seconds() - storage_before - storage_s  # of the ops' own reads
        ops_s = time.perf_counter() - read - files_s
        seconds.add({"storage": storage_s + files_s, "decode": read - began - storage_s, "ops": ops_s})
        return result

    def _reported(self, fault: Fault) -> Fault:
        if not self.fill:
            advice = "" if isinstance(fault.cause, BadValueCause) else _TO_FILL
            raise DataError(f"Cannot use {fault.where}: {fault.cause}{advice}")
        log.warning("A filler stands in for %s.", fault.where)  # the cause may quote a value
        counters.add("bad_rows")
        return fault
