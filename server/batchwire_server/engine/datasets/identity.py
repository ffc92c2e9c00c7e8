"""The one place that answers "is this the same dataset?".

Saved states and running jobs hold these hashes, so the spelling of what goes into them can never change.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchwire import DataError, Dataset, ops
from batchwire._shared.columns import Column, Kind
from batchwire._shared.data.choices import Choice, Listed, Slice, Split, Weighing
from batchwire._shared.data.dataset import Condition, choices_of, rules_of
from batchwire._shared.data.shares import weight_units
from batchwire._shared.position import short_hash
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.engine.datasets.census import Census
from batchwire_server.engine.datasets.chosen_source import ChosenSource
from batchwire_server.engine.datasets.open_dataset import OpenDataset, OpenFiles
from batchwire_server.formats import Reader

FILES_CHANGED = (
    "The dataset's files have changed or been removed since it was opened, or this replica sees other copies "
    "of them, or cannot tell them from files added since. Or its name now stands for others. To go on with "
    "the new files, make a new loader. To keep one snapshot whatever arrives, read from a manifest that "
    "`batchwire index` wrote."
)
DEFINITION_CHANGED = (
    "The dataset's definition has changed since it was opened: this server has the same files, but another "
    "format, columns, filter, pack, ops or Python code for them. Restore the server's config and code, or "
    "make a new loader to read the dataset as it is defined now."
)


@dataclass(frozen=True)
class Identity:
    """What a running job must find again on every replica. It travels as a plan's `digest`."""

    versions: str
    """A hash of every file's size and version."""
    definition: str | None = None
    """A hash of all else that decides the batches. None for a job that a 0.1 server opened."""
    census: Census | None = None

    @classmethod
    def parse(cls, digest: str) -> "Identity":
        versions, dot, rest = digest.partition(".")
        if not dot:
            return cls(versions)
        definition, _, census = rest.partition(".")
        try:
            return cls(versions, definition, Census.parse(census))
        except ValueError:
            raise DataError("The digest is not one that a server gave. Open the dataset again.") from None

    @property
    def digest(self) -> str:
        return f"{self.versions}.{self.definition}.{self.census}"

    def require(self, found: "Identity") -> None:
        if found.versions != self.versions:
            raise DataError(FILES_CHANGED)
        if self.definition not in (None, found.definition):
            raise DataError(DEFINITION_CHANGED)


def fingerprint(
    datasets: Sequence[OpenDataset], weights: Sequence[float] | None, rows: int, names: Sequence[str] = ()
) -> dict[str, str]:
    """What a saved state must match. Copies of the data share it, whatever is done to the rows by ops."""
    units: list[Any] = weight_units(weights or ())
    if names:  # whose order in their dict means nothing
        by_name = sorted(range(len(names)), key=names.__getitem__)
        datasets, units = [datasets[n] for n in by_name], [[names[n], units[n]] for n in by_name]
    specs = [dataset.spec for dataset in datasets]
    parts: dict[str, object] = {
        "data": [d.files.fingerprint if d.files else _length_hash(d) for d in datasets],
        "filter": [_spelt_selection(spec) for spec in specs],
        "pack": list(map(_spelt_pack, datasets)),
        "weights": [units, rows] if weights else datasets[0].weights_hash,
    }
    # All that a state can know of a Python object, besides its length.
    if objects := [_columns_hash(dataset.source.columns) for dataset in datasets if not dataset.files]:
        parts["columns"] = objects
    return {name: short_hash(part) for name, part in parts.items()}


def source_fingerprint(dataset: OpenDataset) -> str:
    """What one name of a named mix must keep through a remix."""
    return short_hash(fingerprint([dataset], None, 0))


def block_key(name: str, dataset: OpenDataset) -> str:
    """Sources that filter the same files take their blocks in step, so that they can share each read."""
    return dataset.files.fingerprint if dataset.files and dataset.spec.filter else name


def identify(
    datasets: Sequence[OpenDataset],
    fingerprint: Mapping[str, str],
    code: Sequence[str],
    census: Census,
    names: Sequence[str],
) -> Identity:
    """`code` identifies each piece of Python that the datasets run, and `names` are a named mix's."""
    versions = [_versions_hash(d.files.inventory) if d.files else _length_hash(d) for d in datasets]
    definitions = [_spelt_definition(dataset.spec, dataset.columns) for dataset in datasets]
    return Identity(short_hash(versions), short_hash([fingerprint, definitions, code, *names]), census)


def identify_iterable(spec: Dataset, code: Sequence[str], census: Census) -> Identity:
    return Identity("", short_hash([_spelt_definition(spec, ()), code]), census)


def files_fingerprint(inventory: Inventory, stored: Reader) -> str:
    """`stored` has no filter or pack."""
    groups = {
        name: [(shard.entry.name, shard.entry.file.size, shard.content_hash) for shard in shards]
        for name, shards in inventory.groups.items()
    }
    return _compact_hash([stored.format, groups, stored.layout.section_rows.tolist()])


