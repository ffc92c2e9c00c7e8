"""Data that lies in a source and is not among its shards."""

import functools
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from batchwire import Denied, Error
from batchwire_server.base.limits import MIB
from batchwire_server.discovery.checks.listed_source import ListedSource, folder_of
from batchwire_server.discovery.detection import FEW_PICTURES, base_of, detectable, is_data
from batchwire_server.formats import FORMATS, Format, OpenContext, Precedence, extension_of, sidecars
from batchwire_server.formats.metadata import ROW
from batchwire_server.formats.reader import stop
from batchwire_server.storage import Entry
from batchwire_server.storage.globs import Glob

_UNREAD_SHARDS = ("orc", "avro", "h5", "hdf5", "mds")
_CSV = ("csv", "tsv")
_MEDIA = sidecars.MEDIA_EXTENSIONS | sidecars.RECORDING_EXTENSIONS | sidecars.UNREAD_RECORDING_EXTENSIONS
_UNREAD_FILES = ("bin", *_CSV)
"""These are as often a model or a list of labels, so they count only beside a README's pictures."""
_TWO_LINES, _RECORDS = re.compile(rb"\}\s*\n\{"), re.compile(rb"\s*\[?\s*\{")
_TABLES = ("parquet", "arrow", "jsonl", "json")
_TEXTS = ("jsonl", "csv", "text")
_DIGITS = re.compile(r"[0-9]+")
_JSON_FILES_READ, _JSON_BYTES, _HIDDEN_FOLDERS_SEARCHED = 8, 1 << 16, 64


def skipped_data(
    format: Format, sources: Sequence[ListedSource], context: OpenContext, detected: bool
) -> Iterator[str]:
    """A file that one source skips is not reported if another source reads it."""
    format = base_of(format)
    read = functools.cache(lambda: {entry.path for source in sources for entry in source.shards})

    def is_skipped(entry: Entry) -> bool:
        return entry.path not in read()

    for source in sources:
        if not source.needs_checking or source.logged:
            continue
        loose = list(filter(is_skipped, source.others.get(None, ())))
        if detected:
            yield from _other_kinds(format, source, loose, context)
        if entry := _unreadable(format, source, loose, detected):
            yield (
                f"{entry.path!r} would be skipped: it is compressed, renamed or unfinished, and not a shard "
                f"as it stands. Unpack or rename it, or leave it out with a glob: {_glob(source)!r}."
            )
        if (detected or format.name == "jsonl") and (entry := _json_data(format, source, loose, context)):
            yield _second_kind(format, source, entry, "JSON", f"name {entry.path!r}")
        yield from _hidden(format, source, is_skipped, context)


def _other_kinds(
    format: Format, source: ListedSource, loose: list[Entry], context: OpenContext
) -> Iterator[str]:
    pictures = []
    for other, entries in source.others.items():
        if other is None:
            continue
        data = [entry for entry in entries if is_data(entry, other)]
        if not other.has_headers:
            pictures = data
            continue
        if other.detection.precedence is Precedence.LAST:  # one JSON object with no extension is a config
            named = [entry for entry in data if other.claims(entry.name)]
            data = named or [e for e in data[:_JSON_FILES_READ] if _TWO_LINES.search(_start(e, context))]
        if data:
            yield _second_kind(format, source, data[0], other.title, f'pass format="{other.name}"')
    media = [entry for entry in loose if extension_of(entry.name) in _MEDIA]
    if format.name == "files":
        yield from _unread_recordings(source, media)
        if ROW not in dict(source.shards[0].facts):  # else metadata lists the rows
            yield from _recordings_among_images(source, media)
    if format.has_headers and (data := pictures if _are_data(pictures, source) else media[FEW_PICTURES:]):
        extension = extension_of(data[0].name)
        cure = f'name {source.root + "**/*." + extension!r} with format="files"'
        yield _second_kind(format, source, data[0], extension, cure)
    unread: tuple[str, ...] = _UNREAD_SHARDS
    if len(source.shards) <= FEW_PICTURES and not any(is_data(entry, format) for entry in source.shards):
        unread += _UNREAD_FILES
    elif format.name == "text":
        unread += _CSV
    for entry in loose:
        extension = extension_of(entry.name, under_compression=True)
        like_shard = extension in _CSV and _is_numbered_on(entry, source)
        if (extension in unread or like_shard) and not sidecars.is_description(entry.name):
            cure = 'pass format="csv"' if extension in _CSV else f"name {entry.path!r} to be told how"
            yield _second_kind(format, source, entry, extension, cure)
            return
    if format.name in _TABLES and (table := _csv_data(format, source, loose, context)):
        yield _second_kind(format, source, table, "CSV", 'pass format="csv"')


