"""A parquet dataset, with one section for each row group."""

import copy
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Rows, Values
from batchwire._shared.columns.from_arrow import to_tensor
from batchwire_server.base import limits
from batchwire_server.base.layout import Layout
from batchwire_server.formats.parquet import footer, statistics
from batchwire_server.formats.parquet.decoding import Arrays, RowGroupDecoder, column_cost
from batchwire_server.formats.parquet.footer import Footer, blaming
from batchwire_server.formats.parquet.statistics import Bounds
from batchwire_server.formats.reader import ColumnCost, OpenContext, Reader, Shard
from batchwire_server.formats.row_groups import arrays, types
from batchwire_server.formats.row_groups.schema import UnifiedSchema


class ParquetReader(Reader):
    format = "parquet"

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        self.shards, self._storage = shards, context.storage
        self._schema = UnifiedSchema(shards, context.columns)
        self.columns = self._schema.columns
        group_rows = [rows for shard in shards for rows in shard.header["rows"]]
        total = sum(group_rows)
        limits.enforce(
            total, limits.DATASET_ROWS, f"Rows of {shards[0].entry.path!r} and the rest", "Split them."
        )
        self.layout = Layout(
            np.array(group_rows, np.int64),
            row_bytes=min(
                max(sum(shard.header["bytes"] for shard in shards) // max(total, 1), 1), limits.ROW_BYTES
            ),
            sequential=True,
            remote=any(shard.entry.file.remote for shard in shards),
        )
        self.first_sections = np.cumsum([0, *(len(shard.header["rows"]) for shard in shards)])
        """Each shard's first section, and then the number of sections."""
        self._checked: set[int] = set()

    def read(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if (start, stop) != (0, self.layout.section_rows[section]):
            raise ValueError("A row group can only be read whole.")
        if not stop:
            return
        shard, group = self._place(section)
        entry, constants = self.shards[shard].entry, self._schema.constants[shard]
        names = [column.name for column in self.columns if column.name not in constants]
        # With only partition keys to serve, the footer is read all the same: it vouches for the row count.
        uneven = {column.name for column in self.columns if column.kind is not Kind.DENSE}
        decoded = RowGroupDecoder(self._storage, entry, self._footer(shard), group, names, uneven)
        for part in decoded.parts(part_bytes) if names else _blanks(stop, part_bytes):
            rows = len(next(iter(part.values())))
            part |= {name: pa.repeat(value, rows) for name, value in constants.items()}
            yield {column.name: _served(part[column.name], column, entry.path) for column in self.columns}

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        shard, group = self._place(section)
        found, constants = self._footer(shard), self._schema.constants[shard]
        return {
            c.name: ColumnCost(0, 0) if c.name in constants else column_cost(found, group, c.name)
            for c in self.columns
        }

    def narrowed(self, names: Sequence[str]) -> Reader:
        narrow, wanted = copy.copy(self), set(names)
        narrow.columns = tuple(column for column in self.columns if column.name in wanted)
        narrow._checked = set(self._checked)  # it would check only its own columns
        return narrow

    def locate(self, row: int) -> str:
        shard, _ = self._place(int(self.layout.section_of(np.asarray(row))))
        first = self.layout.section_starts[self.first_sections[shard]]
        return f"row {row - first} of {self.shards[shard].entry.path!r}"

    def identity(self, section: int) -> Hashable:
        """Equal only for sections that give these columns the same values."""
        shard, group = self._place(section)
        constants = tuple((name, value.as_py()) for name, value in self._schema.constants[shard].items())
        return self.shards[shard].entry.file, group, int(self.layout.section_rows[section]), constants

    def partition_bounds(self, section: int) -> dict[str, Bounds]:
        """What is known of the columns without reading anything."""
        constants = self._schema.constants[self._place(section)[0]]
        return {
            c.name: statistics.of_constant(constants[c.name], c) for c in self.columns if c.name in constants
        }

    def bounds(self, section: int) -> dict[str, Bounds]:
        """What is known of the columns once the footer is read."""
        shard, group = self._place(section)
        found, known = self._footer(shard), self.partition_bounds(section)
        with blaming(self.shards[shard].entry.path):
            return known | {
                c.name: statistics.of_chunk(found, group, c) for c in self.columns if c.name not in known
            }

    def elements(self, section: int, name: str) -> int | None:
        """How many elements a list column has in a section, if the footer tells and none is null."""
        shard, group = self._place(section)
        return statistics.elements(self._footer(shard), group, name)

    def _place(self, section: int) -> tuple[int, int]:
        shard = int(self.first_sections.searchsorted(section, "right")) - 1
        return shard, int(section - self.first_sections[shard])

    def _footer(self, shard: int) -> Footer:
        """A header may come from a manifest, so it is held against the real footer before any use."""
        entry, header = self.shards[shard].entry, self.shards[shard].header
        found = footer.load(entry, self._storage)
        if shard not in self._checked:
            names = [column.name for column in self.columns]
            real = found.digest, found.rows, _types(found.schema, names)
            if real != (self.shards[shard].digest, header["rows"], _types(self._schema.stored[shard], names)):
                raise DataError(
                    f"{entry.path!r} does not have the rows and columns that its manifest records. "
                    "Run `batchwire index` again."
                )
            self._checked.add(shard)
        return found


def _types(schema: pa.Schema, names: Sequence[str]) -> list[list[pa.DataType]]:
    return [
        [types.served(schema.field(i).type) for i in schema.get_all_field_indices(name)] for name in names
    ]


def _blanks(rows: int, part_bytes: int) -> Iterator[Arrays]:
    """Parts that have a length and no more."""
    step = max(part_bytes // 64, 1)
    return ({"": pa.nulls(min(step, rows - start))} for start in range(0, rows, step))


def _served(array: pa.Array, column: Column, path: str) -> Values:
    with blaming(path, column.name):
        array = arrays.conform(array, column.arrow_type)
        if column.kind is Kind.DENSE:
            values, nulls = to_tensor(array)
            if nulls is not None:
                raise ValueError("it holds a null, though its statistics show none")
            return values
        arrays.check_text(array)
        return array
