"""Labels from folders' names. As in torchvision, a source's top folders are numbered in plain string order.

A folder that gives no row keeps its number, so that a train and a test set agree whatever each lacks. The
listing notes such folders in one shard's header, where a manifest keeps them. It notes there too a table or
an annotation that lies beside the only folder of rows, since the labels are then likely to be in that.

A split of a Hugging Face repository has its classes stated there instead. A file's class is then the folder
that it lies in directly.
"""

import json
from collections.abc import Sequence

import numpy as np

from batchwire import DataError
from batchwire._shared.data.rules import Rules
from batchwire._shared.position import short_hash
from batchwire_server.formats import SourceFiles
from batchwire_server.formats.classes import Classes, Numbering, clash, merged
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.sidecars import is_table
from batchwire_server.formats.splits import is_split
from batchwire_server.storage import Entry

LABEL = "label"
_FOLDERS, _STATED, _LABELS_BESIDE = "folders", "stated_classes", "labels_beside"  # in a header


def with_class_folders(rows: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
    """One source's files, with its class folders added to the first if the names may not show them all."""
    if context.rules is Rules.V1 or not rows or not all("/" in entry.name for entry in rows):
        return rows
    folders = {entry.name.partition("/")[0] for entry in rows}
    others = context.storage.other_folders(found.root, folders, context.progress)
    if found.until_ns is not None:
        others = {name: changed for name, changed in others.items() if changed <= found.until_ns}
    found.changed_ns = max([found.changed_ns, *others.values()])
    labels = _labels_beside(min(folders), rows, found) if len(folders) == 1 else None
    facts = {_LABELS_BESIDE: labels} if labels else {}
    # A file that is reached twice is read once, which may leave a folder of links with no rows.
    if facts or others or len({entry.file.uri for entry in rows}) < len(rows):
        facts[_FOLDERS] = json.dumps(sorted([*folders, *others]))
    return [rows[0]._replace(facts=tuple(facts.items())), *rows[1:]] if facts else rows


def _labels_beside(folder: str, rows: list[Entry], found: SourceFiles) -> str | None:
    """Outside the rows' folder: a file that is named after a row, as in YOLO, or else the largest table."""
    if not (outside := [entry for entry in found.entries if not entry.name.startswith(f"{folder}/")]):
        return None
    stems = {entry.base_name.rpartition(".")[0] for entry in rows}
    for entry in outside:
        stem, _, extension = entry.base_name.rpartition(".")
        if extension in ("txt", "xml") and stem in stems:
            return entry.name
    tables = [entry for entry in outside if is_table(entry.base_name)]
    return max(tables, key=lambda entry: entry.file.size).name if tables else None


def with_stated_classes(rows: list[Entry], classes: Sequence[str]) -> list[Entry]:
    """The files of a repository's split, which have these classes, or no labels if there are none."""
    return [*(entry._replace(facts=((_STATED, json.dumps(classes)),)) for entry in rows[:1]), *rows[1:]]


def folder_labels(shards: Sequence[Shard], context: OpenContext) -> tuple[np.ndarray | None, Classes]:
    """Each file's label and the classes. The labels are None if the files lie in no class folders."""
    entries = [shard.entry for shard in shards]
    stated = shards[0].header.get(_STATED)
    folders = [entry.name.partition("/")[0] if "/" in entry.name and not stated else "" for entry in entries]
    plain = tuple(sorted(set(folders)))
    wanted = LABEL in (context.columns or [LABEL])
    if context.classes or stated:
        if not (numbering := context.classes or tuple(map(str, json.loads(str(stated))))):
            return None, Classes()
        folders = [name or entry.path.split("/")[-2] for name, entry in zip(folders, entries, strict=True)]
        if unknown := set(folders).difference(numbering):
            raise DataError(
                f"{entries[folders.index(min(unknown))].path!r} lies in the folder {min(unknown)!r}, which "
                "`classes` does not name. Add it, or leave the folder out with a glob."
            )
    else:
        if wanted and context.rules > Rules.V1:
            _refuse_unclear(shards, folders, context)
        if "" in plain or _are_splits(plain):
            return None, Classes()
        numbering = plain if context.rules is Rules.V1 else _all_folders(shards, folders, agreeing=wanted)
        if _are_splits(numbering):
            return None, Classes()
    numbers = {name: number for number, name in enumerate(numbering)}
    is_plain = numbering[: len(plain)] == plain
    change = "" if is_plain else short_hash([[name, numbers[name]] for name in sorted(set(folders))])
    return np.array([numbers[name] for name in folders], np.int64), Classes({(LABEL,): numbering}, change)


def _are_splits(folders: Numbering) -> bool:
    return len(folders) > 1 and all(map(is_split, folders))


def _all_folders(shards: Sequence[Shard], folders: Sequence[str], *, agreeing: bool) -> Numbering:
    """All class folders, even empty ones. If `agreeing`, refuse sources that number them differently."""
    by_root: dict[str, set[str]] = {}
    for shard, folder in zip(shards, folders, strict=True):
        names = by_root.setdefault(shard.entry.root, set())
        names.add(folder)
        if shard.header:
            names.update(map(str, json.loads(shard.header[_FOLDERS])))
    _, conflict = merged({root: tuple(sorted(names)) for root, names in by_root.items()})
    if conflict and agreeing:
        first, second, how = conflict
        raise DataError(clash(f"The folders {first!r}", repr(second), how, (LABEL,)))
    return tuple(sorted(set().union(*by_root.values())))


def _refuse_unclear(shards: Sequence[Shard], folders: Sequence[str], context: OpenContext) -> None:
    """Refuse a layout that seems to have classes which its top folders alone do not give."""
    entries, distinct = [shard.entry for shard in shards], set(folders)
    unlabelled = 'For files with no labels, pass columns=["data"].'
    few_loose = len(distinct) > 2 and 0 < 2 * folders.count("") < len(folders)
    if few_loose and not shards[0].from_manifest:  # for which `index` has been told to go on
        loose = entries[folders.index("")]
        context.refuse(
            "stray_shards",
            f"Some files, such as {loose.path!r}, lie in no class folder, so the rows would have no `label`. "
            f"To leave those out, name {loose.root + '*/'!r}. {unlabelled}",
        )
    elif len(distinct) == 1 and (cures := _where_labels_may_be(shards)):
        raise DataError(
            f"Every row would have the same `label`, because all the files lie under "
            f"{entries[0].root + folders[0]!r}. {' '.join(cures)} "
            f"If it is one class, pass classes=[{folders[0]!r}]. {unlabelled}"
        )


def _where_labels_may_be(shards: Sequence[Shard]) -> list[str]:
    """For files under one top folder, a sentence for each other place that may hold their labels."""
    cures = []
    if len({shard.entry.name.rpartition("/")[0] for shard in shards}) > 1:
        cures.append("If the folders in that are the classes, name it instead.")
    if noted := next((shard for shard in shards if _LABELS_BESIDE in shard.header), None):
        cures.append(
            f"If {noted.entry.root + str(noted.header[_LABELS_BESIDE])!r} holds labels, the source must be a "
            "table of paths and labels. Give its column of paths to ops.Read, with the `root` that they "
            "start from."
        )
    return cures
