"""The one place that answers "is this the same dataset?".

Saved states and running jobs hold these hashes, so the spelling of what goes into them can never change.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchwire import DataError, Dataset, Pack, ops
from batchwire._shared.columns import Column, Kind
from batchwire._shared.dataset import Condition
from batchwire._shared.position import short_hash
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.engine.datasets.census import Census
from batchwire_server.engine.datasets.open_dataset import OpenDataset, OpenFiles
from batchwire_server.formats import Reader
from batchwire_server.order.v1.mixing import whole_weights

FILES_CHANGED = (
    "The dataset's files have changed or been removed since it was opened, or this replica sees other copies "
    "of them, or cannot tell them from files added since. To go on with the new files, make a new loader. To "
    "keep one snapshot whatever arrives, read from a manifest that `batchwire index` wrote."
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
    datasets: Sequence[OpenDataset], weights: Sequence[float] | None, rows: int
) -> dict[str, str]:
    """What a saved state must match. Copies of the data share it, whatever is done to the rows by ops."""
    specs = [dataset.spec for dataset in datasets]
    parts: dict[str, object] = {
        "data": [d.files.fingerprint if d.files else _length_hash(d) for d in datasets],
        "filter": [sorted(map(_spelt_clause, spec.filter or ())) for spec in specs],
        "pack": [spec.pack and _spelt_pack(spec.pack) for spec in specs],
        "weights": [whole_weights(weights), rows] if weights else None,
    }
    # All that a state can know of a Python object, besides its length.
    if objects := [_columns_hash(dataset.source.columns) for dataset in datasets if not dataset.files]:
        parts["columns"] = objects
    return {name: short_hash(part) for name, part in parts.items()}


def identify(
    datasets: Sequence[OpenDataset], fingerprint: Mapping[str, str], code: Sequence[str], census: Census
) -> Identity:
    """`code` identifies each piece of Python that the datasets run."""
    versions = [_versions_hash(d.files.inventory) if d.files else _length_hash(d) for d in datasets]
    definitions = [_spelt_definition(dataset.spec, dataset.columns) for dataset in datasets]
    return Identity(short_hash(versions), short_hash([fingerprint, definitions, code]), census)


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
    described = pins, paths, files.fingerprint, files.reader.columns, spec.filter, spec.pack
    return hashlib.sha256(repr(described).encode()).digest()


def _versions_hash(inventory: Inventory) -> str:
    """Paths are left out, since replicas may see copies that keep their mtimes."""
    return _compact_hash([(file.size, file.version) for file in inventory.files()])


def _compact_hash(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _length_hash(indexable: OpenDataset) -> str:
    return short_hash(["indexable", indexable.source.layout.rows])


def _columns_hash(columns: Sequence[Column]) -> str:
    return short_hash([[column.name, _spelt_type(column)] for column in columns])


def _spelt_type(column: Column) -> str:
    """Not `Column.describe`, whose wording is free to change."""
    if column.kind is Kind.ARROW:
        return str(column.arrow_type)
    axes = ", ".join("?" if size < 0 else str(size) for size in column.shape)
    return f"{column.dtype}[{axes}]" if axes else str(column.dtype)


def _spelt_definition(spec: Dataset, columns: Sequence[Column]) -> list[Any]:
    return [spec.columns, list(map(_spelt_op, spec.ops)), spec.on_error, _columns_hash(columns)]


def _spelt_clause(clause: Sequence[Condition]) -> list[list[str]]:
    return sorted([column, operator, _spelt(value)] for column, operator, value in clause)


def _spelt_pack(pack: Pack) -> list[Any]:
    return [pack.column, pack.length, pack.stride or pack.length, pack.separator]


def _spelt_op(op: ops.Op) -> list[Any]:
    """Defaults are left out, so that a release which adds an argument still recognises running jobs."""
    given = {field: repr(getattr(op, field.name)) for field in dataclasses.fields(op)}
    return [type(op).__name__, {f.name: text for f, text in given.items() if text != repr(f.default)}]


def _spelt(value: Any) -> str:
    if isinstance(value, tuple):
        return json.dumps(sorted(map(_spelt, value)))
    return f"{type(value).__name__} {value}"