def rows_key(spec: Dataset, files: OpenFiles) -> bytes:
    """Equal for requests for the same rows of the same files, however spelt. Those share cached blocks."""
    # The ctime shows a rewrite that kept its size and mtime, so that a new job gets none of the old blocks.
    pins = [(file.uri, file.version, file.inode, file.ctime_ns) for file in files.inventory.files()]
    paths = [shard.entry.path for shard in files.reader.shards]
    # A manifest may say anything of its files, so what it leads to is shared only with its own readers.
    inventory = files.inventory
    vouched = inventory.checksum if inventory.scans or inventory.format.scans else ""
    facts = [shard.header.get("partition") for shard in files.reader.shards]
    respelt = [name for name in spec.columns or () if name not in {c.name for c in files.reader.columns}]
    chosen = files.reader.columns, respelt, _spelt_selection(spec), spec.pack, spec.classes, rules_of(spec)
    described = pins, paths, facts, vouched, files.fingerprint, chosen
    return hashlib.sha256(repr(described).encode()).digest()


def _versions_hash(inventory: Inventory) -> str:
    """Paths are left out, since replicas may see copies that keep their mtimes."""
    return _compact_hash([(file.size, file.version) for file in inventory.files()])


def _compact_hash(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _length_hash(indexable: OpenDataset) -> str:
    source = indexable.source
    while isinstance(source, ChosenSource):
        source = source.whole
    return short_hash(["indexable", source.layout.rows])


def _columns_hash(columns: Sequence[Column]) -> str:
    return short_hash([[column.name, _spelt_type(column)] for column in columns])


def _spelt_type(column: Column) -> str:
    """Not `Column.describe`, whose wording is free to change."""
    if column.kind is Kind.ARROW:
        return str(column.arrow_type)
    axes = ", ".join("?" if size < 0 else str(size) for size in column.shape)
    return f"{column.dtype}[{axes}]" if axes else str(column.dtype)


def _spelt_definition(spec: Dataset, columns: Sequence[Column]) -> list[Any]:
    spelt = [spec.columns, list(map(_spelt_op, spec.ops)), spec.on_error, _columns_hash(columns)]
    pack = spec.pack
    return [*spelt, repr((pack.pads, pack.positions, pack.segments))] if pack else spelt


def _spelt_clause(clause: Sequence[Condition]) -> list[list[str]]:
    return sorted([column, operator, _spelt(value)] for column, operator, value in clause)


def _spelt_selection(spec: Dataset) -> list[Any]:
    return [*sorted(map(_spelt_clause, spec.filter or ())), *map(_spelt_choice, choices_of(spec))]


def _spelt_choice(choice: Choice) -> dict[str, Any]:
    match choice:
        case Split(shares, part, seed, by):
            return {"split": [list(shares), part, seed, by]}
        case Slice(start, stop, step):
            return {"slice": [start or 0, stop, step or 1]}
        case Weighing(column, balance):
            return {"balance" if balance else "weights": column}
        case Listed(data):
            return {"rows": hashlib.sha256(data).hexdigest()}
    return {"filter": sorted(map(_spelt_clause, choice.filter))}


def _spelt_pack(dataset: OpenDataset) -> list[Any] | None:
    """Pads and marks are left out: like ops, they change what a row holds, and not which row it is."""
    if not (dataset.files and (packed := dataset.files.selection.packed)):
        return None
    pack = packed.pack
    separator = pack.separators if isinstance(pack.separator, dict) else pack.separator
    spelt = [pack.column, pack.length, pack.stride or pack.length, separator]
    if pack.split:
        return spelt if packed.remainder == "drop" else [*spelt, packed.remainder]
    return [
        *spelt,
        "whole, or left out" if pack.overlong == "drop" and packed.overlong_documents else "whole",
    ]


def _spelt_op(op: ops.Op) -> list[Any]:
    """Defaults are left out, so that a release which adds an argument still recognises running jobs."""
    given = {field: repr(getattr(op, field.name)) for field in dataclasses.fields(op)}
    return [type(op).__name__, {f.name: text for f, text in given.items() if text != repr(f.default)}]


def _spelt(value: Any) -> str:
    if isinstance(value, tuple) and set(map(type, value)) == {int}:
        return _spelt_integers(value)
    if isinstance(value, tuple):
        return json.dumps(sorted(map(_spelt, value)))
    return f"{type(value).__name__} {value}"


@functools.lru_cache(1)
def _spelt_integers(values: tuple[int, ...]) -> str:
    """What `_spelt` would give, but sooner: a filter may list a million ids, and an opening asks twice."""
    return '["int ' + '", "int '.join(sorted(map(str, values))) + '"]'
