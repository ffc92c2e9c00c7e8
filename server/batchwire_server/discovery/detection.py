"""Which of the files found are shards, and of what format."""

import re
from collections.abc import Callable, Sequence

from batchwire import DataError, Error, NotFound, Raw
from batchwire_server.discovery import strangers, suspicions
from batchwire_server.discovery.manifest import is_manifest
from batchwire_server.formats import FORMATS, Format, Precedence, SourceFiles, extension_of, format_for
from batchwire_server.formats.reader import OpenContext
from batchwire_server.storage import Entry

_STRAYS = frozenset(
    "idx lst crc md5 sha1 sha256 json jsonl yaml yml toml xml ini cfg txt md rst html pdf csv tsv log lock "  # noqa: SIM905
    "py pyc ipynb sh jpg jpeg png gif bmp tif tiff webp wav mp3 flac mp4 pt pth pkl".split()
)
"""Files with these extensions are passed over unread, as there may be one for every shard."""
_LEFTOVER = re.compile(
    r"(?:~|\.(?:bak|backup|old|orig|te?mp|part|partial|incomplete|inprogress|(?:cr)?download|_copying_))\Z",
    re.IGNORECASE,
)
"""What follows a shard's extension in a backup, which would repeat its rows, or in an unfinished copy."""
HEAD_BYTES = 1024
_MOST_WARNINGS = 5
_NUMBERS = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*")

Matches = dict[Format, list[Entry]]


def head_of(entry: Entry, context: OpenContext) -> bytes:
    return context.storage.read(entry.file, 0, min(entry.file.size, HEAD_BYTES)).tobytes()


def detectable() -> list[Format]:
    return [format for format in FORMATS.values() if format.detected and not format.variant_of]


class Detector:
    """Sorts the files of one dataset, source by source."""

    def __init__(
        self, format: str | Raw | None, context: OpenContext, report: Callable[[Error], None]
    ) -> None:
        self._given = None if format is None else format_for(format)
        self.format = self._given
        """As given, or else as found so far."""
        self._context, self._report = context, report
        self._heads: dict[Entry, bytes] = {}
        self._example = ""

    def shards(self, source: str, found: SourceFiles) -> list[Entry]:
        """Those of a source's files that are shards."""
        self._heads = {}
        candidates = (
            self._of_given(self._given, source, found) if self._given else self._detect(source, found)
        )
        if not (self.format and candidates):
            return []
        shards = self.format.shards_among(candidates, found, self._context)
        if not (shards and found.entries[0].explicit):
            if not self._given:
                found.warnings += suspicions.of_other_data(self.format, shards, found, detectable())
            found.warnings += suspicions.of_hidden_data(self.format, found, self._context)
        return shards

    def _of_given(self, format: Format, source: str, found: SourceFiles) -> list[Entry]:
        base = FORMATS[format.variant_of] if format.variant_of else format
        if found.entries[0].explicit:
            self._refuse_manifest(found.entries[0])
            return list(found.entries)
        if not (base.has_headers and base.detected):  # any file could be one of its own
            return list(found.entries)
        rivals = [other for other in detectable() if other.precedence is base.precedence is Precedence.FIRST]
        kept = self._match(rivals or [base], found).get(base) or self._doubtful([base], found).get(base)
        # The names may mislead. If not, reading the files says what is wrong.
        if kept := kept or [entry for entry in found.entries if extension_of(entry.name) not in _STRAYS]:
            return kept
        raise NotFound(f"There are no {base.name} shards in {source!r}, only {_names(found.entries)}.")

    def _detect(self, source: str, found: SourceFiles) -> list[Entry]:
        formats = detectable()
        for precedence in Precedence:
            if matches := self._match([each for each in formats if each.precedence is precedence], found):
                break
        else:
            unread = strangers.unread_format(found, self._heads)
            matches = {} if unread else self._doubtful(formats, found)
            if not matches:
                self._report_nothing(source, found, unread)
                return []
        if len(matches) > 1 and precedence is Precedence.LAST:  # one is data, and the other lies beside it
            most = _likelier(matches)
            matches = {most: matches[most]}
        for format, entries in matches.items():
            if not self.format:
                self.format, self._example = format, entries[0].path
            for entry in entries if format is not self.format else ():
                self._report(self._two_formats(entry, format))
        return matches.get(self.format, []) if self.format else []

    def _match(self, formats: Sequence[Format], found: SourceFiles) -> Matches:
        """The files that are in these formats, by their names or else by their first bytes."""
        entries = _without_leftovers(formats, found)
        by_name = [_named(formats, entry.name) for entry in entries]
        telling = set() if any(by_name) else {e for format in formats for e in format.companion_extensions}
        if formats[0].precedence is Precedence.FIRST:
            telling.clear()
        unknown = [
            entry
            for entry, format in zip(entries, by_name, strict=True)
            if not format and (entry.explicit or extension_of(entry.name) in telling or not _is_stray(entry))
        ]
        by_content = self._by_content(formats, unknown)
        for entry, format in by_content.items():
            if len(found.warnings) < _MOST_WARNINGS:
                found.warnings += _doubts(entry, format, formats, named=any(by_name))
        matches: Matches = {}
        for entry, format in zip(entries, by_name, strict=True):
            if format := format or by_content.get(entry):
                matches.setdefault(format, []).append(entry)
        return matches

    def _by_content(self, formats: Sequence[Format], entries: Sequence[Entry]) -> dict[Entry, Format | None]:
        """Manifests are left out."""
        if not entries:
            return {}
        context = self._context

        def sniff(entry: Entry) -> Format | None:
            head = self._head(entry)
            recognising = (format for format in formats if format.recognises_file(entry, head, context))
            return None if is_manifest(head) else next(recognising, None)

        context.progress.begin("detecting formats", len(entries))
        found = context.storage.each(sniff, entries, context.progress, remote=entries[0].file.remote)
        self._refuse_manifest(entries[0])
        # A file named like its neighbours, but for their numbers, is one of them with a damaged start.
        patterns = {_pattern(entry): format for entry, format in zip(entries, found, strict=True) if format}
        return {
            entry: format or patterns.get(_pattern(entry))
            for entry, format in zip(entries, found, strict=True)
            if not is_manifest(self._heads[entry])
        }

    def _doubtful(self, formats: Sequence[Format], found: SourceFiles) -> Matches:
        for format in formats:
            entries = [e for e in found.entries if extension_of(e.name) in format.doubtful_extensions]
            if entries := [entry for entry in entries if not is_manifest(self._head(entry))]:
                return {format: entries}
        return {}

    def _head(self, entry: Entry) -> bytes:
        if entry not in self._heads:
            self._heads[entry] = head_of(entry, self._context)
        return self._heads[entry]

    def _refuse_manifest(self, entry: Entry) -> None:
        named = any(
            format.precedence is Precedence.FIRST and format.claims(entry.name) for format in detectable()
        )
        if entry.explicit and not named and is_manifest(self._head(entry)):
            raise DataError(
                f"Manifest {entry.path!r} must be a dataset's only source. Join several with Mix."
            )

    def _report_nothing(self, source: str, found: SourceFiles, unread: str | None) -> None:
        first = found.entries[0]
        if first.explicit:
            what = f"File {first.path!r} is in no format that is read, going by its name and first bytes."
            self._report(DataError(f"{what} {unread or 'Check the file, or pass `format`.'}"))
            return
        advice = unread or 'If each file is one row, pass format="files".'
        raise NotFound(f"There are no shards in {source!r}, only {_names(found.entries)}. {advice}")

    def _two_formats(self, entry: Entry, format: Format) -> DataError:
        assert self.format
        return DataError(
            f"A dataset has one format, but {self._example!r} is {self.format.name} "
            f"and {entry.path!r} is {format.name}. "
            f'Choose one with a glob or with format="{self.format.name}", or join two datasets with Mix.'
        )


