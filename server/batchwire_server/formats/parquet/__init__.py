"""Parquet shards, on the `row_groups` base. pyarrow decodes them, from bytes that `Storage` has read.

`footer` and `thrift` parse a file's footer, and `statistics` says what that proves. `fetching` reads a row
group's bytes, and `decoding` turns them into parts. They are imported late, since pyarrow.parquet is slow to.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from batchwire import Denied, NotFound
from batchwire_server.base.progress import Progress
from batchwire_server.formats import Format, OpenContext, Reader, Shard, ShardsByColumn
from batchwire_server.storage import Entry

_TABLE_LOGS = {
    "_delta_log/00000000000000000000.json": "Delta Lake",
    "_delta_log/_last_checkpoint": "Delta Lake",
    ".hoodie/hoodie.properties": "Hudi",
}


class ParquetFormat(Format):
    name = title = "parquet"
    extensions = ("parquet", "parq", "pq")
    smaller_blocks = "write smaller row groups"

    def recognises(self, head: bytes) -> bool:
        return head.startswith((b"PAR1", b"PARE"))

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        from batchwire_server.formats.parquet.footer import describe

        return describe(entry, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        from batchwire_server.formats.parquet.reading import ParquetReader

        return ParquetReader(shards, context)

    def warnings(self, shards: ShardsByColumn, context: OpenContext, *, detected: bool) -> Iterator[str]:
        """A managed table keeps its old files, and only its log tells which are live."""
        if not shards[""] or (entry := shards[""][0].entry).explicit:
            return
        folder = entry.path.removesuffix(entry.name)

        def exists(log: str) -> bool:
            with suppress(Denied, NotFound):
                return context.storage.stat(folder + log, context.access) is not None
            return False

        found = context.storage.each(exists, list(_TABLE_LOGS), Progress(), remote=entry.file.remote)
        if any(found):
            yield (
                f"{folder!r} is a {list(_TABLE_LOGS.values())[found.index(True)]} table, whose log is not "
                "read: rows that were deleted or overwritten are served too. Give a list of its current "
                "files, or export it as plain parquet."
            )


PARQUET = ParquetFormat()
