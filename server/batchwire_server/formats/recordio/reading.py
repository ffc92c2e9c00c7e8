"""Turns RecordIO records into the columns `data`, `label` and `id`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Rows, object_array
from batchwire._shared.data.accept import how_to_accept
from batchwire._shared.data.rules import Rules
from batchwire_server.base import limits
from batchwire_server.base.rows import BadRows, Destinations, RoundedLabel, RowContext
from batchwire_server.formats.indexed import IndexedReader, RecordPlaces, binary_array, read_binary, rooms
from batchwire_server.formats.reader import OpenContext, Shard, chosen_columns
from batchwire_server.formats.recordio.describing import NOTES, UNLISTED
from batchwire_server.formats.recordio.framing import (
    FRAME_BYTES,
    HEADER_BYTES,
    FetchedRecords,
    framed,
    has_next_record,
    read_heads,
    read_records,
)
from batchwire_server.formats.recordio.header import INSIGHTFACE, RAW, RecordHeader

_LABEL_WORD, _ID_WORD, _LABELS_WORD = 1, 2, HEADER_BYTES // 4
_LARGE_BYTES = 16 * limits.KIB  # from here on, a second read of a local record costs less than a copy
_PARTIAL = (
    "holds records that its .idx does not list, so they would be left out. If the .idx is stale or cut "
    "short, write it again, or remove it to read every record."
)


class RecordioReader(IndexedReader):
    """Splits each record into the columns of its variant of the format."""

    def __init__(self, shards: Sequence[Shard], format: str, context: OpenContext) -> None:
        headers = [RecordHeader.of(shard) for shard in shards]
        filled = [
            (shard, header) for shard, header in zip(shards, headers, strict=True) if len(header.offsets)
        ]
        record_bytes = sum(header.record_bytes for header in headers)
        super().__init__(shards, [header.offsets for header in headers], record_bytes, context)
        self.format = _common_format(filled) or format
        self._labels = filled[0][1].labels if filled else 0
        self._reaches = np.array([header.reach for header in headers], np.int64)
        # Where an .idx passes over records, the room up to the next says little of a record's size.
        gaps = [
            h.record_bytes < rooms(h.offsets, s.entry.file.size).sum()
            for h, s in zip(headers, shards, strict=True)
        ]
        self._largest = np.where(gaps, self._reaches, limits.RECORD_BYTES)
        self.warnings = _warnings(shards, headers)
        _check_indexes(shards, headers, context)
        # InsightFace's rows have its other records between them.
        self._refuses_gaps = "partial_index" not in context.accept and self.format != INSIGHTFACE

        self.columns = chosen_columns(self._all_columns(context.ragged), context, repr(shards[0].entry.path))

    def _all_columns(self, ragged: frozenset[str] | None) -> list[Column]:
        data = Column("data", Kind.ARROW, arrow_type=pa.large_binary())
        if self.format == RAW:
            return [data]
        if self.format == INSIGHTFACE:
            label = Column("label", Kind.DENSE, np.dtype(np.int64))
        elif ragged is None or "label" in ragged:
            label = RoundedLabel("label", Kind.RAGGED, np.dtype(np.float32), (-1,) if self._labels else ())
        else:
            label = RoundedLabel("label", Kind.DENSE, np.dtype(np.float32), _shape(self._labels))
        return [data, label, Column("id", Kind.DENSE, np.dtype(np.uint64))]

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        largest = self._largest[self.layout.section_of(starts)]
        return np.minimum(super().sizes(starts, stops), (stops - starts) * largest)

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        places = self.places(rows)
        spans = np.minimum(places.rooms & ~3, self._reaches[self.layout.section_of(rows)])
        spans[spans > limits.RECORD_BYTES] = FRAME_BYTES  # such a record is measured before it is read
        total = int(spans.sum())
        limits.enforce(total, limits.STEP_BYTES, "Bytes of records in a step", "Use smaller batches.")
        large = total >= len(rows) * _LARGE_BYTES > 0 and not any(file.remote for file in places.files)
        heads = self._read_heads(places) if large else None
        records = heads or read_records(self.storage, places, spans)
        if self._refuses_gaps and not heads:
            self._check_gaps(places, records)
        causes = {
            place: f"the record at byte {places.offsets[place]:,} {fault}, so no column can be read. "
            "The file is damaged, or its .idx is stale."
            for place, fault in records.faults.items()
        }
        columns, skipped = ({}, 0) if self.format == RAW else self._decode_headers(records, causes)
        if causes:
            raise BadRows(dict(sorted(causes.items())))
        if any(column.name == "data" for column in self.columns):
            lengths = records.lengths - skipped
            if heads:
                offsets = places.offsets + FRAME_BYTES + skipped
                columns["data"] = read_binary(self.storage, places.files, places.numbers, offsets, lengths)
            else:
                columns["data"] = _copy_payloads(records.buffer, records.starts + skipped, lengths)
        return {column.name: columns[column.name] for column in self.columns}

    def _check_gaps(self, places: RecordPlaces, records: FetchedRecords) -> None:
        """Refuse a record that the .idx leaves out and opening missed. No filler makes up for a lost row."""
        for place in np.flatnonzero(framed(records.lengths) != places.rooms).tolist():
            file = places.files[places.numbers[place]]
            if has_next_record(self.storage, file, int(places.offsets[place]), int(places.rooms[place])):
                raise DataError(f"{file.uri!r} {_PARTIAL} {how_to_accept('partial_index')}")

    def _read_heads(self, places: RecordPlaces) -> FetchedRecords | None:
        """Read only the records' headers, so that each payload can then be read straight into its column."""
        if self.format == RAW:
            return read_heads(self.storage, places, 0)
        heads = read_heads(self.storage, places, HEADER_BYTES + 4 * self._labels)
        return heads if heads and heads.buffer.view("<u4")[heads.starts // 4].max() <= self._labels else None

    def _decode_headers(self, records: FetchedRecords, causes: dict[int, str]) -> tuple[Rows, np.ndarray]:
        """The columns `label` and `id`, and where each payload starts. Bad rows go into `causes`."""
        buffer, starts, lengths, _ = records
        words, firsts = buffer.view("<u4"), starts // 4
        counts = words.take(firsts, mode="clip").astype(np.int64)
        skipped = HEADER_BYTES + 4 * counts
        for place in np.flatnonzero(skipped > lengths).tolist():
            causes.setdefault(
                place,
                f"its {lengths[place]:,} bytes are too few for the header with columns 'label' and 'id'. "
                f"If the records have no header, pass format={RAW!r}.",
            )
        label_words = firsts + np.where(counts, _LABELS_WORD, _LABEL_WORD)
        columns: Rows = {}
        for column in self.columns:
            if column.name == "label":
                columns["label"] = self._label(column, buffer.view("<f4"), label_words, counts, causes)
            elif column.name == "id":
                halves = words.take(firsts[:, None] + [_ID_WORD, _ID_WORD + 1], mode="clip")
                columns["id"] = halves.view("<u8").ravel().astype(np.uint64, copy=False)
        return columns, skipped

    def _label(
        self,
        column: Column,
        floats: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
        causes: dict[int, str],
    ) -> np.ndarray | None:
        if self.format == INSIGHTFACE:
            classes = floats.take(firsts, mode="clip")
            with np.errstate(invalid="ignore"):
                for place in np.flatnonzero((classes % 1 != 0) | (abs(classes) >= 2**63)).tolist():
                    causes.setdefault(place, "column 'label' holds a number that is not a class.")
            return None if causes else classes.astype(np.int64)
        if column.kind is Kind.RAGGED:
            pairs = () if causes else zip(firsts.tolist(), counts.tolist(), strict=True)
            return object_array(
                floats[first : first + (count or 1)].astype(np.float32).reshape(_shape(count))
                for first, count in pairs
            )
        for place in np.flatnonzero(counts != self._labels).tolist():
            causes.setdefault(
                place,
                f"column 'label' has shape {_shape(int(counts[place]))}, but {column.shape} in the first "
                "row. Read labels that vary with ops.Ragged, ops.Pad or ops.Crop.",
            )
        if causes:
            return None
        places = firsts[:, None] + np.arange(self._labels) if self._labels else firsts
        return floats[places].astype(np.float32, copy=False)


def _shape(labels: int) -> tuple[int, ...]:
    return (labels,) if labels else ()


def _copy_payloads(buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """These slices, copied side by side. Flattening a list view is Arrow's way to do that without the GIL."""
    values = pa.Array.from_buffers(pa.uint8(), len(buffer), [None, pa.py_buffer(buffer)])
    slices = [None, pa.py_buffer(starts), pa.py_buffer(lengths)]
    flat = pa.Array.from_buffers(
        pa.large_list_view(pa.uint8()), len(starts), slices, children=[values]
    ).flatten()
    if flat.offset or not len(flat):  # one slice comes back as a view, which would keep the whole buffer
        flat = pa.concat_arrays([flat])
    return binary_array(np.concatenate([[0], lengths.cumsum()]), flat.buffers()[1])


def _common_format(filled: Sequence[tuple[Shard, RecordHeader]]) -> str | None:
    for shard, header in filled:
        if header.format != filled[0][1].format:
            raise DataError(
                f"{shard.entry.path!r} is {header.format}, but {filled[0][0].entry.path!r} is "
                f"{filled[0][1].format}, so their column 'label' differs. Open them apart, or pass "
                f"format={INSIGHTFACE!r} if all their labels are classes."
            )
    return filled[0][1].format if filled else None


def _check_indexes(shards: Sequence[Shard], headers: Sequence[RecordHeader], context: OpenContext) -> None:
    for shard, header in zip(shards, headers, strict=True):
        if UNLISTED in header.notes:
            context.refuse("partial_index", f"{shard.entry.path!r} {_PARTIAL}")
        if "unsure" in header.notes and "partial_index" in context.accept and context.rules != Rules.V1:
            raise DataError(
                f"An .idx is to choose the records of {shard.entry.path!r}, but its store refused "
                "it. Give the server access to the .idx, or the right to list if there is none."
            )


def _warnings(shards: Sequence[Shard], headers: Sequence[RecordHeader]) -> list[str]:
    warnings = []
    for note, text in NOTES.items():
        paths = [
            shard.entry.path for shard, header in zip(shards, headers, strict=True) if note in header.notes
        ]
        if paths:
            others = f" (like {len(paths) - 1:,} more of the shards)" if len(paths) > 1 else ""
            warnings.append(f"{paths[0]!r}{others} {text}")
    return warnings
