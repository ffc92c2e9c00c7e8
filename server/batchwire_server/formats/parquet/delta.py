"""A Delta table's live files, with their schema, partition values and deletion vectors, from deltalake.

The library is shown a private copy of the log. So every byte comes through `Storage`, with its credentials
and the caller's grant, and nothing can write to the table.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import DataError
from batchwire._shared.errors import require
from batchwire_server.base import temporary
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.progress import Cancelled
from batchwire_server.formats import OpenContext, SourceFiles
from batchwire_server.formats.parquet.deletion_vectors import Descriptor
from batchwire_server.formats.row_groups import column_mapping
from batchwire_server.formats.row_groups.header import PYARROW_ERRORS, schema_to_text, without_values
from batchwire_server.storage import Entry, File
from batchwire_server.storage.globs import natural_order
from batchwire_server.storage.streams import StoredFile

deltalake = require("deltalake", extra="delta", purpose="Reading the log")

_LOG_FILE = re.compile(r"([0-9]{20})\.(?:json|(checkpoint)(?:\.[0-9a-f.-]+)?\.(?:parquet|json))")
_SIDECAR = re.compile(r"\w[\w.-]*")
_DESCRIPTOR_FIELDS = ("storageType", "pathOrInlineDv", "offset", "sizeInBytes", "cardinality")
_HONOURED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}


class _Table(NamedTuple):
    facts: tuple[tuple[str, str], ...]
    """Items for the header of each of its shards."""
    partitions: dict[str, str]
    """For each live file's name, the JSON of its partition values."""
    vectors: dict[str, Descriptor]
    """For those that have deleted rows."""


