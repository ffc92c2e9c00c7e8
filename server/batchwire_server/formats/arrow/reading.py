"""A dataset of IPC files or streams, with one section for each group of batches."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from batchwire_server.base.allocator import to_fill
from batchwire_server.formats.capabilities import ColumnCost
from batchwire_server.formats.numpy.dtypes import sizes
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups import arrays
from batchwire_server.formats.row_groups.arrays import Arrays
from batchwire_server.formats.row_groups.header import wrap_errors
from batchwire_server.formats.row_groups.reading import RowGroupReader
from batchwire_server.storage.streams import StoredFile


class ArrowReader(RowGroupReader):
    format, names_classes = "arrow", True

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        super().__init__(shards, context)
        for header in (shard.header for shard in shards):  # a manifest may have said anything
            counts = len(header["rows"]), len(sizes(header["sizes"])), len(sizes(header["groups"])) - 1
            whole = all(len(item) == 4 and sizes(item[:2]) for item in header["dictionaries"])
            if len(set(counts)) > 1 or type(header["file"]) is not bool or not whole:
                raise ValueError("its groups do not fit its rows")

    def decode(self, shard: int, group: int, names: Sequence[str], part_bytes: int) -> Iterator[Arrays]:
        stored = self.schema.stored[shard]
        fields = sorted(stored.get_field_index(name) for name in names)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with wrap_errors("Arrow", self.shards[shard].entry.path):
            batches = self._file_batches if self.shards[shard].header["file"] else self._stream_batches
            found = [batch for batch in batches(self.shards[shard], group, options) if batch.num_rows]
            if found and not found[0].schema.equals(pa.schema([stored.field(number) for number in fields])):
                raise ValueError("it does not have the columns that its manifest records")
            for batch in found:
                batch.validate(full=True)  # pyarrow takes offsets on trust, and would crash on wrong ones
            if len(found) > 1 and not any(
                pa.types.is_dictionary(a.type) for c in found[0] for a in arrays.leaves(c)
            ):
                found = [pa.concat_batches(found)]
            for batch in found:
                # Copies, so that keeping one column does not keep the whole group.
                yield from arrays.cut(
                    {name: batch[name] for name in names}, part_bytes, self.shards[shard].entry.path
                )

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        """A batch is read whole, whichever columns are wanted."""
        shard, group = self.group_of(section)
        nbytes = self.shards[shard].header["sizes"][group]
        return {self.columns[0].name: ColumnCost(nbytes, nbytes)}

    def _file_batches(
        self, shard: Shard, group: int, options: pa.ipc.IpcReadOptions
    ) -> Iterator[pa.RecordBatch]:
        reader = pa.ipc.open_file(
            pa.PythonFile(StoredFile(self.context.storage, shard.entry.file), "r"), options=options
        )
        return map(reader.get_batch, range(*shard.header["groups"][group : group + 2]))

    def _stream_batches(
        self, shard: Shard, group: int, options: pa.ipc.IpcReadOptions
    ) -> Iterator[pa.RecordBatch]:
        """Read a group as a new stream, made of the schema, the dictionaries in force, and its batches."""
        edges = shard.header["groups"]
        dictionaries: dict[int, list[tuple[int, int]]] = {}
        for start, stop, number, is_delta in shard.header["dictionaries"]:
            if start < edges[group]:
                dictionaries[number] = [*(dictionaries.get(number, []) if is_delta else []), (start, stop)]
        pieces = [
            (0, edges[0]),
            *sorted(p for own in dictionaries.values() for p in own),
            edges[group : group + 2],
        ]
        starts, stops = np.array(pieces, np.int64).T
        if ((lengths := stops - starts) < 0).any() or lengths.sum() > shard.entry.file.size:
            raise ValueError("its manifest is damaged")
        data = to_fill(int(lengths.sum()))
        ranges = np.stack([0 * starts, starts, lengths, lengths.cumsum() - lengths], 1)
        self.context.storage.read_ranges([shard.entry.file], ranges, data)
        return iter(pa.ipc.open_stream(pa.py_buffer(data), options=options))
