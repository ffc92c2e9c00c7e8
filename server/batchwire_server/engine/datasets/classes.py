"""Which numberings of classes a dataset's batches have, and the one that a plan gives."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from batchwire import DataError, Dataset, Denied, ops
from batchwire._shared import checks as check
from batchwire._shared.data.dataset import rules_of
from batchwire._shared.data.rules import Rules
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.engine.datasets.catalog import selecting_columns
from batchwire_server.engine.datasets.open_dataset import OpenDataset, OpenFiles
from batchwire_server.formats import OpenContext
from batchwire_server.formats.classes import Classes, FieldPath, Numbering, clash, merged

Numberings = dict[FieldPath, Numbering]
_USUAL = (("label",), ("labels",))


def visible_classes(dataset: OpenDataset, filterable: Collection[str] | None) -> Numberings:
    """An operator's Map may hide any column but those that it lists. Any other Map is taken to hand all
    on."""
    assert dataset.files
    labels = dataset.files.selection.stored.classes.columns
    return served_classes(dataset.spec, dataset.files, () if filterable is None else labels - set(filterable))


def served_classes(spec: Dataset, files: OpenFiles, hidden: Collection[str] = ()) -> Numberings:
    """Those of the columns that are read, under the names that the ops leave them."""
    read = {column.name for column in files.reader.columns}
    found = {
        path: names
        for path, names in files.selection.stored.classes.numberings.items()
        if names and path[0] in read and path[0] not in hidden
    }
    for op in spec.ops:
        if isinstance(op, ops.Rename):
            found = {(op.new, *p[1:]) if p[0] == op.old else p: names for p, names in found.items()}
        elif isinstance(op, ops.Lookup | ops.Hash):
            found = {
                path: names for path, names in found.items() if path[0] not in check.names("", op.column)
            }
    return found


def require_classes(spec: Dataset, stored: Classes) -> None:
    if spec.classes and not stored.numberings:
        raise DataError(
            "`classes` numbers class folders and Hugging Face's ClassLabel columns, and this dataset has "
            "neither. Leave it out. To number a column's own values, use ops.Lookup."
        )


def refuse_renumbering(name: str, named: Dataset, inventory: Inventory, context: OpenContext) -> None:
    """An operator's filter or ops would choose and show other rows if a caller changed the numbers."""
    stored = inventory.open(replace(context, rules=Rules.V1))  # under which shards may disagree
    labels, selecting = stored.classes.columns, selecting_columns(named)
    selects = any(read == label or read.startswith(label + ".") for read in selecting for label in labels)
    withheld = named.columns and not (labels and labels.issubset(named.columns))
    reads_numbers = any(isinstance(op, ops.Map | ops.Lookup | ops.Hash | ops.FillNull) for op in named.ops)
    if selects or withheld or reads_numbers:
        raise Denied(
            f"The server's definition of dataset {name!r} rests on how its classes are numbered, or hides "
            "them. Leave `classes` out, or ask its operator to set it."
        )


def common_classes(
    specs: Sequence[Dataset], served: Sequence[Numberings], titles: Sequence[str]
) -> list[str]:
    """What `loader.classes` gives for one dataset or a mix, whose datasets must agree."""
    by_field: dict[FieldPath, dict[int, Numbering]] = {}
    for number, numberings in enumerate(served):
        for path, names in numberings.items():
            by_field.setdefault(path, {})[number] = names
    # A Map may yet bring columns of different names together.
    if all(len(numberings) <= 1 for numberings in served) and by_field:
        by_field = {min(by_field): {n: names for each in by_field.values() for n, names in each.items()}}
    common: Numberings = {}
    for path, by_dataset in by_field.items():
        longest, conflict = merged(by_dataset)
        if not conflict:
            common[path] = longest
        elif min(map(rules_of, specs)) > Rules.V1:
            first, second, how = conflict
            message = clash(f"In the mix, datasets {titles[first]}", titles[second], how, path)
            raise DataError(f"{message} Do the same for each of them.")
    fixed = {names for names in common.values() if any(names == spec.classes for spec in specs)}
    for candidates in fixed, set(common.values()), {common[path] for path in _USUAL if path in common}:
        if len(candidates) == 1:
            # A folder's name need not be UTF-8, but a message's string must.
            return [name.encode(errors="backslashreplace").decode() for name in candidates.pop()]
    return []
