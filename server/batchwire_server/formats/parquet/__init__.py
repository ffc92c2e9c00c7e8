"""Parquet shards, on the `row_groups` base. pyarrow decodes them, from bytes that `Storage` has read.

`footer` and `thrift` parse a file's footer, and `statistics` says what that proves. `fetching` reads a row
group's bytes, and `decoding` turns them into parts, or `paged` only some of its rows. They are imported late,
since pyarrow.parquet is slow to. `tables` and `delta` choose the files of a folder that is a Delta table,
and `live_rows` leaves out the rows that its `deletion_vectors` name.
"""

from collections.abc import Sequence

from batchwire_server.formats import Detection, Format, OpenContext, Reader, Shard, SourceFiles
from batchwire_server.formats.parquet.tables import live_files
from batchwire_server.storage import Entry


class ParquetFormat(Format):
    name = title = "parquet"
    detection = Detection(("parquet", "parq", "pq"))
    partitioned = True
    smaller_blocks = "write smaller row groups"

    def recognises(self, head: bytes) -> bool:
        return head.startswith((b"PAR1", b"PARE"))

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        return live_files(candidates, found, context)

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        from batchwire_server.formats.parquet.footer import describe

        return describe(entry, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        from batchwire_server.formats.parquet.live_rows import LiveRows
        from batchwire_server.formats.parquet.reading import ParquetReader

        reader = ParquetReader(shards, context)
        return LiveRows(reader) if any("deleted" in shard.header for shard in shards) else reader


PARQUET = ParquetFormat()
