"""The one place where exceptions become what a client is told."""

import logging
from typing import NoReturn

import grpc
from google.protobuf.message import DecodeError

from batchwire import Error, LimitExceeded
from batchwire._shared.errors import InvalidRequest
from batchwire._shared.version import PROTOCOL, VERSION, ProtocolMismatch
from batchwire._shared.wire import FAILURES
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import counters
from batchwire_server.service.auth.callers import Caller

REFUSALS = ("denied", "full", "limit")
NO_GRANT = "(none)"
MAX_MESSAGE_CHARS = 100_000
MAX_DETAILS_CHARS = 500  # a status travels in metadata, which gRPC caps at 8 KB after escaping

_CODES = {
    pb.FAILURE_KIND_INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    pb.FAILURE_KIND_RANKS: grpc.StatusCode.FAILED_PRECONDITION,
    pb.FAILURE_KIND_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    pb.FAILURE_KIND_DATA: grpc.StatusCode.DATA_LOSS,
    pb.FAILURE_KIND_DENIED: grpc.StatusCode.PERMISSION_DENIED,
    pb.FAILURE_KIND_LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.FAILURE_KIND_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.FAILURE_KIND_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}

log = logging.getLogger(__name__)


def failure_of(error: Exception, caller: Caller | str) -> pb.Failure:
    """Count and log an error. One that we did not raise on purpose is internal, whatever its class.

    `caller` is only a peer's address, if its credentials were refused.
    """
    who = caller if isinstance(caller, Caller) else f"no grant, peer {caller}"
    if isinstance(error, MemoryError):
        error = LimitExceeded("The server ran out of memory. Lower batch_size or --memory, or give it more.")
    elif isinstance(error, DecodeError):
        error = InvalidRequest("The request is not a batchwire.v1 message.")
    elif isinstance(error, ProtocolMismatch):
        error = InvalidRequest(str(error))
    expected = isinstance(error, Error | InvalidRequest)
    kinds = (kind for kind, cls in FAILURES.items() if expected and isinstance(error, cls))
    kind = next(kinds, pb.FAILURE_KIND_UNSPECIFIED)
    reason = pb.FailureKind.Name(kind).removeprefix("FAILURE_KIND_").lower() if kind else "internal"
    counters.add(f"failed_{reason}")
    if reason in REFUSALS:
        counters.add(
            ("grant_refusals", caller.grant.name if isinstance(caller, Caller) else NO_GRANT, reason)
        )
    message = str(error)
    if not expected:
        log.error("A call failed unexpectedly (%s).", who, exc_info=error)
        message = f"The server failed unexpectedly, and its log has the traceback: {error!r}"
    elif kind in (pb.FAILURE_KIND_DATA, pb.FAILURE_KIND_INVALID):  # whose messages may quote values
        log.info("A call failed: %s (%s).", type(error).__name__, who)
    elif kind != pb.FAILURE_KIND_UNAVAILABLE:
        log.info("A call failed: %s: %r (%s).", type(error).__name__, message[:MAX_DETAILS_CHARS], who)
    if len(message) > MAX_MESSAGE_CHARS:
        message = f"{message[: MAX_MESSAGE_CHARS // 2]} [...] {message[-MAX_MESSAGE_CHARS // 2 :]}"
    message = message.encode(errors="backslashreplace").decode()
    return pb.Failure(kind=kind, message=message, release=VERSION, protocol=PROTOCOL)


async def abort(context: grpc.aio.ServicerContext, failure: pb.Failure, *, known: bool) -> NoReturn:
    """`known` is whether the caller's credentials were accepted."""
    code = _CODES.get(failure.kind, grpc.StatusCode.INTERNAL) if known else grpc.StatusCode.UNAUTHENTICATED
    await context.abort(code, failure.message[:MAX_DETAILS_CHARS])
