"""Single requests to S3: retried, checked, and with failures put in our own terms."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from http.client import HTTPException
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from batchwire import DataError, Denied, Error, NotFound
from batchwire._shared.errors import require
from batchwire_server.base import counters
from batchwire_server.storage.access import Access
from batchwire_server.storage.files import File, changed
from batchwire_server.storage.remote import answers
from batchwire_server.storage.remote.answers import bare
from batchwire_server.storage.remote.disk_cache import DiskCache
from batchwire_server.storage.remote.store import (
    UNKNOWN_SIZE,
    RemoteStore,
    TransientError,
    failed_often,
    retrying,
)
from batchwire_server.storage.s3.errors import (
    ErrorResponse,
    NoCredentials,
    explain,
    explain_unsent,
    is_network_fault,
)
from batchwire_server.storage.s3.names import is_directory_bucket, split

if TYPE_CHECKING:
    from batchwire_server.storage.s3.client import Response, S3Client

T = TypeVar("T")

RENEWALS, RENEWAL_PAUSE_S = 5, 0.3  # whoever rotates rejected credentials may be a moment late


@dataclass(slots=True)
class _Request:
    """One request, and how its tries have gone so far. It belongs to the thread that makes it."""

    uri: str
    client: "S3Client"
    attempt: int = 0
    sent_at: float = 0.0
    renewals: int = 0
    fresh: bool = False
    """A connection has failed, so the idle ones are suspect too. An error answer casts no such doubt."""

    def fetch(self, method: str, headers: dict[str, str]) -> AbstractContextManager["Response"]:
        return self.client.fetch(method, self.uri, headers, answers.stall_s(self.attempt), fresh=self.fresh)

    def recover(self, error: Exception) -> TransientError:
        """Raise if the error is permanent. Otherwise return what to raise once no try is left."""
        if isinstance(error, ErrorResponse) and not error.is_transient:
            try:
                self._renew(error)
            except NoCredentials as failure:
                error = failure
        if isinstance(error, NoCredentials):
            if error.permanent or (error.permanent is None and self.renewals >= RENEWALS):
                raise Denied(error.message(self.uri)) from None
            if error.permanent is None:
                self._count_renewal()
            return TransientError(error.message(self.uri))
        if isinstance(error, ErrorResponse):
            fault = f"the answer {error}"
        elif is_network_fault(error):
            self.fresh, fault = True, type(error).__name__
            if is_directory_bucket(split(self.uri)[0]):  # its host name exists in no other region
                fault += ". A directory bucket needs the server's AWS region to be its own"
        else:
            raise explain_unsent(self.uri, error) or error from None
        host = urlsplit(self.client.endpoint).netloc.rpartition("@")[2]
        return failed_often(f"S3 at {host}", self.uri, self.attempt, fault)

    def _renew(self, answer: ErrorResponse) -> None:
        """Gets other credentials where they may change this answer, and otherwise raises what it means."""
        credentials, bucket = self.client.credentials, split(self.uri)[0]
        if credentials and (answer.bad_credentials or answer.status == 403):
            suspect_keys = answer.bad_credentials or credentials.outdated(self.sent_at)
            # A directory bucket's session may have ended, or be older than a change of rights.
            suspect_session = is_directory_bucket(bucket) and not self.renewals
            if (suspect_keys or suspect_session) and self.renewals < RENEWALS:
                self.client.sessions.renew(bucket, self.sent_at)
                if suspect_keys:
                    credentials.renew(self.sent_at)
                self._count_renewal()
                return
            if answer.bad_credentials:
                raise Denied(
                    f"S3 refused the server's AWS credentials for {self.uri!r} ({answer}), and looking for "
                    f"new ones did not help. {credentials.advice()}"
                ) from None
        raise explain(self.uri, answer, requester_pays=self.client.requester_pays) from None

    def _count_renewal(self) -> None:
        if self.renewals:  # the first one usually helps
            time.sleep(RENEWAL_PAUSE_S)
        self.renewals += 1


class S3Store(RemoteStore):
    """The store for s3:// URIs. It imports boto3 at its first request."""

    writable = True

    def __init__(self, cache: DiskCache | None) -> None:
        super().__init__(cache)
        self._lock = threading.Lock()
        self._client: S3Client | None = None

    @property
    def endpoint(self) -> str:
        return (self._client or self._connect("S3")).endpoint

    def split(self, uri: str) -> tuple[str, str]:
        bucket, key = split(uri)
        return f"s3://{bucket}", key

    def lists_partial_names(self, folder: str) -> bool:
        return not is_directory_bucket(split(folder)[0])

    def head(self, uri: str) -> File | None:
        if not split(uri)[1]:
            return None
        try:
            return self._request(uri, _head) or self._request(uri, _head_by_get)
        except NotFound:
            return None

    def pages(self, prefix: str, *, deep: bool, size: int = 1000) -> Iterator[tuple[list[File], list[str]]]:
        bucket, key = split(prefix)
        options = {"Prefix": key, "MaxKeys": size} | ({} if deep else {"Delimiter": "/"})

        def page(request: _Request) -> dict[str, Any]:
            found = request.client.list(bucket, options)
            if "IsTruncated" not in found or (
                found["IsTruncated"] and not found.get("NextContinuationToken")
            ):
                raise HTTPException  # taking it for the last page would lose shards
            return found

        while True:
            found = self._request(prefix, page)
            yield (
                [
                    File(
                        f"s3://{bucket}/{item['Key']}",
                        item.get("Size", UNKNOWN_SIZE),
                        bare(item.get("ETag")),
                        _modified_ns(item),
                    )
                    for item in found.get("Contents", ())
                ],
                [f"s3://{bucket}/{item['Prefix']}" for item in found.get("CommonPrefixes", ())],
            )
            if not found["IsTruncated"]:
                return
            options["ContinuationToken"] = found["NextContinuationToken"]

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        headers = answers.range_header(offset, len(out))
        if file.version:
            headers["If-Match"] = f'"{file.version}"'

        def get(request: _Request) -> None:
            with request.fetch("GET", headers) as answer:
                version = bare(answer.headers.get("etag"))
                answers.check_answer(file, offset, len(out), answer.status, answer.headers, version)
                answers.fill(out, answer.body)

        try:
            self._request(file.uri, get)
        except NotFound:
            raise changed(file, "been deleted") from None

    def upload(self, path: str, uri: str) -> None:
        self._request(uri, lambda request: request.client.upload(path, uri))

    def read_whole(
        self, uri: str, access: Access, allocate: Callable[[int], np.ndarray]
    ) -> np.ndarray | None:
        def get(request: _Request) -> np.ndarray | None:
            with request.fetch("GET", {}) as answer:
                if not (size := answer.headers.get("content-length", "")).isdigit():
                    return None
                answers.fill((out := allocate(int(size))).data, answer.body)
                counters.add("s3_bytes", len(out))
                return out

        access.check(uri)
        if uri.endswith("/") or not split(uri)[1]:  # a folder's marker, or the bucket's listing
            return None
        try:
            found = self._request(uri, get)
        except NotFound:
            return None
        return super().read_whole(uri, access, allocate) if found is None else found

    def _request(self, uri: str, send: Callable[[_Request], T]) -> T:
        request = _Request(uri, self._client or self._connect(uri))

        def try_once(attempt: int) -> T:
            request.attempt, request.sent_at = attempt, time.monotonic()
            try:
                return send(request)
            except Error:
                raise
            except Exception as error:
                raise request.recover(error) from None

        return retrying(try_once)

    def _connect(self, uri: str) -> "S3Client":
        with self._lock:
            if self._client is None:
                require("boto3", extra="s3", purpose="Reading from S3")
                from batchwire_server.storage.s3 import client as s3_client

                try:
                    self._client = s3_client.S3Client(answers.LONGEST_STALL_S)
                except Exception as error:
                    raise explain_unsent(uri, error) or error from None
            return self._client


