"""Megatron's token files. A .bin holds tokens end to end, and the .idx beside it says where documents lie.

Its relatives' indexes differ in small ways. fairseq's has no table of documents, and the merges of GPT-NeoX
and NeMo leave that table empty. Each sequence is then a document. The older "lazy" index, also called
"cached", has another layout for the same facts.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash

from batchwire import DataError, Denied, NotFound, Raw
from batchwire._shared.columns import Column, Kind, Rows
from batchwire_server.base import limits
from batchwire_server.base.layout import Layout
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import Destinations, RowContext, groups
from batchwire_server.formats import Detection, Format, SourceFiles, extension_of
from batchwire_server.formats.indexed import coalesced
from batchwire_server.formats.numpy.dtypes import sizes
from batchwire_server.formats.numpy.headerless import stored_array
from batchwire_server.formats.numpy.npy import DIGEST_BYTES
from batchwire_server.formats.numpy.reading import ArrayReader
from batchwire_server.formats.numpy.schema import ArraySet
from batchwire_server.formats.reader import OpenContext, Reader, Shard, chosen_columns
from batchwire_server.storage import Entry, File
from batchwire_server.storage.streams import read_with_progress

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, and documents plus one
_FAIRSEQ_HEADER_BYTES = _HEADER.size - 8
_LAZY_MAGIC = b"TNTIDX\0\0"
_LAZY_HEADER = struct.Struct("<8s6Q")  # magic, version, type, its width, sequences, axes, documents plus one
_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2", "<u4", "<u8"], 1))
_CODES = {np.dtype(name).str: code for code, name in _DTYPES.items()}
_CHECKED_AT_ONCE = 1 << 20  # sequences
_TOKENS = "tokens"


class MegatronFormat(Format):
    name, title = "megatron", "Megatron"
    detection, scans = Detection(companion_extensions=("idx",)), True

    def recognises(self, head: bytes) -> bool:
        return head.startswith((_MAGIC, _LAZY_MAGIC))

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        """A shard is its .bin, however it was named. Half a pair is an error, not a stray."""
        shards = {entry.path: entry for entry in found.entries if extension_of(entry.name) == "bin"}
        for entry in found.entries:
            if extension_of(entry.name) == "idx" and (path := entry.path[:-3] + "bin") not in shards:
                if (file := _sibling(entry, "bin", context)) is None:
                    raise DataError(f"Megatron's index {entry.path!r} has no tokens: {path!r} is missing.")
                shards[path] = entry._replace(file=file, path=path, name=entry.name[:-3] + "bin")
        return list(shards.values()) or candidates

    def companions(self, entry: Entry, context: OpenContext) -> tuple[File, ...]:
        index = _sibling(entry, "idx", context)
        return (index,) if index else ()

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        if not (companions := self.companions(entry, context)):
            raise DataError(
                f"{entry.path!r} has no .idx beside it, which Megatron's files need. To read it as one run "
                'of tokens, give its dtype: format=Raw("uint16").'
            )
        dtype, offsets = _read_index(entry, companions[0], context)
        found = xxhash.xxh3_64(offsets.data)
        found.update(context.storage.read_head(entry.file, DIGEST_BYTES))
        return Shard(entry, {"dtype": dtype.str, "rows": len(offsets) - 1}, found.hexdigest(), companions)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return MegatronReader(shards, context)


MEGATRON = MegatronFormat()


def _sibling(entry: Entry, extension: str, context: OpenContext) -> File | None:
    with suppress(Denied, NotFound):
        return context.storage.stat(f"{entry.path.rpartition('.')[0]}.{extension}", context.access)
    return None


def _read_index(entry: Entry, index: File, context: OpenContext) -> tuple[np.dtype, np.ndarray]:
    """The tokens' dtype, and the documents' offsets in tokens. The last offset is the number of tokens."""
    key = "megatron", entry.file, index
    if not (found := context.memos.get(key)):
        found = _Index(entry, index, context).read()
        context.memos.put(key, found, found[1].nbytes)
    return found


class _Index:
    """Reads one .idx, and checks it against the size of its .bin."""

    def __init__(self, entry: Entry, file: File, context: OpenContext) -> None:
        self._entry, self._file, self._context = entry, file, context

    def read(self) -> tuple[np.dtype, np.ndarray]:
        index, size = self._file, self._entry.file.size
        limits.enforce(
            index.size, limits.MEGATRON_INDEX_BYTES, f"Bytes in {index.uri!r}", "Write smaller shards."
        )
        head = self._context.storage.read_head(index, _LAZY_HEADER.size).ljust(_LAZY_HEADER.size, b"\0")
        if not head.startswith((_MAGIC, _LAZY_MAGIC)):
            raise DataError(
                f"{index.uri!r} does not start as Megatron's indexes do. It is damaged, or is of another "
                "kind, such as fairseq's huffman. Copy it again, or write it with --dataset-impl mmap."
            )
        dtype, offsets = self._mmap(head) if head.startswith(_MAGIC) else self._lazy(head)
        if (nbytes := int(offsets[-1]) * dtype.itemsize) != size:
            raise self._damaged(f"calls for {nbytes:,} bytes of tokens, but there are {size:,}")
        return dtype, offsets

    def _mmap(self, head: bytes) -> tuple[np.dtype, np.ndarray]:
        _, version, code, sequences, bound_count = _HEADER.unpack_from(head)
        dtype, size, lengths_at = self._dtype(version, code), self._file.size, _HEADER.size
        if size == _FAIRSEQ_HEADER_BYTES + 12 * sequences:  # which no index of Megatron's can be
            lengths_at, bound_count = _FAIRSEQ_HEADER_BYTES, 0
        starts_at, bounds_at = lengths_at + 4 * sequences, lengths_at + 12 * sequences
        if size - bounds_at - 8 * bound_count not in (0, sequences):  # multimodal files add a byte for each
            raise self._damaged(f"has {size:,} bytes, which does not fit its header")
        bounds = self._bounds(bounds_at, bound_count, sequences)
        if dtype.kind == "f" and (
            count := self._numbers("<i4", lengths_at, 0, sequences).sum(dtype=np.int64)
        ):
            dtype = np.dtype("<f4" if self._entry.file.size == 4 * count else "<f8")  # forks swap the codes
        offsets, total = np.zeros(len(bounds), np.int64), 0
        for first in range(0, sequences, _CHECKED_AT_ONCE):
            last = min(first + _CHECKED_AT_ONCE, sequences)
            lengths = self._numbers("<i4", lengths_at, first, last)
            ends = total + lengths.cumsum(dtype=np.int64)
            if (lengths < 0).any() or (
                self._numbers("<i8", starts_at, first, last) != (ends - lengths) * dtype.itemsize
            ).any():
                raise self._damaged("has sequences that do not lie end to end")
            ending_here = slice(*bounds.searchsorted([first, last], "right"))
            offsets[ending_here], total = ends[bounds[ending_here] - first - 1], int(ends[-1])
            self._context.progress.advance(0)
        return dtype, offsets

    def _lazy(self, head: bytes) -> tuple[np.dtype, np.ndarray]:
        _, version, code, width, sequences, axes, bound_count = _LAZY_HEADER.unpack(head)
        dtype, starts_at = self._dtype(version, code), _LAZY_HEADER.size + 8 * (sequences + 1)
        bounds_at = starts_at + 8 * (sequences + 1 + axes)
        if not bound_count and self._file.size == bounds_at - 8:  # its header has no count of documents
            raise DataError(
                f"{self._file.uri!r} is fairseq's lazy or cached index. Its tokens are stored with 1 added, "
                "which only some of fairseq's readers take off. Write it with --dataset-impl mmap."
            )
        if self._file.size != bounds_at + 8 * bound_count or width != dtype.itemsize:
            raise self._damaged(f"has {self._file.size:,} bytes or a dtype that does not fit its header")
        starts = self._numbers("<i8", starts_at, 0, sequences + 1)
        if starts[0] or (np.diff(starts) < 0).any():
            raise self._damaged("has sequences that do not lie end to end")
        return dtype, starts[self._bounds(bounds_at, bound_count, sequences)]

    def _dtype(self, version: int, code: int) -> np.dtype:
        if version != 1 or code not in _DTYPES:
            raise DataError(
                f"The Megatron index of {self._entry.path!r} has version {version} and dtype code {code}, "
                f"but only version 1 and codes 1 to {len(_DTYPES)} are known. To read the .bin as one run of "
                'tokens, give its dtype: format=Raw("uint16").'
            )
        return np.dtype(_DTYPES[code])

    def _bounds(self, offset: int, count: int, sequences: int) -> np.ndarray:
        """Each document's first sequence, and then the number of sequences."""
        bounds = self._numbers("<i8", offset, 0, count)
        if len(bounds) < 2 and not bounds.any():
            return np.arange(sequences + 1)
        if bounds[0] or bounds[-1] != sequences or (np.diff(bounds) < 0).any():
            raise self._damaged("has documents that do not cover its sequences")
        return bounds

    def _numbers(self, dtype: str, offset: int, start: int, stop: int) -> np.ndarray:
        width, context = np.dtype(dtype).itemsize, self._context
        at, length = offset + start * width, (stop - start) * width
        return read_with_progress(context.storage, self._file, at, length, context.progress).view(dtype)

    def _damaged(self, how: str) -> DataError:
        return DataError(
            f"The Megatron index of {self._entry.path!r} {how}. One of the two is truncated or damaged, or "
            "they do not belong together. Write or copy both again."
        )


