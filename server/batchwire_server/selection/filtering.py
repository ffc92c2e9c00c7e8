"""Finds the rows that a filter keeps, by statistics where it can and else by a scan."""

from batchwire import DataError
from batchwire._shared.data.filters import Filter
from batchwire._shared.data.rules import Rules
from batchwire_server.base.rows import BadRows
from batchwire_server.formats.capabilities import HasStatistics
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.selection import scans
from batchwire_server.selection.conditions import Predicate
from batchwire_server.selection.matches import ALL_KEPT, NONE_KEPT, Matches, packed_masks
from batchwire_server.selection.subsets import Subset, SubsetReader


def matching(probe: Reader, filter: Filter, context: OpenContext, pairing: object) -> Subset:
    """The rows that the filter keeps. `probe` reads the filter's columns."""
    by_text = context.rules is Rules.V1 and probe.format != "jsonl"
    stored = probe
    # What is known of a whole section holds for some of its rows too.
    while isinstance(stored, SubsetReader):
        stored = stored.inner
    dates = stored.date_partitions if isinstance(stored, HasStatistics) else frozenset()
    predicate = Predicate(filter, probe.columns, dates, json_by_text=by_text)
    purpose = (filter, pairing, "parsed") if predicate.parses_json else (filter, pairing)

    def match(section: int) -> bytes:
        for known in stored.statistics(section) if isinstance(stored, HasStatistics) else ():
            if (verdict := predicate.verdict(known)) is not None:
                return ALL_KEPT if verdict else NONE_KEPT
        return packed_masks(map(predicate.mask, scans.parts(probe, section, context)))

    try:
        return Matches(probe.layout, scans.scan(probe, context, "filtering rows", purpose, match))
    except BadRows as error:  # no filler can stand in for a row that may or may not be in the dataset
        raise DataError(f"The filter cannot be applied to {probe.shards[0].entry.path!r}: {error}") from error
