"""A repository's card and files, through `Storage`."""

from collections.abc import Iterable

from batchwire import DataError, NotFound
from batchwire._shared.errors import InvalidRequest
from batchwire_server.discovery.hub.card import OVERRIDES, README, HubConfig, read_configs
from batchwire_server.discovery.hub.splits import fixed_folder
from batchwire_server.formats import OpenContext, extension_of, sidecars
from batchwire_server.storage import Entry
from batchwire_server.storage.local.reading import DanglingLink
from batchwire_server.storage.stores import is_web, without_secrets

_NEVER_DATA = (README, "config.json", "dataset_info.json", "dataset_infos.json", "dummy_data.zip")
_NOTES = sidecars.SIDECAR_EXTENSIONS - {"json", "jsonl", "csv", "tsv", "txt", "pdf"}
_NEEDS_FOLDER = "`subset` and `split_name` pick from a repository. Name the folder, or leave them out."


class Repository:
    """Lists each folder when it is first needed, since one config may be a small part of the whole."""

    def __init__(self, source: str, context: OpenContext, until_ns: int | None) -> None:
        """Files that were written after `until_ns` are passed over."""
        self._context, self._until_ns = context, until_ns
        [source, *others] = context.storage.resolve([source], context.access, context.progress)
        if others:
            raise InvalidRequest(
                "subset and split_name pick from one repository. To read several, use a Mix."
            )
        if is_web(source):
            raise DataError(
                f"{without_secrets(source)!r} is on a web server, which cannot be listed, but `subset` and "
                "`split_name` pick from a folder. For the Hub, write hf://datasets/OWNER/NAME."
            )
        self.root = context.access.absolute(source).rstrip("/") + "/"
        self.card = self.root + README
        self.entries: dict[str, Entry] = {}
        """The files listed so far, by their names, which start from the top."""
        self.hidden: set[str] = set()
        self._listed: dict[str, list[str]] = {}
        cards = {name: context.storage.stat(self.root + name, context.access) for name in (README, OVERRIDES)}
        found = {name: file for name, file in cards.items() if file}
        self.configs = (found and read_configs(self.card, found, context)) or [HubConfig()]

    def names(self, pattern: str) -> list[str]:
        """A `Lister`, which leaves out what is never data."""
        folder = fixed_folder(pattern)
        if "://" in pattern or f"/{pattern}/".startswith(("//", "/../")):
            raise DataError(
                f"{self.card!r} names files outside its repository. Give them as sources instead."
            )
        rest = pattern.removeprefix(folder)
        key = pattern if "/." in f"/{rest}" else folder  # a folder's listing has no names with a dot
        if key not in self._listed:
            names = self._list(folder, rest if key == pattern else "")
            self._listed[key] = sorted(name for name in names if _may_be_data(name))
        return self._listed[key]

    def _list(self, folder: str, glob: str) -> Iterable[str]:
        """Unlike other sources, a repository includes the files whose names start with an underscore."""
        found = {}
        while True:
            hidden: set[str] = set()
            for entry in self._find(folder, glob, hidden):
                name = folder + entry.name
                is_later = self._until_ns is not None and entry.file.modified_ns > self._until_ns
                if not (is_later or (glob and _in_housekeeping(entry.name))):
                    found[name] = entry._replace(name=name, wildcards=(), explicit=False)
            self.hidden |= hidden
            if not any(map(_is_underscored, hidden)):
                self.entries |= found
                return found
            glob += "/**/_*" if glob else "**/_*"

    def _find(self, folder: str, glob: str, hidden: set[str]) -> list[Entry]:
        context, is_top = self._context, not (folder or glob)
        try:
            entries = context.storage.find(
                self.root + folder + glob, context.access, context.progress, hidden
            )
        except DanglingLink:  # whose neighbours must not pass for an empty folder
            raise
        except NotFound as error:
            if is_top and not hidden:
                raise NotFound(f"{error} {_NEEDS_FOLDER}") from None
            return []
        is_folder = not (entries[0].explicit or entries[0].wildcards)
        if is_top and not is_folder:
            raise DataError(f"{self.root[:-1]!r} is a file, a manifest or a glob, but {_NEEDS_FOLDER}")
        return entries if is_folder or glob else []


def _is_underscored(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name.startswith("_") and not sidecars.is_housekeeping(name)


def _in_housekeeping(name: str) -> bool:
    parts = name.split("/")
    return any(map(sidecars.is_housekeeping, parts)) or any(part.startswith("__") for part in parts[:-1])


def _may_be_data(name: str) -> bool:
    return extension_of(name) not in _NOTES and name.rpartition("/")[2] not in _NEVER_DATA
