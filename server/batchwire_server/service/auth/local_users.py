"""Which user of this machine has made a TCP connection to us, as Linux's socket diagnostics tell."""

import contextlib
import ipaddress
import os
import socket
import struct

from batchwire._shared.addresses import split_address

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_QUESTION = struct.Struct("=BBxxI2s2s16s16sIII")  # inet_diag_req_v2
_ANSWER = struct.Struct("=xB62xII")  # the state, the uid and the inode of an inet_diag_msg
_ANY, _LISTENING = 0xFFFFFFFF, 10


class OwnUser:
    """Tells this process's user, and root, from other callers of a loopback address."""

    def __init__(self, address: str) -> None:
        """`address` is the one that the server is bound to, with its port filled in."""
        host, self._port = split_address(address)
        resolved = {str(info[4][0]) for info in socket.getaddrinfo(host, self._port)}
        self._ips = [ipaddress.ip_address(ip) for ip in resolved | {"::1"}]

    def is_calling(self, peer: str) -> bool:
        """Any user may bind the address and port of another's connection, so a socket is found by both ends.

        gRPC does not say which of our addresses was dialled, so each is tried, and all found must agree.
        """
        host, port = split_address(peer)
        ip = ipaddress.ip_address(host)
        owners = {
            _owner(ip.packed, port, ours.packed, self._port)
            for ours in self._ips
            if ours.version == ip.version
        }
        return bool(found := owners - {None}) and found <= {os.geteuid(), 0}


def _owner(ip: bytes, port: int, remote_ip: bytes, remote_port: int) -> int | None:
    """The uid of an open connection's socket. None if there is none, or if the system cannot tell."""
    family = socket.AF_INET if len(ip) == 4 else socket.AF_INET6
    ports = port.to_bytes(2, "big"), remote_port.to_bytes(2, "big")
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, _ANY, *ports, ip, remote_ip, 0, _ANY, _ANY)
    with (
        contextlib.suppress(AttributeError, OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(
            _HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + question
        )
        answer = kernel.recv(8192, socket.MSG_DONTWAIT)
        if _HEADER.unpack_from(answer)[1] == _SOCK_DIAG_BY_FAMILY:
            state, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
            # A socket that has been closed has no inode, and shows as root's whoever had it.
            return uid if inode and state != _LISTENING else None
    return None
