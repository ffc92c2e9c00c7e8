"""The columns that stored arrays make, and whether shards agree on them."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, unknown_column
from batchwire_server.base import limits
from batchwire_server.formats.numpy.dtypes import common_dtype, native_dtype
from batchwire_server.formats.numpy.stored_array import StoredArray
from batchwire_server.formats.reader import Shard

FIELDS = ""
"""The name of an array whose fields, if it has any, are the columns."""


@dataclass(frozen=True)
class ArraySet:
    """Arrays of equal length that lie side by side: one .npy, an .npz's members, or paired files."""

    shards: tuple[Shard, ...]
    arrays: Mapping[str, StoredArray]
    """Every array by its name, whichever columns were asked for."""

    @property
    def path(self) -> str:
        return self.shards[0].entry.path

    @property
    def rows(self) -> int:
        return next(iter(self.arrays.values())).rows

    @property
    def row_bytes(self) -> int:
        return sum(
            native_dtype(a.header.dtype).itemsize * math.prod(a.row_shape) for a in self.arrays.values()
        )

    @property
    def schema(self) -> dict[str, Column]:
        """The columns by name. Shards share this object, so it must not be changed."""
        return _schema(tuple((name, a.header.dtype, a.row_shape) for name, a in self.arrays.items()))

    def source(self, column: str) -> tuple[StoredArray, str | None]:
        """The array that holds a column, and its field there."""
        if (array := self.arrays.get(FIELDS)) is None:
            return self.arrays[column], None
        return array, column if array.header.dtype.names else None


@functools.lru_cache(64)
def _schema(arrays: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]) -> dict[str, Column]:
    columns = []
    for name, stored, shape in arrays:
        dtype = native_dtype(stored)
        if name == FIELDS and dtype.names:
            columns += [Column(n, Kind.DENSE, dtype[n].base, shape + dtype[n].shape) for n in dtype.names]
        else:
            columns.append(Column(name or "data", Kind.DENSE, dtype, shape))
    return {column.name: column for column in columns}


def check_rows(array: StoredArray) -> None:
    """Refuse an array that has no row axis, or whose rows are beyond the limits."""
    if not array.header.shape:
        raise DataError(
            f"{array.where} holds a single value (it is 0-d), so it has no rows. Save it with a first axis, "
            'or pass format="npy-files" or "npz-files" if each file is one sample.'
        )
    item = max(array.header.dtype.itemsize, native_dtype(array.header.dtype).itemsize)
    size = math.prod(size or 1 for size in (item, *array.row_shape))
    limits.enforce(size, limits.ROW_BYTES, f"{array.where} has bytes in a row", "Store smaller rows.")
    most = limits.DATASET_ROWS if array.stride else limits.EMPTY_ROWS
    limits.enforce(array.rows, most, f"{array.where} has rows", "Is it damaged?")


def shared_columns(sections: Sequence[ArraySet], wanted: Sequence[str] | None) -> tuple[Column, ...]:
    """The columns asked for, wide enough for every shard. A shard with no rows has no say."""
    first, *others = [section for section in sections if section.rows] or sections[:1]
    seen = schema = first.schema
    for name in wanted or ():
        if name not in schema:
            raise unknown_column(name, schema, repr(first.path))
    columns = {name: schema[name] for name in wanted or schema}
    for section in others:
        if (found := section.schema) is seen:
            continue
        seen = found
        for name in columns if wanted else {**columns, **found}:
            if name not in found or name not in columns:
                has, lacks = (section, first) if name in found else (first, section)
                raise DataError(
                    f"Shard {has.path!r} has column {name!r}, but {lacks.path!r} does not. "
                    "numpy has no nulls, so rewrite one of them, or name the columns they share in `columns`."
                )
            dtype = common_dtype(columns[name].dtype, found[name].dtype)
            if dtype is None or found[name].shape != columns[name].shape:
                raise _mismatch(name, section, first)
            columns[name] = dataclasses.replace(columns[name], dtype=dtype)
    size = sum(column.row_bytes for column in columns.values())
    limits.enforce(size, limits.ROW_BYTES, f"Bytes in a row of {first.path!r}", "Select fewer `columns`.")
    return tuple(columns.values())


def _mismatch(name: str, section: ArraySet, first: ArraySet) -> DataError:
    def path(of: ArraySet) -> str:
        return next(shard.entry.path for shard in of.shards if shard.entry.file == of.source(name)[0].file)

    found, expected = section.schema[name], first.schema[name]
    advice = f"Rewrite the shard, or leave {name!r} out of `columns`."
    if len(first.schema) == 1:
        advice = "Rewrite the shard, or leave it out."
    if found.shape != expected.shape:
        advice += ' If each file is one sample, pass format="npy-files" or "npz-files".'
    return DataError(
        f"Shard {path(section)!r} stores column {name!r} as {found.describe()}, but {path(first)!r} "
        f"stores it as {expected.describe()}. {advice}"
    )
