"""Finding a server's direct port, and remembering those that cannot be reached."""

import ipaddress
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from batchwire._shared.addresses import is_unix, split_address
from batchwire._shared.errors import Unavailable
from batchwire.v1 import batchwire_pb2 as pb

T = TypeVar("T")

Address = tuple[str, int]

DIAL_S = 1.5
"""Long enough for one lost SYN to be sent again."""
DIALS = 32
"""How many connections are tried at one address.

Behind a load balancer, one may reach a replica that does not know the key. That replica hangs up, but the key
stays good for the next try.
"""
COSTLY_S, AVOID_S = 0.25, 600.0
"""An address that takes over `COSTLY_S` to fail is avoided for `AVOID_S`, by the whole process."""

_failed_at: dict[Address, float] = {}


class WrongReplica(Unavailable):
    """What answered there did not know the key."""


def addresses_of(offer: pb.DirectOffer, target: str) -> list[Address]:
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
    return [address for address in found if now - _failed_at.get(address, now - AVOID_S - 1) > AVOID_S]


def first_to_answer(candidates: Sequence[Address], dial: Callable[[Address], T]) -> T | None:
    """`dial` raises `WrongReplica`, or an `OSError` if nothing answers."""
    for address in candidates:
        began = time.monotonic()
        for _ in range(DIALS):
            try:
                return dial(address)
            except WrongReplica:
                if time.monotonic() - began > DIAL_S:
                    break
            except OSError:
                break
        if time.monotonic() - began > COSTLY_S:
            _failed_at[address] = time.monotonic()
    return None
