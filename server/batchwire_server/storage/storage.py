"""`Storage`, through which all files are read. A read gives the pinned version's bytes, or raises."""

import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from batchwire import Denied, NotFound
from batchwire_server.base import allocator, counters
from batchwire_server.base.kernel.maps import CAN_MAP
from batchwire_server.base.progress import Progress
from batchwire_server.storage import braces
from batchwire_server.storage.access import Access, denied
from batchwire_server.storage.files import Entry, File, check_range
from batchwire_server.storage.globs import HIDDEN, natural_order
from batchwire_server.storage.local import LocalStore, MountStore
from batchwire_server.storage.local import listing as local_listing
from batchwire_server.storage.local import reading as local
from batchwire_server.storage.local.maps import FileMaps, MapManager
from batchwire_server.storage.private import PrivateFiles, private
from batchwire_server.storage.remote.disk_cache import DiskCache
from batchwire_server.storage.remote.ranges import IN_FLIGHT
from batchwire_server.storage.remote.store import RemoteStore
from batchwire_server.storage.stores import STORES, Store, check_writable, is_web, scheme_of

T = TypeVar("T")
R = TypeVar("R")

_LISTING = "listing files"
_MOUNT = "/"  # stands for a scheme
_LOCAL_THREADS = 4  # enough to overlap a network disk's waits; more only fight over the GIL
_HELPERS = 4 * IN_FLIGHT  # threads that all calls of `parallel_map` may have between them


