"""One chunk's body, laid out in its segment. Every byte that the chunk describes is written, or it fails."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind, Rows, Values
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire._shared.columns.json_text import JSON
from batchwire._shared.columns.to_arrow import as_json, to_arrow
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.kernel import copy_ranges
from batchwire_server.base.rows import Destinations, Unpadded, join_rows
from batchwire_server.engine.streaming.segments import Segment, Segments

ALIGNMENT = 64

Places = slice | np.ndarray
PlacedRows = tuple[Places, Sequence[Column], Rows]
"""Some of a chunk's rows: where they go, and their values as these columns describe them."""

_STREAM_END_BYTES = 8  # of the mark that closes an Arrow stream


def body_bytes(groups: ColumnGroups, rows: int) -> int:
    """Enough for the fixed columns, the row numbers and the sources."""
    return rows * (groups.stride + 12) + ALIGNMENT * (len(groups.fixed) + 2)


def _placed(groups: ColumnGroups, rows: int, end: int) -> tuple[dict[str, int], int]:
    """The offset of each fixed column in a body, from `end` on, and where the last of them ends."""
    offsets = {}
    for column, (start, stop) in zip(groups.fixed, pairwise([*groups.offsets, groups.stride]), strict=True):
        offsets[column.name] = offset = end + -end % ALIGNMENT
        end = offset + rows * (stop - start)
    return offsets, end


