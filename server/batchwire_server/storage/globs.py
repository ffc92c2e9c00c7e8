"""Globs, hidden names and natural order. No I/O, so all stores agree on all three."""

import fnmatch
import re
from collections.abc import Sequence
from typing import TypeAlias

HIDDEN = ("_", ".")
MOST_HIDDEN = 10_000  # paths that one listing reports

States: TypeAlias = dict[int, tuple[str, ...]]
"""How far a walk has come: each part of the glob that may match next, and the wildcards' text so far."""

_NUMBER = re.compile(r"([0-9]+)")
_PARTITION = re.compile(r"_\w*=")
_WILDCARD = re.compile(r"(\*+|\?|\[!?+\]?+[^\]/]*\])")


def natural_order(names: Sequence[str]) -> list[int]:
    """The names' places, sorted folder by folder and by code point, but with numbers by value.

    Names that differ only in leading zeros go by code point. Saved states rest on this order.
    """
    # Numbers repeat from name to name, and one pass over all the text costs less than one for each name.
    pieces = _NUMBER.split("/".join([name.replace("/", "\0") for name in names]))
    numbers = pieces[1::2]
    spelt = {number: f"0{chr(48 + len(digits := number.lstrip('0')))}{digits}" for number in set(numbers)}
    pieces[1::2] = map(spelt.__getitem__, numbers)
    keys = [f"{key}\0\0\0{name}" for key, name in zip("".join(pieces).split("/"), names, strict=False)]
    return sorted(range(len(names)), key=keys.__getitem__)


def is_hidden(name: str) -> bool:
    """Whether folders and wildcards pass over it. As in Spark, a partition such as _year=2020 is not."""
    return name.startswith(HIDDEN) and not _PARTITION.match(name)


def first_wildcard(parts: Sequence[str]) -> int:
    """How many leading components hold no wildcard."""
    return next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))


class Glob:
    """Matches a path one component at a time. Whatever it matches, it takes with all that is inside.

    With no parts it is therefore a plain folder. A last part of "" (a trailing slash) matches folders only.
    """

    def __init__(self, parts: Sequence[str]) -> None:
        self.parts = parts
        self._patterns = [None if part == "**" else _compile(part) for part in parts]
        self.start: States = {}
        self._enter(self.start, 0, ())

    @property
    def lead(self) -> str:
        """The text that every match starts with."""
        return _WILDCARD.split(self.parts[0])[0] if self.parts else ""

    def step(self, states: States, name: str, *, hiding: bool = True) -> States:
        """The states after one more component. Empty if nothing at or under it can match."""
        hidden = hiding and name.startswith(HIDDEN) and is_hidden(name)  # the first test spares most a call
        if not self.parts:
            return {} if hidden else states
        after: States = {}
        for at, texts in states.items():
            if at < len(self._patterns) and (pattern := self._patterns[at]):
                if (not hidden or self.parts[at].startswith(HIDDEN)) and (match := pattern.fullmatch(name)):
                    self._enter(after, at + 1, texts + match.groups())
            elif hidden:
                continue
            elif at == len(self._patterns):
                after.setdefault(at, texts)
            else:
                self._enter(after, at, texts[:-1], f"{texts[-1]}/{name}" if texts[-1] else name)
        return after

    def hides(self, states: States, name: str) -> bool:
        """Whether a component that does not match would do so if it were not hidden."""
        return is_hidden(name) and not name.endswith(".crc") and bool(self.step(states, name, hiding=False))

    def covers(self, name: str) -> bool:
        """Whether a file's relative path would match, if no name were hidden."""
        states = self.start
        for part in name.split("/"):
            states = self.step(states, part, hiding=False)
        return self.matched(states) is not None

    def matched(self, states: States) -> tuple[str, ...] | None:
        """The text of each wildcard, if a file in these states is a match."""
        return states.get(len(self._patterns))

    def _enter(self, states: States, at: int, texts: tuple[str, ...], spanned: str = "") -> None:
        while at < len(self._patterns) and self._patterns[at] is None:  # ** may span no folder at all
            texts = (*texts, spanned)
            states.setdefault(at, texts)
            at, spanned = at + 1, ""
        states.setdefault(at, texts)


def _compile(part: str) -> re.Pattern[str]:
    """One component, with a group for each wildcard."""
    if not part:
        return re.compile(r".+", re.DOTALL)
    runs = [""]  # what lies between the stars
    for at, piece in enumerate(_WILDCARD.split(part)):
        if at % 2 == 0:
            runs[-1] += re.escape(piece)
        elif piece.startswith("*"):
            runs.append("")
        else:
            runs[-1] += f"({fnmatch.translate(piece)[:-2]})"  # less its end-of-text anchor
    # Atomic groups keep a pattern of many stars from backtracking for ever.
    middle = "".join(f"(?>(.*?){run})" for run in runs[1:-1])
    last = f"(.*){runs[-1]}" if len(runs) > 1 else ""
    return re.compile(runs[0] + middle + last, re.DOTALL)
