"""What `batchwire tokenize` makes of one shard: its rows' tokens, as row groups."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire import DataError, NotFound, ops
from batchwire._shared.columns import Column, Rows
from batchwire._shared.columns.to_arrow import arrow_field, to_arrow
from batchwire_server.base.limits import MIB
from batchwire_server.base.rows import RowContext, causes_of, kind_of, take_rows, without_bad_rows
from batchwire_server.base.source import read_counted
from batchwire_server.cli.token_shards import ShardRows
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.formats import OpenContext
from batchwire_server.ops import Pipeline
from batchwire_server.ops.chat.stage import WRITES, leaves_out_tools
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


def output_schema(op: ops.Tokenize | ops.Chat, columns: Sequence[Column], keep: Sequence[str]) -> pa.Schema:
    kept = [arrow_field(column) for name in keep for column in columns if column.name == name]
    return pa.schema([*((name, IDS) for name in made_by(op)), *kept])


class ShardTokenizer:
    """Tokenizes a dataset's shards, one at a time, and counts the bad rows that it has been told to skip."""

    def __init__(self, op: ops.Tokenize | ops.Chat, schema: pa.Schema, *, skip: bool, no_tools: bool) -> None:
        self._op, self._schema, self._skip, self._no_tools = op, schema, skip, no_tools
        self._checked: Inventory | None = None
        """The last inventory that was searched for tools. Shards that are opened together share one."""
        self.skipped: Counter[str] = Counter()
        """By the kind of cause."""
        self._examples: dict[str, str] = {}

    @property
    def commonest_cause(self) -> str:
        return self._examples[self.skipped.most_common(1)[0][0]]

    def groups(self, shard: ShardRows | None, context: OpenContext) -> Iterator[pa.Table]:
        """A shard's row groups. There is always one, though it may be empty."""
        held: list[pa.RecordBatch] = []
        good = bad = 0
        if shard:
            self._refuse_unnamed_tools(shard.inventory, context)
            for part in self._parts(shard, context):
                for row, cause in sorted(part.bad.items()):
                    self._pass_over(shard.reader.locate(row), cause)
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

    def _refuse_unnamed_tools(self, inventory: Inventory, context: OpenContext) -> None:
        """Chat's own check cannot do this, since only the columns that the command names are read."""
        op = self._op
        if not isinstance(op, ops.Chat) or op.tools or self._no_tools or inventory is self._checked:
            return
        self._checked = inventory
        with suppress(NotFound):  # There is no such column.
            if leaves_out_tools(op, inventory.open(replace(context, columns=("tools",))).columns):
                raise DataError(
                    "The rows have a column 'tools', which would be left out of each prompt. "
                    "Give --tools tools, or --no-tools to leave it out."
                )

    def _pass_over(self, where: str, cause: str) -> None:
        if not self._skip:
            raise DataError(f"Cannot use {where}: {cause}\nTo leave such rows out, give --on-error skip.")
        self.skipped[kind_of(cause)] += 1
        self._examples.setdefault(kind_of(cause), f"{where}: {cause}")

    def _parts(self, shard: ShardRows, context: OpenContext) -> Iterator[_Part]:
        reader, sections, _ = shard
        op, columns = self._op, {column.name: column for column in reader.columns}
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
            kept = {name: rows[name] for name in self._schema.names[len(arrays) :]}
            kept = kept if len(places) == count else take_rows(kept, readable[places])
            arrays += [to_arrow(columns[name], values) for name, values in kept.items()]
            return _Part(pa.record_batch(arrays, self._schema), bad)

        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            running: deque[Future[_Part]] = deque()
            for section in sections:
                start, stop = reader.layout.section_starts[section : section + 2].tolist()
                for first, rows in read_counted(reader, section, start, stop, _PART_BYTES):
                    running.append(pool.submit(tokenized, first, rows))
                    if len(running) == _PARTS_AT_ONCE:
                        yield running.popleft().result()
            yield from (future.result() for future in running)
