"""A cheap way to repeat the requests that boto3 has shown to work.

boto3 spends about 3 ms of CPU on a request and copies each body twice. So it makes the first request to a
bucket, which settles endpoint, addressing, region and redirects, and later ones are signed by botocore and
sent the same way over plain connections. Whatever is unusual (a proxy, another kind of signature, a
redirect) is left to boto3.
"""

import http.client
import os
import re
import ssl
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from batchwire_server.storage.s3.errors import ErrorResponse

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([^/]*)/s3/aws4_request,")
_IDLE_S = 4.0  # servers close idle connections after five seconds or more
_IDLE_CONNECTIONS = 96
_ERROR_BYTES = 64 * 1024  # an error answer that is longer is not read to its end, and costs its connection


class _Route:
    """Where one bucket's objects are, and its idle connections, the newest last."""

    def __init__(self, base: str, region: str) -> None:
        self.base, self.region, self.url = base, region, urlsplit(base)
        self.idle: deque[tuple[float, http.client.HTTPConnection]] = deque()
        self.lock = threading.Lock()
        weakref.finalize(self, _close_all, self.idle)

    def reuse(self) -> http.client.HTTPConnection | None:
        with self.lock:
            while self.idle and self.idle[0][0] < time.monotonic() - _IDLE_S:
                self.idle.popleft()[1].close()
            return self.idle.pop()[1] if self.idle else None

    def keep(self, connection: http.client.HTTPConnection) -> None:
        with self.lock:
            self.idle.append((time.monotonic(), connection))
            if len(self.idle) > _IDLE_CONNECTIONS:
                self.idle.popleft()[1].close()


def _close_all(idle: deque[tuple[float, http.client.HTTPConnection]]) -> None:
    for _, connection in list(idle):
        connection.close()


class Routes:
    """The route to each bucket that boto3 has reached. `S3Client` owns it, and any thread may call it."""

    def __init__(self, session: Any, client: Any, credentials: Any) -> None:
        """With `credentials` of None, nothing is signed."""
        self._session, self._credentials = session, credentials
        self._routes: dict[str, _Route] = {}
        self._thread = threading.local()
        client.meta.events.register("before-send.s3", self._note)

    @contextmanager
    def learning(self, bucket: str, key: str) -> Iterator[None]:
        """Wraps a boto3 call. If it succeeds, the last request that it sent becomes the bucket's route."""
        yield
        request = self._thread.request
        url, tail = request.url.partition("?")[0], quote(key, safe="/~")
        base = url.removesuffix(tail).removesuffix("/") + "/"
        signature = request.headers.get("Authorization", b"")
        scope = _SCOPE.match(signature.decode() if isinstance(signature, bytes) else signature)
        region = scope[1] if scope else ""
        if (known := self._routes.get(bucket)) and (known.base, known.region) == (base, region):
            return
        proxied = urlsplit(url).scheme in get_environ_proxies(url)
        if url.endswith(tail) and (scope or not signature) and not proxied and "@" not in base:
            self._routes[bucket] = _Route(base, region)

    @contextmanager
    def send(
        self,
        method: str,
        bucket: str,
        key: str,
        headers: dict[str, str],
        signed_headers: dict[str, str],
        timeout_s: float,
        *,
        fresh: bool,
    ) -> Iterator[http.client.HTTPResponse | None]:
        """A good answer, with its body unread, or None if boto3 must find the way. Raises `ErrorResponse`.

        S3 wants every x-amz- header signed. Range and If-Match need no signature, and each would cost time.
        """
        if (route := self._routes.get(bucket)) is None:
            yield None
            return
        tail = quote(key, safe="/~")
        headers = headers | self._signed(method, route.base + tail, signed_headers, route.region)
        connection = (None if fresh else route.reuse()) or self._connection(route)
        answer, refusal, drained = None, None, False
        try:
            connection.timeout = timeout_s
            if connection.sock:
                connection.sock.settimeout(timeout_s)
            connection.request(method, route.url.path + tail, headers=headers)
            answer = connection.getresponse()
            if answer.status < 300:
                yield answer
                return
            body = answer.read(_ERROR_BYTES)
            if answer.length and len(body) < _ERROR_BYTES:
                raise http.client.IncompleteRead(b"")  # the lost part may have said that the fault will pass
            refusal, drained = ErrorResponse.from_body(answer.status, body), answer.isclosed()
        finally:
            if answer and (drained or answer.length == 0) and not answer.will_close:
                answer.close()
                route.keep(connection)
            else:
                connection.close()
        if not refusal.wrong_region:
            raise refusal
        yield None

    def _note(self, request: Any, **_: Any) -> None:
        self._thread.request = request

    def _signed(self, method: str, url: str, headers: dict[str, str], region: str) -> dict[str, str]:
        if self._credentials is None:
            return headers
        request = AWSRequest(method, url, headers)
        S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", region).add_auth(request)
        return dict(request.headers.items())

    def _connection(self, route: _Route) -> http.client.HTTPConnection:
        if route.url.scheme == "https":
            return http.client.HTTPSConnection(route.url.netloc, context=self._tls)
        return http.client.HTTPConnection(route.url.netloc)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Trusts the authorities that botocore trusts."""
        chosen = self._session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        bundle = chosen or get_cert_path(True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(*((None, bundle) if os.path.isdir(bundle) else (bundle, None)))
        return context
