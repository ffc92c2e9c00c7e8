"""Folders in which Hugging Face's or TFDS's own files declare splits or configs, and none has been picked."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from batchwire import DataError, LimitExceeded
from batchwire_server.discovery.checks.listed_source import ListedSource, folder_of, folders_above
from batchwire_server.discovery.checks.splits import several
from batchwire_server.discovery.hub import settings
from batchwire_server.discovery.hub.card import README, HubConfig, read_configs
from batchwire_server.discovery.hub.splits import DATASET_DICT, splits_of
from batchwire_server.formats import Format, OpenContext
from batchwire_server.storage import Entry

_MOST_CARDS, _LEVELS_UP = 8, 2
_VERSION = re.compile(r".*?/(?:[0-9]{1,2}\.[0-9]+\.[0-9]+|snapshots/[0-9a-f]{40})/")


class _Split(NamedTuple):
    """One split of one config, as far as a source holds it."""

    card: Entry
    config: HubConfig
    name: str
    files: frozenset[str]
    """The names of those of the source's shards that belong to it, from the card's folder. Never empty."""
    patterns: Sequence[str]

    def arguments(self, source: ListedSource) -> str:
        """How to pick it."""
        root = folder_of(self.card.path)
        given = "" if source.found.is_folder and root == source.root else f"{root!r} with "
        subset = "" if self.config.name == "default" else f'subset="{self.config.name}" and '
        return f'pass {given}{subset}split_name="{self.name}"'

    def globs(self) -> str:
        """How to name its files."""
        globs = [folder_of(self.card.path) + pattern for pattern in self.patterns]
        return repr(globs[0] if len(globs) == 1 else globs[:5]) + " and so on" * (len(globs) > 5)


def declared_splits(source: ListedSource, context: OpenContext) -> Iterator[str]:
    for splits in _cards(source, context) if len(source.shards) > 1 else ():
        if problem := _of_card(source, splits):
            yield problem
    for entry in source.beside(DATASET_DICT):
        root = folder_of(entry.path)
        names = (e.path[len(root) :].partition("/")[0] for e in source.shards if e.path.startswith(root))
        if len(folders := sorted(set(names), key=lambda name: (name != "train", name))) > 1:
            yield several(source, "splits", folders[0], folders[1], repr(root + folders[0]))
    # TFDS and the Hub's caches keep each config and version in a folder of its own.
    if "/snapshots/" in source.shards[0].path or source.beside("dataset_info.json"):
        versions = sorted({match[0] for entry in source.shards if (match := _VERSION.match(entry.path))})
        if len(versions) > 1:
            yield several(source, "configs or versions", versions[0], versions[1], repr(versions[0]))


def undeclared_shards(sources: Sequence[ListedSource], context: OpenContext) -> Iterator[str]:
    """Find shards that a card does not list. The Hub skips them, and they often repeat its rows."""
    for source in (source for source in sources if len(source.shards) > 1):
        for splits in _cards(source, context):
            card, declared = splits[0].card, frozenset().union(*(split.files for split in splits))
            root = folder_of(card.path)
            for entry in source.shards:
                if entry.path.startswith(root) and entry.path.removeprefix(root) not in declared:
                    yield (
                        f"{entry.path!r} is in none of the configs that {card.path!r} declares, so it may "
                        f"repeat their rows. To read a config, {splits[0].arguments(source)}, or name its "
                        f"files: {splits[0].globs()}."
                    )
                    break


def unfollowed_settings(
    format: Format, sources: Sequence[ListedSource], context: OpenContext
) -> Iterator[str]:
    """Find a card that says how the shards are read, which counts only where a split is picked."""
    for source in sources if settings.has_any(format.name) else ():
        for split, *_ in _cards(source, context, lambda config: settings.changed(config, format.name)):
            yield (
                f"{split.card.path!r} sets `{min(settings.changed(split.config, format.name))}` for these "
                f"files, which would be read without it. To read them as it says, {split.arguments(source)}."
            )


def _of_card(source: ListedSource, splits: Sequence[_Split]) -> str | None:
    everything = frozenset().union(*(split.files for split in splits))
    whole = [split for split in splits if split.files == everything]
    # One config may hold the others. It is meant if it is the default, or if its files were picked out.
    picked = not (source.found.is_folder and splits[0].card.path.startswith(source.root))
    if len(whole) == len(splits) or any(split.config.is_default or picked for split in whole):
        return None
    one = min(splits, key=lambda split: (not split.config.is_default, split.name != "train"))
    other = next(split for split in splits if split.files != one.files)
    cures = one.globs(), one.arguments(source)
    if one.config is other.config:
        return several(source, "splits", one.name, other.name, *cures)
    return several(source, "configs (the Hub's subsets)", one.config.name, other.config.name, *cures)


def _cards(
    source: ListedSource, context: OpenContext, matters: Callable[[HubConfig], object] = bool
) -> Iterator[list[_Split]]:
    """For each card in and above the source that declares some of its shards, the splits that have them."""
    unseen = [] if source.found.is_folder else [source.root]
    unseen += itertools.islice(folders_above(source.root), _LEVELS_UP)
    cards = sorted(source.beside(README), key=lambda entry: entry.name.count("/"))[:_MOST_CARDS]
    cards += [entry for folder in unseen for entry in source.found.nearby(folder + README) if entry.explicit]
    for card in {card.path: card for card in cards}.values():
        with suppress(DataError, LimitExceeded):  # a card that cannot be understood declares nothing
            configs = list(filter(matters, read_configs(card.path, {README: card.file}, context)))
            if configs and (splits := list(_splits(card, configs, source.shards))):
                yield splits


def _splits(card: Entry, configs: Sequence[HubConfig], shards: Sequence[Entry]) -> Iterator[_Split]:
    root = folder_of(card.path)
    names = sorted(entry.path.removeprefix(root) for entry in shards if entry.path.startswith(root))
    for config in configs:
        for name, find in (splits := splits_of(config, lambda pattern: names)).items():
            if files := find():
                own = files if len(splits) > 1 else [config.folder + "**"]
                yield _Split(card, config, name, frozenset(files), (config.patterns or {}).get(name, own))
