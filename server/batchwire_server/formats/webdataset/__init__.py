"""WebDataset, on the `indexed` base: a row is the members of a tar that share a key.

`tar` finds the members, and `scanning` reads their headers once. A sample is usually a run of neighbours, and
`regrouping` sees to tars in which it is not. `reading` turns samples into columns.
"""

from collections.abc import Sequence

from batchwire_server.formats import Detection, Format, OpenContext, Reader, Shard
from batchwire_server.formats.webdataset import tar
from batchwire_server.formats.webdataset.reading import WebDatasetReader
from batchwire_server.formats.webdataset.scanning import describe
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import inflated_head


class WebDatasetFormat(Format):
    name, title, scans = "webdataset", "tar", True
    detection = Detection(("tar", "tgz"), compressible=True)
    smaller_blocks = "decompress the tars"

    def recognises(self, head: bytes) -> bool:
        return any(
            block[257:262] == b"ustar" and tar.is_header(block) for block in (head, inflated_head(head))
        )

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        return describe(entry, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return WebDatasetReader(shards, context)


WEBDATASET = WebDatasetFormat()
