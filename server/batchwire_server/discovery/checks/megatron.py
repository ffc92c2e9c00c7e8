"""Megatron names its files PREFIX_KEY_LEVEL.bin, where the key is the field that was tokenized."""

import re
from collections.abc import Iterator, Sequence

from batchwire_server.discovery.checks.listed_source import ListedSource, folder_of
from batchwire_server.storage import Entry

_NAME = re.compile(r"(.*?)(_(?:[^_/]+_(?:ids|mask)|[^_/]+)_(?:document|sentence)\.bin)")
_FAIRSEQ_NAME = re.compile(r"(.*\.\w+-\w+)(\.\w+\.bin)")  # as in train.de-en.de.bin
_NOT_TEXT = re.compile(r"_(?:labels?|rewards?|mask)_")
_PARTITION = re.compile(r"(.*)_[01]")


def several_keys(sources: Sequence[ListedSource]) -> str | None:
    """Find one corpus with two keys, which are columns and not more rows. Separate corpora may differ."""
    named = [_named(source.shards) for source in sources]
    pairs = []
    for own in named:
        firsts: dict[str, tuple[str, Entry]] = {}
        pairs += [(firsts.setdefault(prefix, (key, entry)), (key, entry)) for prefix, key, entry in own]
    # Labels are not text, whatever their prefix, and however they were listed.
    by_use = {bool(_NOT_TEXT.search(key)): (key, entry) for own in named for _, key, entry in reversed(own)}
    if len(by_use) > 1:
        pairs.insert(0, (by_use[False], by_use[True]))
    for (key, entry), (other_key, other) in pairs:
        if key != other_key:
            glob = f"{folder_of(entry.path)}*{key}"
            return (
                f"{entry.path!r} and {other.path!r} hold different fields of the documents, and one would be "
                f"served as more rows of the other. Choose one with a glob: {glob!r}."
            )
    return None


def merged_partitions(sources: Sequence[ListedSource]) -> Iterator[str]:
    """`--partitions` writes PREFIX_0, PREFIX_1 and so on, merges them into PREFIX, and leaves them all."""
    entries = {(prefix, key): entry for source in sources for prefix, key, entry in _named(source.shards)}
    for (prefix, key), entry in list(entries.items()):
        if (match := _PARTITION.fullmatch(prefix)) and (merged := entries.pop((match[1], key), None)):
            yield (
                f"{merged.path!r} is the merge of its partitions, such as {entry.name!r}, so it repeats them "
                f"and each document would come twice. Name the merged file alone, or remove the partitions."
            )


def _named(shards: Sequence[Entry]) -> list[tuple[str, str, Entry]]:
    """For each shard that is named in this way: its path up to the key, the rest, and the shard."""
    matches = (
        (_NAME.fullmatch(entry.path) or _FAIRSEQ_NAME.fullmatch(entry.path), entry) for entry in shards
    )
    return [(match[1], match[2], entry) for match, entry in matches if match]
