"""GET requests over urllib3: retried, and following only the redirects that the caller allows.

A URL may hold a signature, so no message quotes one, nor a library's or a server's text. This module imports
urllib3, so it is itself imported only when a store needs it.
"""

import logging
import os
import re
import ssl
import urllib.request
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from typing import TypeVar
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse as Answer

from batchwire import Denied, NotFound
from batchwire._shared.version import VERSION
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.lru import LRU
from batchwire_server.storage.remote import answers
from batchwire_server.storage.remote.ranges import IN_FLIGHT
from batchwire_server.storage.remote.store import TransientError, failed_often, retrying
from batchwire_server.storage.stores import without_secrets

T = TypeVar("T")

MOST_REDIRECTS = 10
_HEADERS = {"User-Agent": f"batchwire/{VERSION}", "Accept-Encoding": "identity"}
_TRIES_AT_TARGET = 3  # after which the place that a redirect once led to is given up
_DRAINED_BYTES = 64 * KIB  # a longer unread body costs its connection
_RESET = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})")  # in a RateLimit header

for _name in "urllib3.connection", "urllib3.connectionpool":  # which log whole URLs
    logging.getLogger(_name).addFilter(lambda record: False)


@dataclass(frozen=True)
class Request:
    uri: str
    """What errors call it."""
    url: str = field(repr=False)
    may_follow: Callable[[str], bool]
    """Takes the URL of a redirect."""
    headers: Mapping[str, str] = field(default_factory=dict)
    authorization: Callable[[], str | None] = lambda: None
    """Gives a header that goes only to the scheme, host and port of `url`."""
    key: Hashable = None
    """Requests with one key go straight to where the last was redirected, while that place answers."""


class Web:
    """A store's connections. Any thread may call it."""

    def __init__(self) -> None:
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or None
        is_folder = bool(bundle and os.path.isdir(bundle))
        try:
            tls = ssl.create_default_context(
                capath=bundle if is_folder else None, cafile=None if is_folder else bundle
            )
        except OSError:
            raise Denied("The server's REQUESTS_CA_BUNDLE names no certificates that can be read.") from None
        self._direct = urllib3.PoolManager(32, maxsize=2 * IN_FLIGHT, ssl_context=tls)
        self._proxies = {
            scheme: _proxy_manager(url, tls)
            for scheme, url in urllib.request.getproxies().items()
            if scheme in ("http", "https")
        }
        self._targets: LRU[str] = LRU(16 * MIB)

    def get(self, request: Request, use: Callable[[Answer], T]) -> T:
        """What `use` makes of the first answer that is neither a redirect nor a fault that may pass."""

        def try_once(attempt: int) -> T:
            known = self._targets.get(request.key) if request.key and attempt < _TRIES_AT_TARGET else None
            url, host = known or request.url, ""
            try:
                for _ in range(MOST_REDIRECTS + 1):
                    host = urlsplit(url).netloc
                    with self._send(request, url, answers.stall_s(attempt)) as answer:
                        if answers.is_transient(answer.status):
                            fault = f"the answer {answer.status}"
                            raise failed_often(host, request.uri, attempt, fault, _wait_s(answer.headers))
                        if location := answer.get_redirect_location():
                            url = _followed(request, url, location)
                        elif known and answer.status >= 400:  # its signature may have expired
                            url, known = request.url, None
                        else:
                            if request.key and url != (self._targets.get(request.key) or request.url):
                                self._targets.put(request.key, url, KIB + len(url))
                            return use(answer)
            except (urllib3.exceptions.HTTPError, HTTPException, OSError, ValueError) as error:
                raise _explain(request.uri, host, attempt, error) from None
            raise NotFound(f"{request.uri!r} is redirected more than {MOST_REDIRECTS} times.")

        return retrying(try_once)

    @contextmanager
    def _send(self, request: Request, url: str, timeout_s: float) -> Iterator[Answer]:
        parts, headers = urlsplit(url), {**_HEADERS, **request.headers}
        if parts[:2] == urlsplit(request.url)[:2] and (authorization := request.authorization()):
            headers["Authorization"] = authorization
        proxy = self._proxies.get(parts.scheme)
        answer = (proxy if proxy and not urllib.request.proxy_bypass(parts.netloc) else self._direct).urlopen(
            "GET",
            url,
            headers=headers,
            timeout=timeout_s,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
        try:
            yield answer
            if answer.length_remaining is not None and answer.length_remaining <= _DRAINED_BYTES:
                answer.drain_conn()
        finally:
            answer.close()  # which closes the connection too, unless the body was read to its end
            answer.release_conn()


def fill(out: memoryview, answer: Answer) -> None:
    """urllib3 copies what it reads, so a body of known length is taken from the response that it wraps."""
    inner = getattr(answer, "_fp", None)
    if isinstance(inner, HTTPResponse) and answer.length_remaining == len(out):
        answers.fill(out, inner)
        answer.length_remaining = 0
    else:
        answers.fill(out, answer)


def basic_authorization(user_and_password: str) -> str:
    """Takes them as a URL spells them."""
    return urllib3.make_headers(basic_auth=unquote(user_and_password, "latin-1"))["authorization"]


def without_user(url: str) -> str:
    """The URL as it is requested. It is put together from the very name that grants are checked against."""
    _, mark, query = url.partition("#")[0].partition("?")
    return without_secrets(url) + mark + query


def _followed(request: Request, url: str, location: str) -> str:
    target = without_user(urljoin(url, location))
    if not target.startswith(("https://", "http://" if url.startswith("http://") else "https://")):
        raise Denied(f"{request.uri!r} is redirected to a protocol that is less safe, which is not followed.")
    if not request.may_follow(target):
        raise Denied(
            f"{request.uri!r} is redirected to a place on {urlsplit(target).netloc} that this server may "
            "not read. Its operator can add a prefix with --allow."
        )
    return target


def _proxy_manager(url: str, tls: ssl.SSLContext) -> urllib3.PoolManager:
    try:
        proxy = urllib3.util.parse_url(url if "://" in url else f"http://{url}")
        headers = {"Proxy-Authorization": basic_authorization(proxy.auth)} if proxy.auth else {}
        return urllib3.ProxyManager(
            proxy.url, 32, proxy_headers=headers, maxsize=2 * IN_FLIGHT, ssl_context=tls
        )
    except ValueError:
        raise Denied("The server's http_proxy or https_proxy is not the URL of an HTTP proxy.") from None


def _wait_s(headers: Mapping[str, str]) -> float:
    """How long a server that throttles asks to be left alone."""
    reset, after = _RESET.search(headers.get("ratelimit", "")), headers.get("retry-after", "")
    return float(reset[1] if reset else after if after.isdecimal() else 0)


def _explain(uri: str, host: str, attempt: int, error: Exception) -> NotFound | Denied | TransientError:
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args):
        return Denied(
            f"The certificate of {host} is not trusted, so {uri!r} is not read. If a private authority "
            "signed it, name that authority's file in the server's SSL_CERT_FILE."
        )
    if isinstance(error, ValueError) and not isinstance(error, HTTPException | OSError):
        return NotFound(f"{uri!r} is not a valid URL, or is redirected to one that is not.")
    return failed_often(host, uri, attempt, type(error).__name__)
