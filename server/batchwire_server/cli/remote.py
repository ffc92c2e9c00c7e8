"""Calling a server's replicas from a command, with the credentials that the environment gives a loader."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from batchwire import Error, Server, Unavailable
from batchwire._shared.addresses import DEFAULT_PORT
from batchwire._shared.dialling import Contact
from batchwire._shared.server import with_credentials
from batchwire._shared.wire import SERVICE, raise_failure
from batchwire.v1 import batchwire_pb2 as pb

T = TypeVar("T")

ANSWER_S = 5.0
MOST_THREADS = 256
DEFAULT = f"$BATCHWIRE_SERVER, else 127.0.0.1:{DEFAULT_PORT}"


def server_at(address: str | None) -> Server:
    named = address or os.environ.get("BATCHWIRE_SERVER", "").strip()
    return with_credentials(named or f"127.0.0.1:{DEFAULT_PORT}")


def on_each_replica(server: Server, call: Callable[[Contact], T]) -> tuple[dict[str, T], Sequence[str]]:
    """All at once. Gives the results by address, and what went wrong with the rest."""
    contacts, unresolved = Contact.resolve(server)
    results, problems = {}, list(unresolved)
    pool = ThreadPoolExecutor(MOST_THREADS)
    try:
        for contact, future in [(contact, pool.submit(call, contact)) for contact in contacts]:
            try:
                results[contact.target] = future.result()
            except (Error, ValueError, OSError) as error:
                problems.append(f"{contact.target}: {error}")
    finally:
        pool.shutdown(wait=False)  # after Ctrl-C, the caller has yet to cancel the calls
    return results, problems


def ask(contact: Contact, method: str, request: Any, response_type: Any) -> Any:
    with _channel(contact, method) as channel:
        call: Any = channel.unary_unary(
            f"/{SERVICE}/{method}", response_deserializer=response_type.FromString
        )
        return call(request.SerializeToString(), timeout=ANSWER_S, metadata=contact.metadata())


def follow(
    contact: Contact,
    method: str,
    request: Any,
    response_type: Any,
    *,
    show: Callable[[pb.Progress], None],
    timeout_s: float,
) -> Any:
    """For a call that reports progress. Gives its last response."""
    with _channel(contact, method) as channel:
        call: Any = channel.unary_stream(
            f"/{SERVICE}/{method}", response_deserializer=response_type.FromString
        )
        ticks, moved_at = 0, time.monotonic()
        for response in call(request.SerializeToString(), metadata=contact.metadata()):
            if response.HasField("failure"):
                raise_failure(response.failure)
            if not response.HasField("progress"):
                return response
            show(response.progress)
            if response.progress.ticks != ticks:
                ticks, moved_at = response.progress.ticks, time.monotonic()
            elif time.monotonic() - moved_at > timeout_s:
                raise Unavailable(f"it has made no progress for {timeout_s:g} s. Check its storage.")
    raise Unavailable("it ended the call with no answer")


@contextlib.contextmanager
def _channel(contact: Contact, method: str) -> Iterator[grpc.Channel]:
    with contact.connect(int(ANSWER_S * 1000)) as channel:
        try:
            yield channel
        except grpc.RpcError as error:
            raise contact.translate(error) from None