def _named(formats: Sequence[Format], name: str) -> Format | None:
    for format in formats:
        if format.claims(name):
            return format
    return None


def _is_stray(entry: Entry) -> bool:
    return entry.path.rpartition(".")[2].lower() in _STRAYS


def _without_leftovers(formats: Sequence[Format], found: SourceFiles) -> Sequence[Entry]:
    """If there is no other shard, these are the files that the user means."""
    ends = ((entry, _LEFTOVER.search(entry.name[-16:])) for entry in found.entries)
    leftovers = {entry: None for entry, end in ends if end and _named(formats, entry.name[: -len(end[0])])}
    if not leftovers or not any(_named(formats, entry.name) for entry in found.entries):
        return found.entries
    found.warnings.append(
        f"Backups and unfinished copies, such as {next(iter(leftovers)).path!r}, are skipped. "
        "If one is a shard, rename it."
    )
    return [entry for entry in found.entries if entry not in leftovers]


def _doubts(entry: Entry, format: Format | None, formats: Sequence[Format], *, named: bool) -> list[str]:
    """About a file whose name did not say what it is. `named` is whether its neighbours' names did."""
    if format and named:
        return [
            f"{entry.path!r} is taken for {format.name} by its content, though its neighbours are "
            "named as shards and it is not. If it is a leftover, remove it, or use a glob."
        ]
    extensions = set(entry.name.lower().split(".")[1:])
    if not (format or entry.explicit) and any(extensions.intersection(each.extensions) for each in formats):
        return [f"{entry.path!r} is skipped: it is not a shard as it stands. Is it compressed?"]
    return []


def _likelier(matches: Matches) -> Format:
    """The one with far more files, or else with more bytes. A file about its neighbours does not count."""
    data = {
        format: [entry for entry in entries if not entry.base_name.startswith("metadata.")]
        for format, entries in matches.items()
    }
    fewer, *_, more = sorted(data, key=lambda format: len(data[format]))
    if len(data[more]) > suspicions.FEW_FILES * len(data[fewer]):
        return more
    return max(data, key=lambda format: sum(entry.file.size for entry in data[format]))


def _names(entries: Sequence[Entry]) -> str:
    return ", ".join(repr(entry.name) for entry in entries[:5]) + (", ..." if len(entries) > 5 else "")


def _pattern(entry: Entry) -> str:
    return _NUMBERS.sub("0", entry.base_name)
