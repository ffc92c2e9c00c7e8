"""Shards that may repeat the rows of others."""

import math
import re
from collections.abc import Iterator, Sequence

from batchwire_server.discovery.checks.listed_source import ListedSource, by_folder
from batchwire_server.discovery.detection import base_of
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.formats import Format, Shard, extension_of, sidecars
from batchwire_server.storage import Entry
from batchwire_server.storage.files import is_blob
from batchwire_server.storage.streams import COMPRESSED_EXTENSIONS

_COPY = re.compile(
    r"\.[0-9]{1,3}\Z"  # wget's
    r"|(?: ?\([0-9]+\)|[ _.-]+(?:copy|backup|bak|old|orig)(?: [0-9]+)?)(?=[./])"  # browsers', and by hand
    r"|(?<![^/])(?:copy of |(?:backups?|bak|old)/)",
    re.IGNORECASE,
)
_COPY_WORDS = ("(", "copy", "backup", "bak", "old", "orig")
_MERGE_WORDS = ("merged", "combined", "all", "full")
_MERGE = re.compile(rf"(?<![a-z])(?:{'|'.join(_MERGE_WORDS)})(?![a-z])", re.IGNORECASE)
_WORD = re.compile(r"[a-z]+")
_EMPTY_WORDS = frozenset((*_MERGE_WORDS, "data", "dataset", "set", "rows", "shards", "parts", "train", "v"))
_HIVE = re.compile(r"[0-9]+_[0-9]+[\w-]*")
_CURE = "Remove it, or use a glob that leaves it out."


def stray_copies(format: Format, sources: Sequence[ListedSource]) -> Iterator[str]:
    base = base_of(format)
    for source in sources if base.has_headers else ():
        shards, text = source.shards, source.text
        # These spare most folders a search of each name.
        mixed = len({name.rpartition(".")[2] for name in source.names}) > 1
        marked = format.has_headers and any(word in text for word in _COPY_WORDS)
        if (mixed or marked) and (pair := _copy_and_original(shards)):
            yield f"{pair[0].path!r} may be a copy of {pair[1].name!r}, whose rows would come twice. {_CURE}"
        elif mixed and (odd := _named_otherwise(base, shards)):
            yield (
                f"{odd.path!r} holds {base.title} data, but is not named as its neighbours are, so it may be "
                f"a copy of one. If it is a shard, rename it. If not, remove it, or use a glob."
            )
        if format.has_headers and any(word in text for word in _MERGE_WORDS):
            yield from _merges(shards)


def reached_twice(inventory: Inventory, shards: Sequence[Shard]) -> Iterator[str]:
    """Find a file that a manifest of version 1 lists twice, under two names."""
    seen: dict[str, Entry] = {}
    for entry in (shard.entry for shard in shards if len(inventory.groups) == 1):
        first = seen.setdefault(entry.file.uri, entry)
        if (first.path, first.name) != (entry.path, entry.name) and not is_blob(entry.file):
            yield (
                f"Manifest {inventory.manifest!r} lists {entry.file.uri!r} twice, as {first.name!r} and as "
                f"{entry.name!r}, so its rows would come twice. Run `batchwire index` again."
            )
            return


def _copy_and_original(shards: Sequence[Entry]) -> tuple[Entry, Entry] | None:
    by_name = {entry.name: entry for entry in shards}
    by_stem: dict[str, Entry] = {}
    for entry in shards:
        plain = _COPY.sub("", sidecars.LEFTOVER.sub("", entry.name))
        if plain != entry.name and plain in by_name:
            return entry, by_name[plain]
        # One shard may be there both packed and unpacked, as a.jsonl.gz and a.jsonl.
        stem = entry.name
        if extension_of(stem) in COMPRESSED_EXTENSIONS:
            stem = stem.rpartition(".")[0]
        if extension_of(stem).isalpha():
            stem = stem.rpartition(".")[0]
        if (first := by_stem.setdefault(stem, entry)).name != entry.name:
            return entry, first
    return None


def _named_otherwise(format: Format, shards: Sequence[Entry]) -> Entry | None:
    """A shard that lacks its neighbours' extension. Hive's files do not count, as it gives them none."""
    odd = [entry for entry in shards if not format.claims(entry.name)]
    return next((e for e in odd if len(odd) < len(shards) and not _HIVE.fullmatch(e.base_name)), None)


def _merges(shards: Sequence[Entry]) -> Iterator[str]:
    for entries in by_folder(shards).values():
        merges = [entry for entry in entries if _MERGE.search(entry.base_name)]
        largest = max(entry.file.size for entry in entries)
        alone = len(merges) == 1 and len(entries) > 2
        if alone and merges[0].file.size == largest and _is_of_the_rest(merges[0], entries):
            yield (
                f"{merges[0].path!r} may be the merge of its neighbours, whose rows would come twice. "
                "Name that file alone, or use a glob that leaves it out."
            )


def _is_of_the_rest(merge: Entry, entries: Sequence[Entry]) -> bool:
    """Whether a file seems to be the merge of the others. For a name such as full_text, its size decides."""
    rest = [entry for entry in entries if entry is not merge]
    words = set(_WORD.findall(merge.base_name.lower()))
    theirs = _WORD.findall(" ".join(entry.base_name for entry in rest).lower())
    if words & {"merged", "combined"} or words <= _EMPTY_WORDS.union(theirs):
        return True
    return "text" not in words and math.isclose(merge.file.size, sum(e.file.size for e in rest), rel_tol=0.1)
