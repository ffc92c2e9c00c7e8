"""Which replica a rank should try next."""

import contextlib
import ipaddress
import threading
import time
import zlib
from typing import Protocol

from batchwire._shared.addresses import is_unix, split_address
from batchwire._shared.errors import Unavailable
from batchwire._shared.server import Server
from batchwire._transport.channels import Endpoint

AVOID_S = 30.0


class Endpoints(Protocol):
    """Where a call may connect: some `Replicas`, or the `Embedded` server."""

    name: str

    def choose(self) -> Endpoint: ...

    def failed(self, endpoint: Endpoint, *, silent: bool) -> bool:
        """Note a failure. True if another replica has not failed lately, and so is worth trying at once."""

    def note_world_size(self, world_size: int) -> None:
        """Called before a stream starts."""

    def close(self) -> None: ...


class Replicas:
    """Every address of every name. Ranks spread evenly over them, and over the survivors of a failure.

    A session has one. Its calls' threads use it, and so does the balancer of its feed.
    """

    def __init__(self, server: Server, *, rank: int, job: bytes) -> None:
        """Jobs start at different replicas, by a hash of `job`; those on the same data share caches."""
        assert server.address
        self._server, self._place = server, rank + zlib.crc32(job)
        self.name = ", ".join(server.address)
        self.may_be_several = len(server.address) > 1 or not _is_fixed(server.address[0])
        self._known: list[Endpoint] = []
        self._lock = threading.Lock()  # for the next two
        self._failed_at: dict[Endpoint, float] = {}
        self._moved_to: tuple[Endpoint, list[Endpoint], float] | None = None
        """Where the last move led, among which replicas, and when."""

    def choose(self) -> Endpoint:
        known = self.resolve()
        with self._lock:
            healthy = self._healthy()
            if self._moved_to:
                endpoint, among, at = self._moved_to
                # Once the replicas have changed, a loader whose streams are all short must spread out again.
                if endpoint in healthy and (among == known or time.monotonic() - at < AVOID_S):
                    return endpoint
            turn, first = divmod(self._place, len(known))
            if healthy:
                return known[first] if known[first] in healthy else healthy[turn % len(healthy)]
            return min(known, key=lambda endpoint: self._failed_at.get(endpoint, 0))

    def resolve(self) -> list[Endpoint]:
        """Looks the names up. Each connection does so afresh, since pods come and go."""
        found, problems = Endpoint.resolve(self._server)
        if not found and not self._known:
            raise Unavailable(problems[-1])
        self._known = known = found or self._known
        return known

    def move_to(self, endpoint: Endpoint) -> None:
        """The next connections go there, for as long as that works."""
        with self._lock:
            self._failed_at.pop(endpoint, None)
            self._moved_to = endpoint, self._known, time.monotonic()

    def failed(self, endpoint: Endpoint, *, silent: bool) -> bool:
        with self._lock:
            self._failed_at[endpoint] = time.monotonic()
            if self._moved_to and self._moved_to[0] == endpoint:
                self._moved_to = None
            return bool(self._healthy())

    def note_world_size(self, world_size: int) -> None:
        pass

    def close(self) -> None:
        pass

    def _healthy(self) -> list[Endpoint]:
        now = time.monotonic()
        self._failed_at = {endpoint: at for endpoint, at in self._failed_at.items() if now - at < AVOID_S}
        return [endpoint for endpoint in self._known if endpoint not in self._failed_at]


def _is_fixed(address: str) -> bool:
    """Whether it can never stand for several replicas."""
    if is_unix(address):
        return True
    host = split_address(address)[0]
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return host == "localhost"
