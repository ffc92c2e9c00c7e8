"""Calling a server's replicas from a command, with the credentials that the environment gives a loader."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from batchwire import Error, Server, Unavailable
from batchwire._shared.addresses import DEFAULT_PORT
from batchwire._shared.server import with_credentials
from batchwire._transport.channels import Endpoint, wait_for
from batchwire.v1 import batchwire_pb2 as pb

T = TypeVar("T")

MOST_THREADS = 256
DEFAULT = f"$BATCHWIRE_SERVER, else 127.0.0.1:{DEFAULT_PORT}"


def server_at(address: str | None) -> Server:
    named = address or os.environ.get("BATCHWIRE_SERVER", "").strip()
    return with_credentials(named or f"127.0.0.1:{DEFAULT_PORT}")


def on_each_replica(server: Server, call: Callable[[Endpoint], T]) -> tuple[dict[str, T], Sequence[str]]:
    """Calls all replicas at once. Returns the results by address, and what went wrong with the rest."""
    endpoints, unresolved = Endpoint.resolve(server)
    results, problems = {}, list(unresolved)
    pool = ThreadPoolExecutor(MOST_THREADS)
    try:
        for endpoint, future in [(endpoint, pool.submit(call, endpoint)) for endpoint in endpoints]:
            try:
                results[endpoint.target] = future.result()
            except (Error, ValueError, OSError) as error:
                problems.append(f"{endpoint.target}: {error}")
    finally:
        pool.shutdown(wait=False)  # after Ctrl-C, the caller has yet to cancel the calls
    return results, problems


def follow(
    endpoint: Endpoint,
    method: str,
    request: Any,
    field: str,
    show: Callable[[pb.Progress], None],
    timeout_s: float,
) -> Any:
    """Makes a call that reports progress, and returns this field of its answer."""
    with endpoint.channel() as channel:
        answer = wait_for(field, endpoint.start_streaming(channel, method, request), show, timeout_s)
    if answer is None:
        raise Unavailable("it ended the call with no answer")
    return answer
