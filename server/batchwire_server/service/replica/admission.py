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
class Reservation:
    """One Read, Prepare, Warm or DoGet, as it counts towards the load and its grant's cap."""

    grant: Grant
    mover: bytes = b""
    """Chosen by a client whose stream may move. It is the same for that stream's Prepare and its Read."""
    arrive_below: int | None = None
    """Set for a Prepare."""
    leaving: bool = False


class Admission:
    """Admits a replica's streams. There is one, on the event loop of the primary process.

    Clients decide where streams should go, from loads that may be out of date by then. Each of them states
    the bound that it relies on, and is refused if that no longer holds, so that too many never move at once.
    """

    def __init__(self) -> None:
        self.replica = secrets.token_hex(8)
        self._reservations: dict[bytes, Reservation] = {}

    def enter(self, key: bytes, reservation: Reservation) -> bool:
        """False if a move is declined. `ServerFull` if any other call would pass its grant's cap."""
        grant, moving = reservation.grant, reservation.arrive_below is not None
        cap = grant.max_streams
        own = [other for other in self._reservations.values() if other.grant.names == grant.names]
        expected = any(other.mover == reservation.mover and other.arrive_below is not None for other in own)
        if reservation.arrive_below is not None and not expected and self._load() >= reservation.arrive_below:
            return False
        if cap is not None and _count([*own, reservation]) > max(cap, _count(own)):
            if moving:
                return False
            raise ServerFull(
                f"The grant {grant.name!r} is full: it has {_count(own)} streams on this replica, and "
                f"its max_streams is {cap}. Close idle loaders, or ask the server's operator for more."
            )
        if expected and not moving:
            counters.add("moves")
        self._reservations[key] = reservation
        return True

    def exit(self, key: bytes) -> None:
        self._reservations.pop(key, None)

    def balance(self, grant: Grant, mover: bytes, leave_above: int | None) -> pb.BalanceResponse:
        reads = [
            each
            for each in self._reservations.values()
            if mover and (each.mover, each.grant.names, each.arrive_below) == (mover, grant.names, None)
        ]
        for each in reads:
            each.leaving = False
        leaving = bool(reads) and leave_above is not None and self._load() > leave_above
        for each in reads:
            each.leaving = leaving
        return pb.BalanceResponse(replica=self.replica, load=self._load(), here=bool(reads), leaving=leaving)

    def _load(self) -> int:
        return _count(each for each in self._reservations.values() if not each.leaving)


def _count(reservations: Iterable[Reservation]) -> int:
    """An arriving stream has its Read and up to two Prepares for a moment. Together they count once."""
    prepares, others = Counter[bytes](), Counter[bytes]()
    for each in reservations:
        (others if each.arrive_below is None else prepares)[each.mover] += 1
    return (others | Counter({mover: -(-count // 2) for mover, count in prepares.items()})).total()
