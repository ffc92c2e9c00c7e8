"""Addresses, as clients and servers both spell them."""

from __future__ import annotations

DEFAULT_PORT = 7420


def split_address(address: str) -> tuple[str, int]:
    """The host and port of a TCP address."""
    host, colon, port = address.removeprefix("dns:///").rpartition(":")
    if not colon or port.endswith("]"):
        host, port = address.removeprefix("dns:///"), str(DEFAULT_PORT)
    bracketed = host.startswith("[") and host.endswith("]")
    valid_port = port.isascii() and port.isdigit() and int(port) < 1 << 16
    if not (host and valid_port) or "/" in host or " " in host or (":" in host and not bracketed):
        raise ValueError(f"{address!r} is not an address. Write HOST:PORT, [IPV6]:PORT or unix:PATH.")
    return host.strip("[]"), int(port)


def is_unix(address: str) -> bool:
    return address.startswith(("unix:", "unix-abstract:"))
