"""This release's version, and the number by which a client and a server know that they agree."""

from batchwire._shared.errors import Error

VERSION = "0.2.0"
PROTOCOL = 2
"""Raise it in any release that changes the messages, or what a server makes of them."""


class ProtocolMismatch(Error):
    """One replica speaks another protocol. During an upgrade, another may speak ours."""


def require_protocol(peer: str, protocol: int, release: str) -> None:
    """`peer` is "client" or "server". Version 0.1 has protocol 1, and sends no number."""
    if protocol != PROTOCOL:
        this = "server" if peer == "client" else "client"
        raise ProtocolMismatch(
            f"The {peer} is Batchwire {release[:40] or '0.1'} (protocol {protocol or 1}), and the {this} is "
            f"{VERSION} (protocol {PROTOCOL}). Install the same version on both."
        )
