"""Turns records into rows, with a column for each feature and for each feature list."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Rows, unknown_column
from batchwire_server.base import limits
from batchwire_server.base.rows import BadRows
from batchwire_server.formats.indexed import ScannedReader
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.tfrecord.records import CHECKSUM_BYTES, HEAD, BadRecord, features_in, length_in

_TYPES = {"bytes_list": pa.large_binary(), "float_list": pa.float32(), "int64_list": pa.int64()}
_NUMBERS: dict[str, np.dtype] = {"float_list": np.dtype("f4"), "int64_list": np.dtype("i8")}
_LISTED_AT_ONCE = 1 << 16


class TfrecordReader(ScannedReader):
    """A feature is a scalar where every record has exactly one value of it, and else a list.

    A feature list is a list of steps, which are scalars or lists by the same rule.
    """

    format = "tfrecord"

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        super().__init__(shards, context)
        holders: dict[str, dict[str, str]] = {}  # by name and kind, a shard that has it
        self._singles = Counter[str]()
        for shard in shards:
            for name, kind, single, count in shard.header["features"]:
                holders.setdefault(name, {}).setdefault(kind, shard.entry.path)
                self._singles[name] += count if single else 0
        self._lists: dict[str, str] = {}
        """For each column that is a feature list, its stored name."""
        self._wide_steps: set[str] = set()
        """Those of them with a step that does not have exactly one value."""
        features = set(holders)
        for shard in shards:
            for stored, kind, single, _ in shard.header.get("feature_lists", ()):
                name = stored
                while name in features:
                    name = f"feature_lists/{name}"
                self._lists[name] = stored
                holders.setdefault(name, {}).setdefault(kind, shard.entry.path)
                if not single:
                    self._wide_steps.add(name)
        if self.layout.rows and not holders:
            raise DataError(
                f"The records of {shards[0].entry.path!r} have no features, so there are no columns."
            )
        self._kinds: dict[str, str] = {}
        for name in context.columns or sorted(holders):
            if name not in holders:
                raise unknown_column(name, sorted(holders), repr(shards[0].entry.path))
            self._kinds[name] = _kind(name, holders[name])
        self.columns = tuple(map(self._column, self._kinds))

    def _column(self, name: str) -> Column:
        kind = _TYPES[self._kinds[name]]
        if name in self._wide_steps:
            kind = pa.large_list(kind)
        if self._singles[name] < self.layout.rows:
            return Column(name, Kind.ARROW, arrow_type=pa.large_list(kind))
        if kind == pa.large_binary():
            return Column(name, Kind.ARROW, arrow_type=kind)
        return Column(name, Kind.DENSE, _NUMBERS[self._kinds[name]], arrow_type=kind)

    def decode(self, records: Sequence[memoryview]) -> Rows:
        cells: dict[str, list[Any]] = {name: [] for name in self._kinds}
        scalars, causes = {name for name in cells if self._singles[name] >= self.layout.rows}, {}
        for place, record in enumerate(records):
            try:
                if length_in(bytes(record[: HEAD.size])) != len(record) - HEAD.size - CHECKSUM_BYTES:
                    raise BadRecord("is damaged, or is not where it was when the file was scanned")
                features, lists = features_in(bytes(record[HEAD.size :]))
                for name, kind in self._kinds.items():
                    if name in self._lists:
                        cells[name].append(self._steps(lists, name))
                        continue
                    values: Any = _values(features[name], kind, name) if name in features else None
                    if name in scalars and (values is None or len(values) != 1):
                        raise BadRecord(f"does not have one value of {name!r}, as it had when it was scanned")
                    cells[name].append(values[0] if name in scalars else values)
            except BadRecord as error:
                causes[place] = f"its record {error}."
        if causes:
            raise BadRows(causes)
        return {
            c.name: np.array(cells[c.name], c.dtype) if c.fixed else pa.array(cells[c.name], c.arrow_type)
            for c in self.columns
        }

    def _steps(self, lists: Any, name: str) -> list[Any] | None:
        if self._lists[name] not in lists:
            return None
        steps = [_values(step, self._kinds[name], name) for step in lists[self._lists[name]].steps]
        if name in self._wide_steps:
            return steps
        if any(len(values) != 1 for values in steps):
            raise BadRecord(
                f"does not have one value in each step of {name!r}, as it had when it was scanned"
            )
        return [values[0] for values in steps]


def _values(feature: Any, kind: str, name: str) -> Any:
    """A feature's values as a list, or as an array if they are many: a list takes 40 bytes for each."""
    stored = getattr(feature, kind).value
    if len(stored) <= _LISTED_AT_ONCE or kind not in _NUMBERS:
        return stored[:]
    nbytes = len(stored) * _NUMBERS[kind].itemsize
    limits.enforce(nbytes, limits.ROW_BYTES, f"Bytes in a row of column {name!r}", "Write smaller records.")
    values = np.empty(len(stored), _NUMBERS[kind])
    for at in range(0, len(stored), _LISTED_AT_ONCE):
        values[at : at + _LISTED_AT_ONCE] = stored[at : at + _LISTED_AT_ONCE]
    return values


def _kind(name: str, holders: dict[str, str]) -> str:
    kinds = [kind for kind in holders if kind]  # a feature with no kind is an empty list of any
    if len(kinds) > 1:
        raise DataError(
            f"Feature {name!r} is a {kinds[0]} in {holders[kinds[0]]!r}, but a {kinds[1]} in "
            f"{holders[kinds[1]]!r}. Write it with one kind, or leave {name!r} out of `columns`."
        )
    return kinds[0] if kinds else "bytes_list"
