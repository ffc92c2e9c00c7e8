"""Binding an address, without ever taking over another server's."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator

import grpc

from batchwire import Unavailable
from batchwire._shared.addresses import is_unix, split_address


def is_private(address: str) -> bool:
    """Whether only this machine can reach it."""
    if is_unix(address):
        return True
    host, port = split_address(address)
    try:
        return all(ipaddress.ip_address(info[4][0]).is_loopback for info in socket.getaddrinfo(host, port))
    except (OSError, UnicodeError):
        raise Unavailable(f"Cannot listen on {address!r}: {host!r} does not resolve.") from None


@contextlib.contextmanager
def reserved(address: str) -> Iterator[str]:
    """Gives a TCP address with its port filled in, which no other server has or will take.

    Processes that agree to share a port would otherwise join any other server that does.
    """
    host, port = split_address(address)
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            with socket.create_server(place, family=family) as probe:
                ip, port = probe.getsockname()[:2]
            claim.bind(f"\0batchwire-port-{ip}:{port}")  # the port itself is free until the processes start
        except OSError:
            raise _taken(address, "--listen") from None
        yield f"{address.rpartition(':')[0]}:{port}"


def bind_tcp(address: str, flag: str) -> socket.socket:
    """As with gRPC's port, either wildcard takes IPv4 and IPv6 both, since clients dial the same host."""
    host, port = split_address(address)
    try:
        family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if both := ipaddress.ip_address(place[0]).is_unspecified and socket.has_dualstack_ipv6():
            family, place = socket.AF_INET6, ("::", port)
        return socket.create_server(place, family=family, backlog=1024, dualstack_ipv6=both)
    except (OSError, UnicodeError):
        raise _taken(address, flag) from None


@contextlib.contextmanager
def listening(
    server: grpc.aio.Server,
    address: str,
    credentials: grpc.ServerCredentials | None = None,
    *,
    flag: str = "--listen",
    mode: int = 0o666,
) -> Iterator[str]:
    """Gives the address for clients, with the port filled in. `mode` is that of a Unix socket."""

    def bind(target: str) -> int:
        try:
            return (
                server.add_secure_port(target, credentials)
                if credentials
                else server.add_insecure_port(target)
            )
        except RuntimeError:
            raise _taken(address, flag) from None

    if address.startswith("unix-abstract:"):
        bind(address)
        yield address
    elif address.startswith("unix:"):
        path = os.path.abspath(address.removeprefix("unix:").removeprefix("//"))
        with _claim(path, flag):
            umask = os.umask(0o177)  # or another user could connect before the mode is set
            try:
                bind(f"unix:{path}")
            finally:
                os.umask(umask)
            os.chmod(path, mode)
            yield f"unix:{path}"
    else:
        host, port = split_address(address)
        host = f"[{host}]" if ":" in host else host
        yield f"{host}:{bind(f'{host}:{port}')}"


def _taken(address: str, flag: str) -> Unavailable:
    return Unavailable(
        f"Cannot listen on {address!r}: it is in use, or not an address of this machine. "
        f"Choose another with {flag}."
    )


@contextlib.contextmanager
def _claim(path: str, flag: str) -> Iterator[None]:
    """gRPC would replace a live socket, and remove it on exit, so a lock file says whose it is."""
    lock = f"{path}.lock"
    with contextlib.ExitStack() as stack:
        try:
            if os.path.lexists(path) and not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise FileExistsError(0, "a file of that name is in the way")
            fcntl.flock(stack.enter_context(open(lock, "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            reason = "another server is using it" if isinstance(error, BlockingIOError) else error.strerror
            raise Unavailable(f"Cannot listen on {path!r}: {reason}. Choose another with {flag}.") from None
        try:
            yield
        finally:
            for leftover in path, lock:
                with contextlib.suppress(OSError):
                    os.unlink(leftover)
