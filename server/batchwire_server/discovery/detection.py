"""Which of the files found are shards, and of what format."""

import re
from collections.abc import Iterable, Sequence

from batchwire import Csv, DataError, NotFound, Raw
from batchwire._shared.data.rules import Rules
from batchwire_server.discovery import foreign_files
from batchwire_server.discovery.manifest import is_manifest
from batchwire_server.formats import (
    FORMATS,
    Format,
    OpenContext,
    Precedence,
    SourceFiles,
    extension_of,
    format_for,
    sidecars,
)
from batchwire_server.storage import Entry
from batchwire_server.storage.streams import COMPRESSED_EXTENSIONS

HEAD_BYTES = 1024
FEW_PICTURES = 10
"""Up to this many pictures may be only a README's illustrations."""
_NUMBERS = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*")
_INDENTED_OBJECT = re.compile(rb"\s*\{[ \t\r]*\n")

FilesByFormat = dict[Format | None, list[Entry]]
"""Files by their format, and under None those that have none."""


def detectable() -> list[Format]:
    """The formats that can be detected, in order of preference."""
    formats = (
        format for format in FORMATS.values() if format.detection.detected and not format.detection.variant_of
    )
    return sorted(formats, key=lambda format: format.detection.precedence)


def base_of(format: Format) -> Format:
    """The format that its files are detected as."""
    return FORMATS[format.detection.variant_of or format.name]


def is_data(entry: Entry, format: Format) -> bool:
    """Whether a file of this format counts as data even where there are files of another."""
    if not format.has_headers:
        return not sidecars.is_illustration(entry.name)
    return not sidecars.is_description(entry.name)


