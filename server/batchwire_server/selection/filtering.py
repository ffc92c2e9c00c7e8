"""A reader of only the rows that a filter keeps."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchwire import DataError
from batchwire._shared.columns import Rows
from batchwire._shared.dataset import Filter
from batchwire_server.base.limits import KIB
from batchwire_server.base.rows import BadRows, Destinations
from batchwire_server.formats.reader import ColumnCost, OpenContext, Reader, runs
from batchwire_server.selection import scans
from batchwire_server.selection.conditions import Predicate, filter_warnings

_SKIPPED_BYTES = 32 * KIB  # between one match and the next, past which reading single rows is quicker
_RUN_BYTES = 64
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_PLACES = np.argsort(1 - _BITS, axis=1, kind="stable")  # [byte, n] is where the byte's nth set bit is


class Matches:
    def __init__(self, masks: Iterable[np.ndarray]) -> None:
        packed, left = [], np.zeros(0, bool)
        for mask in masks:
            mask = np.concatenate([left, mask])
            whole = len(mask) // 8 * 8
            packed.append(np.packbits(mask[:whole]))
            left = mask[whole:]
        bits = np.concatenate([*packed, np.packbits(left)])
        self._runs = np.pad(bits, (0, -len(bits) % _RUN_BYTES)).reshape(-1, _RUN_BYTES)
        self._before = np.append(0, np.bitwise_count(self._runs).sum(1, np.int64).cumsum())
        self.count = int(self._before[-1])
        self.nbytes = self._runs.nbytes + self._before.nbytes

    def mask(self, start: int, stop: int) -> np.ndarray:
        bits = np.unpackbits(self._runs.reshape(-1)[start // 8 : -(-stop // 8)])
        return bits[start % 8 :][: stop - start].view(bool)

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """The rows of the section at which these matches, counted from zero, lie."""
        run = self._before.searchsorted(numbers, "right") - 1
        within, runs, each = numbers - self._before[run], self._runs[run], np.arange(len(numbers))
        counts = np.bitwise_count(runs)
        through = counts.cumsum(1, np.int16)
        byte = (through > within[:, None]).argmax(1)
        nth = within - through[each, byte] + counts[each, byte]
        return (run * _RUN_BYTES + byte) * 8 + _PLACES[runs[each, byte], nth]


def filtered(inner: Reader, probe: Reader, filter: Filter, context: OpenContext, pairing: object) -> Reader:
    """`probe` reads the filter's columns of the same rows."""
    predicate = Predicate(filter, probe.columns)

    def match(section: int) -> Matches | bool:
        for known in probe.statistics(section):
            if (verdict := predicate.verdict(known)) is not None:
                return verdict
        found = Matches(map(predicate.mask, scans.parts(probe, section, context)))
        return found if 0 < found.count < probe.layout.section_rows[section] else found.count > 0

    keys = scans.section_keys(probe, (filter, pairing))
    try:
        kept = scans.scan(probe.layout, context, "filtering rows", keys, match)
    except BadRows as error:  # no filler can stand in for a row that may or may not be in the dataset
        raise DataError(f"The filter cannot be applied to {probe.shards[0].entry.path!r}: {error}") from error
    reader = FilteredReader(inner, kept, keys)
    reader.warnings = [
        *inner.warnings,
        *filter_warnings(filter, rows=inner.layout.rows, kept=reader.layout.rows),
    ]
    return reader


