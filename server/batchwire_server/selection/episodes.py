"""The stretches of stored rows that no `Context` crosses, and the rows whose contexts are whole.

An *episode* is a run of rows with one value in the column `by`. Without such a column, all the rows are one.
"""

import numpy as np
import xxhash

from batchwire_server.base.kernel import last_at_or_before
from batchwire_server.base.layout import Layout
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.selection import scans
from batchwire_server.selection.comparing import Comparison
from batchwire_server.selection.fields import NamedField
from batchwire_server.selection.group_split import value_codes
from batchwire_server.selection.subsets import Subset


def episode_edges(probe: Reader, by: str, context: OpenContext, pairing: object) -> np.ndarray:
    """Each episode's first row, and then the number of rows."""
    field = NamedField(by, probe.columns)
    comparison = Comparison(field.column, user="A Context")

    def read(section: int) -> bytes:
        """The codes of the section's first and last values, and then the places where its value changes."""
        ends, changes, at = np.zeros(2, np.uint64), [], 0
        for part in scans.parts(probe, section, context):
            if len(codes := value_codes(comparison, field.values(part))):
                before = ends[1:] if at else codes[:1]
                changes.append(at + np.flatnonzero(codes != np.concatenate([before, codes[:-1]])))
                ends[:], at = (ends[0] if at else codes[0], codes[-1]), at + len(codes)
        return np.concatenate([ends, *(own.astype(np.uint64) for own in changes)]).astype("<u8").tobytes()

    layout, edges, last = probe.layout, [], None
    results = scans.scan(probe, context, "finding episodes", ("episodes", by, pairing), read)
    for section in np.flatnonzero(layout.section_rows).tolist():
        found, first = scans.numbers_in(results[section], "<u8"), layout.section_starts[section]
        changes = found[2:].astype(np.int64)
        if len(found) < 2 or (np.diff(changes, prepend=0, append=layout.section_rows[section]) <= 0).any():
            raise scans.damaged()
        edges += [np.array([first])] * (int(found[0]) != last) + [first + changes]
        last = int(found[1])
    return np.concatenate([*edges, np.array([layout.rows])])


class WholeContexts(Subset):
    """The rows that have `back` rows of their episode before them, and `ahead` after."""

    def __init__(self, whole: Layout, edges: np.ndarray, back: int, ahead: int) -> None:
        starts, stops = edges[:-1] + back, edges[1:] - ahead
        # The kept runs follow an empty one, so that every row has a run at or before it.
        self._starts, self._stops = (np.append(0, ends[starts < stops]) for ends in (starts, stops))
        self._before = np.append(0, np.cumsum(self._stops - self._starts))[:-1]
        self.whole = whole
        self.layout = Layout(np.diff(self._kept_before(whole.section_starts)), whole.row_bytes)

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        run = last_at_or_before(self._before, numbers)
        return numbers - self._before[run] + self._starts[run]

    def mask(self, section: int, start: int, stop: int) -> np.ndarray:
        rows = self.whole.section_starts[section] + np.arange(start, stop)
        return rows < self._stops[self._starts.searchsorted(rows, "right") - 1]

    def key(self, section: int) -> str:
        start, stop = self.whole.section_starts[section : section + 2]
        runs = slice(self._stops.searchsorted(start, "right"), self._starts.searchsorted(stop))
        ends = np.clip([self._starts[runs], self._stops[runs]], start, stop) - start
        return xxhash.xxh3_128_hexdigest(ends.astype("<i8").tobytes())

    def _kept_before(self, rows: np.ndarray) -> np.ndarray:
        run = self._starts.searchsorted(rows, "right") - 1
        return self._before[run] + np.minimum(rows, self._stops[run]) - self._starts[run]