def _head(request: _Request) -> File | None:
    """Send a HEAD. None if only a GET can tell: the response has no length, or is an error with no code."""
    try:
        with request.fetch("HEAD", {}) as answer:
            size = answer.headers.get("content-length", "")
            return File(request.uri, int(size), bare(answer.headers.get("etag"))) if size.isdigit() else None
    except ErrorResponse as refusal:
        if refusal.code or refusal.status == 404 or refusal.is_transient or refusal.wrong_region:
            raise
        return None


def _head_by_get(request: _Request) -> File:
    """Learns what a HEAD would have told, by asking for the first byte."""
    try:
        return _head_by_get_with(request, {"Range": "bytes=0-0"})
    except ErrorResponse as refusal:
        if refusal.status != 416:
            raise
    return _head_by_get_with(request, {})  # it is empty, and so has no first byte


def _head_by_get_with(request: _Request, headers: dict[str, str]) -> File:
    with request.fetch("GET", headers) as answer:
        size, first_byte = answers.object_size(answer.status, answer.headers), answer.body.read(1)
        if not size.isdigit() and (first_byte or answer.status == 206):
            raise DataError(
                f"The S3 server will not say how long {request.uri!r} is, and it cannot be read "
                "without that. If a proxy or gateway drops Content-Length, set an endpoint that avoids it."
            )
        return File(request.uri, int(size) if size.isdigit() else 0, bare(answer.headers.get("etag")))


def _modified_ns(item: dict[str, Any]) -> int:
    return int(item["LastModified"].timestamp() * 1000) * 1_000_000 if item.get("LastModified") else 0
