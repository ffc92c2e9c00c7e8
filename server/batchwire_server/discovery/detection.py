"""Which of the files found are shards, and of what format."""

import re
from collections.abc import Callable, Sequence

from batchwire import DataError, Error, NotFound
from batchwire_server.discovery.manifest import is_manifest
from batchwire_server.formats import FORMATS, Format
from batchwire_server.formats.reader import OpenContext
from batchwire_server.storage import Entry

MANIFEST = "manifest"
_STRAYS = frozenset(
    "idx lst crc md5 sha1 sha256 json jsonl yaml yml toml xml ini cfg txt md rst html pdf csv tsv log lock "  # noqa: SIM905
    "py pyc ipynb sh jpg jpeg png gif bmp tif tiff webp wav mp3 flac mp4 pt pth pkl".split()
)
"""Files with these extensions are passed over unread, as there may be one for every shard."""
_LEFTOVER = (
    r"(?:~|\.(?:bak|backup|old|orig|te?mp|part|partial|incomplete|inprogress|(?:cr)?download|_copying_))\Z"
)
"""What follows a shard's extension in a backup, which would repeat its rows, or in an unfinished copy."""
HEAD_BYTES = 1024
_MOST_WARNINGS = 5
_NUMBERS = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*")


def by_content(entry: Entry, context: OpenContext) -> str | None:
    head = context.storage.read(entry.file, 0, min(entry.file.size, HEAD_BYTES)).tobytes()
    if is_manifest(head):
        return MANIFEST
    return next((format.name for format in _detectable() if format.recognises(head)), None)


def _detectable() -> list[Format]:
    return [format for format in FORMATS.values() if not format.variant_of]


def _extension(entry: Entry) -> str:
    return entry.path.rpartition(".")[2].lower()


class Detector:
    """Sorts the files of one dataset, source by source."""

    def __init__(self, format: str | None, context: OpenContext, report: Callable[[Error], None]) -> None:
        self.format = format
        """As given, or else as found so far."""
        self.warnings: list[str] = []
        self._given = format and (FORMATS[format].variant_of or format)
        self._context, self._report = context, report
        self._by_extension = {extension: f.name for f in _detectable() for extension in f.extensions}
        self._leftover = re.compile(rf"\.(?:{'|'.join(self._by_extension)}){_LEFTOVER}", re.IGNORECASE)
        *titles, last = (format.title for format in _detectable())
        self._known = f"{', '.join(titles)} or {last}"
        self._example = ""

    def shards(self, source: str, entries: Sequence[Entry]) -> list[Entry]:
        """Those of a source's files that are shards."""
        entries = self._without_leftovers(entries)
        formats = self._formats(entries)
        kept = []
        for entry, format in zip(entries, formats, strict=True):
            if entry.explicit and format == MANIFEST:
                raise DataError(
                    f"Manifest {entry.path!r} must be a dataset's only source. Join several with Mix."
                )
            if self._given:
                if entry.explicit or format == self._given:
                    kept.append(entry)
            elif format and format != MANIFEST:
                if not self.format:
                    self.format, self._example = format, entry.path
                if format == self.format:
                    kept.append(entry)
                else:
                    self._report(self._two_formats(entry, format))
            elif entry.explicit:
                self._report(
                    DataError(
                        f"File {entry.path!r} is not in {self._known} format, "
                        "going by its name and its first bytes. Check the file, or pass `format`."
                    )
                )
        if not kept and self._given:  # the names may mislead; if not, reading them says what is wrong
            kept = [entry for entry in entries if _extension(entry) not in _STRAYS]
        if not kept and not any(
            e.explicit or f not in (None, MANIFEST) for e, f in zip(entries, formats, strict=True)
        ):
            names = ", ".join(repr(entry.name) for entry in entries[:5]) + (
                ", ..." if len(entries) > 5 else ""
            )
            wanted = self._given or self._known
            raise NotFound(f"There are no {wanted} shards in {source!r}, only {names}.")
        return kept

    def _without_leftovers(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """If there is no other shard, these are the files that the user means."""
        others = [entry for entry in entries if not self._leftover.search(entry.name)]
        if len(others) == len(entries) or not any(
            _extension(entry) in self._by_extension for entry in others
        ):
            return entries
        example = next(entry for entry in entries if self._leftover.search(entry.name))
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(
                f"Backups and unfinished copies, such as {example.path!r}, are skipped. "
                "If one is a shard, rename it."
            )
        return others

    def _formats(self, entries: Sequence[Entry]) -> list[str | None]:
        formats = [self._by_extension.get(_extension(entry)) for entry in entries]
        unknown = [
            number
            for number, format in enumerate(formats)
            if not format and (entries[number].explicit or _extension(entries[number]) not in _STRAYS)
        ]
        if not unknown:
            return formats
        context, named = self._context, any(formats)
        context.progress.begin("detecting formats", len(unknown))
        remote = entries[0].file.remote
        found = context.storage.each(
            lambda n: by_content(entries[n], context), unknown, context.progress, remote=remote
        )
        # A file named like its neighbours, but for their numbers, is one of them with a damaged start.
        patterns = {_pattern(entries[n]): format for n, format in zip(unknown, found, strict=True) if format}
        for number, format in zip(unknown, found, strict=True):
            entry = entries[number]
            formats[number] = format = format or patterns.get(_pattern(entry))
            if format == MANIFEST or len(self.warnings) >= _MOST_WARNINGS:
                continue
            if format and named:
                self.warnings.append(
                    f"{entry.path!r} is taken for {format} by its content, though its neighbours are "
                    "named as shards and it is not. If it is a leftover, remove it, or use a glob."
                )
            elif (
                not format
                and not entry.explicit
                and self._by_extension.keys() & entry.name.lower().split(".")[1:]
            ):
                self.warnings.append(
                    f"{entry.path!r} is skipped: it is not a shard as it stands. Is it compressed?"
                )
        return formats

    def _two_formats(self, entry: Entry, format: str) -> DataError:
        return DataError(
            f"A dataset has one format, but {self._example!r} is {self.format} "
            f"and {entry.path!r} is {format}. "
            f'Choose one with a glob or with format="{self.format}", or join two datasets with Mix.'
        )


def _pattern(entry: Entry) -> str:
    return _NUMBERS.sub("0", entry.name.rpartition("/")[2])
