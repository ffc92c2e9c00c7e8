"""A Delta table's live files, its schema and its partition values, as the deltalake library finds them.

The library is shown a private copy of the log. So every byte comes through `Storage`, with its credentials
and the caller's grant, and nothing can write to the table.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from batchwire import DataError
from batchwire._shared.errors import require
from batchwire_server.base import temporary
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.progress import Cancelled
from batchwire_server.formats import OpenContext, SourceFiles
from batchwire_server.formats.row_groups.header import schema_to_text, without_values
from batchwire_server.storage import Entry
from batchwire_server.storage.globs import natural_order
from batchwire_server.storage.streams import StoredFile

deltalake = require("deltalake", extra="delta", purpose="Reading the log")

_LOG_FILE = re.compile(r"([0-9]{20})\.(?:json|(checkpoint)(?:\.[0-9a-f.-]+)?\.(?:parquet|json))")
_HARMLESS_FEATURES = {
    "columnMapping",  # checked by its mode
    "deletionVectors",  # checked file by file
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}


class _Table(NamedTuple):
    schema: str
    partitions: dict[str, str]
    """For each live file's name, the JSON of its partition values."""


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
        self._log = root + "_delta_log"
        self._commits = [
            entry for entry, match in versions.items() if match[1] > max(checkpoints, default="")
        ]

    def live(self, candidates: Sequence[Entry]) -> list[Entry]:
        """Of a folder, all that the log lists there. Of a glob, those that it matches."""
        found, context, key = self._found, self._context, ("delta", tuple(self._files))
        if (table := context.memos.get(key)) is None:
            table = self._read()
            context.memos.put(key, table, KIB + 256 * len(table.partitions))
        listed, below, live = {entry.name: entry for entry in candidates}, found.root[len(self._root) :], []
        for path, partition in table.partitions.items():
            name = path.removeprefix(below)
            if path.startswith(below) and (name in listed or found.is_folder):
                entry = listed.get(name) or self._unlisted(name)
                live.append(entry._replace(facts=(("table", table.schema), ("partition", partition))))
        if not live:
            raise DataError(
                f"The Delta table {self._root!r} has no live files in {found.root!r}, so no rows."
            )
        return [live[number] for number in natural_order([entry.name for entry in live])]

    def _unlisted(self, name: str) -> Entry:
        """It is newer than the listing, or lies in a folder that listings pass over."""
        path = self._found.root + name
        if (file := self._context.storage.stat(path, self._context.access)) is None:
            raise self._refusal(
                f"its log lists {path!r}, which is missing", "Finish the copy, or restore the file."
            )
        return Entry(file, path, name)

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
                    self._check_features(table)
                    schema = pa.schema(table.schema().to_arrow())
                    actions = pa.table(table.get_add_actions(flatten=True))
                    keys = table.metadata().partition_columns
            except (DataError, Cancelled):
                raise
            except Exception as error:  # the library raises plain ones too
                cause = self._cause(error, folder)
                raise self._refusal(f"its log cannot be read ({cause})", "Is it whole?") from error
        paths = [unquote(path) for path in actions["path"].to_pylist()] if len(actions) else []
        if outside := [path for path in paths if "://" in path or path[:1] == "/" or ".." in path.split("/")]:
            raise self._refusal(f"it has files elsewhere, such as {outside[0]!r}", "Make a deep clone of it.")
        values = {key: actions[f"partition.{key}"].cast(pa.string()).to_pylist() for key in keys if paths}
        partitions = [
            json.dumps({key: texts[row] for key, texts in values.items()}) for row in range(len(paths))
        ]
        return _Table(schema_to_text(schema), dict(zip(paths, partitions, strict=True)))

    def _cause(self, error: Exception, folder: str) -> str:
        """The library's message, with the table's own paths. It may quote the log, which holds some cells."""
        texts = re.split(rf"{re.escape(folder)}/?([\w/.-]*)", str(error))  # every second one is a path
        return "".join(self._root + text if n % 2 else without_values(text) for n, text in enumerate(texts))[
            :500
        ]

    def _copy_to(self, log: Path) -> None:
        context, files = self._context, self._files
        sidecars = []
        if any(_LOG_FILE.fullmatch(entry.name) and "-" in entry.name for entry in files):  # a v2 checkpoint
            sidecars = context.storage.find(f"{self._log}/_sidecars/", context.access, context.progress)
        log.mkdir()
        (log / "_sidecars").mkdir()

        def copy(entry: Entry) -> None:
            with (log / ("_sidecars" if entry in sidecars else "") / entry.base_name).open("wb") as target:
                stored = StoredFile(context.storage, entry.file)
                while target.write(stored.read_buffer(8 * MIB)) == 8 * MIB:
                    context.progress.advance(0)

        context.progress.begin("reading the table's log", len(files) + len(sidecars))
        context.storage.parallel_map(
            copy, [*files, *sidecars], context.progress, remote=not self._root.startswith("/")
        )

    def _check_features(self, table: Any) -> None:
        features = set(table.protocol().reader_features or ())
        if unknown := features - _HARMLESS_FEATURES:
            raise self._refusal(f"it needs the reader feature {min(unknown)}", "Export it as plain parquet.")
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise self._refusal("it uses column mapping", "Export it as plain parquet.")
        if "deletionVectors" in features and self._has_deletion_vectors(table):
            advice = "Rewrite its files without them: REORG TABLE ... APPLY (PURGE)."
            raise self._refusal("it has deletion vectors, which hide rows of its files", advice)

    def _has_deletion_vectors(self, table: Any) -> bool:
        """Only the log was copied, so a vector that lies in a file of its own fails to load."""
        try:
            return len(pa.table(table.deletion_vectors())) > 0
        except Exception:
            return True

    def _refusal(self, cause: str, advice: str) -> DataError:
        return DataError(f"The Delta table {self._root!r} cannot be read: {cause}. {advice}")
