"""A dataset of row groups, with one section for each."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind, Rows, Values
from batchwire._shared.columns.from_arrow import to_tensor
from batchwire_server.base import limits
from batchwire_server.base.layout import Layout
from batchwire_server.formats import FORMATS
from batchwire_server.formats.capabilities import Bounds
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.formats.row_groups import arrays
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.class_labels import ClassLabels, Tables, renumbered
from batchwire_server.formats.row_groups.header import wrap_errors
from batchwire_server.formats.row_groups.schema import UnifiedSchema
from batchwire_server.storage import Storage


class RowGroupReader(Reader):
    """A subclass sets `format`, and says how to `decode` one group."""

    names_classes = False
    """Whether its shards' headers have a `class_header`."""
    schema_class = UnifiedSchema

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        self.shards, self.context = shards, context
        self.schema = self.schema_class(shards, context)
        self.columns, self.warnings = self.schema.columns, self.schema.warnings
        self.date_partitions = self.schema.date_partitions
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
        self._labels: ClassLabels | None = None
        if self.names_classes:
            served = [column.name for column in self.columns]
            self._labels = ClassLabels(FORMATS[self.format], shards, self.schema.stored, served, context)
            self.classes = self._labels.classes

    @abstractmethod
    def decode(self, shard: int, group: int, names: Sequence[str], part_bytes: int) -> Iterator[Arrays]:
        """These columns of one group, in parts of about `part_bytes`. With no names, it need give nothing."""

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if (start, stop) != (0, self.layout.section_rows[section]):
            raise ValueError("A row group can only be read whole.")
        if not stop:
            return
        shard, group = self.group_of(section)
        names = self.stored_names(shard)
        # It is called even with only partition keys to serve, so that the file can vouch for the row count.
        decoded = self.decode(shard, group, names, part_bytes)
        yield from (self.served(shard, part) for part in (decoded if names else _blanks(stop, part_bytes)))

    def stored_names(self, shard: int) -> list[str]:
        """Those of its columns that this shard's file has."""
        return [column.name for column in self.columns if column.name not in self.schema.constants[shard]]

    def served(self, shard: int, part: Arrays) -> Rows:
        """Decoded arrays as the dataset's columns, with those that are the same all through the shard."""
        rows = len(next(iter(part.values())))
        part |= {name: pa.repeat(value, rows) for name, value in self.schema.constants[shard].items()}
        return {c.name: self._served(part[c.name], c, shard) for c in self.columns}

    def statistics(self, section: int) -> Iterator[Mapping[str, Bounds]]:
        constants = self.schema.constants[self.shard_of(section)]
        yield {c.name: bounds_of(constants[c.name], c) for c in self.columns if c.name in constants}

    def section_key(self, section: int, storage: Storage | None) -> str:
        key = super().section_key(section, storage)
        return key + self._labels.key(self.shard_of(section)) if self._labels and self.classes.change else key

    def renumbering(self, shard: int) -> Tables:
        return self._labels.tables(shard) if self._labels else {}

    def group_of(self, section: int) -> tuple[int, int]:
        """A section's shard, and its number among that shard's groups."""
        shard = self.shard_of(section)
        return shard, int(section - self.first_sections[shard])

    def _served(self, array: pa.Array, column: Column, shard: int) -> Values:
        renaming = self.schema.renamings.get(shard)
        with wrap_errors(self.format, self.shards[shard].entry.path, column.name):
            array = arrays.conform(array, column.arrow_type, renaming and renaming.nested.get(column.name))
            for (name, *fields), table in self.renumbering(shard).items():
                if name == column.name:
                    array = renumbered(array, fields, table)
            if column.kind is Kind.DENSE:
                values, nulls = to_tensor(array)
                if nulls is not None:
                    raise ValueError("it holds a null, though its statistics show none")
                return values
            arrays.check_text(array)
            return array


def _blanks(rows: int, part_bytes: int) -> Iterator[Arrays]:
    """Parts that have a length and no more."""
    step = max(part_bytes // 64, 1)
    return ({"": pa.nulls(min(step, rows - start))} for start in range(0, rows, step))


def bounds_of(value: pa.Scalar, column: Column) -> Bounds:
    if not value.is_valid:
        return Bounds(values=False)
    return Bounds(arrays.conform(pa.repeat(value, 2), column.arrow_type), nulls=False)