class Body:
    """The bytes of one chunk, in a segment that it borrows from the stream. Its `ChunkBuild` owns it.

    Pool threads write columns of fixed size straight into their own `destinations`, or else `place` them.
    The last to end calls `finish`.
    """

    def __init__(
        self, groups: ColumnGroups, rows: int, segments: Segments, segment: Segment, start: int = 0
    ) -> None:
        self._groups, self._rows, self._segments, self._end = groups, rows, segments, start
        self.stride, self.segment = groups.stride, segment
        self._offsets, self._end = _placed(groups, rows, start)
        self._reserve(0)
        array, offsets = segment.array, self._offsets
        self._whole = {
            c.name: np.ndarray((rows, *c.shape), c.dtype, array, offsets[c.name]) for c in groups.fixed
        }

    def destinations(self, places: Places) -> Destinations:
        if not isinstance(places, slice):
            return {}
        return (
            self._whole if places == slice(0, self._rows) else {n: a[places] for n, a in self._whole.items()}
        )

    def place(self, places: Places, rows: Rows, written: Destinations) -> Rows:
        """Write the fixed columns of some rows, except those that are their `destinations`. Returns the
        others."""
        for column in self._groups.fixed:
            if (values := rows[column.name]) is not written.get(column.name):
                self._fill(column, self._whole[column.name], places, values)
        return {name: values for name, values in rows.items() if name not in self._whole}

    def finish(
        self, shares: Sequence[PlacedRows], index: np.ndarray, source: np.ndarray | None, chunk: pb.Chunk
    ) -> None:
        """Write the columns that `place` left, and describe it all in `chunk`."""
        order = None
        if len(shares) > 1:
            every = np.arange(self._rows)
            order = np.concatenate([every[places] for places, _, _ in shares])
            if len(order) != self._rows or np.bincount(order).max() != 1:
                raise IndexError("The shares of a chunk do not cover each row once.")
        for column in self._groups.dense:
            if column.fixed:
                chunk.tensors.add(offset=self._offsets[column.name], shape=column.shape)
            elif any(isinstance(rows[column.name], Unpadded) for _, _, rows in shares):
                self._append_by_step(
                    column, shares, np.array(chunk.batch_rows, np.int64), chunk.tensors.add()
                )
            else:
                shape = self._append_padded(column, shares)
                chunk.tensors.add(offset=self._offsets[column.name], shape=shape)
        if self._groups.others:
            pieces = [
                {c.name: _conformed(c, own, rows) for c in self._groups.others} for _, own, rows in shares
            ]
            joined = pieces[0] if order is None else join_rows(pieces, order)
            chunk.arrow.offset, chunk.arrow.bytes = self._append_arrow(self._groups.arrow(joined, self._rows))
        self._append(index, chunk.index)
        if source is not None:
            self._append(source, chunk.source)
        chunk.body_bytes = self._end

    def _append(self, values: np.ndarray, extent: pb.Extent) -> None:
        extent.offset, extent.bytes = self._reserve(values.nbytes), values.nbytes
        self._array(extent.offset, values.dtype, ())[:] = values

    def _append_arrow(self, batch: pa.RecordBatch) -> tuple[int, int]:
        """Write a record batch's IPC message after all else. Returns its offset and its size.

        pyarrow can write into our buffer only as a stream, which starts with the schema and ends with a
        mark. The offset and size leave both out.
        """
        lead, size = batch.schema.serialize().size, pa.ipc.get_record_batch_size(batch)
        gap = -lead % ALIGNMENT
        start = self._reserve(gap + lead + size + _STREAM_END_BYTES) + gap
        sink = pa.FixedSizeBufferWriter(pa.py_buffer(self.segment.array[start : self._end]))
        with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions()) as writer:
            writer.write_batch(batch)
        if start + sink.tell() != self._end:
            raise ValueError("An Arrow message is not of the size that pyarrow gave for it.")
        return start + lead, size

    def _fill(self, column: Column, target: np.ndarray, places: Places, values: np.ndarray) -> None:
        count = len(range(self._rows)[places]) if isinstance(places, slice) else len(places)
        self._groups.checked(column, values, count)
        # numpy skips the copy where the values are already these very bytes.
        box = list(map(slice, values.shape[1:]))
        if column.pads_left and not column.fixed:
            axis = column.shape.index(-1)
            box[axis] = slice(target.shape[1 + axis] - values.shape[1 + axis], None)
        target[(places, *box)] = values

    def _append_padded(self, column: Column, shares: Sequence[PlacedRows]) -> tuple[int, ...]:
        shape = tuple(np.max([rows[column.name].shape[1:] for _, _, rows in shares], axis=0).tolist())
        self._offsets[column.name] = self._reserve(self._rows * column.dtype.itemsize * int(np.prod(shape)))
        target = self._array(self._offsets[column.name], column.dtype, shape)
        if len(shares) > 1:
            target[...] = column.padding
        for places, _, rows in shares:
            self._fill(column, target, places, rows[column.name])
        return shape

    def _append_by_step(
        self, column: Column, shares: Sequence[PlacedRows], step_rows: np.ndarray, tensor: pb.Tensor
    ) -> None:
        """One array for each step, end to end. A filler has been padded already, to its own length."""
        pieces, lengths, widths = [], np.empty(self._rows, np.int64), np.empty(self._rows, np.int64)
        for places, _, rows in shares:
            if isinstance(own := rows[column.name], np.ndarray):
                own = Unpadded(own.reshape(-1, *column.shape[1:]), np.full(len(own), own.shape[1]))
            lengths[places], widths[places] = own.lengths, own.lengths + -own.lengths % own.multiple
            pieces.append((places, own))
        step_widths = np.maximum.reduceat(widths, step_rows.cumsum() - step_rows)
        widths, item_bytes = (
            step_widths.repeat(step_rows),
            column.dtype.itemsize * math.prod(column.shape[1:]),
        )
        what, advice = (
            f"Bytes in a row of {column.name!r} after Pad",
            "Give Pad a length, or a smaller multiple.",
        )
        limits.enforce(int(step_widths.max()) * item_bytes, limits.ROW_BYTES, what, advice)
        starts, total = widths.cumsum() - (lengths if column.pads_left else widths), int(widths.sum())
        tensor.offset = self._reserve(total * item_bytes)
        tensor.shape.extend(column.shape[1:])
        tensor.step_widths.extend(step_widths.tolist())
        target = self.segment.array[tensor.offset : self._end]
        target.view(column.dtype)[:] = column.padding
        for places, own in pieces:
            if own.items is None:
                items, firsts = np.ones(own.lengths.max(), column.dtype), np.zeros_like(own.lengths)
            else:
                items, firsts = own.items, own.lengths.cumsum() - own.lengths
            if (items.dtype, items.shape[1:]) != (column.dtype, column.shape[1:]):
                raise TypeError(f"The items of {column} came as {items.dtype}{list(items.shape)}.")
            copy_ranges(items, target, np.stack([firsts, starts[places], own.lengths], axis=1) * item_bytes)

    def _reserve(self, nbytes: int) -> int:
        offset = self._end + -self._end % ALIGNMENT
        self._end = offset + nbytes
        limits.enforce_step_bytes(self._end)
        if self._end > len(self.segment.array):
            self._segments.fit(self.segment, self._end)
        return offset

    def _array(self, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        return np.ndarray((self._rows, *shape), dtype, self.segment.array, offset)


def _conformed(column: Column, own: Sequence[Column], rows: Rows) -> Values:
    """A dataset's values, in the form that its mix has for the column."""
    values = rows[column.name]
    if isinstance(values, np.ndarray) and column.kind is Kind.ARROW:
        values = to_arrow(next(theirs for theirs in own if theirs.name == column.name), values)
    return as_json(values) if column.arrow_type == JSON else values
