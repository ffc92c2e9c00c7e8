"""The one place that answers "is this the same dataset?".

Saved states hold the fingerprints, so the spelling of what goes into those can never change. A digest
lives only as long as a job, whose replicas all speak one protocol.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchwire import DataError, Dataset, ops
from batchwire._shared.columns import Column, Kind
from batchwire._shared.data.batching import grouping_columns
from batchwire._shared.data.choices import Choice, Listed, Slice, Split, Weighing
from batchwire._shared.data.context import reach_of
from batchwire._shared.data.dataset import batching_of, choices_of, rules_of
from batchwire._shared.data.filters import Condition
from batchwire._shared.data.shares import weight_units
from batchwire._shared.position import short_hash
from batchwire_server.base.limits import KIB
from batchwire_server.base.source import Wrapper
from batchwire_server.discovery.inventory import Inventory
from batchwire_server.engine.datasets.file_set import FileSet
from batchwire_server.engine.datasets.open_dataset import OpenDataset, OpenFiles
from batchwire_server.formats import OpenContext, Reader
from batchwire_server.selection import scans
from batchwire_server.storage import File

SAMPLED_SHARDS, SAMPLE_BYTES = 128, 4 * KIB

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
    definition: str
    """A hash of all else that decides the batches."""
    file_set: FileSet

    @classmethod
    def parse(cls, digest: str, file_keys: bytes) -> "Identity":
        try:
            versions, definition, file_set = digest.split(".", 2)
            return cls(versions, definition, FileSet.parse(file_set, file_keys))
        except ValueError:
            raise DataError("The digest is not one that a server gave. Open the dataset again.") from None

    @property
    def digest(self) -> str:
        return f"{self.versions}.{self.definition}.{self.file_set}"

    def require(self, found: "Identity") -> None:
        if found.versions != self.versions:
            raise DataError(FILES_CHANGED)
        if found.definition != self.definition:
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
        "contents": [dataset.contents for dataset in datasets],
        "filter": [
            _spelt_selection(spec) + _spelt_batching(d) for spec, d in zip(specs, datasets, strict=True)
        ],
        "pack": list(map(_spelt_pack, datasets)),
        "weights": [units, rows] if weights else datasets[0].weights_hash,
    }
    # All that a state can know of a Python object, besides its length.
    if objects := [columns_hash(dataset.source.columns) for dataset in datasets if not dataset.files]:
        parts["columns"] = objects
    return {name: short_hash(part) for name, part in parts.items()}


def source_fingerprint(dataset: OpenDataset) -> str:
    """What one name of a named mix must keep through a remix, besides its contents."""
    parts = fingerprint([dataset], None, 0)
    return short_hash({name: part for name, part in parts.items() if name != "contents"})


def block_key(name: str, dataset: OpenDataset) -> str:
    """Sources that filter the same files take their blocks in step, so that they can share each read."""
    return dataset.files.fingerprint if dataset.files and dataset.spec.filter else name


def identify(
    datasets: Sequence[OpenDataset],
    fingerprint: Mapping[str, str],
    code: Sequence[str],
    file_set: FileSet,
    names: Sequence[str],
) -> Identity:
    """`code` identifies each piece of Python that the datasets run, and `names` are a named mix's."""
    versions = [_versions_hash(d.files.inventory) if d.files else _length_hash(d) for d in datasets]
    definitions = [_spelt_definition(dataset.spec, dataset.columns) for dataset in datasets]
    return Identity(short_hash(versions), short_hash([fingerprint, definitions, code, *names]), file_set)


def identify_iterable(spec: Dataset, code: Sequence[str], file_set: FileSet) -> Identity:
    return Identity("", short_hash([_spelt_definition(spec, ()), code]), file_set)


def files_fingerprint(inventory: Inventory, stored: Reader) -> str:
    """`stored` has no filter or pack."""
    groups = {
        name: [(shard.entry.name, shard.entry.file.size, shard.content_hash) for shard in shards]
        for name, shards in inventory.groups.items()
    }
    parts: list[object] = [stored.format, groups, stored.layout.section_rows.tolist()]
    if any(deleted := [shard.header.get("deleted") for shard in stored.shards]):
        parts.append(deleted)
    return _compact_hash([*parts, stored.classes.change] if stored.classes.change else parts)


