"""Braces, as a shell expands them: `{a,b}`, `{000..127}`, `{0..90..10}` and `{a..f}`. No I/O."""

import re
from itertools import pairwise

from batchwire_server.base import limits

MOST_NAMES = 1_000_000
MOST_CHARACTERS = 1 << 28  # in all those names together
MOST_GROUPS = 32  # in one source

_RANGE = re.compile(r"(?:([0-9]{1,18})\.\.([0-9]{1,18})|([a-zA-Z])\.\.([a-zA-Z]))(?:\.\.([1-9][0-9]{0,17}))?")
_MARK = re.compile(r"[{,}]")
_ENDINGS = re.compile(r"[^{]*\*\.\{[A-Za-z][\w.]*(?:,[A-Za-z][\w.]*)+\}")


def expand(source: str) -> list[str]:
    """The names that a source stands for, in the order written. Braces with no comma or range are text."""
    if (group := _first_group(source)) is None:
        return [source]
    limits.enforce(source.count("{"), MOST_GROUPS, "Pairs of braces in a source", "List its names instead.")
    start, stop, choices = group
    names: list[str] = []
    ends, characters = expand(source[stop:]), 0
    for choice in choices:
        for middle in expand(choice):
            characters += len(ends) * (start + len(middle) + len(ends[-1]))
            enforce_limits(len(names) + len(ends), characters)
            names += [source[:start] + middle + end for end in ends]
    return names


def are_endings(source: str) -> bool:
    """Whether its only braces list a glob's extensions, as in *.{jpg,png}. Not all of those need occur."""
    return bool(_ENDINGS.fullmatch(source))


def enforce_limits(names: int, characters: int) -> None:
    advice = "Name the folder instead, or use a glob."
    limits.enforce(names, MOST_NAMES, "Names that braces stand for", advice)
    limits.enforce(characters, MOST_CHARACTERS, "Characters in the names that braces stand for", advice)


def _first_group(text: str) -> tuple[int, int, list[str]] | None:
    """Where the outermost, leftmost group starts and stops, and its choices."""
    first: tuple[int, int, list[str]] | None = None
    unclosed: list[list[int]] = []  # the place of each { that is still open, and of its commas
    for mark in _MARK.finditer(text):
        if mark[0] == "{":
            unclosed.append([mark.start()])
        elif unclosed:
            unclosed[-1].append(mark.start())
            if mark[0] == "}" and (places := unclosed.pop()) and (not first or places[0] < first[0]):
                choices = [text[a + 1 : b] for a, b in pairwise(places)]
                if len(choices) > 1 or (choices := _range(choices[0])):
                    first = places[0], mark.end(), choices
    return first


def _range(text: str) -> list[str]:
    if not (match := _RANGE.fullmatch(text)):
        return []
    first, last = (int(match[1]), int(match[2])) if match[1] else (ord(match[3]), ord(match[4]))
    way = 1 if first <= last else -1
    numbers = range(first, last + way, way * int(match[5] or 1))
    if not match[1]:
        return list(filter(str.isalpha, map(chr, numbers)))
    enforce_limits(len(numbers), 0)
    padded = any(end != str(int(end)) for end in match.group(1, 2))
    width = max(map(len, match.group(1, 2))) if padded else 0
    return [str(number).zfill(width) for number in numbers]
