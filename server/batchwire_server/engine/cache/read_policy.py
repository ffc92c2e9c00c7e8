"""The one place that decides how a file's rows are read. It changes only the speed, and never a batch."""

import enum

from batchwire_server.base.layout import Layout
from batchwire_server.base.limits import KIB, MIB

LARGE_ROW_BYTES = 32 * KIB
"""From this size, reading rows one by one costs no more than reading them in blocks."""
SPARSE_SHARE = 0.25
"""A hold that wants less than this of its blocks' rows would waste most of what it fetched."""


class ReadPath(enum.Enum):
    ROW_BY_ROW = enum.auto()
    """Each row is read from its file into its place in the batch, and nothing is kept."""
    MAPPED = enum.auto()
    """As ROW_BY_ROW, but copied from a map of the file, which takes no system call for each row."""
    MAPPED_ONCE_WARM = enum.auto()
    """As MAPPED, but steps read ROW_BY_ROW while the blocks are read into the page cache."""
    BLOCKS = enum.auto()
    """Whole blocks are loaded into the cache, which spills them to disk if it must."""
    BLOCKS_IF_THEY_FIT = enum.auto()
    """As BLOCKS where memory has room for them, and else ROW_BY_ROW."""
    BLOCKS_IN_BACKGROUND = enum.auto()
    """As BLOCKS_IF_THEY_FIT, but steps read ROW_BY_ROW until all the blocks have loaded."""
    REGIONS = enum.auto()
    """As ROW_BY_ROW, but only the part of each row that a Crop keeps."""


def choose_read_path(
    *,
    random_access: bool,
    remote: bool,
    row_bytes: int,
    file_per_row: bool = False,
    region_saves: bool = False,
    read_ahead: bool = False,
    wanted_share: float = 1.0,
    outgrows_cache: bool = False,
    mappable: bool = False,
    outgrows_maps: bool = False,
    cold: bool = False,
) -> ReadPath:
    """`wanted_share` is of the rows in the blocks that a hold touches, and `cold` is of those blocks.

    `mappable` says that rows lie as they are delivered, in files on a local disk, and that there are the
    kernel and the room to map those of the hold. `outgrows_cache` and `outgrows_maps` are of the dataset.
    """
    large = random_access and row_bytes >= LARGE_ROW_BYTES
    if remote:
        # Each request costs a round trip, so single rows pay only where their blocks would be of no use
        # later.
        wasteful = wanted_share < SPARSE_SHARE and outgrows_cache
        return ReadPath.ROW_BY_ROW if large and wasteful else ReadPath.BLOCKS
    if region_saves:
        return ReadPath.REGIONS
    # A page costs more to map than to read, which only many rows of it or a later epoch can repay.
    mapped_in_vain = outgrows_maps and (large or wanted_share < SPARSE_SHARE)
    if mappable and not mapped_in_vain and not (large and cold):
        return ReadPath.MAPPED_ONCE_WARM if cold else ReadPath.MAPPED
    if large:
        return ReadPath.ROW_BY_ROW  # The kernel's page cache is all the cache that they need.
    if random_access and file_per_row:
        return ReadPath.BLOCKS_IN_BACKGROUND  # A block is no quicker to read than its rows.
    if random_access or read_ahead:
        return ReadPath.BLOCKS_IF_THEY_FIT  # A spill would only copy one local file to another.
    return ReadPath.BLOCKS


def cache_block_rows(layout: Layout) -> int:
    """The rows that the cache loads together. It is quickest where a shuffle's blocks are the same."""
    longest = max(1, int(layout.section_rows.max(initial=0)))
    if layout.sequential:
        return longest
    return max(1, min(longest, (4 * MIB if layout.remote else MIB) // layout.row_bytes))
