"""Finding a server's direct port, and remembering those that cannot be reached."""

import ipaddress
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from batchwire._shared.addresses import is_unix, split_address
from batchwire._shared.errors import Unavailable
from batchwire.v1 import batchwire_pb2 as pb

T = TypeVar("T")

Place = tuple[str, int]

DIAL_S = 1.5
"""Long enough for one lost SYN to be sent again."""
DIALS = 32
"""Behind a load balancer, a connection may reach a replica that does not know the key. That one hangs up,
the key stays good, and the next connection may be luckier."""
COSTLY_S, AVOID_S = 0.25, 600.0
"""A place that took longer than the first to fail is left alone for the second, by all of this process."""

_failed_at: dict[Place, float] = {}


class WrongReplica(Unavailable):
    """What answered there did not know the key."""


def places(offer: pb.DirectOffer, target: str) -> list[Place]:
    """Where to dial: the address that the port is bound to, and then the one that gRPC reached.

    The first may be a faster network's, or lead past a load balancer. The second works through NAT, and is
    all there is if the port is bound to every interface.
    """
    if not 0 < offer.port < 1 << 16:
        return []
    reached = ipaddress.ip_address("127.0.0.1" if is_unix(target) else split_address(target)[0])
    try:
        bound = ipaddress.ip_address(offer.ip)
    except ValueError:
        bound = reached
    if bound.is_loopback and not reached.is_loopback:  # that is the server's loopback, and not ours
        return []
    found = dict.fromkeys((str(ip), offer.port) for ip in (bound, reached))
    now = time.monotonic()
    return [place for place in found if now - _failed_at.get(place, now - AVOID_S - 1) > AVOID_S]


def first_to_answer(candidates: Sequence[Place], dial: Callable[[Place], T]) -> T | None:
    """`dial` raises `WrongReplica`, or an `OSError` if nothing answers."""
    for place in candidates:
        began = time.monotonic()
        for _ in range(DIALS):
            try:
                return dial(place)
            except WrongReplica:
                if time.monotonic() - began > DIAL_S:
                    break
            except OSError:
                break
        if time.monotonic() - began > COSTLY_S:
            _failed_at[place] = time.monotonic()
    return None
