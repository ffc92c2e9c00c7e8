"""Warnings for folders that can be read, but probably not as their owner means."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from batchwire import Denied, NotFound
from batchwire_server.base.limits import MIB
from batchwire_server.base.progress import Progress
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.storage import Entry

_SOME_FILES, _MANY_FILES = 10, 100
_SMALL_BYTES = 1 * MIB
_SHARD_WORD = re.compile(r"(?<![a-z])(shard|part|chunk|block|batch)(?![a-z])", re.IGNORECASE)
_SAMPLE_WORD = re.compile(r"(?<![a-z])(sample|example|item|image|img|frame)(?![a-z])", re.IGNORECASE)
_TABLE_LOGS = {
    "_delta_log/00000000000000000000.json": "Delta Lake",
    "_delta_log/_last_checkpoint": "Delta Lake",
    ".hoodie/hoodie.properties": "Hudi",
}


def found_twice(listings: Iterable[Sequence[Entry]]) -> Iterator[str]:
    """Each listing has the shards of one folder or glob. A list of sources may repeat a file on purpose."""
    for entries in listings:
        paths: dict[str, str] = {}
        for entry in entries:
            if (first := paths.setdefault(entry.file.uri, entry.path)) != entry.path:
                yield (
                    f"{first!r} and {entry.path!r} are one file, through a link, so its rows come twice. "
                    "If that is not meant, remove the link, or use a glob that leaves it out."
                )
                return


def managed_table(entry: Entry, context: OpenContext) -> Iterator[str]:
    """`entry` is a parquet shard. Such a table keeps its old files, and only its log tells which are live."""
    if entry.explicit:
        return
    folder = entry.path.removesuffix(entry.name)

    def exists(log: str) -> bool:
        with suppress(Denied, NotFound):
            return context.storage.stat(folder + log, context.access) is not None
        return False

    found = context.storage.each(exists, list(_TABLE_LOGS), Progress(), remote=entry.file.remote)
    if any(found):
        yield (
            f"{folder!r} is a {list(_TABLE_LOGS.values())[found.index(True)]} table, whose log is not read: "
            "rows that were deleted or overwritten are served too. Give a list of its current files, "
            "or export it as plain parquet."
        )


def samples_as_shards(groups: Mapping[str, Sequence[Shard]]) -> Iterator[str]:
    """`groups` hold the npy shards of each column, for which no format was given."""
    if all(map(_like_samples, groups.values())):
        yield (
            f"Files such as {next(iter(groups.values()))[0].entry.path!r} look like one sample each, but are "
            'read as shards whose first axis is their rows. Pass format="npy-files" if each is a sample, '
            'or format="npy" if this is right.'
        )


def _like_samples(shards: Sequence[Shard]) -> bool:
    def like_sample(shard: Shard) -> bool:
        name, shape = shard.entry.name.rpartition("/")[2], shard.header["shape"]
        if _SHARD_WORD.search(name) or not isinstance(shard.header["descr"], str):
            return False
        if _like_image(shape):
            return True
        square = len(shape) == 2 and shape[0] == shape[1]
        hinted = square or len(shards) >= _MANY_FILES or bool(_SAMPLE_WORD.search(name))
        return hinted and shard.entry.file.size < _SMALL_BYTES

    return len(shards) >= _SOME_FILES and not shards[0].entry.explicit and all(map(like_sample, shards))


def _like_image(shape: Sequence[int]) -> bool:
    """With its channels first or last, or square with any number of them, as a volume is."""
    if len(shape) != 3:
        return False
    first, middle, last = shape
    channels_last = last in (1, 3, 4) and max(first, middle) <= 4 * min(first, middle)
    return channels_last or first in (1, 3) or first == middle
