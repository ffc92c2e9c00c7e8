"""A file that is reached twice, by overlapping sources or through a link, is read once."""

from collections import Counter
from collections.abc import Hashable, Sequence

from batchwire_server.storage import Entry, Storage


def first_visits(
    paths: Sequence[Hashable], sources: Sequence[Sequence[Sequence[Entry]]], storage: Storage
) -> list[bool]:
    """Whether to keep each shard, in order.

    `sources` has, for each of `paths`, each column's shards. Those of parallel arrays have been paired, and
    are repeats only together. A path that is spelled out again starts afresh, so it counts again.
    """
    places = [entry.file.inode or entry.file.uri for columns in sources for entry in columns[0]]
    if len(set(places)) == len(places):
        return [True] * len(places)
    shared = {place for place, count in Counter(places).items() if count > 1}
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
            key = spellings[path], *(storage.identity(entries[number]) for entries in columns)
            own[number] = key not in seen
            seen.add(key)
        kept += own
    return kept
