"""The refusals that `Dataset(..., accept=[...])` lifts, by name."""

from typing import Any

from batchwire._shared import checks as check

OF_FILES = (
    "several_splits",
    "missing_shards",
    "skipped_files",
    "stray_shards",
    "dead_rows",
    "partial_index",
    "empty",
    "mixed_tokenizers",
    "card_settings",
)
REFUSALS = (*OF_FILES, "independent_crops", "lossy_images", "overflow", "rounded_labels")


def accepted_names(given: Any) -> tuple[str, ...]:
    """One name or several, sorted, so that the order in which they were written does not matter."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(f'accept must be a list of names, such as ["missing_shards"], not {given!r}.')
    return tuple(sorted({check.choice("Each name in accept", name, REFUSALS) for name in names}))


def how_to_accept(name: str) -> str:
    """The sentence that ends a refusal."""
    return f'If that is what you mean, pass accept=["{name}"].'
