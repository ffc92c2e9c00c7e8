"""Joins a folder's files to the rows of its metadata by `file_name`, as Hugging Face's `datasets` does.

There is then an entry for each of those rows, in their order, so a file that is named twice comes twice.
`formats.metadata` serves the columns.
"""

import itertools
import posixpath
from collections.abc import Sequence

from batchwire import DataError
from batchwire._shared.data.rules import Rules
from batchwire_server.discovery.detection import is_data
from batchwire_server.formats import FORMATS, OpenContext, SourceFiles, extension_of, sidecars
from batchwire_server.formats.metadata import FILE_NAME, NAMES, facts_of, file_names
from batchwire_server.storage import Entry


def is_metadata(entry: Entry) -> bool:
    return entry.name.endswith(NAMES) and entry.base_name in NAMES


def is_media(name: str) -> bool:
    """Whether a file is named as an image, a sound or a video is."""
    return FORMATS["files"].claims(name) or extension_of(name) in sidecars.RECORDING_EXTENSIONS


def set_aside(found: SourceFiles, format: object, context: OpenContext) -> list[Entry]:
    """A source's metadata files. If they describe media, they are taken out of `found`, not to pass for data.

    `format` is the one that the user gave.
    """
    if (
        context.rules is Rules.V1
        or format not in (None, "files")
        or not found.entries
        or found.entries[0].explicit
    ):
        return []
    if tables := list(filter(is_metadata, found.entries)):
        files, rest = FORMATS["files"], [entry for entry in found.entries if not is_metadata(entry)]
        if rest and (format or any(is_media(entry.name) and is_data(entry, files) for entry in rest)):
            found.entries = rest
    return tables


def joined(
    files: list[Entry], tables: Sequence[Entry], found: SourceFiles, context: OpenContext
) -> list[Entry]:
    """An entry for each row of the metadata `tables`. Rows and `files` that have no partner are refused."""
    if twins := [b for a, b in itertools.pairwise(tables) if _folder(a) == _folder(b)]:
        problem = f"{twins[0].path!r} is one of several metadata files in its folder. Remove all but one."
        return _unjoined(problem, files, context)
    by_name = {entry.name: entry for entry in (*found.entries, *files)}
    rows: list[Entry] = []
    named: set[str] = set()
    for table in tables:
        found.changed_ns = max(found.changed_ns, table.file.modified_ns)
        try:
            columns = file_names(table, context)
        except DataError as error:
            problem = f"{table.path!r} must be readable with no arguments, to be joined to its files."
            return _unjoined(f"{problem} {error}", files, context)
        if FILE_NAME not in columns:
            problem = (
                f"{table.path!r} has no column `{FILE_NAME}` of text, by which to join it to the files. Add "
                f"one, or name that table as the source, and give its column of paths to ops.Read."
            )
            return _unjoined(problem, files, context)
        names = {key: [_name(cell, table, by_name) for cell in cells] for key, cells in columns.items()}
        named.update(*names.values())
        own = _entries(names[FILE_NAME], table, by_name, found, context)
        rows += [
            entry._replace(facts=facts_of(table, row, first=not n)) for n, (row, entry) in enumerate(own)
        ]
    kinds = {extension_of(entry.name) for entry in rows}
    for entry in (entry for entry in files if entry.name not in named):
        if extension_of(entry.name) in kinds or is_media(entry.name):
            context.refuse(
                "skipped_files",
                f"{entry.path!r} has no row in {tables[0].base_name!r}, so it would be skipped. Give it one, "
                f"or read the files without their metadata, by a glob such as "
                f"{entry.root + '**/*.' + entry.name.rpartition('.')[2]!r}.",
            )
            break
    if not rows:
        raise DataError(f"No row of {tables[0].path!r} names a file that is there. Mend its `{FILE_NAME}`.")
    return rows


def _unjoined(problem: str, files: list[Entry], context: OpenContext) -> list[Entry]:
    context.refuse("skipped_files", f"{problem} The files can also be read without it.")
    return files


def _folder(table: Entry) -> str:
    return table.name.removesuffix(table.base_name)


def _name(cell: str | None, table: Entry, by_name: dict[str, Entry]) -> str:
    """The entry's name that a `file_name` means. Empty if it is no path inside the metadata's folder."""
    if (name := _folder(table) + (cell or "")) in by_name:
        return name
    path = posixpath.normpath((cell or "").replace("\\", "/"))
    outside = f"{path}/".startswith(("/", "./", "../")) or "://" in (cell or "") or "\0" in path
    return "" if outside else _folder(table) + path


def _entries(
    names: Sequence[str], table: Entry, by_name: dict[str, Entry], found: SourceFiles, context: OpenContext
) -> list[tuple[int, Entry]]:
    """Each row that has a file, with that file."""

    def find(name: str) -> None:
        file = context.storage.stat(table.root + name, context.access)
        if file and (found.until_ns is None or file.modified_ns <= found.until_ns):
            by_name[name] = Entry(file, table.root + name, name)

    # The listing has passed over names such as _DSC001.jpg.
    hidden = {name for name in names if name not in by_name and ("/_" in f"/{name}" or "/." in f"/{name}")}
    if hidden and found.is_folder:
        context.progress.begin("listing files", len(hidden))
        context.storage.parallel_map(find, sorted(hidden), context.progress, remote=table.file.remote)
    if lacking := [row for row, name in enumerate(names) if name not in by_name]:
        context.refuse(
            "missing_shards",
            f"In {table.path!r}, the `{FILE_NAME}` of {len(lacking):,} of the {len(names):,} rows, first "
            f"that of row {lacking[0]:,} counting from 0, names none of the source's files, so those rows "
            "would be left out. It must be a path from the metadata's folder, and inside it. Mend it, or "
            "finish the download.",
        )
    return [(row, by_name[name]) for row, name in enumerate(names) if name in by_name]
