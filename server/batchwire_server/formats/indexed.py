"""The base for formats whose rows are records at offsets that a scan or an index has found.

A format keeps each file's offsets in its header with `pack_offsets`, and subclasses `IndexedReader` to turn
records' bytes into rows; `ScannedReader` does still more of the work.
In return it gets random access, and with that the finest shuffle.
"""

import base64
import operator
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Rows
from batchwire_server.base import allocator, limits
from batchwire_server.base.layout import Layout
from batchwire_server.base.rows import BadRows, Destinations, MarkedRows, RowContext, runs
from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import File, Storage
from batchwire_server.storage.streams import CODECS, ByteStream


class RecordPlaces(NamedTuple):
    """Where some records lie. Each is at an offset of the file that its item of `numbers` indexes.

    A record's *room* is the bytes from its start to the next known record, or to the file's end.
    """

    files: Sequence[File]
    numbers: np.ndarray
    offsets: np.ndarray
    rooms: np.ndarray


class IndexedReader(Reader):
    """Each shard is one section. A subclass sets `format` and `columns`, and builds `take` on `places`."""

    def __init__(
        self,
        shards: Sequence[Shard],
        offsets: Sequence[np.ndarray],
        record_bytes: int,
        context: OpenContext,
        ends: Sequence[int] | None = None,
    ) -> None:
        """`offsets` has each shard's, ascending. `record_bytes` is the total: saved states rest on it.

        `ends` says where each shard's last record ends, if that is not where its file does.
        """
        self.shards, self.storage = shards, context.storage
        self._files = [shard.entry.file for shard in shards]
        self._offsets = np.concatenate(offsets)
        ends = ends or [file.size for file in self._files]
        self._rooms = np.concatenate([rooms(own, end) for own, end in zip(offsets, ends, strict=True)])
        self.layout = Layout(
            np.array([len(own) for own in offsets], np.int64),
            max(record_bytes // max(len(self._offsets), 1), 1),
            remote=any(file.remote for file in self._files),
            random_access=True,
        )

    def places(self, rows: np.ndarray) -> RecordPlaces:
        files, numbers = self._files, self.layout.section_of(rows)
        if len(files) > 1:
            used, numbers = np.unique(numbers, return_inverse=True)
            files = [files[section] for section in used.tolist()]
        return RecordPlaces(files, numbers, self._offsets[rows], self._rooms[rows])

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._offsets[stops - 1] + self._rooms[stops - 1] - self._offsets[starts]


class ScannedReader(IndexedReader):
    """For shards that `scanned_header` describes, which may be compressed. A subclass need only `decode`.

    A compressed shard can only be read from its start, and one of them makes the whole dataset sequential.
    """

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        offsets = [unpack_offsets(shard.header["offsets"], shard.header["rows"]) for shard in shards]
        ends = [operator.index(shard.header["end"]) for shard in shards]
        super().__init__(shards, offsets, sum(ends), context, ends)
        if not (self._rooms > 0).all():
            raise ValueError("its offsets do not fit its files")
        if (largest := int(self._rooms.max(initial=0))) > limits.ROW_BYTES:
            what = f"Bytes in {self.locate(int(self._rooms.argmax()))}, and up to the next"
            limits.enforce(largest, limits.ROW_BYTES, what, "Store smaller rows, with nothing between them.")
        if not {shard.header["compression"] for shard in shards} <= {None, *CODECS}:
            raise ValueError("its compression is not known")
        if any(shard.header["compression"] for shard in shards):
            self.layout = replace(self.layout, sequential=True, random_access=False)

    @abstractmethod
    def decode(self, records: Sequence[memoryview]) -> Rows:
        """The columns of these records. Raises `BadRows`."""

    def stored(self, rows: np.ndarray) -> RecordPlaces:
        """The ranges of bytes that make these rows' records, end to end."""
        return self.places(rows)

    def decompressed(self, section: int, rows: np.ndarray, part_bytes: int) -> Iterator[tuple[slice, Any]]:
        """Runs of these consecutive rows of a compressed shard, each with the bytes of its records."""
        shard, sizes = self.shards[section], self._rooms[rows]
        stream = ByteStream(self.storage, shard.entry, shard.header["compression"])
        stream.skip(int(self._offsets[rows[0]]))
        for run in runs(sizes, part_bytes):
            yield run, stream.read(int(sizes[run].sum()))

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        limits.enforce_step_bytes(int((sizes := self._rooms[rows]).sum()))
        return self.decode(_cut(self._fetched(rows), sizes))

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        rows = np.arange(start, stop) + self.layout.section_starts[section]
        if self.shards[section].header["compression"] and len(rows):
            stored = self.decompressed(section, rows, part_bytes)
        else:
            stored = ((run, self._fetched(rows[run])) for run in runs(self._rooms[rows], part_bytes))
        for run, data in stored:
            if len(data) < (sizes := self._rooms[rows[run]]).sum():
                return  # the caller counts the rows
            yield self._decode_marking(_cut(memoryview(data), sizes))
            del data  # before the next run is read

    def _fetched(self, rows: np.ndarray) -> memoryview:
        places = self.stored(rows)
        return fetch(self.storage, places, places.rooms)[0].data

    def _decode_marking(self, records: Sequence[memoryview]) -> Rows:
        """`decode`, but a bad row does not raise: it is marked, and filled with zeros or nulls."""
        try:
            return self.decode(records)
        except BadRows as error:
            causes = error.causes
        bad = np.isin(np.arange(len(records)), list(causes))
        rows = self.decode([record for place, record in enumerate(records) if place not in causes])
        for name, values in rows.items():
            if isinstance(values, np.ndarray):
                rows[name] = np.zeros((len(records), *values.shape[1:]), values.dtype)
                rows[name][~bad] = values
            else:
                rows[name] = values.take(pa.array((~bad).cumsum() - 1, mask=bad))
        return MarkedRows(rows, causes)


def scanned_header(offsets: Sequence[int], end: int, compression: str | None) -> dict[str, Any]:
    """The header that `ScannedReader` takes. Offsets count decompressed bytes, and `end` closes the last."""
    packed = pack_offsets(np.array(offsets, np.int64))
    return {"rows": len(offsets), "offsets": packed, "end": end, "compression": compression}


def _cut(data: memoryview, sizes: np.ndarray) -> list[memoryview]:
    return [data[start:stop] for start, stop in pairwise([0, *sizes.cumsum().tolist()])]


def fetch(storage: Storage, places: RecordPlaces, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first `spans` bytes at each place, in one buffer, and where each starts in it."""
    starts = spans.cumsum() - spans
    buffer = np.empty(spans.sum(), np.uint8)
    storage.read_ranges(places.files, coalesced(places.numbers, places.offsets, spans, starts), buffer)
    return buffer, starts


def coalesced(files: np.ndarray, offsets: np.ndarray, lengths: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The table for `Storage.read_ranges`, in which ranges that follow one another are read as one."""
    apart, steps = np.ones(len(lengths), bool), lengths[:-1]
    apart[1:] = (files[1:] != files[:-1]) | (offsets[1:] != offsets[:-1] + steps)
    apart[1:] |= targets[1:] != targets[:-1] + steps
    (firsts,) = apart.nonzero()
    return np.stack([files[firsts], offsets[firsts], np.add.reduceat(lengths, firsts), targets[firsts]], 1)


def read_binary(
    storage: Storage, files: Sequence[File], numbers: np.ndarray, offsets: np.ndarray, lengths: np.ndarray
) -> pa.Array:
    """Read each range of bytes straight into one cell of a binary column. `numbers` index `files`."""
    edges = np.concatenate([[0], lengths.cumsum()])
    buffer = allocator.to_fill(int(edges[-1]))
    ranges = np.stack([numbers, offsets, lengths, edges[:-1]], 1)
    storage.read_ranges(files, ranges, buffer)
    return binary_array(edges, pa.py_buffer(buffer))


def binary_array(edges: np.ndarray, data: pa.Buffer) -> pa.Array:
    """The cells that lie between each of the int64 `edges` and the next, without a copy."""
    return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), data])


def rooms(offsets: np.ndarray, size: int) -> np.ndarray:
    """The bytes from each offset to the next, or to the end of the file."""
    return np.diff(offsets, append=size)


def pack_offsets(offsets: np.ndarray) -> str:
    """Offsets as compact text: their differences, split by byte and deflated, take about two bytes a row."""
    planes = np.diff(offsets, prepend=0).astype("<u8").view(np.uint8).reshape(-1, 8).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()


def unpack_offsets(text: str, rows: int) -> np.ndarray:
    """Undo `pack_offsets`. Raises `ValueError` unless the text holds `rows` offsets, in order."""
    inflater = zlib.decompressobj()
    try:
        planes = inflater.decompress(base64.b64decode(text), rows * 8 + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    steps = np.frombuffer(planes, np.uint8).reshape(8, rows).T.copy().view("<i8").ravel()
    if not inflater.eof or (steps < 0).any():
        raise ValueError("its offsets are not in order")
    return steps.cumsum()
