"""Which replica a rank should try next."""

import socket
import time
import zlib
from typing import Protocol

from batchwire._shared.addresses import is_unix, split_address
from batchwire._shared.errors import Unavailable
from batchwire._shared.server import TLS, Server
from batchwire._transport.channels import Endpoint

SHUN_S = 30.0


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
    """Every address of every name. Ranks spread evenly over them, and over the survivors of a failure."""

    def __init__(self, server: Server, *, rank: int, job: bytes) -> None:
        """Jobs start at different replicas, by a hash of `job`; those on the same data share caches."""
        assert server.address
        self._server, self._addresses, self._place = server, server.address, rank + zlib.crc32(job)
        self.name = ", ".join(server.address)
        self._known: list[Endpoint] = []
        self._failed_at: dict[Endpoint, float] = {}

    def choose(self) -> Endpoint:
        self._known = known = self._resolve()
        turn, first = divmod(self._place, len(known))
        if healthy := self._healthy():
            return known[first] if known[first] in healthy else healthy[turn % len(healthy)]
        return min(known, key=self._failed_at.__getitem__)

    def failed(self, endpoint: Endpoint, *, silent: bool) -> bool:
        self._failed_at[endpoint] = time.monotonic()
        return bool(self._healthy())

    def note_world_size(self, world_size: int) -> None:
        pass

    def close(self) -> None:
        pass

    def _healthy(self) -> list[Endpoint]:
        now = time.monotonic()
        self._failed_at = {endpoint: at for endpoint, at in self._failed_at.items() if now - at < SHUN_S}
        return [endpoint for endpoint in self._known if endpoint not in self._failed_at]

    def _resolve(self) -> list[Endpoint]:
        """Afresh for each connection, since pods come and go."""
        targets: dict[str, str | None] = {}
        problem = None
        for address in self._addresses:
            if is_unix(address):
                targets[address] = None
                continue
            host, port = split_address(address)
            try:
                found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                problem = f"{host!r} does not resolve: {error}"
                continue
            # A host with both kinds of address must count once, so one kind is enough.
            ips = sorted({str(info[4][0]) for info in found if info[0] == socket.AF_INET})
            for ip in ips or sorted({f"[{info[4][0]}]" for info in found}):
                targets[f"{ip}:{port}"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if not targets and not self._known:
            raise Unavailable(problem)
        tls = self._server.tls if isinstance(self._server.tls, TLS) else None
        return [
            Endpoint(target, name, self._server.token, tls) for target, name in targets.items()
        ] or self._known
