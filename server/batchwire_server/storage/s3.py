"""Single requests to S3: retried, checked, and with failures put in our own terms.

No message quotes a library's or a server's text, which may hold a signature, a token or a password.
"""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import urlsplit

from batchwire import DataError, Denied, Error, NotFound, Unavailable
from batchwire._errors import require
from batchwire_server import counters
from batchwire_server.storage.files import File, changed
from batchwire_server.storage.s3_direct import Routes

T = TypeVar("T")

ATTEMPTS = 10
GIVE_UP_S = 40  # under the client's default patience, so that it hears the reason
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 2.0
FIRST_STALL_S, LONGEST_STALL_S = 2.0, 10.0
CONNECTIONS = 96

_PASSING = (408, 429, 500, 502, 503, 504)
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_jitter = random.Random()


class _Refused(Exception):
    """S3 answered, and not with what was asked for."""

    def __init__(self, status: int, code: str = "") -> None:
        self.status, self.code = status, code
        super().__init__(f"{status} {code}" if code.isalpha() and len(code) < 64 else str(status))


class S3:
    """Any number of threads may use one. boto3 is imported by the first request."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connected: tuple[Any, Routes] | None = None

    @property
    def endpoint(self) -> str:
        return self._request("S3", lambda client, routes, attempt: client.meta.endpoint_url, counted=False)

    def stat(self, uri: str) -> File | None:
        bucket, key = _split(uri)

        def head(client: Any, routes: Routes, attempt: int) -> File:
            with routes.send("HEAD", bucket, key, {}, _stall_s(attempt), fresh=attempt > 0) as answer:
                if answer and answer.status == 200 and answer.getheader("Content-Length", "").isdigit():
                    return File(uri, int(answer.headers["Content-Length"]), _bare(answer.getheader("ETag")))
                if answer and answer.status in (404, *_PASSING):
                    raise _Refused(answer.status)
            with routes.learning(bucket, key):
                found = client.head_object(Bucket=bucket, Key=key)
            return File(uri, found["ContentLength"], _bare(found.get("ETag")))

        try:
            return self._request(uri, head) if key else None
        except NotFound:
            return None

    def pages(self, prefix: str, *, deep: bool, size: int = 1000) -> Iterator[tuple[list[File], list[str]]]:
        """The objects whose URIs start with `prefix`. Unless `deep`, folders stand for what they hold."""
        bucket, key = _split(prefix)
        options = {"Bucket": bucket, "Prefix": key, "MaxKeys": size} | ({} if deep else {"Delimiter": "/"})

        def page(client: Any, routes: Routes, attempt: int) -> dict[str, Any]:
            with routes.learning(bucket, ""):
                found = client.list_objects_v2(**options)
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
                        item["Size"],
                        _bare(item.get("ETag")),
                        _modified_ns(item),
                    )
                    for item in found.get("Contents", ())
                ],
                [f"s3://{bucket}/{item['Prefix']}" for item in found.get("CommonPrefixes", ())],
            )
            if not found["IsTruncated"]:
                return
            options["ContinuationToken"] = found["NextContinuationToken"]

    def holds_anything(self, prefix: str) -> bool:
        return any(files for files, _ in self.pages(prefix, deep=True, size=1))

    def read_into(self, file: File, offset: int, out: memoryview) -> None:
        """Fill `out`, which is not empty, with one request."""
        bucket, key = _split(file.uri)
        span, tag = f"bytes={offset}-{offset + len(out) - 1}", f'"{file.version}"'
        headers = {"Range": span} | ({"If-Match": tag} if file.version else {})
        options = {"Range": span} | ({"IfMatch": tag} if file.version else {})

        def get(client: Any, routes: Routes, attempt: int) -> None:
            with routes.send("GET", bucket, key, headers, _stall_s(attempt), fresh=attempt > 0) as answer:
                if answer and answer.status in (200, 206):
                    _check_answer(file, offset, len(out), answer.status, answer.headers)
                    return _fill(out, answer)
                if answer and answer.status in (404, 412, 416, *_PASSING):
                    raise _Refused(answer.status)
            with routes.learning(bucket, key):
                found = client.get_object(Bucket=bucket, Key=key, **options)
            try:
                about = found["ResponseMetadata"]
                _check_answer(file, offset, len(out), about["HTTPStatusCode"], about["HTTPHeaders"])
                return _fill(out, found["Body"])
            finally:
                found["Body"].close()

        try:
            self._request(file.uri, get)
        except NotFound:
            raise changed(file, "been deleted") from None
        counters.add("s3_bytes", len(out))

    def _request(self, uri: str, send: Callable[[Any, Routes, int], T], *, counted: bool = True) -> T:
        deadline = time.monotonic() + GIVE_UP_S
        for attempt in range(ATTEMPTS):
            if attempt:
                counters.add("s3_retries")
                time.sleep(_jitter.uniform(0, min(FIRST_PAUSE_S * 2 ** (attempt - 1), LONGEST_PAUSE_S)))
            try:
                client, routes = self._connected or self._connect()
                counters.add("s3_requests", counted)
                return send(client, routes, attempt)
            except Error:
                raise
            except Exception as error:
                reason = self._passing_fault(uri, error)
            if time.monotonic() > deadline:
                break
        host = f" at {urlsplit(self.endpoint).netloc.rpartition('@')[2]}" if self._connected else ""
        raise Unavailable(f"S3{host} failed {attempt + 1} times on {uri!r}. The last fault was: {reason}.")

    def _passing_fault(self, uri: str, error: Exception) -> str:
        """Names a fault that may pass, and raises any other."""
        import urllib3
        from botocore import exceptions, parsers

        kind = type(error).__name__
        if isinstance(error, exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            error = _Refused(status, error.response.get("Error", {}).get("Code") or "")
        if isinstance(error, _Refused):
            if error.status in _PASSING or error.code == "RequestTimeout":
                return f"the answer {error}"
            raise _refusal(uri, error) from None
        if isinstance(error, exceptions.ParamValidationError | UnicodeError):
            raise NotFound(f"{uri!r} is not a valid S3 URI, as s3://bucket/key is.") from None
        network = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
        garbled = HTTPException, urllib3.exceptions.HTTPError, parsers.ResponseParserError
        if isinstance(error, (OSError, exceptions.CredentialRetrievalError, *network, *garbled)):
            return kind
        if isinstance(error, exceptions.BotoCoreError | ValueError | RuntimeError):
            self._connected = None  # so that the next request looks for credentials again
            raise Denied(
                f"The server has no usable AWS credentials or settings for {uri!r} ({kind}). Configure them "
                "as for the AWS CLI, or set BATCHWIRE_S3_ANONYMOUS=1 on the server for a public bucket."
            ) from None
        raise error

    def _connect(self) -> tuple[Any, Routes]:
        with self._lock:
            if self._connected is None:
                boto3 = require("boto3", extra="s3", purpose="Reading from S3")
                import botocore.config
                import botocore.session

                anonymous = os.environ.get("BATCHWIRE_S3_ANONYMOUS") == "1"
                config = botocore.config.Config(
                    signature_version=botocore.UNSIGNED if anonymous else None,
                    retries={"mode": "standard", "total_max_attempts": 1},
                    connect_timeout=LONGEST_STALL_S,
                    read_timeout=LONGEST_STALL_S,
                    max_pool_connections=CONNECTIONS,
                    response_checksum_validation="when_required",  # S3 has none for a range
                )
                session = botocore.session.get_session()
                client = boto3.Session(botocore_session=session).client("s3", config=config)
                self._connected = client, Routes(session, client, anonymous=anonymous)
            return self._connected


def _refusal(uri: str, answer: _Refused) -> Error:
    if answer.status == 404:
        return NotFound(f"{uri!r} does not exist (S3 answered {answer}).")
    if answer.status in (412, 416):
        return changed(File(uri, 0, ""), "changed")
    if answer.code == "InvalidObjectState":
        return DataError(f"{uri!r} is archived. Restore it before reading it.")
    if answer.status in (401, 403) or answer.code in _BAD_CREDENTIALS:
        return Denied(
            f"S3 refused {uri!r} ({answer}). Check that it exists, and the server's AWS credentials: "
            "reading needs s3:GetObject, and a folder or glob needs s3:ListBucket too."
        )
    if answer.code in ("InvalidBucketName", "KeyTooLongError", "XMinioInvalidObjectName"):
        return NotFound(f"{uri!r} is not a name that S3 accepts ({answer}).")
    return Unavailable(f"S3 answered {answer} for {uri!r}. Check the server's AWS region and endpoint.")


def _check_answer(
    file: File, offset: int, length: int, status: int, headers: Mapping[str, str] | Any
) -> None:
    """Some servers ignore If-Match or Range, so the answer itself must say that it is the one wanted."""
    tag, span = _bare(headers.get("etag")), headers.get("content-range", "")
    size = span.rpartition("/")[2] if status == 206 else headers.get("content-length", "")
    if (tag and file.version and tag != file.version) or (size.isdigit() and int(size) != file.size):
        raise changed(file, "changed")
    if status == 206:
        right = span.startswith(f"bytes {offset}-{offset + length - 1}/")
    else:
        right = status == 200 and length == file.size
    if not right or headers.get("content-length", str(length)) != str(length):
        raise Unavailable(f"S3 answered with other bytes of {file.uri!r} than the range that was asked for.")


def _fill(out: memoryview, body: Any) -> None:
    while out:
        if not (got := body.readinto(out) if hasattr(body, "readinto") else _read_into(body, out)):
            raise ConnectionResetError
        out = out[got:]


def _read_into(body: Any, out: memoryview) -> int:
    data = body.read(len(out))
    out[: len(data)] = data
    return len(data)


def _split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _modified_ns(item: dict[str, Any]) -> int:
    return int(item["LastModified"].timestamp() * 1000) * 1_000_000 if item.get("LastModified") else 0


def _bare(etag: str | None) -> str:
    return (etag or "").removeprefix("W/").strip('"')


def _stall_s(attempt: int) -> float:
    """A stalled request is best sent again soon, but a store that is merely slow must get through."""
    return min(FIRST_STALL_S * 2**attempt, LONGEST_STALL_S)
