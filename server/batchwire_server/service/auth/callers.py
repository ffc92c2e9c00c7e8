"""A `Caller`, and the `Authenticator` that finds one behind each call."""

import hmac
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import unquote

import grpc

from batchwire import Denied
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.engine.datasets.revisions import datasets_asked, maps_in, name_in
from batchwire_server.storage import is_uri

MISSING = "This server needs a token. Pass Server(token=...), or set $BATCHWIRE_TOKEN."
WRONG = "The token is wrong, or has been revoked."


@dataclass(frozen=True)
class Caller:
    grant: Grant
    peer: str
    latest: Callable[[], Grant | None]
    """The grant that its credentials would get now."""

    def __str__(self) -> str:
        return f"grant {self.grant.name}, peer {self.peer}"

    def may_still_read(self, data: pb.Data) -> bool:
        """Whether nothing that it needed for this data has been taken from its grant since it called."""
        before, now = self.grant, self.latest()
        if now is None or now.names != before.names:
            return False
        return now == before or all(_kept(dataset, before, now) for dataset in datasets_asked(data))


def _kept(dataset: pb.Dataset, before: Grant, now: Grant) -> bool:
    if now.maps is not None and not now.maps.issuperset(maps_in(dataset)):
        return False
    name = name_in(dataset)
    if name and not (os.path.isabs(name) or is_uri(name)):
        return now.datasets is None or name in now.datasets
    # Only opening the files again can tell which prefixes they lie under.
    return set(before.access.prefixes or ()) <= set(now.access.prefixes or ())


class Authenticator(Protocol):
    def caller(self, context: grpc.aio.ServicerContext) -> Caller:
        """Who is making this call. Raises `Denied` if the credentials are missing or wrong."""

    @property
    def own_user_only(self) -> bool:
        """Whether it has no credentials to go by, so that a Unix socket must keep other users out."""

    def bound_to(self, address: str) -> None:
        """Called before the first call is accepted."""


class SingleToken:
    """The embedded server's authenticator: one grant, for whoever has the token."""

    own_user_only = False

    def __init__(self, grant: Grant, token: str) -> None:
        self._caller, self._token = Caller(grant, "local", lambda: grant), token

    def caller(self, context: grpc.aio.ServicerContext) -> Caller:
        if not hmac.compare_digest(bearer_token(context), self._token.encode()):
            raise Denied(WRONG)
        return self._caller

    def bound_to(self, address: str) -> None:
        pass


def peer_of(context: grpc.aio.ServicerContext) -> str:
    """The caller's address, for the log. A Unix socket's is left out, as it is the caller's own text."""
    scheme, _, address = (context.peer() or "").partition(":")
    return unquote(address) if scheme in ("ipv4", "ipv6") else "local"


def bearer_token(context: grpc.aio.ServicerContext) -> bytes:
    header = str(dict(context.invocation_metadata() or ()).get("authorization", ""))
    scheme, _, token = header.partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Denied(MISSING)
    return token.strip().encode(errors="replace")
