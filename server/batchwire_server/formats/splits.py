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
_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(_KINDS)})(?![a-z])", re.IGNORECASE)


class SplitName(NamedTuple):
    kind: str
    """One of train, validation and test."""
    start: int
    """Where the folder or file that it names starts in the path."""
    glob: str
    """Matches that folder, or all such files."""
    partition_key: str | None
    """For a folder such as `split=train`."""


def split_in(name: str) -> SplitName | None:
    if not (match := _WORD.search(name)):
        return None
    start = name.rfind("/", 0, match.start()) + 1
    part, is_folder, _ = name[start:].partition("/")
    glob = part if is_folder else "*" * (match.start() > start) + match[0] + "*"
    return SplitName(_KINDS[match[0].lower()], start, glob, part.partition("=")[0] if "=" in part else None)


def is_split(folder: str) -> bool:
    """Whether this is all of a folder's name, but for a year or the like."""
    return folder.lower().rstrip("0123456789") in _KINDS
