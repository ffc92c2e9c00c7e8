"""TFRecord files of tf.train.Example or SequenceExample, on the `indexed` base.

`records` checks and parses one record. Describing scans them all, since only that tells which features are
scalars. `reading` turns them into columns.
"""

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

import xxhash

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.formats import Detection, Format, OpenContext, Reader, Shard
from batchwire_server.formats.indexed import scanned_header
from batchwire_server.formats.tfrecord.reading import TfrecordReader
from batchwire_server.formats.tfrecord.records import CHECKSUM_BYTES, HEAD, BadRecord, features_in, length_in
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import ByteStream, compression_of, inflated_head


class TfrecordFormat(Format):
    name, title, scans = "tfrecord", "TFRecord", True
    detection = Detection(("tfrecord", "tfrecords", "tfrec"), compressible=True)
    smaller_blocks = "write the files uncompressed"

    def recognises(self, head: bytes) -> bool:
        return length_in(head) is not None or length_in(inflated_head(head)) is not None

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        head = context.storage.read_head(entry.file, limits.KIB)
        compression = None
        if length_in(head) is None:  # first, since a length can spell gzip's magic
            compression = "gzip" if inflated_head(head) else compression_of(head)  # "gzip" reads zlib too
        stream = ByteStream(context.storage, entry, compression, context.progress)
        offsets, checksums = array("q"), xxhash.xxh3_64()
        seen: Counter[tuple[str, str, bool]] = Counter()  # by name, kind, and whether it has one value
        seen_in_lists: Counter[tuple[str, str, bool]] = Counter()  # the same of feature lists' steps
        while head := stream.read(HEAD.size):
            offsets.append(stream.position - len(head))
            try:
                features, lists = features_in(rest := _rest_of_record(stream, head, entry))
            except BadRecord as error:
                raise DataError(f"Record {len(offsets) - 1:,} of {entry.path!r} {error}.") from None
            for name, feature in features.items():
                seen[_form(name, feature)] += 1
            for name, own in lists.items():
                # A list with no steps fits every form.
                seen_in_lists.update({_form(name, step) for step in own.steps} or {(name, "", True)})
            checksums.update(rest[-CHECKSUM_BYTES:])
            if len(offsets) % 64 == 0:
                context.progress.advance(0)
            forms = len(seen) + len(seen_in_lists)
            if forms > (most := 8 * limits.COLUMNS):  # a name may be seen in several forms
                limits.enforce(forms, most, f"Features in {entry.path!r}", "Use fewer names.")
        header = scanned_header(offsets, stream.position, compression)
        header["features"] = [[*key, count] for key, count in sorted(seen.items())]
        if seen_in_lists:
            header["feature_lists"] = [[*key, count] for key, count in sorted(seen_in_lists.items())]
        return Shard(entry, header, checksums.hexdigest())

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return TfrecordReader(shards, context)


TFRECORD = TfrecordFormat()


def _form(name: str, feature: Any) -> tuple[str, str, bool]:
    kind = feature.WhichOneof("kind") or ""
    return name, kind, bool(kind) and len(getattr(feature, kind).value) == 1


def _rest_of_record(stream: ByteStream, head: bytes, entry: Entry) -> bytes:
    if len(head) == HEAD.size:
        if (length := length_in(head)) is None:
            raise BadRecord("has a wrong checksum on its length, so the file is damaged or is no TFRecord")
        most = limits.ROW_BYTES - HEAD.size - CHECKSUM_BYTES
        limits.enforce(length, most, f"Bytes in a record of {entry.path!r}", "Write smaller records.")
        if len(rest := stream.read(length + CHECKSUM_BYTES)) == length + CHECKSUM_BYTES:
            return rest
    raise BadRecord("is cut short, so the file is truncated. Write or copy it again")
