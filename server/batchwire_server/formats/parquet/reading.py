"""A parquet dataset, with one section for each row group."""

import copy
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Kind
from batchwire_server.formats import tokenized
from batchwire_server.formats.capabilities import Bounds, ColumnCost, NumberedParts
from batchwire_server.formats.parquet import footer, statistics
from batchwire_server.formats.parquet.decoding import RowGroupDecoder, column_cost
from batchwire_server.formats.parquet.footer import Footer
from batchwire_server.formats.parquet.paged import PagedGroup
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.formats.row_groups import types
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.header import wrap_errors
from batchwire_server.formats.row_groups.reading import RowGroupReader


class ParquetReader(RowGroupReader):
    format, names_classes = "parquet", True

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        super().__init__(shards, context)
        self._checked: set[int] = set()
        if problem := tokenized.clash(tokenized.tokenizers_of(self).items()):
            context.refuse("mixed_tokenizers", problem)

    def decode(self, shard: int, group: int, names: Sequence[str], part_bytes: int) -> Iterator[Arrays]:
        uneven = {column.name for column in self.columns if column.kind is not Kind.DENSE}
        storage, entry = self.context.storage, self.shards[shard].entry
        return RowGroupDecoder(storage, entry, self._footer(shard), group, names, uneven).parts(part_bytes)

    def read_pages(
        self, section: int, starts: np.ndarray, stops: np.ndarray, part_bytes: int
    ) -> NumberedParts | None:
        shard, group = self.shard_of(section), self._paged(section)

        def parts() -> NumberedParts:
            with wrap_errors("parquet", self.shards[shard].entry.path):
                for first, part in group.parts(starts, stops, part_bytes):
                    yield first, self.served(shard, part)

        return parts() if group.tables else None

    def page_rows(self, section: int) -> int:
        return self._paged(section).page_rows

    def stored_bytes(self, section: int) -> dict[str, int]:
        shard, group = self.group_of(section)
        found, sizes = self._footer(shard), dict.fromkeys((column.name for column in self.columns), 0)
        for name in self.stored_names(shard):
            chunks = (found.groups[group].chunks[leaf.number] for leaf in found.leaves[name])
            sizes[name] = sum(chunk.stop - chunk.start for chunk in chunks)
        return sizes

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        shard, group = self.group_of(section)
        found, constants = self._footer(shard), self.schema.constants[shard]
        return {
            c.name: ColumnCost(0, 0) if c.name in constants else column_cost(found, group, c.name)
            for c in self.columns
        }

    def narrowed(self, names: Sequence[str]) -> Reader:
        narrow, wanted = copy.copy(self), set(names)
        narrow.columns = tuple(column for column in self.columns if column.name in wanted)
        narrow._checked = set(self._checked)  # it would check only its own columns
        return narrow

    def statistics(self, section: int) -> Iterator[Mapping[str, Bounds]]:
        (known,) = super().statistics(section)
        yield known
        shard, group = self.group_of(section)
        found = self._footer(shard)
        unlike_stored = {*known, *(path[0] for path in self.renumbering(shard))}
        stored = [c for c in self.columns if c.name not in unlike_stored and not types.children(c.arrow_type)]
        with wrap_errors("parquet", self.shards[shard].entry.path):
            bounds = {column.name: statistics.of_chunk(found, group, column) for column in stored}
        yield {**known, **bounds}

    def lengths(self, section: int, column: str) -> int | None:
        shard, group = self.group_of(section)
        if column in self.schema.constants[shard]:
            return None
        return statistics.elements(self._footer(shard), group, column)

    def _paged(self, section: int) -> PagedGroup:
        shard, group = self.group_of(section)
        file = self.shards[shard].entry.file
        return PagedGroup(file, self._footer(shard), group, self.stored_names(shard), self.context)

    def _footer(self, shard: int) -> Footer:
        """A header may come from a manifest, so it is held against the real footer before any use."""
        entry, header = self.shards[shard].entry, self.shards[shard].header
        found = footer.load(entry, self.context)
        if renaming := self.schema.renamings.get(shard):
            found = found.renamed(renaming)
        if shard not in self._checked:
            names = [column.name for column in self.columns]
            real = found.content_hash, found.rows, _types(found.schema, names)
            if real != (
                self.shards[shard].content_hash,
                header["rows"],
                _types(self.schema.stored[shard], names),
            ):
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
