"""Lookup: each string's or integer's place in a vocabulary."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire import ops
from batchwire_server.ops.hash import hashes
from batchwire_server.ops.ids import Items, Numbering, ids_stage, item_dtype
from batchwire_server.ops.stage import Binder, ColumnStage, OpInput


class _IdTable:
    """Maps numbers to ids by binary search. A number that it lacks gets -1."""

    def __init__(self, numbers: np.ndarray, ids: np.ndarray) -> None:
        order = numbers.argsort()
        self._numbers, self._ids = numbers[order], ids[order]

    def ids(self, wanted: np.ndarray) -> np.ndarray:
        if not len(self._numbers):
            return np.full(len(wanted), -1, np.int64)
        places = np.minimum(self._numbers.searchsorted(wanted), len(self._numbers) - 1)
        return np.where(self._numbers[places] == wanted, self._ids[places], -1)


def _among_integers(vocabulary: Sequence[int]) -> Callable[[Items], np.ndarray]:
    """Signed and unsigned are kept apart, since numpy would compare them as floats."""
    tables = {}
    for dtype in np.dtype(np.int64), np.dtype(np.uint64):
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        ids = [place for place, value in enumerate(vocabulary) if least <= value <= most]
        tables[dtype.kind] = _IdTable(np.array([vocabulary[n] for n in ids], dtype), np.array(ids, np.int64))
    return lambda items: tables[items.dtype.kind].ids(items.astype(f"{items.dtype.kind}8", copy=False))


def _among_strings(vocabulary: Sequence[Any]) -> Callable[[Items], np.ndarray]:
    """Arrow's own search builds its table anew for each call, so a large vocabulary is searched by hash."""
    known = pa.array(vocabulary, pa.large_binary())
    known_hashes = hashes(known)
    table = _IdTable(known_hashes, np.arange(len(known)))
    distinct = len(np.unique(known_hashes)) == len(known)

    def ids(items: Items) -> np.ndarray:
        items = items.cast(pa.large_binary())
        if len(known) <= len(items) or not distinct:
            return pc.index_in(items, known).fill_null(-1).to_numpy().astype(np.int64)
        found = table.ids(hashes(items))
        same = pc.equal(known.take(np.maximum(found, 0)), items).fill_null(False)
        return np.where(same.to_numpy(zero_copy_only=False), found, -1)

    return ids


def lookup(op: ops.Lookup, given: OpInput) -> ColumnStage:
    column, of_integers = given.column(op.column), isinstance(op.vocabulary[0], int)
    if (item_dtype(given, column) is not None) != of_integers:
        raise given.refuse(column, f"the vocabulary holds {'integers' if of_integers else 'strings'}.")
    ids = _among_integers(op.vocabulary) if of_integers else _among_strings(op.vocabulary)
    return ids_stage(given, column, Numbering(ids, op.default))


BINDER = Binder(lookup)
