"""Signs, in the names of files, that a folder is not what its owner takes it for. Each gives a warning."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from batchwire import Error
from batchwire_server.base.progress import Progress
from batchwire_server.base.sizes import format_size
from batchwire_server.formats import Format, OpenContext, Precedence, SourceFiles, extension_of
from batchwire_server.formats.splits import split_in
from batchwire_server.storage import Entry

_OF_TOTAL = re.compile(r"([0-9]{1,9})[-_]of[-_]([0-9]{1,9})(?![0-9])")
_NUMBERED = re.compile(r"([^0-9]*)(0[0-9]{1,8})([^0-9]*)")
_HOUSEKEEPING = re.compile(
    r"\.|_(?:_MACOSX|_pycache__|temporary|delta_log|change_data|spark_metadata|logs|symlink_format_manifest)\Z"
)
_FOLDERS_SEARCHED = 3
FEW_FILES = 10
"""So many pictures may be only a README's."""


def of_names(
    format: Format, shards: Sequence[Entry], found: SourceFiles, filtered: Collection[str]
) -> list[str]:
    """`filtered` has the columns that the dataset's filter reads."""
    if not shards or found.entries[0].explicit:
        return []
    warnings = list(_of_splits(shards, found, filtered))
    if format.has_headers:
        warnings += _of_totals(shards, found) or _of_gaps(shards, found)
    return warnings


def _of_splits(shards: Sequence[Entry], found: SourceFiles, filtered: Collection[str]) -> Iterator[str]:
    has_train = "train" in "/".join([entry.name for entry in shards]).lower()  # quicker than a search of each
    tagged = [(entry, split) for entry in shards if (split := split_in(entry.name))] if has_train else []
    examples = {split.kind: (entry, split) for entry, split in reversed(tagged)}
    if "train" in examples and len(examples) > 1 and 2 * len(tagged) >= len(shards):
        entry, split = examples.pop("train")
        if split.partition_key in filtered:
            return
        other, _ = next(iter(examples.values()))
        folders = {train.name[: its.start] for train, its in tagged if its.kind == "train"}
        cure = found.root + (folders.pop() if len(folders) == 1 else "**/") + split.glob
    elif any(entry.name == "dataset_dict.json" for entry in found.entries):
        entry, other = shards[0], shards[-1]
        if (folder := entry.name.partition("/")[0]) == other.name.partition("/")[0]:
            return
        cure = found.root + folder
    else:
        return
    yield (
        f"{found.root!r} holds several splits, such as {entry.name!r} and {other.name!r}, and all are served "
        f"as one dataset. To read one, name it: {cure!r}. If all are meant, list them as separate sources."
    )


def _of_totals(shards: Sequence[Entry], found: SourceFiles) -> list[str]:
    """For names such as train-00003-of-00008."""
    sets: dict[str, dict[int, set[int]]] = {}
    for entry in shards:
        match = _OF_TOTAL.search(entry.name)
        # A glob that spells out some of the number chooses shards on purpose.
        if match and (found.is_folder or any(match[1] in text for text in entry.wildcards)):
            totals = sets.setdefault(entry.name[: match.start()], {})
            totals.setdefault(int(match[2]), set()).add(int(match[1]))
    for prefix, totals in sets.items():
        where = f"The names of the shards {found.root + prefix + '*'!r}"
        if len(totals) > 1:
            return [
                f"{where} show sets of {' and of '.join(map(str, sorted(totals)))} shards, so the data was "
                "written more than once, and rows may come twice. Remove the older set, or use a glob."
            ]
        [(total, numbers)] = totals.items()
        if len(numbers) < total:
            first = int(total in numbers and 0 not in numbers)
            missing = next(number for number in range(first, total + 1) if number not in numbers)
            return [
                f"{where} say that there are {total:,}, but only {len(numbers):,} are there: number "
                f"{missing} is missing. Finish the copy or download. If that is meant, list the files."
            ]
    return []


