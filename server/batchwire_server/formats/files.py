"""The files format: each file is one row, as in a folder of images. Opening reads none of them."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind, Rows
from batchwire_server.base import limits
from batchwire_server.base.layout import Layout
from batchwire_server.base.rows import BadRows, Destinations, RowContext
from batchwire_server.base.source import Origin
from batchwire_server.formats import Detection, Format, Precedence, ShardsByColumn, SourceFiles, extension_of
from batchwire_server.formats.class_folders import LABEL, folder_labels, with_class_folders
from batchwire_server.formats.indexed import read_binary
from batchwire_server.formats.metadata import ROW, Metadata, with_table
from batchwire_server.formats.reader import OpenContext, Reader, Shard, chosen_columns
from batchwire_server.formats.sidecars import DESKTOP_FILES, is_note
from batchwire_server.storage import Entry, File, Storage

LFS_MAGIC = b"version https://git-lfs.github.com/spec/"
LFS_ADVICE = "is a Git LFS pointer, not the data itself. Run `git lfs pull` in its repository."
_LFS_BYTES = 200  # no pointer is longer

PATH = Column("path", Kind.ARROW, arrow_type=pa.string())
PATH_BYTES = 64
_LABEL = Column(LABEL, Kind.DENSE, np.dtype(np.int64))
_IMAGES = (
    "jpg",
    "jpeg",
    "jpe",
    "jfif",
    "jp2",
    "png",
    "bmp",
    "gif",
    "webp",
    "tif",
    "tiff",
    "ppm",
    "pgm",
    "avif",
)
_UNREAD_IMAGES = ("arw", "cr2", "cr3", "dcm", "dng", "exr", "heic", "heif", "jxl", "nef", "psd", "tga")


class FilePerRowFormat(Format):
    """The base of formats whose every row is a file. Describing a file does not read it."""

    has_headers = False

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        shard = Shard(entry, dict(entry.facts), "")
        return with_table(shard, context) if entry.facts else shard


class FilesFormat(FilePerRowFormat):
    name, title = "files", "image"
    detection = Detection(_IMAGES, precedence=Precedence.LAST)

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        """In a folder of images, only the images are rows."""
        if found.entries[0].explicit:
            return candidates
        candidates = [entry for entry in candidates if entry.base_name.lower() not in DESKTOP_FILES]
        images = [entry for entry in candidates if self.claims(entry.name)]
        others = [entry for entry in candidates if not self.claims(entry.name)]
        if len(images) <= len(others) or (others and not found.is_folder):
            return with_class_folders(candidates, found, context)
        strays = [entry for entry in others if not is_note(entry.base_name)]
        if strays := strays or [e for e in found.entries if extension_of(e.name) in _UNREAD_IMAGES]:
            context.refuse(
                "skipped_files",
                f"{found.root!r} is a folder of images, so other files, such as {strays[0].name!r}, would be "
                f'skipped. To read every file, name {found.root + "**/*"!r} with format="files". To read '
                f"some, use a glob such as {found.root + '**/*.' + images[0].name.rpartition('.')[2]!r}.",
            )
        return with_class_folders(images, found, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        return FilesReader({"data": shards}, context, paired=False)

    def open_paired(self, shards: ShardsByColumn, context: OpenContext) -> Reader:
        return FilesReader(shards, context, paired=True)


FILES = FilesFormat()


def paths_of(shards: Sequence[Shard], rows: np.ndarray) -> pa.Array:
    """These rows' paths. Bytes that are not UTF-8 are escaped, as an Arrow string cannot hold them."""
    paths = (shards[row].entry.path for row in rows.tolist())
    return pa.array([path.encode(errors="backslashreplace") for path in paths], pa.string())