def contents_sample(inventory: Inventory, context: OpenContext) -> str:
    """A hash of some shards' middles and ends, which shows a rewrite that kept a size and a header."""
    files = [shard.entry.file for name in sorted(inventory.groups) for shard in inventory.groups[name]]
    files = files[:: -(-len(files) // SAMPLED_SHARDS) or 1]
    remote = all(file.remote for file in files)

    def sample(file: File) -> str:
        if (found := context.memos.get(("sample", file))) is None:
            length = min(file.size, SAMPLE_BYTES)
            starts = {(file.size - length) // 2, file.size - length}
            pieces = (context.storage.read(file, start, length).tobytes() for start in sorted(starts))
            found = hashlib.sha256(b"".join(pieces) if length else b"").hexdigest()
            context.memos.put(("sample", file), found, KIB)
        return found

    def sample_all() -> bytes:
        context.progress.begin("sampling shards", len(files))
        return _compact_hash(
            context.storage.parallel_map(sample, files, context.progress, remote=remote)
        ).encode()

    if any(file.on_disk for file in files):
        return sample_all().decode()
    # An object's ETag changes with its bytes, so a manifest or the disk cache can spare the requests.
    pins = [(file.uri, file.size, file.version) for file in files]
    context = replace(context, manifest_scans=inventory.scans)
    return scans.remembered(context, ("contents", pins), np.zeros(0), sample_all).decode("ascii", "replace")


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
    chosen = (
        files.reader.columns,
        respelt,
        _spelt_selection(spec),
        spec.pack,
        spec.context,
        spec.classes,
        rules_of(spec),
    )
    described = pins, paths, facts, _mappings(inventory), vouched, files.fingerprint, chosen
    return hashlib.sha256(repr(described).encode()).digest()


def _versions_hash(inventory: Inventory) -> str:
    """Paths are left out, since replicas may see copies that keep their mtimes."""
    return _compact_hash([*((file.size, file.version) for file in inventory.files()), *_mappings(inventory)])


def _mappings(inventory: Inventory) -> list[str]:
    """The schemas of tables with column mapping, which say which stored column each name stands for."""
    headers = (shard.header for shards in inventory.groups.values() for shard in shards)
    return list(dict.fromkeys(header["table"] for header in headers if "mapping" in header))


def _compact_hash(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _length_hash(indexable: OpenDataset) -> str:
    source = indexable.source
    while isinstance(source, Wrapper):
        source = source.inner
    return short_hash(["indexable", source.layout.rows])


def columns_hash(columns: Sequence[Column]) -> str:
    return short_hash([[column.name, _spelt_type(column)] for column in columns])


def _spelt_type(column: Column) -> str:
    """Not `Column.describe`, whose wording is free to change."""
    if column.kind is Kind.ARROW:
        return str(column.arrow_type)
    axes = ", ".join("?" if size < 0 else str(size) for size in column.shape)
    return f"{column.dtype}[{axes}]" if axes else str(column.dtype)


def _spelt_definition(spec: Dataset, columns: Sequence[Column]) -> list[Any]:
    spelt = [spec.columns, list(map(_spelt_op, spec.ops)), spec.on_error, columns_hash(columns)]
    pack = spec.pack
    return [*spelt, repr((pack.pads, pack.positions, pack.segments) if pack else spec.context)]


def _spelt_clause(clause: Sequence[Condition]) -> list[list[str]]:
    return sorted([column, operator, _spelt(value)] for column, operator, value in clause)


def _spelt_selection(spec: Dataset) -> list[Any]:
    """Of a context's offsets only the furthest count: like ops, the others do not change which row is
    which."""
    spelt = [*sorted(map(_spelt_clause, spec.filter or ())), *map(_spelt_choice, choices_of(spec))]
    context = spec.context
    return [*spelt, {"context": [*reach_of(context), context.by, context.edges]}] if context else spelt


def _spelt_batching(dataset: OpenDataset) -> list[Any]:
    if (batching := batching_of(dataset.spec)) is None:
        return []
    scanned = dataset.files.batch_keys.hash if dataset.files and dataset.files.batch_keys else ""
    return [
        {"batching": [batching.rows, batching.budget, batching.length, grouping_columns(batching), scanned]}
    ]


def _spelt_choice(choice: Choice) -> dict[str, Any]:
    match choice:
        case Split(shares, part, seed, by, exact):
            return {"split" if by or exact else "split by shard": [list(shares), part, seed, by]}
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
    return [type(op).__name__, [repr(getattr(op, field.name)) for field in dataclasses.fields(op)]]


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