def _of_gaps(shards: Sequence[Entry], found: SourceFiles) -> list[str]:
    """For names with one padded number, such as shard-000003.tar. Spark's, which have gaps, have more."""
    runs: dict[tuple[str, str, str], set[int]] = {}
    for entry in shards:
        folder, _, name = entry.name.rpartition("/")
        match = _NUMBERED.fullmatch(name.removesuffix(".bz2"))
        if match and "=" not in folder and (found.is_folder or any(match[2] in t for t in entry.wildcards)):
            runs.setdefault((folder, match[1], match[3]), set()).add(int(match[2]))
    for (folder, before, after), numbers in runs.items():
        first, last = min(numbers), max(numbers)
        # The last numbers may need no padding, so only gaps below the highest padded one count.
        if first <= 1 and len(numbers) < last + 1 - first <= len(numbers) * 4 / 3:
            missing = next(number for number in range(first, last) if number not in numbers)
            pattern = f"{found.root}{folder}{'/' * bool(folder)}{before}*{after}"
            return [
                f"The shards {pattern!r} are numbered from {first} to {last}, but number {missing} is "
                f"missing. Finish the copy or download. If that is meant, list the files."
            ]
    return []


def of_other_data(
    format: Format, shards: Sequence[Entry], found: SourceFiles, formats: Sequence[Format]
) -> Iterator[str]:
    """Files that lost to the shards in detection, and are more likely to be the data."""
    if len(found.entries) == len(shards):
        return
    names, shard_bytes = {entry.name for entry in shards}, sum(entry.file.size for entry in shards)
    others = [entry for entry in found.entries if entry.name not in names]
    stems = {name.rpartition(".")[0] for name in names}
    for rival in formats:
        if rival is format or rival.precedence is Precedence.FIRST:
            continue
        theirs = [entry for entry in others if rival.claims(entry.name)]
        only_pictures = not format.has_headers and len(shards) <= FEW_FILES
        if only_pictures:
            theirs += [
                entry
                for entry in others
                if extension_of(entry.name) in rival.doubtful_extensions and entry.file.size > shard_bytes
            ]
            theirs = [entry for entry in theirs if not entry.base_name.startswith("metadata.")]
        nbytes = sum(entry.file.size for entry in theirs)
        if not rival.has_headers:
            likely = len(theirs) > len(shards) + 1 and (
                nbytes > shard_bytes or len(theirs) > FEW_FILES * len(shards)
            )
        elif only_pictures:
            likely = bool(theirs)
        else:
            twinned = any(entry.name.rpartition(".")[0] in stems for entry in theirs)
            likely = (twinned and rival.precedence is Precedence.USUAL) or (
                nbytes > shard_bytes and format.has_headers
            )
        if likely:
            yield (
                f"{found.root!r} is read as {format.name}, but it also holds {format_size(nbytes)} in "
                f"{rival.title} files, such as {theirs[0].name!r}. To read those, pass "
                f'format="{rival.name}". If this is right, pass format="{format.name}".'
            )
            return


def of_hidden_data(format: Format, found: SourceFiles, context: OpenContext) -> Iterator[str]:
    """Names that start with _ or a dot are passed over, since writers keep their own files so."""
    extensions = {extension_of(entry.name) for entry in found.entries[:100]} - {""}
    folders = []

    def is_data(name: str) -> bool:
        return format.claims(name) or (not format.extensions and extension_of(name) in extensions)

    for path in sorted(found.hidden):
        name = path.rpartition("/")[2]
        if is_data(name) and not name.startswith("._"):
            yield _skipped(path, f"{found.root}**/{name[0]}*.{extension_of(name)}")
            return
        is_marker = format.has_headers and name.isupper()  # such as _SUCCESS. A class may be named so too
        if not (_HOUSEKEEPING.match(name) or is_marker) and ("=" in name or "." not in name):
            folders.append(path)
    for path in folders[:_FOLDERS_SEARCHED]:
        with suppress(Error):
            entries = context.storage.find(path, context.access, Progress())
            if any(is_data(entry.name) for entry in entries):
                yield _skipped(path, path if format.has_headers else None)  # as a source, it has no label
                return


def _skipped(path: str, source: str | None) -> str:
    otherwise = f", or add {source!r} to the list of sources" if source else ""
    return (
        f"{path!r} looks like data, but is skipped, as are all names that start with _ or a dot. "
        f"Rename such files{otherwise}."
    )
