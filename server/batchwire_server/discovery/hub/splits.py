"""Which files each split of a config has, in the Hub's order: glob by glob, and then by code point. No I/O.

A name is a path from the repository's top.
"""

import bisect
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from batchwire_server.discovery.hub.card import HubConfig
from batchwire_server.storage.globs import Glob, first_wildcard

Lister = Callable[[str], Sequence[str]]
"""Given a glob, it returns sorted names, among which are all those that match."""

DATASET_DICT = "dataset_dict.json"
_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_GAP = "[-._ 0-9]"
_STARTS = ("(?<![^/])", _GAP)
_IN_FOLDER = [f"{start}%s{end}/" for start in _STARTS for end in ("", f"{_GAP}[^/]*")]
_IN_FILE = [rf"{start}%s{_GAP}[^/]*\Z" for start in _STARTS]
_SHARDED = re.compile(r"data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")


def splits_of(config: HubConfig, lister: Lister) -> Mapping[str, Callable[[], list[str]]]:
    """For each split, a function that gives its names. So a split that is not wanted need not be listed."""
    if config.patterns:
        return {split: functools.partial(_declared, own, lister) for split, own in config.patterns.items()}
    names = [name.removeprefix(config.folder) for name in _near(config.folder, lister(config.folder + "**"))]
    found = by_names(names) or {"train": names}
    return {split: [config.folder + name for name in own].copy for split, own in found.items()}


def by_names(names: Sequence[str]) -> dict[str, list[str]]:
    """The splits that these sorted names show, by the first rule that finds any. It may be empty."""
    splits: dict[str, list[str]] = {}
    if DATASET_DICT in names:
        for name in (name for name in names if "/" in name):
            splits.setdefault(name.partition("/")[0], []).append(name)
        return splits
    for match in filter(None, map(_SHARDED.fullmatch, _near("data/", names))):
        splits.setdefault(match[1], []).append(match[0])
    for forms in _IN_FOLDER, _IN_FILE:
        splits = splits or {
            split: own
            for split, words in _WORDS.items()
            if (own := list(dict.fromkeys(_with(words, forms, names))))
        }
    return splits


def _with(words: Sequence[str], forms: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    for word in words:
        suspects = [name for name in names if word in name]
        for form in forms:
            yield from filter(re.compile(form % word).search, suspects)


def _declared(patterns: Sequence[str], lister: Lister) -> list[str]:
    """As among a dataset's sources, overlapping globs give a file once, and a glob given twice, twice."""
    spellings: Counter[str] = Counter()
    found: dict[tuple[str, int], None] = {}
    for pattern in patterns:
        spellings[pattern] += 1
        found.update(((name, spellings[pattern]), None) for name in matching(pattern, lister(pattern)))
    return [name for name, _ in found]


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Those of these sorted names that a card's glob matches. One that matches a folder takes none of it."""
    parts = pattern.split("/")
    glob = Glob([*parts, *["*"] * (parts[-1] == "**"), "\0"])  # the last part ties it to the name's end
    near = _near(re.split(r"[*?[]", pattern)[0], names)
    return [
        name for name in near if glob.covers(f"{name}/\0") and _count_hidden(name) == _count_hidden(pattern)
    ]


def fixed_folder(pattern: str) -> str:
    """The folder that holds all of a glob's matches, with its slash unless it is the top."""
    parts = pattern.split("/")[:-1]
    return "".join(f"{part}/" for part in parts[: first_wildcard(parts)])


def _count_hidden(path: str) -> int:
    """The Hub passes over names that start with a dot, and folders such as __pycache__, unless spelled."""
    return f"/{path}".count("/.") + f"/{path}".rpartition("/")[0].count("/__")


def _near(lead: str, names: Sequence[str]) -> Sequence[str]:
    return names[bisect.bisect_left(names, lead) : bisect.bisect_left(names, lead + "\U0010ffff")]


def usual_name(name: str, splits: Mapping[str, Callable[[], Sequence[str]]]) -> str:
    """The Hub's name for the split that the user calls `name`, such as "validation" for a folder val/.

    It is `name` itself unless every file of that split has this word in its path.
    """
    for usual, words in _WORDS.items():
        may_be_meant = name not in splits and name in words and usual in splits
        if may_be_meant and all(name in re.split(f"/|{_GAP}", file) for file in splits[usual]()):
            return usual
    return name
