"""Which server to read from."""

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from batchwire._shared import checks as check
from batchwire._shared.addresses import is_unix, split_address

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class TLS:
    """PEM files, read at each connection so that they may rotate.

    `ca` is whom to trust (default: the public roots). `cert` and `key` identify this client.
    """

    ca: PathLike | None = None
    cert: PathLike | None = None
    key: PathLike | None = None

    def __post_init__(self) -> None:
        for name in "ca", "cert", "key":
            if not isinstance(path := getattr(self, name), str | os.PathLike | None):
                raise TypeError(f"{name} must be the path of a PEM file, not {type(path).__name__}.")
        if (self.cert is None) != (self.key is None):
            raise ValueError("Give both cert and key, or neither.")


@dataclass(frozen=True)
class Server:
    """An address or a list of replicas, and how to talk to them. None means the embedded server.

    `token` is a bearer token, or a `Path` to read it from at each connection. `tls` is True, the path
    of a CA file, or a `TLS`. `timeout_s` bounds time without progress. `shared_memory=False` and
    `direct=False` each decline that transport; gRPC is used when neither is to be had.
    """

    address: str | Sequence[str] | None
    _: KW_ONLY
    token: PathLike | None = field(default=None, repr=False)
    tls: TLS | PathLike | bool | None = None
    timeout_s: float = 60
    shared_memory: bool = True
    direct: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.timeout_s, bool) or not isinstance(self.timeout_s, numbers.Real):
            raise TypeError(f"timeout_s must be a number of seconds, not {self.timeout_s!r}.")
        if not 0 < self.timeout_s <= math.inf:
            raise ValueError(f"timeout_s must be positive, not {self.timeout_s}.")
        if not isinstance(self.token, str | os.PathLike | None):
            raise TypeError(f"token must be a string or a Path, not {type(self.token).__name__}.")
        if isinstance(self.token, str):
            check.freeze(self, token=clean_token(self.token))
        check.freeze(
            self,
            address=None if self.address is None else _addresses(self.address),
            tls=_tls(self.tls),
            shared_memory=check.flag("shared_memory", self.shared_memory),
            direct=check.flag("direct", self.direct),
        )


def choose_server(given: Any) -> Server:
    if given is not None:
        return given if isinstance(given, Server) else Server(given)
    if not (address := os.environ.get("BATCHWIRE_SERVER", "").strip()):
        return Server(None)
    return with_credentials(address)


def with_credentials(address: str) -> Server:
    """With the token and TLS files that the environment names."""
    files = {name: os.environ.get(f"BATCHWIRE_TLS_{name.upper()}") or None for name in ("ca", "cert", "key")}
    tls = TLS(**files) if any(files.values()) or os.environ.get("BATCHWIRE_TLS") == "1" else None
    return Server(address, token=os.environ.get("BATCHWIRE_TOKEN") or None, tls=tls)


def clean_token(token: str) -> str:
    token = token.removeprefix("\ufeff").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ValueError("A token must be one line of printable ASCII, and not empty.")
    return token


def _addresses(given: Any) -> tuple[str, ...]:
    if isinstance(given, str):
        given = [given] if is_unix(given) else given.split(",")
    if not isinstance(given, list | tuple):
        raise TypeError(f"A server is an address, a list of addresses or a Server, not {given!r}.")
    if not given:
        raise ValueError("The list of server addresses is empty.")
    addresses = tuple(check.text("A server's address", address).strip() for address in given)
    for address in addresses:
        if not is_unix(address):
            split_address(address)
    return addresses


def _tls(given: Any) -> TLS | None:
    if given is None or isinstance(given, bool):
        return TLS() if given else None
    return given if isinstance(given, TLS) else TLS(ca=given)
