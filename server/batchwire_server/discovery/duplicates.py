"""A file that is reached twice, by overlapping sources or through a link, is read once.

A link in another class's or partition's folder is no duplicate, since that folder's name is part of its rows.
Nor is a file that a further row of its folder's metadata names.
"""

import os
from collections import Counter
from collections.abc import Hashable, Sequence

from batchwire_server.formats import Format
from batchwire_server.formats.metadata import ROW
from batchwire_server.storage import Entry, Storage


def first_occurrences(
    paths: Sequence[Hashable], sources: Sequence[Sequence[Sequence[Entry]]], format: Format, storage: Storage
) -> list[bool]:
    """Whether to keep each shard, in order.

    `sources` has, for each of `paths`, each column's shards. Those of parallel arrays have been paired, and
    are duplicates only together. A path that is spelled out again starts afresh, so it counts again.
    """
    places = [entry.file.inode or entry.file.uri for columns in sources for entry in columns[0]]
    if len(set(places)) == len(places):
        return [True] * len(places)
    shared = {place for place, count in Counter(places).items() if count > 1}
    in_named_folders = all(_named_folder(entry, format) for columns in sources for entry in columns[0])
    spellings: Counter[Hashable] = Counter()
    seen: set[Hashable] = set()
    kept: list[bool] = []
    for path, columns in zip(paths, sources, strict=True):
        spellings[path] += 1
        own = [True] * len(columns[0])
        suspects = [n for n, entry in enumerate(columns[0]) if (entry.file.inode or entry.file.uri) in shared]
        # The file itself is kept rather than a link to it, so that adding a link changes nothing.
        for number in sorted(
            suspects, key=lambda n: not columns[0][n].file.uri.endswith(f"/{columns[0][n].name}")
        ):
            entry = columns[0][number]
            by_name = in_named_folders and entry.file.on_disk
            folder = os.path.realpath(_named_folder(entry, format)) if by_name else ""
            row = (entry.path, row_number) if (row_number := dict(entry.facts).get(ROW)) else None
            key = spellings[path], folder, row, *(storage.identity(entries[number]) for entries in columns)
            own[number] = key not in seen
            seen.add(key)
        kept += own
    return kept


def _named_folder(entry: Entry, format: Format) -> str:
    """The folder that gives a file's rows their class or their last partition value. Empty if none does."""
    folder = entry.path.rpartition("/")[0]
    if format.partitioned:
        return folder if "=" in folder.rpartition("/")[2] else ""
    return folder if format.name == "files" and "/" in entry.name else ""
