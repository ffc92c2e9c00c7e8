"""The options that are both flags and top-level keys. One table gives their names, types, checks and help."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from batchwire._shared import checks as check
from batchwire._shared.addresses import is_unix, split_address
from batchwire_server.base import limits
from batchwire_server.base.sizes import parse_size
from batchwire_server.storage.access import as_granted
from batchwire_server.storage.stores import check_scheme, is_remote, is_uri

Check = Callable[[Any, str], Any]
"""Takes a value and the folder that relative paths start from, and returns the value to use."""


@dataclass(frozen=True)
class Option:
    kinds: tuple[type, ...]
    """Its types in TOML. The first is the flag's."""
    check: Check
    metavar: str
    help: str


def absolute(path: str, folder: str) -> str:
    """Links stay unresolved, since secrets rotate by swapping them."""
    if not path or "\0" in path:
        raise ValueError("A path must not be empty, nor hold a NUL character.")
    try:
        os.fsencode(path)
    except UnicodeError:
        raise ValueError(f"This locale cannot spell {path!r}. Set LC_ALL=C.UTF-8.") from None
    return os.path.join(folder, os.path.expanduser(path).removeprefix("./"))


def location(path: str, folder: str) -> str:
    if problem := check_scheme(path):
        raise ValueError(problem)
    return path if is_uri(path) else absolute(path, folder)


def prefixes(paths: Sequence[str], folder: str) -> list[str]:
    for path in filter(is_remote, paths):
        if (whole := as_granted(path)) != path:
            raise ValueError(f"A prefix takes no revision, query or password. Write {whole!r}.")
    return [location(path, folder) for path in paths]


def _address(address: str, folder: str) -> str:
    if address.startswith("unix:"):
        return f"unix:{absolute(address.removeprefix('unix:').removeprefix('//'), folder)}"
    return address if is_unix(address) else _tcp_address(address, folder)


def _tcp_address(address: str, folder: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit()) or is_unix(address):
        raise ValueError(
            f"{address!r} needs a host and a port, as in 127.0.0.1:7420, or 0.0.0.0:7420 for every interface."
        )
    split_address(address)
    return address


def _size(size: str | int, folder: str) -> int:
    if 0 < (nbytes := parse_size(str(size))) < limits.KIB:
        raise ValueError(f"{size!r} is only {nbytes} bytes. Add a unit, as in 512M or 4GiB.")
    return nbytes


def _count(most: int) -> Check:
    return lambda count, folder: check.integer("It", count, least=1, most=most)


def _choice(*choices: str) -> Check:
    return lambda word, folder: check.choice("It", word.lower(), choices)


def _file(help: str) -> Option:
    return Option((str,), absolute, "FILE", help)


OPTIONS = {
    "allow": Option(
        (list,), prefixes, "PREFIX", "let clients open paths under this folder or URI prefix (repeatable)"
    ),
    "listen": Option(
        (str,), _address, "ADDR", "HOST:PORT or unix:PATH; port 0 picks one (default: 127.0.0.1:7420)"
    ),
    "memory": Option(
        (str, int),
        _size,
        "SIZE",
        "for blocks and buffers, as in 8G (default: half the machine's or cgroup's)",
    ),
    "cache_dir": Option((str,), absolute, "DIR", "keep remote reads, and windows too large for memory, here"),
    "cache_size": Option((str, int), _size, "SIZE", "the most of remote reads to keep there (default: 64G)"),
    "spill_size": Option(
        (str, int), _size, "SIZE", "the most disk for windows too large for memory (default: no limit)"
    ),
    "token_file": _file("bearer tokens, one a line, each granted every dataset and --allow prefix"),
    "tls_cert": _file("serve TLS with this PEM certificate chain"),
    "tls_key": _file("its PEM private key"),
    "tls_client_ca": _file("require client certificates signed by one of these PEM authorities"),
    "allow_unauthenticated": Option(
        (bool,),
        lambda on, folder: on,
        "",
        "with no token or client certificates, serve other users and hosts",
    ),
    "allow_plaintext": Option(
        (bool,),
        lambda on, folder: on,
        "",
        "take tokens, or offer --direct-listen, beyond loopback with no TLS",
    ),
    "health_listen": Option((str,), _address, "ADDR", "a plaintext port with gRPC health alone, for probes"),
    "metrics_listen": Option((str,), _tcp_address, "ADDR", "a plain HTTP port with Prometheus metrics"),
    "direct_listen": Option(
        (str,), _tcp_address, "ADDR", "a plain TCP port that carries batches faster than gRPC; not with TLS"
    ),
    "log_format": Option((str,), _choice("text", "json"), "text|json", "for standard error (default: text)"),
    "log_level": Option(
        (str,),
        _choice("debug", "info", "warning", "error"),
        "LEVEL",
        "debug, info, warning or error (default: info)",
    ),
    "processes": Option(
        (int,),
        _count(256),
        "N",
        "run this many on the one port, sharing --memory and --spill-size out (default: 1)",
    ),
    "threads": Option(
        (int,), _count(4096), "N", "for batching, with twice as many for loading (default: its CPUs)"
    ),
    "max_streams": Option(
        (int,), _count(1 << 20), "N", f"refuse further streams beyond this (default: {limits.STREAMS})"
    ),
}