def _unread_recordings(source: ListedSource, media: list[Entry]) -> Iterator[str]:
    for entry in media:
        extension = extension_of(entry.name)
        if extension in sidecars.UNREAD_RECORDING_EXTENSIONS and is_data(entry, FORMATS["files"]):
            yield (
                f"{entry.path!r} would be skipped: it is sound or video, but .{extension} files are not "
                f"detected as rows. Convert them, or leave them out with a glob, such as {_glob(source)!r}. "
                f'To read every file as it is, name {source.root + "**/*"!r} with format="files".'
            )
            return


def _recordings_among_images(source: ListedSource, media: list[Entry]) -> Iterator[str]:
    """Either kind may be the data: the images may be thumbnails, or the videos may be of the same scenes."""
    for entry in media:
        if extension_of(entry.name) in sidecars.RECORDING_EXTENSIONS and is_data(entry, FORMATS["files"]):
            yield (
                f"{source.root!r} holds two kinds of data: {source.shards[0].name!r} is an image, and "
                f"{entry.name!r} is sound or video, which would be skipped. Choose one with a glob, such as "
                f"{_glob(source)!r} or {source.root + '**/*.' + entry.name.rpartition('.')[2]!r}."
            )
            return


def _csv_data(format: Format, source: ListedSource, loose: list[Entry], context: OpenContext) -> Entry | None:
    """A CSV file that has the shards' columns or outweighs them, unless it is named as a shard's copy."""
    tables = [entry for entry in loose if extension_of(entry.name, under_compression=True) in _CSV]
    stems = {entry.base_name.partition(".")[0] for entry in source.shards} if tables else set()
    tables = [
        entry
        for entry in sorted(tables, key=lambda entry: -entry.file.size)
        if entry.base_name.partition(".")[0] not in stems
        and not (sidecars.is_description(entry.name) or sidecars.is_excerpt(entry.base_name))
    ]
    if not tables:
        return None
    if tables[0].file.size > max(MIB, sum(entry.file.size for entry in source.shards)):
        return tables[0]
    columns = _stored_columns(format, min(source.shards, key=lambda e: e.file.size or math.inf), context)
    return next(
        (e for e in tables[:_JSON_FILES_READ] if columns and columns <= _csv_header(e, context)), None
    )


def _stored_columns(format: Format, entry: Entry, context: OpenContext) -> set[str]:
    """A shard's column names. Empty for a damaged shard, which is reported later, on opening."""
    context = replace(context, columns=None, ragged=None, report=stop)
    with suppress(Error):
        columns = format.open([format.describe(entry, context)], context).columns
        return {column.name for column in columns if f"{column.name}=" not in entry.path}
    return set()


def _csv_header(entry: Entry, context: OpenContext) -> set[str]:
    """The names in a CSV file's first line."""
    start = _start(entry, context)
    with suppress(zlib.error):  # if it is not gzip
        start = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(start, _JSON_BYTES)
    line = start.partition(b"\n")[0].decode("utf-8-sig", "replace")
    return {name.strip(' "\r') for name in re.split(r"[,;|\t]", line)}


def _is_numbered_on(entry: Entry, source: ListedSource) -> bool:
    """Whether it is named as the shards are, with a number that none of them has."""
    stem, first = (each.name.partition(".")[0] for each in (entry, source.shards[0]))
    alike = _DIGITS.sub("0", stem) == _DIGITS.sub("0", first)
    return alike and f"{stem.lower()}." not in source.text


def _are_data(pictures: list[Entry], source: ListedSource) -> bool:
    """A few pictures are a README's, or plots of the data, unless they have folders or outweigh it."""
    if len(pictures) < 2 or len(pictures) > FEW_PICTURES:
        return len(pictures) > FEW_PICTURES
    if any(entry.base_name.lower().startswith("readme") for entry in source.found.entries):
        return False
    outweigh = sum(entry.file.size for entry in pictures) > sum(entry.file.size for entry in source.shards)
    return any("/" in entry.name for entry in pictures) or (
        outweigh and len(pictures) > len(source.shards) + 1
    )


def _second_kind(format: Format, source: ListedSource, entry: Entry, title: str, cure: str) -> str:
    own = f'pass format="{format.name}" or ' if format.name != "jsonl" or title != "JSON" else ""
    return (
        f"{source.root!r} holds two kinds of data: {source.shards[0].name!r} is {format.title}, and "
        f"{entry.name!r} is {title}, which would be skipped. To read the first kind, {own}use a glob such as "
        f"{_glob(source)!r}. For the second, {cure}."
    )


