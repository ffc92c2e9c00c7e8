"""Single requests through obstore: retried, checked, and with failures put in our own terms.

obstore's messages hold whole URLs, and so SAS tokens. Only statuses and error codes are taken from them.
"""

import itertools
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from batchwire import DataError, Denied, Error, NotFound
from batchwire._shared.errors import require
from batchwire_server.base.limits import KIB
from batchwire_server.storage.access import Forbidden
from batchwire_server.storage.files import File, changed
from batchwire_server.storage.remote import answers
from batchwire_server.storage.remote.disk_cache import DiskCache
from batchwire_server.storage.remote.store import RemoteStore, failed_often, retrying

T = TypeVar("T")

_PIECE_BYTES = 256 * KIB
_TRIES_FOR_CREDENTIALS = 4  # where none have ever come. A metadata service may be a moment late
_STATUS = re.compile(r"non-2xx status code: ([0-9]{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,63})</Code>")
_FAULT = re.compile(r"kind: ([A-Za-z]{1,31}),")  # such as Connect or Timeout
_NO_TOKEN = re.compile(r"Generic \w+ error: (?:Error [a-z ]+ token |'az )|.*External \w+ credential provider")


class CloudStore(RemoteStore):
    """A subclass says how to reach a bucket. It keeps two clients for each, which any thread may use."""

    writable = True
    title: str
    extra: str
    credentials_advice: str

    def __init__(self, cache: DiskCache | None) -> None:
        super().__init__(cache)
        require("obstore", extra=self.extra, purpose=f"Using {self.title}")
        self._lock = threading.Lock()
        self._clients: dict[tuple[str, bool], Any] = {}
        self._has_worked = False

    @abstractmethod
    def connect(self, bucket: str, client_options: dict[str, Any], retry_config: dict[str, Any]) -> Any:
        """obstore's store for a bucket, as a URI spells it after its scheme."""

    def lists_partial_names(self, folder: str) -> bool:
        return False

    def head(self, uri: str) -> File | None:
        bucket, key = self.split(uri)
        if not key or key.endswith("/"):  # obstore would drop the slash
            return None

        def look(client: Any) -> File | None:
            found = client.get(key, options={"head": True})
            is_folder = found.attributes.get("hdi_isfolder") == "true"  # Azure's are empty blobs
            return None if is_folder else _file(bucket, found.meta)

        try:
            return self._request(uri, look)
        except NotFound:
            return None

    def pages(self, prefix: str, *, deep: bool, size: int = 1000) -> Iterator[tuple[list[File], list[str]]]:
        bucket, key = self.split(prefix)
        if not deep:
            found = self._request(prefix, lambda client: client.list_with_delimiter(key or None), long=True)
            folders = [f"{bucket}/{folder}/" for folder in found["common_prefixes"]]
            files = [_file(bucket, item) for item in found["objects"]]
            yield self._with_markers(prefix, files), folders
            return
        stream: Iterator[Any] | None = None
        seen: set[str] = set()

        def page(client: Any) -> Any:
            """obstore shows no continuation token, so a listing that fails begins again."""
            nonlocal stream
            own, stream = stream or client.list(key or None, chunk_size=size), None
            items, stream = next(own, None), own
            return items

        while items := self._request(prefix, page, long=True):
            files = [_file(bucket, item) for item in items if item["path"] not in seen]
            seen.update(item["path"] for item in items)
            yield self._with_markers(prefix, files), []

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        key = self.split(file.uri)[1]
        options = {
            "range": (offset, offset + len(out)),
            "if_match": f'"{file.version}"' if file.version else None,
        }

        def get(client: Any) -> None:
            found = client.get(key, options={name: value for name, value in options.items() if value})
            meta, left = found.meta, np.asarray(out)
            if meta["size"] != file.size or (file.version and answers.bare(meta["e_tag"]) != file.version):
                raise changed(file, "changed")  # the server has ignored If-Match
            for piece in found.stream(_PIECE_BYTES):
                if len(piece) > len(left):
                    raise answers.other_bytes(file.uri)
                left[: len(piece)] = np.frombuffer(piece, np.uint8)
                left = left[len(piece) :]
            if len(left):
                raise ConnectionResetError

        try:
            self._request(file.uri, get)
        except NotFound:
            raise changed(file, "been deleted") from None

    def upload(self, path: str, uri: str) -> None:
        key = self.split(uri)[1]
        self._request(uri, lambda client: client.put(key, Path(path), max_concurrency=4), long=True)

    def _with_markers(self, prefix: str, files: list[File]) -> list[File]:
        """obstore drops the slash that ends a folder's marker, so this puts it back.

        An empty object is a marker if the next one lies in it, or if no file has its name.
        """
        listed = []
        for file, after in itertools.zip_longest(files, files[1:]):
            if not file.size:
                doubtful = after is None or "." not in file.uri.rpartition("/")[2]
                has_contents = after and after.uri.startswith(file.uri + "/")
                if file.uri + "/" == prefix or has_contents or (doubtful and not self.head(file.uri)):
                    file = file._replace(uri=file.uri + "/")
            listed.append(file)
        return listed

    def _request(self, uri: str, send: Callable[[Any], T], *, long: bool = False) -> T:
        """`long` is for a series of requests, each of which obstore must be left to try again itself."""
        bucket, key = self.split(uri)
        if {"", ".", ".."} & set(key.removesuffix("/").split("/") if key else ()):
            raise NotFound(
                f"{uri!r} has an empty or dotted part, and such names are not read on {self.title}."
            )

        def try_once(attempt: int) -> T:
            client = self._clients.get((bucket, long)) or self._new_client(uri, bucket, long)
            try:
                result = send(client)
            except Error:
                raise
            except Exception as error:
                if "status code: 401" in str(error) and not attempt:  # the credentials may have been replaced
                    self._clients.pop((bucket, long), None)
                    raise failed_often(self.title, uri, attempt, "the answer 401") from None
                raise self._explain(uri, attempt, error) from None
            self._has_worked = True
            return result

        return retrying(try_once)

    def _new_client(self, uri: str, bucket: str, long: bool) -> Any:
        stall = timedelta(seconds=answers.LONGEST_STALL_S)
        times = {"timeout": 3 * stall} if long else {"timeout": timedelta(hours=1), "read_timeout": stall}
        retries = {"max_retries": 3 if long else 0, "retry_timeout": stall}
        with self._lock:
            if (client := self._clients.get((bucket, long))) is None:
                try:
                    client = self.connect(
                        bucket.partition("://")[2], times | {"connect_timeout": stall}, retries
                    )
                except Error:
                    raise
                except Exception as error:
                    raise Denied(
                        f"The server's settings for {self.title} cannot be used for {uri!r} "
                        f"({type(error).__name__}). {self.credentials_advice}"
                    ) from None
                self._clients[bucket, long] = client
            return client

    def _explain(self, uri: str, attempt: int, error: Exception) -> Error:
        text, kind = str(error), type(error).__name__
        status = int(found[1]) if (found := _STATUS.search(text)) else 0
        code = found[1] if (found := _CODE.search(text)) else ""
        answer = f"{status} {code}".strip()
        fault = f"the answer {answer}" if status else found[1] if (found := _FAULT.search(text)) else kind
        if _NO_TOKEN.match(text):
            refused = status and not answers.is_transient(status)
            if refused or (not self._has_worked and attempt + 1 >= _TRIES_FOR_CREDENTIALS):
                return Denied(
                    f"The server got no credentials for {self.title} to use {uri!r} with ({fault}). "
                    f"{self.credentials_advice}"
                )
            return failed_often(f"The source of credentials for {self.title}", uri, attempt, fault)
        if kind == "InvalidPathError" or (isinstance(error, ValueError) and not status):
            return DataError(
                f"{uri!r} has or holds a name that is not read on {self.title}: one with //, a dotted part "
                "or a control character. Rename that object."
            )
        if "non-partial response" in text or "Content-Length Header missing" in text:
            return DataError(
                f"{self.title} does not send ranges of {uri!r}. If its Content-Encoding is gzip, clear that "
                "from its metadata."
            )
        if not status or answers.is_transient(status):
            return failed_often(self.title, uri, attempt, fault)
        if status == 404 or code in ("InvalidBucketName", "InvalidResourceName", "OutOfRangeInput"):
            return NotFound(f"{uri!r} does not exist ({self.title} answered {answer}).")
        if status in (412, 416):
            return changed(File(uri, 0, ""), "changed")
        if code in ("BlobArchived", "BlobBeingRehydrated"):
            return DataError(f"{uri!r} is archived. Restore it before reading it.")
        if status in (401, 403):
            return Forbidden(f"{self.title} refused {uri!r} ({answer}). {self.credentials_advice}")
        return Denied(f"{self.title} refused {uri!r} ({answer}), and would do so again.")


def _file(bucket: str, meta: dict[str, Any]) -> File:
    modified_ns = int(meta["last_modified"].timestamp() * 1000) * 1_000_000
    return File(f"{bucket}/{meta['path']}", meta["size"], answers.bare(meta["e_tag"]), modified_ns)
