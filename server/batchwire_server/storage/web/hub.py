"""Datasets on the Hugging Face Hub: hf://datasets/OWNER/NAME[@REVISION]/PATH.

A revision is first pinned to a commit, which every `File.uri` names. A file's version is the hash of its
content, so replicas that pinned different commits still agree on the files that those share.
"""

from __future__ import annotations

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlsplit

from batchwire import Denied, NotFound
from batchwire._shared.errors import require
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.lru import LRU
from batchwire_server.base.progress import Progress
from batchwire_server.storage.access import Access
from batchwire_server.storage.files import Entry, File, changed
from batchwire_server.storage.private import hub_token_path
from batchwire_server.storage.remote import answers
from batchwire_server.storage.remote.disk_cache import DiskCache
from batchwire_server.storage.remote.store import RemoteStore
from batchwire_server.storage.stores import HUB_URI, without_secrets

if TYPE_CHECKING:
    from batchwire_server.storage.web.client import Answer

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next')
_PAGE_BYTES = 64 * MIB
_RECENT_S = 60.0  # for so long, a look at a single file goes by the commit that was last pinned
_SIGN_IN = "set HF_TOKEN or run `hf auth login`, as the server's user"


class _Place(NamedTuple):
    repository: str
    revision: str
    tail: str
    """The path in the repository after its slash, or nothing."""

    @classmethod
    def of(cls, uri: str) -> _Place:
        match = HUB_URI.fullmatch(uri)
        if not match or {".", ".."} & {*match[1].split("/"), unquote(match[2] or ""), *match[3].split("/")}:
            raise NotFound(
                f"{uri!r} is not like hf://datasets/OWNER/NAME or hf://datasets/OWNER/NAME@REVISION/PATH."
            )
        return cls(match[1], unquote(match[2] or "main"), match[3])

    @property
    def top(self) -> str:
        return f"hf://datasets/{self.repository}@{self.revision}"


