"""Read: the bytes of the file that each row's path or URI names."""

import contextlib
import itertools
import os
import posixpath
import re
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from batchwire import DataError, Denied, NotFound, ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.columns.arrow_types import is_bytes, is_text
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, Destinations, RowContext
from batchwire_server.formats.files import LFS_ADVICE, LFS_MAGIC
from batchwire_server.ops.stage import BadCell, Binder, FileScope, OpInput, Stage, each
from batchwire_server.storage import Access, is_remote, is_uri, without_secrets
from batchwire_server.storage.local.reading import real_path
from batchwire_server.storage.stores import top_folder
from batchwire_server.storage.whole_files import WholeFiles

_SAMPLED_ROWS = 4
_WEB = ("http://", "https://")
_HUB_CACHE = re.compile(r"(.*/)snapshots/[0-9a-f]{40}/")


class ReadStage(Stage):
    """Reads all of a run's files at once. The engine has several runs under way, which is its read-ahead."""

    def __init__(self, op: ops.Read, given: OpInput) -> None:
        column, self._name = given.column(op.column), op.column
        if not _holds_paths(column):
            raise given.refuse(column, "it takes one path or URI a row, as text.")
        result = Column(op.into or op.column, Kind.ARROW, arrow_type=pa.large_binary())
        self.writes, self.lossy = (result.name,), result.name == op.column
        if not self.lossy:
            given.require_unused(result.name)
        self.columns = given.replacing(result) if self.lossy else (*given.columns, result)
        if given.scope is None:
            raise InvalidRequest("Read cannot open files here.")
        self._storage = given.scope.storage
        granted = Access() if given.place < given.scope.trusted_ops else given.scope.access
        self._root, self._query, self._access = _root_of(op, given.scope, granted)
        self.buckets = frozenset([top_folder(self._root)] if is_remote(self._root) else [])
        # `_spellings` keeps URIs under the root. Their redirects may lead anywhere within the grant.
        self._reach = granted if self.buckets else self._access
        self.read_bytes = 1
        for rows, context in itertools.islice(given.sample(), _SAMPLED_ROWS):
            with contextlib.suppress(BadRows):
                if self.apply(rows, context, {})[result.name][0].is_valid:
                    break

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        values = rows[self._name]
        cells = values.tolist() if isinstance(values, np.ndarray) else values.to_pylist()
        files = self._read(each(self._name, cells, self._spellings), context.progress)
        each(self._name, zip(cells, files, strict=True), lambda pair: self._check(*pair))
        edges = np.cumsum([0, *(0 if file is None else len(file) for file in files)])
        self.read_bytes = max(1, int(edges[-1]) // max(1, len(files)), self.read_bytes * 7 // 8)
        data = pa.allocate_buffer(int(edges[-1]))  # Arrow's pool reuses pages that malloc would unmap
        if present := [file for file in files if file is not None]:
            np.concatenate(present, out=np.frombuffer(data, np.uint8))
        valid = pa.array([file is not None for file in files], pa.bool_()).buffers()[1]
        buffers = [None if len(present) == len(files) else valid, pa.py_buffer(edges), data]
        return {**rows, self.writes[0]: pa.Array.from_buffers(pa.large_binary(), len(files), buffers)}

    def _spellings(self, cell: str | bytes | None) -> list[str]:
        """The paths that a cell may mean: first as it is written, and then as it would be on Windows."""
        if cell is None:
            return []
        text = os.fsdecode(cell)
        if not text or "\0" in text or len(text) > limits.PATH_CHARACTERS:
            raise BadCell("is empty, or is text that no path can be. Leave such rows out with a filter.")
        if text.startswith("file://"):
            with contextlib.suppress(NotFound):
                text = Access().absolute(text)
        escaped = quote if self._root.startswith(_WEB) else str
        paths = [
            path if path.startswith("/") or is_uri(path) else self._root + escaped(path)
            for path in (text, text.replace("\\", "/"))
        ]
        if self.buckets:  # whose keys are only text, so that dots must be resolved here
            scheme, mark, rest = paths[1].partition("://")
            paths[1] = paths[1] if text.startswith(_WEB) else scheme + mark + posixpath.normpath(rest)
            query = "" if is_uri(text) and "?" in text else self._query
            paths = [path + query for path in paths if self._access.allows(path)]
        if not (paths := [path for path in dict.fromkeys(paths) if is_uri(path) == bool(self.buckets)]):
            raise self._outside(text)
        return paths

    def _read(self, spellings: list[list[str]], progress: Progress) -> list[np.ndarray | None]:
        reader = WholeFiles(self._storage, self._reach, progress)
        files: list[np.ndarray | None] = [None] * len(spellings)
        for turn in range(max(map(len, spellings), default=0)):
            places = [n for n, own in enumerate(spellings) if len(own) > turn and files[n] is None]
            for place, file in zip(places, reader.read([spellings[n][turn] for n in places]), strict=True):
                files[place] = file
        return files

    def _check(self, cell: Any, file: np.ndarray | None) -> None:
        if file is None and cell is not None:
            path = self._spellings(cell)[-1]
            if not self.buckets and not self._access.allows(real_path(path)):
                raise self._outside(cell)
            raise BadCell(
                f"names {_shown(path)}, but there is no such file that the server may read. Paths are "
                "taken as they are written, with any spaces or %, and relative ones start from `root`."
            )
        if file is not None and file[: len(LFS_MAGIC)].tobytes() == LFS_MAGIC:
            raise BadCell(f"names {_shown(cell)}, which {LFS_ADVICE}")

    def _outside(self, cell: Any) -> BadCell:
        return BadCell(
            f"names {_shown(cell)}, which is, or leads, outside {_shown(self._root)}. "
            "Give Read a `root` that holds it."
        )


def _shown(path: str | bytes) -> str:
    """A URI may hold a password, and its query may be a signature."""
    text = os.fsdecode(path)
    return repr(without_secrets(text).partition("?")[0] if is_uri(text) else text)


def _holds_paths(column: Column) -> bool:
    if (kind := column.arrow_type) is None or column.kind is not Kind.ARROW:
        return column.kind is Kind.DENSE and column.dtype.kind in "US" and not column.shape
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return is_text(kind) or is_bytes(kind) or pa.types.is_null(kind)


def _root_of(op: ops.Read, scope: FileScope, granted: Access) -> tuple[str, str, Access]:
    """The folder that paths start from, with its slash; its URL's query, if any; and what the op may read."""
    if not op.root and len(folders := scope.folders()) != 1:
        why = "the dataset's sources lie in several folders" if folders else "its rows come from Python"
        raise DataError(f"Read of {op.column!r} needs a `root`, the folder that holds the files, as {why}.")
    root = granted.absolute(str(op.root or min(folders)))
    root, mark, query = root.partition("?") if root.startswith(_WEB) else (root, "", "")
    root = (root if is_remote(root) else real_path(root)).removesuffix("/") + "/"
    # The files of a repository in the Hub's cache are links to its blobs.
    cache = None if is_remote(root) else _HUB_CACHE.match(root)
    blobs = [real_path(f"{cache[1]}blobs")] if cache else []
    blobs = [folder for folder in blobs if cache and folder == f"{cache[1]}blobs" and granted.allows(folder)]
    access = Access((root, *blobs))
    if not (granted.allows(root[:-1]) and access.allows(root[:-1])):
        which = _shown(str(op.root)) if op.root else "which is the folder of the dataset"
        raise Denied(
            f"The root of Read, {which}, is not among the paths that this server lets you read. Its "
            "operator can add a prefix with --allow."
        )
    if not (is_remote(root) or os.path.isdir(root)):
        raise NotFound(f"The root of Read, {op.root!r}, is not a folder.")
    return root, mark + query, access


BINDER = Binder(ReadStage, varying=lambda op, after: after - {op.into or op.column})
