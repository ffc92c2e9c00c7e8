"""Several splits or configs side by side, as Hugging Face's and TFDS's own files declare them."""

import bisect
import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from batchwire_server.base.limits import KIB, MIB
from batchwire_server.discovery.checks.listed_source import ListedSource, folder_of, folders_above
from batchwire_server.discovery.checks.splits import several
from batchwire_server.formats import OpenContext
from batchwire_server.storage import Entry
from batchwire_server.storage.globs import Glob

_CARD = "README.md"
_CARD_BYTES, _MOST_CARDS, _MOST_PATTERNS, _LEVELS_UP = 4 * MIB, 8, 100_000, 2
_FRONT_MATTER = re.compile(r"\s*---[ \t\r]*\n(.*?)\n---", re.DOTALL)
_VERSION = re.compile(r".*?/(?:[0-9]{1,2}\.[0-9]+\.[0-9]+|snapshots/[0-9a-f]{40})/")


class _Split(NamedTuple):
    """One split of one config."""

    config: str
    name: str
    is_default: bool


def declared_splits(source: ListedSource, context: OpenContext) -> Iterator[str]:
    for card, splits in _cards(source, context):
        if problem := _of_card(source, card, splits):
            yield problem
    for entry in source.beside("dataset_dict.json"):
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
    for source in sources:
        for card, splits in _cards(source, context):
            declared = set().union(*(paths for _, paths in splits.values()))
            root = folder_of(card.path)
            for entry in source.shards:
                if entry.path.startswith(root) and entry.path not in declared:
                    globs = _format_globs(next(iter(splits.values()))[0])
                    yield (
                        f"{entry.path!r} is in none of the configs that {card.path!r} declares, so it may "
                        f"repeat their rows. Name a config's files: {globs}."
                    )
                    break


_Matched = dict[_Split, tuple[list[str], frozenset[str]]]
"""Each split's globs, and the paths of the source's shards that they match. None of them is empty."""


def _of_card(source: ListedSource, card: Entry, splits: _Matched) -> str | None:
    everything = frozenset().union(*(paths for _, paths in splits.values()))
    whole = [split for split, (_, paths) in splits.items() if paths == everything]
    # One config may hold the others. It is meant if it is the default, or if its files were picked out.
    picked = not (source.found.is_folder and card.path.startswith(source.root))
    if len(whole) == len(splits) or any(split.is_default or picked for split in whole):
        return None
    one = min(splits, key=lambda split: (not split.is_default, split.name != "train"))
    other = next(split for split in splits if splits[split][1] != splits[one][1])
    cure = _format_globs(splits[one][0])
    if one.config == other.config:
        return several(source, "splits", one.name, other.name, cure)
    return several(source, "configs (the Hub's subsets)", one.config, other.config, cure)


def _format_globs(globs: list[str]) -> str:
    return repr(globs[0] if len(globs) == 1 else globs[:5]) + " and so on" * (len(globs) > 5)


def _cards(source: ListedSource, context: OpenContext) -> Iterator[tuple[Entry, _Matched]]:
    """The dataset cards in and above the source that declare some of its shards."""
    if len(source.shards) < 2:
        return
    unseen = [] if source.found.is_folder else [source.root]
    unseen += itertools.islice(folders_above(source.root), _LEVELS_UP)
    cards = sorted(source.beside(_CARD), key=lambda entry: entry.name.count("/"))[:_MOST_CARDS]
    cards += [entry for folder in unseen for entry in source.found.nearby(folder + _CARD) if entry.explicit]
    for card in {card.path: card for card in cards}.values():
        if (patterns := context.memos.get(("card", card.file))) is None:
            patterns = _read(card, context)
            context.memos.put(("card", card.file), patterns, KIB + 256 * len(patterns))
        if patterns and (matched := _match(folder_of(card.path), patterns, source.shards)):
            yield card, matched


def _match(root: str, patterns: Sequence[tuple[_Split, str]], shards: Sequence[Entry]) -> _Matched:
    names = sorted(entry.path[len(root) :] for entry in shards if entry.path.startswith(root))
    matched: _Matched = {}
    for split, pattern in patterns:
        lead = re.split(r"[*?[]", pattern)[0]
        if near := names[bisect.bisect_left(names, lead) : bisect.bisect_left(names, lead + "\U0010ffff")]:
            glob = Glob(pattern.split("/"))
            if paths := {root + name for name in near if glob.covers(name)}:
                globs, before = matched.get(split, ([], frozenset()))
                matched[split] = [*globs, root + pattern], before | paths
    return matched


def _read(card: Entry, context: OpenContext) -> list[tuple[_Split, str]]:
    """Each glob that a card's YAML gives, with its split. A card that cannot be understood declares none."""
    text = context.storage.read_head(card.file, _CARD_BYTES).decode("utf-8-sig", "replace")
    if not (front := _FRONT_MATTER.match(text)) or not re.search("config_name|data_files", front[1]):
        return []
    import yaml  # type: ignore[import-untyped, unused-ignore]

    try:
        declared = yaml.load(front[1], yaml.BaseLoader)  # which builds only strings, lists and dicts
        return list(itertools.islice(_patterns(declared), _MOST_PATTERNS))
    except (yaml.YAMLError, RecursionError, AttributeError, LookupError, TypeError):
        return []


def _patterns(declared: dict[str, Any]) -> Iterator[tuple[_Split, str]]:
    configs = _as_list(declared.get("configs", []))
    if not any(isinstance(config, dict) for config in configs):
        # An older card only describes its configs, whose folders are named after them.
        names = [info.get("config_name", "") for info in _as_list(declared.get("dataset_info", []))]
        configs = [{"config_name": name, "data_dir": name} for name in names if len(names) > 1]
    for config in configs:
        name = _text(config.get("config_name", "default"))
        is_default = name == "default" or config.get("default") in ("true", "True")
        files = config.get("data_files", "**")
        if isinstance(files, dict) and "path" not in files:
            files = [{"split": split, "path": paths} for split, paths in files.items()]
        for item in _as_list(files):
            split, paths = (item["split"], item["path"]) if isinstance(item, dict) else ("train", item)
            for path in _as_list(paths):
                pattern = posixpath.normpath(posixpath.join(config.get("data_dir", ""), path))
                yield _Split(name, _text(split), is_default), pattern


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name must be text")
    return value