class FilteredReader(Reader):
    """It has the inner reader's sections, each with fewer rows."""

    def __init__(
        self, inner: Reader, kept: list[Matches | bool | None], keys: Callable[[int], Hashable]
    ) -> None:
        self._inner, self._keys = inner, keys
        self._matches = {section: found for section, found in enumerate(kept) if isinstance(found, Matches)}
        self.format, self.columns, self.shards = inner.format, inner.columns, inner.shards
        self.random_access, self.file_per_row, self.flat = inner.random_access, inner.file_per_row, inner.flat
        self.warnings, self.first_sections = inner.warnings, inner.first_sections
        counts = np.where([found is True for found in kept], inner.layout.section_rows, 0).astype(np.int64)
        for section, matches in self._matches.items():
            counts[section] = matches.count
        self.layout = replace(inner.layout, section_rows=counts)

    def read(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        if start == stop:
            return
        matches = self._matches.get(section)
        if matches is None:
            yield from self._inner.read(section, start, stop, part_bytes)
            return
        if self.layout.sequential:
            first, last = 0, int(self._inner.layout.section_rows[section]) - 1
        else:
            first, last = matches.rows(np.array([start, stop - 1])).tolist()
        skipped = (last + 1 - first - (stop - start)) * self.layout.row_bytes
        if self.random_access and not self.layout.sequential and skipped > (stop - start) * _SKIPPED_BYTES:
            yield from self._read_singly(section, start, stop, part_bytes)
            return
        try:
            for part in self._inner.read(section, first, last + 1, part_bytes):
                mask = matches.mask(first, first + len(part[self.columns[0].name]))
                first += len(mask)
                if mask.any():
                    yield {name: _where(values, mask) for name, values in part.items()}
                    start += int(mask.sum())
        except BadRows:
            if not self.random_access:
                raise
            # The bad row may be one that the filter drops.
            yield from self._read_singly(section, start, stop, part_bytes)

    def _read_singly(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        rows = self.layout.section_starts[section] + np.arange(start, stop)
        sizes = self.sizes(rows, rows + 1)
        dense_bytes = sum(column.row_bytes for column in self.columns if column.fixed)
        sizes = np.full(len(rows), self.layout.row_bytes) if sizes is None else sizes + dense_bytes
        for run in runs(np.maximum(sizes, KIB), part_bytes):
            yield self.take(rows[run], {})

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
        """Exact for single rows. A longer range gets its share of the stretch that it lies in."""
        if not self.random_access or all(column.fixed for column in self.columns):
            return None
        firsts, ends = self._inner_rows(starts), self._inner_rows(stops - 1) + 1
        sizes = self._inner.sizes(firsts, ends)
        return None if sizes is None else sizes // (ends - firsts) * (stops - starts)

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        return self._inner.column_costs(section)

    def narrowed(self, names: Sequence[str]) -> Reader:
        narrow = copy.copy(self)
        narrow._inner = self._inner.narrowed(names)
        narrow.columns = narrow._inner.columns
        return narrow

    def take(self, rows: np.ndarray, out: Destinations) -> Rows:
        return self._inner.take(self._inner_rows(rows), out)

    def region_saves(self, column: str, shape: Sequence[int]) -> bool:
        return self._inner.region_saves(column, shape)

    def take_region(
        self, column: str, rows: np.ndarray, starts: np.ndarray, shape: Sequence[int]
    ) -> np.ndarray:
        return self._inner.take_region(column, self._inner_rows(rows), starts, shape)

    def element_count(self, section: int, column: str) -> int | None:
        return None if section in self._matches else self._inner.element_count(section, column)

    def section_key(self, section: int) -> Hashable:
        return self._inner.section_key(section), self._keys(section)

    def locate(self, row: int) -> str:
        return self._inner.locate(int(self._inner_rows(np.array([row]))[0]))

    def _inner_rows(self, rows: np.ndarray) -> np.ndarray:
        sections = self.layout.section_of(rows)
        within = rows - self.layout.section_starts[sections]
        order = sections.argsort()
        for places in np.split(order, np.flatnonzero(np.diff(sections[order])) + 1):
            if len(places) and (matches := self._matches.get(int(sections[places[0]]))):
                within[places] = matches.rows(within[places])
        return self._inner.layout.section_starts[sections] + within


def _where(values: np.ndarray | pa.Array, mask: np.ndarray) -> np.ndarray | pa.Array:
    return values.compress(mask, 0) if isinstance(values, np.ndarray) else values.filter(pa.array(mask))
