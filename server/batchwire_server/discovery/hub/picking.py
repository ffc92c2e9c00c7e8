"""Finds the shards of the split that a dataset's `subset` and `split_name` name."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from batchwire import DataError, Dataset, NotFound
from batchwire_server.discovery import checks, metadata
from batchwire_server.discovery.detection import Detector, detectable, is_data
from batchwire_server.discovery.hub import settings
from batchwire_server.discovery.hub.card import HubConfig, literal
from batchwire_server.discovery.hub.repository import Repository
from batchwire_server.discovery.hub.splits import (
    DATASET_DICT,
    by_names,
    fixed_folder,
    matching,
    splits_of,
    usual_name,
)
from batchwire_server.formats import FORMATS, Format, OpenContext, Reader, SourceFiles, extension_of, sidecars
from batchwire_server.formats.class_folders import with_stated_classes
from batchwire_server.formats.splits import is_split
from batchwire_server.storage import Entry
from batchwire_server.storage.globs import first_wildcard

_KINDS = {
    **dict.fromkeys(("parquet", "geoparquet", "gpq"), "parquet"),
    "arrow": "arrow",
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    "txt": "text",
    "tar": "webdataset",
}
"""The format of each extension that `datasets` reads. Of equally many files, it prefers the earlier."""
_MEDIA = ("images", "sound", "video")
_PREFERRED = (*_KINDS.values(), *_MEDIA)
_CHOOSES_NUMBERS = re.compile(r"[0-9][^/]*[*?]|\[")
_MOST_NAMED = 20


@dataclass(frozen=True)
class Picked:
    """One split's shards, with what its card says of them."""

    format: Format
    shards: list[Entry]
    changed_ns: int
    config: HubConfig
    card: str
    rows: int | None

    def check(self, reader: Reader, context: OpenContext, *, whole: bool) -> None:
        """Compare the open shards with the card. `whole` says that none has been pruned."""
        for problem in settings.other_types(self.config, reader, self.card):
            context.refuse(settings.REFUSAL, problem)
        if whole and self.rows not in (None, reader.layout.rows):
            context.refuse(
                "missing_shards",
                f"{self.card!r} says that the split has {self.rows:,} rows, but its files hold "
                f"{reader.layout.rows:,}. Finish the download, or bring the card up to date.",
            )


def pick(dataset: Dataset, context: OpenContext, until_ns: int | None) -> Picked:
    """`until_ns` is as for `list_files`."""
    repository = Repository(dataset.source[0], context, until_ns)
    config, card = _config(repository, dataset.subset), repository.card
    splits = splits_of(config, repository.names)
    asked = dataset.split_name and usual_name(dataset.split_name, splits)
    chosen = _splits(repository.root, config, list(splits), asked, context)
    meant = _spelled_out(repository, [p for split in chosen for p in (config.patterns or {}).get(split, ())])
    names = [name for split in chosen for name in splits[split]() if not name.endswith(DATASET_DICT)]
    if not names:
        raise NotFound(f"{repository.root!r} has no files for the split {chosen[0]!r} of {config.name!r}.")
    found = SourceFiles([repository.entries[name] for name in names], repository.hidden, until_ns=until_ns)
    format, shards = _shards(dataset, found, config, card, context)
    settings.refuse_unhonoured(config, format.name, card, context)
    if format.name == "files" and shards:
        shards = _media(shards, found, config, splits, context)
    if until_ns is None:
        unsplit = not (config.patterns or len(splits) > 1 or by_names(sorted(names)))
        source = checks.ListedSource(found, [entry for entry in shards if entry.name not in meant])
        checks.check_picked(format, source, dataset, context, unsplit=unsplit)
    # The choice rests on the names of the other splits' files too.
    changed_ns = max(found.changed_ns, *(entry.file.modified_ns for entry in repository.entries.values()))
    rows = sum(config.sizes[split] for split in chosen) if set(chosen) <= config.sizes.keys() else None
    return Picked(format, shards, changed_ns, config, card, rows)


def _config(repository: Repository, subset: str | None) -> HubConfig:
    configs = {config.name: config for config in repository.configs}
    if subset:
        if subset not in configs:
            raise NotFound(f"{repository.root!r} has no subset {subset!r}, only {_listed(configs)}.")
        return configs[subset]
    if len(defaults := [config for config in configs.values() if config.is_default]) != 1:
        raise DataError(
            f"{repository.root!r} has several configs, and no one default: {_listed(configs)}. Pick one, as "
            f'in subset="{next(iter(configs))}".'
        )
    return defaults[0]


def _splits(
    root: str, config: HubConfig, known: list[str], name: str | None, context: OpenContext
) -> list[str]:
    where = repr(root) if config.name == "default" else f"Subset {config.name!r} of {root!r}"
    if name:
        if name not in known:
            hint = " To take some of its rows, use `select` or `split`." if "[" in name else ""
            raise NotFound(f"{where} has no split {name!r}, only {_listed(known)}.{hint}")
        return [name]
    if len(known) > 1:
        context.refuse(
            "several_splits",
            f"{where} has several splits, which would be served as one dataset: {_listed(known)}. Pick one, "
            f'as in split_name="{"train" if "train" in known else known[0]}".',
        )
    return known


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:_MOST_NAMED])) + ", ..." * (len(names) > _MOST_NAMED)


