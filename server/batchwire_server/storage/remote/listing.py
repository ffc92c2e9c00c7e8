"""Finding the objects of a key, folder or glob in a remote store."""

from typing import TYPE_CHECKING

from batchwire import NotFound
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.storage.access import Access, Forbidden, denied
from batchwire_server.storage.files import Entry
from batchwire_server.storage.globs import MOST_HIDDEN, Glob, first_wildcard

if TYPE_CHECKING:
    from batchwire_server.storage.remote.store import RemoteStore

UNKNOWN_SIZE = -1
_HADOOP_MARKER = "_$folder$"
_FOLDER_MARKERS = ("/", _HADOOP_MARKER)  # the first is the console's
_FEW_FOLDERS = 8


def find(
    store: "RemoteStore", source: str, access: Access, progress: Progress, hidden: set[str]
) -> list[Entry]:
    """The entries come in no order."""
    bucket, key = store.split(source)
    parts = key.removesuffix("/").split("/") if key else []
    plain = first_wildcard(parts)
    roots = {count: "/".join([bucket, *parts[:count]]) for count in range(len(parts), plain - 1, -1)}
    if not access.allows(roots[len(parts)]):
        raise denied(source)

    lone = []
    if parts and not source.endswith("/"):
        try:
            if file := store.head(source):
                lone = [Entry(file, source, parts[-1], explicit=True)]
        except Forbidden:
            pass  # a missing key answers so too, and the listing will tell
        if lone and lone[0].file.size:  # an empty object may only mark a folder
            return lone

    # A folder that exists is meant as it is spelled, whatever characters its name holds.
    for count, root in roots.items():
        if not access.allows(root):
            raise denied(source)
        try:
            if count == plain or any(files for files, _ in store.pages(root + "/", deep=True, size=1)):
                glob = Glob(parts[count:] + [""] * (count < len(parts) and source.endswith("/")))
                return _list(store, root + "/", glob, progress, hidden) or lone
        except Forbidden:
            if lone:
                return lone
            if count == plain:
                raise
    raise NotFound(f"{source!r} does not exist.")


def folders(store: "RemoteStore", root: str) -> set[str]:
    """A store shows a folder that has any object under it, or a marker."""
    found = set()
    for files, below in store.pages(root, deep=False):
        found |= {folder[:-1] for folder in below}
        found |= {f.uri.removesuffix(_HADOOP_MARKER) for f in files if f.uri.endswith(_HADOOP_MARKER)}
    return {path[len(root) :] for path in found} - {""}


def folder_changed_ns(store: "RemoteStore", path: str) -> int:
    """When its first object was written."""
    pages = store.pages(path + "/", deep=True, size=1)
    return next((files[0].modified_ns for files, _ in pages if files), 0)


def _list(store: "RemoteStore", root: str, glob: Glob, progress: Progress, hidden: set[str]) -> list[Entry]:
    entries: list[Entry] = []

    def gather(prefix: str, *, deep: bool) -> list[str]:
        """Adds the matches under a prefix. Unless `deep`, returns the folders there that may hold more."""
        wanted = []
        for files, folders in store.pages(prefix, deep=deep):
            wanted += [folder for folder in folders if glob.step(glob.start, folder[len(root) : -1])]
            for file in files:
                name, states = file.uri[len(root) :], glob.start
                for depth, part in enumerate(parts := name.split("/"), 1):
                    before, states = states, glob.step(states, part)
                    if before and not states and len(hidden) < MOST_HIDDEN and glob.hides(before, part):
                        hidden.add(root + "/".join(parts[:depth]))
                if (wildcards := glob.matched(states)) is not None and not file.uri.endswith(_FOLDER_MARKERS):
                    entries.append(Entry(file, file.uri, name, wildcards))
            progress.advance(0)
            limits.enforce(len(entries), limits.SHARDS, f"Objects in {root!r}", "Use larger shards.")
        return wanted

    # Looking at one level first keeps `*.npy` from listing the millions of keys in a folder beside them.
    start = root + glob.lead if store.lists_partial_names(root) else root
    folders = gather(start, deep=not glob.parts or glob.parts[0] == "**")
    if len(folders) > _FEW_FOLDERS:
        entries.clear()
        folders = [start]
    for folder in folders:
        gather(folder, deep=True)
    return [_sized(store, entry, progress) if entry.file.size == UNKNOWN_SIZE else entry for entry in entries]


def _sized(store: "RemoteStore", entry: Entry, progress: Progress) -> Entry:
    if (file := store.head(entry.file.uri)) is None:
        raise NotFound(f"{entry.file.uri!r} was listed, but does not exist. Open the dataset again.")
    progress.advance(0)
    return entry._replace(file=file._replace(modified_ns=entry.file.modified_ns))
