"""Files on web servers, which cannot be listed and so are named one by one."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from batchwire import DataError, Denied, NotFound
from batchwire._shared.errors import require
from batchwire_server.base.progress import Progress
from batchwire_server.storage.access import Access, Forbidden
from batchwire_server.storage.files import Entry, File, Route, changed
from batchwire_server.storage.remote import answers
from batchwire_server.storage.remote.disk_cache import DiskCache
from batchwire_server.storage.remote.store import RemoteStore
from batchwire_server.storage.stores import without_secrets

if TYPE_CHECKING:
    from batchwire_server.storage.web.client import Answer, Request

_USER = re.compile(r"https?://([^/?#]*)@")
_ONE_BY_ONE = "A web server cannot be listed: name each file, or a range of them, as in shard-{000..127}.tar."


class HttpStore(RemoteStore):
    """The store for http:// and https:// URLs.

    A URL's query and password may be secret, so only its `Route` has them. Its `File.uri` then ends in # and
    a hash of the query, which tells /get?id=1 from /get?id=2.
    """

    def __init__(self, cache: DiskCache | None) -> None:
        super().__init__(cache)
        require("urllib3", extra="http", purpose="Reading from a web server")
        from batchwire_server.storage.web import client

        self._client, self._web = client, client.Web()

    def find(self, source: str, access: Access, progress: Progress, hidden: set[str]) -> list[Entry]:
        access.check(source)
        path = without_secrets(source)
        name = path.rpartition("/")[2]
        if not name or "*" in path:
            raise NotFound(f"{path!r} is not a file. {_ONE_BY_ONE}")
        if (file := self.stat(source, access)) is None:
            raise NotFound(f"{path!r} does not exist. {_ONE_BY_ONE * ('.' not in name)}".strip())
        return [Entry(file, path, name, explicit=True)]

    def stat(self, path: str, access: Access) -> File | None:
        """It asks for the first byte, since a signed URL allows no HEAD, and a HEAD shows no ranges."""
        access.check(path)
        uri, route = without_secrets(path), Route(path.partition("#")[0], access)
        if route.url != uri:
            query = route.url.partition("?")[2].encode(errors="replace")
            uri += "#" + hashlib.sha256(query).hexdigest()[:16]

        def pin(answer: Answer) -> File | None:
            if answer.status in (404, 410):
                return None
            size = answers.object_size(answer.status, answer.headers)
            if answer.status == 416 or (answer.status == 200 and size == "0"):  # it has no first byte
                return File(uri, 0, "empty", route=route)
            _check_status(uri, answer)
            if not size.isdecimal() or (answer.status == 200 and size != "1"):
                is_page = "html" in answer.headers.get("content-type", "")
                raise DataError(
                    f"{uri!r} is a web page, not a file. {_ONE_BY_ONE}"
                    if is_page
                    else f"The server of {uri!r} does not send ranges of it, so it cannot be read in place. "
                    "Download it first."
                )
            if not (version := _version(answer)):
                raise DataError(
                    f"The server of {uri!r} gives neither an ETag nor a date, so a change to it could not be "
                    "noticed. Download it first."
                )
            return File(uri, int(size), version, route=route)

        return self._web.get(self._request(uri, route, 0, 1), pin)

    def head(self, uri: str) -> File | None:
        return self.stat(uri, Access())

    def pages(self, prefix: str, *, deep: bool, size: int = 1000) -> Iterator[tuple[list[File], list[str]]]:
        return iter(())

    def admit(self, file: File, access: Access) -> File:
        return super().admit(file, access)._replace(route=Route(file.uri, access))

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        def receive(answer: Answer) -> None:
            if answer.status in (404, 410, 416):
                raise changed(file, "changed" if answer.status == 416 else "been deleted")
            _check_status(file.uri, answer)
            version = _version(answer) or "none"
            answers.check_answer(file, offset, len(out), answer.status, answer.headers, version)
            self._client.fill(out, answer)

        assert file.route, "only `stat` and `admit` give files of this store"
        self._web.get(self._request(file.uri, file.route, offset, len(out)), receive)

    def _request(self, uri: str, route: Route, offset: int, length: int) -> Request:
        user = _USER.match(route.url)
        return self._client.Request(
            uri,
            self._client.without_user(route.url),
            route.access.allows,
            answers.range_header(offset, length),
            lambda: self._client.basic_authorization(user[1]) if user else None,
            key=route,
        )


def _version(answer: Answer) -> str:
    """The ETag, or else the date, in the printable ASCII that a manifest takes."""
    return ascii(answers.bare(answer.headers.get("etag")) or answer.headers.get("last-modified", ""))[1:-1]


def _check_status(uri: str, answer: Answer) -> None:
    if answer.status in (401, 403):
        raise Forbidden(
            f"The server of {uri!r} refused it ({answer.status}). Check that it exists and is public, or "
            "that its signature has not expired."
        )
    if answer.status not in (200, 206):
        raise Denied(f"The server of {uri!r} refused it ({answer.status}), and would do so again.")
