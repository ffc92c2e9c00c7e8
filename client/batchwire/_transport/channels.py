"""gRPC calls to one replica, on channels that are closed around a fork and that notice a frozen server."""

import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

from batchwire._shared.addresses import is_unix, split_address
from batchwire._shared.errors import OTHER_USER, Denied, LimitExceeded, Unavailable
from batchwire._shared.server import TLS, PathLike, Server, clean_token
from batchwire._shared.wire import SERVICE, raise_failure
from batchwire._transport.forks import guarded
from batchwire._transport.watchdog import SILENCE_S, Watchdog
from batchwire.v1 import batchwire_pb2 as pb

CancelWith = Callable[[Callable[[], Any]], None]
"""It is called before each wait on the server, with a function by which another thread can end the wait."""

CONNECT_S = 3.0

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", int(CONNECT_S * 1000)),  # which is also the deadline for connecting
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.http2.max_pings_without_data", 0),
)
_SILENT = ("timeout", "timed out")
_CERTIFICATE_REFUSED = ("certificate_verify_failed", "peer name", "hostname verification", "alert")


@dataclass(frozen=True)
class Endpoint:
    """One replica's address, and the credentials to call it with."""

    target: str
    authority: str | None = None
    """The name that `target` was resolved from, which a certificate must bear."""
    token: PathLike | None = field(default=None, repr=False)
    tls: TLS | None = None

    @classmethod
    def resolve(cls, server: Server) -> tuple[list[Self], Sequence[str]]:
        """An endpoint for every address of every name, and what is wrong with the names that have none."""
        targets: dict[str, str | None] = {}
        problems = []
        for address in server.address or ():
            if is_unix(address):
                targets[address] = None
                continue
            host, port = split_address(address)
            try:
                found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                problems.append(f"{host!r} does not resolve: {error}")
                continue
            # A host with both kinds of address must count once, so one kind is enough.
            ips = sorted({str(info[4][0]) for info in found if info[0] == socket.AF_INET})
            for ip in ips or sorted({f"[{info[4][0]}]" for info in found}):
                targets[f"{ip}:{port}"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        tls = server.tls if isinstance(server.tls, TLS) else None
        return [cls(target, name, server.token, tls) for target, name in targets.items()], problems

    def metadata(self) -> tuple[tuple[str, str], ...]:
        token = self.token
        if isinstance(token, os.PathLike):
            token = clean_token(_read(token).decode(errors="replace"))
        return (("authorization", f"Bearer {token}"),) if token else ()

    @contextmanager
    def channel(self, watchdog: Watchdog | None = None) -> Iterator[grpc.Channel]:
        """Within it, gRPC's errors become ours. Without a working watchdog, pings notice a frozen server."""
        watchdog = watchdog if sys.platform == "linux" and not is_unix(self.target) else None
        ping_timeout_ms = watchdog.mark_ms if watchdog else int(SILENCE_S * 1000) - 1000
        with (
            guarded(lambda: self._connect(ping_timeout_ms)) as channel,
            watchdog.running(channel.close) if watchdog else nullcontext(),
        ):
            try:
                yield channel
            except grpc.RpcError as error:
                # The error is the call itself, so its traceback is a cycle that would hold buffers.
                error.with_traceback(None)
                if watchdog and watchdog.silent:
                    raise TimeoutError(f"it does not answer (nothing came for {SILENCE_S:g} s)") from None
                raise self._translate(error) from None

    def start_unary(self, channel: grpc.Channel, method: str, request: Any, timeout_s: float) -> Any:
        """Starts a call that has one response, and returns its future."""
        stub: Any = channel.unary_unary(f"/{SERVICE}/{method}", response_deserializer=_parser_for(method))
        return stub.future(request.SerializeToString(), timeout=timeout_s, metadata=self.metadata())

    def start_streaming(self, channel: grpc.Channel, method: str, request: Any) -> Any:
        """Starts a call that reports its progress before it answers. `wait_for` reads it."""
        stub: Any = channel.unary_stream(f"/{SERVICE}/{method}", response_deserializer=_parser_for(method))
        return stub(request.SerializeToString(), metadata=self.metadata())

    def _connect(self, ping_timeout_ms: int) -> grpc.Channel:
        options = [
            *_OPTIONS,
            ("grpc.keepalive_timeout_ms", ping_timeout_ms),
            ("grpc.http2.ping_timeout_ms", ping_timeout_ms),
            *([("grpc.default_authority", self.authority)] if self.authority else []),
        ]
        if not self.tls:
            return grpc.insecure_channel(self.target, options)
        ca, key, cert = (_read(path) if path else None for path in (self.tls.ca, self.tls.key, self.tls.cert))
        return grpc.secure_channel(self.target, grpc.ssl_channel_credentials(ca, key, cert), options)

    def _translate(self, error: grpc.RpcError) -> Exception:
        code, details = error.code(), error.details() or ""
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            return Denied(details)
        if is_unix(self.target) and "permission denied" in details.lower():
            return Denied(OTHER_USER)
        if self.tls and any(sign in details.lower() for sign in _CERTIFICATE_REFUSED):
            return Denied(f"A certificate was refused in the TLS handshake with {self.target}: {details}")
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
            return LimitExceeded(f"{details}. For a long list of files, use a folder, a glob or a manifest.")
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return Unavailable("it speaks gRPC, but is not a Batchwire server's data port")
        if code is grpc.StatusCode.DEADLINE_EXCEEDED or any(sign in details.lower() for sign in _SILENT):
            return TimeoutError(f"it does not answer ({details})")
        if self.tls and "socket closed" in details.lower():  # all that gRPC says as it refuses ours
            details += " (a server also hangs up if the client's certificate is missing or untrusted)"
        return Unavailable(details or code.name)


def wait_for(field: str, call: Any, show: Callable[[pb.Progress], None], timeout_s: float = math.inf) -> Any:
    """Reads a call's responses until one has this field, and returns its value, or None if the call ends.

    `show` gets each report of progress. `timeout_s` bounds the time for which the reports show none.
    """
    ticks, moved_at = 0, time.monotonic()
    for response in call:
        if response.HasField("failure"):
            raise_failure(response.failure)
        if response.HasField(field):
            return getattr(response, field)
        show(response.progress)
        if response.progress.ticks != ticks:
            ticks, moved_at = response.progress.ticks, time.monotonic()
        elif time.monotonic() - moved_at > timeout_s:
            raise Unavailable(f"it has made no progress for {timeout_s:g} s. Check its storage.")
    return None


def _parser_for(method: str) -> Callable[[bytes], Any]:
    return getattr(pb, f"{method}Response").FromString


def _read(path: PathLike) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise Denied(f"Cannot read the credentials in {os.fspath(path)!r}: {error.strerror}.") from None
