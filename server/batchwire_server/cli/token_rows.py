"""What `batchwire tokenize` makes of one shard: its rows' tokens, as row groups."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire import DataError, Dataset, NotFound, ops
from batchwire._shared.columns import Rows
from batchwire._shared.columns.to_arrow import arrow_field, to_arrow
from batchwire_server.base.limits import MIB
from batchwire_server.base.rows import RowContext, causes_of, kind_of, take_rows, without_bad_rows
from batchwire_server.base.source import read_counted
from batchwire_server.discovery.describing import take_inventory
from batchwire_server.discovery.listing import Listing
from batchwire_server.engine.datasets.files import open_files
from batchwire_server.formats import OpenContext, Reader
from batchwire_server.ops import Pipeline
from batchwire_server.ops.chat.stage import WRITES
from batchwire_server.ops.tokenize import IDS

GROUP_TOKENS = 1 << 20
_PART_BYTES = 4 * MIB
_PARTS_AT_ONCE = 3
"""The tokenizer uses every core, but a template, and Python's other work on a part, use only one."""
_MOST_BAD = 20
"""So many bad rows, in a shard that has no good one, are taken for a mistake in the command."""


class _Part(NamedTuple):
    tokens: pa.RecordBatch | None
    bad: dict[int, str]
    """By row number, why each row that is missing from `tokens` is bad."""


def made_by(op: ops.Tokenize | ops.Chat) -> tuple[str, ...]:
    return WRITES if isinstance(op, ops.Chat) else (op.into,)


def output_schema(
    dataset: Dataset, listing: Listing, context: OpenContext, op: ops.Tokenize | ops.Chat, keep: Sequence[str]
) -> pa.Schema:
    """A kept column has the type that it has in the whole dataset, so that the outputs open as one."""
    needs_all = keep or (isinstance(op, ops.Chat) and op.tools)  # A shard may lack those, but not every one.
    columns = take_inventory(dataset, listing, context).open(context).columns if needs_all else ()
    kept = [arrow_field(column) for name in keep for column in columns if column.name == name]
    return pa.schema([*((name, IDS) for name in made_by(op)), *kept])


class ShardTokenizer:
    """Tokenizes a dataset's shards, one at a time, and counts the bad rows that it has been told to skip."""

    def __init__(
        self, dataset: Dataset, op: ops.Tokenize | ops.Chat, schema: pa.Schema, *, skip: bool
    ) -> None:
        self._dataset, self._op, self._schema, self._skip = dataset, op, schema, skip
        self.skipped: Counter[str] = Counter()
        """By the kind of cause."""
        self._examples: dict[str, str] = {}

    @property
    def commonest_cause(self) -> str:
        return self._examples[self.skipped.most_common(1)[0][0]]

    def groups(self, listing: Listing, context: OpenContext) -> Iterator[pa.Table]:
        """The row groups of the listing's one shard. There is always one, though it may be empty."""
        held: list[pa.RecordBatch] = []
        good = bad = 0
        if any(entry.file.size for _, entry in listing.places()):  # An empty file has no columns either.
            reader = self._open(listing, context)
            for part in self._parts(reader, context):
                for row, cause in sorted(part.bad.items()):
                    self._pass_over(reader.locate(row), cause)
                bad += len(part.bad)
                if part.tokens is not None:
                    held.append(part.tokens)
                    good += len(part.tokens)
                context.progress.advance(0)
                if sum(len(batch[0].values) for batch in held) >= GROUP_TOKENS:
                    yield pa.Table.from_batches(held)
                    held = []
        if bad >= _MOST_BAD and not good:
            raise DataError(f"All {bad:,} rows of a shard are bad, such as {self.commonest_cause}")
        if held or not good:
            yield pa.Table.from_batches(held, self._schema)

    def _pass_over(self, where: str, cause: str) -> None:
        if not self._skip:
            raise DataError(f"Cannot use {where}: {cause}\nTo leave such rows out, give --on-error skip.")
        self.skipped[kind_of(cause)] += 1
        self._examples.setdefault(kind_of(cause), f"{where}: {cause}")

    def _open(self, listing: Listing, context: OpenContext) -> Reader:
        inventory, present = take_inventory(self._dataset, listing, context), [self._op.column]
        for name in (context.columns or ())[1:]:
            with suppress(NotFound):  # a key that no line of this shard has
                inventory.open(replace(context, columns=(name,)))
                present.append(name)
        return open_files(self._dataset, inventory, replace(context, columns=tuple(present))).reader

    def _parts(self, reader: Reader, context: OpenContext) -> Iterator[_Part]:
        op, columns = self._op, {column.name: column for column in reader.columns}
        if isinstance(op, ops.Chat) and op.tools and op.tools not in columns:
            op = replace(op, tools=None)
        inputs = [op.column, *([op.tools] if isinstance(op, ops.Chat) and op.tools else [])]
        pipeline = Pipeline([op], tuple(columns[name] for name in inputs), lambda: iter(()))

        def tokenized(first: int, rows: Rows) -> _Part:
            bad, count = (
                {first + place: cause for place, cause in causes_of(rows).items()},
                len(rows[op.column]),
            )
            readable = np.delete(np.arange(count), list(causes_of(rows)))

            def attempt(places: np.ndarray) -> Rows:
                own = rows if len(places) == count else take_rows(rows, readable[places])
                return pipeline.apply(own, RowContext(np.zeros(len(places), np.uint64), context.progress), {})

            def report(place: int, cause: str) -> None:
                bad[first + int(readable[place])] = cause

            made, places = without_bad_rows(len(readable), attempt, report)
            if made is None:
                return _Part(None, bad)
            arrays = [made[name] for name in made_by(op)]
            for name, kind in list(zip(self._schema.names, self._schema.types, strict=True))[len(arrays) :]:
                if name in made:
                    arrays.append(to_arrow(columns[name], made[name]).cast(kind))
                else:
                    arrays.append(pa.nulls(len(places), kind))
            return _Part(pa.record_batch(arrays, self._schema), bad)

        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            running: deque[Future[_Part]] = deque()
            for section, (start, stop) in enumerate(pairwise(reader.layout.section_starts.tolist())):
                for first, rows in read_counted(reader, section, start, stop, _PART_BYTES):
                    running.append(pool.submit(tokenized, first, rows))
                    if len(running) == _PARTS_AT_ONCE:
                        yield running.popleft().result()
            yield from (future.result() for future in running)