class MegatronReader(Reader):
    """Each shard is one section. Its index is read when a document of it is first wanted."""

    format = "megatron"

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        self.shards, self._context = shards, replace(context, progress=Progress())
        self._dtypes = [np.dtype(_DTYPES[_CODES[shard.header["dtype"]]]) for shard in shards]
        rows = np.array(sizes([shard.header["rows"] for shard in shards]), np.int64)
        limits.enforce(
            int(rows.max()), limits.DATASET_ROWS, "Documents in a shard", "Is its manifest damaged?"
        )
        self._dtype = np.result_type(*self._dtypes)
        if len({dtype.kind == "f" for dtype in (*self._dtypes, self._dtype)}) > 1:
            raise DataError(
                f"Some shards beside {shards[0].entry.path!r} hold floats and some integers, or uint64 "
                "beside signed integers. Choose those of one dtype with a glob."
            )
        known = [Column(_TOKENS, Kind.ARROW, arrow_type=pa.large_list(pa.from_numpy_dtype(self._dtype)))]
        self.columns = chosen_columns(known, context, repr(shards[0].entry.path))
        files = [shard.entry.file for shard in shards]
        row_bytes = max(1, sum(file.size for file in files) // max(1, int(rows.sum())))
        self.layout = Layout(rows, row_bytes, remote=any(file.remote for file in files), random_access=True)
        self._offsets: dict[int, np.ndarray] = {}

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        sections, starts, lengths = self._places(rows)
        if (largest := int(lengths.max(initial=0)) * self._dtype.itemsize) > limits.ROW_BYTES:
            what = f"Bytes in {self.locate(int(rows[lengths.argmax()]))}"
            limits.enforce(largest, limits.ROW_BYTES, what, "Cut the documents into rows with a Pack.")
        edges = np.append(0, lengths.cumsum())
        limits.enforce_step_bytes(int(edges[-1]) * self._dtype.itemsize)
        tokens = np.empty(edges[-1], self._dtype)
        for dtype in {self._dtypes[section] for section in set(sections.tolist())}:
            own = np.flatnonzero(self._has_dtype[dtype][sections])
            stored = tokens if dtype == self._dtype else np.empty(len(tokens), dtype)
            used, numbers = np.unique(sections[own], return_inverse=True)
            size = dtype.itemsize
            ranges = coalesced(numbers, starts[own] * size, lengths[own] * size, edges[own] * size)
            files = [self.shards[section].entry.file for section in used.tolist()]
            self._context.storage.read_ranges(files, ranges, stored.view(np.uint8))
            if stored is not tokens:
                np.copyto(tokens, stored, where=np.repeat(self._has_dtype[dtype][sections], lengths))
        values = pa.Array.from_buffers(
            pa.from_numpy_dtype(self._dtype), len(tokens), [None, pa.py_buffer(tokens)]
        )
        kind = self.columns[0].arrow_type
        return {
            _TOKENS: pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(edges)], children=[values])
        }

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        (_, firsts, _), (_, lasts, lengths) = self._places(starts), self._places(stops - 1)
        return (lasts + lengths - firsts) * self._dtype.itemsize

    def lengths(self, section: int, column: str) -> np.ndarray:
        return np.diff(self._offsets_of(section))

    def flattened(self) -> Reader:
        sections = [
            ArraySet((shard,), {_TOKENS: stored_array(shard, Raw(dtype))})
            for shard, dtype in zip(self.shards, self._dtypes, strict=True)
        ]
        return ArrayReader(MEGATRON, sections, self._context)

    @cached_property
    def _has_dtype(self) -> dict[np.dtype, np.ndarray]:
        return {dtype: np.array([own == dtype for own in self._dtypes]) for dtype in set(self._dtypes)}

    def _places(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each document's section, its first token there, and its length."""
        sections = self.layout.section_of(rows)
        within = rows - self.layout.section_starts[sections]
        starts, stops = np.empty_like(rows), np.empty_like(rows)
        for section, places in groups(sections):
            offsets = self._offsets_of(section)
            starts[places], stops[places] = offsets[within[places]], offsets[within[places] + 1]
        return sections, starts, stops - starts

    def _offsets_of(self, section: int) -> np.ndarray:
        if section not in self._offsets:
            shard = self.shards[section]
            found = _read_index(shard.entry, shard.companions[0], self._context) if shard.companions else None
            expected = shard.header["dtype"], shard.header["rows"]
            if not found or (found[0].str, len(found[1]) - 1) != expected:
                raise DataError(
                    f"{shard.entry.path!r} is not what its manifest says. Run `batchwire index` again."
                )
            self._offsets[section] = found[1]
        return self._offsets[section]
