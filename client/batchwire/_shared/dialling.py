"""From a `Server` to a gRPC channel for each of its replicas. Loaders and commands both dial this way."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from batchwire._shared.addresses import is_unix, split_address
from batchwire._shared.errors import Denied, LimitExceeded, Unavailable
from batchwire._shared.server import TLS, PathLike, Server, clean_token

CONNECT_S = 3.0

OTHER_USER = (
    "This server has no tokens, so it serves only its own user and root, and cannot tell that you are "
    "either. Its operator can give it a --token-file, or open it to every local user with "
    "--allow-unauthenticated."
)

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
class Contact:
    """One replica's address, and the credentials to call it with."""

    target: str
    authority: str | None = None
    """The name that `target` was resolved from, which a certificate must bear."""
    token: PathLike | None = field(default=None, repr=False)
    tls: TLS | None = None

    @classmethod
    def resolve(cls, server: Server) -> tuple[list[Self], Sequence[str]]:
        """One for every address of every name, and what is wrong with the names that have none."""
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

    def connect(self, ping_timeout_ms: int) -> grpc.Channel:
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

    def translate(self, error: grpc.RpcError) -> Exception:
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


def _read(path: PathLike) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise Denied(f"Cannot read the credentials in {os.fspath(path)!r}: {error.strerror}.") from None
