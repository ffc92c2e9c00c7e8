"""The one place that answers "is this the same dataset?".

Saved states and running jobs hold these hashes, so the spelling of what goes into them can never change.
"""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchwire import DataError, Dataset, ops
from batchwire._shared.columns import Column
from batchwire_server.engine.datasets.census import Census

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


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def fingerprint(datasets: Sequence[Dataset], data: Sequence[str], weights: Any) -> dict[str, str]:
    """What a saved state must match. `data` has each dataset's own hash of its shards."""
    filters = [
        sorted(
            sorted([column, op, _spelt(value)] for column, op, value in clause) for clause in d.filter or ()
        )
        for d in datasets
    ]
    packs = [
        d.pack and [d.pack.column, d.pack.length, d.pack.stride or d.pack.length, d.pack.separator]
        for d in datasets
    ]
    parts = {"data": list(data), "filter": filters, "pack": packs, "weights": weights}
    return {name: short_hash(part) for name, part in parts.items()}


def definition(dataset: Dataset, columns: Sequence[Column], code: Sequence[str]) -> str:
    """A hash of what becomes of a dataset's rows. `code` identifies each piece of Python that it runs."""
    spelt_ops = [_spelt_op(op) for op in dataset.ops]
    return short_hash([dataset.columns, spelt_ops, dataset.on_error, columns_hash(columns), list(code)])


def columns_hash(columns: Sequence[Column]) -> str:
    return short_hash([[column.name, column.describe()] for column in columns])


def _spelt_op(op: ops.Op) -> list[Any]:
    """Defaults are left out, so that a release which adds an argument still recognises running jobs."""
    given = {field: getattr(op, field.name) for field in dataclasses.fields(op)}
    return [type(op).__name__, {f.name: repr(value) for f, value in given.items() if value != f.default}]


def _spelt(value: Any) -> str:
    if isinstance(value, tuple):
        return json.dumps(sorted(map(_spelt, value)))
    return f"{type(value).__name__} {value}"