def _unreadable(format: Format, source: ListedSource, loose: list[Entry], detected: bool) -> Entry | None:
    """A file with a shard's extension in the middle of its name, such as a.npy.gz or a.tar.part."""
    extensions = {
        extension
        for each in (detectable() if detected else [format])
        for extension in each.detection.extensions
    }
    extensions |= {extension_of(source.shards[0].name, under_compression=True)} - {""}
    paths = {entry.path for entry in source.found.entries} if loose else set()
    for entry in loose:
        *inner, last = entry.base_name.lower().split(".")
        if last in sidecars.SIDECAR_EXTENSIONS or extensions.isdisjoint(inner[1:]):
            continue
        original = sidecars.LEFTOVER.sub("", entry.path)
        if not sidecars.is_description(entry.name) and (original == entry.path or original not in paths):
            return entry
    return None


def _json_data(
    format: Format, source: ListedSource, loose: list[Entry], context: OpenContext
) -> Entry | None:
    """A .json file that holds rows. Most are configs, so all are skipped beside other data."""
    if extension_of(source.shards[0].name) == "json":
        return None
    entries = [entry for entry in loose if entry.name.lower().endswith(".json")]
    entries.sort(key=lambda entry: -entry.file.size)
    data = (entry for entry in entries if not sidecars.is_description(entry.name))
    for entry in itertools.islice(data, _JSON_FILES_READ):
        start = _start(entry, context)
        if _TWO_LINES.search(start) and FORMATS["jsonl"].recognises(start):
            return entry
        # Among files of text, so is an array of objects, or one of the shards that has been unpacked.
        alike = (
            start.lstrip().startswith(b"[")
            or ".json." in source.shards[0].name
            or _is_numbered_on(entry, source)
        )
        if format.name in _TEXTS and alike and _RECORDS.match(start) and b"batchwire_manifest" not in start:
            return entry
    return None


def _hidden(
    format: Format, source: ListedSource, is_skipped: Callable[[Entry], bool], context: OpenContext
) -> Iterator[str]:
    """Find data that is skipped because its name starts with _ or a dot."""
    found, extension = source.found, extension_of(source.shards[0].name)
    glob = Glob(found.glob)

    def is_shard(name: str) -> bool:
        claimed = format.claims(name) or (bool(extension) and extension_of(name) == extension)
        return claimed and not sidecars.is_description(name) and glob.covers(name)

    files, folders = [], []
    for path in sorted(found.hidden):
        name = path.removeprefix(source.root)
        base_name = name.rpartition("/")[2]
        # A shell's globs pass over a dot too, but not an underscore.
        if sidecars.is_housekeeping(base_name) or (base_name[0] == "." and not found.is_folder):
            continue
        if is_shard(name):
            files.append(path)
        elif base_name[0] == "_" and extension_of(base_name) not in sidecars.SIDECAR_EXTENSIONS:
            folders.append(f"{path}/")
    for path in *files, *folders[:_HIDDEN_FOLDERS_SEARCHED]:
        for entry in found.nearby(path):
            if not (is_shard(entry.path.removeprefix(source.root)) and is_skipped(entry)):
                continue
            doubtful = entry.base_name[0] == "." and format.has_headers  # it may be an editor's own
            if doubtful and not format.recognises(_start(entry, context)):
                continue
            listed = f", or add {path!r} to the list of sources"
            listed += "" if format.has_headers else " and pass `classes`"
            yield (
                f"{path.rstrip('/')!r} looks like data, but would be skipped, as are all names that start "
                f"with _ or a dot. To read it, rename it{listed}. To leave it out, use a glob that says so, "
                f"such as {_glob_without(path, source)!r}."
            )
            return


def _start(entry: Entry, context: OpenContext) -> bytes:
    """A file's first bytes. Empty if the server may not read it, which need not stop it reading shards."""
    with suppress(Denied):
        return context.storage.read_head(entry.file, _JSON_BYTES)
    return b""


def _glob(source: ListedSource) -> str:
    """A glob that matches files like the first shard."""
    first = source.shards[0]
    folder = "**/" if "/" in first.name else ""
    _, dot, extension = first.base_name.rpartition(".")
    return f"{source.root}{folder}*.{extension}" if dot else f"{source.root}{folder}{first.base_name[0]}*"


def _glob_without(path: str, source: ListedSource) -> str:
    depth = folder_of(path.rstrip("/")).removeprefix(source.root).count("/")
    return source.root + "*/" * depth + "[!_.]*"