class DeltaLog:
    """One version of one table: the latest that `log` has."""

    def __init__(self, root: str, log: Sequence[Entry], found: SourceFiles, context: OpenContext) -> None:
        self._root, self._found, self._context = root, found, context
        versions = {entry: match for entry in log if (match := _LOG_FILE.fullmatch(entry.name))}
        # The newest checkpoint may still be being written, so the one before it is kept too.
        checkpoints = sorted({match[1] for match in versions.values() if match[2]})
        self._files = [
            entry for entry, match in versions.items() if match[1] >= max(checkpoints[-2:-1], default="")
        ]
        found.changed_ns = max((entry.file.modified_ns for entry in self._files), default=0)
        self._remote = log[0].file.remote
        self._newest_checkpoint = max(checkpoints, default="")
        self._commits = [entry for entry, match in versions.items() if match[1] > self._newest_checkpoint]

    def live(self, candidates: Sequence[Entry]) -> list[Entry]:
        """Of a folder, all that the log lists there. Of a glob, those that it matches."""
        found, context, key = self._found, self._context, ("delta", tuple(self._files))
        if (table := context.memos.get(key)) is None:
            table = self._read()
            inline_bytes = sum(256 + len(vector.text) for vector in table.vectors.values())
            context.memos.put(key, table, KIB + 256 * len(table.partitions) + inline_bytes)
        listed, below = {entry.name: entry for entry in candidates}, found.root[len(self._root) :]
        names = {path: path.removeprefix(below) for path in table.partitions if path.startswith(below)}
        names = {path: name for path, name in names.items() if name in listed or found.is_folder}
        scattered = "mapping" in dict(table.facts) and not all("=" in path for path in table.partitions)
        if scattered and len(names) < len(table.partitions):
            raise self._refusal(
                "it uses column mapping, so its files lie in folders with random names, and this source "
                "reaches only some of them",
                "Name the table's own folder, and choose rows with `filter` and prune=True.",
            )
        deleted = self._deleted({path: table.vectors[path] for path in names if path in table.vectors})
        live = []
        for path, name in names.items():
            facts = (*table.facts, ("partition", table.partitions[path]))
            if path in deleted:
                facts += (("deleted", deleted[path]),)
            live.append((listed.get(name) or self._unlisted(name))._replace(facts=facts))
        if not live:
            raise DataError(
                f"The Delta table {self._root!r} has no live files in {found.root!r}, so no rows."
            )
        return [live[number] for number in natural_order([entry.name for entry in live])]

    def _deleted(self, vectors: dict[str, Descriptor]) -> dict[str, str]:
        """Load these files' vectors. Headers keep them whole, so a manifest outlives the vectors' files."""
        context, listed = self._context, {entry.path: entry.file for entry in self._found.entries}

        def load(name: str) -> str:
            vector, file = vectors[name], None
            try:
                if (path := vector.path(self._root)) is not None:
                    if not path.startswith(self._root) or ".." in path[len(self._root) :].split("/"):
                        raise self._elsewhere(path)
                    file = listed.get(path) or self._stat(path)
                if (text := context.memos.get(("deleted", vector, file))) is None:
                    text = vector.load(file, context.storage)
                    context.memos.put(("deleted", vector, file), text, KIB + len(text))
                return text
            except ValueError as error:
                cause = f"the deletion vector of {name!r} is damaged: {error}"
                raise self._refusal(cause, "Restore it, or copy the table again.") from error

        if not vectors:
            return {}
        context.progress.begin("reading deletion vectors", len(vectors))
        texts = context.storage.parallel_map(load, list(vectors), context.progress, remote=self._remote)
        return dict(zip(vectors, texts, strict=True))

    def _unlisted(self, name: str) -> Entry:
        """It is newer than the listing, or lies in a folder that listings pass over."""
        path = self._found.root + name
        return Entry(self._stat(path), path, name)

    def _stat(self, path: str) -> File:
        if (file := self._context.storage.stat(path, self._context.access)) is None:
            raise self._refusal(
                f"its log lists {path!r}, which is missing", "Finish the copy, or restore the file."
            )
        return file

    def _read(self) -> _Table:
        with temporary.folder() as folder:
            self._copy_to(Path(folder, "_delta_log"))
            for commit in self._commits:  # the library takes an empty one for a commit that changed nothing
                if (
                    commit.file.size < KIB
                    and not Path(folder, "_delta_log", commit.name).read_bytes().strip()
                ):
                    raise self._refusal(
                        f"its commit {commit.path!r} is empty, so the log is truncated",
                        "Restore that file, or remove it to read the version before.",
                    )
            try:
                with self._context.progress.computing("reading the table's log"):
                    table = deltalake.DeltaTable(folder)
                    features = set(table.protocol().reader_features or ())
                    if unknown := features - _HONOURED_FEATURES:
                        cause = f"it needs the reader feature {min(unknown)}"
                        raise self._refusal(cause, "Export it as plain parquet.")
                    facts = self._facts(table, features)
                    actions = pa.table(table.get_add_actions(flatten=True))
                    keys = table.metadata().partition_columns
            except (DataError, Cancelled):
                raise
            except Exception as error:  # the library raises plain ones too
                cause = self._cause(error, folder)
                raise self._refusal(f"its log cannot be read ({cause})", "Is it whole?") from error
        paths = [unquote(path) for path in actions["path"].to_pylist()] if len(actions) else []
        if outside := [path for path in paths if "://" in path or path[:1] == "/" or ".." in path.split("/")]:
            raise self._elsewhere(outside[0])
        values = {key: actions[f"partition.{key}"].cast(pa.string()).to_pylist() for key in keys if paths}
        partitions = [
            json.dumps({key: texts[row] for key, texts in values.items()}) for row in range(len(paths))
        ]
        vectors = self._vectors(paths, actions) if paths and "deletionVectors" in features else {}
        return _Table(facts, dict(zip(paths, partitions, strict=True)), vectors)

    def _facts(self, table: Any, features: set[str]) -> tuple[tuple[str, str], ...]:
        schema = pa.schema(table.schema().to_arrow())
        mode = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
        if mode == "none":
            return (("table", schema_to_text(schema)),)
        allowed = table.protocol().min_reader_version == 2 or "columnMapping" in features
        if not allowed or mode not in column_mapping.MODES:
            raise self._refusal(
                "it asks for a column mapping that its protocol does not have", "Export it as plain parquet."
            )
        return ("table", schema_to_text(column_mapping.keyed(schema, mode))), ("mapping", mode)

    def _vectors(self, paths: list[str], actions: pa.Table) -> dict[str, Descriptor]:
        columns = [f"deletion_vector.{field}" for field in _DESCRIPTOR_FIELDS]
        if columns[0] not in actions.column_names:
            cause = f"deltalake {deltalake.__version__} does not tell of its deletion vectors"
            raise self._refusal(cause, "Install deltalake 1.7 or later.")
        described = zip(paths, *(actions[column].to_pylist() for column in columns), strict=True)
        vectors = {path: Descriptor(*fields) for path, *fields in described if fields[0] is not None}
        if twice := [path for path, count in Counter(paths).items() if count > 1 and path in vectors]:
            raise self._refusal(f"its log lists {twice[0]!r} twice, with different rows", "Is it whole?")
        return vectors

    def _cause(self, error: Exception, folder: str) -> str:
        """The library's message, with the table's own paths. It may quote the log, which holds some cells."""
        texts = re.split(rf"{re.escape(folder)}/?([\w/.-]*)", str(error))  # every second one is a path
        return "".join(self._root + text if n % 2 else without_values(text) for n, text in enumerate(texts))[
            :500
        ]

    def _copy_to(self, log: Path) -> None:
        self._copy(self._files, log)
        wanted: set[str] = set()
        for name in (entry.name for entry in self._files if ".checkpoint." in entry.name):
            try:
                wanted |= _sidecars_of(log / name)
            except (*PYARROW_ERRORS, LookupError, TypeError, RecursionError) as error:
                if name.startswith(self._newest_checkpoint):
                    raise self._refusal(f"its checkpoint {name!r} is damaged", "Is it whole?") from error
                (log / name).unlink()
        # The library would follow such a path out of the private copy.
        if outside := [path for path in wanted if not _SIDECAR.fullmatch(path)]:
            cause = f"a checkpoint gives its sidecar's whole path, {min(outside)!r}, and not only its name"
            raise self._refusal(cause, "Write another checkpoint.")
        if wanted:
            sidecars = self._found.nearby(f"{self._root}_delta_log/_sidecars/")
            self._copy([entry for entry in sidecars if entry.name in wanted], log / "_sidecars")

    def _copy(self, entries: Sequence[Entry], folder: Path) -> None:
        context = self._context

        def copy(entry: Entry) -> None:
            with (folder / entry.base_name).open("wb") as target:
                stored = StoredFile(context.storage, entry.file)
                while target.write(stored.read_buffer(8 * MIB)) == 8 * MIB:
                    context.progress.advance(0)

        folder.mkdir()
        context.progress.begin("reading the table's log", len(entries))
        context.storage.parallel_map(copy, entries, context.progress, remote=self._remote)

    def _elsewhere(self, path: str) -> DataError:
        return self._refusal(f"it has files elsewhere, such as {path!r}", "Make a deep clone of it.")

    def _refusal(self, cause: str, advice: str) -> DataError:
        return DataError(f"The Delta table {self._root!r} cannot be read: {cause}. {advice}")


def _sidecars_of(checkpoint: Path) -> set[str]:
    """The files in which a v2 checkpoint keeps its actions. Its own name may be that of an older kind."""
    if checkpoint.suffix == ".json":
        with checkpoint.open("rb") as lines:
            actions = (json.loads(line) for line in lines if line.strip())
            sidecars = [action["sidecar"] for action in actions if "sidecar" in action]
    else:
        with pq.ParquetFile(checkpoint) as file:
            if "sidecar" not in file.schema_arrow.names:
                return set()
            sidecars = file.read(["sidecar"], use_threads=False)["sidecar"].drop_null().to_pylist()
    return {str(sidecar["path"]) for sidecar in sidecars if sidecar}