class FileColumn:
    """The files of one column, each of which is one cell."""

    def __init__(self, shards: Sequence[Shard], context: OpenContext) -> None:
        self.shards, self._storage = shards, context.storage
        self.files = [shard.entry.file for shard in shards]
        self.sizes = np.array([file.size for file in self.files], np.int64)
        self.remote = any(file.remote for file in self.files)

    def check_sizes(self) -> None:
        """Refuse a file that is too large to be a row."""
        what = f"Bytes in {self.shards[int(self.sizes.argmax())].entry.path!r}"
        limits.enforce(
            int(self.sizes.max()), limits.ROW_BYTES, what, "Is it a shard? Then pass its `format`."
        )

    def read(self, rows: np.ndarray) -> pa.Array:
        sizes = self.sizes[rows]
        limits.enforce_step_bytes(int(sizes.sum()))
        cells = read_binary(self._storage, *self._find(rows), 0 * sizes, sizes)
        small = np.flatnonzero(sizes <= _LFS_BYTES).tolist()
        if pointers := [place for place in small if cells[place].as_py().startswith(LFS_MAGIC)]:
            raise BadRows(dict.fromkeys(pointers, f"it {LFS_ADVICE}"))
        return cells

    def _find(self, rows: np.ndarray) -> tuple[list[File], np.ndarray]:
        """These rows' files, and each row's index among them."""
        return [self.files[row] for row in rows.tolist()], np.arange(len(rows))


class FilePerRowReader(Reader):
    """The base of readers whose every row is a file, or one file from each of several columns."""

    noun = "file"
    """What messages call a row."""

    def __init__(self, columns: Sequence[FileColumn], row_bytes: int | None = None) -> None:
        """By default, `row_bytes` is the mean size of a row's files."""
        self.shards = [shard for column in columns for shard in column.shards]
        self._file_columns, self._sizes = columns, np.sum([column.sizes for column in columns], axis=0)
        remote = any(column.remote for column in columns)
        row_bytes = max(1, int(self._sizes.mean()) if row_bytes is None else row_bytes)
        self.layout = Layout(
            np.array([len(self._sizes)]), row_bytes, remote=remote, random_access=True, file_per_row=True
        )

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        paths = PATH_BYTES * (stops - starts)
        return paths + self._ends[stops] - self._ends[starts] if self._reads_files() else paths

    def _reads_files(self) -> bool:
        return any(not column.fixed and column is not PATH for column in self.columns)

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.append(0, self._sizes.cumsum())

    def origins(self, row: int) -> list[Origin]:
        return [Origin(self.shards[row].entry.path, 0)]

    def locate(self, row: int) -> str:
        paths = (repr(column.shards[row].entry.path) for column in self._file_columns)
        return f"{self.noun} {' and '.join(paths)}"


class FilesReader(FilePerRowReader):
    format = "files"

    def __init__(self, groups: Mapping[str, Sequence[Shard]], context: OpenContext, *, paired: bool) -> None:
        self._cells = {name: FileColumn(shards, context) for name, shards in groups.items()}
        for cells in self._cells.values():
            cells.check_sizes()
        super().__init__(list(self._cells.values()))
        known = [Column(name, Kind.ARROW, arrow_type=pa.large_binary()) for name in groups]
        self._metadata: Metadata | None = None
        if not paired and any(ROW in shard.header for shard in self.shards):
            known += self._join(context)
        elif not paired:
            labels, self.classes = folder_labels(self.shards, context)
            known.append(PATH)
            if labels is not None:
                self._labels = labels
                known.append(_LABEL)
        self.columns = chosen_columns(known, context, f"files such as {self.shards[0].entry.path!r}")

    def _join(self, context: OpenContext) -> list[Column]:
        """The columns besides `data`. The folders give no `label`, and the table may have its own `path`."""
        self._metadata = metadata = Metadata(self.shards, context)
        self.classes, self.warnings = metadata.reader.classes, metadata.reader.warnings
        served = {column.name: column for column in metadata.reader.columns}
        return list(({PATH.name: PATH} | metadata.stored | served).values())

    def _reads_files(self) -> bool:
        return any(column.name in self._cells for column in self.columns)

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        taken: Rows = {}
        joined: Rows = {}
        for column in self.columns:
            if column is PATH:
                taken[column.name] = paths_of(self.shards, rows)
            elif column is _LABEL:
                taken[column.name] = self._labels[rows]
            elif self._metadata and column.name not in self._cells:
                joined = joined or self._metadata.take(rows)
                taken[column.name] = joined[column.name]
            else:
                taken[column.name] = self._cells[column.name].read(rows)
        return taken

    def section_key(self, section: int, storage: Storage | None) -> str:
        return super().section_key(section, storage) + self.classes.change
