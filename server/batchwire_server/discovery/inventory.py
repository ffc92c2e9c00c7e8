"""A dataset's shards as they were at one moment, and the hashes that identify them."""

import hashlib
import importlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

from batchwire_server.formats.reader import OpenContext, Reader, Shard
from batchwire_server.storage import File

WHOLE = ""
"""The name of the only group of shards, where the source is not parallel arrays."""
_MODULES = {
    "npy": "formats.numpy.npy",
    "npz": "formats.numpy.npz",
    "npy-files": "formats.numpy.npy_files",
    "parquet": "formats.parquet",
    **dict.fromkeys(["recordio", "insightface", "recordio-raw"], "formats.recordio"),
    "parallel": "discovery.pairing",
}


def module_of(format: str) -> ModuleType:
    """Imported on first use, so that a server starts quickly."""
    return importlib.import_module(f"batchwire_server.{_MODULES.get(format, format)}")


@dataclass(frozen=True)
class Inventory:
    format: str
    groups: dict[str, list[Shard]]
    """For parallel arrays, each column's shards, paired."""
    warnings: Sequence[str] = ()
    manifest: str | None = None
    """The path of the manifest that it came from."""

    def reader(self, context: OpenContext) -> Reader:
        if WHOLE in self.groups:
            reader: Reader = module_of(self.format).reader(self.groups[WHOLE], self.format, context)
        else:
            reader = module_of("parallel").reader(self.groups, self.format, context)
        reader.warnings = (*self.warnings, *reader.warnings)
        return reader

    def files(self) -> list[File]:
        return [
            file
            for name in sorted(self.groups)
            for shard in self.groups[name]
            for file in (shard.entry.file, *shard.companions)
        ]

    def fingerprint(self, reader: Reader) -> str:
        """Of the data, wherever it lies. Saved states hold it, so it can never change.

        `reader` has no filter or pack.
        """
        groups = {
            name: [(shard.entry.name, shard.entry.file.size, shard.digest) for shard in shards]
            for name, shards in self.groups.items()
        }
        return _hash([reader.format, groups, reader.layout.section_rows.tolist()])


def digest(files: Sequence[File]) -> str:
    """Of the pinned versions. Paths are left out, since replicas may see copies that keep their mtimes."""
    return _hash([(file.size, file.version) for file in files])


def _hash(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
