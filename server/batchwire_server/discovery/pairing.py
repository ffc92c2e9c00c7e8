"""Parallel arrays: each column has files of its own, which pair up with those of the others."""

import posixpath
from collections.abc import Callable, Mapping, Sequence

from batchwire import DataError, Error
from batchwire_server.storage import Entry


def pair(
    found: Mapping[str, Sequence[Sequence[Entry]]], report: Callable[[Error], None]
) -> dict[str, list[list[Entry]]]:
    """Line up each column's files, given as a list for each source, and report those with no partner.

    The nth source of one column pairs only with the nth of another.
    """
    counts = {column: len(sources) for column, sources in found.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{column!r} has {count}" for column, count in counts.items())
        raise DataError(f"Parallel arrays pair in order, so each column needs as many sources, but {listed}.")
    paired: dict[str, list[list[Entry]]] = {column: [] for column in found}
    for sources in zip(*found.values(), strict=True):
        key = _key(sources)
        for own in paired.values():
            own.append([])
        keyed = {
            c: {key(entry): entry for entry in entries} for c, entries in zip(found, sources, strict=True)
        }
        # The order must not depend on which column was named first.
        for text in {text: None for column in sorted(keyed) for text in keyed[column]}:
            if lacking := [column for column, entries in keyed.items() if text not in entries]:
                column = next(column for column in keyed if column not in lacking)
                report(
                    DataError(
                        f"File {keyed[column][text].path!r} of column {column!r} is unpaired: "
                        f"column {lacking[0]!r} has no file for {', '.join(map(repr, text))}. "
                        "Add that file, or remove this one."
                    )
                )
                continue
            for column, entries in keyed.items():
                paired[column][-1].append(entries[text])
    return paired


def _key(sources: Sequence[Sequence[Entry]]) -> Callable[[Entry], tuple[str, ...]]:
    """What partners have in common. No two files of one source may share it."""
    if all(entry.explicit for entries in sources for entry in entries):
        return lambda entry: ()
    if all(entry.wildcards for entries in sources for entry in entries):
        for key in (
            lambda entry: entry.wildcards,
            lambda entry: (*entry.wildcards, entry.name.partition("/")[2]),
        ):
            if all(len(set(map(key, entries))) == len(entries) for entries in sources):
                return key
    # An image and its mask share all of a name but the extension.
    extensions = {posixpath.splitext(entry.name)[1] for entries in sources for entry in entries}
    if len(extensions) > 1 and all(len(set(map(_stem, entries))) == len(entries) for entries in sources):
        return _stem
    return lambda entry: (entry.name,)


def _stem(entry: Entry) -> tuple[str]:
    return (posixpath.splitext(entry.name)[0],)
