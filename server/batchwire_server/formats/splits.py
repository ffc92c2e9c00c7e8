"""Finds the name of a split, such as "train", in a file's name."""

import re
from typing import NamedTuple

_KINDS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "eval": "validation",
    "test": "test",
    "testing": "test",
}
_ALL_KINDS = _KINDS | {"trainval": "train", "evaluation": "test", "holdout": "test", "heldout": "test"}
STEMS = ("train", "val", "dev", "test", "holdout", "heldout")
"""Every split's name holds one of these, which are quick to search for."""
_WORD = re.compile(
    rf"(?<![a-z])({'|'.join(_ALL_KINDS)})(?:set|data|(?-i:(?<=[a-z])[A-Z]))?(?![a-z])",  # CycleGAN has testA
    re.IGNORECASE | re.ASCII,
)
_NUMBERS = r"(?:[0-9._-]|of)*"
_EXTENSIONS = (
    r"(?<=\.)(?:jsonl?|ndjson|tar|tfrec\w*|parquet|arrow|np[yz]|bin|rec|snappy|gz|gzip|zstd?|lz4)\b.*"
)
_ONLY_NUMBERS = re.compile(rf"{_NUMBERS}(?:{_EXTENSIONS}|(?<=\.)\w+/)?/?", re.IGNORECASE)
"""What may follow the word in a name that has no other. A slash stands for the end of a file's name."""


class SplitName(NamedTuple):
    kind: str
    """One of train, validation and test."""
    start: int
    """The position in the path of the folder or file that has the split's name."""
    glob: str
    """A glob that matches that folder, or all such files."""
    partition_key: str | None
    """The key, if the name is that of a partition such as `split=train`."""
    is_folder: bool
    exact: bool
    """Whether the name has no other word, as in `val2017/` and `test-0.tar`, but not in `dev.to.jsonl`."""


def split_in(name: str, after: int = 0) -> SplitName | None:
    """The first split that a path names, at position `after` or later."""
    if not (match := _WORD.search(name, after)):
        return None
    start = name.rfind("/", 0, match.start()) + 1
    part, slash, _ = name[start:].partition("/")
    before, rest = name[start : match.start()], part[match.end() - start :]
    glob = part if slash else ("*" if match.start() > max(start, after) else before) + match[0] + "*"
    key = part.partition("=")[0] if slash and "=" in part else None
    exact = match.start() in (start, after) and bool(_ONLY_NUMBERS.fullmatch(rest if slash else f"{rest}/"))
    return SplitName(_ALL_KINDS[match[1].lower()], start, glob, key, bool(slash), exact)


def is_split(folder: str) -> bool:
    """Whether this is all of a folder's name, but for a year or the like. Saved states rest on it."""
    return folder.lower().rstrip("0123456789") in _KINDS
