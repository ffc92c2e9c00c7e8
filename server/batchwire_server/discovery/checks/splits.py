"""Several splits side by side, as the names of the shards show them."""

import os
import re
import string
from collections.abc import Iterator, Sequence

from batchwire import Dataset
from batchwire_server.discovery.checks.listed_source import ListedSource, folder_of
from batchwire_server.discovery.hub.splits import DATASET_DICT, by_names
from batchwire_server.formats import Format
from batchwire_server.formats.splits import STEMS, SplitName, split_in
from batchwire_server.storage import Entry

_HUB_SHARD = re.compile(r"(.*/)([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*")


def named_splits(format: Format, sources: Sequence[ListedSource], dataset: Dataset) -> Iterator[str]:
    filtered = {column for clause in dataset.filter or () for column, _, _ in clause}
    for source in sources:
        if problem := _by_words(format, source, filtered, dataset.classes or ()) or _by_sets(source):
            yield problem


def several(source: ListedSource, what: str, one: str, other: str, cure: str, picks: str = "") -> str:
    """`picks` says how `subset` and `split_name` choose one. By default the Hub's naming rules are asked."""
    if not picks and what == "splits" and source.found.is_folder and not source.in_manifest:
        names = sorted([*source.names, *(entry.name for entry in source.beside(DATASET_DICT))])
        if len(splits := by_names(names)) > 1:
            picks = f'pass split_name="{"train" if "train" in splits else min(splits)}"'
    return (
        f"{source.root!r} holds several {what}, such as {one!r} and {other!r}, which would be served as one "
        f"dataset. To read one, {picks and f'{picks}, or '}name it: {cure}. To read several, list each as a "
        "source."
    )


def _by_words(format: Format, source: ListedSource, filtered: set[str], classes: Sequence[str]) -> str | None:
    """Find splits that are named by words such as "train" and "test"."""
    shards = source.shards
    if not any(stem in source.text for stem in STEMS):
        return None
    # What all the names start with tells none of them apart.
    start = os.path.commonprefix(source.names)  # noqa: RUF071 (it may end inside a name)
    shared = len(start.rstrip(string.ascii_letters))
    text = "/".join([name[shared:] for name in source.names]).lower()
    stems = [stem for stem in STEMS if stem in text]
    if stems in ([], ["train"]) or (len(stems) == 1 and not format.has_headers):
        return None
    tagged = [(entry, split) for entry in shards if (split := split_in(entry.name, shared))]
    tagged = [(entry, split) for entry, split in tagged if not (split.is_folder and split.glob in classes)]
    if not any(split.kind == "train" for _, split in tagged):  # so env=dev and env=test are not splits
        tagged = [(entry, split) for entry, split in tagged if split.partition_key in (None, "split")]
    # Where each file is a row, one that is named test.jpg says nothing.
    sure = [
        (entry, split)
        for entry, split in tagged
        if (split.exact and (format.has_headers or split.is_folder)) or split.partition_key
    ]
    if any(split.partition_key in filtered for _, split in sure):
        return None
    examples = _first_of_each(tagged if 2 * len(tagged) >= len(shards) else sure)
    if len(examples) > 1:
        (entry, split), (other, _) = examples[:2]
        folders = {own.name[: its.start] for own, its in tagged if its.kind == split.kind}
        cure = source.root + (folders.pop() if len(folders) == 1 else "**/") + split.glob
        return several(source, "splits", entry.name, other.name, repr(cure))
    held_out = [entry for entry, split in sure if split.kind != "train" and not split.partition_key]
    if held_out and format.has_headers and len(tagged) < len(shards):
        other = next(entry for entry in shards if not split_in(entry.name, shared))
        cure = f"{other.path!r}, or a glob of the files like it"
        return several(source, "splits", other.name, held_out[0].name, cure)
    return None


def _first_of_each(tagged: Sequence[tuple[Entry, SplitName]]) -> list[tuple[Entry, SplitName]]:
    """An example of each kind of split, with that for training first."""
    examples = {split.kind: (entry, split) for entry, split in reversed(tagged)}
    return [examples[kind] for kind in ("train", "validation", "test") if kind in examples]


def _by_sets(source: ListedSource) -> str | None:
    """Find splits of any name, as the Hub and TFDS write them: data/unsupervised-00000-of-00002.parquet."""
    folders: dict[str, dict[str, Entry]] = {}
    for entry in source.shards if "-of-" in source.text else ():
        if match := _HUB_SHARD.fullmatch(entry.path):
            folders.setdefault(match[1], {}).setdefault(match[2], entry)
    for folder, sets in folders.items():
        # Sets that differ only in a number, as those of several writers do, are one split.
        names = list({re.sub(r"[0-9]+", "", name): name for name in sets}.values())
        if len(names) > 1 and (folder.endswith("/data/") or any(map(split_in, names))):
            one, other = sorted(names, key=lambda name: "train" not in name)[:2]
            cure = repr(f"{folder_of(sets[one].path)}{one}-*")
            return several(source, "splits", sets[one].name, sets[other].name, cure)
    return None