class HubStore(RemoteStore):
    def __init__(self, cache: DiskCache | None) -> None:
        super().__init__(cache)
        require("urllib3", extra="http", purpose="Reading from the Hub")
        from batchwire_server.storage.web import client

        self._client, self._web = client, client.Web()
        self._endpoint = without_secrets(os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip(
            "/"
        )
        self._recent: LRU[tuple[float, _Place]] = LRU(1024)
        self._folders: LRU[dict[str, File]] = LRU(64 * MIB)
        self._listing_locks = [threading.Lock() for _ in range(16)]

    @property
    def endpoint(self) -> str:
        return self._endpoint

    def split(self, uri: str) -> tuple[str, str]:
        tail = _Place.of(uri).tail
        return uri.removesuffix(tail), tail[1:]

    def lists_partial_names(self, folder: str) -> bool:
        return False

    def pin_sources(self, sources: Sequence[str], access: Access) -> list[str]:
        commits: dict[str, _Place] = {}
        return [self._pinned(source, access, commits) for source in sources]

    def find(self, source: str, access: Access, progress: Progress, hidden: set[str]) -> list[Entry]:
        pinned = self._pinned(source, access, {})
        own, spelled = self.split(pinned)[0], self.split(source)[0]
        passed_over: set[str] = set()
        entries = super().find(pinned, access, progress, passed_over)
        hidden.update(spelled + path[len(own) :] for path in passed_over)
        return [entry._replace(path=spelled + entry.path[len(own) :]) for entry in entries]

    def stat(self, path: str, access: Access) -> File | None:
        return self.head(self._pinned(path, access))

    def folders(self, root: str) -> set[str]:
        return super().folders(self._pinned(root, Access()))

    def folder_changed_ns(self, path: str) -> int:
        return 0

    def admit(self, file: File, access: Access) -> File:
        if not _COMMIT.fullmatch(_Place.of(file.uri).revision):
            raise changed(file, "lost its commit")
        return super().admit(file, access)

    def head(self, uri: str) -> File | None:
        """The Hub allows few requests, and a commit never changes, so one listing serves a whole folder."""
        if not _Place.of(uri).tail:
            return None
        folder = uri[: uri.rfind("/") + 1]
        with self._listing_locks[hash(folder) % len(self._listing_locks)]:
            if (files := self._folders.get(folder)) is None:
                files = {file.uri: file for page, _ in self.pages(folder, deep=False) for file in page}
                self._folders.put(folder, files, KIB + 512 * len(files))
        return files.get(uri)

    def pages(self, prefix: str, *, deep: bool, size: int = 1000) -> Iterator[tuple[list[File], list[str]]]:
        place = _Place.of(prefix)
        api = f"{self._endpoint}/api/datasets/{place.repository}/"
        url = f"{api}tree/{place.revision}{quote(place.tail.removesuffix('/'))}"
        query = f"recursive={str(deep).lower()}"

        def page(answer: Answer) -> tuple[list[File], list[str], str]:
            if answer.headers.get("x-error-code") == "EntryNotFound" and "cursor" not in query:
                return [], [], ""
            files, folders = _parsed(prefix, answer, lambda items: _sorted(place.top, items))
            # Only the query is taken, as a mirror's link may lead to another host.
            following = _NEXT_PAGE.search(answer.headers.get("link", ""))
            return files, folders, urlsplit(following[1]).query if following else ""

        while query:
            files, folders, query = self._get(prefix, f"{url}?{query}", lambda to: to.startswith(api), page)
            yield [file for file in files if file.uri.startswith(prefix)], [] if deep else folders

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        def receive(answer: Answer) -> None:
            if answer.status in (404, 416):
                raise changed(file, "been deleted" if answer.status == 404 else "changed")
            _check_status(file.uri, answer)
            answers.check_answer(file, offset, len(out), answer.status, answer.headers, version="")
            self._client.fill(out, answer)

        place = _Place.of(file.uri)
        url = f"{self._endpoint}/datasets/{place.repository}/resolve/{place.revision}{quote(place.tail)}"
        wanted = answers.range_header(offset, len(out))
        # The Hub chooses its own CDN, so any redirect is followed. The token goes only to the Hub.
        self._web.get(
            self._client.Request(file.uri, url, lambda to: True, wanted, _authorization, url), receive
        )

    def _pinned(self, uri: str, access: Access, commits: dict[str, _Place] | None = None) -> str:
        """The URI with a commit for its revision: the one in `commits`, or else the latest, which is added.

        With no `commits`, a recent one will do.
        """
        access.check(uri)
        if _COMMIT.fullmatch((place := _Place.of(uri)).revision):
            return uri
        if commits is None:
            asked_at, recent = self._recent.get(place.top) or (-_RECENT_S, place)
            commits = (
                {place.top: recent} if recent is not place and time.monotonic() < asked_at + _RECENT_S else {}
            )
        if place.top not in commits:
            commits[place.top] = self._latest(uri, place)
            self._recent.put(place.top, (time.monotonic(), commits[place.top]), 1)
        if not access.allows(pinned := commits[place.top].top + place.tail):
            raise Denied(
                f"{uri!r} has been renamed, and its new name is outside the paths that this server may "
                "read. Its operator can add a prefix with --allow."
            )
        return pinned

    def _latest(self, uri: str, place: _Place) -> _Place:
        """The Hub redirects from a repository's earlier names, and its answer gives the present one."""

        def commit(about: Any) -> _Place:
            found = _Place.of(f"hf://datasets/{about.get('id', place.repository)}@{about['sha']}")
            if found.tail or not _COMMIT.fullmatch(found.revision):
                raise ValueError
            return found

        api = f"{self._endpoint}/api/datasets/"
        url = f"{api}{place.repository}/revision/{quote(place.revision, safe='')}?expand=sha"
        return self._get(uri, url, lambda to: to.startswith(api), lambda answer: _parsed(uri, answer, commit))

    def _get(self, uri: str, url: str, may_follow: Callable[[str], bool], use: Callable[[Answer], T]) -> T:
        return self._web.get(self._client.Request(uri, url, may_follow, authorization=_authorization), use)


def _sorted(top: str, items: list[dict[str, Any]]) -> tuple[list[File], list[str]]:
    """A page of a listing, as files and folders."""
    files = [
        File(f"{top}/{item['path']}", int(item["size"]), str((item.get("lfs") or item)["oid"]))
        for item in items
        if item["type"] == "file"
    ]
    return files, [f"{top}/{item['path']}/" for item in items if item["type"] == "directory"]


def _parsed(uri: str, answer: Answer, use: Callable[[Any], T]) -> T:
    _check_status(uri, answer)
    try:
        return use(json.loads(answer.read(_PAGE_BYTES)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise HTTPException from None  # it is garbled, so it is asked for again


def _check_status(uri: str, answer: Answer) -> None:
    if answer.status in (200, 206):
        return
    code = answer.headers.get("x-error-code", "")
    if code == "GatedRepo":
        raise Denied(f"{uri!r} is gated. Accept its terms on the Hub, and {_SIGN_IN}.")
    if code == "RevisionNotFound":
        raise NotFound(f"{uri!r} names a revision that the repository does not have.")
    if "Invalid credentials" in answer.headers.get("x-error-message", ""):
        raise Denied(f"The Hub refused the server's token for {uri!r}. For a new one, {_SIGN_IN}.")
    if answer.status in (401, 404):
        raise NotFound(f"{uri!r} does not exist on the Hub, or is private. If so, {_SIGN_IN}.")
    said = f"{answer.status} {code if code.isalpha() else ''}".strip()
    raise Denied(f"The Hub refused {uri!r} ({said}). Check that the server's token may read it.")


def _authorization() -> str | None:
    """The token that the Hub's own client would send. Its file is read each time, as a login may renew it."""
    if os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE"):
        return None
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    with suppress(OSError, UnicodeError):
        token = token or Path(hub_token_path()).read_text("utf-8-sig")
    return f"Bearer {''.join(token.split())}" if token.strip() else None
