"""What a request may use that the first release's server lacks.

That server ignores the fields that it does not know, so the client has to notice. Later ones refuse them.
"""

import dataclasses
from collections.abc import Iterator

from batchwire._shared.data.dataset import Dataset, datasets_of, source_names
from batchwire._shared.errors import Error
from batchwire._shared.spec import ReadSpec

_FIRST_ARGUMENTS = {
    "Dataset": "source format columns filter pack ops on_error",
    "Mix": "sources rows",
    "Pack": "column length stride separator",
    "Shuffle": "window_rows block_rows",
    "Array": "column",
    "Cast": "column dtype",
    "Crop": "columns shape start axes out_of_bounds",
    "FillNull": "column value",
    "Image": "column size resize crop flip antialias mode layout",
    "Map": "f",
    "Normalize": "column mean std",
    "Nullable": "column",
    "Pad": "column length value",
    "Ragged": "column",
    "Reinterpret": "column dtype",
    "Rename": "old new",
    "Stack": "columns into",
}


def refuse_newer_features(spec: ReadSpec) -> None:
    """For a loader that has found its server to be of the first release."""
    found = [*_newer_arguments(spec.shuffle), *_newer_arguments(spec.data)]
    found += ["a named Mix"] if source_names(spec.data) else []
    for dataset in datasets_of(spec.data):
        found += _newer_in(dataset)
    if found:
        raise Error(
            f"This loader uses {', '.join(dict.fromkeys(found))}, which needs a newer server. "
            "Upgrade Batchwire there."
        )


def changed_arguments(description: object) -> dict[str, object]:
    """The arguments of a dataclass that differ from their defaults."""
    fields = [field for field in dataclasses.fields(description) if field.init]  # type: ignore[arg-type]
    given = {field: getattr(description, field.name) for field in fields}
    return {field.name: value for field, value in given.items() if not _is_default(field, value)}


def _is_default(field: dataclasses.Field, value: object) -> bool:
    return type(value) is type(field.default) and value == field.default


def _newer_in(dataset: Dataset) -> Iterator[str]:
    if dataset.pack and (len(dataset.pack.columns) > 1 or isinstance(dataset.pack.separator, dict)):
        yield "a Pack of several columns"
    for op in dataset.ops:
        if isinstance(getattr(op, "column", None), tuple):
            yield f"{type(op).__name__} on a list of columns"
        if callable(getattr(op, "f", None)):
            yield "a callable Map on a shared server"
    for description in dataset, dataset.pack, *dataset.ops:
        yield from _newer_arguments(description)


def _newer_arguments(description: object) -> Iterator[str]:
    if description is None:
        return
    kind = type(description).__name__
    if kind not in _FIRST_ARGUMENTS:
        yield f"ops.{kind}"
        return
    for name in changed_arguments(description):
        if name not in _FIRST_ARGUMENTS[kind].split():
            yield "split, select or weights" if name == "_choices" else f"{kind}({name}=...)"
