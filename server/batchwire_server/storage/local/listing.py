"""Finding the files of a path, folder or glob on disk."""

import os
import re
from collections.abc import Hashable
from stat import S_ISDIR, S_ISREG

from batchwire import DataError, NotFound
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.storage.access import Access, denied
from batchwire_server.storage.files import Entry, is_blob
from batchwire_server.storage.globs import MOST_HIDDEN, Glob, States, first_wildcard
from batchwire_server.storage.local import reading as local

_LOST_AND_FOUND = "lost+found"  # at the top of most volumes, where only root may read it
_REVISION = re.compile(r"/snapshots/[^/]+/")
_MOST_LINKS = 40


def find(source: str, access: Access, progress: Progress, hidden: set[str]) -> list[Entry]:
    """The files of an absolute path, folder or glob, in no order."""
    parts = [part for part in source.split("/") if part not in ("", ".")]
    fixed = _literal_parts(parts, access)
    root = "/" + "/".join(parts[:fixed])
    real = local.real_path(root)
    if not access.allows(real):
        raise denied(source)
    found = local.status(real, root)
    if found is None:
        raise local.dangling(root) if os.path.islink(root) else NotFound(f"{source!r} does not exist.")
    if S_ISDIR(found.st_mode):
        glob = Glob(parts[fixed:] + [""] * (fixed < len(parts) and source.endswith("/")))
        return _walk(root, real, glob, access, progress, hidden)
    if fixed < len(parts):
        return []
    if not S_ISREG(found.st_mode):
        raise DataError(f"{source!r} is a pipe, socket or device. Shards must be ordinary files.")
    return [Entry(local.pin(real, found), root, parts[-1], explicit=True)]


def folders(root: str) -> set[str]:
    try:
        with os.scandir(root) as items:
            return {item.name for item in items if item.name != _LOST_AND_FOUND and item.is_dir()}
    except OSError as error:
        raise local.failure(root, error.errno) from None


def folder_changed_ns(path: str) -> int:
    return found.st_mtime_ns if (found := local.status(local.real_path(path), path)) else 0


def identity(entry: Entry) -> Hashable:
    """As `Storage.identity`."""
    file, path = entry.file, entry.path
    if is_blob(file):  # the dataset's file is then the last link on the way, in whichever revision
        for _ in range(_MOST_LINKS):
            folder, name = os.path.split(path)
            link = os.path.join(local.real_path(folder), name)
            try:
                path = os.path.join(os.path.dirname(link), os.readlink(link))
            except OSError:
                break
            if not os.path.islink(path):
                if is_blob(file._replace(uri=link)):  # a shard may be named by a hash too
                    break
                return file.uri, _REVISION.sub("/", link)
    # Some mounts give many files one inode number, so it counts only where the file has hard links.
    found = local.status(file.uri, entry.path)
    return (found.st_dev, found.st_ino) if found and found.st_nlink > 1 else file.uri


def _literal_parts(parts: list[str], access: Access) -> int:
    """How many leading components are names. One that exists is a name, whatever characters it holds."""
    plain = first_wildcard(parts)
    for count in range(len(parts), plain, -1):
        real = local.real_path("/" + "/".join(parts[:count]))
        if access.allows(real) and os.path.lexists(real):
            return count
    return plain


def _walk(
    root: str, real_root: str, glob: Glob, access: Access, progress: Progress, hidden: set[str]
) -> list[Entry]:
    """List the matches. All under an allowed folder is allowed, so only links are checked."""
    root = root.removesuffix("/") + "/"
    entries: list[Entry] = []
    # A folder's name under the root, its states, and the real paths of the folders that led to it.
    pending: list[tuple[str, States, tuple[str, ...]]] = [("", glob.start, (_folder(real_root),))]
    while pending:
        folder, states, trail = pending.pop()
        try:
            with os.scandir(trail[-1]) as items:
                for count, item in enumerate(items):
                    if count % 1024 == 0:
                        progress.advance(0)
                        limits.enforce(
                            len(entries), limits.SHARDS, f"Files in {root!r}", "Use larger shards."
                        )
                    if item.name == _LOST_AND_FOUND or not (after := glob.step(states, item.name)):
                        if len(hidden) < MOST_HIDDEN and glob.hides(states, item.name):
                            hidden.add(root + folder + item.name)
                        continue
                    name, real, wildcards = folder + item.name, item.path, glob.matched(after)
                    if wildcards is None and item.is_file(follow_symlinks=False):
                        continue
                    if link := item.is_symlink():
                        real = local.real_path(real)
                        if any(above.startswith(_folder(real)) for above in trail):
                            continue  # it leads back to where the walk has been
                        if not access.allows(real):
                            raise denied(root + name)
                    if (found := local.status(real, root + name)) is None:
                        if link:
                            raise local.dangling(root + name)
                    elif S_ISDIR(found.st_mode):
                        pending.append((name + "/", after, (*trail, _folder(real))))
                    elif S_ISREG(found.st_mode) and wildcards is not None:
                        entries.append(Entry(local.pin(real, found), root + name, name, wildcards))
        except OSError as error:
            raise local.failure(root + folder, error.errno) from None
    return entries


def _folder(real: str) -> str:
    return real.removesuffix("/") + "/"