class Detector:
    """Finds one dataset's format, and tells its shards from other files, source by source."""

    def __init__(self, format: str | Raw | Csv | None, context: OpenContext) -> None:
        self._given = None if format is None else format_for(format)
        self.format = self._given
        """The format that the user gave, or else the one detected so far."""
        self._context, self._formats = context, detectable()
        self._heads: dict[Entry, bytes] = {}
        self._claims: dict[str, Format | None] = {}
        self._example = ""

    def sort(self, source: str, found: SourceFiles) -> tuple[list[Entry], FilesByFormat]:
        """Those of a source's files that are shards, and the files that are not of the dataset's format."""
        self._heads = {}
        by_format = self._of_given(self._given, source, found) if self._given else self._detect(source, found)
        if not (self.format and (candidates := by_format.pop(base_of(self.format), None))):
            return [], {}
        return self.format.shards_among(candidates, found, self._context), by_format

    def _of_given(self, format: Format, source: str, found: SourceFiles) -> FilesByFormat:
        base, first = base_of(format), found.entries[0]
        if first.explicit:
            self._refuse_manifest(first)
        if first.explicit or not (base.has_headers and base.detection.detected):
            # Any file could be one of this format's.
            return {base: list(found.entries)}
        if base in (by_format := self._classify(found, [base])):
            return by_format
        if fallback := self._fallback([base], found):
            return by_format | fallback
        # The names may mislead. If not, reading the files says what is wrong.
        if kept := [entry for entry in found.entries if not self._never_a_shard(entry)]:
            return {base: kept}
        if not (found.is_folder or base.detection.extensions) and base.detection.fallback_extensions:
            return {base: list(found.entries)}  # any text may be chosen by a glob
        raise NotFound(f"There are no {base.name} shards in {source!r}, only {_names(found.entries)}.")

    def _detect(self, source: str, found: SourceFiles) -> FilesByFormat:
        by_format = self._classify(found, self._formats)
        npy = FORMATS["npy"]
        if FORMATS["megatron"] in by_format and npy in by_format:
            by_format[npy] = [entry for entry in by_format[npy] if not sidecars.is_megatron_cache(entry.name)]
        present = [format for format in self._formats if by_format.get(format)]
        if recordings := self._recordings(present, by_format, found):
            others = [e for e in by_format[None] if extension_of(e.name) not in sidecars.RECORDING_EXTENSIONS]
            by_format |= {None: others, FORMATS["files"]: recordings}
            present = [FORMATS["files"]]
        elif not present:
            unread = foreign_files.unread_format(found, self._heads)
            if unread or not (fallback := self._fallback(self._formats, found)):
                self._report_nothing(source, found, unread)
                return {}
            by_format |= fallback
            present = [format for format in self._formats if format in by_format]
        elif len(found.entries) > 1 and "skipped_files" not in self._context.accept:
            present = self._with_data(present, by_format, found)
        chosen = present[0]
        if len(present) > 1 and chosen.detection.precedence is Precedence.LAST:
            chosen = _likelier(present, by_format)
        if not self.format:
            self.format, self._example = chosen, by_format[chosen][0].path
        if chosen is not self.format:
            for entry in by_format[chosen]:
                self._context.report(self._two_formats(entry, chosen))
            return {}
        return by_format

    def _recordings(self, present: list[Format], by_format: FilesByFormat, found: SourceFiles) -> list[Entry]:
        """The sound and video files, if they are the source's data. Any other data comes before them."""
        loose = by_format.get(None, ())
        recordings = [entry for entry in loose if extension_of(entry.name) in sidecars.RECORDING_EXTENSIONS]
        if not recordings or (found.is_folder and all(sidecars.is_illustration(e.name) for e in recordings)):
            return []
        others = {format: by_format[format] for format in present}
        first_rules = self._context.rules is Rules.V1
        # Many .json files beside as many recordings are their labels.
        if not others and (first_rules or len(recordings) <= FEW_PICTURES):
            others = {f: own for f, own in self._fallback([FORMATS["jsonl"]], found).items() if f}
        has_data = any(first_rules or is_data(entry, format) for format in others for entry in others[format])
        return [] if has_data else recordings

    def _with_data(self, present: list[Format], by_format: FilesByFormat, found: SourceFiles) -> list[Format]:
        """The formats whose files are data, so that a logo or a list of labels does not pass for it."""
        if data := [f for f in present if any(is_data(entry, f) for entry in by_format[f])]:
            return data
        if sum(len(by_format[format]) for format in present) <= FEW_PICTURES:
            tables = [format for format in self._formats if format.name != "text"]  # which may be captions
            for format, entries in self._fallback(tables, found).items():
                if format and any(is_data(entry, format) for entry in entries):
                    by_format[format] = entries
                    return [format]
        return present

    def _classify(self, found: SourceFiles, wanted: Sequence[Format]) -> FilesByFormat:
        """Each file's format by its name, or else, if it is one of those wanted, by its first bytes."""
        formats = [self._named(entry.name) for entry in found.entries]
        named = set(formats).intersection(wanted)
        least = min((format.detection.precedence for format in wanted if format in named), default=None)
        # An index is opened only where it may be all that shows a shard, as there may be thousands.
        indexes = {
            e for format in wanted for e in format.detection.companion_extensions if least != Precedence.USUAL
        }

        def is_unknown(entry: Entry, format: Format | None) -> bool:
            if format:
                return format in doubted and (entry.explicit or not self._never_a_shard(entry))
            if self._never_a_shard(entry):
                return entry.explicit or extension_of(entry.name) in indexes
            end = sidecars.LEFTOVER.search(entry.name[-16:])
            original = end and self._named(entry.name[: -len(end[0])])
            # Where there is no other shard, a leftover is the file that the user means.
            return not (original and least is not None and least <= original.detection.precedence)

        # A name may mislead, so the content counts where the file would be skipped, or under the first rules.
        first_rules = self._context.rules is Rules.V1
        doubted = {f for f in self._formats if f.scans and (first_rules or f not in wanted)}
        suspects = (n for n, format in enumerate(formats) if not format or format in doubted)
        unknown = [number for number in suspects if is_unknown(found.entries[number], formats[number])]
        by_content = self._by_content(wanted, [found.entries[number] for number in unknown])
        for number, format in zip(unknown, by_content, strict=True):
            if not formats[number] or (format and format.detection.precedence is Precedence.USUAL):
                formats[number] = format
        by_format: FilesByFormat = {}
        for entry, format in zip(found.entries, formats, strict=True):
            by_format.setdefault(format, []).append(entry)
        return by_format

    def _named(self, name: str) -> Format | None:
        stem, dot, extension = name.rpartition(".")
        if not dot or "/" in extension:
            return None
        if extension not in self._claims and extension.lower() in COMPRESSED_EXTENSIONS:
            extension = f"{extension_of(stem)}.{extension}"
        if extension not in self._claims:
            self._claims[extension] = next((f for f in self._formats if f.claims(f"a.{extension}")), None)
        return self._claims[extension]

    def _never_a_shard(self, entry: Entry) -> bool:
        """Whether its name shows that it has no header to recognise."""
        extension = entry.name.rpartition(".")[2].lower()
        if extension in sidecars.SIDECAR_EXTENSIONS or extension in sidecars.MEDIA_EXTENSIONS:
            return True
        return bool((format := self._named(entry.name)) and not format.has_headers)

    def _by_content(self, formats: Sequence[Format], entries: Sequence[Entry]) -> list[Format | None]:
        """Each file's format by its first bytes, or None. A manifest counts as having none."""
        if not entries:
            return []
        context = self._context

        def sniff(entry: Entry) -> Format | None:
            head = self._head(entry)
            recognising = (f for f in formats if f.recognises(head) or self._has_index(entry, f))
            return None if is_manifest(head) else next(recognising, None)

        context.progress.begin("detecting formats", len(entries))
        found = context.storage.parallel_map(sniff, entries, context.progress, remote=entries[0].file.remote)
        self._refuse_manifest(entries[0])
        # A file named like its neighbours, but for their numbers, is one of them with a damaged start.
        recognised = [(entry, format) for entry, format in zip(entries, found, strict=True) if format]
        recognised.sort(key=lambda pair: -pair[1].detection.precedence)
        patterns = {_pattern(entry): format for entry, format in recognised}
        return [
            format
            if is_manifest(self._heads[entry]) or (format and format.detection.precedence is Precedence.USUAL)
            else patterns.get(_pattern(entry))
            for entry, format in zip(entries, found, strict=True)
        ]

    def _has_index(self, entry: Entry, format: Format) -> bool:
        """A .bin of tokens has no header of its own, so it is known by the start of the index beside it."""
        if extension_of(entry.name) != "bin" or format.detection.extensions:
            return False
        indexes = format.companions(entry, self._context)
        return any(format.recognises(self._context.storage.read_head(file, HEAD_BYTES)) for file in indexes)

    def _fallback(self, formats: Sequence[Format], found: SourceFiles) -> FilesByFormat:
        """For a source with no other data: the format of the weightiest file, with all the files of that."""
        by_format = {format: own for format in formats if (own := self._fallback_files(format, found))}
        if not by_format:
            return {}

        def weight(format: Format) -> tuple[bool, bool, int, bool]:
            entry = max(by_format[format], key=_likelihood)
            head, is_json = self._head(entry), extension_of(entry.name) == "json"
            if is_json:  # which holds rows whatever it is called, unless it is laid out as a config is
                has_rows = not (sidecars.is_writers_json(entry.base_name) or _INDENTED_OBJECT.match(head))
            else:
                has_rows = is_data(entry, format)
            only_choice = is_json and self._context.rules is Rules.V1
            return only_choice, has_rows, entry.file.size, format.prefers(head)

        chosen = max(by_format, key=weight)
        return {chosen: by_format[chosen]}

    def _fallback_files(self, format: Format, found: SourceFiles) -> list[Entry]:
        extensions = format.detection.fallback_extensions
        entries = [
            entry
            for entry in (found.entries if extensions else ())
            if extension_of(entry.name, under_compression=True) in extensions
            and (self._given or not self._named(entry.name))
            and not (extension_of(entry.name) == "json" and is_manifest(self._head(entry)))
        ]
        if self._given or "json" in extensions or not entries or entries[0].explicit:
            return entries
        # A README is no dataset, and neither is a list of files that are in some unknown format.
        if format.name == "text" and not any(is_data(entry, format) for entry in entries):
            return []
        stems = {entry.name.partition(".")[0] for entry in entries}
        unknown = (
            entry
            for entry in found.entries
            if not (self._named(entry.name) or sidecars.is_note(entry.base_name))
            and entry.name.partition(".")[0] not in stems
        )
        return entries if _bytes_in(entries) >= _bytes_in(unknown) else []

    def _head(self, entry: Entry) -> bytes:
        if entry not in self._heads:
            self._heads[entry] = self._context.storage.read_head(entry.file, HEAD_BYTES)
        return self._heads[entry]

    def _refuse_manifest(self, entry: Entry) -> None:
        if entry.explicit and not self._named(entry.name) and is_manifest(self._head(entry)):
            raise DataError(
                f"Manifest {entry.path!r} must be a dataset's only source. Join several with Mix."
            )

    def _report_nothing(self, source: str, found: SourceFiles, unread: str | None) -> None:
        first = found.entries[0]
        if first.explicit:
            what = f"File {first.path!r} is in no format that is read, going by its name and first bytes."
            self._context.report(DataError(f"{what} {unread or 'Check the file, or pass `format`.'}"))
            return
        advice = (
            unread
            or 'If each file is one row, pass format="files". To read a table or a text among them, name it.'
        )
        raise NotFound(f"There are no shards in {source!r}, only {_names(found.entries)}. {advice}")

    def _two_formats(self, entry: Entry, format: Format) -> DataError:
        assert self.format
        return DataError(
            f"A dataset has one format, but {self._example!r} is {self.format.name} "
            f"and {entry.path!r} is {format.name}. "
            f'Choose one with a glob or with format="{self.format.name}", or join two datasets with Mix.'
        )


def _likelier(formats: Sequence[Format], by_format: FilesByFormat) -> Format:
    """The format with far more files, or else with more bytes. Metadata files do not count."""
    data = {
        format: [entry for entry in by_format[format] if not entry.base_name.startswith("metadata.")]
        for format in by_format
        if format and format in formats
    }
    fewer, *_, more = sorted(data, key=lambda format: len(data[format]))
    if len(data[more]) > FEW_PICTURES * len(data[fewer]):
        return more
    return max(data, key=lambda format: _bytes_in(data[format]))


def _likelihood(entry: Entry) -> tuple[bool, bool, int]:
    """Orders files of one format by how likely they are to be the data."""
    return (
        not sidecars.is_description(entry.name),
        not sidecars.is_writers_json(entry.base_name),
        entry.file.size,
    )


def _bytes_in(entries: Iterable[Entry]) -> int:
    return sum(entry.file.size for entry in entries)


def _names(entries: Sequence[Entry]) -> str:
    return ", ".join(repr(entry.name) for entry in entries[:5]) + (", ..." if len(entries) > 5 else "")


def _pattern(entry: Entry) -> str:
    return _NUMBERS.sub("0", entry.base_name)
