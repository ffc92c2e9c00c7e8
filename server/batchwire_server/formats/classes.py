"""The numbering of a dataset's classes, which its folders' names or its shards' metadata give."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

Numbering = tuple[str, ...]
"""The classes' names, each at the place that is its number."""
FieldPath = tuple[str, ...]
"""A column's name, and then those of the struct fields that lead to its labels. Lists add nothing."""

T = TypeVar("T")


@dataclass(frozen=True)
class Classes:
    """What a reader knows of its labels, whichever columns it was asked for."""

    numberings: Mapping[FieldPath, Numbering] = field(default_factory=dict)
    """By label field. A numbering is empty where the shards disagree on it."""
    change: str = ""
    """Empty if every row has its plain number: the stored one, or its folder's place among those that hold
    rows. Otherwise it is a hash of the renumbering, which fingerprints hold, so it can never change."""

    @property
    def columns(self) -> set[str]:
        return {path[0] for path in self.numberings}


def merged(numberings: Mapping[T, Numbering]) -> tuple[Numbering, tuple[T, T, str] | None]:
    """The longest numbering, and if any other contradicts it, the keys of the two and how they differ.

    One that only stops sooner gives every class the same number, and so is no contradiction.
    """
    owner = max(numberings, key=lambda key: len(numberings[key]))
    longest = numberings[owner]
    for key, names in numberings.items():
        if names != longest[: len(names)]:
            number = next(n for n, name in enumerate(names) if name != longest[n])
            how = f"{number} is {longest[number]!r} in the first, and {names[number]!r} in the second"
            return longest, (owner, key, how)
    return longest, None


def clash(first: str, second: str, how: str, column: FieldPath) -> str:
    """The error message for two numberings that `merged` has found to differ."""
    return (
        f"{first} and {second} number the classes of {'.'.join(column)!r} differently: {how}. Pass "
        "classes=[...] with all their names, in the order that numbers them, or leave "
        f"{column[0]!r} out of `columns`."
    )
