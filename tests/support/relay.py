"""A TCP relay on loopback, which can be a load balancer, a slow link or a faulty one."""

import contextlib
import itertools
import socket
import threading
import time


def host_and_port(address):
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


class Relay:
    """Deals connections to `upstreams` in turn. Answers flow at `rate` bytes a second, until `cut_after`.

    `flips` has an entry for each connection in turn: "answers" or "requests", and which byte to spoil.
    """

    def __init__(self, *upstreams, rate=None, cut_after=None, flips=(), listen="127.0.0.1:0"):
        self.rate, self.cut_after, self.connections = rate, cut_after, 0
        self._upstreams, self._flips = itertools.cycle(upstreams), iter(flips)
        self._stalled, self._sockets = set(), []
        self._listener = socket.create_server(host_and_port(listen))
        self.address = "{}:{}".format(*self._listener.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def stall_newest(self):
        """The connection stays open, and carries no more answers."""
        self._stalled.add(self._sockets[-1])

    def close(self):
        for sock in self._listener, *self._sockets:
            with sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(host_and_port(next(self._upstreams)))
                self._sockets += client, server
                self.connections += 1
                flips = dict([next(self._flips, ("neither", 0))])
                for arguments in (
                    (client, server, None, flips.get("requests", -1)),
                    (server, client, self.rate, flips.get("answers", -1)),
                ):
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, target, rate, flip_at):
        carried = 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(8192 if rate else 1 << 20)):
                if source in self._stalled:
                    return
                if carried <= flip_at < carried + len(data):
                    data[flip_at - carried] ^= 1
                target.sendall(data)
                time.sleep(len(data) / rate if rate else 0)
                carried += len(data)
                if self.cut_after and carried > self.cut_after:
                    break
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
