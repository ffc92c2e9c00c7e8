"""Opens the shards that `batchwire tokenize` reads, so that their values are those that a loader gives.

A column's type depends on every shard: 1.50 is a number in one CSV file, but text once another has a word in
that column. Learning the types may mean scanning every file, on every machine, so it is done only if needed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchwire import Dataset
from batchwire_server.discovery.describing import take_inventory
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.discovery.listing import Listing
from batchwire_server.engine.datasets.files import open_files
from batchwire_server.formats import OpenContext, Reader
from batchwire_server.selection.matches import ALL_KEPT, NONE_KEPT, Matches
from batchwire_server.selection.subsets import SubsetReader


class ShardRows(NamedTuple):
    reader: Reader
    sections: range
    """Those of the reader's that are this shard's."""
    inventory: Inventory
    """What the reader was opened from, which also has the columns that were not asked for."""


def each_alone(
    dataset: Dataset, listing: Listing, numbers: Sequence[int], context: OpenContext
) -> Iterator[ShardRows | None]:
    """These shards, with no look at the others. An empty file has no columns either, and gives None."""
    entries = [entry for _, entry in listing.places()]
    for number in numbers:
        if not entries[number].file.size:
            yield None
            continue
        alone = listing.only(iter(place == number for place in range(len(entries))))
        inventory = take_inventory(dataset, alone, context)
        reader = open_files(dataset, inventory, context).reader
        yield ShardRows(reader, range(len(reader.layout.section_rows)), inventory)


def among_all(
    dataset: Dataset, inventory: Inventory, numbers: Sequence[int], context: OpenContext
) -> Iterator[ShardRows]:
    """These shards, with the whole dataset's types. The filter scans no other shard."""
    wanted = set(numbers)

    def open_wanted(context: OpenContext) -> Reader:
        whole = inventory.open(context)
        shards = map(whole.shard_of, range(len(whole.layout.section_rows)))
        return SubsetReader(
            whole, Matches(whole.layout, [ALL_KEPT if n in wanted else NONE_KEPT for n in shards])
        )

    reader = open_files(dataset, inventory, context, open_wanted).reader
    for number in numbers:
        yield ShardRows(reader, range(*reader.first_sections[number : number + 2]), inventory)
