"""A format: each line of a `.lines` file is a row, with the one column `line`."""

import numpy as np
import pyarrow as pa
import xxhash

from batchwire._shared.columns import Column, Kind
from batchwire_server.formats import FORMATS, Detection, Format, Shard
from batchwire_server.formats.indexed import IndexedReader, fetch, pack_offsets, unpack_offsets


class Lines(Format):
    name, title, detection = "lines", "lines", Detection(("lines",))

    def describe(self, entry, context):
        data = context.storage.read(entry.file, 0, entry.file.size)
        starts = np.append(0, np.flatnonzero(data == ord("\n")) + 1)
        starts = starts[starts < len(data)]
        header = {"rows": len(starts), "offsets": pack_offsets(starts)}
        return Shard(entry, header, content_hash=xxhash.xxh3_64_hexdigest(data))

    def open(self, shards, context):
        offsets = [unpack_offsets(shard.header["offsets"], shard.header["rows"]) for shard in shards]
        return LinesReader(shards, offsets, sum(shard.entry.file.size for shard in shards), context)


class LinesReader(IndexedReader):
    format = "lines"
    columns = (Column("line", Kind.ARROW, arrow_type=pa.binary()),)

    def take(self, rows, out, context=None):
        places = self.places(rows)
        data, starts = fetch(self.storage, places, places.rooms)
        lines = [line.tobytes().removesuffix(b"\n") for line in np.split(data, starts[1:])]
        return {"line": pa.array(lines, pa.binary())}


FORMATS.register("lines", Lines())
