"""Counts a replica's streams, and decides which of those that ask may arrive or leave."""

import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from batchwire._shared.errors import ServerFull
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import counters
from batchwire_server.engine.datasets.catalog import Grant


@dataclass
class Place:
    """What one Read, Prepare, Warm or DoGet takes up."""

    grant: Grant
    mover: bytes = b""
    """Chosen by a client whose stream may move. It is the same for that stream's Prepare and its Read."""
    arrive_below: int | None = None
    """Set for a Prepare."""
    leaving: bool = False


class Ledger:
    """A replica has one, on the event loop of its first process.

    Clients decide where streams should go, from loads that may be out of date by then. Each of them states
    the bound that it relies on, and the ledger holds it to that, so that a crowd never moves too many.
    """

    def __init__(self) -> None:
        self.replica = secrets.token_hex(8)
        self._places: dict[bytes, Place] = {}

    def enter(self, key: bytes, place: Place) -> bool:
        """False if a move is declined. `ServerFull` if any other call would pass its grant's cap."""
        moving, cap = place.arrive_below is not None, place.grant.max_streams
        own = [other for other in self._places.values() if other.grant.names == place.grant.names]
        expected = any(other.mover == place.mover and other.arrive_below is not None for other in own)
        if place.arrive_below is not None and not expected and self._load() >= place.arrive_below:
            return False
        if cap is not None and _count([*own, place]) > max(cap, _count(own)):
            if moving:
                return False
            raise ServerFull(
                f"The grant {place.grant.name!r} is full: it has {_count(own)} streams on this replica, and "
                f"its max_streams is {cap}. Close idle loaders, or ask the server's operator for more."
            )
        if expected and not moving:
            counters.add("moves")
        self._places[key] = place
        return True

    def exit(self, key: bytes) -> None:
        self._places.pop(key, None)

    def balance(self, grant: Grant, mover: bytes, leave_above: int | None) -> pb.BalanceResponse:
        reads = [
            place
            for place in self._places.values()
            if mover and (place.mover, place.grant.names, place.arrive_below) == (mover, grant.names, None)
        ]
        for place in reads:
            place.leaving = False
        leaving = bool(reads) and leave_above is not None and self._load() > leave_above
        for place in reads:
            place.leaving = leaving
        return pb.BalanceResponse(replica=self.replica, load=self._load(), here=bool(reads), leaving=leaving)

    def _load(self) -> int:
        return _count(place for place in self._places.values() if not place.leaving)


def _count(places: Iterable[Place]) -> int:
    """An arriving stream has its Read and up to two Prepares for a moment. Together they count once."""
    prepares, others = Counter[bytes](), Counter[bytes]()
    for place in places:
        (others if place.arrive_below is None else prepares)[place.mover] += 1
    return (others | Counter({mover: -(-count // 2) for mover, count in prepares.items()})).total()