class Storage:
    """Finds and reads files in any store. The engine has one, which any thread may call."""

    def __init__(
        self,
        *,
        cache_dir: Path | None = None,
        cache_bytes: int = 0,
        secrets: Callable[[], frozenset[str]] = frozenset,
    ) -> None:
        """`secrets` gives the files of the server's own that its config names at present."""
        self._disk_cache = None if cache_dir is None else DiskCache(cache_dir, cache_bytes)
        cache = {str(self._disk_cache.folder)} if self._disk_cache else set()
        self._private = PrivateFiles(lambda: secrets() | cache)
        self._on_disk: dict[str, Store] = {"": LocalStore(), _MOUNT: MountStore(self._disk_cache)}
        self._remotes: dict[str, RemoteStore] = {}
        self._helpers = threading.Semaphore(_HELPERS)
        self._map_manager = MapManager()

    def resolve(self, sources: Sequence[str], access: Access, progress: Progress) -> list[str]:
        """The list that one opening's sources stand for: braces are expanded, and Hub revisions pinned."""
        resolved: list[str] = []
        names = characters = 0
        for source in sources:
            if len(own := self._expanded(source, access, progress) if "{" in source else [source]) > 1:
                names, characters = names + len(own), characters + sum(map(len, own))
                braces.enforce_limits(names, characters)
            resolved += own
        schemes = list(map(scheme_of, resolved))
        for scheme in set(schemes) - {""}:
            places = [place for place, each in enumerate(schemes) if each == scheme]
            with counters.waiting_for_storage():
                pinned = self._remote(scheme).pin_sources(
                    [access.absolute(resolved[p]) for p in places], access
                )
            for place, source in zip(places, pinned, strict=True):
                resolved[place] = source
        return resolved

    def _expanded(self, source: str, access: Access, progress: Progress) -> list[str]:
        """A name that exists is meant as it is spelled, braces and all. A URL would have them escaped."""
        access.absolute(source)  # which limits its length
        if (names := braces.expand(source)) == [source] or is_web(source):
            return names
        if braces.are_endings(source) and (found := [n for n in names if self._matches(n, access, progress)]):
            return found
        with suppress(NotFound, Denied):
            self.find(source, access, progress)
            return [source]
        return names

    def _matches(self, glob: str, access: Access, progress: Progress) -> bool:
        try:
            return bool(self.find(glob, access, progress))
        except NotFound as error:
            return isinstance(error, local.DanglingLink)  # which may be a lost file, so it is reported later

    def find(
        self, source: str, access: Access, progress: Progress, hidden: set[str] | None = None
    ) -> list[Entry]:
        """Every file of a file, folder, glob or URI, in natural order. `NotFound` if there is none.

        `hidden` collects the files and folders that are passed over for starting with _ or a dot.
        """
        path = access.absolute(source)
        if progress.task != _LISTING:  # else the caller is counting its sources
            progress.begin(_LISTING)
        with counters.waiting_for_storage():
            entries = self._store(scheme_of(path)).find(
                path, access, progress, set() if hidden is None else hidden
            )
        if not scheme_of(path):
            secret = self._private.among([entry.file for entry in entries])
            if any(secret) and entries[0].explicit:
                raise private(path)
            entries = [entry for entry, is_secret in zip(entries, secret, strict=True) if not is_secret]
        if not entries:
            raise NotFound(
                f"There are no files at {path!r}. Folders and wildcards skip names starting with _ or a dot."
            )
        return [entries[number] for number in natural_order([entry.name for entry in entries])]

    def other_folders(self, root: str, known: set[str], progress: Progress) -> dict[str, int]:
        """The folders in the root of a listing, but for `known` and hidden ones, and when each changed."""
        store = self._store(scheme_of(root))
        with counters.waiting_for_storage():
            names = [name for name in store.folders(root) - known if not name.startswith(HIDDEN)]
            paths = [root + name for name in names]
            times = self.parallel_map(store.folder_changed_ns, paths, progress, remote=bool(scheme_of(root)))
        return dict(zip(names, times, strict=True))

    def stat(self, path: str, access: Access) -> File | None:
        """One literal path or URI as it is now, or None if there is no such file."""
        path = access.absolute(path)
        with counters.waiting_for_storage():
            return self._servable(self._store(scheme_of(path)).stat(path, access), path)

    def identity(self, entry: Entry) -> Hashable:
        """Equal for entries that are one file, whatever links lead to it. It may take system calls."""
        return local_listing.identity(entry) if entry.file.on_disk else entry.file.uri

    def finder(self, access: Access) -> Callable[[File, str], File | None]:
        """A function that finds a manifest's file as it is now, given that file and its listed path.

        A file in a store is only checked for access, since every read of it checks its version.
        """
        real_folder = functools.cache(local.real_path)

        def find(file: File, path: str) -> File | None:
            if path != file.uri and not access.allows(path if scheme_of(path) else local.real_path(path)):
                raise denied(path)
            if not file.on_disk:
                return self._remote(scheme_of(file.uri)).admit(file, access)
            now = self._servable(local.stat(file.uri, access, real_folder), path)
            # Manifests of release 0.1 hold the mtime even of a mount that makes it up.
            return now._replace(version=file.version) if now and now.made_up_ns == file.modified_ns else now

        return find

    def read(self, file: File, offset: int, length: int) -> np.ndarray:
        """A new uint8 array of exactly `length` bytes. A range past the end is a `DataError`."""
        check_range(file, int(offset), int(length))
        out = allocator.to_fill(length)
        self.read_ranges([file], np.array([[0, offset, length, 0]], np.int64), out)
        return out

    def read_head(self, file: File, length: int) -> bytes:
        """The file's first `length` bytes, or all of it if it is shorter."""
        return self.read(file, 0, min(file.size, length)).tobytes()

    def read_whole(
        self, uri: str, access: Access, allocate: Callable[[int], np.ndarray]
    ) -> np.ndarray | None:
        """As `Store.read_whole`."""
        return self._store(scheme_of(uri)).read_whole(uri, access, allocate)

    def read_ranges(self, files: Sequence[File], ranges: np.ndarray, out: np.ndarray) -> None:
        """Fill parts of the 1-D uint8 `out`. Each row of `ranges` is (file, offset, length, offset in out).

        `files` should hold only those that the ranges use. They may lie in several stores.
        """
        if not len(ranges):
            return
        schemes = [(scheme_of(file.uri) or _MOUNT) if file.remote else "" for file in files]
        with counters.waiting_for_storage():
            if len(set(schemes)) == 1:
                self._store(schemes[0]).read_ranges(files, ranges, out)
                return
            for scheme in set(schemes):
                own = ranges[np.array(schemes)[ranges[:, 0]] == scheme]
                used, own[:, 0] = np.unique(own[:, 0], return_inverse=True)
                self.read_ranges([files[number] for number in used.tolist()], own, out)

    def read_samples(self, files: Sequence[File], heads: np.ndarray, bodies: np.ndarray) -> None:
        """Fill a row of `heads` and then one of `bodies`, both 2-D uint8, from each local file's start."""
        allocator.about_to_fill(bodies)
        numbers, width = np.arange(len(files)), bodies.shape[1]
        ranges = np.empty((len(files), 4), np.int64)
        ranges[:, 0], ranges[:, 1] = numbers, heads.shape[1]
        ranges[:, 2], ranges[:, 3] = width, numbers * width
        with counters.waiting_for_storage():
            local.read_ranges(files, ranges, bodies.reshape(-1), heads)

    @contextmanager
    def writing(self, target: str) -> Iterator[IO[bytes]]:
        """A file to fill. It takes the place of a path or an object all at once, if the block ends well."""
        check_writable(target)
        if scheme := scheme_of(target):
            store = self._remote(scheme)
            with tempfile.NamedTemporaryFile(prefix="batchwire-") as staged:
                yield staged
                staged.flush()
                store.upload(staged.name, Access().absolute(target))
            return
        partial = Path(target).with_name(f".batchwire-{os.urandom(8).hex()}")  # listings skip such a name
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def pin_text(self, file: File) -> str:
        """Names this version of the file in the same way in every process, for keys of the disk cache."""
        store = self._store(scheme_of(file.uri))
        return repr((getattr(store, "endpoint", ""), file.uri, file.size, file.version, file.ctime_ns))

    @property
    def has_disk_cache(self) -> bool:
        return self._disk_cache is not None

    def cache_get(self, key: str) -> bytes | None:
        """The value that any server has put in this disk cache under the key, if it is still there."""
        return self._disk_cache.load(key) if self._disk_cache else None

    def cache_put(self, key: str, data: bytes) -> None:
        if self._disk_cache:
            self._disk_cache.put(key, memoryview(data))

    def maps(self, files: Sequence[File]) -> FileMaps | None:
        """A way to copy rows from these files without a system call for each. Nothing is mapped yet."""
        if not CAN_MAP or any(file.remote for file in files):
            return None
        return FileMaps(files, self._map_manager)

    def _servable(self, file: File | None, path: str) -> File | None:
        if file and file.on_disk and any(self._private.among([file])):
            raise private(path)
        return file

    def _store(self, scheme: str) -> Store:
        return self._on_disk.get(scheme) or self._remote(scheme)

    def _remote(self, scheme: str) -> RemoteStore:
        return self._remotes.get(scheme) or self._remotes.setdefault(scheme, STORES[scheme](self._disk_cache))

    def verify(self, files: Sequence[File]) -> None:
        """Raise `DataError` if a local file is no longer the pinned version, as any read of it would."""
        with counters.waiting_for_storage():
            local.verify(files)

    def parallel_map(
        self, work: Callable[[T], R], items: Sequence[T], progress: Progress, *, remote: bool
    ) -> list[R]:
        """`work` over the items in parallel, on as many threads as suits where they lie. Keeps their order.

        The caller's thread works through the items, and takes on helpers whenever the server has some to
        spare. It never waits for one, so calls may nest, and a stuck call stops no other. Of several
        failures, the first item's is raised.
        """
        results: list[Any] = [None] * len(items)
        failures: dict[int, BaseException] = {}
        numbers = itertools.count()
        threads: list[threading.Thread] = []
        most_threads = IN_FLIGHT if remote else _LOCAL_THREADS

        def do(number: int) -> None:
            try:
                results[number] = work(items[number])
                progress.advance()
            except BaseException as error:
                failures[number] = error

        def assist() -> None:
            while not failures and (number := next(numbers)) < len(items):
                do(number)

        while not failures and (number := next(numbers)) < len(items):
            wanted = min(most_threads, len(items) - number) - 1
            while len(threads) < wanted and (thread := self._start_helper(assist)):
                threads.append(thread)
            do(number)
        for thread in threads:
            thread.join()
        if failures:
            raise failures[min(failures)]
        return results

    def _start_helper(self, assist: Callable[[], None]) -> threading.Thread | None:
        """Start a thread that runs `assist`. None if the server, or the system, has no thread to spare."""

        def run() -> None:
            try:
                assist()
            finally:
                self._helpers.release()

        if not self._helpers.acquire(blocking=False):
            return None
        thread = threading.Thread(target=run, name="batchwire-open", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._helpers.release()
            return None
        return thread
