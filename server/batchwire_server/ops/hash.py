"""Hash: an id for each string or integer. Trained embeddings rest on this hash, so it can never change.

docs/ops.md gives it in plain Python. A string's words are mixed apart and then added, so that numpy can do
all the words of all the rows at once.
"""

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire_server.base.hashing import scramble
from batchwire_server.ops.column_values import offsets_and_bytes
from batchwire_server.ops.ids import Items, Numbering, ids_stage, item_dtype
from batchwire_server.ops.stage import Binder, ColumnStage, OpInput

_WORD = 8
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(_WORD + 1)], np.uint64)


def hashes(items: Items) -> np.ndarray:
    """A uint64 hash of each item."""
    if isinstance(items, np.ndarray):
        return scramble(items.astype(np.uint64), 1)
    if not len(items):
        return np.empty(0, np.uint64)
    starts, lengths, words = _words_of(items)
    longest = int(lengths.max())
    if longest <= _WORD:
        return scramble(scramble(words[starts] & _FIRST_BYTES[lengths], 1), lengths)
    counts = np.maximum((lengths + _WORD - 1) // _WORD, 1)
    firsts = counts.cumsum() - counts
    numbers = np.arange(firsts[-1] + counts[-1]) - firsts.repeat(counts)
    own_bytes = np.minimum(lengths.repeat(counts) - numbers * _WORD, _WORD)
    mixed = scramble(words[starts.repeat(counts) + numbers * _WORD] & _FIRST_BYTES[own_bytes], numbers + 1)
    return scramble(np.add.reduceat(mixed, firsts), lengths)


def _words_of(items: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each string starts, its length, and the word that starts at each byte."""
    offsets, data = offsets_and_bytes(items)
    first, nbytes = int(offsets[0]), int(offsets[-1] - offsets[0])
    padded = np.zeros(nbytes + _WORD, np.uint8)
    padded[:nbytes] = np.frombuffer(data, np.uint8, nbytes, first)
    bounds = offsets.astype(np.int64) - first
    return bounds[:-1], np.diff(bounds), np.ndarray(nbytes + 1, "<u8", padded, strides=(1,))


def hash_column(op: ops.Hash, given: OpInput) -> ColumnStage:
    column, buckets = given.column(op.column), np.uint64(op.buckets)
    item_dtype(given, column)

    def ids(items: Items) -> np.ndarray:
        found = hashes(items)
        found -= found // buckets * buckets  # numpy has a quick path for this division, and none for %
        return found.view(np.int64)

    return ids_stage(given, column, Numbering(ids))


BINDER = Binder(hash_column)
