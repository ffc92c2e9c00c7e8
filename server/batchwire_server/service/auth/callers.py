"""Who is calling."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import grpc

from batchwire import Denied
from batchwire_server.engine.datasets.catalog import Grant

MISSING = "This server needs a token. Pass Server(token=...), or set $BATCHWIRE_TOKEN."
WRONG = "The token is wrong, or has been revoked."


@dataclass(frozen=True)
class Caller:
    grant: Grant
    current: Callable[[], bool] = lambda: True
    """Whether its credentials would still get this grant."""


class Authority(Protocol):
    def caller(self, context: grpc.aio.ServicerContext) -> Caller:
        """Or `Denied`."""


class OneGrant:
    """The same grant for everyone, or for everyone who has the token."""

    def __init__(self, grant: Grant, token: str | None = None) -> None:
        self._caller, self._token = Caller(grant), token

    def caller(self, context: grpc.aio.ServicerContext) -> Caller:
        if self._token and not hmac.compare_digest(bearer_token(context), self._token.encode()):
            raise Denied(WRONG)
        return self._caller


def bearer_token(context: grpc.aio.ServicerContext) -> bytes:
    header = str(dict(context.invocation_metadata() or ()).get("authorization", ""))
    scheme, _, token = header.partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Denied(MISSING)
    return token.strip().encode(errors="replace")
