"""MXNet RecordIO, on the `indexed` base: the formats `recordio`, `insightface` and `recordio-raw`.

`framing` says how records lie in a file, and `index` reads the .idx beside it. `describing` uses both, and
`insightface`, to choose the rows, and stores what it learns as a `header`. `reading` makes the columns.
"""

from collections.abc import Sequence

from batchwire_server.formats import Detection, Format, OpenContext, Reader, Shard
from batchwire_server.formats.recordio import header
from batchwire_server.formats.recordio.describing import describe
from batchwire_server.formats.recordio.framing import MAGIC_BYTES
from batchwire_server.formats.recordio.index import find_index
from batchwire_server.formats.recordio.reading import RecordioReader
from batchwire_server.storage import Entry, File


class RecordioFormat(Format):
    title, scans = "RecordIO", True

    def __init__(self, name: str, variant_of: str | None = None) -> None:
        self.name = name
        self.detection = Detection(("rec", "recordio"), companion_extensions=("idx",), variant_of=variant_of)

    def recognises(self, head: bytes) -> bool:
        return head.startswith(MAGIC_BYTES)

    def companions(self, entry: Entry, context: OpenContext) -> tuple[File, ...]:
        file, _ = find_index(entry, context)
        return (file,) if file else ()

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        return describe(entry, self.name, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return RecordioReader(shards, self.name, context)


RECORDIO = RecordioFormat(header.RECORDIO)
INSIGHTFACE = RecordioFormat(header.INSIGHTFACE, variant_of=header.RECORDIO)
RAW = RecordioFormat(header.RAW, variant_of=header.RECORDIO)