def _spelled_out(repository: Repository, patterns: Sequence[str]) -> set[str]:
    """The files that a card names one by one or by their numbers. They are taken as meant, and must exist."""
    names: set[str] = set()
    for pattern in patterns:
        is_name = first_wildcard([pattern]) == 1
        if is_name or _CHOOSES_NUMBERS.search(pattern.removeprefix(fixed_folder(pattern))):
            names.update(own := matching(pattern, repository.names(pattern)))
            if is_name and not own:
                raise NotFound(
                    f"{repository.card!r} lists {pattern!r}, but there is no such data file. "
                    "Finish the download."
                )
    return names


def _kind_of(name: str) -> str | None:
    if metadata.is_media(name):
        is_video = extension_of(name) in sidecars.VIDEO_EXTENSIONS
        return "images" if FORMATS["files"].claims(name) else "video" if is_video else "sound"
    return _KINDS.get(extension_of(name, under_compression=True))


def _commonest_kind(entries: Sequence[Entry]) -> str | None:
    """The kind of file that `datasets` would read. None if there is none, or some are in formats it lacks."""
    voters = [entry for entry in entries if not metadata.is_metadata(entry)] or entries
    kinds = [_kind_of(entry.name) for entry in voters]
    unknown = [entry for entry, kind in zip(voters, kinds, strict=True) if not kind]
    if any(format.claims(entry.name) for format in detectable() for entry in unknown):
        return None
    votes = Counter(filter(None, kinds))
    return max(votes, key=lambda kind: (votes[kind], -_PREFERRED.index(kind)), default=None)


def _shards(
    dataset: Dataset, found: SourceFiles, config: HubConfig, card: str, context: OpenContext
) -> tuple[Format, list[Entry]]:
    """The split's files of the commonest kind, or else those that are detected as in any folder."""
    kind = None if dataset.format else _commonest_kind(found.entries)
    data = [entry for entry in found.entries if not kind or _kind_of(entry.name) == kind]
    if kind in _MEDIA:
        format, shards = FORMATS["files"], data
        if not any(map(metadata.is_metadata, found.entries)):
            _refuse_other_media(shards[0], found.entries, context)
        elif kind != "images":  # The metadata says what the rows are, and may list both of these.
            shards = [entry for entry in found.entries if _kind_of(entry.name) in ("sound", "video")]
    else:
        option = dataset.format or (None if kind == "json" else kind)  # JSON may be lines or arrays
        if option == "csv":
            extensions = {extension_of(entry.name, under_compression=True) for entry in data}
            option = settings.csv_of(config, extensions, card, context)
        detector = Detector(option, context)
        shards, others = detector.sort(found.root, replace(found, entries=data))
        format = detector.format or FORMATS["files"]  # there is none only if every file was reported
        if not kind and found.until_ns is None:
            checks.check_skipped(format, [checks.ListedSource(found, shards, others)], dataset, context)
    read = {entry.name for entry in shards}
    for entry in found.entries if kind else ():
        if entry.name not in read and _would_be_read(entry, str(kind)):
            context.refuse(
                "skipped_files",
                f"{entry.path!r} belongs to the split, but cannot be read with its {format.title} files, and "
                "would be skipped. Unpack or convert it, or name the other files with a glob.",
            )
            break
    return format, shards


def _refuse_other_media(shard: Entry, entries: Sequence[Entry], context: OpenContext) -> None:
    """The commonest kind need not be the data: images may be thumbnails, and sound the videos' own."""
    others = set(_MEDIA) - {_kind_of(shard.name)}
    for entry in entries:
        if _kind_of(entry.name) in others and is_data(entry, FORMATS["files"]):
            context.refuse(
                "skipped_files",
                f"The split holds two kinds of data: {_kind_of(shard.name)} such as {shard.path!r}, and "
                f"{_kind_of(entry.name)} such as {entry.path!r}, which would be skipped. Choose one with a "
                "glob, in place of `subset` and `split_name`.",
            )
            return


def _would_be_read(entry: Entry, kind: str) -> bool:
    """Whether `datasets` may take it for data among files of this kind, as it does a ZIP archive."""
    name = entry.base_name
    extensions = name.lower().split(".")[1:]
    if sidecars.is_description(name) or sidecars.is_datasets_cache(name) or not extensions:
        return False
    if kind in _MEDIA:
        return not (_kind_of(name) or sidecars.is_note(name) or name.lower() in sidecars.DESKTOP_FILES)
    return extensions[-1] == "zip" or (
        kind in map(_KINDS.get, extensions) and not name.lower().startswith("licen")
    )


def _media(
    shards: list[Entry],
    found: SourceFiles,
    config: HubConfig,
    splits: Mapping[str, Callable[[], Sequence[str]]],
    context: OpenContext,
) -> list[Entry]:
    """Files that are each a row, with their metadata, or else with the classes that their folders name."""
    tables = list(filter(metadata.is_metadata, found.entries))
    files = [entry for entry in shards if not metadata.is_metadata(entry)] or shards
    if tables and not literal(config.settings.get("drop_metadata")):
        return metadata.joined(files, tables, found, context)
    # Every split's folders count, so that all the splits number the classes alike.
    kinds = {(_kind_of(entry.name) or extension_of(entry.name)) for entry in files}
    names = (name for split in splits.values() for name in split())
    folders = {name.rpartition("/")[0] for name in names if (_kind_of(name) or extension_of(name)) in kinds}
    folders = {found.root + folder if folder else found.root[:-1] for folder in folders}
    classes = sorted({folder.rpartition("/")[2] for folder in folders})
    if (dropped := literal(config.settings.get("drop_labels"))) is None:
        are_splits = len(splits) > 1 and all(name in splits or is_split(name) for name in classes)
        dropped = are_splits or len(classes) == 1 or len({folder.count("/") for folder in folders}) > 1
    return with_stated_classes(files, [] if dropped or tables else classes)
